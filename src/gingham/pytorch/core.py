"""The engine: all of the device's state, and the step from recorded ops to their results."""

import struct
import threading
import weakref
from collections.abc import Collection, Sequence

import torch

from gingham.errors import GinghamError
from gingham.pytorch import interrupts
from gingham.pytorch.payload import Payload
from gingham.pytorch.signatures import Signature, torch_dtype
from gingham.pytorch.tape import Entry, after_failure, trace_of
from gingham.runtime.disk_cache import DiskCache
from gingham.runtime.journal import Detail, Journal
from gingham.runtime.kernels import KernelCache
from gingham.runtime.pool import Pool
from gingham.runtime.program import CheckFailedError
from gingham.runtime.programs import ProgramCache
from gingham.settings import Settings
from gingham.targets.driver import Bytes, Driver


class Engine:
    """Any thread may use it, holding `lock`."""

    def __init__(self, driver: Driver, settings: Settings) -> None:
        self.driver = driver
        self.lock = threading.RLock()
        self.journal = Journal(settings.debug)
        self.pool = Pool(driver)
        kernels = KernelCache(driver, DiskCache(settings.cache_dir), self.journal)
        self._programs = ProgramCache(driver, kernels, self.journal, settings.fusion)
        self.generator = torch.default_generator.clone_state().manual_seed(torch.initial_seed())
        # By description: the signature, or why the op has none.
        self.signatures: dict[tuple[object, ...], Signature | str] = {}
        # Storages from `torch.empty`, which get memory when they are first written.
        self.blanks: set[weakref.ref[Payload]] = set()
        self.tape: list[Entry] = []
        self.uploaded_bytes = 0
        self.backward_depth = 0
        self.tape_has_backward = False

    def flush(self, cause: str) -> None:
        """Run the tape. If that fails, no existing storage has changed, and the tape is dropped."""
        with self.lock:
            self.uploaded_bytes = 0
            self.tape_has_backward = False
            entries = self.tape[:]
            if not entries:
                return
            if self.journal.level:
                self.journal.tell(Detail.EVENTS, f"cut after {len(entries)} ops: {cause}")
            try:
                self._run(entries, finishes=entries)
            except CheckFailedError as failure:
                raise self._salvage(entries, failure.position) from None
            except Exception as error:
                self._abandon(entries, error)
                if isinstance(error, MemoryError):
                    raise torch.OutOfMemoryError(f"gingham {error}") from None
                raise

    def _run(
        self,
        entries: Sequence[Entry],
        keep: Collection[Payload] = (),
        finishes: Sequence[Entry] = (),
    ) -> None:
        trace, payloads = trace_of(entries, keep)
        program = self._programs.get(trace)
        layout = "".join([entry.signature.scalar_format for entry in entries])
        scalars = struct.pack(layout, *[number for entry in entries for number in entry.scalars])
        inputs = [payloads[slot].allocation for slot in program.input_slots]
        interrupts.hold()
        try:
            for slot, allocation in program.run(inputs, scalars, self.pool, self.journal):  # type: ignore[arg-type]
                payloads[slot].allocation = allocation
            if finishes:
                self._remove(finishes, payloads)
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
                try:
                    self._run(before, keep={p for entry in rest for p in entry.operands})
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

    def host_bytes(self, payload: Payload) -> Bytes:
        """The storage's memory. The caller has run any pending op that it depends on."""
        require_contents(payload)
        if payload.allocation is None:
            payload.allocation = self.pool.allocate(payload.nbytes)
        return self.driver.host_view(payload.allocation.memory)[: payload.nbytes]

    def host_storage(self, payload: Payload) -> torch.UntypedStorage:
        return torch.from_numpy(self.host_bytes(payload)).untyped_storage()


def _spoil(payloads: Collection[Payload], error: BaseException) -> None:
    for payload in payloads:
        payload.error, payload.dtype = f"{type(error).__name__}: {error}", None


def require_contents(payload: Payload) -> None:
    if payload.error:
        raise GinghamError(
            f"this tensor has no value, because the op that it depends on failed ({payload.error})"
        )
