"""How many of a contraction's steps one thread sums before another takes over.

No tile has a say in it, so every candidate gives the same bits.
"""

from gingham.graph import index as ix
from gingham.graph.index import Index
from gingham.schedule.positions import round_up

# A multiple of every tile's depth.
GRAIN = 32
LEAST_STEPS = 128
# Bounds a float32 sum's rounding, unless the partial sums would then take too much memory.
USUAL_STEPS = 4096
MOST_PARTIALS = 1 << 24
# Keeps a thread's loop within what Mesa's lavapipe runs.
MOST_STEPS = 1 << 16


def part_length(outputs: Index, steps: Index, wanted_parts: int) -> int | None:
    """The number of steps in each part, or None if one thread takes them all."""
    depth = ix.hint(steps)
    affordable = max(MOST_PARTIALS // ix.hint(outputs), 1)
    longest = min(max(USUAL_STEPS, round_up(-(-depth // affordable), GRAIN)), MOST_STEPS)
    parts = min(wanted_parts, depth // LEAST_STEPS)
    if parts < 2 and steps <= 2 * longest:
        return None
    return min(round_up(-(-depth // max(parts, 2)), GRAIN), longest)
