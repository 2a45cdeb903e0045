"""Random ops. A draw depends only on the op's key and the element's position in row-major order,
so fusion, layout and the number of threads cannot change it."""

from collections.abc import Callable
from typing import Any

from gingham.graph import expr as ex
from gingham.graph import index as ix
from gingham.graph.dtypes import boolean, float32, float64, int32, int64, uint32
from gingham.graph.expr import Expr, select
from gingham.graph.index import Index, Shape
from gingham.graph.values import Value, compute, full
from gingham.lowering import operands as op
from gingham.lowering.elementary import sin_pi
from gingham.lowering.halves import rounded, tensor_type, working_type
from gingham.lowering.operands import Operand, apply
from gingham.lowering.reductions import argmax
from gingham.lowering.registry import Lowering, Outcome, lowering, require
from gingham.lowering.scans import running
from gingham.lowering.searching import count_leading
from gingham.lowering.sorting import order_of
from gingham.lowering.strides import like_first, like_operands

_FRACTION_BITS = 24
# Turns an op's key into a second one: 2^64 over the golden ratio, as a signed number.
_NEXT_KEY = -0x61C8864680B583EB


def _words(shape: Shape, key: Expr) -> Value:
    require(ix.product(shape) <= 2**32, "more than 2^32 random numbers at once")

    def draw(position: Shape) -> Expr:
        counter = ex.from_index(ix.dot(position, ix.dense_strides(shape)), uint32)
        return ex.call("random", counter, key.cast(uint32), (key >> 32).cast(uint32))

    return compute(shape, draw)


def _uniform(shape: Shape, key: Expr) -> Value:
    """float32 in [0, 1)."""
    return apply(
        lambda bits: (
            (bits >> 32 - _FRACTION_BITS).bitcast(int32).cast(float32) * 2.0**-_FRACTION_BITS
        ),
        _words(shape, key),
    )


def _fractions(x: Value, key: Expr) -> Value:
    """In [0, 1), with as many digits as the type of `x` holds."""
    coarse = op.cast(_uniform(x.shape, key), working_type(op.require_floats(x)))
    if x.dtype is not float64:
        return coarse
    fine = op.cast(_uniform(x.shape, key + _NEXT_KEY), float64)
    return apply(lambda high, low: high + low * 2.0**-_FRACTION_BITS, coarse, fine)


def _inner_fractions(shape: Shape, key: Expr) -> Value:
    """float32 in (0, 1)."""
    half_step = 2.0**-_FRACTION_BITS
    return apply(
        lambda u: op.floor(u * (0.5 / half_step)) * (2 * half_step) + half_step,
        _uniform(shape, key),
    )


def _standard_normal(shape: Shape, key: Expr) -> Value:
    """Box and Muller's transform. The sine over half a turn is distributed as over a whole one."""
    return apply(
        lambda radial, angular: op.sqrt(-2 * op.log(1 - radial)) * ex.call("sinpi", angular - 0.5),
        _uniform(shape, key),
        _uniform(shape, key + _NEXT_KEY),
    )


def _standard_exponential(shape: Shape, key: Expr) -> Value:
    return apply(lambda u: -op.log(u), _inner_fractions(shape, key))


def _bits(shape: Shape, key: Expr) -> Value:
    """Nonnegative int64s."""
    return apply(
        lambda high, low: (high >> 1).cast(int64) << 32 | low.cast(int64),
        _words(shape, key),
        _words(shape, key + _NEXT_KEY),
    )


@lowering("uniform", strides=like_first, is_random=True, accepts=lambda x, low, high: low <= high)
def uniform(x: Value, low: Expr, high: Expr, key: Expr) -> Value:
    fractions = _fractions(x, key)
    low, high = low.cast(fractions.dtype), high.cast(fractions.dtype)

    def scaled(fraction: Expr) -> Expr:
        value = low + fraction * (high - low)
        return select(rounded(value, tensor_type(x)) < high, value, low).cast(x.dtype)

    return apply(scaled, fractions)


