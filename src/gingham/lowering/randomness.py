"""Random ops. A draw depends only on the op's key and the element's position in row-major order,
so fusion, layout and the number of threads cannot change it."""

from gingham.graph import expr as ex
from gingham.graph import index as ix
from gingham.graph.dtypes import boolean, float32, int32, uint32
from gingham.graph.expr import Expr, select
from gingham.graph.index import Shape
from gingham.graph.values import Value, compute, full
from gingham.lowering import operands as op
from gingham.lowering.operands import Operand, apply
from gingham.lowering.registry import lowering, require
from gingham.lowering.strides import like_first, like_operands

_FRACTION_BITS = 24
# Turns an op's key into a second one: 2^64 over the golden ratio, as a signed number.
_NEXT_KEY = -0x61C8864680B583EB


def _uniform(shape: Shape, key: Expr) -> Value:
    """float32 in [0, 1)."""
    require(ix.product(shape) <= 2**32, "more than 2^32 random numbers at once")

    def draw(position: Shape) -> Expr:
        counter = ex.from_index(ix.dot(position, ix.dense_strides(shape)), uint32)
        bits = ex.call("random", counter, key.cast(uint32), (key >> 32).cast(uint32))
        return (bits >> 32 - _FRACTION_BITS).bitcast(int32).cast(float32) * 2.0**-_FRACTION_BITS

    return compute(shape, draw)


@lowering("uniform", strides=like_first, is_random=True, accepts=lambda x, low, high: low <= high)
def uniform(x: Value, low: Expr, high: Expr, key: Expr) -> Value:
    require(x.dtype is float32, f"the type {x.dtype}")
    low, high = low.cast(float32), high.cast(float32)

    def scaled(fraction: Expr) -> Expr:
        value = low + fraction * (high - low)
        return select(value < high, value, low)

    return apply(scaled, _uniform(x.shape, key))


@lowering("normal_", is_random=True, accepts=lambda x, mean, std: std >= 0)
def normal(x: Value, mean: Expr, std: Expr, key: Expr) -> Value:
    """Box and Muller's transform. The sine over half a turn is distributed as over a whole one."""
    require(x.dtype is float32, f"the type {x.dtype}")

    def transformed(radial: Expr, angular: Expr) -> Expr:
        radius = op.sqrt(-2 * op.log(1 - radial))
        return mean.cast(float32) + std.cast(float32) * radius * ex.call("sinpi", angular - 0.5)

    return apply(transformed, _uniform(x.shape, key), _uniform(x.shape, key + _NEXT_KEY))


def _is_probability(x: object, p: float, *rest: object) -> bool:
    return 0 <= p <= 1


@lowering("bernoulli_.float", is_random=True, accepts=_is_probability)
def bernoulli(x: Value, p: Operand, key: Expr) -> Value:
    return apply(
        lambda u, chance: (u < chance.cast(float32)).cast(x.dtype), _uniform(x.shape, key), p
    )


def _masked(x: Value, mask: Value, scale: Expr) -> Value:
    """A product, not a selection: PyTorch keeps a dropped NaN."""
    return apply(lambda e, keep: e * select(keep, scale.cast(e.dtype), 0), x, mask)


@lowering("native_dropout", strides=like_first, is_random=True, accepts=_is_probability)
def dropout(x: Value, p: Expr, train: bool | None, key: Expr) -> tuple[Value, Value]:
    op.require_floats(x)
    if train is False:
        return x, full(x.shape, ex.const(True, boolean))
    mask = apply(lambda u: u >= p.cast(float32), _uniform(x.shape, key))
    return _masked(x, mask, select(p.eq(1), 0, 1 / (1 - p))), mask


@lowering("native_dropout_backward", strides=like_operands)
def dropout_backward(grad: Value, mask: Value, scale: Expr) -> Value:
    op.require_floats(grad)
    require(mask.dtype is boolean, "a mask that is not bool")
    return _masked(grad, mask, scale)
