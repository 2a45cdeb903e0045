"""Split a reduction in two kernels, so that several tasks can share one output without atomics."""

from dataclasses import replace

from gingham.graph import expr as ex
from gingham.graph.index import Axis, Index
from gingham.graph.kernel import Buffer, Kernel, Reduction, Store, dense_address, points
from gingham.schedule.siblings import several, totals_of


def split_off_epilogue(kernel: Kernel, parts: Index) -> tuple[Axis, Kernel, Kernel]:
    """Return an axis over the parts, a kernel that stores one part's total, and one that finishes.

    The first kernel's store uses the new axis, and its template must supply that.
    """
    assert kernel.reduction
    part = Axis("part", parts)
    axes = kernel.axes if parts == 1 else (part, *kernel.axes)
    address, totals = (dense_address(axes),), totals_of(kernel.reduction)
    stores = tuple(Store(Buffer(total.dtype, points(axes)), address, total) for total in totals)
    partials = {s.value: ex.load(s.target, address, s.value.dtype) for s in stores}
    if parts == 1:
        finish = Kernel(kernel.axes, None, kernel.stores).with_swaps(partials)
    else:
        body = several(partials.values())
        combine = Reduction(kernel.reduction.op, (part,), body, is_contraction=False)
        finish = Kernel(kernel.axes, combine, kernel.stores)
    return part, replace(kernel, stores=stores), finish
