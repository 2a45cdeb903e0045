"""What the GPU's tiled contractions share: the order of axes, the parts, and a tile's place.

The axes are sorted into batch, rows, columns and steps, and each kind is walked as one. A factor's
address is any function of them, which makes a convolution an implicit GEMM.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Generic, Protocol, TypeVar

from gingham.graph import expr as ex
from gingham.graph import index as ix
from gingham.graph.index import Axis
from gingham.graph.kernel import Kernel, axes_in, points, position_at, split_divided_axes
from gingham.loops.builder import Builder
from gingham.loops.ir import Launch, Reg, size_label
from gingham.loops.point import Point
from gingham.schedule.gpu import grid
from gingham.schedule.gpu.contraction.depth import part_length
from gingham.schedule.gpu.contraction.factor import Factor
from gingham.schedule.gpu.contraction.side_sums import MOST_SUMMED, SideSums, Steps, sums_side
from gingham.schedule.gpu.narrowing import index_dtype
from gingham.schedule.gpu.spec import GPUSpec
from gingham.schedule.partials import split_off_epilogue
from gingham.schedule.positions import unflatten

# The outputs of a usual thread, for deciding how many parts fill a device.
USUAL_OUTPUTS = 16
# A part of this many steps outweighs its partial sums, so more are made, to suit the largest tiles.
LONG_PART = 512
# An awkward factor is copied to a good layout first, if this many rows or columns then share it.
LEAST_SHARING_TO_COPY = 256


class TileShape(Protocol):
    @property
    def rows(self) -> int: ...
    @property
    def columns(self) -> int: ...
    @property
    def threads(self) -> int: ...


Shape = TypeVar("Shape", bound=TileShape)


class Workgroup:
    """One workgroup's tile of the result, and its run of steps."""

    def __init__(
        self, kernel: Kernel, tile: TileShape, outer: list[Axis], factors: Sequence[Factor]
    ) -> None:
        builder = self.builder = Builder(index_dtype(kernel), tile.threads)
        self._tile, self.steps = tile, kernel.steps
        self.factors = rows, columns = factors
        self._blocks = [
            Axis("down", ix.ceil_div(rows.extent, tile.rows)),
            Axis("across", ix.ceil_div(columns.extent, tile.columns)),
        ]
        self.count = points([*outer, *self._blocks])
        self.position = unflatten(builder, builder.task(), [*outer, *self._blocks])
        self.top = builder.mul(self.position[self._blocks[0]], tile.rows)
        self.left = builder.mul(self.position[self._blocks[1]], tile.columns)
        self.start, self.stop = builder.const(0), builder.size(points(kernel.steps))
        # One flat row axis lets dense addresses recombine, so that they need no division.
        self._row = Axis("row", rows.extent)
        self.stores = kernel.with_axes(position_at(self._row.index, rows.side)).stores
        self._sums: dict[int, SideSums] = {}

    def take_part(self, part: Axis, length: int) -> None:
        self.start = self.builder.mul(self.position[part], length)
        self.stop = self.builder.op("min", self.builder.add(self.start, length), self.stop)

    def also_sum(self, number: int, sums: Kernel) -> None:
        """Make the first group along the other side add up this factor's steps."""
        first, size = ((self.top, self._tile.rows), (self.left, self._tile.columns))[number]
        leads = self.builder.op("eq", self.position[self._blocks[1 - number]], 0)
        self._sums[number] = SideSums(self.builder, sums, self.position, first, size, leads)

    def add_to_sums(self, tiles: Sequence[Steps]) -> None:
        """Call this while both factors' tiles are in local memory."""
        for number, sums in self._sums.items():
            sums.add(tiles[number])

    def store_sums(self) -> None:
        for sums in self._sums.values():
            sums.store()

    def store(self, row: Reg, column: Reg, totals: Reg) -> None:
        """Run the epilogue for a vector of totals, at this place in the tile."""
        builder, tile, columns = self.builder, self._tile, self.factors[1]
        width = grid.dividing_lanes(columns.side[-1].extent, totals.lanes)
        at_row = builder.add(self.top, row)
        for lane in range(0, totals.lanes, width):
            at = builder.add(self.left, column, lane)
            inside = (
                grid.below(builder, at_row, self._row.extent, tile.rows),
                grid.below(builder, at, columns.extent, tile.columns),
            )
            piece = [builder.extract(totals, lane + n) for n in range(width)]
            with builder.only_if(builder.all(inside)):
                vector, _ = builder.divmod(at, width)
                place = grid.vector_position(builder, vector, columns.side, width)
                position = self.position | {self._row: at_row} | place
                value = totals if width == totals.lanes else builder.vector(piece)
                Point(builder, position, columns.side[-1], width).store(self.stores, value)


