"""Sends a script's `"cuda"` and `"mps"` to the chosen device.

Only the calls that name a device are wrapped, so ordinary ops cost nothing more.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.jit import _builtins as jit_builtins
from torch.utils import _device as default_device

from gingham.launch.vendors import stand_in_for_vendors

REDIRECTED_TYPES = ("cuda", "mps")
_MORE_FACTORIES = (
    *("empty_like", "full_like", "ones_like", "zeros_like", "rand_like", "randint_like"),
    *("randn_like", "normal", "asarray", "range"),
)
_TENSOR_METHODS = (
    "new_empty",
    "new_empty_strided",
    "new_full",
    "new_ones",
    "new_tensor",
    "new_zeros",
)

Translate = Callable[[Any], Any]


def redirect_to(target: torch.device) -> None:
    def translate(device: Any) -> Any:
        if isinstance(device, torch.device):
            return target if device.type in REDIRECTED_TYPES else device
        if isinstance(device, str):
            return target if device.partition(":")[0] in REDIRECTED_TYPES else device
        # A bare index means that accelerator.
        return target if type(device) is int else device

    def translate_type(device: Any) -> Any:
        return target.type if translate(device) is target else device

    _redirect_tensors(translate, target)
    _redirect_loading(translate, target)
    _redirect_generators(translate)
    _wrap(default_device.DeviceContext, "__init__", translate, "device", position=1)
    _wrap(torch.autocast, "__init__", translate_type, "device_type", position=1)
    _wrap(torch.amp.GradScaler, "__init__", translate_type, "device", position=1, default="cuda")
    stand_in_for_vendors(target)


def _wrap(
    owner: Any,
    name: str,
    translate: Translate,
    keyword: str = "device",
    position: int | None = None,
    default: Any = None,
) -> None:
    """Translate the argument that is given by `keyword` or at `position`."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def redirected(*args: Any, **kwargs: Any) -> Any:
        if keyword in kwargs:
            kwargs[keyword] = translate(kwargs[keyword])
        elif position is not None and position < len(args):
            args = (*args[:position], translate(args[position]), *args[position + 1 :])
        elif default:
            kwargs[keyword] = translate(default)
        return original(*args, **kwargs)

    setattr(owner, name, redirected)


def _redirect_tensors(translate: Translate, target: torch.device) -> None:
    # `with torch.device(...)` remembers this set, and must have the functions unwrapped.
    factories = {function.__name__ for function in default_device._device_constructors()}
    for name in factories.union(_MORE_FACTORIES).intersection(vars(torch)):
        _wrap(torch, name, translate)
        jit_builtins._register_builtin(getattr(torch, name), f"aten::{name}")
    for name in _TENSOR_METHODS:
        _wrap(torch.Tensor, name, translate)
    _wrap(torch.Tensor, "to", translate, position=1)

    def cuda(
        tensor: torch.Tensor, device: Any = None, non_blocking: bool = False, **more: Any
    ) -> Any:
        return tensor.to(target, non_blocking=non_blocking, **more)

    torch.Tensor.cuda = cuda  # type: ignore[assignment, method-assign]


def _redirect_loading(translate: Translate, target: torch.device) -> None:
    """Covers both `map_location` and checkpoints that were saved from a GPU."""

    def restore(storage: Any, location: str) -> Any:
        return storage.to(device=target) if translate(location) is target else None

    torch.serialization.register_package(0, lambda storage: None, restore)


def _redirect_generators(translate: Translate) -> None:
    stock: Any = torch.Generator

    class AnyGenerator(type(stock)):  # type: ignore[misc]
        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, stock)

    class Generator(stock, metaclass=AnyGenerator):  # type: ignore[misc]
        def __new__(cls, device: Any = "cpu") -> Any:
            return stock(translate(device))

    # Pickle finds a class by these.
    Generator.__module__, Generator.__qualname__ = "torch", "Generator"
    torch.Generator = Generator  # type: ignore[misc]
