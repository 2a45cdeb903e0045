"""GPTQ's and AWQ's matrices. A weight is `(code - zero) * scale`, with both for a group of inputs.

    GPTQ  qweight [input / n, output]   qzeros [group, output / n]   g_idx [input]
    AWQ   qweight [input, output / n]   qzeros [group, output / n]

A word holds n codes, lowest first. GPTQ's first format stores each zero less one, and AWQ has a
word's even outputs before its odd ones.
"""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from gingham.errors import GinghamError
from gingham.graph.quantized import BLOCK, PACKINGS
from gingham.llm.checkpoints.shards import ShardTensor
from gingham.llm.checkpoints.stored import Stored
from gingham.llm.sources import CONFIG, ModelSource, read_json
from gingham.llm.widths import QUANTIZED_BITS, Form
from gingham.torch_device.coarse_ops.low_bit import Blocks, fields

_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]
# By method: the layouts that are read.
_LAYOUTS = {"gptq": ("gptq", "gptq_v2"), "awq": ("gemm",)}


class Method(NamedTuple):
    layout: str
    bits: int
    is_symmetric: bool


def method_of(source: ModelSource) -> Method | None:
    """How a checkpoint's configuration says that it was quantized, if it does."""
    stated = read_json(source.folder / CONFIG).get("quantization_config")
    if stated is None:
        return None
    name, bits = str(stated.get("quant_method")).lower(), stated.get("bits", 4)
    layouts = _LAYOUTS.get(name, ("",))
    keys = ("checkpoint_format", "format", "version")[: 2 + (name == "awq")]
    layout = str(next(filter(None, map(stated.get, keys)), layouts[0])).lower()
    if (
        name not in _LAYOUTS
        or layout not in layouts
        or bits not in QUANTIZED_BITS[: 2 - (name == "awq")]
    ):
        kind = f"{name} ({layout}, {bits} bits)" if name in _LAYOUTS else name
        raise GinghamError(
            f"{source.name} is quantised already, as {kind}, which gingham cannot read; it reads "
            "GGUF, GPTQ at 4 and 8 bits, and AWQ's GEMM. Or name the model that it was made from"
        )
    return Method(layout, bits, name == "gptq" and stated.get("sym", True))


class _GroupedMatrix(Stored):
    was_quantized = True

    def __init__(self, name: str, parts: dict[str, ShardTensor], method: Method) -> None:
        self._parts, self._method, self._is_awq = parts, method, method.layout == "gemm"
        self._per_word = 32 // method.bits
        if not {"qzeros", "scales"} <= parts.keys():
            raise GinghamError(f"{name} lacks its zeros or its scales; fetch the model again")
        (count, outputs), words = parts["scales"].shape, parts["qweight"].shape
        inputs = words[0] * (1 if self._is_awq else self._per_word)
        self.shape = (outputs, inputs)
        groups = (
            parts["g_idx"].whole() if "g_idx" in parts else torch.arange(inputs) * count // inputs
        )
        self._groups, order = groups.long().sort(stable=True)
        self.order = None if order.equal(torch.arange(inputs)) else order
        if inputs % BLOCK == 0 and not self._groups.view(-1, BLOCK).diff().any():
            self.form = Form(method.bits, not self._is_symmetric)

    def identity(self) -> str:
        return f"{[part.identity() for part in self._parts.values()]} {self._method}"

    def _by_output(self, words: Tensor) -> Tensor:
        found = fields(words, self._method.bits)
        return found.unflatten(-1, (-1, 8))[..., _AWQ_PLACES].flatten(-2) if self._is_awq else found

    def _outputs(self, part: str, rows: slice) -> Tensor:
        """Some outputs of a part whose words run along them, as [output, ...]."""
        first, skipped = divmod(rows.start, self._per_word)
        words = self._parts[part][:, first : -(-rows.stop // self._per_word)]
        return self._by_output(words).T[skipped:][: rows.stop - rows.start]

    def _zeros(self, rows: slice) -> Tensor:
        return (
            self._outputs("qzeros", rows) + (self._method.layout == "gptq")
            & (1 << self._method.bits) - 1
        )

    @functools.cached_property
    def _is_symmetric(self) -> bool:
        middle = PACKINGS[self._method.bits].middle
        return self._method.is_symmetric and bool(
            (self._zeros(slice(0, self.shape[0])) == middle).all()
        )

    def _codes(self, rows: slice) -> Tensor:
        """With their inputs sorted by group."""
        codes = (
            self._outputs("qweight", rows)
            if self._is_awq
            else fields(self._parts["qweight"][:, rows].T, self._method.bits)
        )
        return codes if self.order is None else codes[:, self.order]

    def rows(self, rows: slice) -> Tensor:
        scales = self._parts["scales"][:, rows].T.float()
        found = (self._codes(rows) - self._zeros(rows)[:, self._groups]) * scales[:, self._groups]
        return found if self.order is None else found[:, self.order.argsort()]

    def blocks(self, rows: slice) -> Blocks:
        bits, groups = self._method.bits, self._groups[::BLOCK]
        scales = self._parts["scales"][:, rows].T[:, groups]
        scales = scales.half() if scales.element_size() > 2 else scales
        offsets = ((PACKINGS[bits].middle - self._zeros(rows)[:, groups]) * scales.float()).to(
            scales.dtype
        )
        return Blocks(
            bits, self._codes(rows).to(torch.uint8), scales, None if self._is_symmetric else offsets
        )


def with_grouped_matrices(found: dict[str, Stored], method: Method) -> dict[str, Stored]:
    result = dict(found)
    for layer in (name.removesuffix(".qweight") for name in found if name.endswith(".qweight")):
        named = {
            part: result.pop(f"{layer}.{part}", None)
            for part in ("qweight", "qzeros", "scales", "g_idx")
        }
        parts = {part: one for part, one in named.items() if isinstance(one, ShardTensor)}
        result[f"{layer}.weight"] = _GroupedMatrix(layer, parts, method)
    return result
