"""Running sums, products and extremes: by brute force within blocks, then over their totals."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from gingham.graph import expr as ex
from gingham.graph import index as ix
from gingham.graph.dtypes import DType, boolean, int64
from gingham.graph.expr import Expr, select
from gingham.graph.index import Shape
from gingham.graph.values import Value, compute, identity_of, reduce
from gingham.lowering import operands as op
from gingham.lowering.elementary import add_logarithms
from gingham.lowering.registry import Lowering, lowering, require
from gingham.lowering.windows import or_else

BLOCK = 32
# A length that keeps changing is one block up to here, so that its growth needs no new plan.
LONGEST_CHANGING_BLOCK = 1024


class _Monoid(NamedTuple):
    identity: float
    combine: Callable[[Expr, Expr], Expr]
    fold: Callable[[Shape, Shape, Callable[[Shape, Shape], Expr]], Value]


def _monoid(name: str, dtype: DType) -> _Monoid:
    return _Monoid(identity_of(name, dtype), partial(ex.call, name), partial(reduce, name))


def _log_sum_exp(shape: Shape, steps: Shape, body: Callable[[Shape, Shape], Expr]) -> Value:
    top = op.apply(lambda x: select(op.is_finite(x), x, 0), reduce("max", shape, steps, body))
    total = reduce("add", shape, steps, lambda at, step: op.exp(body(at, step) - top[at]))
    return op.apply(lambda t, m: op.log(t) + m, total, top)


def _along_rows(monoid: _Monoid, x: Value) -> Value:
    *outer, length = x.shape
    if length <= (BLOCK if isinstance(length, int) else LONGEST_CHANGING_BLOCK):

        def term(at: Shape, step: Shape) -> Expr:
            return select(ex.from_index(at[-1] - step[0]) >= 0, x[at[:-1] + step], monoid.identity)

        return monoid.fold(x.shape, (length,), term)
    shape = (*outer, ix.ceil_div(length, BLOCK), BLOCK)
    blocks = compute(
        shape, lambda at: or_else(x, (*at[:-2], at[-2] * BLOCK + at[-1]), monoid.identity)
    )
    within = _along_rows(monoid, blocks)
    totals = _along_rows(monoid, compute(shape[:-1], lambda at: within[(*at, BLOCK - 1)]))
    joined = compute(
        shape,
        lambda at: monoid.combine(
            or_else(totals, (*at[:-2], at[-2] - 1), monoid.identity), within[at]
        ),
    )
    return compute(x.shape, lambda at: joined[(*at[:-1], at[-1] // BLOCK, at[-1] % BLOCK)])


def _scan(monoid: _Monoid, x: Value, dim: int) -> Value:
    dim = op.normalize_dim(dim, x.rank)
    if x.is_empty or not x.rank:
        return x
    return op.moved(_along_rows(monoid, op.moved(x, dim, -1)), -1, dim)


def running(name: str, x: Value, dim: int = -1) -> Value:
    return _scan(_monoid(name, x.dtype), x, dim)


def _accumulation(name: str, fold: str) -> Lowering:
    @lowering(name)
    def accumulate(x: Value, dim: int, dtype: DType | None) -> Value:
        require(dtype is not boolean, "bool")
        return running(fold, op.cast(x, dtype or (x.dtype if x.dtype.is_float else int64)), dim)

    return accumulate


def _extreme(fold: str) -> Lowering:
    @lowering(f"cum{fold}")
    def extreme(x: Value, dim: int) -> tuple[Value, Value]:
        """The place is that of the last element to reach the extreme."""
        best = running(fold, x, dim)

        def candidate(at: Shape) -> Expr:
            return select(
                x[at].eq(best[at]) | x[at].is_nan(), ex.from_index(at[dim] if at else 0), 0
            )

        return best, running("max", compute(x.shape, candidate), dim)

    return extreme


cumsum, cumprod = _accumulation("cumsum", "add"), _accumulation("cumprod", "mul")
cummax, cummin = _extreme("max"), _extreme("min")


@lowering("_logcumsumexp")
def log_cumsum_exp(x: Value, dim: int) -> Value:
    op.require_floats(x)
    return _scan(_Monoid(-math.inf, add_logarithms, _log_sum_exp), x, dim)
