"""A quantized weight as a module, so that it moves and is saved with its model."""

import functools
import math
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from gingham.graph.quantized import BLOCK, BY_WORDS, PANEL
from gingham.torch_device.coarse_ops import low_bit, quantized

State = dict[str, Tensor]
# The name of the scales says whether they are bfloat16 or float16.
_SCALES = ("scales", "float16_scales")
# `order` lists the inputs as the codes have them, if they were sorted before they were quantized.
_PARTS = ("codes", *_SCALES, "order")
SIZES = "sizes"


def state_of(pieces: Iterable[low_bit.Blocks], outputs: int, experts: int | None = None) -> State:
    """A matrix's buffers, from pieces on the CPU. Only the last of an expert may end in a panel."""
    state: State = {}
    panels, first = -(-outputs // PANEL), 0
    for codes, scales, is_float16 in map(low_bit.packed, pieces):
        for name, part in (("codes", codes), (_SCALES[is_float16], scales)):
            if name not in state:
                state[name] = part.new_empty((panels * (experts or 1), *part.shape[1:]))
            state[name][first : first + len(part)] = part
        first += len(codes)
    return {name: x.unflatten(0, (experts, panels)) if experts else x for name, x in state.items()}


class PackedMatrix(nn.Module):
    """The codes and scales of a quantized weight, or of a stack of experts' weights."""

    codes: Tensor
    # One number that follows `Module.to`, and so tells the type that the weights stand for.
    blank: Tensor
    # True if the weight that it stands for was `[inputs, outputs]`.
    is_transposed = False

    def __init__(
        self, outputs: int, inputs: int, is_transposed: bool, state: State, dtype: torch.dtype
    ) -> None:
        super().__init__()
        self.outputs, self.inputs, self.is_transposed = outputs, inputs, is_transposed
        blank = torch.tensor(torch.nan, dtype=dtype, device="cpu")
        self.register_buffer("blank", blank, persistent=False)
        self.adopt(state)

    def misfit(self, state: Mapping[str, Tensor]) -> str | None:
        """What is wrong with these buffers for a matrix of this size, if anything."""
        codes, scales = state.get("codes"), [state[name] for name in _SCALES if name in state]
        if codes is None or len(scales) != 1 or codes.dim() < 4 or codes.shape[-2] not in BY_WORDS:
            return "its codes or scales are missing"
        blocks = math.ceil(self.inputs / BLOCK) * BLOCK // BY_WORDS[codes.shape[-2]].block
        stack = self._buffers.get("codes", codes).shape[:-4]  # type: ignore[union-attr]
        shape = (*stack, math.ceil(self.outputs / PANEL), blocks, PANEL)
        if (*codes.shape[:-2], codes.shape[-1]) != shape or scales[0].shape != shape:
            return f"it does not have the size {self.outputs}x{self.inputs}"
        return None

    def adopt(self, state: Mapping[str, Tensor]) -> None:
        """Take these buffers in place of its own. They may be of another width."""
        for name in _PARTS:
            self._buffers.pop(name, None)
            if name in state:
                self.register_buffer(name, state[name].to(self.blank.device))

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        sizes = [self.outputs, self.inputs, self.is_transposed]
        destination[prefix + SIZES] = torch.tensor(sizes, device=self.blank.device)

    def _load_from_state_dict(self, state: Any, prefix: str, *arguments: Any) -> None:
        """The state decides the width. Format 1 has no `sizes`."""
        own = {name: state[prefix + name] for name in _PARTS if prefix + name in state}
        *_, missing, _, errors = arguments
        if not own:
            missing.append(f"{prefix}codes")
        elif problem := self.misfit(own):
            errors.append(f"{prefix}codes cannot be loaded: {problem}")
        else:
            self.adopt({name: x.to(self.blank.device, copy=True) for name, x in own.items()})

    def extra_repr(self) -> str:
        return f"{self.outputs}x{self.inputs}, bits={BY_WORDS[self.codes.shape[-2]].bits}"

    @property
    def _packed(self) -> low_bit.Packed:
        is_float16 = _SCALES[True] in self._buffers
        return low_bit.Packed(self.codes, getattr(self, _SCALES[is_float16]), is_float16)

    def _in_own_order(self, rows: Tensor) -> Tensor:
        rows, order = rows[..., : self.inputs].to(self.blank.dtype), self._buffers.get("order")
        return rows if order is None else rows.index_select(-1, order.argsort())

    def floats(self) -> Tensor:
        whole = low_bit.dequantize(*self._packed)[..., : self.outputs, :]
        return self._in_own_order(whole).contiguous()

    def multiply(
        self, x: Tensor, bias: Tensor | None = None, experts: Tensor | None = None
    ) -> Tensor:
        if x.shape[-1:] != (self.inputs,) or not x.is_floating_point():
            raise RuntimeError(
                f"this layer takes {self.inputs} floats in the last dimension, "
                f"and was given {x.dtype} of shape {tuple(x.shape)}"
            )
        if (order := self._buffers.get("order")) is not None:
            x = x.index_select(-1, order)
        product = quantized.linear(x, *self._packed, experts)[..., : self.outputs].contiguous()
        return product if bias is None else product + bias.to(product.dtype)

    def look_up(self, ids: Tensor) -> Tensor:
        flat, (codes, scales, is_float16) = ids.reshape(-1), self._packed
        # Only for its error: a negative index would wrap below, and a large one find padding.
        self.blank.expand(self.outputs).index_select(0, flat)
        panel, lane = flat // PANEL, flat % PANEL
        rows = low_bit.decode(codes[panel, :, :, lane], scales[panel, :, lane], is_float16)
        return self._in_own_order(rows).reshape(*ids.shape, self.inputs)


@functools.cache
def quantized_class(holder: Any, stock: Any) -> type[nn.Module]:
    """The class of a `stock` module whose packed matrices are used by `holder`'s methods."""
    return type(f"Quantized{stock.__name__}", (holder, stock), {})
