"""Takes neighbouring sums over the same data in one pass, such as a norm's two in its gradient."""

from collections.abc import Iterable
from dataclasses import replace

from gingham.graph import expr as ex
from gingham.graph.expr import Expr
from gingham.graph.kernel import Kernel, Reduction

MOST_BUFFERS = 24


def totals_of(reduction: Reduction) -> dict[Expr, Expr]:
    """Each total, and what it folds."""
    if reduction.body.op != "several":
        return {reduction.total: reduction.body}
    return {ex.node("total", x.dtype, attr=n): x for n, x in enumerate(reduction.body.args)}


def several(terms: Iterable[Expr]) -> Expr:
    args = tuple(terms)
    return args[0] if len(args) == 1 else ex.node("several", args[0].dtype, args)


def with_siblings_joined(kernels: Iterable[Kernel]) -> list[Kernel]:
    result: list[Kernel] = []
    for kernel in kernels:
        if result and (joined := joined_sibling(result[-1], kernel)):
            result[-1] = joined
        else:
            result.append(kernel)
    return result


def joined_sibling(first: Kernel, second: Kernel) -> Kernel | None:
    one, other = first.reduction, second.reduction
    if not (one and other) or one.is_contraction or one.body.op == "several":
        return None
    if replace(other, body=one.body) != one or first.axes != second.axes:
        return None
    # The second's epilogue may use the first's results, as a variance uses the mean's correction.
    results = {ex.load(s.target, s.indices, s.value.dtype): s.value for s in first.stores}
    if not results.keys().isdisjoint(ex.walk([other.body])):
        return None
    marks = {load: ex.node("total", load.dtype, attr=load) for load in results}
    second = second.with_swaps(marks)
    written = [{buffer for buffer, _ in kernel.writes()} for kernel in (first, second)]
    used = [{buffer for buffer, _ in k.reads() + k.writes()} for k in (first, second)]
    is_apart = written[0].isdisjoint(used[1]) and written[1].isdisjoint(used[0])
    shares = not set(ex.loads_in([one.body])).isdisjoint(ex.loads_in([other.body]))
    is_float = one.body.dtype is other.body.dtype and one.body.dtype.is_float
    if not (is_apart and shares and is_float and len(used[0] | used[1]) <= MOST_BUFFERS):
        return None
    # A check's flag is a bool, and keeps a launch of its own.
    if not all(store.target.dtype.is_float for store in first.stores + second.stores):
        return None
    both = replace(one, body=several([one.body, other.body]))
    first_total, second_total = totals_of(both)
    stores = first.with_swaps({one.total: first_total}).stores
    swaps = {mark: store.value for mark, store in zip(marks.values(), stores, strict=True)}
    swaps[one.total] = second_total
    return Kernel(first.axes, both, stores + second.with_swaps(swaps).stores)
