"""Asks for memory while tiles compute, where the hardware's own prefetcher would not."""

from gingham.graph import index as ix
from gingham.graph.kernel import Buffer
from gingham.loops.ir import Reg
from gingham.loops.point import Point
from gingham.schedule.cpu.contraction.task import Task

CACHE_LINE = 64
# A smaller buffer is likely to be in level 2 already.
LARGE_BYTES = 512 << 10
# Rows or steps this far apart are separate short streams.
FAR_BYTES = 1024
# A tile with fewer steps than this is over before the memory arrives.
FEWEST_STEPS = 48


def _is_large(buffer: Buffer) -> bool:
    return ix.hint(buffer.numel) * buffer.dtype.size > LARGE_BYTES


def next_strip(task: Task, top: Reg, panel: Reg) -> list[Reg]:
    """Addresses in the broadcast factor, at step 0, for this panel's tile to prefetch from."""
    builder, tiling, size = task.builder, task.tiling, task.dtype.size
    step = task.broadcast_stride(tiling.segments.inner)
    row = ix.stride_along(task.broadcast_address, task.row)
    if row is None or not _is_large(task.broadcast):
        return []
    if step == 1 and ix.hint(row) * size >= FAR_BYTES:
        # The panels share the next strip's rows.
        count = min(-(-tiling.tile_rows * tiling.panel_columns // tiling.block_columns), 2)
        first = builder.add(top, tiling.tile_rows, builder.mul(panel, count))
        return [task.row_start(builder.add(first, more)) for more in range(count)]
    if row == 1 and ix.hint(step) * size >= FAR_BYTES:
        # The panels share the steps of one turn of the loop.
        moved = builder.mul(builder.divmod(panel, tiling.unroll)[1], builder.size(step))
        return [builder.add(task.row_start(top), CACHE_LINE // size + tiling.tile_rows, moved)]
    return []


class EpilogueStreams:
    """The large arrays that the epilogue walks. An optimizer's update has four."""

    def __init__(self, task: Task) -> None:
        self._task = task
        segments = task.tiling.segments
        is_even = segments.count == 1 and isinstance(segments.inner.extent, int)
        self.streams = [
            (buffer, address)
            for buffer, (address,) in dict.fromkeys(task.kernel.epilogue_accesses())
            if is_even and segments.length >= FEWEST_STEPS
            if ix.stride_along(address, task.column) == 1 and _is_large(buffer)
        ]

    def prefetch(self, row: Reg, first: Reg, columns: int) -> None:
        task, builder = self._task, self._task.builder
        point = Point(builder, task.position | {task.row: row, task.column: first})
        for buffer, address in self.streams:
            for column in range(0, columns, CACHE_LINE // buffer.dtype.size):
                builder.prefetch(builder.buffer(buffer), point.index(address + column))
