"""Sums one factor of a product over the steps, while its tiles are in local memory.

That is a bias's gradient, beside its weight's. It then needs no pass of its own over the factor.
"""

from collections.abc import Sequence
from functools import partial, reduce
from typing import Protocol

from gingham.graph import expr as ex
from gingham.graph import index as ix
from gingham.graph.dtypes import float32
from gingham.graph.index import Axis, Index
from gingham.graph.kernel import Kernel, as_widened, points
from gingham.loops.builder import Builder
from gingham.loops.functions import expand
from gingham.loops.ir import Reg
from gingham.loops.point import Point
from gingham.schedule.gpu import grid
from gingham.schedule.gpu.contraction.factor import Factor
from gingham.schedule.positions import Position

# Steps are added in runs of this many, which divides the depth of every real GPU's tiles.
RUN = 8
# Bounds the rounding, as for any other sum.
MOST_SUMMED = 1024 * RUN


class Steps(Protocol):
    def steps_at(self, place: Reg) -> list[Reg]:
        """Every step of the tile in local memory, at one of its places, as float32s."""


def _meets_each_once(address: Index, axes: Sequence[Axis]) -> bool:
    """True if the axes' points are the addresses from zero up, in some order."""
    strides = {axis: ix.stride_along(address, axis) or 0 for axis in axes}
    order = sorted(axes, key=lambda axis: -ix.hint(strides[axis]))
    dense = ix.dense_strides(tuple(axis.extent for axis in order))
    return address == ix.dot((axis.index for axis in order), dense)


def sums_side(sums: Kernel, factor: Factor, steps: Sequence[Axis]) -> bool:
    """True if the kernel has, for each place of the factor's side, its sum over the steps."""
    fold, loads = sums.reduction, ex.loads_in(sums.expressions[:1])
    is_sum = fold and fold.is_plain and fold.op == "add" and fold.body.dtype is float32
    if not (is_sum and factor.load.op == "load" and len(loads) == len(sums.axes) == 1):
        return False
    (buffer, (address,)), (theirs, (at,)) = factor.load.attr, loads[0]
    term = as_widened(ex.load(buffer, (at,), factor.load.dtype))
    return (
        buffer is theirs
        and sums.term in (term, expand(term))
        and [axis.extent for axis in factor.side] == [sums.axes[0].extent]
        and points(steps) == points(sums.steps)
        and ix.stride_along(address, factor.side[0]) == ix.stride_along(at, sums.axes[0])
        and _meets_each_once(address, [*factor.side, *steps])
        and _meets_each_once(at, sums.all_axes)
    )


class SideSums:
    """One thread adds up each place, in order, so the tile has no say in the result."""

    def __init__(
        self, builder: Builder, sums: Kernel, position: Position, first: Reg, size: int, leads: Reg
    ) -> None:
        self._builder, self._sums, self._position = builder, sums, position
        self._first, self._size, threads = first, size, builder.function.threads
        self._is_active = builder.all([leads, grid.below(builder, builder.thread(), size, threads)])
        self._totals = {
            builder.add(builder.thread(), n): builder.variable(builder.const(0, float32))
            for n in range(0, size, threads)
        }

    def add(self, tile: Steps) -> None:
        builder, plus = self._builder, partial(self._builder.op, "add")
        with builder.only_if(self._is_active):
            for place, total in self._totals.items():
                steps = tile.steps_at(place)
                runs = (reduce(plus, steps[n : n + RUN]) for n in range(0, len(steps), RUN))
                builder.assign(total, reduce(plus, runs, builder.read(total)))

    def store(self) -> None:
        builder, (axis,) = self._builder, self._sums.axes
        for place, total in self._totals.items():
            at = builder.add(self._first, place)
            exists = grid.below(builder, at, axis.extent, self._size)
            with builder.only_if(builder.all([self._is_active, exists])):
                point = Point(builder, self._position | {axis: at})
                point.store(self._sums.stores, builder.read(total))
