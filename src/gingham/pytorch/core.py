"""The engine: all of the device's state, and the step from recorded ops to their results."""

import threading
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from gingham.errors import GinghamError
from gingham.lowering.trace import Trace
from gingham.pytorch import interrupts
from gingham.pytorch.payload import Payload
from gingham.pytorch.signatures import Signature, torch_dtype
from gingham.pytorch.speculation import PausedRun, Speculator
from gingham.pytorch.tape import Entry, after_failure, scalars_of, trace_of
from gingham.runtime.disk_cache import DiskCache
from gingham.runtime.journal import Detail, Journal
from gingham.runtime.pool import Allocation, Pool
from gingham.runtime.program import CheckFailedError, Verdict
from gingham.runtime.programs import ProgramCache
from gingham.runtime.tuning import Tuner
from gingham.settings import Settings
from gingham.targets.driver import Bytes, Driver, Memory


class _Queued(NamedTuple):
    """A program whose checks have not been heard from, and what it takes to undo it."""

    verdict: Verdict
    entries: Sequence[Entry]
    # Each storage that it writes, and the memory that this had before.
    written: list[tuple[Payload, Allocation | None]]


class Engine:
    """Any thread may use it, holding `lock`."""

    def __init__(self, driver: Driver, settings: Settings) -> None:
        self.driver = driver
        self.lock = threading.RLock()
        self.journal = Journal(settings.debug)
        self.pool = Pool(driver, torch.OutOfMemoryError)
        disk = DiskCache(settings.cache_dir)
        tuner = Tuner(driver, disk, self.journal, settings.tuning_seconds)
        self._programs = ProgramCache(driver, disk, tuner, self.journal, settings.fusion)
        self._speculator = Speculator(self._programs, self.pool, self.journal)
        self._queued: _Queued | None = None
        self.generator = torch.default_generator.clone_state().manual_seed(torch.initial_seed())
        # By description: the signature, or why the op has none.
        self.signatures: dict[tuple[object, ...], Signature | str] = {}
        # Storages from `torch.empty`, which get memory when they are first written.
        self.blanks: set[weakref.ref[Payload]] = set()
        self.tape: list[Entry] = []
        # The thread that recorded the tape's first op.
        self.tape_owner = 0
        self.uploaded_bytes = 0
        self.backward_depth = 0
        self.tape_has_backward = False
        # Given a tape that is about to run, it may return what to call afterwards.
        self.auditor: Callable[[Sequence[Entry]], Callable[[], None] | None] | None = None

    @property
    def is_idle(self) -> bool:
        """Whether no op can still run, or run again."""
        return not self.tape and self._queued is None

    def flush(self, cause: str) -> None:
        """Run the tape. If that fails, no existing storage has changed, and the tape is dropped."""
        with self.lock:
            self.cut(cause)
            self.settle()

    def read(self, payload: Payload, start: int, stop: int, cause: str) -> Bytes:
        """The storage as the tape leaves it. The bytes are not to be changed, or kept."""
        # Keras reads one step's logs from another thread, which must not split the next step.
        if not payload.is_pending and self.tape_owner != threading.get_ident():
            return self.host_bytes(payload, start, stop)
        if self.tape_has_backward or self.backward_depth or not self.driver.is_host:
            self.cut(cause)
        elif not (self.tape and (paused := self._speculator.pause(self.tape, payload))):
            self.cut(cause, early_read=payload)
        elif payload.is_pending:
            require_contents(payload)
            memory = paused.shown[payload].memory
            return self.driver.fetch(memory, start, min(stop, payload.nbytes))()
        return self.host_bytes(payload, start, stop)

    def cut(self, cause: str, early_read: Payload | None = None) -> None:
        """Like `flush`, but a GPU is not waited for: its failure raises at the next of either."""
        with self.lock:
            ends_step = self.tape_has_backward or self.backward_depth > 0
            self.uploaded_bytes = 0
            self.tape_has_backward = False
            if not self.tape:
                self._speculator.at_empty_cut(early_read)
                return
            self.settle()
            entries = self.tape[:]
            if self.journal.level:
                self.journal.tell(Detail.EVENTS, f"cut after {len(entries)} ops: {cause}")
            review = self.auditor and self.auditor(entries)
            trace, payloads = trace_of(entries, keep=())
            paused = self._speculator.at_cut(trace, payloads, early_read, ends_step)
            try:
                self._run(entries, trace, payloads, is_tape=True, paused=paused)
            except CheckFailedError as failure:
                raise self._salvage(entries, failure.position) from None
            except Exception as error:
                self._abandon(entries, error)
                raise
            if review:
                self.settle()
                review()
            self._speculator.plan_ahead()

    def settle(self) -> None:
        """Hear from the queued program. If it failed, it is put back before the ops since."""
        if self._queued is None:
            return
        verdict, entries, written = self._queued
        interrupts.hold()
        try:
            self._queued = None
            verdict.wait()
        except CheckFailedError as failure:
            for payload, allocation in written:
                payload.allocation, payload.is_pending = allocation, True
            self.tape[:0] = entries
            raise self._salvage(self.tape[:], failure.position) from None
        finally:
            interrupts.release()

    def try_run(self, entries: Sequence[Entry], trace: Trace, payloads: list[Payload]) -> bool:
        """Run a trace while the tape is empty, and wait. If a check fails, nothing has changed."""
        self.settle()
        try:
            self._run(entries, trace, payloads)
        except CheckFailedError:
            return False
        return True

    def _run(
        self,
        entries: Sequence[Entry],
        trace: Trace,
        payloads: list[Payload],
        is_tape: bool = False,
        paused: PausedRun | None = None,
    ) -> None:
        program = paused.program if paused else self._programs.get(trace)
        scalars = scalars_of(entries)
        inputs: list[Any] = [payloads[slot].allocation for slot in program.input_slots]
        interrupts.hold()
        try:
            if paused:
                outputs, verdict = program.finish(
                    paused.phase, inputs, scalars, paused.workspace, self.journal
                )
            else:
                outputs, verdict = program.run(inputs, scalars, self.pool, self.journal)
            if verdict and is_tape:
                written = [(p, p.allocation) for p in payloads if p.is_pending]
                self._queued = _Queued(verdict, entries, written)
            elif verdict:
                verdict.wait()
            for slot, allocation in outputs:
                payloads[slot].allocation = allocation
            if is_tape:
                self._remove(entries, payloads)
        finally:
            interrupts.release()

    def _remove(self, entries: Sequence[Entry], payloads: Collection[Payload]) -> None:
        del self.tape[: len(entries)]
        for payload in payloads:
            payload.is_pending = False

    def _abandon(self, entries: Sequence[Entry], error: BaseException) -> None:
        payloads = {payload for entry in entries for payload in entry.payloads}
        _spoil([p for p in payloads if p.is_pending and p.allocation is None], error)
        self._remove(entries, payloads)

    def _salvage(self, entries: Sequence[Entry], position: int) -> Exception:
        """Run what came before the op that met bad data, and what does not depend on it."""
        errors: list[Exception] = []
        remaining, failed = entries, position
        interrupts.hold()
        try:
            while remaining:
                before, rest = remaining[:failed], remaining[failed:]
                keep = {payload for entry in rest for payload in entry.operands}
                try:
                    self._run(before, *trace_of(before, keep))
                except CheckFailedError as earlier:
                    failed = earlier.position
                    continue
                if rest:
                    errors.append(self._error_of(rest[0]))
                    rest, lost = after_failure(rest[0], rest[1:])
                    _spoil(lost, errors[0])
                remaining, failed = rest, len(rest)
        except Exception as error:
            self._abandon(entries, error)
            raise
        else:
            self._remove(entries, {payload for entry in entries for payload in entry.payloads})
        finally:
            interrupts.release()
        return errors[0]

    def _error_of(self, entry: Entry) -> Exception:
        """PyTorch's own kernel says best what is wrong with the data."""
        op, views = entry.signature.op, entry.signature.call.views
        tensors = [
            torch.empty(0, dtype=torch_dtype(view.dtype), device="cpu")
            .set_(self.host_storage(payload), view.offset, view.shape, view.strides)
            .clone()
            for payload, view in zip(entry.operands, views, strict=False)
        ]
        args, kwargs = entry.signature.arguments(tensors, entry.scalars)
        try:
            op.overload(*args, **kwargs)
            error: Exception = IndexError(f"{op.name} was given an index that is out of range")
        except (IndexError, RuntimeError, ValueError) as raised:
            error = raised.with_traceback(None)
        error.add_note(
            f"gingham runs ops late: this is from an earlier call of {op.name}. "
            "No tensor that existed then has been changed since."
        )
        return error

    def _memory(self, payload: Payload) -> Memory:
        if payload.allocation is None:
            payload.allocation = self.pool.allocate(payload.nbytes)
        return payload.allocation.memory

    def host_bytes(self, payload: Payload, start: int = 0, stop: int | None = None) -> Bytes:
        """The storage's memory, or a copy. The caller has run any pending op that writes it."""
        self.settle()
        require_contents(payload)
        stop = payload.nbytes if stop is None else min(stop, payload.nbytes)
        if not self.driver.limits.shares_host_memory:
            self.journal.bytes_to_host += stop - start
        return self.driver.fetch(self._memory(payload), start, stop)()

    def host_storage(self, payload: Payload) -> torch.UntypedStorage:
        return as_storage(self.host_bytes(payload))

    def blank_bytes(self, payload: Payload) -> Bytes:
        """Room for the storage's new contents, to be filled and given to `commit`."""
        payload.error = None
        if self.driver.limits.shares_host_memory:
            return self.host_bytes(payload)
        return np.empty(payload.nbytes, np.uint8)

    def commit(self, payload: Payload, contents: Bytes) -> None:
        """Make changes to `host_bytes` or `blank_bytes` count. The caller gives them up."""
        if not self.driver.limits.shares_host_memory:
            self.journal.bytes_to_device += contents.nbytes
            self.driver.write(self._memory(payload), contents)

    def adopt(self, payload: Payload, contents: Bytes) -> None:
        """Give a new storage these bytes, with no copy where the memory is the host's."""
        if self.driver.limits.shares_host_memory:
            payload.allocation = self.pool.adopt(contents)
        else:
            self.commit(payload, contents)


def as_storage(contents: Bytes) -> torch.UntypedStorage:
    return torch.from_numpy(contents).untyped_storage()


def _spoil(payloads: Collection[Payload], error: BaseException) -> None:
    for payload in payloads:
        payload.error, payload.dtype = f"{type(error).__name__}: {error}", None


def require_contents(payload: Payload) -> None:
    if payload.error:
        raise GinghamError(
            f"this tensor has no value, because the op that it depends on failed ({payload.error})"
        )
