"""Targets: each prints the loop IR in its own language, and drives its own hardware."""
