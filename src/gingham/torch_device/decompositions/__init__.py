"""Ops that have no lowering, but can be made of other ops that do. These are tried before the host.

They run below autograd, which has its own formula for each op's gradient.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gingham.engine import torch_internals
from gingham.engine.storage import is_ours
from gingham.lowering.registry import require
from gingham.torch_device.decompositions import (  # noqa: F401
    complex_functions,
    complex_products,
    ctc,
    fourier,
    polynomials,
)
from gingham.torch_device.decompositions.complex_linear import LINEAR_OPS, part_by_part
from gingham.torch_device.decompositions.rules import RULES, has_complex


def _name(op: Any) -> str:
    """The op's name, which its in-place form shares unless that has a rule of its own."""
    name = str(torch_internals.schema(op).name).removeprefix("aten::")
    return name if name in RULES else name.removesuffix("_")


def has_decomposition(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    name = _name(op)
    if name in RULES and not RULES[name].is_for_complex:
        return True
    return (name in RULES or name in LINEAR_OPS) and has_complex([*args, *kwargs.values()])


def decomposed(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The op's result. `UnsupportedError` is raised before anything is changed."""
    name, schema = _name(op), torch_internals.schema(op)
    given = {item.name: item.default_value for item in schema.arguments}
    given |= dict(zip(given, args, strict=False)) | kwargs
    outs = [given.pop(item.name) for item in schema.arguments if item.is_out]
    require(len(outs) <= 1 and all(map(is_ours, outs)), "these outputs")
    with torch_internals.without_autocast():
        if name not in RULES:
            return part_by_part(op, given, outs)
        result = RULES[name].function(*given.values())
        if not schema.is_mutable or result is args[0]:
            return result
        return _written(outs[0] if outs else args[0], result, may_resize=bool(outs))


def _written(target: Tensor, result: Tensor, may_resize: bool) -> Tensor:
    require(torch.can_cast(result.dtype, target.dtype), "a lossy cast")
    if target.shape != result.shape:
        require(may_resize and not target.numel(), "a target of another shape")
        target.resize_(result.shape).as_strided_(result.shape, result.stride())
    return target.copy_(result)
