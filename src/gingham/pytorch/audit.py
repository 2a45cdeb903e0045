"""`gingham run --check`: replays some of the tapes that the engine runs, on stock PyTorch.

Each op is run alone on both sides from the same inputs. The results that the fused program kept
are then compared with the replay's, and take their place in it: so an optimizer is checked on the
device's own gradients, and rounding is never carried further than it has to be.
"""

import functools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from gingham.errors import tell
from gingham.places import Place, users_line
from gingham.pytorch import agreement
from gingham.pytorch.agreement import Difference, Jitter
from gingham.pytorch.core import Engine
from gingham.pytorch.payload import Payload
from gingham.pytorch.replay import Contents, copy_of, dtypes_of, on_device, on_stock, views_of
from gingham.pytorch.tape import Entry
from gingham.settings import Settings

FIRST_RUNS = 3
# After those, a tape is replayed at each power of two, and at each multiple of this.
LONGEST_GAP = 1024
TRIALS = 6
# Among equal elements, any place is right.
_RANKING_OPS = ("aten.topk.", "aten.sort.", "aten.kthvalue.", "aten.median.", "aten.mode.")


class Finding(NamedTuple):
    agrees: bool
    text: str


@dataclass
class _Doubt:
    """A result that differs by more than the tolerance. It may be one that rounding moves much."""

    position: int
    payload: Payload
    difference: Difference
    wanted: Tensor
    is_fused: bool = False

    def is_explained_by(self, jittered: Tensor) -> bool:
        spread = agreement.spread(jittered, self.wanted, beyond=0)
        return self.difference.norm <= agreement.SPREAD_FACTOR * spread


class _Tape(list[Entry]):
    def __init__(self, entries: Sequence[Entry]) -> None:
        super().__init__(entries)
        self.places: dict[int, Place] = {}

    def append(self, entry: Entry) -> None:
        self.places[id(entry)] = users_line()
        super().append(entry)


class Auditor:
    def __init__(self, engine: Engine, settings: Settings) -> None:
        self._engine = engine
        # With its own caches and counters, so that the script's are as they would have been.
        self._alone = Engine(engine.driver, replace(settings, debug=0, tuning_seconds=0))
        engine.tape = self._tape = _Tape(engine.tape)
        self._runs: Counter[int] = Counter()
        self._replays = self._ops = 0
        self._skipped: set[str] = set()
        self._fault: str | None = None

    def __call__(self, entries: Sequence[Entry]) -> Callable[[], None] | None:
        places, self._tape.places = self._tape.places, {}
        key = hash(tuple([entry.signature.op for entry in entries]))
        self._runs[key] += 1
        run = self._runs[key]
        if self._fault or not (run <= FIRST_RUNS or run.bit_count() == 1 or run % LONGEST_GAP == 0):
            return None
        dtypes = {p: dtype for entry in entries for p, dtype in dtypes_of(entry).items()}
        inputs = {p: copy_of(self._engine, p, t) for p, t in dtypes.items() if p.allocation}
        owners = {p: owner for p in dtypes if p.is_pending and (owner := p.owner()) is not None}

        def review() -> None:
            kept = functools.partial(copy_of, self._engine)
            replay = _Replay(self._alone, entries, inputs, set(owners), kept)
            with torch.no_grad(), torch.autocast("cpu", enabled=False):
                doubt = replay.first_fault()
            self._alone.pool.empty()
            self._replays += 1
            self._ops += len(entries)
            self._skipped |= replay.skipped
            if doubt:
                entry = entries[doubt.position]
                self._fault = _describe(doubt, entry, places.get(id(entry)), run)
                tell(f"check: {self._fault}")

        return review

    def finding(self) -> Finding | None:
        if self._fault:
            return Finding(False, f"check FAILED: {self._fault}")
        if not self._replays:
            return None
        text = (
            f"check: {self._ops:,} ops in {self._replays:,} of {self._runs.total():,} steps were "
            "replayed, and agree with stock PyTorch on the CPU"
        )
        if self._skipped:
            text += f"; it could not run {', '.join(sorted(self._skipped))}"
        return Finding(True, text)


def _describe(doubt: _Doubt, entry: Entry, place: Place | None, run: int) -> str:
    call = entry.signature.call
    shapes = ", ".join(str(list(view.shape)) for view in call.views[: min(call.operand_count, 4)])
    fused = ", when fused with the ops before it," * doubt.is_fused
    return (
        f"{entry.signature.op.name} of {shapes}{fused} disagrees with stock PyTorch on the CPU at "
        f"step {run}: by up to {doubt.difference.largest:.3g}, in values of up to "
        f"{doubt.difference.scale:.3g}. Do not trust this run; try another device\n    {place}"
    )


