"""Lists the WebGPU adapters. Run as a program, it is the child process that asks the drivers."""

import contextlib
import importlib.util
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import psutil

from gingham.targets.gpu.probing import report, run_probe
from gingham.targets.registry import Found, Kind
from gingham.targets.webgpu import dxc
from gingham.targets.webgpu.card_sizes import CardSize, card_sizes

MODULE = "gingham.targets.webgpu.probe"
# wgpu's name for each when it is asked for -> when it describes an adapter. The best come first.
INTERFACES = {"Metal": "Metal", "Vulkan": "Vulkan", "DX12": "D3D12", "GL": "OpenGL"}
_KINDS: dict[str, Kind] = {
    "DiscreteGPU": "discrete",
    "IntegratedGPU": "integrated",
    "CPU": "software",
}
# The share of the host's memory that an integrated GPU may take. Past it, a Mac drops work.
SHARED_MEMORY = 2 / 3
_UPDATE = "update your graphics driver"


def find_devices() -> list[Found]:
    interfaces = [name for name in INTERFACES if name != "DX12" or sys.platform == "win32"]
    found, failure = run_probe(MODULE, *interfaces)
    if failure:
        # Each interface by itself, so that the broken one hides no other.
        found = [device for interface in interfaces for device in _devices_of(interface)]
    advice = "install your graphics driver; on Linux, its Vulkan part too"
    return found or [Found("WebGPU", problem=f"no adapter was found; {advice}")]


def _devices_of(interface: str) -> list[Found]:
    found, failure = run_probe(MODULE, interface)
    broken = Found(INTERFACES[interface], problem=f"its driver {failure}; {_UPDATE}")
    return [*found, broken] if failure else found


def adapters(interfaces: Sequence[str]) -> dict[str, list[Any]]:
    import wgpu
    from wgpu.backends.wgpu_native.extras import set_instance_extras

    # FXC, the default, takes ten seconds for one product.
    has_dxc = "DX12" in interfaces
    compiler = {"dx12_compiler": "dxc", "dxc_path": str(dxc.library_path())} if has_dxc else {}
    # This keeps the other interfaces' drivers asleep, unless the process has used wgpu already.
    with contextlib.suppress(RuntimeError):
        set_instance_extras(backends=interfaces, **compiler)
    found = wgpu.gpu.enumerate_adapters_sync()
    return {
        name: [adapter for adapter in found if adapter.info["backend_type"] == INTERFACES[name]]
        for name in interfaces
    }


def _ask_drivers(interfaces: Sequence[str]) -> Iterator[Found]:
    if "DX12" in interfaces and not importlib.util.find_spec(dxc.MODULE):
        interfaces = [name for name in interfaces if name != "DX12"]
        advice = f"install it with: python -m pip install {dxc.PACKAGE}"
        yield Found(INTERFACES["DX12"], problem=f"its shader compiler is missing; {advice}")
    try:
        found = adapters(interfaces) if interfaces else {}
    except (ImportError, OSError) as error:
        advice = "install it with: python -m pip install wgpu"
        yield Found("WebGPU", problem=f"wgpu cannot be loaded ({error}); {advice}")
        return
    for interface, listed in found.items():
        for number, adapter in enumerate(listed):
            yield _describe(adapter, {"interface": interface, "number": number})


def _describe(adapter: Any, place: dict[str, Any]) -> Found:
    info, problem = adapter.info, None
    if adapter.limits["max-compute-invocations-per-workgroup"] == 0:
        problem = f"it cannot run compute shaders; {_UPDATE}"
    else:
        try:
            adapter.request_device_sync()
        except RuntimeError as error:
            problem = f"it cannot be opened ({error}); {_UPDATE}"
    kind = _KINDS.get(info["adapter_type"], "unknown")
    sizes = {} if kind == "software" else card_sizes(place["interface"])
    memory, units = sizes.get((info["vendor_id"], info["device_id"]), CardSize())
    if kind in ("integrated", "software"):
        memory = int(psutil.virtual_memory().total * (SHARED_MEMORY if kind == "integrated" else 1))
    driver = f"{info['backend_type']} {info['description']}".strip()
    return Found(info["device"], kind, memory, driver, problem, place, units)


if __name__ == "__main__":
    report(_ask_drivers(sys.argv[1:]))