def _transformed(
    name: str, source: Callable[[Shape, Expr], Value], accepts: Callable[..., bool]
) -> Callable[[Callable[..., Expr]], Lowering]:
    """Register an in-place op that is a function of one draw from `source`, and of its numbers."""

    def register(transform: Callable[..., Expr]) -> Lowering:
        @lowering(name, is_random=True, accepts=lambda x, *numbers: accepts(*numbers))
        def draw(x: Value, *numbers_and_key: Expr) -> Value:
            *numbers, key = numbers_and_key
            dtype = op.require_floats(x)
            numbers = [number.cast(dtype) for number in numbers]
            return apply(lambda e: transform(e.cast(dtype), *numbers), source(x.shape, key))

        return draw

    return register


@_transformed("normal_", _standard_normal, lambda mean, std: std >= 0)
def normal(draw: Expr, mean: Expr, std: Expr) -> Expr:
    return mean + std * draw


@_transformed("log_normal_", _standard_normal, lambda mean, std: std > 0)
def log_normal(draw: Expr, mean: Expr, std: Expr) -> Expr:
    return op.exp(mean + std * draw)


@_transformed("exponential_", _standard_exponential, lambda rate: rate > 0)
def exponential(draw: Expr, rate: Expr) -> Expr:
    return draw / rate


@_transformed("geometric_", _standard_exponential, lambda p: 0 < p < 1)
def geometric(draw: Expr, p: Expr) -> Expr:
    return ex.call("ceil", draw / -op.log1p(-p))


@_transformed("cauchy_", _inner_fractions, lambda median, scale: scale > 0)
def cauchy(draw: Expr, median: Expr, scale: Expr) -> Expr:
    return median + scale * sin_pi(draw - 0.5) / sin_pi(draw)


@lowering("normal.Tensor_float normal.float_Tensor normal.Tensor_Tensor", is_random=True)
def normal_around(mean: Operand, std: Operand, key: Expr) -> Outcome:
    tensors = [x for x in (mean, std) if isinstance(x, Value)]
    dtype = op.require_floats(*tensors)
    draws = _standard_normal(op.broadcast_shapes(x.shape for x in tensors), key)
    result = apply(lambda m, s, e: m.cast(dtype) + s.cast(dtype) * e.cast(dtype), mean, std, draws)
    return Outcome([result], failed=op.any_of(apply(lambda s: ~(s >= 0), std)))


def _is_drawable(x: Any, *bounds: int | None) -> bool:
    low, high = (0, *bounds)[-2:]
    if low is None or high is None or not 0 < high - low < 2**62:
        return False
    # PyTorch moves bounds that a float type cannot count up to.
    return not x.is_floating_point() or max(-low, high) <= 2 ** (8 if x.itemsize == 2 else 24)


@lowering(
    "random_.from random_.to",
    is_random=True,
    special={1: (), 2: ()},
    accepts=_is_drawable,
    numbers_must_fit=True,
)
def integers(x: Value, *bounds_and_key: Expr | None) -> Value:
    low, high, key = (ex.const(0, int64), *bounds_and_key)[-3:]
    require(high is not None and x.dtype is not boolean, "no upper bound, or bool")
    assert low is not None and high is not None and key is not None
    return apply(
        lambda bits: (low + ex.call("rem", bits, high - low)).cast(x.dtype), _bits(x.shape, key)
    )


@lowering("randperm.generator_out", is_random=True)
def permutation(length: Index, out: Value, key: Expr) -> Outcome:
    require(ix.same_shape(out.shape, (length,)) and out.dtype in (int32, int64), "this result")
    return Outcome(writes=[(out, op.cast(order_of(_bits(out.shape, key), length), out.dtype))])