class _Replay:
    def __init__(
        self,
        alone: Engine,
        entries: Sequence[Entry],
        inputs: Contents,
        outputs: set[Payload],
        fused_result: Callable[[Payload, torch.dtype], Tensor],
    ) -> None:
        self._alone, self._entries, self._inputs = alone, entries, inputs
        self._fused_result = fused_result
        numbered = list(enumerate(entries))
        self._last_use = {p: n for n, entry in numbered for p in entry.payloads}
        self._last_write = {
            p: n for n, entry in numbered for p in (*entry.written, *entry.results) if p in outputs
        }
        self.skipped: set[str] = set()

    def _walk(
        self, compute: Callable[[int, Entry, Contents], Contents]
    ) -> Iterator[tuple[int, Payload, Tensor, Tensor, Tensor | None]]:
        """For each result that was kept: the fused program's, the replay's, and what was there."""
        contents = dict(self._inputs)
        # Of a storage from `torch.empty`, only the elements that are written mean anything.
        defined: Contents = {}
        for position, entry in enumerate(self._entries):
            call = entry.signature.call
            for payload, view in zip(
                entry.written, (call.views[n] for n in call.written), strict=True
            ):
                if payload not in contents:
                    defined[payload] = torch.zeros(view.capacity, dtype=torch.bool, device="cpu")
                if payload in defined:
                    defined[payload].as_strided(view.shape, view.strides, view.offset).fill_(True)
            for payload, values in compute(position, entry, contents).items():
                if self._last_write.get(payload) == position:
                    fused = self._fused_result(payload, values.dtype)
                    if payload in defined:
                        fused = torch.where(defined[payload], fused, values)
                    yield position, payload, fused, values, self._inputs.get(payload)
                    values = fused
                contents[payload] = values
            for payload in entry.payloads:
                if self._last_use[payload] == position:
                    contents.pop(payload, None)

    def first_fault(self) -> _Doubt | None:
        faults: list[_Doubt] = []

        def checked(position: int, entry: Entry, contents: Contents) -> Contents:
            found = on_device(self._alone, entry, contents)
            faults.extend(self._faults_of_op(position, entry, contents, found))
            return found

        doubts = []
        for position, payload, fused, wanted, before in self._walk(checked):
            if faults:
                break
            if difference := agreement.difference(fused, wanted, before):
                doubts.append(_Doubt(position, payload, difference, wanted, is_fused=True))
        for trial in range(TRIALS):
            if doubts and not faults:
                doubts = self._unexplained(doubts, Jitter(trial))
        return next(iter(faults + doubts), None)

    def _faults_of_op(
        self, position: int, entry: Entry, contents: Contents, found: Contents
    ) -> list[_Doubt]:
        op = entry.signature.op
        drawn = found if op.lowering.is_random else None
        try:
            wanted = on_stock(entry, contents, drawn)
        except RuntimeError:
            self.skipped.add(op.name)
            return []
        if op.name.startswith(_RANKING_OPS) and _picks_its_values(entry, contents | found):
            del wanted[entry.results[1]]
        doubts = [
            _Doubt(position, payload, difference, values)
            for payload, values in wanted.items()
            if (difference := agreement.difference(found[payload], values, contents.get(payload)))
        ]
        for trial in range(TRIALS):
            if doubts:
                moved = self._jittered(Jitter(trial), position, entry, contents)
                doubts = [d for d in doubts if not d.is_explained_by(moved[d.payload])]
        return doubts

    def _jittered(
        self, jitter: Jitter, position: int, entry: Entry, contents: Contents
    ) -> Contents:
        moved = {p: jitter(contents[p]) for p in dict.fromkeys(entry.operands) if p in contents}
        if entry.signature.op.lowering.is_random:
            return on_device(self._alone, entry, contents)
        try:
            return on_stock(entry, moved)
        except RuntimeError:
            # A probability, say, has been moved past 1.
            return on_device(self._alone, entry, contents)

    def _unexplained(self, doubts: list[_Doubt], jitter: Jitter) -> list[_Doubt]:
        """Rounding flips a ReLU now and then, and that moves whole gradients."""
        remaining = {doubt.payload: doubt for doubt in doubts}
        for position, payload, _, moved, _ in self._walk(functools.partial(self._jittered, jitter)):
            if payload in remaining and remaining[payload].is_explained_by(moved):
                del remaining[payload]
            if not remaining or position > doubts[-1].position:
                break
        return list(remaining.values())


def _picks_its_values(entry: Entry, contents: Contents) -> bool:
    """Whether the places that a ranking gives hold the values that it gives."""
    if len(entry.results) != 2:
        return False
    source, values, places = views_of(entry, contents)
    for dim in range(source.dim()):
        shape = [*source.shape[:dim], -1, *source.shape[dim + 1 :]]
        if places.numel() % (source.numel() // source.shape[dim] or 1) == 0:
            index = places.reshape(shape)
            is_inside = bool(((index >= 0) & (index < source.shape[dim])).all())
            if (
                is_inside
                and not agreement.distance(source.gather(dim, index), values.reshape(shape)).any()
            ):
                return True
    return False
