"""The usual contraction: tiles in local memory, and blocks of totals in registers."""

from collections.abc import Iterator

from gingham.graph import expr as ex
from gingham.loops.builder import Builder, Int
from gingham.loops.ir import Reg, Variable
from gingham.schedule.gpu import grid
from gingham.schedule.gpu.contraction.block import Block
from gingham.schedule.gpu.contraction.product import USUAL_OUTPUTS, TiledProduct, Workgroup
from gingham.schedule.gpu.contraction.staging import PADDING, staged
from gingham.schedule.gpu.spec import GPU_LANES, Tile
from gingham.schedule.positions import round_up

# With fewer rows, columns or steps there is nothing to reuse, and a reduction does better.
LEAST_SIDE = 4
# In multiply-adds: reading an element of local memory, and bringing one there.
LOCAL_READ_COST = 2
STAGING_COST = 16
# Past this many nodes in all, a thread's epilogues are the turns of a loop.
MOST_UNROLLED_NODES = 256


class StagedProduct(TiledProduct[Tile]):
    def tiles(self) -> list[Tile]:
        gpu, size, depth = self._gpu, self._kernel.term.dtype.size, self._sizes[2]
        if min(self._sizes) < LEAST_SIDE:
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
            return (step + staging) * round_up(depth, tile.depth) * self._threads(tile)

        return sorted(filter(fits, gpu.tiles), key=cost)

    def _emit(self, group: Workgroup, tile: Tile) -> None:
        builder, block = group.builder, Block(group.builder, tile)
        shares = block.shares(group.position, group.top, group.left, group.start)
        stages = left, right = [
            staged(builder, factor, group.steps, share, self._gpu)
            for factor, share in zip(group.factors, shares, strict=True)
        ]
        dtype = self._kernel.term.dtype
        totals = block.multiply(
            left, right, group.start, group.stop, dtype, lambda: group.add_to_sums(stages)
        )
        width = grid.dividing_lanes(group.factors[1].side[-1].extent, block.lanes)
        nodes = len(ex.walk(store.value for store in group.stores)) + len(group.stores)
        is_short = nodes * len(totals) * block.lanes <= MOST_UNROLLED_NODES * GPU_LANES
        for slot, total in _each(builder, totals, is_short and width == block.lanes):
            row, vector = builder.divmod(slot, block.vectors)
            group.store(block.row(row), block.column(vector), total)


def _each(builder: Builder, totals: list[Variable], is_unrolled: bool) -> Iterator[tuple[Int, Reg]]:
    if is_unrolled:
        yield from enumerate(map(builder.read, totals))
        return
    for slot in builder.loop(0, len(totals)):
        yield slot, builder.take_first(totals)[0]
