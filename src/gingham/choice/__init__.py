"""Which devices there are, and which one to use."""

from gingham.choice.catalog import DeviceInfo, devices, native_twin
from gingham.choice.selection import choose, open_device

__all__ = ["DeviceInfo", "choose", "devices", "native_twin", "open_device"]
