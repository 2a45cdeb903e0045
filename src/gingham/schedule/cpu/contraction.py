"""Matmul and the three convolution passes, as one register-tiled template.

The first factor is read where it lies, one element at a time, through any strides: that is all an
implicit im2col needs. The second is packed into panels of whole vectors, a cache block at a time.
A strip of totals goes through thread-local memory to the epilogue, an ordinary map.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from gingham.graph import index as ix
from gingham.graph.dtypes import int64
from gingham.graph.index import Axis
from gingham.graph.kernel import Kernel, points
from gingham.loops.builder import Builder, Int, constant_of
from gingham.loops.ir import Launch, Reg, Variable
from gingham.loops.point import Point
from gingham.schedule.cpu.machine import Machine
from gingham.schedule.cpu.nest import Position, Span, block_span, sweep, unflatten
from gingham.schedule.cpu.partials import split_off_epilogue
from gingham.schedule.cpu.tiling import Tiling, choose_tiling

# Steps in each turn of the innermost loop; a run no longer than the second has no loop.
UNROLL = 4
UNROLL_WHOLLY = 9
# An epilogue with this many strided accesses is better off as a kernel with its own loop order.
TOO_MANY_STRIDED = 3
# Keeps panels of a power-of-two size from sharing cache sets.
PANEL_GAP = 16


def schedule_contraction(kernel: Kernel, machine: Machine) -> tuple[Launch, Kernel | None]:
    assert kernel.reduction
    broadcast, packed = (factor.attr[1][0] for factor in kernel.reduction.body.args)
    *outer, column = kernel.axes
    batch = [axis for axis in outer if axis in ix.axes_of(packed)]
    rows = [axis for axis in outer if axis not in batch]
    dtype = kernel.reduction.body.dtype
    tiling = choose_tiling(
        *(ix.hint(points(batch)), points(rows), column.extent, kernel.reduction.axes),
        *(broadcast, dtype, machine),
    )
    flops = 2 * points(kernel.all_axes)
    label = f"contract {ix.hint(points(outer))}x{ix.hint(points(kernel.reduction.axes))}"

    strides = [ix.stride_along(where[0], column) for _, where in kernel.epilogue_accesses()]
    part, finish = Axis("part", 1), None
    if tiling.parts != 1 or sum(s not in (0, 1) for s in strides) >= TOO_MANY_STRIDED:
        part, store, finish = split_off_epilogue(kernel, tiling.parts)
        kernel = replace(kernel, stores=(store,))
        if finish.reduction is None:
            finish = _in_order_of_first_store(finish)

    # One flat row axis lets dense addresses recombine, so that the epilogue need not divide.
    row = Axis("row", points(rows))
    position = ix.unflatten(row.index, tuple(axis.extent for axis in rows))
    kernel = kernel.with_axes(dict(zip(rows, position, strict=True)))
    builder = Builder()
    task = _Task(builder, kernel, tiling, batch, row, part)
    task.emit()
    return builder.finish(f"{label}x{ix.hint(column.extent)}", task.count, flops), finish


def _in_order_of_first_store(kernel: Kernel) -> Kernel:
    (address,) = kernel.stores[0].indices
    order = sorted(kernel.axes, key=lambda axis: -ix.hint(ix.stride_along(address, axis) or 0))
    return replace(kernel, axes=tuple(order))


@dataclass(frozen=True)
class _Block:
    """The segments that are packed now."""

    segments: Span
    # Whether no block came before it, and whether none follows; None if that is always so.
    is_first: Reg | None
    is_last: Reg | None


class _Task:
    def __init__(
        self,
        builder: Builder,
        kernel: Kernel,
        tiling: Tiling,
        batch: list[Axis],
        row: Axis,
        part: Axis,
    ) -> None:
        assert kernel.reduction
        self.builder, self.tiling, self.stores = builder, tiling, kernel.stores
        self.row, self.column = row, kernel.axes[-1]
        self.steps = kernel.reduction.axes
        self.dtype = kernel.reduction.body.dtype
        (self.broadcast, (self.broadcast_address,)), (self.packed, (self.packed_address,)) = (
            factor.attr for factor in kernel.reduction.body.args
        )

        row_blocks = Axis("rows", ix.ceil_div(row.extent, tiling.block_rows))
        column_blocks = Axis("columns", ix.ceil_div(self.column.extent, tiling.block_columns))
        grid = [part, *batch, column_blocks, row_blocks]
        self.count = points(grid)
        self.position = unflatten(builder, builder.task(), grid)
        self.packing = builder.divmod(builder.task(), builder.size(row_blocks.extent))[0]
        self.rows = block_span(builder, self.position[row_blocks], tiling.block_rows, row.extent)
        self.columns = block_span(
            builder, self.position[column_blocks], tiling.block_columns, self.column.extent
        )
        total = tiling.segments.count
        self.own_segments = Span(0, builder.size(total), None)
        if tiling.parts != 1:
            self.own_segments = block_span(
                builder, self.position[part], tiling.part_segments, total
            )

        block_steps = tiling.block_segments * tiling.segments.length
        self.panel_size = block_steps * tiling.panel_columns + PANEL_GAP
        panel_count = tiling.block_columns // tiling.panel_columns
        self.panels = builder.local(self.dtype, panel_count * self.panel_size)
        self.segment_offsets = builder.local(int64, tiling.block_segments)
        kept_rows = tiling.tile_rows if tiling.is_one_block else tiling.block_rows
        self.totals = builder.local(self.dtype, kept_rows * tiling.block_columns)

    def emit(self) -> None:
        builder, own = self.builder, self.own_segments
        if self.tiling.is_one_block:
            with builder.when(builder.op("ne", builder.load(builder.marker, 0), self.packing)):
                self.pack(own)
                builder.write(builder.marker, 0, self.packing)
            self.multiply(_Block(own, None, None))
            return
        for start in builder.loop(own.start, own.stop, self.tiling.block_segments):
            stop = builder.op("min", builder.add(start, self.tiling.block_segments), own.stop)
            is_first, is_last = builder.op("eq", start, own.start), builder.op("eq", stop, own.stop)
            self.pack(Span(start, stop, None))
            self.multiply(_Block(Span(start, stop, None), is_first, is_last))

    # Packing

    def pack(self, block: Span) -> None:
        builder, segments = self.builder, self.tiling.segments
        for segment in builder.loop(block.start, block.stop):
            outer, run = segments.open(builder, segment)
            local = builder.sub(segment, block.start)
            builder.write(self.segment_offsets, local, self.segment_offset(outer, run))
            # Where step 0 of the inner axis would go.
            origin = builder.sub(builder.mul(local, segments.length), run.start)
            if self.packs_by_transposing():
                self.pack_transposing(self.position | outer, run, origin)
            else:
                self.pack_rows(self.position | outer, run, origin)

    def segment_offset(self, outer: Position, run: Span) -> Reg:
        """How far the start of a segment moves the broadcast factor's address."""
        position = outer | {self.tiling.segments.inner: run.start}
        moves = (self.broadcast_stride(axis) * axis.index for axis in self.steps)
        return Point(self.builder, position).index(sum(moves))

    def broadcast_stride(self, axis: Axis) -> ix.Index:
        stride = ix.stride_along(self.broadcast_address, axis)
        assert stride is not None
        return stride

    def packs_by_transposing(self) -> bool:
        inner, address = self.tiling.segments.inner, self.packed_address
        return (
            ix.stride_along(address, self.column) != 1
            and ix.stride_along(address, inner) == 1
            and ix.hint(inner.extent) >= self.tiling.lanes
        )

    def whole_vectors_end(self) -> Reg:
        lanes = self.tiling.lanes
        return self.builder.mul(self.builder.divmod(self.columns.stop, lanes)[0], lanes)

    def padded_end(self) -> Reg:
        builder, panel = self.builder, self.tiling.panel_columns
        return builder.mul(
            builder.divmod(builder.add(self.columns.stop, panel - 1), panel)[0], panel
        )

    def clamped_columns(self, first: Reg) -> list[Reg]:
        """Lanes past the edge repeat the last column: they are computed, but never stored."""
        builder, extent = self.builder, self.column.extent
        columns = [builder.add(first, lane) for lane in range(self.tiling.lanes)]
        if extent % self.tiling.panel_columns == 0:
            return columns
        return [builder.op("min", column, builder.size(extent - 1)) for column in columns]

    def put_packed(self, step: Reg, column: Reg, vector: Reg) -> None:
        builder, width = self.builder, self.tiling.panel_columns
        panel, within = builder.divmod(builder.sub(column, self.columns.start), width)
        index = builder.add(builder.mul(panel, self.panel_size), within, builder.mul(step, width))
        builder.write(self.panels, index, vector)

    def load_packed(self, position: Position, along: Axis | None = None, lanes: int = 1) -> Reg:
        point = Point(self.builder, position, along, lanes)
        return self.builder.splat(point.load(self.packed, self.packed_address), lanes)

    def pack_rows(self, position: Position, run: Span, origin: Reg) -> None:
        builder, lanes = self.builder, self.tiling.lanes
        for at in builder.loop(run.start, run.stop):
            here, step = position | {self.tiling.segments.inner: at}, builder.add(origin, at)
            for column in builder.loop(self.columns.start, self.whole_vectors_end(), lanes):
                vector = self.load_packed(here | {self.column: column}, self.column, lanes)
                self.put_packed(step, column, vector)
            if self.column.extent % self.tiling.panel_columns == 0:
                continue
            for column in builder.loop(self.whole_vectors_end(), self.padded_end(), lanes):
                edge = self.clamped_columns(column)
                vector = builder.vector([self.load_packed(here | {self.column: c}) for c in edge])
                self.put_packed(step, column, vector)

    def pack_transposing(self, position: Position, run: Span, origin: Reg) -> None:
        builder, lanes, inner = self.builder, self.tiling.lanes, self.tiling.segments.inner
        for column in builder.loop(self.columns.start, self.padded_end(), lanes):
            sources = [position | {self.column: c} for c in self.clamped_columns(column)]
            for at, width in sweep(builder, replace(run, extent=self.ragged(inner)), lanes):
                loaded = [self.load_packed(here | {inner: at}, inner, width) for here in sources]
                vectors = builder.transpose(loaded) if width > 1 else [builder.vector(loaded)]
                for offset, vector in enumerate(vectors):
                    self.put_packed(builder.add(origin, at, offset), column, vector)

    def ragged(self, axis: Axis) -> ix.Index | None:
        """The extent to sweep with, so that a remainder goes one element at a time."""
        return axis.extent if axis.extent % self.tiling.lanes == 0 else None

    # Arithmetic

    def multiply(self, block: _Block) -> None:
        builder, tiling = self.builder, self.tiling
        for top in builder.loop(self.rows.start, self.rows.stop, tiling.tile_rows):
            strip = builder.const(0)
            if not tiling.is_one_block:
                strip = builder.mul(builder.sub(top, self.rows.start), tiling.block_columns)
            starts = [self.row_start(builder.add(top, row)) for row in range(tiling.tile_rows)]
            for first, vectors in self.each_panel():
                self.tile(block, starts, strip, builder.sub(first, self.columns.start), vectors)
            if block.is_last is None:
                self.epilogue(top, strip)
            else:
                with builder.when(block.is_last):
                    self.epilogue(top, strip)

    def row_start(self, row: Reg) -> Reg:
        """The broadcast factor's address at step 0. Rows past the edge repeat the last."""
        if self.row.extent % self.tiling.tile_rows != 0:
            row = self.builder.op("min", row, self.builder.size(self.row.extent - 1))
        position = self.position | dict.fromkeys(self.steps, 0) | {self.row: row}
        return Point(self.builder, position).index(self.broadcast_address)

    def each_panel(self) -> Iterator[tuple[Reg, int]]:
        """The first column of each panel, and how many of its vectors hold any."""
        tiling, extent = self.tiling, self.column.extent
        width = tiling.panel_columns
        if not isinstance(extent, int) or (extent - 1) % width >= width - tiling.lanes:
            panels = self.builder.loop(self.columns.start, self.columns.stop, width)
            yield from ((first, tiling.tile_vectors) for first in panels)
        else:
            pieces = sweep(self.builder, self.columns, width)
            yield from ((first, -(-columns // tiling.lanes)) for first, columns in pieces)

    def tile(self, block: _Block, starts: list[Reg], strip: Reg, left: Reg, vectors: int) -> None:
        builder, tiling = self.builder, self.tiling
        zero = builder.const(0, self.dtype, tiling.lanes)
        # A narrow tile has too few accumulators to hide the latency, so its steps take turns.
        copies = 2 if 2 * vectors <= tiling.tile_vectors else 1
        sets = [
            [[builder.variable(zero) for _ in range(vectors)] for _ in starts]
            for _ in range(copies)
        ]
        panel = builder.mul(builder.divmod(left, tiling.panel_columns)[0], self.panel_size)
        for segment in builder.loop(block.segments.start, block.segments.stop):
            local = builder.sub(segment, block.segments.start)
            run = tiling.segments.open(builder, segment)[1]
            offset = builder.load(self.segment_offsets, local)
            rows = [builder.add(start, offset) for start in starts]
            first = builder.mul(local, tiling.segments.length * tiling.panel_columns)
            self.run_steps(rows, builder.add(panel, first), self.run_length(run), sets)

        places, totals = [], []
        for row in range(len(starts)):
            for vector in range(vectors):
                offset_in_strip = row * tiling.block_columns + vector * tiling.lanes
                places.append(builder.add(strip, left, offset_in_strip))
                totals.append(sets[0][row][vector])
                for other in sets[1:]:
                    self.accumulate(totals[-1], builder.read(other[row][vector]))
        if block.is_first is not None:
            with builder.when(builder.op("xor", block.is_first, 1)):
                for place, total in zip(places, totals, strict=True):
                    self.accumulate(total, builder.load(self.totals, place, tiling.lanes))
        for place, total in zip(places, totals, strict=True):
            builder.write(self.totals, place, builder.read(total))

    def accumulate(self, total: Variable, more: Reg) -> None:
        self.builder.assign(total, self.builder.op("add", self.builder.read(total), more))

    def run_length(self, run: Span) -> Int:
        segments = self.tiling.segments
        is_even = segments.inner.extent % segments.length == 0
        return segments.length if is_even else self.builder.sub(run.stop, run.start)

    def run_steps(
        self, rows: list[Reg], panel: Reg, length: Int, sets: list[list[list[Variable]]]
    ) -> None:
        builder, known = self.builder, constant_of(length)
        unroll = known if known and known <= UNROLL_WHOLLY else UNROLL
        whole = builder.mul(builder.divmod(length, unroll)[0], unroll)
        for first in builder.loop(0, whole, unroll):
            for ahead in range(unroll):
                self.step(rows, panel, first, ahead, sets[ahead % len(sets)])
        for last in builder.loop(whole, length):
            self.step(rows, panel, last, 0, sets[0])

    def step(
        self, rows: list[Reg], panel: Reg, first: Reg, ahead: int, totals: list[list[Variable]]
    ) -> None:
        builder, lanes, width = self.builder, self.tiling.lanes, self.tiling.panel_columns
        stride = builder.size(self.broadcast_stride(self.tiling.segments.inner))
        moved = builder.mul(first, width)
        vectors = [
            builder.load(self.panels, builder.add(panel, moved, ahead * width + n * lanes), lanes)
            for n in range(len(totals[0]))
        ]
        memory = builder.buffer(self.broadcast)
        for start, row_totals in zip(rows, totals, strict=True):
            index = builder.add(start, builder.mul(first, stride), builder.mul(stride, ahead))
            factor = builder.splat(builder.load(memory, index), lanes)
            for vector, total in zip(vectors, row_totals, strict=True):
                builder.assign(total, builder.op("fma", factor, vector, builder.read(total)))

    def epilogue(self, top: Reg, strip: Reg) -> None:
        builder, tiling = self.builder, self.tiling
        bottom = builder.op("min", builder.add(top, tiling.tile_rows), self.rows.stop)
        for row in builder.loop(top, bottom):
            start = builder.add(strip, builder.mul(builder.sub(row, top), tiling.block_columns))
            start = builder.sub(start, self.columns.start)
            for column, lanes in sweep(builder, self.columns, tiling.lanes):
                total = builder.load(self.totals, builder.add(start, column), lanes)
                position = self.position | {self.row: row, self.column: column}
                Point(builder, position, self.column, lanes).store(self.stores, total)
