"""What the runtime asks of a target."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from gingham.graph.kernel import Kernel
from gingham.graph.limits import Limits
from gingham.loops.ir import Function, Launch

Bytes = NDArray[np.uint8]


class Memory(Protocol):
    """A block of a device's memory, freed with the object."""

    @property
    def nbytes(self) -> int: ...


@dataclass(frozen=True)
class Address:
    """A byte offset into one of the regions that a run is given."""

    region: int
    offset: int


@dataclass(frozen=True)
class Scalar:
    """One of the scalars that a run is given."""

    position: int


@dataclass(frozen=True)
class BoundLaunch:
    """A launch with its sizes known."""

    kernel: Any
    arguments: tuple[Address | Scalar | int, ...]
    tasks: int
    # The argument that holds a check's flag. If the launch sets it, no later launch may run.
    flag: int | None


class Executable(Protocol):
    def run(
        self, regions: Sequence[Memory], scalars: bytes, times: list[float] | None = None
    ) -> int | None:
        """Run every launch. `scalars` has eight bytes for each, as an int64 or a float64.

        Returns the launch that set its flag, if one did. `times` receives each launch's seconds.
        """


class Driver(Protocol):
    @property
    def limits(self) -> Limits: ...

    @property
    def identity(self) -> str:
        """All that a binary depends on besides its source: the device and the compiler."""

    def tuning(self) -> Hashable:
        """The settings in force that a schedule depends on."""

    def schedule(self, kernel: Kernel) -> list[Launch]: ...

    def source(self, function: Function) -> str: ...

    def compile(self, source: str) -> bytes: ...

    def assembly(self, source: str) -> str: ...

    def load(self, binary: bytes, function: Function) -> Any:
        """A kernel for `BoundLaunch`, unloaded with the object."""

    def link(self, launches: Sequence[BoundLaunch], regions: int) -> Executable: ...

    def allocate(self, nbytes: int) -> Memory: ...

    def host_view(self, memory: Memory) -> Bytes:
        """The memory's bytes on the host, for reading and writing."""

    def adopt(self, contents: Bytes) -> Memory:
        """Memory with these contents, which the caller gives up."""
