"""Errors whose message is meant for the user."""


class GinghamError(RuntimeError):
    """The message names the cause and the way out."""


class UnknownDeviceError(GinghamError, ValueError):
    pass


class TorchUnavailableError(GinghamError, ImportError):
    """PyTorch is missing, broken, or of a version that the engine cannot use."""
