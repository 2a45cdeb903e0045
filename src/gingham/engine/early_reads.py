"""Keeps a step in one program though its loss is read before `backward`.

Cut there, a step would write out all that autograd saved, in PyTorch's layout. So its pieces are
joined into one path of the trace tree. When a later tape reaches that path's first read, the whole
program runs that far and pauses. That changes no storage, so a wrong guess is simply dropped.
"""

import itertools
import weakref
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from gingham.engine.branch_predictor import BranchPredictor
from gingham.engine.storage import StorageState
from gingham.engine.tape import MAX_OPS, Tape, scalars_of
from gingham.engine.tiering import Tiering
from gingham.engine.trace_tree import Cursor, End, Read
from gingham.lowering.trace import Trace
from gingham.runtime.counters import Counters, Detail
from gingham.runtime.pool import Allocation, Pool
from gingham.runtime.program import CheckFailedError, LaunchError, Program, Workspace

# Of a step with more early reads than this, only the last part is joined.
MAX_PIECES = 16

# Weak, so that the history keeps no memory. Once hashed, it is a key even when its storage dies.
_Storage = weakref.ref[StorageState]


@dataclass
class PausedRun:
    """A guessed step's program, run as far as one of its reads."""

    guess: End
    cursor: Cursor[StorageState]
    program: Program
    workspace: Workspace
    # How many of the guess's reads it has reached.
    phase: int = 0
    # The contents, at the last of those, of the storages that were expected to be read.
    shown: dict[StorageState, Allocation] = field(default_factory=dict)


class _Piece(NamedTuple):
    """A tape that has run, as part of a step."""

    trace: Trace
    # In the order of their slots.
    storages: dict[_Storage, None]
    # By the number of ops before the read: the storages that were read.
    reads: dict[int, set[_Storage]]

    @property
    def left_temporaries(self) -> bool:
        """True if it wrote out something that now only the tape holds: what autograd saved."""
        fates = zip(self.storages, self.trace.has_contents, self.trace.is_wanted, strict=True)
        made = (storage() for storage, existed, wanted in fates if wanted and not existed)
        return any(state and state.owner() is None for state in made)


