"""The PyTorch device: it records ops, and runs them when a value is needed."""
