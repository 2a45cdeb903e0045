"""Depthwise convolutions and their like: a short reduction with a small, much reused operand."""

import functools
import itertools
from dataclasses import replace

from gingham.graph import expr as ex
from gingham.graph import index as ix
from gingham.graph.index import Axis
from gingham.graph.kernel import Kernel, dense_copy, points
from gingham.graph.passes.costs import strided_count
from gingham.schedule.siblings import several, totals_of

# A gather costs about this many contiguous loads.
LEAST_REUSE = 8
MOST_UNROLLED_NODES = 160
# Each tap that is joined has an accumulator, and a copy of the epilogue. Only long sums repay that.
MOST_TAPS = 9
FEWEST_STEPS = 128


def with_adjacent_operands(kernel: Kernel) -> list[Kernel]:
    """Copy what would be gathered again and again, in the order of the loops."""
    copies, swaps = [], {}
    for load in ex.walk([kernel.term]):
        if load.op != "load" or not kernel.axes or not ix.is_affine(address := load.attr[1][0]):
            continue
        loops = (*kernel.axes[:-1], *kernel.steps, kernel.axes[-1])
        own = tuple(axis for axis in loops if axis in ix.axes_of(address))
        is_gathered = ix.stride_along(address, kernel.axes[-1]) not in (0, 1)
        if is_gathered and LEAST_REUSE * ix.hint(points(own)) <= ix.hint(points(loops)):
            copy, swaps[load] = dense_copy(load, own)
            copies.append(copy)
    return [*copies, kernel.with_reduction(body=ex.replaced(kernel.term, swaps))]


def with_taps_joined(kernel: Kernel) -> Kernel:
    """Take the sums of neighbouring taps of a weight's gradient in one pass over their operands."""
    reduction, term = kernel.reduction, kernel.term
    assert reduction
    if (reduction.op, term.op) != ("add", "mul") or any(x.op != "load" for x in term.args):
        return kernel
    addresses = [factor.attr[1][0] for factor in term.args]
    if not kernel.axes or strided_count(addresses, kernel.axes[-1]):
        return kernel
    taps: list[Axis] = []
    for axis in reversed(kernel.axes[:-1]):
        is_shared = any(axis not in ix.axes_of(address) for address in addresses)
        count = points([axis, *taps])
        if is_shared and isinstance(count, int) and count <= MOST_TAPS:
            taps.append(axis)
    if not taps or ix.hint(points(kernel.steps)) < FEWEST_STEPS:
        return kernel
    places = itertools.product(*(range(axis.extent) for axis in taps))
    parts = [kernel.with_axes(dict(zip(taps, place, strict=True))) for place in places]
    joined = parts[0].with_reduction(body=several(part.term for part in parts))
    assert joined.reduction
    pairs = zip(parts, totals_of(joined.reduction), strict=True)
    stores = (part.with_swaps({reduction.total: total}).stores for part, total in pairs)
    return replace(joined, stores=tuple(itertools.chain(*stores)))


def unrolled(kernel: Kernel) -> Kernel:
    """Turn a reduction into a map, if its steps are few and vectors can run across outputs."""
    reduction = kernel.reduction
    assert reduction
    count = points(reduction.axes)
    if not (kernel.axes and isinstance(count, int)) or reduction.body.op == "several":
        return kernel
    strides = [ix.stride_along(at[0], kernel.axes[-1]) for _, at in ex.loads_in([reduction.body])]
    if count * len(ex.walk([reduction.body])) > MOST_UNROLLED_NODES or set(strides) - {0, 1}:
        return kernel
    terms = ex.at_every_point(reduction.body, reduction.axes)

    def combine(total: ex.Expr, term: ex.Expr) -> ex.Expr:
        if (reduction.op, term.op) == ("add", "mul") and term.dtype.is_float:
            return ex.call("fma", *term.args, total)
        return ex.call(reduction.op, total, term)

    total = functools.reduce(combine, terms)
    return replace(kernel, reduction=None).with_swaps({reduction.total: total})
