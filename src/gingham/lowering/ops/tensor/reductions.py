"""Sums, extremes, norms and variances."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from gingham.graph import expr as ex
from gingham.graph import index as ix
from gingham.graph.dtypes import DType, boolean, int64, uint8
from gingham.graph.expr import Expr, select
from gingham.graph.index import Shape
from gingham.graph.values import Value, compute
from gingham.lowering import operands as op
from gingham.lowering.operands import apply, mean_dims, reduce_dims
from gingham.lowering.ops.pointwise.arithmetic import power_of
from gingham.lowering.ops.tensor.products import product_over
from gingham.lowering.registry import Lowering, lowering, lowerings, require

Dims = Sequence[int] | int | None
# What PyTorch adds to a norm before dividing by it.
_RENORM_MARGIN = 1e-7
# A variance below this share of the squared deviations is only their rounding.
_FLAT = 1e-5
_ORDERS = {1: (0, 1, 2, math.inf, -math.inf)}


def _dims(x: Value, dims: Dims) -> list[int]:
    """The dimensions to reduce, counted from 0. None or an empty list means all of them."""
    listed = [dims] if isinstance(dims, int) else dims
    if not listed:
        return list(range(x.rank))
    normalized = [op.normalize_dim(dim, x.rank) for dim in listed]
    require(len(set(normalized)) == len(normalized), "a repeated dimension")
    return normalized if x.rank else []


def _nonempty_dims(x: Value, dims: Dims) -> list[int]:
    folded = _dims(x, dims)
    require(all(x.shape[dim] != 0 for dim in folded), "an empty dimension")
    return folded


def _accumulated(fold: str, x: Value, dims: Dims, keepdim: bool, dtype: DType | None) -> Value:
    dtype = dtype or (x.dtype if x.dtype.is_float else int64)
    x, folded = op.cast(x, dtype), _dims(x, dims)
    if fold == "mul" and dtype.is_float and not x.is_empty:
        return product_over(x, folded, keepdim)
    return reduce_dims(fold, x, folded, keepdim)


sum_and_product = lowerings({"sum.dim_IntList": "add", "prod.dim_int": "mul"})(_accumulated)
sum_all = lowering("sum")(lambda x, dtype: _accumulated("add", x, None, False, dtype))
product_all = lowering("prod")(lambda x, dtype: _accumulated("mul", x, None, False, dtype))


@lowering("mean.dim")
def mean(x: Value, dims: Dims, keepdim: bool, dtype: DType | None) -> Value:
    x = op.cast(x, dtype or x.dtype)
    op.require_floats(x)
    return mean_dims(x, _dims(x, dims), keepdim)


mean_all = lowering("mean")(lambda x, dtype: mean(x, None, False, dtype))


def _extreme(fold: str) -> Lowering[Value]:
    @lowering(f"a{fold} {fold}", foreach=fold if fold == "max" else None)
    def extreme(x: Value, dims: Dims = None, keepdim: bool = False) -> Value:
        return reduce_dims(fold, x, _nonempty_dims(x, dims), keepdim)

    return extreme


def _extreme_and_place(fold: str, x: Value, dim: Dims, keepdim: bool) -> tuple[Value, Value]:
    """The extreme, and the first place that holds it. NaN is the extreme wherever it occurs."""
    dims = _nonempty_dims(x, dim)
    best = reduce_dims(fold, x, dims)
    strides = ix.dense_strides(tuple(x.shape[dim] for dim in dims))

    def candidate(position: Shape) -> Expr:
        place = ex.from_index(ix.dot((position[dim] for dim in dims), strides))
        return select(x[position].eq(best[position]) | x[position].is_nan(), place, int64.highest)

    place = reduce_dims("min", compute(x.shape, candidate), dims, keepdim)
    return op.reshape(best, place.shape), place


def _place_of(fold: str, x: Value, dim: int | None, keepdim: bool) -> Value:
    require(x.dtype is not boolean, "bool")
    return _extreme_and_place(fold, x, dim, keepdim)[1]


largest, smallest = _extreme("max"), _extreme("min")
argmax, argmin = lowerings({"argmax": "max", "argmin": "min"})(_place_of)
with_places = lowerings({"max.dim": "max", "min.dim": "min"})(_extreme_and_place)


@lowerings({"any any.dim any.dims": "max", "all all.dim all.dims": "min"})
def truth(fold: str, x: Value, dims: Dims = None, keepdim: bool = False) -> Value:
    """`any` or `all`. Unlike in other reductions, an empty list means no dimension."""
    found = reduce_dims(fold, op.cast(x, boolean), [] if dims == () else _dims(x, dims), keepdim)
    return op.cast(found, uint8 if x.dtype is uint8 else boolean)


@lowering("aminmax")
def both_extremes(x: Value, dim: int | None, keepdim: bool) -> list[Value]:
    return [smallest(x, dim, keepdim), largest(x, dim, keepdim)]


@lowering("count_nonzero.dim_IntList")
def count_nonzero(x: Value, dims: Dims) -> Value:
    return _accumulated("add", op.cast(x, boolean), dims, False, int64)


@lowering("nansum")
def sum_of_numbers(x: Value, *arguments: Any) -> Value:
    return _accumulated("add", apply(lambda e: select(e.is_nan(), 0, e), x), *arguments)


@lowering("trace")
def trace(x: Value) -> Value:
    require(x.rank == 2 and x.dtype is not boolean, "this tensor")
    diagonal = compute([ix.minimum(*x.shape)], lambda at: x[at * 2])
    return _accumulated("add", diagonal, None, False, None)


@lowering("linalg_vector_norm", special=_ORDERS)
def vector_norm(x: Value, order: Expr, dims: Dims, keepdim: bool, dtype: DType | None) -> Value:
    require(op.promote(op.require_floats(x), dtype or x.dtype) is (dtype or x.dtype), "this type")
    x = op.cast(x, dtype or x.dtype)
    has_identity = order.op == "const" and 0 <= order.attr < math.inf
    folded = (_dims if has_identity else _nonempty_dims)(x, dims)
    order = order.cast(x.dtype)
    if order.is_const(math.inf) or order.is_const(-math.inf):
        return reduce_dims("max" if order.attr > 0 else "min", apply(abs, x), folded, keepdim)
    if order.is_const(0):
        return reduce_dims("add", apply(lambda e: e.ne(0).cast(e.dtype), x), folded, keepdim)
    total = reduce_dims("add", apply(lambda e: power_of(abs(e), order), x), folded, keepdim)
    root = ex.const(1 / order.attr, x.dtype) if order.op == "const" else 1 / order
    return apply(lambda e: power_of(e, root), total)


@lowering("norm.ScalarOpt_dim norm.ScalarOpt_dim_dtype", special=_ORDERS)
def norm(
    x: Value, order: Expr | None, dims: Dims, keepdim: bool, dtype: DType | None = None
) -> Value:
    return vector_norm(x, ex.const(2, int64) if order is None else order, dims, keepdim, dtype)


@lowering("renorm", special=_ORDERS, accepts=lambda x, order, dim, most: order > 0 and most >= 0)
def renormalize(x: Value, order: Expr, dim: int, most: Expr) -> Value:
    require(x.rank > 1, "fewer than two dimensions")
    others = [other for other in range(x.rank) if other != op.normalize_dim(dim, x.rank)]
    norms, most = vector_norm(x, order, others, True, None), most.cast(x.dtype)
    return apply(lambda e, n: e * select(n > most, most / (n + _RENORM_MARGIN), 1), x, norms)


norm_of_each = lowering("", foreach="norm", special=_ORDERS)(
    lambda x, order, dtype: vector_norm(x, order, None, False, dtype)
)


def moments(
    x: Value,
    mean: Callable[[Value], Value],
    spread: Callable[[Value], Value],
    sample: Value | None = None,
) -> list[Value]:
    """The mean and the biased variance. `mean` averages, and `spread` broadcasts its result.

    The mean of squares less the squared mean loses digits, so a second pass takes the deviations.
    It also corrects the first mean, whose rounding would make a flat image vary.

    The first pass may read only a `sample`. The mean of one part in `n` lies within
    `sqrt(n - 1)` deviations of the whole's, so the variance's error grows `n` times at the worst.
    """
    rough = apply(lambda m: select(op.is_finite(m), m, 0), mean(sample or x))
    center = spread(rough)
    deviations = apply(Expr.__sub__, x, center)
    # Not the same map twice, which would then be stored.
    squares = apply(lambda e, m: (e - m) * (e - m), x, center)
    shift, square = mean(deviations), mean(squares)

    def variance(shift: Expr, square: Expr) -> Expr:
        rest = square - shift * shift
        return select(rest < square * _FLAT, 0, rest)

    return [apply(Expr.__add__, rough, shift), apply(variance, shift, square)]


def moments_over(x: Value, dims: Sequence[int], sample: Value | None = None) -> list[Value]:
    return moments(x, lambda terms: mean_dims(terms, dims), lambda mean: mean, sample)


@lowering("var_mean.correction", special={2: (0, 1)})
def variance_and_mean(x: Value, dims: Dims, correction: Expr | None, keepdim: bool) -> list[Value]:
    dtype, folded = op.require_floats(x), _dims(x, dims)
    count = ex.from_index(ix.product(x.shape[dim] for dim in folded), dtype)
    freedom = ex.maximum(count - (1 if correction is None else correction.cast(dtype)), 0)
    mean, biased = moments_over(x, folded)
    results = [apply(lambda e: e * count / freedom, biased), mean]
    shape = tuple(size for dim, size in enumerate(x.shape) if dim not in folded)
    return results if keepdim else [op.reshape(result, shape) for result in results]


@lowering("std_mean.correction", special=variance_and_mean.special)
def deviation_and_mean(*arguments: Any) -> list[Value]:
    variance, mean = variance_and_mean(*arguments)
    return [apply(op.sqrt, variance), mean]


def _without_mean(name: str, both: Lowering[list[Value]]) -> Lowering[Value]:
    return lowering(f"{name}.correction", special=both.special)(lambda *given: both(*given)[0])


variance = _without_mean("var", variance_and_mean)
deviation = _without_mean("std", deviation_and_mean)
