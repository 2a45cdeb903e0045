"""The tensors of a GGUF file, under the names and in the order that transformers has them."""

import copy
import functools
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from torch import Tensor
from transformers.modeling_gguf_pytorch_utils import TENSOR_PROCESSORS, TensorProcessor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from gingham.errors import GinghamError
from gingham.llm.checkpoints.gguf_blocks import KINDS
from gingham.llm.checkpoints.stored import Stack, Stored
from gingham.llm.gguf_files import Entry
from gingham.llm.sources import ModelSource, identity_of
from gingham.torch_device.coarse_ops.low_bit import Blocks

_FLOATS = ("F32", "F16", "BF16")
_ROPE_FACTORS = "rope_freqs.weight"
_STACK = re.compile(r".*\.(\d+)\..*experts\.(gate_up|down)_proj")


class _GgufTensor(Stored):
    """`restore` undoes what llama.cpp did to a vector's values, or to a matrix's order."""

    def __init__(
        self,
        file: Callable[[], Path],
        entry: Entry,
        shape: tuple[int, ...],
        restore: Callable[[Any], Any],
    ) -> None:
        self._file, self._entry, self._restore = file, entry, restore
        fits = math.prod(shape) == math.prod(entry.shape) and shape[-1] == entry.shape[-1]
        self.shape = shape if fits else entry.shape
        self.is_matrix, self.was_quantized = len(self.shape) > 1, entry.kind not in _FLOATS
        self.form = KINDS[entry.kind].form if entry.kind in KINDS else None
        self._kind = gguf.GGMLQuantizationType[entry.kind]

    def identity(self) -> str:
        return f"{identity_of(self._file())} {self._entry}"

    def _bytes(self, rows: slice) -> Any:
        count = math.prod(self.shape[:-1])
        # Mapped anew each time, since the pages of an open file count as the process's memory.
        whole = np.memmap(
            self._file(), np.uint8, "r", self._entry.offset, (count, self._entry.nbytes // count)
        )
        order = (
            self._restore(np.arange(count)[:, None])[:, 0]
            if len(self.shape) == 2
            else np.arange(count)
        )
        return np.asarray(whole[order[rows]])

    def rows(self, rows: slice) -> Tensor:
        floats = gguf.dequantize(self._bytes(rows), self._kind)
        return torch.from_numpy(floats if self.is_matrix else self._restore(floats[0])[None])

    def blocks(self, rows: slice) -> Blocks:
        raw = torch.from_numpy(self._bytes(rows)).unflatten(
            1, (-1, gguf.GGML_QUANT_SIZES[self._kind][1])
        )
        return KINDS[self._entry.kind].convert(raw)


def tensors_in(source: ModelSource, skeleton: Any) -> dict[str, Stored]:
    """The file's tensors. It is downloaded only when one is read."""
    assert source.gguf
    header, config = source.gguf, skeleton.config
    kind = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == header.architecture)
    names, left = gguf.get_tensor_name_map(kind, config.num_hidden_layers), dict(header.tensors)
    processor_class: Any = TENSOR_PROCESSORS.get(header.architecture, TensorProcessor)
    processor = processor_class(config.to_dict())
    file = functools.cache(lambda: source.shards()[0])

    def take(name: str, shape: tuple[int, ...] | None = None) -> _GgufTensor:
        def restore(values: Any) -> Any:
            return processor.process(weights=values, name=name).weights

        entry = left.pop(name)
        is_gate = "ffn_gate_inp" in name
        return _GgufTensor(file, entry, shape or entry.shape, (lambda x: x) if is_gate else restore)

    found: dict[str, Stored] = {}
    for name, tensor in skeleton.state_dict().items():
        if stack := _STACK.fullmatch(name):
            own = [f"blk.{stack[1]}.ffn_{part}_exps.weight" for part in stack[2].split("_")]
            if left.keys() >= set(own):
                parts = [take(part) for part in own]
                count, rows = parts[0].shape[:2]
                found[name] = Stack(
                    [[(x, range(n * rows, (n + 1) * rows)) for x in parts] for n in range(count)]
                )
        elif (own_name := names.get_name(name, (".weight", ".bias"))) in left:
            found[name] = take(own_name, tuple(tensor.shape))
    if _ROPE_FACTORS in left:
        found[_ROPE_FACTORS] = take(_ROPE_FACTORS)
    if left:
        raise GinghamError(
            f"{source.name} has a tensor that its model would ignore, {next(iter(left))}; name the "
            "model that it was made from"
        )
    return found


def apply_rope_factors(found: dict[str, Stored], config: Any) -> None:
    """Restore Llama 3's scaling of positions, which the file has only as a tensor of its effect."""
    if _ROPE_FACTORS not in found:
        return
    factors, scaled = found.pop(_ROPE_FACTORS).whole(), copy.deepcopy(config)
    scaled.rope_parameters |= {
        "rope_type": "llama3",
        "factor": float(factors.max()),
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    }
    plain = config.rope_parameters["rope_theta"] ** -(torch.arange(len(factors)) / len(factors))
    if not torch.allclose(
        ROPE_INIT_FUNCTIONS["llama3"](scaled, "cpu")[0] * factors, plain, 1e-4, 0
    ):
        raise GinghamError(
            "this GGUF file scales positions in its own way; name the model that it was made from"
        )
    config.rope_parameters = scaled.rope_parameters
