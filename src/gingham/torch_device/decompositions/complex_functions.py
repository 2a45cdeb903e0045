"""Arithmetic and elementary functions of complex numbers."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gingham.lowering.registry import require
from gingham.torch_device.decompositions.pairs import Pair, pairs
from gingham.torch_device.decompositions.rules import rule

# Past this, tanh's real part is 1 in either type, and sinh's square is still finite in float32.
_TANH_LIMIT = 22


def _pointwise(names: str, function: Callable[..., Pair | Tensor], inputs: int = 1) -> None:
    """The function's first `inputs` arguments are promoted, and given as pairs."""

    @rule(names)
    def apply(*arguments: Any) -> Tensor:
        result = function(*pairs(*arguments[:inputs]), *arguments[inputs:])
        return result.joined() if isinstance(result, Pair) else result


def _turned(z: Pair) -> Pair:
    """Multiplied by i."""
    return Pair(-z.im, z.re)


def _plus(z: Pair, number: float) -> Pair:
    return Pair(z.re + number, z.im)


def _reciprocal(z: Pair) -> Pair:
    return Pair.of(1, z.re.dtype, z.re.device) / z


def _divide(z: Pair, w: Pair, rounding: str | None = None) -> Pair:
    require(rounding is None, "rounding")
    return z / w


def _angle(z: Pair) -> Tensor:
    return torch.atan2(z.im, z.re)


def _sign(z: Pair) -> Pair:
    size = abs(z)
    return z.each(lambda part: part / size).where(size == 0, 0, 0)


def _exp(z: Pair) -> Pair:
    size = z.re.exp()
    return Pair(size * z.im.cos(), torch.where(z.im == 0, z.im, size * z.im.sin()))


def _expm1(z: Pair) -> Pair:
    return Pair(z.re.expm1() * z.im.cos() - 2 * (z.im / 2).sin().square(), _exp(z).im)


def _log(z: Pair) -> Pair:
    large, small = z.re.abs().maximum(z.im.abs()), z.re.abs().minimum(z.im.abs())
    near_one = ((large - 1) * (large + 1) + small.square()).log1p() / 2
    return Pair(torch.where((large > 0.5) & (large < 2), near_one, abs(z).log()), _angle(z))


def _log1p(z: Pair) -> Pair:
    far, near = _log(_plus(z, 1)), (z.re * (z.re + 2) + z.im.square()).log1p() / 2
    return far.where(abs(z) < 0.5, near, far.im)


def _sqrt(z: Pair) -> Pair:
    large = (z.re.abs() / 2 + abs(z) / 2).sqrt()
    small = torch.where(large == 0, 0, z.im.abs() / (2 * large))
    root = Pair(large, small).where(z.re < 0, small, large).where(z.im.isinf(), math.inf, math.inf)
    return Pair(root.re, root.im.copysign(z.im))


def _cosh(z: Pair) -> Pair:
    return Pair(z.re.cosh() * z.im.cos(), torch.where(z.im == 0, 0, z.re.sinh() * z.im.sin()))


def _sinh(z: Pair) -> Pair:
    return Pair(z.re.sinh() * z.im.cos(), torch.where(z.im == 0, z.im, z.re.cosh() * z.im.sin()))


def _tanh(z: Pair) -> Pair:
    sine, cosine = z.re.clamp(-_TANH_LIMIT, _TANH_LIMIT).sinh(), z.im.cos()
    size = sine.square() + cosine.square()
    return Pair(sine * (1 + sine.square()).sqrt() / size, z.im.sin() * cosine / size)


def _differ(z: Pair, w: Pair) -> Tensor:
    return (z.re != w.re) | (z.im != w.im)


# PyTorch takes these exactly too.
_POWERS: dict[complex, Callable[[Pair], Pair]] = {
    1: lambda z: z,
    2: lambda z: z * z,
    3: lambda z: z * z * z,
    0.5: _sqrt,
    -0.5: lambda z: _reciprocal(_sqrt(z)),
    -1: _reciprocal,
    -2: lambda z: _reciprocal(z * z),
}


