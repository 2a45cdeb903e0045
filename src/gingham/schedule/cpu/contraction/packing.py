"""Copies of the factors in thread-local memory, in the order that tiles read them."""

from collections.abc import Callable
from dataclasses import replace

from gingham.graph import index as ix
from gingham.graph.dtypes import boolean, int64
from gingham.graph.index import Axis
from gingham.loops.floats import widened_bits
from gingham.loops.ir import Reg
from gingham.loops.point import Point
from gingham.schedule.cpu.contraction.task import Task
from gingham.schedule.positions import Position
from gingham.schedule.spans import Span, sweep

# Keeps panels of a power-of-two size from sharing cache sets.
PANEL_GAP = 16
STEPS_AHEAD = 4


class Panels:
    """A block of the second factor: for each panel and step, a row of whole vectors."""

    def __init__(self, task: Task) -> None:
        self._task, self._builder, tiling = task, task.builder, task.tiling
        self._lanes, self._width = tiling.lanes, tiling.panel_columns
        self._segments, self._inner = tiling.segments, tiling.segments.inner
        self._is_ragged = task.column.extent % self._width != 0
        self._panel_size = tiling.block_segments * self._segments.length * self._width + PANEL_GAP
        count = tiling.block_columns // self._width
        self.memory = task.builder.local(task.dtype, count * self._panel_size)
        # For each packed segment: how far its start moves the broadcast factor's address.
        self.segment_offsets = task.builder.local(int64, tiling.block_segments)

    def index(self, step: Reg, column: Reg) -> Reg:
        """An element's place in the panels. `step` counts from the block's first."""
        builder = self._builder
        panel, within = builder.divmod(builder.sub(column, self._task.columns.start), self._width)
        return builder.add(
            builder.mul(panel, self._panel_size), within, builder.mul(step, self._width)
        )

    def pack(self, block: Span) -> None:
        builder, task = self._builder, self._task
        moves = sum(task.broadcast_stride(axis) * axis.index for axis in task.steps)
        pack: Callable[[Position, Span, Reg], None] = self._pack_gathering
        if ix.stride_along(task.packed_address, task.column) == 1:
            pack = self._pack_rows
        elif ix.stride_along(task.packed_address, self._inner) == 1:
            pack = self._pack_transposing if ix.hint(self._inner.extent) >= self._lanes else pack
        for segment in builder.loop(block.start, block.stop):
            outer, run = self._segments.open(builder, segment)
            local = builder.sub(segment, block.start)
            offset = Point(builder, outer | {self._inner: run.start}).index(moves)
            builder.write(self.segment_offsets, local, offset)
            # The step that position 0 on the inner axis would be.
            origin = builder.sub(builder.mul(local, self._segments.length), run.start)
            pack(task.position | outer, run, origin)

    def _pack_rows(self, position: Position, run: Span, origin: Reg) -> None:
        builder, task, lanes = self._builder, self._task, self._lanes
        whole = builder.round_down(task.columns.stop, lanes)
        for at in builder.loop(run.start, run.stop):
            here, step = position | {self._inner: at}, builder.add(origin, at)
            for column in builder.loop(task.columns.start, whole, lanes):
                vector = self._load(here | {task.column: column}, task.column, lanes)
                builder.write(self.memory, self.index(step, column), vector)
                later = here | {self._inner: builder.add(at, STEPS_AHEAD), task.column: column}
                index = Point(builder, later).index(task.packed_address)
                builder.prefetch(builder.buffer(task.packed), index)
        if self._is_ragged:
            self._pack_gathering(position, run, origin, whole)

    def _pack_gathering(
        self, position: Position, run: Span, origin: Reg, first: Reg | None = None
    ) -> None:
        builder = self._builder
        for column in builder.loop(
            first or self._task.columns.start, self._padded_end(), self._lanes
        ):
            sources = [position | lane for lane in self._clamped_lanes(column)]
            for at in builder.loop(run.start, run.stop):
                vector = builder.vector([self._load(here | {self._inner: at}) for here in sources])
                builder.write(self.memory, self.index(builder.add(origin, at), column), vector)

    def _pack_transposing(self, position: Position, run: Span, origin: Reg) -> None:
        builder, lanes, inner = self._builder, self._lanes, self._inner
        # Told no extent, `sweep` takes the remainder one step at a time.
        run = run if inner.extent % lanes == 0 else replace(run, extent=None)
        for column in builder.loop(self._task.columns.start, self._padded_end(), lanes):
            sources = [position | lane for lane in self._clamped_lanes(column)]
            for at, width in sweep(builder, run, lanes):
                loaded = [self._load(here | {inner: at}, inner, width) for here in sources]
                vectors = builder.transpose(loaded) if width > 1 else [builder.vector(loaded)]
                first = self.index(builder.add(origin, at), column)
                for offset, vector in enumerate(vectors):
                    builder.write(self.memory, builder.add(first, offset * self._width), vector)

    def _padded_end(self) -> Reg:
        past = self._builder.add(self._task.columns.stop, self._width - 1)
        return self._builder.round_down(past, self._width)

    def _clamped_lanes(self, first: Reg) -> list[Position]:
        """Each lane's column. Those past the edge repeat the last, and are never stored."""
        builder, column = self._builder, self._task.column
        lanes = [builder.add(first, lane) for lane in range(self._lanes)]
        if self._is_ragged:
            lanes = [builder.op("min", lane, builder.size(column.extent - 1)) for lane in lanes]
        return [{column: lane} for lane in lanes]

    def _load(self, position: Position, along: Axis | None = None, lanes: int = 1) -> Reg:
        point = Point(self._builder, position, along, lanes)
        loaded = point.load(self._task.packed, self._task.packed_address)
        dtype = self._task.kernel.term.args[1].dtype
        return self._builder.splat(widened_bits(self._builder, loaded, dtype), lanes)


