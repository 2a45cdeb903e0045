"""The engine: all of the device's state, and the step from recorded ops to their results."""

import threading
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any, Protocol

import numpy as np
import torch

from gingham.engine.cpu_kernels import dtypes_of, error_of
from gingham.engine.early_reads import EarlyReads, PausedRun
from gingham.engine.failures import Failures, lost_after
from gingham.engine.hot_traces import HotTraces
from gingham.engine.interrupts import ExclusiveLock, is_interrupting, with_ctrl_c
from gingham.engine.op_by_op import OpByOp, OpFailedError
from gingham.engine.signatures import Signature
from gingham.engine.storage import StorageState
from gingham.engine.tape import MAX_OPS, Entry, Tape, scalars_of
from gingham.engine.tiering import Tiering
from gingham.engine.trace_tree import End
from gingham.engine.trust import unwatched
from gingham.errors import GinghamError
from gingham.runtime.counters import Counters, Detail
from gingham.runtime.op_programs import OpPrograms
from gingham.runtime.plan_maker import PlanMaker
from gingham.runtime.planner import Planner
from gingham.runtime.pool import Pool
from gingham.runtime.program import CheckFailedError, LaunchError, Program
from gingham.runtime.program_cache import ProgramCache
from gingham.settings import Settings
from gingham.targets.driver import Bytes, Driver, Memory

# The host keeps a copy of an upload to a GPU up to these sizes, to check it if it holds indices.
MIRRORED_INDEX_BYTES = 16 << 20
MIRRORED_OTHER_BYTES = 64 << 10

# Called after a tape has run, with its program and the state of each slot.
Review = Callable[[Program | None, list[StorageState]], None]


class Checking(Protocol):
    """What the engine asks of `verify/checker.py`."""

    def __call__(self, entries: Sequence[Entry]) -> Review | None:
        """See a tape that is about to run, and return a function if its run is to be reviewed."""

    def report(self, fault: str) -> None: ...


def new_generator() -> torch.Generator:
    return torch.default_generator.clone_state().manual_seed(torch.initial_seed())


