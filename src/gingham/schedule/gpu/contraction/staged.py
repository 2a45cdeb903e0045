"""The GPU's contraction: tiles in local memory, and a block of totals in each thread's registers.

The axes are sorted into batch, rows, columns and steps, and each kind is walked as one. A factor's
address is any function of them, which makes a convolution an implicit GEMM.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from gingham.graph import expr as ex
from gingham.graph import index as ix
from gingham.graph.index import Axis
from gingham.graph.kernel import (
    Kernel,
    as_widened,
    axes_in,
    points,
    position_at,
    split_divided_axes,
)
from gingham.loops.builder import Builder, Int
from gingham.loops.ir import Launch, Reg, Variable, size_label
from gingham.loops.point import Point
from gingham.schedule.gpu import grid
from gingham.schedule.gpu.contraction.depth import part_length
from gingham.schedule.gpu.contraction.factor import Factor
from gingham.schedule.gpu.contraction.staging import PADDING, Share, StepsInnermost, staged
from gingham.schedule.gpu.narrowing import index_dtype
from gingham.schedule.gpu.spec import GPU_LANES, GPUSpec, Tile
from gingham.schedule.partials import split_off_epilogue
from gingham.schedule.positions import Position, round_up, unflatten

# With fewer rows, columns or steps there is nothing to reuse, and a reduction does better.
LEAST_SIDE = 4
# In multiply-adds: reading an element of local memory, and bringing one there.
LOCAL_READ_COST = 2
STAGING_COST = 16
# The outputs of a usual thread, for deciding how many parts fill a device.
USUAL_OUTPUTS = 16
# A part of this many steps outweighs its partial sums, so more are made, to suit the largest tiles.
LONG_PART = 512
# Past this many nodes in all, a thread's epilogues are the turns of a loop.
MOST_UNROLLED_NODES = 256
# An awkward factor is copied to a good layout first, if this many rows or columns then share it.
LEAST_SHARING_TO_COPY = 256


class StagedProduct:
    def __init__(self, kernel: Kernel, gpu: GPUSpec) -> None:
        kernel = split_divided_axes(kernel)
        self._kernel, self._gpu, self._steps = kernel, gpu, kernel.steps
        self._dtype = kernel.term.dtype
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
        most = max(tile.thread_rows * tile.thread_columns for tile in gpu.tiles)
        for_largest = min(round(gpu.fill * most / ix.hint(outputs)), depth // LONG_PART)
        wanted = max(gpu.fill * USUAL_OUTPUTS // ix.hint(outputs), for_largest)
        self._part = part_length(outputs, points(self._steps), wanted)
        self._parts = ix.ceil_div(points(self._steps), self._part) if self._part else 1

    def tiles(self) -> list[Tile]:
        """The tiles that the device can run, the most promising first."""
        gpu, size = self._gpu, self._dtype.size
        sizes = [ix.hint(n) for n in (self._rows.extent, self._columns.extent, points(self._steps))]
        rows, columns, depth = sizes
        if min(sizes) < LEAST_SIDE:
            return []

        def fits(tile: Tile) -> bool:
            local_bytes = (tile.rows + tile.columns + 2 * PADDING) * (tile.depth + PADDING) * size
            # With one turn of the loop, compilers load all of it at once, into registers.
            is_crowded = size > 4 or depth <= tile.depth
            spills = is_crowded and tile.thread_rows * tile.thread_columns > USUAL_OUTPUTS
            return tile.threads <= gpu.threads and local_bytes <= gpu.local_bytes and not spills

        def cost(tile: Tile) -> float:
            outputs = tile.thread_rows * tile.thread_columns
            step = outputs + LOCAL_READ_COST * (tile.thread_rows + tile.thread_columns)
            staging = STAGING_COST * (tile.rows + tile.columns) / tile.threads
            groups = -(-rows // tile.rows) * -(-columns // tile.columns)
            threads = groups * tile.threads * ix.hint(points(self._batch) * self._parts)
            return (step + staging) * round_up(depth, tile.depth) * max(threads, gpu.fill)

        return sorted(filter(fits, gpu.tiles), key=cost)

    def schedule(self, tile: Tile) -> list[Launch | Kernel]:
        before: list[Kernel] = []
        factors = []
        for factor, other in ((self._rows, self._columns), (self._columns, self._rows)):
            is_shared = ix.hint(other.extent) >= LEAST_SHARING_TO_COPY
            if is_shared and factor.is_worth_copying(self._batch, self._steps):
                copy, factor = factor.copied(self._batch, self._steps)
                before.append(copy)
            factors.append(factor)
        order = (*self._batch, *self._rows.side, *self._columns.side)
        kernel, part = replace(self._kernel, axes=order), Axis("part", 1)
        after: list[Kernel] = []
        if self._part:
            part, kernel, *after = split_off_epilogue(kernel, self._parts)
        builder = Builder(index_dtype(kernel), tile.threads)
        group = _Workgroup(builder, tile, [part, *self._batch], factors)
        start = builder.mul(group.position[part], self._part or 0)
        stop = builder.size(points(self._steps))
        if self._part:
            stop = builder.op("min", builder.add(start, self._part), stop)
        group.store(kernel, group.multiply(self._steps, start, stop, self._gpu))
        sizes = (points(self._batch) * self._rows.extent, points(self._steps), self._columns.extent)
        label = f"contract {size_label(sizes)} {tile}"
        return [*before, builder.finish(label, group.count, 2 * ix.product(sizes)), *after]


class _Workgroup:
    """One workgroup's tile. Each thread's rows and columns are vectors spread evenly over it."""

    def __init__(
        self, builder: Builder, tile: Tile, outer: list[Axis], factors: Sequence[Factor]
    ) -> None:
        self._builder, self._tile = builder, tile
        self._rows, self._columns = factors
        down = Axis("down", ix.ceil_div(self._rows.extent, tile.rows))
        across = Axis("across", ix.ceil_div(self._columns.extent, tile.columns))
        self.count = points([*outer, down, across])
        self.position = unflatten(builder, builder.task(), [*outer, down, across])
        self._top = builder.mul(self.position[down], tile.rows)
        self._left = builder.mul(self.position[across], tile.columns)
        self._run = min(tile.thread_rows, GPU_LANES)
        self._lanes = min(tile.thread_columns, GPU_LANES)
        self._row_runs = tile.thread_rows // self._run
        self._vectors = tile.thread_columns // self._lanes
        row, column = builder.divmod(builder.thread(), tile.columns // tile.thread_columns)
        self._slots = row, column
        self._first_row = builder.mul(row, self._run)
        self._first_column = builder.mul(column, self._lanes)

    def _row(self, run: Int) -> Reg:
        step = self._tile.rows // self._row_runs
        return self._builder.add(self._first_row, self._builder.mul(run, step))

    def _column(self, vector: Int) -> Reg:
        step = self._tile.columns // self._vectors
        return self._builder.add(self._first_column, self._builder.mul(vector, step))

    def multiply(
        self, steps: tuple[Axis, ...], start: Reg, stop: Reg, gpu: GPUSpec
    ) -> list[Variable]:
        """Emit the loop over steps. Return the totals, by row and then by vector."""
        builder, tile = self._builder, self._tile
        shared = partial(Share, self.position, first_step=start, depth=tile.depth)
        shares = (
            shared(
                self._top, size=tile.rows, own=tile.thread_rows, run=self._run, slot=self._slots[0]
            ),
            shared(
                self._left,
                size=tile.columns,
                own=tile.thread_columns,
                run=self._lanes,
                slot=self._slots[1],
            ),
        )
        factors = zip((self._rows, self._columns), shares, strict=True)
        stages = left, right = [
            staged(builder, factor, steps, share, gpu) for factor, share in factors
        ]
        zero = builder.const(0, as_widened(self._rows.load).dtype, self._lanes)
        totals = [builder.variable(zero) for _ in range(tile.thread_rows * self._vectors)]
        for stage in stages:
            stage.fetch()
        for first in builder.loop(start, stop, tile.depth):
            for stage in stages:
                stage.share(first)
            builder.barrier()
            # The next loads are under way during the arithmetic.
            with builder.only_if(builder.op("lt", builder.add(first, tile.depth), stop)):
                for stage in stages:
                    stage.fetch()
            sums = [builder.read(total) for total in totals]
            # Steps that came in one vector are used at once, which frees its registers.
            together = GPU_LANES if isinstance(left, StepsInnermost) else 1
            for early, row, late, vector in itertools.product(
                range(0, tile.depth, together),
                range(tile.thread_rows),
                range(together),
                range(self._vectors),
            ):
                step, slot = early + late, row * self._vectors + vector
                places = range(vector * self._lanes, (vector + 1) * self._lanes)
                columns = builder.vector([right.element(step, place) for place in places])
                sums[slot] = builder.op("fma", left.element(step, row), columns, sums[slot])
            for total, value in zip(totals, sums, strict=True):
                builder.assign(total, value)
            builder.barrier()
        return totals

    def store(self, kernel: Kernel, totals: list[Variable]) -> None:
        builder, tile, side = self._builder, self._tile, self._columns.side
        # One flat row axis lets dense addresses recombine, so that they need no division.
        row = Axis("row", self._rows.extent)
        stores = kernel.with_axes(position_at(row.index, self._rows.side)).stores
        width = grid.dividing_lanes(side[-1].extent, self._lanes)
        nodes = len(ex.walk(store.value for store in stores)) + len(stores)
        is_short = nodes * len(totals) * self._lanes <= MOST_UNROLLED_NODES * GPU_LANES
        for slot, total in self._each(totals, is_short and width == self._lanes):
            own_row, vector = builder.divmod(slot, self._vectors)
            run, within = builder.divmod(own_row, self._run)
            at_row = builder.add(self._top, self._row(run), within)
            for lane in range(0, self._lanes, width):
                column = builder.add(self._left, self._column(vector), lane)
                inside = (
                    grid.below(builder, at_row, row.extent, tile.rows),
                    grid.below(builder, column, self._columns.extent, tile.columns),
                )
                piece = [builder.extract(total, lane + n) for n in range(width)]
                with builder.only_if(builder.all(inside)):
                    place = grid.vector_position(
                        builder, builder.divmod(column, width)[0], side, width
                    )
                    position: Position = self.position | {row: at_row} | place
                    value = total if width == self._lanes else builder.vector(piece)
                    Point(builder, position, side[-1], width).store(stores, value)

    def _each(self, totals: list[Variable], is_unrolled: bool) -> Iterator[tuple[Int, Reg]]:
        builder = self._builder
        if is_unrolled:
            yield from enumerate(map(builder.read, totals))
            return
        # Registers cannot be indexed, so each turn takes the first and moves the others up.
        for slot in builder.loop(0, len(totals)):
            values = [builder.read(total) for total in totals]
            for total, following in zip(totals, values[1:], strict=False):
                builder.assign(total, following)
            yield slot, values[0]
