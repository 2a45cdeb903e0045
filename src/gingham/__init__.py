"""Runs PyTorch on the fastest hardware you own. Importing it does not import torch."""

from __future__ import annotations

from typing import TYPE_CHECKING

from gingham.choice import DeviceInfo, choose, devices, open_device
from gingham.engine import Stats, stats
from gingham.errors import GinghamError
from gingham.launch import keras as _keras

if TYPE_CHECKING:
    import torch

__all__ = ["DeviceInfo", "GinghamError", "Stats", "configure_keras", "device", "devices", "stats"]
__version__ = "0.1.0"


def device(id: str | None = None) -> torch.device:  # noqa: A002
    """The `torch.device` for an id from `devices()`.

    With no id: the one in `GINGHAM_DEVICE`, the saved one, or else the best. An engine device such
    as `llvm:0` registers the PyTorch device type `"gingham"`, and is returned as `gingham:0`.
    """
    return open_device(choose(id))


def configure_keras(id: str | None = None) -> None:  # noqa: A002
    """Run Keras 3 on the device with this id, or on the best. Call it before `import keras`."""
    _keras.configure_keras(id)


def load_ipython_extension(shell: object) -> None:
    """`%load_ext gingham` does for a notebook what `gingham run` does for a script."""
    from gingham.launch import notebook

    notebook.load(shell)
