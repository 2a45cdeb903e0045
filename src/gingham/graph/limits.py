"""What the graph passes need to know about a target."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Limits:
    # How many neighbouring float32 elements are best read together.
    lanes: int
    # The most arrays that one kernel may read and write.
    max_buffers: int
    # Every buffer starts at a multiple of this many bytes.
    alignment: int
