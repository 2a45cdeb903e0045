"""Loads a checkpoint a piece at a time.

transformers knows how a checkpoint's names map to a model's. So it is first given a stand-in of
no size for each matrix, and each is then filled wherever it has landed.
"""

import contextlib
import hashlib
import shutil
from collections.abc import Collection, Iterator
from pathlib import Path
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


def _packed(one: Candidate, form: Form, stored: Stored, cache: Path | None) -> State:
    """A weight's buffers: as gingham saved them, from the cache, or made now."""
    if state := stored.state():
        return state
    disk = DiskCache(cache, MOST_CACHED_BYTES, "weights")
    key = hashlib.sha256(
        f"{_PACKING_VERSION} {stored.identity()} {form} {one.is_transposed}".encode()
    ).hexdigest()
    if found := disk.read(key):
        return safetensors.load(found)
    if stored.form and not one.is_transposed:
        state = one.state_from(stored.blocks) | (
            {} if stored.order is None else {"order": stored.order}
        )
    else:
        state = one.rounded(form.bits, stored.rows)
    if cache and cache.exists() and shutil.disk_usage(cache).free > LEAST_FREE_BYTES:
        disk.write(key, safetensors.save(state))
    return state


def _quantize(
    model: Any, waiting: dict[nn.Parameter, Stored], bits: int, device: torch.device
) -> None:
    found, cache = candidates(model), read_settings().cache_dir
    matrices = [
        x.matrix._replace(stored=waiting[x.weight].kept_form if x.weight in waiting else None)
        for x in found
    ]
    pairs = zip(found, forms_of(matrices, bits), strict=True)
    # The largest first, since each is on the host too until it is whole.
    for one, form in sorted(pairs, key=lambda pair: -pair[0].weight.numel()):
        if stored := waiting.pop(one.weight, None):
            one.give(_packed(one, form, stored, cache), device)
        else:
            one.give(one.rounded(form.bits, one.weight.detach().flatten(0, -2).__getitem__), device)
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
            with waiting_for("packing the weights, which are kept for the next start"):
                _quantize(model, waiting, bits, device)
        for parameter, one in waiting.items():
            parameter.data = one.whole().to(dtype).to(device)
    if settings := source.optional("generation_config.json"):
        model.generation_config = GenerationConfig.from_dict(read_json(settings))
    model.name_or_path = model.config.name_or_path = source.name
    return model.to(device)
