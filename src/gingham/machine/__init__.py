"""One record of what a machine has, and tables of what has been released. Neither needs torch."""