class Engine:
    """Owns the tape, the caches, the pool and the counters. Hold `lock` to use it."""

    def __init__(self, device_id: str, driver: Driver, settings: Settings) -> None:
        self.device_id, self.driver = device_id, driver
        self.lock = ExclusiveLock()
        self.counters = Counters(settings.debug)
        self.pool = Pool(driver, torch.OutOfMemoryError)
        self.plans = PlanMaker(driver, settings, self.counters)
        self.programs = ProgramCache(self.plans)
        planner = Planner(device_id, settings, self.plans, self.programs)
        hot, is_host = HotTraces(planner, self.counters), driver.limits.shares_host_memory
        self.tiering = Tiering(
            settings.tier, is_host, self.programs, hot, self.counters, self._is_wary
        )
        self._op_by_op = OpByOp(
            OpPrograms(self.plans), self._launch, self.pool, self.counters, is_host
        )
        self.tape = Tape()
        self._early_reads = EarlyReads(self.tape, self.tiering, self.pool, self.counters)
        self._failures = Failures()
        self._lost: weakref.WeakSet[StorageState] = weakref.WeakSet()
        self._is_running = False
        self.generator = new_generator()
        # By description: the signature, or why the op has none.
        self.signatures: dict[tuple[object, ...], Signature | str] = {}
        # Storages from `torch.empty`, which get memory when they are first written.
        self.blanks: set[weakref.ref[StorageState]] = set()
        self.backward_depth = 0
        # True while a step is watched for replay. What it uploads is a constant, and no new batch.
        self.is_watching = False
        self.checker: Checking | None = None

    @property
    def is_past_forward(self) -> bool:
        """True if a backward pass is being recorded, or lies on the tape."""
        return self.tape.has_backward or self.backward_depth > 0

    def _is_wary(self) -> bool:
        """Only a tape can be checked or profiled, or drop a whole update for one lost gradient."""
        has_losses = self._lost and any(state.failure for state in self._lost)
        return bool(self.checker or self.counters.tracer or has_losses)

    def flush(self, cause: str) -> None:
        """End the turn, and raise the error of any op of this thread's that has failed."""
        with self.lock:
            self.end_turn(cause)
            self._failures.raise_own()

    def end_turn(self, cause: str) -> None:
        with self.lock:
            self.cut(cause)
            self._alone(self.tiering.end_turn)

    def read(self, state: StorageState, start: int, stop: int, cause: str) -> Bytes:
        """The storage as the tape leaves it. The bytes are not to be changed, or kept."""
        entries, paused = self.tape.entries, None
        is_foreign = entries and entries[0].author.thread is not threading.current_thread()
        # Keras reads one step's logs from another thread, which must not split the next step.
        if not self.tiering.at_once and (
            state.pending_writes or not (is_foreign or self._is_running)
        ):
            paused = self._run_up_to_read(state, cause)
        self.end_read(state)
        if paused and state.pending_writes:
            return self._fetched(paused.shown[state].memory, start, min(stop, state.nbytes))
        return self.host_bytes(state, start, stop)

    def end_read(self, state: StorageState) -> None:
        """Do all that a read does once the storage is up to date, but fetch the bytes."""
        is_idle = not (self.tape.entries or self.backward_depth or self._is_running)
        if is_idle and self.tiering.is_ended_by_read():
            self._alone(self.tiering.end_turn)
        if state.failure:
            self.require_contents(state)
        self._failures.raise_own()

    def _run_up_to_read(self, state: StorageState, cause: str) -> PausedRun | None:
        paused: PausedRun | None = None
        if self.is_past_forward:
            self.cut(cause)
        elif not (self.tape.entries and (paused := self._alone(self._early_reads.pause, state))):
            self.cut(cause, early_read=state)
        return paused

    def cut(self, cause: str, early_read: StorageState | None = None) -> None:
        """Run the tape. An op that fails is dropped with what depends on it, and its error waits.

        Raised from here, that error would land in other work, such as the next batch's upload.
        """
        with self.lock:
            self._alone(self._run_tape, cause, early_read)
            if self.tiering.turn and self.tiering.turn.recorded_ops >= MAX_OPS:
                self._alone(self.tiering.end_turn)

    def try_run(self, entries: Sequence[Entry], end: End, states: list[StorageState]) -> bool:
        """Run a known path while the tape is empty. If that cannot be done, nothing has changed."""
        try:
            if not (program := self._alone(self.tiering.ready, end)):
                return False
            self._alone(self._launch, program, entries, states)
        except (CheckFailedError, torch.OutOfMemoryError):
            return False
        except LaunchError as error:
            raise error.cause from None
        for state in states:
            state.foreseen = None
        return True

    def _alone(self, work: Callable[..., Any], *arguments: Any) -> Any:
        """Call `work`, and refuse to be re-entered by whatever the lock does not keep out."""
        if self._is_running:
            raise GinghamError(
                "a tensor that is still being computed was read from within the engine, by a "
                "debugger, a profiler or a finalizer; read it after the current call has returned"
            )
        try:
            self._is_running = True
            return unwatched(work, *arguments)
        finally:
            self._is_running = False

    def _run_tape(self, cause: str, early_read: StorageState | None) -> None:
        tape, ends_step = self.tape, self.is_past_forward
        tape.uploaded_bytes, tape.has_backward = 0, False
        if leftovers := [n for n, entry in enumerate(tape.entries) if entry.author.failure]:
            self._lose(leftovers, tape.entries[leftovers[0]].author.failure)
        if not (entries := tape.entries[:]):
            self._early_reads.note_read(early_read)
            return
        if self.counters.level:
            self.counters.log(Detail.EVENTS, f"cut after {len(entries)} ops: {cause}")
        review = self.checker and self.checker(entries)
        end, states = tape.end_node(len(entries))
        paused = self._early_reads.at_cut(end, early_read, ends_step)
        try:
            program = self._run(entries, end, states, paused)
        except Exception as error:
            problem = _without_frames(error)
        else:
            tape.retire(len(entries))
            if review:
                review(program, states)
            self._early_reads.plan_ahead()
            return
        # Each storage is freed once the last op that needs it has run.
        del entries, states, paused, review
        self._run_in_parts(problem)

    def _run(
        self,
        entries: Sequence[Entry],
        end: End,
        states: list[StorageState],
        paused: PausedRun | None = None,
    ) -> Program | None:
        """Run a path, and return its program if it has one.

        If this raises anything but `LaunchError` or `OpFailedError`, nothing has changed.
        """
        program = paused.program if paused else self.tiering.ready(end)
        # Op by op, a check that failed in an update would leave it half made.
        if not program and any(entry.may_fail and entry.author.is_update for entry in entries):
            program = None if self.tiering.at_once else with_ctrl_c(self.programs.get, end.trace)
        self.tiering.note_run(end, is_compiled=program is not None)
        if program:
            self._launch(program, entries, states, paused)
        else:
            self._op_by_op.run(end, entries, states)
        return program

    def _launch(
        self,
        program: Program,
        entries: Sequence[Entry],
        states: list[StorageState],
        paused: PausedRun | None = None,
    ) -> None:
        scalars = scalars_of(entries)
        inputs: list[Any] = [states[slot].allocation for slot in program.input_slots]
        if paused:
            outputs, verdict = program.finish(
                paused.phase, inputs, scalars, paused.workspace, self.counters
            )
        else:
            outputs, verdict = program.run(inputs, scalars, self.pool, self.counters)
        # A GPU is waited for only if the host could not check the data itself.
        if verdict and any(entry.may_fail for entry in entries):
            verdict.wait()
        for slot, allocation in outputs:
            state = states[slot]
            state.mirror = state.failure = None
            if state.shared is None:
                state.allocation = allocation
            elif allocation is not state.allocation:
                contents = self.driver.fetch(allocation.memory, 0, state.nbytes)()
                self.driver.write(self._memory(state), contents)

    def _run_in_parts(self, problem: Exception) -> None:
        """Find the ops at fault in a tape that has failed, and run all that can be run."""
        entries, author = self.tape.entries, self.tape.entries[0].author
        # Neither bad data nor a lack of memory: a fault of ours, even if the parts get round it.
        unexplained = None if isinstance(problem, _EXPECTED) else problem
        count, culprits = len(entries), 0
        error: Exception | None = problem
        while entries:
            if not error:
                count = self._whole_updates(2 * count)
            elif not (count := self._shorter(count, error)):
                # Most tapes have one culprit. On a full device, every op may be another.
                count = self._whole_updates(1 if culprits else len(entries))
                culprits, unexplained = culprits + 1, None
            error = None
            try:
                self._run_first(count)
            except Exception as failed:
                error = _without_frames(failed)
        if unexplained:
            self._failures.add(unexplained, author)

    def _whole_updates(self, count: int) -> int:
        """The least number from `count` on that does not end within an update."""
        entries = self.tape.entries
        while count < len(entries) and _is_one_update(entries[count - 1 : count + 1]):
            count += 1
        return min(count, len(entries))

    def _run_first(self, count: int) -> None:
        if entries := self.tape.entries[:count]:
            self._run(entries, *self.tape.end_node(count))
            self.tape.retire(count)

    def _shorter(self, count: int, error: Exception) -> int:
        """How many ops to try, where the first `count` failed. Zero if the culprit was dropped."""
        entries = self.tape.entries
        if isinstance(error, OpFailedError):
            self.tape.retire(error.position)
            count, error = self._whole_updates(1), _without_frames(error.cause)
            if not isinstance(error, CheckFailedError | LaunchError):
                self._lose(range(count), self._failures.add(error, entries[0].author))
                return 0
        if isinstance(error, CheckFailedError):
            if error.position:
                return error.position
            count, error = 1, self._error_of(entries[0])
        elif isinstance(error, LaunchError):
            # Any write of the program's may have been half made.
            for entry in entries[:count]:
                for state in entry.written:
                    state.allocation = None
            error = error.cause
        elif joints := [n for n in range(1, count) if not _is_one_update(entries[n - 1 : n + 1])]:
            return joints[len(joints) // 2]
        self._lose(range(count), self._failures.add(error, entries[0].author))
        return 0

    def _lose(self, positions: Collection[int], failure: Any) -> None:
        entries = self.tape.entries
        lost = lost_after(entries, positions, failure)
        for state in lost.states:
            state.failure, state.dtype = failure, None
        self._lost.update(lost.states)
        self.tiering.record()
        self.tape.drop(lost.positions)

    def _error_of(self, entry: Entry) -> Exception:
        contents = {
            state: torch.from_numpy(self.host_bytes(state)).view(dtype)
            for state, dtype in dtypes_of(entry).items()
            if state.allocation and state.nbytes
        }
        error = error_of(entry, contents)
        error.add_note(
            f"gingham runs ops late: this is from an earlier call of {entry.signature.op.name}. "
            "What depends on that call has not been done."
        )
        return error

    def require_contents(self, state: StorageState) -> None:
        """Raise the error of the failed op that left this storage with no contents, if any."""
        if state.failure:
            # An update that needs a lost gradient is lost too.
            if (author := self.tape.recording.author).is_update and not is_interrupting():
                author.failure = state.failure
            raise self._failures.error_for_use(state.failure)

    def _memory(self, state: StorageState) -> Memory:
        if state.allocation is None:
            try:
                state.allocation = self.pool.allocate(state.nbytes)
            except torch.OutOfMemoryError:
                # An earlier error comes first. Left waiting, it would end the next batch too.
                self._failures.raise_own()
                raise
        return state.allocation.memory

    def host_bytes(self, state: StorageState, start: int = 0, stop: int | None = None) -> Bytes:
        """The storage's memory, or a copy. The caller has run any pending op that writes it."""
        self.require_contents(state)
        stop = state.nbytes if stop is None else min(stop, state.nbytes)
        return self._fetched(self._memory(state), start, stop)

    def _fetched(self, memory: Memory, start: int, stop: int) -> Bytes:
        fetch = self.driver.fetch
        if self.driver.limits.shares_host_memory:
            return fetch(memory, start, stop)()
        self.counters.bytes_to_host += stop - start
        return self.pool.with_room(stop - start, lambda _: fetch(memory, start, stop)())

    def known_bytes(self, state: StorageState) -> Bytes | None:
        """The storage before any pending op, if the host has that without asking a GPU."""
        return self.host_bytes(state) if self.driver.limits.shares_host_memory else state.mirror

    def blank_bytes(self, state: StorageState) -> Bytes:
        """Room for the storage's new contents, to be filled and given to `commit`."""
        state.failure = None
        if self.driver.limits.shares_host_memory:
            return self.host_bytes(state)
        return np.empty(state.nbytes, np.uint8)

    def commit(self, state: StorageState, contents: Bytes) -> None:
        """Make changes to `host_bytes` or `blank_bytes` count. The caller gives them up."""
        state.foreseen = state.mirror = None
        if not self.driver.limits.shares_host_memory:
            self.counters.bytes_to_device += contents.nbytes
            memory = self._memory(state)
            self.pool.with_room(contents.nbytes, lambda _: self.driver.write(memory, contents))
            is_index = state.dtype in (torch.int64, torch.int32)
            most = MIRRORED_INDEX_BYTES if is_index else MIRRORED_OTHER_BYTES
            if contents.nbytes == state.nbytes <= most:
                state.mirror = contents

    def adopt(self, state: StorageState, contents: Bytes) -> None:
        """Give a storage these bytes, with no copy where the memory is the host's."""
        if self.driver.limits.shares_host_memory:
            state.allocation = self.pool.adopt(contents)
        else:
            self.commit(state, contents)


_EXPECTED = (CheckFailedError, OpFailedError, torch.OutOfMemoryError, MemoryError)


def _without_frames(error: Exception) -> Exception:
    """Drop an expected error's traceback, whose frames would keep the tape's memory alive."""
    if isinstance(error, _EXPECTED):
        error.__context__ = error.__traceback__ = None
    return error


def _is_one_update(entries: Sequence[Entry]) -> bool:
    return entries[0].author is entries[1].author and entries[0].author.is_update


def as_storage(contents: Bytes) -> torch.UntypedStorage:
    return torch.from_numpy(contents).untyped_storage()
