"""How a contraction is cut into register tiles, cache blocks and tasks."""

from dataclasses import dataclass

from gingham.graph import index as ix
from gingham.graph.dtypes import DType
from gingham.graph.index import Axis, Index
from gingham.graph.kernel import points
from gingham.schedule.cpu.machine import Machine
from gingham.schedule.cpu.nest import Segments, even_share, round_up

# A block of the packed factor should leave room in a 512 KiB level 2 cache, the smallest in use.
PACKED_BYTES = 256 << 10
# Totals that wait for the next block of steps. They are read once a block, so level 3 will do.
TOTALS_BYTES = 512 << 10
# Steps in a block when the broadcast factor is contiguous along them, and when it is not: each
# step then takes a cache line of its own, and those of one tile should stay in level 1.
CONTIGUOUS_STEPS = 512
STRIDED_STEPS = 192
# All the steps stay packed together if at least this many panels then fit.
FEWEST_PANELS = 2
# A row of a tile needs a general register for its address, and x86 has few.
MOST_TILE_ROWS = 8
# Multiply-adds: about 10 microseconds.
LEAST_WORK_PER_TASK = 1 << 19
# With fewer rows than this to a task, packing rivals the arithmetic.
ROWS_PER_PACKING = 256
# With fewer steps than this to a part, adding up the parts does.
STEPS_PER_PART = 1024
# An inner axis shorter than this is not worth a loop of its own, contiguous or not.
SHORTEST_INNER = 7


@dataclass(frozen=True)
class Tiling:
    lanes: int
    tile_rows: int
    tile_vectors: int
    segments: Segments
    # A task takes one block of rows and of columns, and one part of the segments.
    block_rows: int
    block_columns: int
    part_segments: int
    parts: Index
    # The segments packed at once, and whether that is all of them.
    block_segments: int
    is_one_block: bool

    @property
    def panel_columns(self) -> int:
        return self.tile_vectors * self.lanes


def choose_tiling(
    batches: int,
    rows: Index,
    columns: Index,
    steps: tuple[Axis, ...],
    broadcast_address: Index,
    dtype: DType,
    machine: Machine,
) -> Tiling:
    lanes = machine.lanes(dtype)
    height, width, depth = ix.hint(rows), ix.hint(columns), ix.hint(points(steps))
    tile_vectors = min(machine.tile_vectors, -(-width // lanes))
    tile_rows = min(machine.accumulators // tile_vectors, MOST_TILE_ROWS)
    if isinstance(rows, int):
        tile_rows = even_share(rows, tile_rows)
    panel = tile_vectors * lanes
    width = round_up(width, panel)
    wanted = machine.tasks_for(batches * height * width * depth, LEAST_WORK_PER_TASK)

    inner = _inner_axis(steps, broadcast_address)
    contiguous = ix.stride_along(broadcast_address, inner) == 1
    packed = PACKED_BYTES // dtype.size
    is_one_block = isinstance(points(steps), int) and (
        depth * min(width, FEWEST_PANELS * panel) <= packed and depth <= 2 * STEPS_PER_PART
    )
    block_steps = depth if is_one_block else CONTIGUOUS_STEPS if contiguous else STRIDED_STEPS
    segments = Segments(steps, inner, block_steps, lanes)
    count = ix.hint(segments.count)
    block_segments = count if is_one_block else even_share(count, block_steps // segments.length)
    block_columns = even_share(width, packed // (block_segments * segments.length), panel)

    block_rows, part_segments = round_up(height, tile_rows), count
    if not is_one_block:
        block_rows = even_share(height, TOTALS_BYTES // dtype.size // block_columns, tile_rows)

    def missing() -> int:
        """By what factor there are too few tasks."""
        blocks = -(-height // block_rows) * -(-width // block_columns)
        return -(-wanted // (batches * blocks * -(-count // part_segments)))

    # Cut first where it repeats no packing. A thread packs a sole block once for all its rows.
    if not is_one_block:
        least = max(-(-STEPS_PER_PART // segments.length), -(-count // missing()))
        part_segments = min(count, round_up(least, block_segments))
    if height < ROWS_PER_PACKING * machine.threads or not is_one_block:
        wanted = min(wanted, 2 * machine.threads) if not is_one_block else wanted
        block_columns = even_share(width, max(block_columns // missing(), 2 * panel), panel)
    if is_one_block or missing() > 2:
        block_rows = even_share(height, block_rows // missing(), tile_rows)

    is_split = part_segments < count
    parts = ix.ceil_div(segments.count, part_segments) if is_split else 1
    return Tiling(
        *(lanes, tile_rows, tile_vectors, segments, block_rows, block_columns),
        *(part_segments, parts, block_segments, is_one_block),
    )


def _inner_axis(steps: tuple[Axis, ...], address: Index) -> Axis:
    def cost(axis: Axis) -> tuple[int, int]:
        stride = ix.stride_along(address, axis)
        assert stride is not None
        return -min(ix.hint(axis.extent), SHORTEST_INNER), abs(ix.hint(stride))

    return min(steps, key=cost)
