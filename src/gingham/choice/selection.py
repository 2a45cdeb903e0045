"""From the id that a user typed, or none, to a device."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from gingham import engine
from gingham.choice.catalog import DeviceInfo, cpu_devices, devices, target_devices
from gingham.errors import GinghamError, UnknownDeviceError
from gingham.settings import DEVICE_VARIABLE, read_settings

if TYPE_CHECKING:
    import torch


def choose(requested: str | None) -> DeviceInfo:
    """Letter case and spaces do not matter, and `llvm` means `llvm:0`."""
    typed = "".join(str(requested or "").split()).lower()
    origin = "" if typed else f" in {DEVICE_VARIABLE}"
    typed = typed or "".join((read_settings().device or "").split())
    if typed in ("gingham", "gingham:0"):
        # What `gingham.device()` returned, handed back.
        typed = engine.running_device() or next(d.id for d in devices() if d.runner == "engine")
    target = typed.partition(":")[0]
    if typed:
        # Listing every device would wake every driver.
        likely = target_devices(target) if target in engine.GPU_TARGETS else cpu_devices()
        chosen = _find(typed, likely) or _find(typed, devices())
    else:
        chosen = devices()[0]
    if chosen is None:
        valid = ", ".join(device.id for device in devices() if not device.problem)
        raise UnknownDeviceError(f"unknown device {typed!r}{origin}; the devices here are: {valid}")
    if chosen.problem:
        raise GinghamError(f"{chosen.id} cannot be used: {chosen.problem}")
    return chosen


def _find(typed: str, known: Sequence[DeviceInfo]) -> DeviceInfo | None:
    spellings = (typed, f"{typed}:0", typed.removesuffix(":0"))
    return next((device for device in known if device.id in spellings), None)


def open_device(device: DeviceInfo) -> torch.device:
    if device.runner == "engine":
        engine.start(device.id, f"{device.name} ({device.id})")
    name = "gingham:0" if device.runner == "engine" else device.id
    opened: torch.device = engine.import_torch().device(name)
    return opened
