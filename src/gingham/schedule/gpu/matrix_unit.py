"""Describes an instruction by which a team of threads multiplies two small matrices of halves."""

from typing import NamedTuple

from gingham.graph.dtypes import DType

Pair = tuple[int, int]


class Fragment(NamedTuple):
    """Which elements of a matrix a thread holds, in the order that the instruction takes them.

    A factor's matrix has a line for each of its rows or columns, of words that hold two steps.
    """

    # How far, down and across, each part of the thread's number moves its elements.
    by_major: Pair
    by_minor: Pair
    offsets: tuple[Pair, ...]


class MatrixUnit(NamedTuple):
    name: str
    halves: tuple[DType, ...]
    # A team is this many neighbouring threads. A member's number is `major * minors + minor`.
    threads: int
    minors: int
    rows: int
    columns: int
    depth: int
    left: Fragment
    right: Fragment
    totals: Fragment
    # The words between two lines of a tile, which keep a team's reads in different banks.
    padding: int
    # How many of a thread's registers can hold totals, and the next tile on its way.
    registers: int = 128


def grid_of(lines: range, words: range) -> tuple[Pair, ...]:
    """Offsets that run down first, and then across."""
    return tuple((line, word) for word in words for line in lines)
