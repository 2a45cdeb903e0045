"""Errors whose message is meant for the user."""


class GinghamError(RuntimeError):
    """The message names the cause and the way out."""


class UnknownDeviceError(GinghamError, ValueError):
    pass