class Strip:
    """One tile's rows of the first factor, for when its steps lie too far apart to read in place.

    Strides of a power of two fall into a few cache sets, and longer ones miss the page tables.
    """

    def __init__(self, task: Task, panels: Panels) -> None:
        self._task, self._panels, tiling = task, panels, task.tiling
        steps = tiling.block_segments * tiling.segments.length
        self.memory = task.builder.local(task.dtype, steps * tiling.tile_rows)

    def pack(self, block: Span, starts: list[Reg], upcoming: Reg) -> None:
        """Copy the rows whose addresses at step 0 are `starts`, and prefetch from `upcoming`."""
        builder = self._task.builder
        adjacent = builder.const(True, boolean)
        for row, start in enumerate(starts[1:], 1):
            adjacent = builder.op(
                "and", adjacent, builder.op("eq", builder.sub(start, row), starts[0])
            )
        with builder.when(adjacent):
            self._copy(block, starts[:1], len(starts), upcoming)
        with builder.when(builder.op("xor", adjacent, 1)):
            self._copy(block, starts, 1, upcoming)

    def _copy(self, block: Span, starts: list[Reg], lanes: int, upcoming: Reg) -> None:
        task, builder, segments = self._task, self._task.builder, self._task.tiling.segments
        source, height = builder.buffer(task.broadcast), task.tiling.tile_rows
        stride = builder.size(task.broadcast_stride(segments.inner))
        for segment in builder.loop(block.start, block.stop):
            local = builder.sub(segment, block.start)
            offset = builder.load(self._panels.segment_offsets, local)
            first = builder.mul(local, segments.length * height)
            for step in builder.loop(0, segments.length_of(builder, segment)):
                moved = builder.add(offset, builder.mul(step, stride))
                builder.prefetch(source, builder.add(upcoming, moved))
                for row, start in enumerate(starts):
                    elements = builder.load(source, builder.add(start, moved), lanes)
                    place = builder.add(first, builder.mul(step, height), row)
                    builder.write(self.memory, place, elements)
