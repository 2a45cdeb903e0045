"""Errors and warnings whose message is meant for the user."""

import warnings


class GinghamError(RuntimeError):
    """The message names the cause and the way out."""


class UnknownDeviceError(GinghamError, ValueError):
    pass


def warn(message: str) -> None:
    """With no line of source, since the cause is not in the caller's code."""
    warnings.warn_explicit(message, UserWarning, "gingham", 0)
