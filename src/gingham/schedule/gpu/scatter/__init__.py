"""Scatters to places held in data. None uses an atomic, so each sums in a fixed order."""

from dataclasses import replace

from gingham.graph import expr as ex
from gingham.graph import index as ix
from gingham.graph.dtypes import index32, int32
from gingham.graph.kernel import Buffer, Kernel, Store, dense_address, points
from gingham.loops.ir import Launch
from gingham.schedule.gpu.narrowing import index_dtype
from gingham.schedule.gpu.scatter.owners import by_owners, free_axes
from gingham.schedule.gpu.scatter.segments import SortedScatter
from gingham.schedule.gpu.spec import GPUSpec

# Scanning this many indices takes about as long as the twenty launches of a sort.
MOST_SCANNED = 2048


def schedule_scatter(kernel: Kernel, gpu: GPUSpec) -> list[Launch | Kernel]:
    free = free_axes(kernel)
    is_wide = ix.hint(points(free)) >= gpu.fill * (1 if gpu.is_cpu else gpu.lanes)
    is_short = points(axis for axis in kernel.axes if axis not in free) <= MOST_SCANNED
    if is_wide or is_short or index_dtype(kernel) is not index32:
        return [*by_owners(kernel, gpu)]
    launches = SortedScatter(kernel, gpu).launches()
    bound = [[x for x in launch.arguments if isinstance(x, Buffer)] for launch in launches]
    if all(map(gpu.limits.admits, bound)):
        return [*launches]
    # The sort's own arrays have left too few bindings for the kernel's.
    if len(kernel.reads()) <= 2:
        return [*by_owners(kernel, gpu)]
    return [*_staged(kernel)]


def _staged(kernel: Kernel) -> list[Kernel]:
    """Store the values and their addresses first, and scatter from just those two arrays."""
    (store,), here = kernel.stores, (dense_address(kernel.axes),)
    values, addresses = (Buffer(dtype, points(kernel.axes)) for dtype in (store.value.dtype, int32))
    address = ix.Lookup(addresses, here, store.target.numel).index
    plain = replace(store, indices=(address,), value=ex.load(values, here, values.dtype))
    return [
        Kernel(kernel.axes, None, (Store(values, here, store.value),)),
        Kernel(
            kernel.axes, None, (Store(addresses, here, ex.from_index(store.indices[0], int32)),)
        ),
        Kernel(kernel.axes, None, (plain,)),
    ]
