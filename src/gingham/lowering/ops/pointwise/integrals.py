"""Hurwitz's zeta and the incomplete gamma functions, as sums of a fixed number of terms."""

import math

from gingham.graph import expr as ex
from gingham.graph.dtypes import float32
from gingham.graph.expr import Expr, select
from gingham.graph.index import Shape
from gingham.graph.series import fitted, polynomial
from gingham.graph.values import Value, compute, reduce
from gingham.lowering import operands as op
from gingham.lowering.operands import Operand
from gingham.lowering.ops.pointwise.special import BERNOULLI, FAR, lgamma_over_roots, log_gamma
from gingham.lowering.registry import lowering, lowerings, require
from gingham.lowering.strides import like_operands

# The trapezoidal rule in the logarithm of the variable. These reach float32's precision.
NODES, SPACING, FIRST_NODE = 108, 0.2, -17.6


def _in_float32(*operands: Operand) -> list[Value]:
    require(op.result_type(operands) is float32, "this type")
    shape = op.broadcast_shapes(x.shape for x in operands if isinstance(x, Value))
    return [op.cast(op.expand(x, shape), float32) for x in operands]


def _positive_zeta(s: Value, q: Value) -> Value:
    """The first terms one by one, and the rest by Euler and Maclaurin."""

    def term(at: Shape, step: Shape) -> Expr:
        return ex.call("power", q[at] + ex.from_index(FAR - 1 - step[0], float32), -s[at])

    def whole(first: Expr, s: Expr, q: Expr) -> Expr:
        far = q + FAR
        total, rising = far / (s - 1) + 0.5, s / far
        for n, bernoulli in enumerate(BERNOULLI):
            total += rising * (bernoulli / math.factorial(2 * n + 2))
            rising *= (s + (2 * n + 1)) / far * ((s + (2 * n + 2)) / far)
        power = ex.call("power", far, -s)
        return first + select(power.eq(0), 0, power * total)

    return op.apply(whole, reduce("add", q.shape, (FAR,), term), s, q)


@lowering("special_zeta special_zeta.self_scalar special_zeta.other_scalar", strides=like_operands)
def zeta(exponent: Operand, offset: Operand) -> Value:
    """Below zero, the terms up to 0 are a difference of two sums."""
    s, q = _in_float32(exponent, offset)
    starts = (
        lambda q: select(q < 0, q - op.floor(q), q),
        lambda q: op.floor(q) + 1 - q,
        lambda q: 1 - q,
    )
    sums = [_positive_zeta(s, op.apply(start, q)) for start in starts]

    def joined(s: Expr, q: Expr, above: Expr, below: Expr, beyond: Expr) -> Expr:
        mirrored = select(op.floor(s * 0.5).eq(s * 0.5), below - beyond, beyond - below)
        negative = select(op.floor(s).eq(s), above + mirrored, math.nan)
        found = select(q <= 0, select(op.floor(q).eq(q), math.inf, negative), above)
        return select(s.eq(1), math.inf, select(s < 1, math.nan, found))

    return op.apply(joined, s, q, *sums)


def _exp_beyond_linear(y: Expr) -> Expr:
    """exp(y) - 1 - y."""
    series = y * y * polynomial(y, [1 / math.factorial(n) for n in range(2, 9)])
    return select(abs(y) < 0.25, series, op.expm1(ex.minimum(y, 80)) - y)


def _gamma_density(a: Expr, x: Expr) -> Expr:
    """x^a exp(-x) / gamma(a). For a large `a`, Stirling's series avoids a cancellation."""
    ratio = select(x > a * 0.5, op.log1p((x - a) / a), op.log(x / a))
    series = polynomial(1 / (a * a), [1 / 12, -1 / 360, 1 / 1260]) / a
    large = op.log(a * (0.5 / math.pi)) * 0.5 - a * _exp_beyond_linear(ratio) - series
    return op.exp(select(a < FAR, a * op.log(x) - x - log_gamma(a), large))


def _upper_near_zero(a: Expr, x: Expr) -> Expr:
    """The upper function where both are below 1, and it may be too small to get by subtraction."""
    power = a * op.log(x) - a * (a - 1) * fitted(lgamma_over_roots, a + 1, 1, FAR + 0.5)
    total = ex.const(0, float32)
    for n in reversed(range(1, 12)):
        total = (total + (-1) ** n / math.factorial(n) / (a + n)) * x
    return -op.expm1(power) - op.exp(power) * a * total


@lowerings({"igamma": False, "igammac": True}, strides=like_operands)
def incomplete_gamma(is_upper: bool, first: Value, second: Value) -> Value:
    """Integrate the smaller tail, over the logarithm of the ratio to `x`."""
    a, x = _in_float32(first, second)
    goes_up = op.apply(lambda a, x: x >= ex.maximum(a, 1), a, x)
    rates = op.apply(
        lambda a, x, up: select(
            up, x - a + op.sqrt(x), ex.maximum(a - x, 0) + ex.minimum(op.sqrt(a), a)
        ),
        *(a, x, goes_up),
    )

    def term(at: Shape, step: Shape) -> Expr:
        size = op.exp(ex.from_index(step[0], float32) * SPACING + FIRST_NODE) / rates[at]
        y = select(goes_up[at], size, -size)
        near = (a[at] - x[at]) * y - x[at] * _exp_beyond_linear(y)
        return op.exp(select(y < -1, a[at] * y - x[at] * op.expm1(y), near)) * size * SPACING

    integrals = reduce("add", a.shape, (NODES,), term)

    def element(at: Shape) -> Expr:
        shape, end = a[at], x[at]
        tail = _gamma_density(shape, end) * integrals[at]
        tail = select(end.eq(0) | end.eq(math.inf) | shape.eq(math.inf), 0, tail)
        found = select(goes_up[at].eq(is_upper), tail, 1 - tail)
        if is_upper:
            is_small = (shape < 1) & (end < 1) & (end > 0)
            found = select(is_small, _upper_near_zero(shape, end), found)
        is_undefined = shape.eq(end) & (end.eq(0) | end.eq(math.inf))
        found = select(shape.eq(0), float(not is_upper), found)
        return select((shape >= 0) & (end >= 0) & ~is_undefined, found, math.nan)

    return compute(a.shape, element)
