"""The part of a GPU's driver that does not depend on its interface."""

import os
import weakref
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

from gingham.errors import GinghamError
from gingham.graph.kernel import Buffer
from gingham.graph.passes.pipeline import Fused
from gingham.loops.ir import Launch
from gingham.schedule import gpu
from gingham.schedule.gpu.spec import GPUSpec, power_below
from gingham.schedule.trial import Autotuner
from gingham.targets.driver import Bytes, UnfitKernelError

MAX_SCALARS = 48
# Where the device's memory is unknown, its driver's own refusal is the limit.
UNKNOWN_CAPACITY = 1 << 38
# Neighbouring threads read a 32-byte sector together.
SECTOR_LANES = 8
# A name in a vendor's or a device's name -> the profile for it.
_VENDORS = {
    "llvmpipe": "emulated",
    "swiftshader": "emulated",
    "basic render": "emulated",
    "nvidia": "nvidia",
    "advanced micro": "amd",
    "amd": "amd",
    "radeon": "amd",
    "intel": "intel",
    "apple": "apple",
}


def profile_of(description: str) -> str:
    return next((found for name, found in _VENDORS.items() if name in description.lower()), "other")


@dataclass(frozen=True, eq=False)
class DeviceMemory:
    nbytes: int
    handle: Any


class GPUDriver(ABC):
    """The base of GPU drivers. It counts memory itself, as many promise more than there is."""

    compiles_in_parallel = False
    is_tuned = True

    def __init__(self, spec: GPUSpec, memory_bytes: int, off: Collection[str]) -> None:
        """`memory_bytes` is 0 if it is unknown. The features in `off` are not to be used."""
        # Making an activation again costs a pass over memory, so it is kept while there is room.
        self.limits = replace(
            spec.limits, roomy_bytes=max(memory_bytes // 2, spec.limits.roomy_bytes)
        )
        if "attention" in off:
            self.limits = replace(self.limits, attention=None)
        self.spec = replace(spec, limits=self.limits)
        self.capacity = memory_bytes or UNKNOWN_CAPACITY
        self._process = os.getpid()
        self._blocks: dict[weakref.ref[DeviceMemory], tuple[int, Any]] = {}
        self._freed: deque[weakref.ref[DeviceMemory]] = deque()
        self._held_bytes = 0

    def schedule_settings(self) -> None:
        return None

    def schedule(self, fused: Fused, autotuner: Autotuner) -> tuple[list[Launch], Buffer | None]:
        return gpu.schedule(fused, self.spec, autotuner)

    def assembly(self, source: str) -> str:
        return "the device's driver does not show it"

    def require_own_process(self) -> None:
        if os.getpid() != self._process:
            raise GinghamError(
                "a GPU cannot be used in a forked process; keep the data of DataLoader workers on "
                'the CPU, or start processes with multiprocessing.set_start_method("spawn")'
            )

    def too_many_threads(self, wanted: int, allowed: int) -> UnfitKernelError:
        def avoid() -> None:
            self.spec = replace(self.spec, threads=power_below(allowed))

        return UnfitKernelError(f"a kernel of {wanted} threads may have only {allowed}", avoid)

    def _collect(self) -> None:
        self.require_own_process()
        while self._freed:
            nbytes, handle = self._blocks.pop(self._freed.popleft())
            self._held_bytes -= nbytes
            self._destroy(handle)

    def finish(self) -> None:
        self._collect()
        self._wait()

    def allocate(self, nbytes: int) -> DeviceMemory:
        self._collect()
        if self._held_bytes + nbytes > self.capacity:
            raise MemoryError(f"the device has {self.capacity / 2**20:,.0f} MiB")
        memory = DeviceMemory(nbytes, self._create(nbytes))
        self._blocks[weakref.ref(memory, self._freed.append)] = nbytes, memory.handle
        self._held_bytes += nbytes
        return memory

    def adopt(self, contents: Bytes) -> DeviceMemory:
        memory = self.allocate(contents.nbytes)
        self.write(memory, contents)
        return memory

    @abstractmethod
    def write(self, memory: Any, contents: Bytes) -> None: ...

    @abstractmethod
    def _create(self, nbytes: int) -> Any:
        """The handle of new memory. Raises `MemoryError` if there is none."""

    @abstractmethod
    def _destroy(self, handle: Any) -> None:
        """Free the memory, once the queued work that uses it has ended."""

    @abstractmethod
    def _wait(self) -> None: ...
