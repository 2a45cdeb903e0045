"""Errors and warnings whose message is meant for the user."""

import sys
import warnings


class GinghamError(RuntimeError):
    """The message names the cause and the way out."""


class UnknownDeviceError(GinghamError, ValueError):
    pass


def warn(message: str) -> None:
    """With no line of source, since the cause is not in the caller's code."""
    warnings.warn_explicit(message, UserWarning, "gingham", 0)


def tell(message: str) -> None:
    """Unlike a warning, it is not lost on a script that filters those."""
    print(f"gingham: {message}", file=sys.stderr, flush=True)
