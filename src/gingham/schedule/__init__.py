"""Schedules: a fused kernel becomes loop IR, in the style of a family of targets."""
