"""Ops that only move, fill or add up complex numbers, and so run on each part alone."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gingham.engine import torch_internals
from gingham.engine.storage import is_ours
from gingham.lowering.registry import require
from gingham.torch_device.decompositions.pairs import Pair, common_type, real_type, stored_parts
from gingham.torch_device.decompositions.rules import rule

_PADDINGS = [f"{kind}_pad{rank}d" for kind in ("reflection", "replication") for rank in (1, 2, 3)]
LINEAR_OPS = frozenset(
    """
    cat clone flip roll tril triu trace sum mean cumsum neg where fill zero linspace
    index index_select gather take masked_select masked_fill masked_scatter constant_pad_nd
    index_put _index_put_impl index_add index_copy index_fill scatter scatter_add put
    unfold_backward im2col col2im narrow_copy pixel_shuffle pixel_unshuffle channel_shuffle
    """.split()  # noqa: SIM905
) | {*_PADDINGS, *(f"{name}_backward" for name in _PADDINGS)}
# The arguments that hold their numbers. The others are indices, masks and sizes.
_DATA = {"self", "other", "tensors", "src", "source", "value", "values"}
_DATA |= {"grad_output", "grad_in"}
# These promote. The others need all their tensors to have one type.
_PROMOTING = ("cat", "where", "sum", "mean", "cumsum", "fill", "masked_fill", "index_fill")


def part_by_part(op: Any, given: dict[str, Any], outs: list[Tensor]) -> Tensor:
    schema = torch_internals.schema(op)
    name = schema.name.removeprefix("aten::").removesuffix("_")
    require(
        given.get("reduce") != "multiply" and not isinstance(given.get("alpha"), complex), "this"
    )
    keys = {"start", "end"} if name == "linspace" else _DATA
    data = {key: x if isinstance(x, list) else [x] for key, x in given.items() if key in keys}
    operands = [x for items in data.values() for x in items]
    target = outs[0] if outs else given["self"] if schema.is_mutable else None
    if target is not None:
        dtype = real_type(target.dtype)
    elif given.get("dtype") or name not in ("cat", "where"):
        dtype = real_type(given.get("dtype") or operands[0].dtype)
    else:
        dtype = common_type(*operands)
    types = {x.dtype for x in operands if isinstance(x, Tensor)}
    require(name in _PROMOTING or types <= {dtype.to_complex()}, "mixed types")
    tensors = [x for x in [*given.values(), *operands, *outs] if isinstance(x, Tensor)]
    device = next(x.device for x in tensors if is_ours(x))

    @functools.cache
    def split(place: int) -> tuple[Any, Any]:
        if not isinstance(x := operands[place], Tensor):
            return complex(x).real, complex(x).imag
        pair = Pair.of(x, dtype, device)
        return pair.re, pair.im

    def arguments(part: int) -> dict[str, Any]:
        parts = (split(place)[part] for place in range(len(operands)))
        own = {key: [next(parts) for _ in items] for key, items in data.items()}
        own = {key: x if isinstance(given[key], list) else x[0] for key, x in own.items()}
        return given | own | ({"dtype": dtype} if given.get("dtype") else {})

    if target is None:
        return Pair(op(**arguments(0)), op(**arguments(1))).joined()
    require(not (target.is_conj() or target.is_neg()), "a lazily conjugated target")
    require(not outs or name == "linspace" or bool(target.numel()), "a target that must grow")
    if name == "linspace":
        target.resize_(given["steps"])
    key = schema.arguments[-1].name if outs else "self"
    for part, (view, _) in enumerate(stored_parts(target)):
        op(**arguments(part) | {key: view})
    return target


@rule("copy_")
def _copy(target: Tensor, source: Tensor, non_blocking: bool) -> Tensor:
    require(is_ours(target) and is_ours(source), "a tensor of the host's")
    views = stored_parts(target)
    if target.dtype is torch.bool:
        return target.copy_(
            Pair.of(source).is_nonzero() if source.is_complex() else source.resolve_neg()
        )
    parts = stored_parts(source)
    # A source that shares the target's memory is read whole before any of it is written.
    values = [
        part.clone() if is_neg == negates else -part
        for (part, is_neg), (_, negates) in zip(parts, views, strict=False)
    ]
    for (view, _), value in zip(views, [*values, None], strict=False):
        view.zero_() if value is None else view.copy_(value)
    return target


def _random_fill(name: str, adjust: Callable[..., tuple[float, float]]) -> None:
    @rule(f"{name}_")
    def fill(x: Tensor, first: float, second: float, generator: Any) -> Tensor:
        real_type(x.dtype)
        getattr(torch.view_as_real(x), f"{name}_")(*adjust(first, second), generator=generator)
        return x


_random_fill("uniform", lambda low, high: (low, high))
# Each part has half of the variance.
_random_fill("normal", lambda mean, deviation: (mean, deviation * 0.5**0.5))
