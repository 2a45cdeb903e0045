"""Copies a block of the second factor into panels: for each step, a row of whole vectors."""

from dataclasses import replace

from gingham.graph import index as ix
from gingham.graph.dtypes import int64
from gingham.graph.index import Axis
from gingham.loops.ir import Reg
from gingham.loops.point import Point
from gingham.schedule.cpu.contraction.task import Task
from gingham.schedule.cpu.nest import Position, Span, sweep

# Keeps panels of a power-of-two size from sharing cache sets.
PANEL_GAP = 16
STEPS_AHEAD = 4


class Panels:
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
        """`step` counts from the block's first."""
        builder = self._builder
        panel, within = builder.divmod(builder.sub(column, self._task.columns.start), self._width)
        return builder.add(
            builder.mul(panel, self._panel_size), within, builder.mul(step, self._width)
        )

    def pack(self, block: Span) -> None:
        builder, task = self._builder, self._task
        moves = sum(task.broadcast_stride(axis) * axis.index for axis in task.steps)
        transposes = (
            ix.stride_along(task.packed_address, task.column) != 1
            and ix.stride_along(task.packed_address, self._inner) == 1
            and ix.hint(self._inner.extent) >= self._lanes
        )
        for segment in builder.loop(block.start, block.stop):
            outer, run = self._segments.open(builder, segment)
            local = builder.sub(segment, block.start)
            offset = Point(builder, outer | {self._inner: run.start}).index(moves)
            builder.write(self.segment_offsets, local, offset)
            # The step that position 0 on the inner axis would be.
            origin = builder.sub(builder.mul(local, self._segments.length), run.start)
            pack = self._pack_transposing if transposes else self._pack_rows
            pack(task.position | outer, run, origin)

    def _pack_rows(self, position: Position, run: Span, origin: Reg) -> None:
        builder, task, lanes = self._builder, self._task, self._lanes
        whole = builder.round_down(task.columns.stop, lanes)
        is_contiguous = ix.stride_along(task.packed_address, task.column) == 1
        for at in builder.loop(run.start, run.stop):
            here, step = position | {self._inner: at}, builder.add(origin, at)
            for column in builder.loop(task.columns.start, whole, lanes):
                vector = self._load(here | {task.column: column}, task.column, lanes)
                builder.write(self.memory, self.index(step, column), vector)
                if is_contiguous:
                    later = here | {self._inner: builder.add(at, STEPS_AHEAD), task.column: column}
                    index = Point(builder, later).index(task.packed_address)
                    builder.prefetch(builder.buffer(task.packed), index)
            if self._is_ragged:
                for column in builder.loop(whole, self._padded_end(), lanes):
                    edge = [self._load(here | lane) for lane in self._clamped_lanes(column)]
                    builder.write(self.memory, self.index(step, column), builder.vector(edge))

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
        """Lanes past the edge repeat the last column: they are computed, but never stored."""
        builder, column = self._builder, self._task.column
        lanes = [builder.add(first, lane) for lane in range(self._lanes)]
        if self._is_ragged:
            lanes = [builder.op("min", lane, builder.size(column.extent - 1)) for lane in lanes]
        return [{column: lane} for lane in lanes]

    def _load(self, position: Position, along: Axis | None = None, lanes: int = 1) -> Reg:
        point = Point(self._builder, position, along, lanes)
        return self._builder.splat(point.load(self._task.packed, self._task.packed_address), lanes)
