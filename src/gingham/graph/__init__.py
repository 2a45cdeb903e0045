"""Values, index maps and the passes that turn them into fused kernels."""