@rule("pow")
def _power(base: Any, exponent: Any) -> Tensor:
    z, w = pairs(base, exponent)
    if not isinstance(exponent, Tensor) and exponent in _POWERS:
        return _POWERS[exponent](z).joined()
    found = _exp(w * _log(z)).where(~z.is_nonzero() & (w.re > 0), 0, 0)
    return found.where(~w.is_nonzero(), 1, 0).joined()


def _from_reals(names: str, function: Callable[[Tensor, Tensor], Pair]) -> None:
    @rule(names, is_for_complex=False)
    def apply(first: Tensor, second: Tensor) -> Tensor:
        is_float = first.dtype in (torch.float32, torch.float64)
        require(is_float and (first.dtype, first.device) == (second.dtype, second.device), "these")
        return function(first, second).joined()


def _by_truth(name: str, inputs: int = 1) -> None:
    """An op that asks only whether each number is zero."""

    @rule(name)
    def apply(*arguments: Any) -> Any:
        truths = (Pair.of(x).is_nonzero() if x.is_complex() else x for x in arguments[:inputs])
        if name == "nonzero_static":
            return torch.nonzero_static(*truths, size=arguments[1], fill_value=arguments[2])
        return getattr(torch.ops.aten, name)(*truths, *arguments[inputs:])


_from_reals("complex", Pair)
_from_reals("polar", lambda size, angle: Pair(size * angle.cos(), size * angle.sin()))
for _name in ("all", "any", "count_nonzero", "logical_not", "nonzero_static"):
    _by_truth(_name)
for _name in ("logical_and", "logical_or", "logical_xor"):
    _by_truth(_name, inputs=2)

_pointwise("add", lambda z, w, alpha: z + w.scaled(alpha), inputs=2)
_pointwise("sub", lambda z, w, alpha: z + -w.scaled(alpha), inputs=2)
_pointwise("rsub", lambda z, w, alpha: w + -z.scaled(alpha), inputs=2)
_pointwise("mul", Pair.times, inputs=2)
_pointwise("div", _divide, inputs=2)
_pointwise("addcmul", lambda z, v, w, value: z + v.scaled(value) * w, inputs=3)
_pointwise("addcdiv", lambda z, v, w, value: z + v.scaled(value) / w, inputs=3)
_pointwise("lerp", lambda z, w, share: z + share * (w + -z), inputs=3)
_pointwise("ne", _differ, inputs=2)
_pointwise("eq", lambda z, w: ~_differ(z, w), inputs=2)
_pointwise("isnan", lambda z: _differ(z, z))
_pointwise("abs", abs)
_pointwise("angle", _angle)
_pointwise("sgn", _sign)
_pointwise("conj_physical _conj_physical", Pair.conj)
_pointwise("reciprocal", _reciprocal)
_pointwise("sqrt", _sqrt)
_pointwise("rsqrt", _POWERS[-0.5])
_pointwise("exp", _exp)
_pointwise("exp2", lambda z: _exp(z.each(lambda part: part * math.log(2))))
_pointwise("expm1", _expm1)
_pointwise("log", _log)
_pointwise("log2", lambda z: _log(z).each(lambda part: part / math.log(2)))
_pointwise("log10", lambda z: _log(z).each(lambda part: part / math.log(10)))
_pointwise("log1p", _log1p)
_pointwise("sinh", _sinh)
_pointwise("cosh", _cosh)
_pointwise("tanh", _tanh)
_pointwise("sin", lambda z: -_turned(_sinh(_turned(z))))
_pointwise("cos", lambda z: _cosh(_turned(z)))
_pointwise("tan", lambda z: -_turned(_tanh(_turned(z))))
_pointwise("sigmoid", lambda z: _reciprocal(_plus(_exp(-z), 1)))
_pointwise("tanh_backward", lambda grad, y: grad * _plus(-(y * y), 1).conj(), inputs=2)
_pointwise("sigmoid_backward", lambda grad, y: grad * (y * _plus(-y, 1)).conj(), inputs=2)
