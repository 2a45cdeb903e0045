"""Keeps Ctrl-C out of the places where it would split a step or abort the process.

The SIGINT handler is wrapped, and is called as before, only at times a little later.
"""

# `signal` adds conversions to enums, which would cost a small model 1% of its step.
import _signal as signal  # type: ignore[import-not-found]
import _thread
import functools
import inspect
import itertools
import operator
import sys
import threading
from collections.abc import Callable
from types import FrameType

from gingham.pytorch import private

# C++ looks up the device guard's `type_`, handles pending signals, and then calls it, all where
# an exception aborts. These count the lookups and the calls, with builtins: Python code would
# itself be open to signals.
_calls = itertools.repeat(private.DEVICE_TYPE, sys.maxsize)
_lookups = itertools.repeat(_calls.__next__, sys.maxsize)
WATCHED_GUARD_METHOD = property(functools.partial(next, _lookups))


def _is_in_guard() -> bool:
    return operator.length_hint(_lookups) != operator.length_hint(_calls)


class _Handler:
    def __init__(self, wrapped: Callable[[int, FrameType | None], object]) -> None:
        self._wrapped = wrapped
        self._is_due = False
        # Ctrl-C waits while this frame runs.
        self.holder: FrameType | None = None

    def __call__(self, number: int, frame: FrameType | None) -> None:
        self._is_due = True
        if self.is_held(frame):
            return
        if _is_in_guard():
            # It is sent anew, and must not be let go in the meantime as well.
            self._is_due = False
            _thread.start_new_thread(_thread.interrupt_main, ())
        else:
            self.let_go(frame)

    def is_held(self, frame: FrameType | None) -> bool:
        """An exception may have left the holder without `release`."""
        while frame is not None and frame is not self.holder:
            frame = frame.f_back
        return frame is not None

    def let_go(self, frame: FrameType | None) -> None:
        self.holder = None
        if self._is_due:
            self._is_due = False
            self._wrapped(signal.SIGINT, frame)


def watch() -> _Handler | None:
    """Wrap the handler if it is not wrapped yet: notebooks, for one, replace it for every cell."""
    if threading.current_thread() is not threading.main_thread():
        return None
    handler = signal.getsignal(signal.SIGINT)
    if callable(handler) and not isinstance(handler, _Handler):
        handler = _Handler(handler)
        signal.signal(signal.SIGINT, handler)
    return handler if isinstance(handler, _Handler) else None


def _caller(depth: int) -> FrameType | None:
    frame = inspect.currentframe()
    for _ in range(depth + 2):
        frame = frame and frame.f_back
    return frame


def hold(depth: int = 0) -> None:
    """Hold Ctrl-C until the calling function, or one `depth` further out, calls `release`."""
    handler, frame = watch(), _caller(depth)
    if handler and not (handler.holder and handler.is_held(frame)):
        handler.holder = frame


def release(depth: int = 0) -> None:
    handler, frame = signal.getsignal(signal.SIGINT), _caller(depth)
    if isinstance(handler, _Handler) and handler.holder is frame:
        handler.let_go(frame)
