"""The product with quantized weights, which has a kernel of gingham's and works on any device."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gingham.graph.quantized import BLOCK, PANEL
from gingham.torch_device.coarse_ops.low_bit import dequantize
from gingham.torch_device.coarse_ops.row import are_ordinary, is_tracked, widened

# Where weights must be written out as floats, this many are at a time.
PIECE = 1 << 23


def _in_floats(
    codes: Tensor, scales: Tensor, is_float16: bool, experts: Tensor | None
) -> Iterator[Tensor]:
    """The weights, some panels at a time. With `experts`, there is a matrix for each."""
    each = codes.shape[-3] * BLOCK * PANEL * (1 if experts is None else max(len(experts), 1))
    panels = max(PIECE // each, 1)
    for pair in zip(codes.split(panels, -4), scales.split(panels, -3), strict=True):
        chosen = [x if experts is None else x.index_select(0, experts) for x in pair]
        yield dequantize(chosen[0], chosen[1], is_float16)


def reference(x: Tensor, *weights: Any) -> Tensor:
    wide = widened(x)
    parts = [wide @ piece.to(wide.dtype).mT for piece in _in_floats(*weights)]
    return torch.cat(parts, -1).to(x.dtype)


class _Product(torch.autograd.Function):
    """The product, which keeps the codes for its gradient where autograd would keep floats.

    Unlike `CoarseOp.apply`, it must also serve other devices than the engine, and `torch.func`.
    """

    generate_vmap_rule = True

    @staticmethod
    def forward(*arguments: Any) -> Any:
        if are_ordinary(arguments[:3]):
            return torch.ops.gingham.quantized_linear.default(*arguments)
        return reference(*arguments)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _, codes, scales, ctx.is_float16, experts = inputs
        ctx.save_for_backward(codes, scales, experts)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        (codes, scales, experts), rest = ctx.saved_tensors, widened(grads[0])
        total: Any = None
        for piece in _in_floats(codes, scales, ctx.is_float16, experts):
            part, rest = rest[..., : piece.shape[-2]], rest[..., piece.shape[-2] :]
            term = part @ piece.to(part.dtype)
            total = term if total is None else total + term
        return total.to(grads[0].dtype), None, None, None, None


def linear(
    x: Tensor,
    codes: Tensor,
    scales: Tensor,
    is_float16: bool = False,
    experts: Tensor | None = None,
) -> Tensor:
    """The product with every panel, whose last outputs may be padding.

    With `experts`, `x` is `[group, row, input]`, and each group meets its own matrix of a stack.
    """
    if missing := -x.shape[-1] % BLOCK:
        x = F.pad(x, (0, missing))
    multiply = _Product.apply if is_tracked([x]) else _Product.forward
    result: Tensor = multiply(x, codes, scales, is_float16, experts)
    return result


def clamped_rows(x: Tensor, places: Tensor) -> Tensor:
    return x.index_select(0, places.clamp(0, len(x) - 1))


def take_rows(x: Tensor, places: Tensor) -> Tensor:
    is_plain = are_ordinary([x, places]) and not is_tracked([x])
    result: Tensor = (torch.ops.gingham.take_rows.default if is_plain else clamped_rows)(x, places)
    return result
