"""How a schedule asks for several of its candidates to be checked and timed on the device."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Protocol

from gingham.graph.kernel import Buffer
from gingham.loops.ir import Launch


@dataclass(frozen=True)
class Trial:
    """Launches over made-up data. Each buffer that they share has its position as its slot."""

    buffers: Sequence[Buffer]
    # Makes the operands and the right answer.
    prepare: Sequence[Launch]
    candidate: Callable[[str], Sequence[Launch]]
    # Sets the one bool in `differs`, and spoils the candidate's answer for the next.
    compare: Sequence[Launch]
    differs: Buffer


class Autotuner(Protocol):
    @property
    def rejected(self) -> Collection[str]:
        """The candidates that have ever been wrong on this device."""

    def best(self, problem: str, names: Sequence[str], trial: Callable[[], Trial]) -> str | None:
        """Pick the fastest right candidate, if any. Without a trial, the first is taken."""

    def approves(self, name: str, trial: Callable[[], Trial]) -> bool:
        """True if the one candidate compiles and is right. That is never taken on trust."""
