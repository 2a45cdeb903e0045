"""Puts a function's recorded ops on the tape again, without calling it.

That is sound only for a function whose ops depend on nothing but its arguments' layouts. So it is
watched twice: it must read nothing, run only trusted code, and record the same ops both times.
"""

import sys
from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from gingham.lowering.trace import Trace
from gingham.pytorch.backend import Backend
from gingham.pytorch.payload import Payload, is_ours, payload_of
from gingham.pytorch.recorder import draw_key
from gingham.pytorch.tape import Entry, trace_of
from gingham.runtime.collector import collector_paused
from gingham.runtime.recent import Recent

MOST_LAYOUTS = 8
# A first call also makes state, and so differs from the second.
MOST_WATCHES = 4


@dataclass
class _Recording:
    entries: list[Entry]
    inputs: list[Payload]
    outputs: list[Any]
    structure: Any
    # The storages that had contents before their first op.
    given: set[Payload]
    # Once it has been repeated: its trace, and each slot's storage in the recording.
    traced: tuple[Trace, list[Payload]] | None = None


class Captured:
    """`trusted` names the packages whose code keeps no state that a call could change.

    With `at_once`, a repeat skips the tape and is waited for, as suits a result that is read next.
    """

    def __init__(self, backend: Backend, trusted: Collection[str], at_once: bool = False) -> None:
        self._backend, self._at_once = backend, at_once
        self._trusted = {"torch", "gingham", *trusted, *sys.stdlib_module_names} - {"random"}
        self._watched: Recent[Hashable, list[_Recording | None]] = Recent(MOST_LAYOUTS)
        self._ready: Recent[Hashable, _Recording] = Recent(MOST_LAYOUTS)

    def call(self, function: Callable[[Any], Any], argument: Any, settings: Hashable) -> Any:
        """`settings` is whatever else the function's ops depend on."""
        leaves = [leaf for leaf in tree_flatten(argument)[0] if leaf is not None]
        if not all(type(x) is Tensor and is_ours(x) and not x.requires_grad for x in leaves):
            return function(argument)
        inputs = list(map(payload_of, leaves))
        layouts = [
            (x.shape, x.stride(), x.storage_offset(), p.dtype, p.nbytes, inputs.index(p))
            for x, p in zip(leaves, inputs, strict=True)
        ]
        key = (settings, torch.is_grad_enabled(), self._backend.engine, *layouts)
        if recording := self._ready.get(key):
            return self._again(recording, inputs)
        seen = self._watched.get(key) or self._watched.put(key, [None])
        if len(seen) > MOST_WATCHES or sys.getprofile():
            return function(argument)
        # Another thread's ops must not land among the watched ones.
        with self._backend.engine.lock:
            result, recording = self._watch(function, argument, inputs)
        if self._at_once:
            # So that the watched calls and the repeats are one program.
            self._backend.engine.cut("a watched step ended")
        if recording and seen[-1] and self._are_alike(seen[-1], recording):
            self._ready.put(key, recording)
        seen[-1:] = None, recording if len(seen) < MOST_WATCHES else None
        return result

    def _watch(
        self, function: Callable[[Any], Any], argument: Any, inputs: list[Payload]
    ) -> tuple[Any, _Recording | None]:
        engine, packages = self._backend.engine, set()

        def note(frame: FrameType, event: str, _: Any) -> None:
            packages.add(frame.f_globals.get("__name__"))

        engine.cut("a step is watched")
        # Any read would run this op.
        marker = torch.zeros(1, dtype=torch.int8, device=self._backend.storages.device)
        before = engine.journal.launches, engine.journal.fallbacks.total()
        # A collection runs other libraries' callbacks and finalizers, which are not the step's.
        with collector_paused():
            sys.setprofile(note)
            try:
                result = function(argument)
            finally:
                sys.setprofile(None)
        is_whole = before == (engine.journal.launches, engine.journal.fallbacks.total())
        if is_whole:
            del engine.tape[0], marker
        outputs, structure = tree_flatten(result)
        names = (name for name in packages if name and not name.startswith("namedtuple_"))
        is_trusted = {name.partition(".")[0] for name in names} <= self._trusted
        if not (is_whole and is_trusted and all(map(_is_whole_storage, outputs))):
            return result, None
        entries = engine.tape[:]
        made = {payload for entry in entries for payload in (*entry.written, *entry.results)}
        given = {p for entry in entries for p in entry.operands if p.allocation is not None}
        if not all(p in made and p not in given for p in map(payload_of, outputs)):
            return result, None
        if len({(payload_of(x), x.shape, x.stride(), x.dtype) for x in outputs}) > len(
            set(map(payload_of, outputs))
        ):
            return result, None
        outputs = [x.detach() for x in outputs]
        return result, _Recording(entries, inputs, outputs, structure, given)

    def _are_alike(self, first: _Recording, second: _Recording) -> bool:
        def fixed(entry: Entry) -> tuple[Any, ...]:
            drawn = entry.signature.op.lowering.is_random
            return id(entry.signature), entry.scalars[: len(entry.scalars) - drawn]

        if list(map(fixed, first.entries)) != list(map(fixed, second.entries)):
            return False
        pairs = {
            pair
            for one, other in zip(first.entries, second.entries, strict=True)
            for pair in zip(one.payloads, other.payloads, strict=True)
        } | set(zip(first.inputs, second.inputs, strict=True))
        if not len(pairs) == len(dict(pairs)) == len({new for _, new in pairs}):
            return False
        written = {payload for entry in second.entries for payload in entry.written}
        read = self._backend.engine.host_bytes
        # What is not the same storage both times is a constant that each call uploads.
        return all(
            old in first.given and new not in written and (read(old) == read(new)).all()
            for old, new in pairs
            if old is not new and new in second.given and new not in second.inputs
        )

    def _again(self, recording: _Recording, inputs: list[Payload]) -> Any:
        """The results are new tensors. Any other that outlived the watched call is rewritten."""
        engine, swaps = self._backend.engine, dict(zip(recording.inputs, inputs, strict=True))
        results: dict[Payload, Tensor] = {}
        for old in recording.outputs:
            if (payload := payload_of(old)) not in results:
                results[payload] = self._backend.storages.tensor(
                    old.shape, old.stride(), old.dtype, old.nbytes
                )[0]
                swaps[payload] = payload_of(results[payload])
        with engine.lock:
            engine.cut("a step is repeated")
            if not self._ran_at_once(recording, swaps):
                self._put_on_tape(recording, swaps)
        return tree_unflatten(
            [results[payload_of(x)] for x in recording.outputs], recording.structure
        )

    def _ran_at_once(self, recording: _Recording, swaps: dict[Payload, Payload]) -> bool:
        engine = self._backend.engine
        is_blank = any(swaps[payload].allocation is None for payload in recording.inputs)
        if recording.traced is None or engine.auditor or is_blank:
            return False
        trace, recorded = recording.traced
        return engine.try_run(recording.entries, trace, list(map(swaps.get, recorded, recorded)))

    def _put_on_tape(self, recording: _Recording, swaps: dict[Payload, Payload]) -> None:
        engine, draws = self._backend.engine, False
        for entry in recording.entries:
            scalars = entry.scalars
            if entry.signature.op.lowering.is_random:
                scalars, draws = [*scalars[:-1], draw_key(engine.generator)], True
            again = Entry(entry.signature, [swaps.get(p, p) for p in entry.payloads], scalars)
            for payload in (*again.written, *again.results):
                payload.is_pending, payload.error = True, None
            engine.tape.append(again)
        if self._at_once and not draws and all(swaps[p].allocation for p in recording.inputs):
            trace, payloads = trace_of(engine.tape, keep=())
            back = {new: old for old, new in swaps.items()}
            recorded = [back.get(payload, payload) for payload in payloads]
            recording.traced = trace, recorded


def _is_whole_storage(x: Any) -> bool:
    is_tensor = type(x) is Tensor and is_ours(x)
    return is_tensor and x.nbytes == payload_of(x).nbytes and 0 not in x.stride()
