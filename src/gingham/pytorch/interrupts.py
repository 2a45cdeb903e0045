"""Holds Ctrl-C back over a stretch that must not be left half done.

`signal` wraps `_signal` in conversions to enums, which would cost a small model 1% of its step.
"""

import _signal as signal  # type: ignore[import-not-found]
import inspect
import threading
from types import FrameType
from typing import Any


class _Hold:
    """The SIGINT handler while `frame` runs."""

    def __init__(self, frame: FrameType, previous: Any) -> None:
        self.frame = frame
        self._previous = previous
        self._interrupted = False

    def __call__(self, number: int, current: FrameType | None) -> None:
        self._interrupted = True
        # An exception may have left the frame without `release`.
        if not self.covers(current):
            self.end()

    def covers(self, frame: FrameType | None) -> bool:
        while frame is not None and frame is not self.frame:
            frame = frame.f_back
        return frame is not None

    def end(self) -> None:
        signal.signal(signal.SIGINT, self._previous)
        if self._interrupted:
            signal.raise_signal(signal.SIGINT)


def _caller(depth: int) -> FrameType:
    frame = inspect.currentframe()
    for _ in range(depth + 2):
        assert frame
        frame = frame.f_back
    assert frame
    return frame


def hold(depth: int = 0) -> None:
    """Hold Ctrl-C until the calling function, or one `depth` further out, calls `release`."""
    if threading.current_thread() is not threading.main_thread():
        return
    frame, handler = _caller(depth), signal.getsignal(signal.SIGINT)
    if isinstance(handler, _Hold):
        if handler.covers(frame):
            return
        handler.end()
        handler = signal.getsignal(signal.SIGINT)
    if callable(handler):
        signal.signal(signal.SIGINT, _Hold(frame, handler))


def release(depth: int = 0) -> None:
    handler = signal.getsignal(signal.SIGINT)
    if isinstance(handler, _Hold) and handler.frame is _caller(depth):
        handler.end()
