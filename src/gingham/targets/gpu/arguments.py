"""A program's numbers, as one table of 32-bit words with a row for each dispatch."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from gingham.graph import expr as ex
from gingham.graph.expr import Expr
from gingham.graph.formulas import evaluator
from gingham.loops.ir import Function, ScalarArgument
from gingham.targets.driver import Address, BoundLaunch

# Windows resets a GPU that is busy with one submission for 2 s. At 25 GFLOP/s, this takes 0.4 s.
MOST_FLOPS = 10**10
# Moving a byte takes as long as this many operations, on the slow GPUs that the watchdog meets.
FLOPS_PER_BYTE = 8
# Offsets are counted in these, which gives one word the reach of a terabyte.
ALIGNMENT = 256


@dataclass(frozen=True)
class WordLayout:
    """A kernel's argument words: the first task, then numbers and buffers' offsets, if any."""

    # By the parameter's position: its first word, and how many it has.
    places: dict[int, tuple[int, int]]
    count: int

    @classmethod
    def of(cls, function: Function, words_per_buffer: int) -> "WordLayout":
        places, count = {}, 1
        for position in range(len(function.buffers) + len(function.numbers)):
            dtype = function.numbers.get(position)
            length = 1 + (dtype.size == 8) if dtype else words_per_buffer
            places[position] = count, length
            count += length
        return cls(places, count)


@dataclass(frozen=True)
class Dispatch:
    """Some of the tasks of launch `number`."""

    number: int
    launch: BoundLaunch
    tasks: int
    first_word: int

    @property
    def addresses(self) -> list[Address]:
        return [argument for argument in self.launch.arguments if isinstance(argument, Address)]

    @property
    def work(self) -> int:
        """How long it takes, in operations."""
        launch, traffic = self.launch, sum(address.nbytes for address in self.addresses)
        return max(launch.flops, traffic * FLOPS_PER_BYTE) * self.tasks // launch.tasks


class WordTable:
    """The argument words of all dispatches. Rows begin at multiples of `row_words`.

    A long launch is cut into several. `bounds` are the fewest and the most tasks of such a piece.
    """

    def __init__(
        self, launches: Sequence[BoundLaunch], row_words: int, bounds: tuple[int, int]
    ) -> None:
        self.dispatches: list[Dispatch] = []
        words: list[int] = []
        # Formulas that differ only in their scalars are evaluated together, as arrays.
        uses: defaultdict[Expr, list[tuple[int, ...]]] = defaultdict(list)
        for number, launch in enumerate(launches):
            layout: WordLayout = launch.kernel.layout
            step = launch.tasks * MOST_FLOPS // max(launch.flops, 1)
            step = min(max(step, bounds[0]), bounds[1])
            for first in range(0, launch.tasks, step):
                start = len(words)
                count = min(step, launch.tasks - first)
                self.dispatches.append(Dispatch(number, launch, count, start))
                words.append(first)
                for position, argument in enumerate(launch.arguments):
                    if isinstance(argument, ScalarArgument):
                        form, scalars = _without_positions(argument.formula)
                        uses[form].append((len(words), *scalars))
                        argument = 0
                    elif isinstance(argument, Address):
                        argument = argument.offset // ALIGNMENT
                    _, length = layout.places[position]
                    words += [argument >> 32 * n & 0xFFFFFFFF for n in range(length)]
                words += [0] * (-len(words) % row_words)
        self.words = np.array(words, np.uint32)
        self._forms = [_Form(form, np.array(rows)) for form, rows in uses.items()]

    def fill(self, scalars: bytes) -> None:
        values = np.frombuffer(scalars, np.int64), np.frombuffer(scalars, np.float64)
        with np.errstate(all="ignore"):
            for form in self._forms:
                form.fill(self.words, values)


def _without_positions(formula: Expr) -> tuple[Expr, list[int]]:
    """The formula with its scalars numbered from zero, and the positions that they had."""
    positions: list[int] = []

    def renumbered(node: Expr) -> Expr:
        if node.op != "scalar":
            return node
        positions.append(node.attr)
        return ex.node("scalar", node.dtype, attr=len(positions) - 1)

    return ex.rewrite(formula, renumbered), positions


class _Form:
    """One formula and all its `uses`: rows of the word to fill and each scalar's position."""

    def __init__(self, formula: Expr, uses: NDArray[np.int64]) -> None:
        self._evaluate = evaluator(formula)
        leaves = [node for node in ex.walk([formula]) if node.op == "scalar"]
        self._scalars = [(n.attr, n.dtype.is_float, uses[:, 1 + n.attr].copy()) for n in leaves]
        self._stored = formula.dtype.name if formula.dtype.size >= 4 else "int32"
        self._words = uses[:, :1] + np.arange(1 + (formula.dtype.size == 8))

    def fill(self, words: NDArray[np.uint32], values: Sequence[NDArray[np.generic]]) -> None:
        """Write the formula's results. `values` has the scalars as integers, and as floats."""
        found = self._evaluate({n: values[kind][places] for n, kind, places in self._scalars})
        words[self._words] = np.asarray(found, self._stored).reshape(-1, 1).view(np.uint32)
