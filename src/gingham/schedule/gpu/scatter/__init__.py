"""Scatters to places held in data. None uses an atomic, so each sums in a fixed order."""

from gingham.graph import index as ix
from gingham.graph.dtypes import index32
from gingham.graph.kernel import Buffer, Kernel, points
from gingham.loops.ir import Launch
from gingham.schedule.gpu.narrowing import index_dtype
from gingham.schedule.gpu.scatter.owners import by_owners, free_axes
from gingham.schedule.gpu.scatter.segments import SortedScatter
from gingham.schedule.gpu.spec import GPUSpec

# Scanning this many indices takes about as long as the twenty launches of a sort.
MOST_SCANNED = 2048


def schedule_scatter(kernel: Kernel, gpu: GPUSpec) -> list[Launch]:
    free = free_axes(kernel)
    is_wide = ix.hint(points(free)) >= gpu.fill * (1 if gpu.is_cpu else gpu.lanes)
    is_short = points(axis for axis in kernel.axes if axis not in free) <= MOST_SCANNED
    if is_wide or is_short or index_dtype(kernel) is not index32:
        return by_owners(kernel, gpu)
    launches = SortedScatter(kernel, gpu).launches()
    # The sort's own arrays may leave too few bindings for the kernel's.
    bound = [[x for x in launch.arguments if isinstance(x, Buffer)] for launch in launches]
    return launches if all(map(gpu.limits.admits, bound)) else by_owners(kernel, gpu)
