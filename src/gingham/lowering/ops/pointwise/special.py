"""The error and gamma functions that probability distributions use.

The functions of plain floats are references, to which `fitted` fits a series.
"""

import functools
import math
from statistics import NormalDist

from gingham.graph import expr as ex
from gingham.graph.expr import Expr, select
from gingham.graph.series import fitted, polynomial
from gingham.graph.values import Value
from gingham.loops.extended import Extended, ordered_sum
from gingham.loops.floats import with_sign_of
from gingham.loops.functions import exp_of_sum
from gingham.lowering import operands as op
from gingham.lowering.operands import pointwise, sqrt, unary
from gingham.lowering.ops.pointwise.elementary import sin_pi
from gingham.lowering.registry import lowering, require
from gingham.lowering.strides import like_first

_ROOT_HALF = math.sqrt(0.5)
# B2, B4, ...: the asymptotic series below are exact in float64 from `FAR` on.
BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510)
FAR = 10
_HIGHEST_POLYGAMMA = 8
# The normal quantile is fitted in two pieces, which meet this far from the median.
_CENTRAL = 0.425


def _scaled_erfc_reference(u: float) -> float:
    """(x + 2) exp(x^2) erfc(x), at u = 2 / (x + 2)."""
    x = 2 / u - 2
    if x < 3:
        return (x + 2) * math.exp(x * x) * math.erfc(x)
    fraction = functools.reduce(lambda rest, n: x + n / 2 / rest, range(100, 0, -1), x)
    return (x + 2) / (math.sqrt(math.pi) * fraction)


def _scaled_tail(x: Expr) -> Expr:
    """erfcx(|x|)."""
    return fitted(_scaled_erfc_reference, 2 / (abs(x) + 2), 0, 1) / (abs(x) + 2)


def _exp_of_square(x: Expr, sign: int) -> Expr:
    """exp(x^2) or exp(-x^2). A rounded square would cost as many last places as it is large."""
    parts = Extended.of(ex.minimum(abs(x), 64))
    large, small = ordered_sum(*parts.times(parts))
    return exp_of_sum(large * sign, small * sign)


def _erfc(x: Expr) -> Expr:
    tail = _scaled_tail(x) * _exp_of_square(x, -1)
    return select(x < 0, 2 - tail, tail)


def _erfcx(x: Expr) -> Expr:
    return select(x < 0, 2 * _exp_of_square(x, 1) - _scaled_tail(x), _scaled_tail(x))


def _log_ndtr(x: Expr) -> Expr:
    t = x * _ROOT_HALF
    return select(x < -1, op.log(_scaled_tail(t) * 0.5) - t * t, op.log1p(_erfc(t) * -0.5))


def _central_quantile(square: float) -> float:
    return NormalDist().inv_cdf(0.5 + math.sqrt(square)) / math.sqrt(square)


def _tail_quantile(log_root: float) -> float:
    root = math.exp(log_root)
    return -NormalDist().inv_cdf(math.exp(-root * root)) / root


def _normal_quantile(offset: Expr, tail: Expr) -> Expr:
    """The normal quantile, from a probability's offset from 1/2 and its distance from 0 or 1."""
    near = offset * fitted(_central_quantile, offset * offset, 0, _CENTRAL**2)
    depth = -op.log(tail)
    far = sqrt(depth) * fitted(_tail_quantile, op.log(depth) * 0.5, 0.47, 3.28)
    far = with_sign_of(offset, select(tail.eq(0), math.inf, far))
    return select(abs(offset) <= _CENTRAL, near, far)


def lgamma_over_roots(x: float) -> float:
    return math.lgamma(x) / ((x - 1) * (x - 2))


def log_gamma(x: Expr) -> Expr:
    size = abs(x)
    shifted = select(size < 1, size + 1, size)
    roots = select(size < 1, size * (size - 1), (size - 1) * (size - 2))
    near = roots * fitted(lgamma_over_roots, shifted, 1, FAR + 0.5)
    series = [b / ((2 * n + 2) * (2 * n + 1)) for n, b in enumerate(BERNOULLI)]
    rest = polynomial(1 / (size * size), series) / size + 0.5 * math.log(2 * math.pi / math.e)
    far = (size - 0.5) * (op.log(size) - 1) + rest
    positive = select(size < FAR, select(size < 1, near - op.log(size), near), far)
    reflected = -op.log(abs(sin_pi(x)) * (1 / math.pi)) - op.log(size) - positive
    is_pole = (x <= 0) & op.floor(x).eq(x)
    return select(is_pole, math.inf, select(x < 0, reflected, positive))


def _inverse_power(x: Expr, exponent: int) -> Expr:
    return functools.reduce(Expr.__mul__, [1 / x] * exponent)


def _zeta(s: int, x: Expr) -> Expr:
    """The sum of (x + k)^-s over k >= 0, for x > 0, by Euler and Maclaurin. For s = 1: -digamma."""
    far = x + FAR
    series = [
        b * math.perm(s + 2 * n, 2 * n + 1) / math.factorial(2 * n + 2)
        for n, b in enumerate(BERNOULLI)
    ]
    total = _inverse_power(far, s) * (0.5 + polynomial(1 / (far * far), series) / far)
    total += -op.log(far) if s == 1 else _inverse_power(far, s - 1) * (1 / (s - 1))
    return sum((_inverse_power(x + k if k else x, s) for k in reversed(range(FAR))), total)


def _digamma(x: Expr) -> Expr:
    rest = x - ex.call("round", x)
    cotangent = select(rest.eq(0), math.nan, sin_pi(0.5 - abs(rest)) / sin_pi(rest))
    return -_zeta(1, select(x < 0, 1 - x, x)) - select(x < 0, math.pi * cotangent, 0)


def _polygamma(order: int, x: Expr) -> Expr:
    """A derivative of digamma. Below zero, the terms up to 0 are a difference of two sums."""
    if not order:
        return _digamma(x)
    s, above, below = order + 1, x - op.floor(x), op.floor(x) + 1 - x
    mirrored = (_zeta(s, below) - _zeta(s, 1 - x)) * (-1) ** s
    total = _zeta(s, select(x < 0, above, x)) + select(x < 0, mirrored, 0)
    return total * ((-1.0 if s % 2 else 1.0) * math.factorial(order))


@lowering("polygamma", strides=like_first)
def polygamma(order: int, x: Value) -> Value:
    require(0 <= order <= _HIGHEST_POLYGAMMA, "this order")
    return pointwise("", types="to_float")(functools.partial(_polygamma, order))(x)


erf, erfc, erfcx = unary("erf", op.erf), unary("erfc", _erfc), unary("special_erfcx", _erfcx)
log_ndtr = unary("special_log_ndtr", _log_ndtr)
ndtri = unary("special_ndtri", lambda p: _normal_quantile(p - 0.5, ex.minimum(p, 1 - p)))
erfinv = unary("erfinv", lambda x: _normal_quantile(x * 0.5, (1 - abs(x)) * 0.5) * _ROOT_HALF)
lgamma, digamma = unary("lgamma", log_gamma), unary("digamma", _digamma)
