"""Caches, memory and execution: all that happens between a graph and its results."""
