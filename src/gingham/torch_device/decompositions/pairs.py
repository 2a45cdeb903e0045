"""A complex tensor as two real ones. The tape sees only those, so kernels need no complex type."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gingham.engine import torch_internals
from gingham.engine.storage import is_ours
from gingham.lowering.registry import require


def real_type(dtype: torch.dtype) -> torch.dtype:
    require(dtype in (torch.complex64, torch.complex128), f"the type {dtype}")
    return dtype.to_real()


def common_type(*operands: Any) -> torch.dtype:
    """The real type of the parts of the operands' promoted type."""
    tensors = [x for x in operands if isinstance(x, Tensor)]
    lead = max(tensors, key=lambda x: (x.dim() > 0, x.is_complex()))
    dtypes = (torch.result_type(lead, x) for x in operands)
    return real_type(functools.reduce(torch.promote_types, dtypes))


def stored_parts(x: Tensor) -> list[tuple[Tensor, bool]]:
    """Views of the real and any imaginary part, each with whether it stands for its negation."""
    require(x.dtype is not torch.complex32, "complex halves")
    plain = torch.ops.aten.alias.default(x)
    torch_internals.set_conj(plain, False)
    torch_internals.set_neg(plain, False)
    parts = torch.view_as_real(plain).unbind(-1) if x.is_complex() else [plain]
    return list(zip(parts, (x.is_neg(), x.is_neg() != x.is_conj()), strict=False))


@dataclass(frozen=True)
class Pair:
    re: Tensor
    im: Tensor

    @classmethod
    def of(cls, x: Any, dtype: torch.dtype | None = None, device: Any = None) -> Pair:
        """The parts of a tensor, or of a number that is to be on this device."""
        dtype = dtype or real_type(x.dtype)
        if not (isinstance(x, Tensor) and is_ours(x)):
            number = complex(x.item() if isinstance(x, Tensor) else x)
            return cls(
                *(torch.full((), n, dtype=dtype, device=device) for n in (number.real, number.imag))
            )
        first, *rest = ((-part if is_neg else part).to(dtype) for part, is_neg in stored_parts(x))
        return cls(first, rest[0] if rest else torch.zeros_like(first))

    def joined(self) -> Tensor:
        """A complex tensor, laid out like the real part."""
        re, im = torch.broadcast_tensors(self.re, self.im)
        require(re.dtype is im.dtype and re.dtype in (torch.float32, torch.float64), "these types")
        result = torch.empty_like(re, dtype=re.dtype.to_complex())
        for target, part in zip(torch.view_as_real(result).unbind(-1), (re, im), strict=True):
            target.copy_(part)
        return result

    def each(self, function: Callable[[Tensor], Tensor]) -> Pair:
        return Pair(function(self.re), function(self.im))

    def where(self, condition: Tensor, re: Any, im: Any) -> Pair:
        """These parts where the condition holds, and its own elsewhere."""
        return Pair(torch.where(condition, re, self.re), torch.where(condition, im, self.im))

    def conj(self) -> Pair:
        return Pair(self.re, -self.im)

    def is_nonzero(self) -> Tensor:
        return (self.re != 0) | (self.im != 0)

    def times(self, other: Pair, product: Callable[[Tensor, Tensor], Tensor] = torch.mul) -> Pair:
        re = product(self.re, other.re) - product(self.im, other.im)
        return Pair(re, product(self.re, other.im) + product(self.im, other.re))

    __mul__ = times

    def scaled(self, number: complex) -> Pair:
        return self if number == 1 else self * Pair.of(number, self.re.dtype, self.re.device)

    def __add__(self, other: Pair) -> Pair:
        return Pair(self.re + other.re, self.im + other.im)

    def __neg__(self) -> Pair:
        return self.each(torch.neg)

    def __abs__(self) -> Tensor:
        return self.re.hypot(self.im)

    def __truediv__(self, other: Pair) -> Pair:
        """Smith's method, which squares nothing and so overflows only if the quotient does."""
        is_steep = other.re.abs() < other.im.abs()
        top, bottom = (z.where(is_steep, z.im, -z.re) for z in (self, other))
        ratio = torch.where(bottom.im == 0, 0, bottom.im / bottom.re)
        size = bottom.re + bottom.im * ratio
        return Pair((top.re + top.im * ratio) / size, (top.im - top.re * ratio) / size)


def pairs(*operands: Any) -> list[Pair]:
    """Tensors and numbers in their common type."""
    dtype = common_type(*operands)
    device = next(x.device for x in operands if isinstance(x, Tensor) and is_ours(x))
    return [Pair.of(x, dtype, device) for x in operands]
