"""Matrix products, norms and variances of complex numbers."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gingham.lowering.registry import require
from gingham.torch_device.decompositions.pairs import Pair
from gingham.torch_device.decompositions.rules import rule

Product = Callable[[Tensor, Tensor], Tensor]


def _of_one_type(*tensors: Tensor) -> list[Pair]:
    require(len({(x.dtype, x.device) for x in tensors}) == 1, "mixed types")
    return list(map(Pair.of, tensors))


def _product(name: str, product: Product) -> None:
    @rule(name)
    def apply(left: Tensor, right: Tensor) -> Tensor:
        z, w = _of_one_type(left, right)
        return (z.conj() if name == "vdot" else z).times(w, product).joined()


def _added_product(name: str, product: Product) -> None:
    @rule(name)
    def apply(addend: Tensor, left: Tensor, right: Tensor, beta: complex, alpha: complex) -> Tensor:
        start, z, w = _of_one_type(addend, left, right)
        total = z.times(w, product).scaled(alpha)
        start = start.each(lambda part: part.expand(total.re.shape))
        return (total + start.scaled(beta) if beta else total).joined()


for _name in ("mm", "bmm", "mv", "dot", "vdot"):
    _product(_name, getattr(torch, _name))
_added_product("addmm", torch.mm)
_added_product("baddbmm", torch.bmm)
_added_product("addmv", torch.mv)
_added_product("addr", torch.outer)
_added_product("addbmm", lambda left, right: torch.bmm(left, right).sum(0))


@rule("linalg_vector_norm")
def _norm(x: Tensor, order: float, dims: Any, keepdim: bool, dtype: torch.dtype | None) -> Any:
    require(x.is_complex() and dtype in (None, x.dtype), "this type")
    return torch.linalg.vector_norm(abs(Pair.of(x)), order, dims, keepdim)


@rule("norm")
def _older_norm(x: Tensor, order: float | None, *rest: Any) -> Any:
    require(x.is_complex() and not any(isinstance(item, torch.dtype) for item in rest), "a type")
    return torch.ops.aten.norm(abs(Pair.of(x)), order, *rest)


@rule("var")
def _variance(x: Tensor, dims: Any, correction: float | None, keepdim: bool) -> Tensor:
    parts = Pair.of(x).each(lambda part: part.var(dims, correction=correction, keepdim=keepdim))
    return parts.re + parts.im


@rule("std")
def _deviation(*arguments: Any) -> Tensor:
    return _variance(*arguments).sqrt()
