"""What the runtime asks of a target."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from gingham.errors import GinghamError
from gingham.graph.kernel import Buffer
from gingham.graph.limits import Limits
from gingham.graph.passes.pipeline import Fused
from gingham.loops.ir import Function, Launch, ScalarArgument
from gingham.schedule.trial import Autotuner

Bytes = NDArray[np.uint8]


class Memory(Protocol):
    """A block of a device's memory, freed with the object."""

    @property
    def nbytes(self) -> int: ...


@dataclass(frozen=True)
class Address:
    """Some bytes of one of the regions that a run is given."""

    region: int
    offset: int
    nbytes: int


class UnfitKernelError(GinghamError):
    """Raised for a kernel that the device cannot run. Call `avoid`, then schedule it again."""

    def __init__(self, message: str, avoid: Callable[[], None]) -> None:
        super().__init__(message)
        self.avoid = avoid


@dataclass(frozen=True)
class BoundLaunch:
    """A launch with its sizes known."""

    kernel: Any
    arguments: tuple[Address | ScalarArgument | int, ...]
    tasks: int
    flops: int
    # The argument that holds a check's flag. If the launch sets it, no later launch may run.
    flag: int | None


class Executable(Protocol):
    def run(
        self, regions: Sequence[Memory], scalars: bytes, times: list[float] | None = None
    ) -> int | None:
        """Run or queue every launch. `scalars` has an int64 or a float64 for each.

        Returns the launch that set its flag, if one did. `times` receives each launch's seconds.
        """


class Driver(Protocol):
    """One open device. `registry.py` says how it is made, and `gpu/driver.py` has a base class."""

    limits: Limits
    # All that a binary depends on besides its source: the device and the compiler.
    identity: str
    # True if `compile` takes several sources. Otherwise it is given one at a time.
    builds_together: bool
    # True if `compile` may be called on several threads at once.
    compiles_in_parallel: bool
    # True if `schedule` asks the autotuner.
    is_tuned: bool

    def schedule_settings(self) -> Hashable:
        """Whatever may change a schedule while the driver lives. It is part of a plan's key."""

    def schedule(self, fused: Fused, autotuner: Autotuner) -> tuple[list[Launch], Buffer | None]:
        """Return the launches and, if they go on past a failed check, the int32 that tells.

        That is zero, or one more than the position on the tape of the check's op.
        """

    def source(self, function: Function) -> str: ...

    def compile(self, sources: Sequence[str]) -> bytes: ...

    def assembly(self, source: str) -> str: ...

    def load(self, binary: bytes, number: int, function: Function) -> Any:
        """Load kernel `number` of a binary, or return None if refused. It unloads when dropped.

        `function` may lack its body.
        """

    def link(self, launches: Sequence[BoundLaunch], regions: int) -> Executable: ...

    def allocate(self, nbytes: int) -> Memory:
        """Allocate a block. Raises `MemoryError` if the device is full."""

    def adopt(self, contents: Bytes) -> Memory:
        """Make a block with these contents, which the caller gives up."""

    def fetch(self, memory: Memory, start: int, stop: int) -> Callable[[], Bytes]:
        """Start a read, and return a function that waits for the bytes. A host's are no copy."""

    def write(self, memory: Memory, contents: Bytes) -> None:
        """Start to write at the memory's beginning. The caller gives `contents` up."""

    def finish(self) -> None:
        """Wait for everything that is queued."""
