"""Batch, layer, group and weight normalization."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from gingham.graph import expr as ex
from gingham.graph import index as ix
from gingham.graph.dtypes import float32, uint8
from gingham.graph.expr import Expr
from gingham.graph.index import Index, Shape
from gingham.graph.values import Value, compute
from gingham.lowering import operands as op
from gingham.lowering.operands import apply, mean_dims, reduce_dims
from gingham.lowering.ops.tensor.reductions import moments, moments_over
from gingham.lowering.registry import Outcome, lowering, require
from gingham.lowering.strides import channels_last_if

# From this many elements, batch norm's first pass reads one image in `SAMPLED_SHARE`.
LEAST_SAMPLED = 1 << 16
SAMPLED_SHARE = 8


def _mixed(count: int) -> Callable[[Callable[..., Outcome]], Callable[..., Outcome]]:
    """Let the first `count` operands, and the first result, be half beside float32 parameters."""

    def wrap(function: Callable[..., Outcome]) -> Callable[..., Outcome]:
        def lower(*arguments: Any) -> Outcome:
            dtype, rest = op.require_floats(*arguments[:count]), arguments[count:]
            if not (
                dtype.is_half and any(isinstance(x, Value) and x.dtype is float32 for x in rest)
            ):
                return function(*arguments)
            outcome = function(*(op.cast(x, float32) for x in arguments[:count]), *rest)
            first, *others = outcome.results
            return replace(outcome, results=[first and op.cast(first, dtype), *others])

        return lower

    return wrap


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
    require(x.rank >= 2, "this shape")
    require(all(not v or ix.same_shape(v.shape, x.shape[1:2]) for v in vectors), "these shapes")
    return [v and op.reshape(v, (x.shape[1], *[1] * (x.rank - 2))) for v in vectors]


def _first_images(x: Value) -> Value | None:
    """The part of a large batch from which its mean is first guessed."""
    if x.rank == 2 or ix.hint(x.numel) < LEAST_SAMPLED:
        return None
    return compute((ix.ceil_div(x.shape[0], SAMPLED_SHARE), *x.shape[1:]), x.__getitem__)


@lowering("native_batch_norm _native_batch_norm_legit", strides=channels_last_if(0))
@_mixed(1)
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
    require(not x.is_empty, "an empty tensor")
    scale, shift, mean, variance = _per_channel(x, weight, bias, running_mean, running_variance)
    require((mean is None) == (variance is None), "one running statistic without the other")
    if not training:
        require(mean is not None, "no running statistics")
        assert mean and variance
        nothing = op.zeros((0,), x.dtype)
        y = _normalized(x, mean, _inverse_deviation(variance, eps), scale, shift)
        return Outcome([y, nothing, nothing])

    dims = [0, *range(2, x.rank)]
    mean, variance = moments_over(x, dims, _first_images(x))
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
@_mixed(2)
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
) -> Outcome:
    op.require_floats(grad, x)
    require(ix.same_shape(grad.shape, x.shape), "a gradient of this shape")
    statistics = (saved_mean, saved_inverse) if training else (running_mean, running_variance)
    require(not x.is_empty, "an empty tensor")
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
    return Outcome(op.only(wanted, [apply(Expr.__mul__, centered, gain), *vectors]))


@lowering("_native_batch_norm_legit.no_stats", strides=batch_norm.strides)
def batch_norm_alone(x: Value, weight: Value | None, bias: Value | None, *settings: Any) -> Outcome:
    return batch_norm(x, weight, bias, None, None, *settings)


@lowering("", strides=batch_norm.strides)
def frozen_batch_norm(*arguments: Any) -> Sequence[Value | None]:
    """`batch_norm` outside training. It names no op, since autograd must still see the parts."""
    return batch_norm(*arguments[:-1]).results[:1]


@lowering("_batch_norm_with_update", strides=batch_norm.strides)
def batch_norm_with_update(*arguments: Any) -> Outcome:
    outcome = batch_norm(*arguments[:5], True, *arguments[5:])
    return replace(outcome, results=[*outcome.results, op.zeros((0,), uint8)])


with_update_backward = lowering("batch_norm_backward", strides=batch_norm_backward.strides)(
    lambda *arguments: batch_norm_backward(*arguments[:-1])
)


def _trailing_dims(x: Value, shape: Shape, *parameters: Value | None) -> range:
    op.require_floats(x, *parameters)
    require(0 < len(shape) <= x.rank and 0 not in shape, "this shape")
    shapes = [x.shape[-len(shape) :], *(p.shape for p in parameters if p)]
    require(all(ix.same_shape(shape, other) for other in shapes), "unequal shapes")
    return range(x.rank - len(shape), x.rank)


@lowering("native_layer_norm")
@_mixed(1)
def layer_norm(
    x: Value, shape: Shape, weight: Value | None, bias: Value | None, eps: Expr
) -> Outcome:
    dims = _trailing_dims(x, shape, weight, bias)
    mean, variance = moments_over(x, dims)
    inverse = _inverse_deviation(variance, eps)
    return Outcome([_normalized(x, mean, inverse, weight, bias), mean, inverse])


@lowering("native_layer_norm_backward")
@_mixed(2)
def layer_norm_backward(
    grad: Value,
    x: Value,
    shape: Shape,
    mean: Value,
    inverse: Value,
    weight: Value | None,
    bias: Value | None,
    wanted: Sequence[bool],
) -> Outcome:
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
    totals = (
        reduce_dims("add", value, range(dims[0]), keepdim=False)
        for value in (apply(Expr.__mul__, grad, normalized), grad)
    )
    first = apply(lambda g, n, a, b, r: (g - a - n * b) * r, *terms)
    return Outcome(op.only(wanted, [first, *totals]))


class _ChannelGroups:
    """The groups of a group norm. Each pass over the pixels goes by channel, so that its loops are
    those of the layers around it. Only the small sums for each channel are added up by group.
    """

    def __init__(self, x: Value, batch: Index, channels: Index, pixels: Index, count: int) -> None:
        require(
            count > 0 and ix.same(channels % count, 0) and channels * pixels != 0, "these groups"
        )
        require(
            x.rank > 1
            and ix.same_shape(
                (*x.shape[:2], x.numel), (batch, channels, batch * channels * pixels)
            ),
            "these sizes",
        )
        self.shape, self._width = (batch, count), int(channels) // count
        self._pixel_dims, self._ones = range(2, x.rank), (1,) * (x.rank - 2)
        self._size = ex.from_index(self._width * pixels, x.dtype)

    def pixel_sums(self, x: Value) -> Value:
        return reduce_dims("add", x, self._pixel_dims)

    def mean(self, sums: Value) -> Value:
        total = reduce_dims("add", op.reshape(sums, (*self.shape, self._width)), [2], False)
        return apply(lambda t: t / self._size, total)

    def by_channel(self, statistic: Value) -> Value:
        """Each group's statistic, repeated for its channels."""
        shape = (self.shape[0], self.shape[1] * self._width, *self._ones)
        # Adding zero gets it stored. A bare view would put its division into every reader.
        return compute(shape, lambda at: statistic[at[0], at[1] // self._width] + 0)


@lowering("native_group_norm", strides=channels_last_if(0))
@_mixed(1)
def group_norm(x: Value, weight: Value | None, bias: Value | None, *sizes_and_eps: Any) -> Outcome:
    *sizes, eps = sizes_and_eps
    groups, parameters = _ChannelGroups(x, *sizes), _per_channel(x, weight, bias)
    mean, variance = moments(
        x, lambda terms: groups.mean(groups.pixel_sums(terms)), groups.by_channel
    )
    center, inverse = groups.by_channel(mean), _inverse_deviation(variance, eps)
    return Outcome([_normalized(x, center, groups.by_channel(inverse), *parameters), mean, inverse])


@lowering("native_group_norm_backward", strides=channels_last_if(1))
@_mixed(2)
def group_norm_backward(
    grad: Value, x: Value, mean: Value, inverse: Value, weight: Value | None, *sizes_and_wanted: Any
) -> Outcome:
    op.require_floats(grad, x, mean, inverse, weight)
    *sizes, wanted = sizes_and_wanted
    groups, (scale,) = _ChannelGroups(x, *sizes), _per_channel(x, weight)
    require(ix.same_shape(grad.shape, x.shape), "a gradient of this shape")
    require(all(ix.same_shape(v.shape, groups.shape) for v in (mean, inverse)), "these statistics")
    center, spread = groups.by_channel(mean), groups.by_channel(inverse)
    total = groups.pixel_sums(grad)
    moment = groups.pixel_sums(apply(lambda g, e, m: g * (e - m), grad, x, center))
    moment = apply(Expr.__mul__, moment, spread)

    def scaled(value: Value) -> Value:
        return apply(Expr.__mul__, value, scale) if scale else value

    offset = groups.by_channel(apply(Expr.__mul__, groups.mean(scaled(total)), inverse))
    slope = groups.by_channel(apply(lambda s, r: s * r * r, groups.mean(scaled(moment)), inverse))
    terms = grad, scaled(spread), offset, x, center, slope
    first = apply(lambda g, gain, a, e, m, b: g * gain - a - (e - m) * b, *terms)
    vectors = (op.flattened(reduce_dims("add", sums, [0])) for sums in (moment, total))
    return Outcome(op.only(wanted, [first, *vectors]))


def _other_dims(direction: Value, length: Value, dim: int) -> list[int]:
    require(not op.require_floats(direction, length).is_half, "a half type")
    require(0 <= dim < direction.rank and not direction.is_empty, "this dimension")
    wanted = op.replaced((1,) * direction.rank, dim, direction.shape[dim])
    require(ix.same_shape(length.shape, wanted), "lengths of this shape")
    return [other for other in range(direction.rank) if other != dim]


@lowering("_weight_norm_interface")
def weight_norm(direction: Value, length: Value, dim: int) -> list[Value]:
    squares = apply(lambda v: v * v, direction)
    norm = apply(op.sqrt, reduce_dims("add", squares, _other_dims(direction, length, dim)))
    return [apply(lambda v, g, n: v * (g / n), direction, length, norm), norm]


@lowering("_weight_norm_interface_backward")
def weight_norm_backward(
    grad: Value, direction: Value, length: Value, norm: Value, dim: int
) -> list[Value]:
    total = reduce_dims(
        "add", apply(Expr.__mul__, grad, direction), _other_dims(direction, length, dim)
    )
    along = apply(Expr.__truediv__, total, norm)
    return [
        apply(
            lambda d, v, g, n, a: g / n * (d - v * (a / n)), grad, direction, length, norm, along
        ),
        along,
    ]
