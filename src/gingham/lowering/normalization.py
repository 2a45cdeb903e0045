"""Batch and layer normalization."""

from collections.abc import Sequence

from gingham.graph import expr as ex
from gingham.graph import index as ix
from gingham.graph.expr import Expr
from gingham.graph.index import Shape
from gingham.graph.values import Value, full
from gingham.lowering import operands as op
from gingham.lowering.operands import apply, mean_dims, reduce_dims
from gingham.lowering.reductions import squared_deviations
from gingham.lowering.registry import Outcome, lowering, require
from gingham.lowering.strides import channels_last_if


def _inverse_deviation(variance: Value, eps: Expr) -> Value:
    return apply(lambda v: 1 / op.sqrt(v + eps.cast(v.dtype)), variance)


def _normalized(
    x: Value, mean: Value, inverse: Value, weight: Value | None, bias: Value | None
) -> Value:
    y = apply(lambda e, m, r: (e - m) * r, x, mean, inverse)
    y = apply(Expr.__mul__, y, weight) if weight else y
    return apply(Expr.__add__, y, bias) if bias else y


def _per_channel(x: Value, *vectors: Value | None) -> list[Value | None]:
    """Each vector, shaped to broadcast over dimension 1."""
    op.require_floats(x, *vectors)
    require(x.rank >= 2 and not x.is_empty, "this shape")
    require(all(not v or ix.same_shape(v.shape, x.shape[1:2]) for v in vectors), "these shapes")
    return [v and op.reshape(v, (x.shape[1], *[1] * (x.rank - 2))) for v in vectors]


@lowering("native_batch_norm", strides=channels_last_if(0))
def batch_norm(
    x: Value,
    weight: Value | None,
    bias: Value | None,
    running_mean: Value | None,
    running_variance: Value | None,
    training: bool,
    momentum: Expr,
    eps: Expr,
) -> Outcome:
    scale, shift, mean, variance = _per_channel(x, weight, bias, running_mean, running_variance)
    require((mean is None) == (variance is None), "one running statistic without the other")
    if not training:
        require(mean is not None, "no running statistics")
        assert mean and variance
        nothing = full((0,), ex.const(0, x.dtype))
        y = _normalized(x, mean, _inverse_deviation(variance, eps), scale, shift)
        return Outcome([y, nothing, nothing])

    dims = [0, *range(2, x.rank)]
    mean = mean_dims(x, dims)
    variance = mean_dims(squared_deviations(x, mean), dims)
    inverse = _inverse_deviation(variance, eps)
    count = ex.from_index(ix.product(x.shape[dim] for dim in dims), x.dtype)
    unbiased = apply(lambda v: v * (count / (count - 1)), variance)
    rate = momentum.cast(x.dtype)
    writes = [
        (old, apply(lambda a, b: rate * b + (1 - rate) * a, old, op.reshape(new, old.shape)))
        for old, new in ((running_mean, mean), (running_variance, unbiased))
        if old
    ]
    saved = [op.reshape(statistic, x.shape[1:2]) for statistic in (mean, inverse)]
    return Outcome([_normalized(x, mean, inverse, scale, shift), *saved], writes)


@lowering("native_batch_norm_backward", strides=channels_last_if(1))
def batch_norm_backward(
    grad: Value,
    x: Value,
    weight: Value | None,
    running_mean: Value | None,
    running_variance: Value | None,
    saved_mean: Value | None,
    saved_inverse: Value | None,
    training: bool,
    eps: Expr,
    wanted: Sequence[bool],
) -> list[Value | None]:
    op.require_floats(grad, x)
    require(ix.same_shape(grad.shape, x.shape), "a gradient of this shape")
    statistics = (saved_mean, saved_inverse) if training else (running_mean, running_variance)
    scale, mean, spread = _per_channel(x, weight, *statistics)
    require(mean is not None and spread is not None, "no statistics")
    assert mean and spread
    inverse = spread if training else _inverse_deviation(spread, eps)
    dims = [0, *range(2, x.rank)]
    count = ex.from_index(ix.product(x.shape[dim] for dim in dims), x.dtype)

    total = reduce_dims("add", grad, dims)
    moment = reduce_dims("add", apply(lambda g, e, m: g * (e - m), grad, x, mean), dims)
    centered = grad
    if training:
        offset = apply(lambda t: t / count, total)
        slope = apply(lambda t, r: t * r * r / count, moment, inverse)
        centered = apply(lambda g, e, m, a, b: g - a - (e - m) * b, grad, x, mean, offset, slope)
    gain = apply(Expr.__mul__, inverse, scale) if scale else inverse
    vectors = (op.reshape(v, x.shape[1:2]) for v in (apply(Expr.__mul__, moment, inverse), total))
    return op.only(wanted, [apply(Expr.__mul__, centered, gain), *vectors])


def _trailing_dims(x: Value, shape: Shape, *parameters: Value | None) -> range:
    op.require_floats(x, *parameters)
    require(0 < len(shape) <= x.rank and not x.is_empty, "this shape")
    shapes = [x.shape[-len(shape) :], *(p.shape for p in parameters if p)]
    require(all(ix.same_shape(shape, other) for other in shapes), "unequal shapes")
    return range(x.rank - len(shape), x.rank)


@lowering("native_layer_norm")
def layer_norm(
    x: Value, shape: Shape, weight: Value | None, bias: Value | None, eps: Expr
) -> list[Value]:
    dims = _trailing_dims(x, shape, weight, bias)
    mean = mean_dims(x, dims)
    inverse = _inverse_deviation(mean_dims(squared_deviations(x, mean), dims), eps)
    return [_normalized(x, mean, inverse, weight, bias), mean, inverse]


@lowering("native_layer_norm_backward")
def layer_norm_backward(
    grad: Value,
    x: Value,
    shape: Shape,
    mean: Value,
    inverse: Value,
    weight: Value | None,
    bias: Value | None,
    wanted: Sequence[bool],
) -> list[Value | None]:
    dims = _trailing_dims(x, shape, weight, bias)
    op.require_floats(grad, x, mean, inverse)
    require(ix.same_shape(grad.shape, x.shape), "a gradient of this shape")
    rows = x.shape[: dims[0]] + (1,) * len(dims)
    require(all(ix.same_shape(v.shape, rows) for v in (mean, inverse)), "these statistics")
    normalized = _normalized(x, mean, inverse, None, None)
    scaled = apply(Expr.__mul__, grad, weight) if weight else grad
    offset = mean_dims(scaled, dims)
    slope = mean_dims(apply(Expr.__mul__, scaled, normalized), dims)
    terms = (scaled, normalized, offset, slope, inverse)
    x_gradient = apply(lambda g, n, a, b, r: (g - a - n * b) * r, *terms)
    totals = (
        reduce_dims("add", value, range(dims[0]), keepdim=False)
        for value in (apply(Expr.__mul__, grad, normalized), grad)
    )
    return op.only(wanted, [x_gradient, *totals])
