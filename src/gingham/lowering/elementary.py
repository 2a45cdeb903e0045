"""Exponentials, logarithms, and the trigonometric and hyperbolic functions."""

import math

from gingham.graph import expr as ex
from gingham.graph.expr import Expr, select
from gingham.graph.series import fitted
from gingham.loops.floats import format_of, has_sign, with_sign_of
from gingham.lowering import operands as op
from gingham.lowering.operands import binary, pointwise, sqrt, unary

# Past this, adding 1 to a square changes nothing, and the square itself may overflow.
_HUGE = 2.0**28


def _power_of_two(x: Expr) -> Expr:
    """Exact at whole numbers."""
    kind = format_of(x)
    x = ex.minimum(ex.maximum(x, 4 - 2 * kind.bias), 2 * kind.bias - 4)
    whole = ex.call("round", x)
    return kind.scaled(op.exp((x - whole) * math.log(2)), whole.cast(kind.integer))


def _logarithm(x: Expr, base: int) -> Expr:
    """Exact at powers of the base, whose logarithms scripts round."""
    found = op.log(x) * (1 / math.log(base))
    whole = ex.call("round", found)
    resolution = 2.0 ** -format_of(x).mantissa_bits
    return select(abs(found - whole) <= 1.5 * resolution * abs(whole), whole, found)


def _atan_over_root(square: float) -> float:
    return math.atan(math.sqrt(square)) / math.sqrt(square)


def _ratio_of_sizes(a: Expr, b: Expr) -> Expr:
    """The smaller over the larger, which is 0 for two zeros and 1 for two infinities."""
    small, large = ex.minimum(abs(a), abs(b)), ex.maximum(abs(a), abs(b))
    return select(small.eq(large), large.ne(0).cast(a.dtype), small / large)


def _atan2(y: Expr, x: Expr) -> Expr:
    slope = _ratio_of_sizes(x, y)
    angle = slope * fitted(_atan_over_root, slope * slope, 0, 1)
    angle = select(abs(y) > abs(x), math.pi / 2 - angle, angle)
    return with_sign_of(y, select(has_sign(x), math.pi - angle, angle))


def _hypot(a: Expr, b: Expr) -> Expr:
    ratio = _ratio_of_sizes(a, b)
    length = ex.maximum(abs(a), abs(b)) * sqrt(1 + ratio * ratio)
    return select(abs(a).eq(math.inf) | abs(b).eq(math.inf), math.inf, length)


def _other_leg(x: Expr) -> Expr:
    return select(abs(x) <= 1, sqrt((1 - x) * (1 + x)), math.nan)


def _half_exp(size: Expr) -> Expr:
    """exp(size) / 2, which is finite a little further than exp(size)."""
    return select(size < 64, op.exp(size) * 0.5, op.exp(size - 1) * (math.e / 2))


def _sinh(x: Expr) -> Expr:
    rise = op.expm1(abs(x))
    return with_sign_of(x, select(abs(x) < 64, 0.5 * (rise + rise / (rise + 1)), _half_exp(abs(x))))


def _cosh(x: Expr) -> Expr:
    half = _half_exp(abs(x))
    return half + 0.25 / half


def _asinh(x: Expr) -> Expr:
    near = op.log1p(abs(x) + x * x / (1 + sqrt(1 + x * x)))
    return with_sign_of(x, select(abs(x) < _HUGE, near, op.log(abs(x)) + math.log(2)))


def _acosh(x: Expr) -> Expr:
    near = op.log1p(x - 1 + sqrt((x - 1) * (x + 1)))
    return select(x >= 1, select(x < _HUGE, near, op.log(x) + math.log(2)), math.nan)


def _sine_over_root(square: float) -> float:
    return math.sin(math.pi * math.sqrt(square)) / math.sqrt(square)


def sin_pi(x: Expr) -> Expr:
    whole = ex.call("round", x)
    rest = x - whole
    sine = rest * fitted(_sine_over_root, rest * rest, 0, 0.25)
    return select(op.floor(whole * 0.5).eq(whole * 0.5), sine, -sine)


def add_logarithms(a: Expr, b: Expr, scale: float = 1) -> Expr:
    """log(exp(a) + exp(b)), in the base whose natural logarithm is `scale`."""
    gap = select(a.eq(b), 0, abs(a - b))
    return ex.maximum(a, b) + op.log1p(op.exp(gap * -scale)) * (1 / scale)


def _times(x: Expr, y: Expr, logarithm: Expr) -> Expr:
    return select(x.eq(0) & ~y.is_nan(), 0, x * logarithm)


exp, expm1, exp2 = unary("exp", op.exp), unary("expm1", op.expm1), unary("exp2", _power_of_two)
log, log1p = unary("log", op.log), unary("log1p", op.log1p)
log2 = unary("log2", lambda x: _logarithm(x, 2))
log10 = unary("log10", lambda x: _logarithm(x, 10))
logaddexp = binary("logaddexp", add_logarithms, "float")
logaddexp2 = binary("logaddexp2", lambda a, b: add_logarithms(a, b, math.log(2)), "float")
xlogy = binary("xlogy", lambda x, y: _times(x, y, op.log(y)), "to_float")
xlog1py = binary("special_xlog1py", lambda x, y: _times(x, y, op.log1p(y)), "to_float")

sin, cos = unary("sin", op.sin), unary("cos", op.cos)
tan = unary("tan", lambda x: op.sin(x) / op.cos(x))
sinc = unary("sinc", lambda x: select(x.eq(0), 1, sin_pi(x) / (x * math.pi)))
asin = unary("asin", lambda x: _atan2(x, _other_leg(x)))
acos = unary("acos", lambda x: _atan2(_other_leg(x), x))
atan = unary("atan", lambda x: _atan2(x, ex.const(1, x.dtype)))
atan2, hypot = binary("atan2", _atan2, "to_float"), binary("hypot", _hypot, "float")
sinh, cosh = unary("sinh", _sinh), unary("cosh", _cosh)
asinh, acosh = unary("asinh", _asinh), unary("acosh", _acosh)
atanh = unary("atanh", lambda x: 0.5 * (op.log1p(x) - op.log1p(-x)))


@pointwise("special_entr", types="to_float")
def entropy(x: Expr) -> Expr:
    return select(x < 0, -math.inf, -_times(x, x, op.log(x)))


def _has_margin(*arguments: float | None) -> bool:
    return arguments[-1] is None or 0 <= arguments[-1] <= 0.5


@pointwise("logit", types="to_float", accepts=_has_margin)
def logit(x: Expr, eps: Expr | None) -> Expr:
    x = x if eps is None else ex.minimum(ex.maximum(x, eps), 1 - eps)
    return op.log(x / (1 - x))


@pointwise("logit_backward", 2, "float", accepts=_has_margin)
def logit_backward(grad: Expr, x: Expr, eps: Expr | None) -> Expr:
    margin, outside = (ex.const(0, x.dtype), math.nan) if eps is None else (eps, 0)
    return select((x < margin) | (x > 1 - margin), outside, grad / (x * (1 - x)))
