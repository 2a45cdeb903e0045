"""A tensor in a checkpoint, which is read some rows at a time."""

import math
import re
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from gingham.llm.experts import stacks_of
from gingham.llm.matrix import State
from gingham.llm.widths import Form
from gingham.torch_device.coarse_ops.low_bit import Blocks

# One expert's layer, as most checkpoints name it.
_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(gate_proj|up_proj|down_proj|w1|w2|w3)\.weight")
_OLDER_NAMES = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}


class Stored(ABC):
    """Rows are counted across all dimensions but the last."""

    shape: tuple[int, ...]
    # True if it may be a layer's weight, or a stack of them.
    is_matrix = True
    was_quantized = False
    # If its codes can be kept as they are: the form in which `blocks` gives them.
    form: Form | None = None
    # Its inputs, in the order in which `blocks` has them, if that is not their own.
    order: Tensor | None = None

    @property
    def kept_form(self) -> Form | None:
        """Its form in a quantized model, unless that is free. A second rounding takes 8 bits."""
        return self.form or (Form(8) if self.was_quantized else None)

    @abstractmethod
    def identity(self) -> str:
        """Names its contents, for the cache."""

    @abstractmethod
    def rows(self, rows: slice) -> Tensor: ...

    def whole(self) -> Tensor:
        return self.rows(slice(0, math.prod(self.shape[:-1]))).reshape(self.shape)

    def blocks(self, rows: slice) -> Blocks:
        raise NotImplementedError

    def state(self) -> State | None:
        """Its buffers, if gingham packed it."""
        return None


class Stack(Stored):
    """Experts' weights as one tensor. Each expert is some rows of each of several parts."""

    def __init__(self, experts: Sequence[Sequence[tuple[Stored, range]]]) -> None:
        self._runs = [run for expert in experts for run in expert]
        parts = [part for part, _ in self._runs]
        self.shape = (len(experts), sum(len(rows) for _, rows in experts[0]), parts[0].shape[-1])
        if all(part.form == parts[0].form and part.order is None for part in parts):
            self.form = parts[0].form
        self.was_quantized = any(part.was_quantized for part in parts)

    def identity(self) -> str:
        return " ".join(part.identity() for part in dict.fromkeys(part for part, _ in self._runs))

    def _pieces(self, rows: slice) -> Iterator[tuple[Stored, slice]]:
        length = len(self._runs[0][1])
        for number in range(rows.start // length, math.ceil(rows.stop / length)):
            part, own = self._runs[number]
            taken = own[max(rows.start - number * length, 0) : rows.stop - number * length]
            yield part, slice(taken.start, taken.stop)

    def rows(self, rows: slice) -> Tensor:
        return torch.cat([part.rows(own) for part, own in self._pieces(rows)])

    def blocks(self, rows: slice) -> Blocks:
        bits, codes, scales, offsets = zip(
            *(part.blocks(own) for part, own in self._pieces(rows)), strict=True
        )
        return Blocks(
            bits[0],
            torch.cat(codes),
            torch.cat(scales),
            None if offsets[0] is None else torch.cat(offsets),
        )


def with_experts_stacked(found: dict[str, Stored], skeleton: Any) -> dict[str, Stored]:
    """Stack the experts as the model does. transformers would, but only from all their floats."""
    if not any(stacks_of(module) and not module.is_transposed for module in skeleton.modules()):
        return found
    result: dict[str, Stored] = {}
    stacks: defaultdict[str, defaultdict[str, dict[int, Stored]]] = defaultdict(
        lambda: defaultdict(dict)
    )
    for name, one in found.items():
        if match := _EXPERT.fullmatch(name):
            stacks[match[1]][_OLDER_NAMES.get(match[3], match[3])][int(match[2])] = one
        else:
            result[name] = one
    for prefix, kinds in stacks.items():
        first = (
            {"gate_up_proj": ("gate_proj", "up_proj")}
            if "gate_proj" in kinds
            else {"up_proj": ("up_proj",)}
        )
        for name, own in (first | {"down_proj": ("down_proj",)}).items():
            numbers = range(len(kinds["down_proj"]))
            parts = [[kinds[kind].get(number) for kind in own] for number in numbers]
            # One that lacks a part is left out, and is then reported as missing.
            if len(
                {part and part.shape for expert in parts for part in expert} - {None}
            ) == 1 and all(map(all, parts)):
                result[f"{prefix}.{name}"] = Stack(
                    [[(x, range(x.shape[0])) for x in filter(None, e)] for e in parts]
                )
    return result
