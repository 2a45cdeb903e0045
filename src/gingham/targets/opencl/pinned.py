"""Host memory that the GPU reaches directly. A copy through any other blocks on some drivers."""

import weakref
from collections import defaultdict
from collections.abc import Callable

import numpy as np

from gingham.schedule.gpu.spec import power_above
from gingham.targets.driver import Bytes

MOST_PINNED_BYTES = 128 << 20
LEAST_BLOCK_BYTES = 4096
# Larger copies are a model's weights, which go once and would use up the rest.
MOST_BLOCK_BYTES = 32 << 20


class PinnedBlocks:
    """Lends blocks that `pin` makes. Each comes back when the array that was lent is freed."""

    def __init__(self, pin: Callable[[int], Bytes | None]) -> None:
        self._pin, self._pinned_bytes = pin, 0
        self._idle: defaultdict[int, list[Bytes]] = defaultdict(list)

    def lend(self, nbytes: int) -> Bytes | None:
        size = max(power_above(nbytes), LEAST_BLOCK_BYTES)
        idle = self._idle[size]
        has_room = size <= MOST_BLOCK_BYTES and self._pinned_bytes + size <= MOST_PINNED_BYTES
        if not idle and has_room and (block := self._pin(size)) is not None:
            self._pinned_bytes += size
            idle.append(block)
        if not idle:
            return None
        block = idle.pop()
        lent = np.frombuffer(block.data, np.uint8, nbytes)
        weakref.finalize(lent, idle.append, block)
        return lent
