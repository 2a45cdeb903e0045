"""Teams of threads that all call one native function."""

import ctypes
import os
import queue
import sys
import threading
from collections.abc import Callable
from typing import Protocol

_WALK = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


class Team(Protocol):
    def run(self, function: int, argument: int, threads: int) -> None:
        """Call `function(argument)` on up to `threads` threads, this one included, and wait."""


class OpenMPTeam:
    """PyTorch's own threads. They spin after its ops, so others would have to fight them."""

    def __init__(self, parallel: Callable[..., None]) -> None:
        self._parallel = parallel
        self._process = os.getpid()
        self._after_fork = SleepingTeam()

    def run(self, function: int, argument: int, threads: int) -> None:
        if os.getpid() == self._process:
            self._parallel(function, argument, threads, 0)
        else:
            # libgomp would wait for ever on threads that the fork left behind.
            self._after_fork.run(function, argument, threads)


class SleepingTeam:
    """Python threads that sleep between programs. The native call releases the interpreter."""

    def __init__(self) -> None:
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._process = os.getpid()
        self._workers = 0
        self._calls: queue.SimpleQueue[tuple[int, int] | None] = queue.SimpleQueue()
        self._returns: queue.SimpleQueue[None] = queue.SimpleQueue()

    def __del__(self) -> None:
        for _ in range(self._workers):
            self._calls.put(None)

    def run(self, function: int, argument: int, threads: int) -> None:
        if os.getpid() != self._process:
            self._start_afresh()
        while self._workers < threads - 1:
            queues = (self._calls, self._returns)
            threading.Thread(target=_serve, args=queues, name="gingham", daemon=True).start()
            self._workers += 1
        for _ in range(threads - 1):
            self._calls.put((function, argument))
        _WALK(function)(argument)
        for _ in range(threads - 1):
            try:
                # The work is done, so a call that no worker has woken for can be taken back.
                self._calls.get_nowait()
            except queue.Empty:
                self._returns.get()


def _serve(
    calls: queue.SimpleQueue[tuple[int, int] | None], returns: queue.SimpleQueue[None]
) -> None:
    for function, argument in iter(calls.get, None):
        _WALK(function)(argument)
        returns.put(None)


def make_team(portable: bool) -> Team:
    """PyTorch's libgomp where it is loaded, unless `portable`."""
    if portable or sys.platform != "linux":
        return SleepingTeam()
    parallel = getattr(ctypes.CDLL(None), "GOMP_parallel", None)
    if parallel is None:
        return SleepingTeam()
    parallel.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)
    parallel.restype = None
    return OpenMPTeam(parallel)


def yield_function() -> int:
    """The address of the system's `int f(void)` that lets another thread have this core."""
    if sys.platform == "win32":
        function = ctypes.windll.kernel32.SwitchToThread
    else:
        function = ctypes.CDLL(None).sched_yield
    return ctypes.cast(function, ctypes.c_void_p).value or 0
