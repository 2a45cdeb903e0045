"""The `fused=True` optimizers. The others are `_foreach_` arithmetic, which fuses by itself.

Each function updates one parameter; the op maps it over its lists.
"""

from gingham.graph import expr as ex
from gingham.graph import index as ix
from gingham.graph.dtypes import float32
from gingham.graph.expr import Expr, select
from gingham.graph.values import Value
from gingham.lowering import operands as op
from gingham.lowering.arithmetic import interpolate
from gingham.lowering.operands import Operand, apply
from gingham.lowering.registry import Lowering, Outcome, lowering, require


def _check(parameter: Value, *states: Value | None, scaler: tuple[Value | None, ...]) -> None:
    require(op.require_floats(parameter, *states) is float32, "a type other than float32")
    require(all(not s or ix.same_shape(s.shape, parameter.shape) for s in states), "these shapes")
    require(not any(scaler), "a gradient scaler")


def _number(operand: Operand) -> Expr:
    require(isinstance(operand, Expr) or operand.numel == 1, "more than one number")
    return (operand if isinstance(operand, Expr) else operand[(0,) * operand.rank]).cast(float32)


def _decayed(grad: Value, parameter: Value, decay: Expr, maximize: bool) -> Value:
    def element(g: Expr, p: Expr) -> Expr:
        downhill = -g if maximize else g
        return select(decay.eq(0), downhill, downhill + p * _number(decay))

    return apply(element, grad, parameter)


def _adam(name: str, decoupled: bool) -> Lowering:
    @lowering(f"{name} {name}.tensor_lr", over_lists=True)
    def adam(
        parameter: Value,
        grad: Value,
        average: Value,
        square: Value,
        peak: Value | None,
        step: Value,
        rate: Operand,
        beta1: Expr,
        beta2: Expr,
        decay: Expr,
        eps: Expr,
        amsgrad: bool,
        maximize: bool,
        *scaler: Value | None,
    ) -> Outcome:
        _check(parameter, grad, average, square, peak, scaler=scaler)
        require(amsgrad == (peak is not None), "amsgrad without its state")
        coupled = ex.const(0, decay.dtype) if decoupled else decay
        grad = _decayed(grad, parameter, coupled, maximize)
        new_average = apply(lambda m, g: interpolate(m, g, _number(1 - beta1)), average, grad)
        scale = apply(lambda v, g: v * _number(beta2) + _number(1 - beta2) * g * g, square, grad)
        writes = [(average, new_average), (square, scale)]
        if peak:
            scale = apply(ex.maximum, peak, scale)
            writes.append((peak, scale))

        def correction(beta: Expr) -> Expr:
            """1 - beta^step, without the cancellation."""
            return -op.expm1(_number(step) * op.log1p(_number(beta - 1)))

        def updated(p: Expr, m: Expr, v: Expr) -> Expr:
            kept = p * (1 - _number(rate) * _number(decay)) if decoupled else p
            denominator = op.sqrt(v) / op.sqrt(correction(beta2)) + _number(eps)
            return kept - _number(rate) / correction(beta1) * m / denominator

        return Outcome(writes=[*writes, (parameter, apply(updated, parameter, new_average, scale))])

    return adam


adam = _adam("_fused_adam_", decoupled=False)
adamw = _adam("_fused_adamw_", decoupled=True)


@lowering("_fused_sgd_ _fused_sgd_.tensor_lr", over_lists=True)
def sgd(
    parameter: Value,
    grad: Value,
    velocity: Value | None,
    decay: Expr,
    momentum: Expr,
    rate: Operand,
    dampening: Expr,
    nesterov: bool,
    maximize: bool,
    is_first_step: bool,
    *scaler: Value | None,
) -> Outcome:
    _check(parameter, grad, velocity, scaler=scaler)
    direction = grad = _decayed(grad, parameter, decay, maximize)
    writes = []
    if velocity:
        keep, take = _number(momentum), _number(1 - dampening)
        moving = grad if is_first_step else apply(lambda v, g: v * keep + g * take, velocity, grad)
        direction = apply(lambda g, v: g + v * keep, grad, moving) if nesterov else moving
        writes.append((velocity, moving))
    writes.append((parameter, apply(lambda p, d: p - _number(rate) * d, parameter, direction)))
    return Outcome(writes=writes)
