"""The table of targets. To add one, implement `Driver` and add a row to `_ROWS`.

A row names its code and does not import it, so reading the table loads no target and no torch.
"""

import functools
import pkgutil
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, get_args

from gingham.errors import GinghamError
from gingham.settings import FEATURES, Settings
from gingham.waiting import waiting_for

if TYPE_CHECKING:
    from gingham.targets.driver import Driver

# The most promising first.
Kind: TypeAlias = Literal["discrete", "integrated", "unknown", "cpu", "software"]


@dataclass(frozen=True)
class Found:
    """A device that a target has found, or with a `problem`, the reason that it found none."""

    name: str
    kind: Kind = "unknown"
    memory_bytes: int = 0
    driver: str = ""
    problem: str | None = None
    # What the target needs to open it.
    place: dict[str, Any] = field(default_factory=dict)
    # Where the driver cannot ask for them itself. 0 if they are unknown.
    compute_units: int = 0


@dataclass(frozen=True)
class Target:
    # Its devices have the ids `name:0`, `name:1` and so on.
    name: str
    # "module:function". It takes nothing, and returns a `Found` for each device.
    finder: str
    # "module:class" of its `Driver`. It takes a `Found`, the `Settings`, and a function that
    # gives the number of threads that PyTorch may use now.
    driver: str
    # The distributions that it needs. Benchmarks and self-tests note their versions.
    packages: tuple[str, ...]
    # Which of the settings' `FEATURES` it can do without.
    features: tuple[str, ...] = ()
    is_gpu: bool = True
    is_deprecated_on_macos: bool = False

    def devices(self) -> tuple[Found, ...]:
        """The target's devices in the order of their ids. If it has none, one entry says why."""
        if not self.is_gpu:
            return _found(self.finder)
        # Listing GPUs starts a child process, so it is done only once.
        with waiting_for(f"looking for {self.name} devices"):
            return _found_once(self.finder)


# In order of preference, which decides between two targets that reach the same GPU.
_ROWS = (
    Target(
        "llvm",
        finder="gingham.targets.llvm.probe:find_devices",
        driver="gingham.targets.llvm.driver:LLVMDriver",
        packages=("llvmlite",),
        is_gpu=False,
    ),
    Target(
        "opencl",
        finder="gingham.targets.opencl.probe:find_devices",
        driver="gingham.targets.opencl.driver:OpenCLDriver",
        packages=("pyopencl",),
        features=("float64", "subgroups", "conversions", "matrices", "attention", "half"),
        is_deprecated_on_macos=True,
    ),
    Target(
        "webgpu",
        finder="gingham.targets.webgpu.probe:find_devices",
        driver="gingham.targets.webgpu.driver:WebGPUDriver",
        packages=("wgpu",),
        features=tuple(name for name in FEATURES if name != "matrices"),
    ),
)
TARGETS = {
    row.name: row
    for row in sorted(_ROWS, key=lambda r: r.is_deprecated_on_macos and sys.platform == "darwin")
}


def gpu_targets() -> list[Target]:
    return [target for target in TARGETS.values() if target.is_gpu]


def target_of(device_id: str) -> Target | None:
    """The target of an id such as `opencl:1`. None for others, such as stock PyTorch's `cuda:0`."""
    return TARGETS.get(device_id.partition(":")[0])


def open_driver(device_id: str, settings: Settings, thread_count: Callable[[], int]) -> "Driver":
    target, number = target_of(device_id), device_id.partition(":")[2]
    devices = target.devices() if target else ()
    if not (target and number.isdecimal() and int(number) < len(devices)):
        raise GinghamError(f"the engine has no device {device_id!r}; see `gingham devices`")
    found = devices[int(number)]
    if found.problem:
        raise GinghamError(f"{device_id} cannot be used: {found.problem}")
    driver: Driver = pkgutil.resolve_name(target.driver)(found, settings, thread_count)
    return driver


def promise(device: Any) -> tuple[bool, int]:
    """The sort key that puts usable devices first, and among them the likely fastest."""
    return bool(device.problem), get_args(Kind).index(device.kind)


def _found(finder: str) -> tuple[Found, ...]:
    return tuple(sorted(pkgutil.resolve_name(finder)(), key=promise))


_found_once = functools.cache(_found)