@lowering("multinomial", is_random=True)
def multinomial(weights: Value, count: Index, with_replacement: bool, key: Expr) -> Outcome:
    weights = op.cast(weights, working_type(op.require_floats(weights)))
    require(weights.rank in (1, 2) and 0 < weights.shape[-1] <= 2**24, "this shape")
    require(count > 0 and (with_replacement or count <= weights.shape[-1]), "this many samples")
    total = op.reduce_dims("add", weights, [weights.rank - 1])
    invalid = (
        apply(lambda w: ~((w >= 0) & op.is_finite(w)), weights),
        apply(lambda t: t.eq(0), total),
    )
    if with_replacement and count > 1:
        # Only places with a weight may step up, however the sums were rounded.
        ends = running(
            "max", apply(lambda w, end: select(w > 0, end, 0), weights, running("add", weights))
        )
        shape, last = (*weights.shape[:-1], count), weights.shape[-1] - 1
        draws = op.cast(_inner_fractions(shape, key), weights.dtype)
        places = count_leading(
            shape, last, lambda at, n: ends[(*at[:-1], n)] < draws[at] * ends[(*at[:-1], last)]
        )
    else:
        # Of exponential clocks that run at the weights' rates, the first to ring are a sample.
        speeds = apply(
            lambda w, e: w / e.cast(w.dtype), weights, _standard_exponential(weights.shape, key)
        )
        places = (
            argmax(speeds, -1, True) if count == 1 else order_of(speeds, count, descending=True)
        )
    return Outcome([op.cast(places, int64)], failed=op.any_of(*invalid))


@lowering(
    "rrelu_with_noise",
    is_random=True,
    strides=like_first,
    accepts=lambda x, noise, low, high, *rest: low <= high,
)
def random_relu(
    x: Value, noise: Value, low: Expr, high: Expr, training: bool, key: Expr
) -> Outcome:
    dtype = op.require_floats(x, noise)
    require(ix.same_shape(x.shape, noise.shape), "noise of another shape")
    if not training:
        return Outcome([apply(lambda e: select(e > 0, e, e * ((low + high) / 2).cast(dtype)), x)])
    slopes = apply(lambda e, slope: select(e <= 0, slope, 1), x, uniform(x, low, high, key))
    return Outcome([apply(Expr.__mul__, x, slopes)], [(noise, slopes)])


def _is_probability(x: object, p: float, *rest: object) -> bool:
    return 0 <= p <= 1


@lowering("bernoulli_.float", is_random=True, accepts=_is_probability)
def bernoulli(x: Value, p: Operand, key: Expr) -> Value:
    return apply(
        lambda u, chance: (u < chance.cast(float32)).cast(x.dtype), _uniform(x.shape, key), p
    )


@lowering("bernoulli_.Tensor", is_random=True)
def bernoulli_each(x: Value, p: Value, key: Expr) -> Outcome:
    op.require_floats(p)
    failed = op.any_of(apply(lambda chance: ~((chance >= 0) & (chance <= 1)), p))
    return Outcome([bernoulli(x, op.expand(p, x.shape), key)], failed=failed)


def survivors(shape: Shape, p: Expr, key: Expr) -> Value:
    """Which elements dropout keeps."""
    return apply(lambda u: u >= p.cast(float32), _uniform(shape, key))


def survivor_scale(p: Expr) -> Expr:
    return select(p.eq(1), 0, 1 / (1 - p))


def _masked(x: Value, mask: Value, scale: Expr) -> Value:
    """A product, not a selection: PyTorch keeps a dropped NaN."""
    return apply(lambda e, keep: e * select(keep, scale.cast(e.dtype), 0), x, mask)


@lowering("native_dropout", strides=like_first, is_random=True, accepts=_is_probability)
def dropout(x: Value, p: Expr, train: bool | None, key: Expr) -> tuple[Value, Value]:
    op.require_floats(x)
    if train is False:
        return x, full(x.shape, ex.const(True, boolean))
    mask = survivors(x.shape, p, key)
    return _masked(x, mask, survivor_scale(p)), mask


@lowering("native_dropout_backward", strides=like_operands)
def dropout_backward(grad: Value, mask: Value, scale: Expr) -> Value:
    op.require_floats(grad)
    require(mask.dtype is boolean, "a mask that is not bool")
    return _masked(grad, mask, scale)
