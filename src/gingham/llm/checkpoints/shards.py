"""Tensors in safetensors files, and among them the matrices that gingham has packed."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from gingham.errors import GinghamError
from gingham.graph.quantized import BY_WORDS
from gingham.llm.checkpoints.stored import Stored
from gingham.llm.experts import STACKS
from gingham.llm.matrix import SIZES, PackedMatrix, State
from gingham.llm.sources import identity_of
from gingham.llm.widths import Form

_WEIGHTS = {"packed": "weight"} | {holder: stack for stack, holder in STACKS.items()}
_FLOATS = ("F32", "F16", "BF16", "F64")


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, "pt") as shard:
            yield shard
    except (SafetensorError, OSError) as error:
        raise GinghamError(
            f"{path.name} is cut off or damaged ({error}); delete {path.resolve()}, and fetch it "
            "again"
        ) from error


class ShardTensor(Stored):
    def __init__(self, path: Path, name: str, shape: Sequence[int], kind: str) -> None:
        self._path, self._name, self.shape, self.kind = path, name, tuple(shape), kind
        self.is_matrix = kind in _FLOATS and (
            len(shape) == 2 or (len(shape) == 3 and ".experts." in name)
        )

    def identity(self) -> str:
        return f"{identity_of(self._path)} {self._name}"

    def __getitem__(self, where: Any) -> Tensor:
        # Opened anew each time, since the pages of an open file count as the process's memory.
        with _opened(self._path) as shard:
            found: Tensor = shard.get_tensor(self._name)[where]
            return found.clone()

    def rows(self, rows: slice) -> Tensor:
        with _opened(self._path) as shard:
            found: Tensor = shard.get_tensor(self._name).flatten(0, -2)[rows]
            return found.clone()

    def whole(self) -> Tensor:
        return self[...]


def tensors_in(shards: Sequence[Path]) -> dict[str, ShardTensor]:
    found = {}
    for path in shards:
        with _opened(path) as shard:
            for name in shard.keys():  # noqa: SIM118
                part = shard.get_slice(name)
                found[name] = ShardTensor(path, name, part.get_shape(), part.get_dtype())
    return found


class _SavedMatrix(Stored):
    was_quantized = True

    def __init__(self, name: str, parts: dict[str, ShardTensor]) -> None:
        self._name, self._parts = name, parts
        if not {SIZES, "codes"} <= parts.keys() or parts["codes"].shape[-2] not in BY_WORDS:
            raise GinghamError(
                f"{name} lacks some of its parts; load it as a state_dict, and save it again"
            )
        self._outputs, self._inputs, self._is_transposed = parts.pop(SIZES).whole().tolist()
        codes, sides = parts["codes"], (self._outputs, self._inputs)
        self.shape = (*codes.shape[:-4], *sides[:: -1 if self._is_transposed else 1])
        has_offsets = any(key.endswith("scales") and x.kind == "I32" for key, x in parts.items())
        self.form = Form(BY_WORDS[codes.shape[-2]].bits, has_offsets)

    def identity(self) -> str:
        return self._parts["codes"].identity()

    def _matrix(self) -> PackedMatrix:
        state = {name: part.whole() for name, part in self._parts.items()}
        matrix = PackedMatrix(
            self._outputs, self._inputs, self._is_transposed, state, torch.float32
        )
        if problem := matrix.misfit(state):
            raise GinghamError(f"{self._name} is damaged: {problem}; save the model again")
        return matrix

    def state(self) -> State:
        return dict(self._matrix().state_dict())

    def rows(self, rows: slice) -> Tensor:
        floats = self._matrix().floats()
        return (floats.mT if self._is_transposed else floats).flatten(0, -2)[rows].contiguous()


def with_packed_matrices(found: dict[str, ShardTensor]) -> dict[str, Stored]:
    """Put the buffers of each matrix together, under the name of the weight that it stands for."""
    result: dict[str, Stored] = {}
    matrices: dict[str, dict[str, ShardTensor]] = {}
    for name, one in found.items():
        *layer, holder, part = ["", *name.split(".")]
        if holder in _WEIGHTS:
            matrices.setdefault(".".join([*layer[1:], _WEIGHTS[holder]]), {})[part] = one
        else:
            result[name] = one
    return result | {name: _SavedMatrix(name, parts) for name, parts in matrices.items()}