class TiledProduct(ABC, Generic[Shape]):
    def __init__(self, kernel: Kernel, gpu: GPUSpec) -> None:
        kernel = split_divided_axes(kernel)
        self._kernel, self._gpu, self._steps = kernel, gpu, kernel.steps
        written = kernel.stores[0].indices[0]
        loads = kernel.term.args
        used = [axes_in(ex.indices_in([load])) for load in loads]
        self._batch = [axis for axis in kernel.axes if axis in used[0] & used[1]]
        sides = (
            [axis for axis in kernel.axes if axis not in used[1]],
            [axis for axis in kernel.axes if axis in used[1] - used[0]],
        )
        factors = [Factor.of(load, side, written) for load, side in zip(loads, sides, strict=True)]
        # Neighbouring threads hold neighbouring columns, so the result's contiguous side is those.
        factors.sort(key=lambda f: any(ix.stride_along(written, axis) == 1 for axis in f.side))
        self._rows, self._columns = factors
        outputs, depth = points(kernel.axes), ix.hint(points(self._steps))
        for_largest = min(round(gpu.fill * gpu.most_totals / ix.hint(outputs)), depth // LONG_PART)
        wanted = max(gpu.fill * USUAL_OUTPUTS // ix.hint(outputs), for_largest)
        self._part = part_length(outputs, points(self._steps), wanted)
        self._parts = ix.ceil_div(points(self._steps), self._part) if self._part else 1

    @abstractmethod
    def tiles(self) -> list[Shape]:
        """The tiles that the device can run, the most promising first."""

    @abstractmethod
    def _emit(self, group: Workgroup, tile: Shape) -> None:
        """Multiply the group's tile, and store it."""

    @property
    def _sizes(self) -> list[int]:
        """The rows, the columns and the steps."""
        return [ix.hint(n) for n in (self._rows.extent, self._columns.extent, points(self._steps))]

    def _threads(self, tile: Shape) -> int:
        """How many threads' time the launch takes: it is no shorter for leaving some idle."""
        rows, columns, _ = self._sizes
        groups = -(-rows // tile.rows) * -(-columns // tile.columns)
        threads = groups * tile.threads * ix.hint(points(self._batch) * self._parts)
        return max(threads, self._gpu.fill)

    def _laid_out(self) -> tuple[list[Kernel], list[Factor]]:
        """The kernels that copy awkward factors, and both factors as they are then read."""
        copies, factors = [], []
        for factor, other in ((self._rows, self._columns), (self._columns, self._rows)):
            is_shared = ix.hint(other.extent) >= LEAST_SHARING_TO_COPY
            if is_shared and factor.is_worth_copying(self._batch, self._steps):
                copy, factor = factor.copied(self._batch, self._steps)
                copies.append(copy)
            factors.append(factor)
        return copies, factors

    def schedule(self, tile: Shape, following: Kernel | None = None) -> list[Launch | Kernel]:
        """The product, and then `following`. If that sums one factor, the product does it too."""
        before, factors = self._laid_out()
        order = (*self._batch, *self._rows.side, *self._columns.side)
        kernel, part = replace(self._kernel, axes=order), Axis("part", 1)
        after: list[Kernel] = []
        if self._part:
            part, kernel, *after = split_off_epilogue(kernel, self._parts)
        group = Workgroup(kernel, tile, [part, *self._batch], factors)
        if self._part:
            group.take_part(part, self._part)
        if following and (number := self._summed_by(following)) is not None:
            _, sums, following = split_off_epilogue(following, self._parts)
            group.also_sum(number, sums)
        self._emit(group, tile)
        group.store_sums()
        sizes = (points(self._batch) * self._rows.extent, points(self._steps), self._columns.extent)
        label = f"contract {size_label(sizes)} {tile}"
        launch = group.builder.finish(label, group.count, 2 * ix.product(sizes))
        return [*before, launch, *after, *filter(None, [following])]

    def _summed_by(self, sums: Kernel) -> int | None:
        """Which factor, if any, this kernel adds up over the steps, as a bias's gradient does."""
        bound = [buffer for buffer, _ in self._kernel.reads() + self._kernel.writes()]
        has_room = self._gpu.limits.admits([*set(bound), sums.stores[0].target])
        is_long = (self._part or self._sizes[2]) > MOST_SUMMED
        if self._batch or is_long or not has_room or self._gpu.is_software:
            return None
        factors = enumerate((self._rows, self._columns))
        return next((n for n, factor in factors if sums_side(sums, factor, self._steps)), None)
