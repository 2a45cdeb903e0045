"""Feeds tokens to a model, and gives the logits of the next."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, CacheLayerMixin

from gingham.compat.libraries.generation import TRUSTED, has_fixed_steps
from gingham.engine.storage import DEVICE_NAME
from gingham.llm.footprint import CHUNK, SHORT_CHUNK
from gingham.llm.long_rope import LongRope
from gingham.torch_device.step_replay import StepReplayer

# Attention reads the cache up to the next multiple of this.
WINDOW_STEP = 256
# A step's tokens -> the fewest for which it is quicker, with its padding, than smaller steps.
STEPS = {CHUNK: 97, SHORT_CHUNK: 6}
_ATTENTION = {"full_attention", "sliding_attention", "chunked_attention"}


@dataclass
class _CachePlace:
    """What all layers of the cache share. The place is on the device, so that a step repeats."""

    capacity: int
    window: int = 0
    start: Any = None
    positions: Any = None


class _FixedLayer(CacheLayerMixin):
    is_compileable = True
    is_sliding = False

    def __init__(self, cursor: _CachePlace) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._cursor = cursor

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        self.keys, self.values = (
            x.new_zeros(*x.shape[:2], self._cursor.capacity, x.shape[3])
            for x in (key_states, value_states)
        )
        self.is_initialized = True

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> Any:
        if not self.is_initialized:
            self.lazy_initialization(key_states, value_states)
        assert self.keys is not None and self.values is not None
        self.keys.index_copy_(2, self._cursor.positions, key_states)
        self.values.index_copy_(2, self._cursor.positions, value_states)
        return self.keys[:, :, : self._cursor.window], self.values[:, :, : self._cursor.window]

    def get_mask_sizes(self, *_: Any) -> tuple[int, int]:
        return self._cursor.window, 0

    def get_seq_length(self) -> Any:
        return self._cursor.start

    def get_max_length(self) -> int:
        return self._cursor.capacity

    get_max_cache_shape = get_max_length


class Decoder:
    """Decodes with any model, through the cache that the model makes for itself."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._rope = LongRope(model)
        self._fed: list[int] = []
        self._state: Any = None
        # Its name differs among models, and among versions of transformers.
        taken = inspect.signature(model.forward).parameters
        names = ("cache", "past_key_values", "cache_params", "state")
        self._state_name = next((name for name in names if name in taken), names[0])

    def logits_after(self, tokens: Sequence[int]) -> Tensor:
        """The next token's logits, on the CPU. A prefix that the last call had is not fed again."""
        fed, self._fed = self._fed, []
        if self._rope.changes_between(len(fed), len(tokens)):
            fed = []
        pairs = enumerate(zip(fed, tokens[:-1], strict=False))
        shared = next((n for n, (old, new) in pairs if old != new), min(len(fed), len(tokens) - 1))
        with torch.no_grad():
            logits = self._feed(tokens, shared, len(fed))
        self._fed = list(tokens)
        return logits

    def _feed(self, tokens: Sequence[int], start: int, held: int) -> Tensor:
        if start < held or not held or self._state is None:
            start, self._state = 0, None
        while start < len(tokens):
            # A recurrent state may take only one token at a time, and a model with none needs all.
            end = len(tokens) if self._state is None else start + 1
            state = {} if self._state is None else {self._state_name: self._state}
            with self._rope.for_text_to(self._upload(len(tokens) - 1)):
                output = self._model(self._upload([tokens[start:end]]), use_cache=True, **state)
            self._state, start = output.get(self._state_name), end
        logits: Tensor = output.logits[0, -1].float().cpu()
        return logits

    def _upload(self, numbers: Any) -> Tensor:
        return torch.tensor(numbers, device="cpu").to(self._model.device)


class RepeatingDecoder(Decoder):
    """Decodes in steps of only three shapes, which the engine replays."""

    def __init__(self, model: Any, context: int) -> None:
        super().__init__(model)
        self._cursor = _CachePlace(context)
        layers = model.config.get_text_config(decoder=True).num_hidden_layers
        self._cache = Cache(layers=[_FixedLayer(self._cursor) for _ in range(layers)])
        self._replayer = None
        if model.device.type == DEVICE_NAME:
            backend = torch.get_device_module(DEVICE_NAME).backend
            self._replayer = StepReplayer(backend, TRUSTED, waits=True)

    def _feed(self, tokens: Sequence[int], start: int, held: int) -> Tensor:
        cursor = self._cursor
        while start < len(tokens):
            left, room = len(tokens) - start, cursor.capacity - start
            count = next((n for n, least in STEPS.items() if left >= least and n <= room), 1)
            own = list(tokens[start : start + count])
            # Padding leaves keys past the last token. The mask hides them until they are replaced.
            padded = own + own[-1:] * (count - len(own))
            cursor.window = min(-(-(start + count) // WINDOW_STEP) * WINDOW_STEP, cursor.capacity)
            numbers = self._upload([start, len(own) - 1, len(tokens) - 1, *padded])
            if self._replayer:
                logits = self._replayer.call(self._step, numbers, cursor.window)
            else:
                logits = self._step(numbers)
            start += len(own)
        found: Tensor = logits.cpu()
        return found

    def _step(self, numbers: Tensor) -> Tensor:
        cursor, tokens = self._cursor, numbers[None, 3:]
        cursor.start = numbers[0]
        cursor.positions = torch.arange(tokens.shape[1], device=numbers.device) + cursor.start
        with self._rope.for_text_to(numbers[2]):
            output = self._model(
                tokens,
                position_ids=cursor.positions[None],
                use_cache=True,
                logits_to_keep=numbers[1:2],
                **{self._state_name: self._cache},
            )
        cursor.start = cursor.positions = None
        logits: Tensor = output.logits.reshape(-1).to(torch.float32, copy=True)
        return logits


def decoder_for(model: Any, context: int) -> Decoder:
    if has_fixed_steps(model, _ATTENTION) and model._supports_logits_to_keep():
        return RepeatingDecoder(model, context)
    return Decoder(model)
