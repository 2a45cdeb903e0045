"""Arithmetic, comparisons, logic, fills and copies."""

import math
from collections.abc import Callable

from gingham.graph import expr as ex
from gingham.graph.dtypes import boolean, float64, int64
from gingham.graph.expr import Expr, select
from gingham.graph.index import Shape
from gingham.graph.values import Value, compute, full
from gingham.lowering import operands as op
from gingham.lowering.operands import Operand, apply, pointwise, sqrt
from gingham.lowering.registry import Lowering, Outcome, lowering, require
from gingham.lowering.strides import like_first, like_operands


def _unary(name: str, body: Callable[[Expr], Expr], types: str = "to_float") -> Lowering:
    return pointwise(name, types=types, foreach=name)(body)


def _binary(name: str, body: Callable[[Expr, Expr], Expr], types: str = "any") -> Lowering:
    return pointwise(f"{name}.Tensor {name}.Scalar", inputs=2, types=types)(body)


def _bound(name: str, body: Callable[[Expr, Expr], Expr]) -> Lowering:
    names = f"{name} {name}.Tensor"
    return pointwise(names, 2, "numeric", foreach=name, numbers_must_fit=True)(body)


def _rounding(name: str) -> Lowering:
    return _unary(name, lambda x: ex.call(name, x) if x.dtype.is_float else x, "numeric")


def _logical(name: str, body: Callable[..., Expr]) -> Lowering:
    def lower(*values: Value) -> Value:
        return apply(lambda *elements: body(*(x.cast(boolean) for x in elements)), *values)

    return lowering(name, strides=like_operands)(lower)


def sign_of(x: Expr) -> Expr:
    return (x > 0).cast(x.dtype) - (x < 0).cast(x.dtype)


negative = _unary("neg", lambda x: -x, "numeric")
absolute = _unary("abs", abs, "numeric")
sign = pointwise("sign sgn", types="numeric", foreach="sign")(sign_of)
reciprocal = _unary("reciprocal", lambda x: 1 / x)
square_root = _unary("sqrt", sqrt)
reciprocal_root = _unary("rsqrt", lambda x: 1 / sqrt(x))
exp = _unary("exp", op.exp)
expm1 = _unary("expm1", op.expm1)
log = _unary("log", op.log)
log2 = _unary("log2", lambda x: op.log(x) / math.log(2))
log10 = _unary("log10", lambda x: op.log(x) / math.log(10))
log1p = _unary("log1p", op.log1p)
erf = _unary("erf", op.erf)
floor, ceil, trunc, nearest = map(_rounding, ("floor", "ceil", "trunc", "round"))
is_nan = pointwise("isnan")(Expr.is_nan)
is_negative_infinity = pointwise("isneginf", types="float")(lambda x: x.eq(-math.inf))
is_positive_infinity = pointwise("isposinf", types="float")(lambda x: x.eq(math.inf))

equal = _binary("eq", Expr.eq)
not_equal = _binary("ne", Expr.ne)
less = _binary("lt", Expr.__lt__)
less_equal = _binary("le", Expr.__le__)
greater = _binary("gt", Expr.__gt__)
greater_equal = _binary("ge", Expr.__ge__)

bitwise_and = _binary("bitwise_and", Expr.__and__, "integral")
bitwise_or = _binary("bitwise_or", Expr.__or__, "integral")
bitwise_xor = _binary("bitwise_xor", Expr.__xor__, "integral")
bitwise_not = pointwise("bitwise_not", types="integral")(Expr.__invert__)
logical_and = _logical("logical_and", Expr.__and__)
logical_or = _logical("logical_or", Expr.__or__)
logical_xor = _logical("logical_xor", Expr.__xor__)
logical_not = _logical("logical_not", Expr.__invert__)

multiply = pointwise("mul.Tensor mul.Scalar", 2, foreach="mul")(Expr.__mul__)
divide = pointwise("div.Tensor div.Scalar", 2, "to_float", foreach="div")(Expr.__truediv__)
maximum = pointwise("maximum", 2, foreach="maximum")(ex.maximum)
minimum = pointwise("minimum", 2, foreach="minimum")(ex.minimum)
at_least, at_most = _bound("clamp_min", ex.maximum), _bound("clamp_max", ex.minimum)


@pointwise("add.Tensor add.Scalar", 2, foreach="add")
def add(x: Expr, other: Expr, alpha: ex.Operand = 1) -> Expr:
    return x + other * alpha


@lowering("sub.Tensor sub.Scalar", foreach="sub", strides=add.strides)
def subtract(x: Operand, other: Operand, *alpha: Expr) -> Value:
    require(boolean not in (x.dtype, other.dtype), "bool operands")
    difference: Value = _difference(x, other, *alpha)
    return difference


_difference = pointwise("", 2)(lambda x, other, alpha=1: x - other * alpha)