class EarlyReads:
    """Runs a guessed step up to a read, and learns the steps that reads have split.

    Report every cut to it: any other program overwrites a paused run's temporaries.
    """

    def __init__(self, tape: Tape, tiering: Tiering, pool: Pool, counters: Counters) -> None:
        self._tape, self._tiering, self._pool, self._counters = tape, tiering, pool, counters
        self._paused: PausedRun | None = None
        self._unplanned: End | None = None
        # The tapes that have run, each for a read, since the last cut of another kind.
        self._pieces: deque[_Piece] = deque(maxlen=MAX_PIECES)
        # The present tape's reads.
        self._reads: dict[int, set[_Storage]] = {}

    def pause(self, state: StorageState) -> PausedRun | None:
        """Return a run that has passed the tape's checks and shows this storage, or None."""
        # An exception must not leave behind a run that is between two pauses.
        run, self._paused, read = self._paused, None, self._tape.read_node()
        if not (run := run or self._start(read)):
            return None
        is_expected = read in run.guess.reads and run.cursor is self._tape.cursor
        try:
            if is_expected:
                self._advance(run, read)
        except (CheckFailedError, LaunchError):
            # The cut will meet the same trouble, and deal with it.
            return None
        if not is_expected or (state.pending_writes and state not in run.shown):
            self._give_up(run.guess, "another read was expected")
            return None
        self._pieces.clear()
        shown = self._reads.setdefault(read.position, set())
        if state.pending_writes:
            shown.add(weakref.ref(state))
        self._paused = run
        return run

    def at_cut(
        self, end: End, early_read: StorageState | None, ends_step: bool
    ) -> PausedRun | None:
        """Return the run to finish in place of this tape's own program, if the guess was right."""
        run, self._paused = self._paused, None
        reads, self._reads = self._reads, {}
        if run and run.guess.parent is end and run.cursor is self._tape.cursor:
            run.guess.reads[0].predictor.reward()
            self._observe(run.guess)
            return run
        if run:
            self._give_up(run.guess, "other ops were expected")
        while ends_step and self._pieces and not self._pieces[0].left_temporaries:
            self._pieces.popleft()
        if early_read or (ends_step and (self._pieces or reads)):
            storages = dict.fromkeys(map(weakref.ref, self._tape.cursor.slots))
            piece = _Piece(end.trace, storages, reads)
            if early_read:
                self._pieces.append(piece)
            elif step := self._joined([*self._pieces, piece]):
                self._observe(step)
        self.note_read(early_read)
        return None

    def note_read(self, early_read: StorageState | None) -> None:
        """Add a read to the end of the last piece. A cut for any other cause ends the step."""
        self._reads = {}
        if not early_read:
            self._pieces.clear()
        elif self._pieces:
            last, storage = self._pieces[-1], weakref.ref(early_read)
            shown = last.reads.setdefault(len(last.trace.calls), set())
            shown.update(storage for piece in self._pieces if storage in piece.storages)

    def plan_ahead(self) -> None:
        """Plan the next guess when a step has ended, so that a loop has settled by its third."""
        if guess := self._unplanned:
            self._unplanned = None
            self._tiering.ready(guess)

    def _joined(self, pieces: list[_Piece]) -> End | None:
        """Walk the path that a step would have taken if reads had not cut it."""
        cursor: Cursor[_Storage] = Cursor(self._tape.tree)
        had_contents: dict[_Storage, bool] = {}
        written: set[_Storage] = set()
        shown: dict[Read, tuple[int, ...]] = {}
        for trace, storages, reads in pieces:
            had_contents = dict(zip(storages, trace.has_contents, strict=True)) | had_contents
            written.update(itertools.compress(storages, trace.is_wanted))
            used = map(list(storages).__getitem__, trace.slots)
            for position, call in enumerate(trace.calls, 1):
                cursor.advance(call, itertools.islice(used, len(call.views)))
                if position in reads:
                    slots = (cursor.slots[s] for s in reads[position] if s in cursor.slots)
                    shown[cursor.read(had_contents.__getitem__)] = tuple(sorted(slots))
        end = cursor.end(
            tuple(had_contents[storage] for storage in cursor.slots),
            tuple(storage in written and _is_held(storage) for storage in cursor.slots),
        )
        return cursor.with_pauses(end, shown) if shown and _could_be_one_tape(end.trace) else None

    def _observe(self, step: End) -> None:
        first = step.reads[0]
        if first.predictor:
            if first.predictor.trusted_guess is step:
                self._tiering.note_joined(step)
            first.predictor.observe(step)
            self._unplanned = first.predictor.trusted_guess
        else:
            first.predictor = BranchPredictor(step)

    def _start(self, read: Read) -> PausedRun | None:
        guess = read.predictor and read.predictor.trusted_guess
        if not (guess and (program := self._tiering.ready(guess))):
            return None
        try:
            return PausedRun(guess, self._tape.cursor, program, program.reserve(self._pool))
        except (torch.OutOfMemoryError, MemoryError):
            self._give_up(guess, "there is no memory for it")
            return None

    def _advance(self, run: PausedRun, read: Read) -> None:
        phases = range(run.phase, run.guess.reads.index(read) + 1)
        if not phases:
            return
        self._counters.log(Detail.EVENTS, f"pause after {read.position} ops: the step goes on")
        states, scalars = list(run.cursor.slots), scalars_of(self._tape.entries)
        slots = run.program.input_slots
        inputs = [states[slot].allocation if slot < len(states) else None for slot in slots]
        may_fail = any(entry.may_fail for entry in self._tape.entries)
        for phase in phases:
            shown = run.program.advance(
                phase, inputs, scalars, run.workspace, self._counters, may_fail
            )
        run.phase, run.shown = phases.stop, {states[slot]: found for slot, found in shown.items()}

    def _give_up(self, guess: End, reason: str) -> None:
        guess.reads[0].predictor.penalize()
        self._counters.log(Detail.EVENTS, f"the guess at the whole step is dropped: {reason}")


def _is_held(storage: _Storage) -> bool:
    state = storage()
    return state is not None and state.owner() is not None


def _could_be_one_tape(trace: Trace) -> bool:
    """A tape is bounded, and sees each storage with one type and one size."""
    forms = [(view.dtype, view.capacity) for call in trace.calls for view in call.views]
    is_uniform = len(set(zip(trace.slots, forms, strict=True))) == len(trace.has_contents)
    return is_uniform and len(trace.calls) <= MAX_OPS
