"""Comparisons, logic and bits."""

import math
from collections.abc import Callable

from gingham.graph import expr as ex
from gingham.graph.dtypes import boolean, float32
from gingham.graph.expr import Expr, select
from gingham.graph.values import Value
from gingham.lowering import operands as op
from gingham.lowering.halves import rounded, tensor_type
from gingham.lowering.operands import Operand, apply, binary, pointwise
from gingham.lowering.registry import Lowering, Outcome, lowering, require
from gingham.lowering.strides import like_operands


def _comparison(name: str, body: Callable[[Expr, Expr], Expr]) -> Lowering:
    exact = binary(name, body)

    @lowering(" ".join(exact.names), strides=exact.strides)
    def compare(*operands: Operand) -> Value:
        """A half tensor equals the number that it was made from."""
        given = [x if isinstance(x, Expr) else Value(x.shape, tensor_type(x)) for x in operands]
        dtype = op.result_type(given)
        if not dtype.is_half:
            compared: Value = exact(*operands)
            return compared
        return apply(
            lambda *pair: body(*(rounded(x.cast(float32), dtype) for x in pair)), *operands
        )

    return compare


def _logical(name: str, body: Callable[..., Expr]) -> Lowering:
    def lower(*values: Value) -> Value:
        return apply(lambda *elements: body(*(x.cast(boolean) for x in elements)), *values)

    return lowering(name, strides=like_operands)(lower)


def _shift(side: str, name: str) -> Lowering:
    operators = [
        f"__{i}{side[0]}shift__.{kind}" for i in ("", "i") for kind in ("Tensor", "Scalar")
    ]

    @pointwise(" ".join([f"bitwise_{side}_shift.Tensor", *operators]), 2, "integral")
    def shift(x: Expr, by: Expr) -> Expr:
        require(x.dtype is not boolean, "bool")
        last = 8 * x.dtype.size - 1
        emptied = x >> last if side == "right" and x.dtype.kind == "signed" else 0
        return select((by >= 0) & (by <= last), ex.call(name, x, by & last), emptied)

    return shift


is_nan = pointwise("isnan")(Expr.is_nan)
is_negative_infinity = pointwise("isneginf", types="float")(lambda x: x.eq(-math.inf))
is_positive_infinity = pointwise("isposinf", types="float")(lambda x: x.eq(math.inf))

equal = _comparison("eq", Expr.eq)
not_equal = _comparison("ne", Expr.ne)
less = _comparison("lt", Expr.__lt__)
less_equal = _comparison("le", Expr.__le__)
greater = _comparison("gt", Expr.__gt__)
greater_equal = _comparison("ge", Expr.__ge__)

bitwise_and = binary("bitwise_and", Expr.__and__, "integral")
bitwise_or = binary("bitwise_or", Expr.__or__, "integral")
bitwise_xor = binary("bitwise_xor", Expr.__xor__, "integral")
bitwise_not = pointwise("bitwise_not", types="integral")(Expr.__invert__)
shift_left, shift_right = _shift("left", "shl"), _shift("right", "shr")
logical_and = _logical("logical_and", Expr.__and__)
logical_or = _logical("logical_or", Expr.__or__)
logical_xor = _logical("logical_xor", Expr.__xor__)
logical_not = _logical("logical_not", Expr.__invert__)


@lowering("_assert_async _assert_async.msg")
def assertion(x: Value, message: str = "") -> Outcome:
    require(x.numel == 1, "more or fewer than one element")
    return Outcome(failed=op.reduce_all("max", apply(lambda e: ~e.cast(boolean), x)))
