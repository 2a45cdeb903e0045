"""Runs PyTorch on the fastest hardware you own. Importing it does not import torch."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any, TypeVar

from gingham.errors import GinghamError

if TYPE_CHECKING:
    from os import PathLike

    import torch

    from gingham.choice import DeviceInfo, devices
    from gingham.startup import Stats, stats

_Module = TypeVar("_Module", bound="torch.nn.Module")

__all__ = [
    "DeviceInfo",
    "GinghamError",
    "Stats",
    "configure_keras",
    "device",
    "devices",
    "load_model",
    "quantize",
    "stats",
]
__version__ = "0.1.0"

# Where the names are that load at their first use. Every command and child process imports this.
_HOMES = {"DeviceInfo": "choice", "devices": "choice", "Stats": "startup", "stats": "startup"}

# Hidden from type checkers, which would otherwise accept any misspelt name.
if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'gingham' has no attribute {name!r}")
        globals()[name] = getattr(importlib.import_module(f"gingham.{_HOMES[name]}"), name)
        return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})


def device(id: str | None = None) -> torch.device:  # noqa: A002
    """The `torch.device` for an id from `devices()`.

    With no id: the one in `GINGHAM_DEVICE`, the saved one, or else the best. An engine device such
    as `llvm:0` registers the PyTorch device type `"gingham"`, and is returned as `gingham:0`.
    """
    from gingham.choice import choose, open_device

    return open_device(choose(id))


def configure_keras(id: str | None = None) -> None:  # noqa: A002
    """Run Keras 3 on the device with this id, or on the best. Call it before `import keras`."""
    from gingham.run import keras

    keras.configure_keras(id)


def quantize(model: _Module, bits: int = 4) -> _Module:
    """Store the linear and embedding weights in 4 or 8 bits. It changes `model`, and returns it."""
    from gingham.llm import quantizing

    quantizing.quantize(model, bits)
    return model


def load_model(
    name: str | PathLike[str],
    bits: int = 4,
    device: str | torch.device | None = None,
    *,
    trust_remote_code: bool = False,
) -> Any:
    """A causal language model of transformers, from a Hugging Face name, a folder or GGUF.

    At 4 or 8 bits it is quantised as it is read, unless it was already; 16 and 32 are plain floats.
    With no `device`, it goes to the fastest on which it fits.
    """
    from gingham.llm.models import Placed

    # How long the texts will be is not known here, so the weights decide.
    return Placed.find(name, bits, str(device or ""), 1, trust_remote_code).load()


def load_ipython_extension(shell: object) -> None:
    """`%load_ext gingham` does for a notebook what `gingham run` does for a script."""
    from gingham.run import notebook

    notebook.load(shell)
