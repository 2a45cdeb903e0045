"""Pack a program's temporaries into one arena, and into outputs that are not yet written."""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Lifetime:
    """`nbytes` are needed from launch `first` through launch `last`."""

    nbytes: int
    first: int
    last: int


@dataclass(frozen=True)
class MemoryPlan:
    # For each temporary: the output that hosts it, or None for the arena, and a byte offset.
    places: list[tuple[int | None, int]]
    arena_bytes: int


@dataclass
class _Region:
    output: int | None
    capacity: float
    # The region is free until this launch.
    until: float
    # (start, end, last launch) of each tenant, by address.
    tenants: list[tuple[int, int, int]] = field(default_factory=list)

    def admit(self, lifetime: Lifetime, nbytes: int) -> int | None:
        if nbytes > self.capacity or lifetime.last >= self.until:
            return None
        self.tenants = [tenant for tenant in self.tenants if tenant[2] >= lifetime.first]
        offset = 0
        for start, end, _ in self.tenants:
            if start - offset >= nbytes:
                break
            offset = end
        if offset + nbytes > self.capacity:
            return None
        bisect.insort(self.tenants, (offset, offset + nbytes, lifetime.last))
        return offset


def plan_memory(
    temporaries: Sequence[Lifetime], outputs: Sequence[Lifetime], alignment: int
) -> MemoryPlan:
    """First fit, in launch order, trying the smallest output that is large enough first."""
    regions = [_Region(number, item.nbytes, item.first) for number, item in enumerate(outputs)]
    regions.sort(key=lambda region: region.capacity)
    regions.append(_Region(None, float("inf"), float("inf")))
    capacities = [region.capacity for region in regions]
    places: list[tuple[int | None, int]] = [(None, 0)] * len(temporaries)
    arena_bytes = 0
    for number, item in sorted(enumerate(temporaries), key=lambda p: (p[1].first, -p[1].nbytes)):
        nbytes = -(-item.nbytes // alignment) * alignment
        for region in regions[bisect.bisect_left(capacities, nbytes) :]:
            offset = region.admit(item, nbytes)
            if offset is not None:
                places[number] = (region.output, offset)
                if region.output is None:
                    arena_bytes = max(arena_bytes, offset + nbytes)
                break
    return MemoryPlan(places, arena_bytes)
