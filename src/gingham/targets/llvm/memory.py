"""Host memory, as the `llvm` device's own."""

import contextlib
import mmap

import numpy as np

from gingham.targets.driver import Bytes

ALIGNMENT = 64
# From this size memory is mapped directly, so that freeing it returns it to the system.
MAPPED_BYTES = 1 << 18
HUGE_PAGE = 2 << 20


class HostMemory:
    __slots__ = ("address", "contents", "nbytes")

    def __init__(self, contents: Bytes) -> None:
        self.contents = contents
        self.address: int = contents.ctypes.data
        self.nbytes = contents.nbytes


def allocate(nbytes: int) -> HostMemory:
    if nbytes < MAPPED_BYTES:
        return _aligned(np.empty(nbytes + ALIGNMENT, np.uint8), nbytes, ALIGNMENT)
    # Huge pages spare strided walks their address-translation misses.
    huge = hasattr(mmap, "MADV_HUGEPAGE") and nbytes >= HUGE_PAGE * 3 // 4
    size = (-(-nbytes // HUGE_PAGE) + 1) * HUGE_PAGE if huge else nbytes
    try:
        # Private, so that a forked child's writes stay its own.
        mapping = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    except (OSError, OverflowError) as error:
        raise MemoryError(str(error)) from error
    if huge:
        with contextlib.suppress(OSError):
            mapping.madvise(mmap.MADV_HUGEPAGE)
    return _aligned(np.frombuffer(mapping, np.uint8), nbytes, HUGE_PAGE if huge else ALIGNMENT)


def _aligned(block: Bytes, nbytes: int, alignment: int) -> HostMemory:
    start = -block.ctypes.data % alignment
    return HostMemory(block[start : start + nbytes])
