"""Makes a driver's blocking calls on a thread that can be left behind if the GPU never answers."""

import contextlib
import ctypes
import queue
import sys
import threading
from collections import deque
from collections.abc import Callable
from typing import Any

from gingham.errors import GinghamError

# A wait may last this long, and as much longer as the slowest GPU would need for the queued work.
PATIENCE_SECONDS = 60.0
SLOWEST_FLOPS = 1e9
# A software driver compiles each kernel as it first runs it.
SOFTWARE_SLOWDOWN = 20
# No queue holds more pieces of work than this.
MOST_QUEUED = 512
# Time is counted in ticks, so that a machine's sleep counts as one.
_TICK_SECONDS = 0.5

# Given a function that never returns, a reusable context in which the driver's abort calls that.
Trap = Callable[[Callable[[], None]], contextlib.AbstractContextManager[None]]


class _Call:
    def __init__(self, work: Callable[[], Any]) -> None:
        self.work = work
        self.result: Any = None
        self.error: Exception | None = None
        self.ended = threading.Lock()
        self.ended.acquire()


class Watchdog:
    """Knows whether a GPU is lost. From then on nothing may reach its driver, or be read."""

    def __init__(self, is_software: bool, trap: Trap = lambda _: contextlib.nullcontext()) -> None:
        self.loss: str | None = None
        # What must never be freed once the GPU is lost, since that would wait for it.
        self.kept: list[object] = []
        self._slowdown, self._trap = SOFTWARE_SLOWDOWN if is_software else 1, trap
        self._queued: deque[int] = deque(maxlen=MOST_QUEUED)
        self._calls: queue.SimpleQueue[_Call] = queue.SimpleQueue()
        threading.Thread(target=self._serve, name="gingham", daemon=True).start()

    def expect(self, flops: int) -> None:
        self._queued.append(flops)

    def expect_only(self, count: int) -> None:
        """Forget all but the last `count` pieces of work, since the others have ended."""
        while len(self._queued) > count:
            self._queued.popleft()

    def lose(self, how: str) -> GinghamError:
        """Note that the GPU is lost, and return the error that says so."""
        if self.loss is None:
            self.loss = how
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self.kept))
        return GinghamError(
            f"the GPU was lost, with all that it held: {self.loss}. Start the script again from a "
            "checkpoint; if it recurs, use a smaller batch or update the graphics driver"
        )

    def require_alive(self) -> None:
        if self.loss:
            raise self.lose(self.loss)

    def call(self, work: Callable[[], Any]) -> Any:
        self.require_alive()
        if sys.is_finalizing():
            # No other thread runs by now.
            return work()
        self._calls.put(call := _Call(work))
        ticks = 0
        while not call.ended.acquire(timeout=_TICK_SECONDS):
            ticks += 1
            limit = (PATIENCE_SECONDS + sum(self._queued) / SLOWEST_FLOPS) * self._slowdown
            if ticks * _TICK_SECONDS >= limit:
                raise self.lose(f"it gave no answer in {limit:.0f} s")
        self.require_alive()
        if call.error:
            raise call.error
        return call.result

    def _serve(self) -> None:
        def stay_for_ever() -> None:
            self.lose("its driver was reset, or crashed")
            call.ended.release()
            threading.Event().wait()

        trapped = self._trap(stay_for_ever)
        while True:
            call = self._calls.get()
            try:
                with trapped:
                    call.result = call.work()
            except Exception as error:
                call.error = error
            # It may hold a device's memory.
            del call.work
            call.ended.release()
