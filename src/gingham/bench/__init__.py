"""Times reference workloads beside stock PyTorch, and checks their numbers."""
