"""Loads a checkpoint a piece at a time.

transformers knows how a checkpoint's names map to a model's. So it is first given a stand-in of
no size for each matrix, and each is then filled wherever it has landed.
"""

import contextlib
import hashlib
import itertools
import json
import shutil
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from safetensors import torch as safetensors
from torch import nn
from transformers import GenerationConfig
from transformers.utils import logging

from gingham.disk_cache import DiskCache
from gingham.errors import GinghamError
from gingham.llm.checkpoints import tensors_of
from gingham.llm.checkpoints.stored import Stored
from gingham.llm.matrix import State
from gingham.llm.quantizing import Candidate, candidates, forget_ties
from gingham.llm.sources import ModelSource, read_json
from gingham.llm.widths import QUANTIZED_BITS, Form, forms_of
from gingham.settings import read_settings
from gingham.waiting import waiting_for

# Packed matrices are kept on disk up to this size, and only while the disk has this much free.
MOST_CACHED_BYTES = 24 << 30
LEAST_FREE_BYTES = 4 << 30
# Part of each key. It changes with the way that weights are rounded or packed.
_PACKING_VERSION = 1


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Silence transformers, whose progress and report would be those of the stand-ins."""
    level, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if had_bars:
            logging.enable_progress_bar()


def _assemble(
    source: ModelSource,
    skeleton: Any,
    stored: dict[str, Stored],
    deferred: Collection[str],
    dtype: torch.dtype,
) -> tuple[Any, dict[nn.Parameter, str]]:
    """The model, and the name in the checkpoint of each parameter that is still a stand-in."""
    state = {
        name: torch.full((), torch.nan, dtype=dtype).expand(one.shape)
        if name in deferred
        else one.whole()
        for name, one in stored.items()
    }
    names = {(state[name].data_ptr(), state[name].shape): name for name in deferred}
    with _quiet():
        model, report = type(skeleton).from_pretrained(
            None,
            config=skeleton.config,
            state_dict=dict(state),
            dtype=dtype,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
        )
    if unfilled := sorted([*report["missing_keys"], *(k[0] for k in report["mismatched_keys"])]):
        raise GinghamError(
            f"the weights of {source.name} do not match its configuration: {unfilled[0]} is "
            f"missing or has another shape, as are {len(unfilled) - 1} more; fetch it again"
        )
    marks = {p: names.get((p.data_ptr(), p.shape)) for p in model.parameters()}
    return model, {parameter: name for parameter, name in marks.items() if name}


def _viewed(contents: memoryview) -> State:
    """The integer tensors in a safetensors file's contents. Its own loader would copy them."""
    start = 8 + int.from_bytes(contents[:8], "little")
    return {
        name: torch.frombuffer(
            contents[start:][slice(*part["data_offsets"])],
            dtype=getattr(torch, f"int{part['dtype'][1:]}"),
        ).view(part["shape"])
        for name, part in json.loads(bytes(contents[8:start])).items()
    }


class _Packer:
    """Gives a weight's buffers: as gingham saved them, from the cache, or made anew."""

    def __init__(self, one: Candidate, form: Form, stored: Stored | None) -> None:
        self._one, self._form, self._stored = one, form, stored
        self._folder = read_settings().cache_dir if stored else None
        self._disk = DiskCache(self._folder, MOST_CACHED_BYTES, "weights")
        identity = f"{_PACKING_VERSION} {stored and stored.identity()} {form} {one.is_transposed}"
        self._key = hashlib.sha256(identity.encode()).hexdigest()

    def kept(self) -> State | None:
        if self._stored and (state := self._stored.state()):
            return state
        return _viewed(found) if (found := self._disk.mapped(self._key)) else None

    def made(self) -> State:
        one, stored = self._one, self._stored
        if stored and stored.form and not one.is_transposed:
            state = one.state_from(stored.blocks) | (
                {} if stored.order is None else {"order": stored.order}
            )
        else:
            read = stored.rows if stored else one.weight.detach().flatten(0, -2).__getitem__
            state = one.rounded(self._form.bits, read)
        with contextlib.suppress(OSError):
            if self._folder and shutil.disk_usage(self._folder).free > LEAST_FREE_BYTES:
                self._disk.write(self._key, safetensors.save(state))
        return state


def _quantize(
    model: Any, waiting: dict[nn.Parameter, Stored], bits: int, device: torch.device
) -> None:
    found = candidates(model)
    sources = [waiting.pop(one.weight, None) for one in found]
    matrices = [
        x.matrix._replace(stored=y.kept_form if y else None)
        for x, y in zip(found, sources, strict=True)
    ]
    # The largest first, since each is on the host too until it is whole.
    work = sorted(
        zip(found, forms_of(matrices, bits), sources, strict=True),
        key=lambda row: -row[0].weight.numel(),
    )
    packers = list(itertools.starmap(_Packer, work))
    # The next one is read while this one goes to the device.
    with ThreadPoolExecutor(1) as reader:
        reads = (reader.submit(packer.kept) for packer in packers)
        ahead = itertools.pairwise(itertools.chain(reads, [None]))
        for (one, *_), packer, (read, _) in zip(work, packers, ahead, strict=True):
            one.give((read and read.result()) or packer.made(), device)
    forget_ties(model)


def load(source: ModelSource, skeleton: Any, bits: int, device: torch.device) -> Any:
    stored, dtype = tensors_of(source, skeleton), torch.float32
    if bits == 16:
        dtype = torch.float16 if skeleton.config.dtype is torch.float16 else torch.bfloat16
    with torch.device("cpu"):
        if source.gguf:
            from gingham.llm.checkpoints.gguf_tensors import apply_rope_factors

            apply_rope_factors(stored, skeleton.config)
        matrices = {name for name, one in stored.items() if one.is_matrix}
        model, names = _assemble(source, skeleton, stored, matrices, dtype)
        if set(names.values()) != matrices:
            # The others were joined, split or converted on the way, and need their real values.
            matrices = set(names.values())
            del model, names
            model, names = _assemble(source, skeleton, stored, matrices, dtype)
        waiting = {parameter: stored[name] for parameter, name in names.items()}
        if bits in QUANTIZED_BITS:
            with waiting_for("loading the weights; once packed, they are kept for the next start"):
                _quantize(model, waiting, bits, device)
        for parameter, one in waiting.items():
            parameter.data = one.whole().to(dtype).to(device)
    if settings := source.optional("generation_config.json"):
        model.generation_config = GenerationConfig.from_dict(read_json(settings))
    model.name_or_path = model.config.name_or_path = source.name
    return model.to(device)
