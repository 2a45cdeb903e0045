"""Activation functions and their gradients, softmax included."""

import math

from gingham.graph import expr as ex
from gingham.graph import index as ix
from gingham.graph.dtypes import DType
from gingham.graph.expr import Expr, select
from gingham.graph.values import Value
from gingham.lowering import operands as op
from gingham.lowering.operands import apply, exp, pointwise, reduce_dims
from gingham.lowering.registry import lowering, require
from gingham.lowering.strides import like_operands

_GELU_SCALE = math.sqrt(2 / math.pi)
_GELU_CUBIC = 0.044715


def logistic(x: Expr) -> Expr:
    return 1 / (1 + exp(-x))


relu = pointwise("relu", types="numeric")(lambda x: ex.maximum(x, 0))
sigmoid = pointwise("sigmoid", types="to_float", foreach="sigmoid")(logistic)
sigmoid_backward = pointwise("sigmoid_backward", 2, "float")(lambda grad, y: grad * (1 - y) * y)
tanh = pointwise("tanh", types="to_float", foreach="tanh")(op.tanh)
tanh_backward = pointwise("tanh_backward", 2, "float")(lambda grad, y: grad * (1 - y * y))
silu = pointwise("silu", types="float")(lambda x: x * logistic(x))
leaky_relu = pointwise("leaky_relu", types="float")(lambda x, slope: select(x > 0, x, x * slope))


@pointwise(
    "threshold_backward",
    2,
    "float",
    strides=lambda views, shape: like_operands(views[1::-1], shape),
)
def threshold_backward(grad: Expr, x: Expr, threshold: Expr) -> Expr:
    return select(x <= threshold, 0, grad)


@pointwise(
    "leaky_relu_backward",
    2,
    "float",
    strides=threshold_backward.strides,
    accepts=lambda grad, x, slope, is_result: not is_result or slope >= 0,
)
def leaky_relu_backward(grad: Expr, x: Expr, slope: Expr, is_result: bool) -> Expr:
    return select(x > 0, grad, grad * slope)


@pointwise("hardtanh", types="float")
def hardtanh(x: Expr, low: Expr, high: Expr) -> Expr:
    return ex.minimum(ex.maximum(x, low), high)


@pointwise("hardtanh_backward", 2, "float")
def hardtanh_backward(grad: Expr, x: Expr, low: Expr, high: Expr) -> Expr:
    return select((x <= low) | (x >= high), 0, grad)


@pointwise("silu_backward", 2, "float")
def silu_backward(grad: Expr, x: Expr) -> Expr:
    gate = logistic(x)
    return grad * gate * (1 + x * (1 - gate))


@pointwise("elu", types="float")
def elu(x: Expr, alpha: Expr, scale: Expr, input_scale: Expr) -> Expr:
    return select(x > 0, x * scale, op.expm1(x * input_scale) * (alpha * scale))


@pointwise(
    "elu_backward",
    types="float",
    accepts=lambda grad, alpha, scale, input_scale, is_result, x: not is_result or alpha >= 0,
)
def elu_backward(
    grad: Expr, alpha: Expr, scale: Expr, input_scale: Expr, is_result: bool, x: Expr
) -> Expr:
    slope = x + alpha * scale if is_result else alpha * scale * exp(x * input_scale)
    return select(x <= 0, grad * input_scale * slope, grad * scale)


@pointwise("softplus", types="float")
def softplus(x: Expr, beta: Expr, threshold: Expr) -> Expr:
    return select(x * beta > threshold, x, op.log1p(exp(x * beta)) / beta)


@pointwise("softplus_backward", 2, "float")
def softplus_backward(grad: Expr, x: Expr, beta: Expr, threshold: Expr) -> Expr:
    return select(x * beta > threshold, grad, grad * logistic(x * beta))


def _normal_cdf(x: Expr, approximate: str) -> Expr:
    require(approximate in ("none", "tanh"), "an unknown approximation")
    if approximate == "tanh":
        return 0.5 * (1 + op.tanh(_GELU_SCALE * (x + _GELU_CUBIC * (x * x * x))))
    return 0.5 * (1 + op.erf(x * math.sqrt(0.5)))


@pointwise("gelu", types="float")
def gelu(x: Expr, approximate: str) -> Expr:
    return x * _normal_cdf(x, approximate)


@pointwise("gelu_backward", 2, "float")
def gelu_backward(grad: Expr, x: Expr, approximate: str) -> Expr:
    cdf = _normal_cdf(x, approximate)
    if approximate == "tanh":
        density = 2 * cdf * (1 - cdf) * _GELU_SCALE * (1 + 3 * _GELU_CUBIC * (x * x))
    else:
        density = exp(-0.5 * (x * x)) * (1 / math.sqrt(2 * math.pi))
    return grad * (cdf + x * density)


def _below_maximum(x: Value, dim: int, half_to_float: bool) -> tuple[Value, list[int]]:
    """Subtract each row's maximum, so that `exp` cannot overflow."""
    op.require_floats(x)
    require(not half_to_float, "half_to_float")
    dims = [op.normalize_dim(dim, x.rank)]
    return apply(Expr.__sub__, x, reduce_dims("max", x, dims)), dims


@lowering("_softmax")
def softmax(x: Value, dim: int, half_to_float: bool) -> Value:
    shifted, dims = _below_maximum(x, dim, half_to_float)
    weights = apply(exp, shifted)
    return apply(Expr.__truediv__, weights, reduce_dims("add", weights, dims))


@lowering("_log_softmax")
def log_softmax(x: Value, dim: int, half_to_float: bool) -> Value:
    shifted, dims = _below_maximum(x, dim, half_to_float)
    log_total = apply(op.log, reduce_dims("add", apply(exp, shifted), dims))
    return apply(Expr.__sub__, shifted, log_total)


def _backward_dims(grad: Value, y: Value, dim: int, input_dtype: DType) -> list[int]:
    require(op.require_floats(grad, y) is input_dtype, "mixed types")
    require(ix.same_shape(grad.shape, y.shape), "unequal shapes")
    return [op.normalize_dim(dim, y.rank)]


@lowering("_softmax_backward_data")
def softmax_backward(grad: Value, y: Value, dim: int, input_dtype: DType) -> Value:
    dims = _backward_dims(grad, y, dim, input_dtype)
    total = reduce_dims("add", apply(Expr.__mul__, grad, y), dims)
    return apply(lambda g, p, t: p * (g - t), grad, y, total)


@lowering("_log_softmax_backward_data")
def log_softmax_backward(grad: Value, y: Value, dim: int, input_dtype: DType) -> Value:
    total = reduce_dims("add", grad, _backward_dims(grad, y, dim, input_dtype))
    return apply(lambda g, log_p, t: g - exp(log_p) * t, grad, y, total)
