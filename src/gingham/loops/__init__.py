"""The loop IR that every target prints, and the means to build it."""
