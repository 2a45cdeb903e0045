"""Language models: low-bit weights, loading, memory estimates and chat."""
