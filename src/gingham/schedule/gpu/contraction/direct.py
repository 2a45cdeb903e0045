"""The contraction for a driver that runs on the processor, where local memory is only a copy.

A group is one thread with a tile of wide vectors. It reads the first factor in place, and the
second from panels that are packed beforehand unless its columns are contiguous already.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from gingham.graph import expr as ex
from gingham.graph import index as ix
from gingham.graph.expr import Expr
from gingham.graph.index import Axis
from gingham.graph.kernel import Kernel, axes_in, dense_copy, points, position_at
from gingham.loops.builder import Builder, Int
from gingham.loops.ir import Launch, MemRef, size_label
from gingham.loops.point import Point
from gingham.schedule.gpu.contraction.depth import part_length
from gingham.schedule.gpu.narrowing import index_dtype
from gingham.schedule.gpu.spec import GPUSpec, Tile, power_above
from gingham.schedule.partials import split_off_epilogue
from gingham.schedule.positions import Position, unflatten
from gingham.schedule.spans import Segments, block_span, sweep

LEAST_SIDE = 4
# A panel of this many steps stays in the level 2 cache.
CACHED_STEPS = 1024
# With this many rows, contiguous columns are packed too, to be read in order.
LEAST_ROWS_TO_PACK = 256
MOST_PACKED = 1 << 27
# A width that varies is taken to fill a panel only if it is this many now, or it would plan again.
WIDTH_MARGIN = 8


class DirectProduct:
    def __init__(self, kernel: Kernel, gpu: GPUSpec) -> None:
        self._kernel, self._steps = kernel, kernel.steps
        *outer, self._column = kernel.axes
        self._first, self._second = kernel.term.args
        shared = axes_in(ex.indices_in([self._second]))
        self._batch = [axis for axis in outer if axis in shared]
        self._rows = [axis for axis in outer if axis not in shared]
        self._lanes = min(gpu.lanes, power_above(ix.hint(self._column.extent)))
        # Processors with 16 lanes have 32 registers; the others may have only 16.
        registers = 24 if gpu.lanes == 16 else 12
        self._accumulators = registers * 4 // max(self._first.dtype.size, 4)
        outputs, steps = points(kernel.axes), points(self._steps)
        tasks = ix.hint(outputs) // (self._accumulators * self._lanes) + 1
        is_deep = ix.hint(steps) > max(ix.hint(outputs), CACHED_STEPS)
        wanted = max(gpu.fill // tasks, ix.hint(steps) // CACHED_STEPS * is_deep)
        self._part = part_length(outputs, steps, wanted)

    def tiles(self) -> list[Tile]:
        rows, columns = ix.hint(points(self._rows)), ix.hint(self._column.extent)
        packed = ix.hint(points([*self._batch, *self._steps, self._column]))
        if min(rows, columns) < LEAST_SIDE or (packed > MOST_PACKED and self._second.op == "load"):
            return []

        def cost(tile: Tile) -> float:
            vectors = tile.columns // self._lanes
            count = -(-rows // tile.rows) * -(-columns // tile.columns)
            return count * (tile.rows * vectors + (tile.rows + vectors) / 2)

        widths = [n for n in (4, 3, 2, 1) if n == 1 or n * self._lanes <= columns]
        shapes = [(min(self._accumulators // n, 12, rows), n * self._lanes) for n in widths]
        return sorted((Tile(m, n, 1, m, n) for m, n in shapes), key=cost)[:2]

    def schedule(self, tile: Tile, following: Kernel | None = None) -> list[Launch | Kernel]:
        return [*self._scheduled(tile), *filter(None, [following])]

    def _scheduled(self, tile: Tile) -> list[Launch | Kernel]:
        column, row = self._column, Axis("row", points(self._rows))
        panel = Axis("panel", ix.ceil_div(column.extent, tile.columns))
        lane = Axis("lane", tile.columns)
        # The last panel overlaps the one before it, instead of running past the end.
        left = ix.minimum(panel.index * tile.columns, ix.maximum(column.extent - tile.columns, 0))
        margin = 1 if isinstance(column.extent, int) else WIDTH_MARGIN
        is_wide = ix.hint(column.extent) >= margin * tile.columns and column.extent >= tile.columns
        at = left + lane.index if is_wide else ix.clamp(left + lane.index, column.extent)
        before, second = self._panels(ex.substitute(self._second, {column: at}), panel, lane)

        segments = Segments(self._steps, self._steps[-1], self._part or CACHED_STEPS, 1)
        share = max(self._part // segments.length, 1) if self._part else None
        kernel, part = self._kernel, Axis("part", 1)
        after: list[Kernel] = []
        if share:
            part, kernel, *after = split_off_epilogue(kernel, ix.ceil_div(segments.count, share))
        builder = Builder(index_dtype(kernel))
        stores = kernel.with_axes(position_at(row.index, self._rows)).stores
        down = Axis("down", ix.ceil_div(row.extent, tile.rows))
        tasks = [part, *self._batch, panel, down]
        position = unflatten(builder, builder.task(), tasks)
        top, last = builder.mul(position[down], tile.rows), builder.size(row.extent - 1)
        rows = [builder.op("min", builder.add(top, n), last) for n in range(tile.rows)]
        starts = [position | unflatten(builder, at_row, self._rows) for at_row in rows]
        span = share and block_span(builder, position[part], share, segments.count)
        bounds = (span.start, span.stop) if span else (0, builder.size(segments.count))
        steps = _each_step(builder, segments, *bounds)
        totals = self._multiply(builder, starts, steps, second, lane)

        origin = Point(builder, position).index(left)
        own = block_span(builder, position[panel], tile.columns, column.extent)
        if column.extent % self._lanes != 0:
            own = replace(own, extent=None)
        bottom = builder.op("min", builder.add(top, tile.rows), builder.size(row.extent))
        for at_row in builder.loop(top, bottom):
            line = builder.sub(builder.mul(builder.sub(at_row, top), tile.columns), origin)
            for at_column, width in sweep(builder, own, self._lanes):
                found = builder.load(totals, builder.add(line, at_column), width)
                point = Point(builder, position | {row: at_row, column: at_column}, column, width)
                point.store(stores, found)
        sizes = (points(self._batch) * row.extent, points(self._steps), column.extent)
        label = f"contract {size_label(sizes)} {tile}"
        return [*before, builder.finish(label, points(tasks), 2 * ix.product(sizes)), *after]

    def _multiply(
        self,
        builder: Builder,
        rows: Sequence[Position],
        steps: Iterator[Position],
        second: Expr,
        lane: Axis,
    ) -> MemRef:
        """The tile's totals, row by row."""
        zero = builder.const(0, second.dtype, self._lanes)
        vectors = range(0, ix.hint(lane.extent), self._lanes)
        totals = [[builder.variable(zero) for _ in vectors] for _ in rows]
        for step in steps:
            places = (
                Point(builder, rows[0] | step | {lane: n}, lane, self._lanes) for n in vectors
            )
            columns = [point.values([second])[0] for point in places]
            for row, line in zip(rows, totals, strict=True):
                (factor,) = Point(builder, row | step).values([self._first])
                for vector, total in zip(columns, line, strict=True):
                    builder.assign(total, builder.op("fma", factor, vector, builder.read(total)))
        memory = builder.local(second.dtype, len(rows) * len(vectors) * self._lanes)
        for number, total in enumerate(itertools.chain(*totals)):
            builder.write(memory, number * self._lanes, builder.read(total))
        return memory

    def _panels(self, load: Expr, panel: Axis, lane: Axis) -> tuple[list[Kernel], Expr]:
        """The kernel that packs the second factor, if it needs one, and the load to use."""
        is_reused = ix.hint(points(self._rows)) >= LEAST_ROWS_TO_PACK and panel.extent != 1
        # Quantized weights are decoded in the loop, and never written out.
        if load.op != "load" or (ix.stride_along(load.attr[1][0], lane) == 1 and not is_reused):
            return [], load
        kernel, packed = dense_copy(load, (*self._batch, panel, *self._steps, lane))
        return [kernel], packed


def _each_step(builder: Builder, segments: Segments, start: Int, stop: Int) -> Iterator[Position]:
    for segment in builder.loop(start, stop):
        outer, run = segments.open(builder, segment)
        yield from (outer | {segments.inner: at} for at in builder.loop(run.start, run.stop))