@pointwise("addcmul", 3, "numeric", foreach="addcmul")
def add_product(x: Expr, left: Expr, right: Expr, scale: Expr) -> Expr:
    return x + scale * left * right


@pointwise("addcdiv", 3, "float", foreach="addcdiv")
def add_quotient(x: Expr, numerator: Expr, denominator: Expr, scale: Expr) -> Expr:
    return x + scale * numerator / denominator


def interpolate(start: Expr, end: Expr, weight: Expr) -> Expr:
    """Measure from the nearer end, so that both ends are exact."""
    near_start = abs(weight) < 0.5
    return select(near_start, start, end) + select(near_start, weight, weight - 1) * (end - start)


lerp = pointwise("lerp.Scalar lerp.Tensor", 1, "float", foreach="lerp")(interpolate)


@pointwise("clamp clamp.Tensor", 3, "numeric", numbers_must_fit=True)
def clamp(x: Expr, low: Expr | None, high: Expr | None) -> Expr:
    require(low is not None or high is not None, "no bound")
    raised = x if low is None else ex.maximum(x, low)
    return raised if high is None else ex.minimum(raised, high)


_POWERS: dict[float, Callable[[Expr], Expr]] = {
    0: lambda x: ex.const(1, x.dtype),
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    0.5: sqrt,
    -0.5: lambda x: 1 / sqrt(x),
    -1: lambda x: 1 / x,
    -2: lambda x: 1 / (x * x),
}


def power_of(base: Expr, exponent: Expr) -> Expr:
    if exponent.op == "const" and exponent.attr in _POWERS:
        require(base.dtype.is_float or exponent.attr >= 0, "a negative power of integers")
        return _POWERS[exponent.attr](base)
    magnitude = select(abs(base).eq(1), 1, op.exp(exponent * op.log(abs(base))))
    is_whole = ex.call("floor", exponent).eq(exponent)
    is_odd = is_whole & ex.call("floor", exponent * 0.5).ne(exponent * 0.5)
    is_negative = (base < 0) | (1 / base < 0)
    signed = select(is_negative & is_odd, -magnitude, magnitude)
    undefined = (base < 0) & (base > -math.inf) & ~is_whole
    return select(exponent.eq(0), 1, select(undefined, math.nan, signed))


_power = pointwise("", 2, "numeric")(power_of)


@lowering(
    "pow.Tensor_Scalar pow.Tensor_Tensor",
    foreach="pow",
    special={1: tuple(_POWERS)},
    strides=lambda operands, shape: like_operands(list(filter(None, operands)), shape),
)
def power(base: Operand, exponent: Operand) -> Value:
    if isinstance(exponent, Expr) and exponent.op == "const" and not base.dtype.is_float:
        require(op.category(base.dtype) == op.category(exponent.dtype), "these types")
        return apply(lambda x: power_of(x, exponent), base)
    result: Value = _power(base, exponent)
    return result


@lowering("where.self", strides=like_operands)
def where(condition: Value, if_true: Value, if_false: Value) -> Value:
    require(condition.dtype is boolean, "a condition that is not bool")
    dtype = op.result_type([if_true, if_false])
    return apply(
        lambda c, a, b: select(c, a.cast(dtype), b.cast(dtype)), condition, if_true, if_false
    )


def _require_single(filler: Operand) -> None:
    require(isinstance(filler, Expr) or not filler.rank, "a value with dimensions")


@lowering("masked_fill.Scalar masked_fill.Tensor", numbers_must_fit=True)
def masked_fill(x: Value, mask: Value, filler: Operand) -> Value:
    require(mask.dtype is boolean, "a mask that is not bool")
    _require_single(filler)
    return apply(lambda old, m, new: select(m, new.cast(x.dtype), old), x, mask, filler)


@lowering("fill.Scalar fill.Tensor", strides=like_first, numbers_must_fit=True)
def fill(x: Value, filler: Operand) -> Value:
    _require_single(filler)
    return op.expand(apply(lambda element: element.cast(x.dtype), filler), x.shape)


@lowering("zero", foreach="zero", strides=like_first)
def zero(x: Value) -> Value:
    return full(x.shape, ex.const(0, x.dtype))


@lowering("copy", foreach="copy", strides=like_first)
def copy(x: Value, source: Value, non_blocking: bool = False) -> Value:
    return op.cast(op.expand(source, x.shape), x.dtype)


@lowering("arange.start_out")
def arange(start: Expr, end: Expr, step: Expr, out: Value) -> Outcome:
    """`out` already has its length, which depends on the numbers."""
    wide = float64 if any(x.dtype.is_float for x in (start, end, step)) else int64
    require(out.dtype is not boolean, "bool")
    require(out.dtype.is_float or not wide.is_float, "these types")

    def value(position: Shape) -> Expr:
        count = ex.from_index(position[0], wide)
        return (start.cast(wide) + count * step.cast(wide)).cast(out.dtype)

    return Outcome(writes=[(out, compute(out.shape, value))])
