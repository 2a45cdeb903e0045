"""The host CPU, through llvmlite."""
