"""A tile's totals in a workgroup's registers, and the loop that multiplies into them."""

import itertools
from collections.abc import Callable
from typing import Protocol

from gingham.graph.dtypes import DType
from gingham.loops.builder import Builder, Int
from gingham.loops.ir import Reg, Variable
from gingham.schedule.gpu.contraction.staging import Share
from gingham.schedule.gpu.spec import GPU_LANES, Tile
from gingham.schedule.positions import Position


class Operand(Protocol):
    """A factor whose tiles pass through local memory."""

    # How many steps a thread reads from there in one vector.
    steps_together: int

    def fetch(self) -> None: ...

    def share(self, first_step: Reg) -> None: ...

    def element(self, step: int, own: int) -> Reg: ...


class Block:
    """Each thread's rows and columns are vectors, spread evenly over the tile."""

    def __init__(self, builder: Builder, tile: Tile) -> None:
        self._builder, self.tile = builder, tile
        self.run = min(tile.thread_rows, GPU_LANES)
        self.lanes = min(tile.thread_columns, GPU_LANES)
        self.vectors = tile.thread_columns // self.lanes
        self.row_slot, self.column_slot = builder.divmod(
            builder.thread(), tile.columns // tile.thread_columns
        )

    def row(self, own: Int) -> Reg:
        """Where one of the thread's rows lies in the tile."""
        builder, tile = self._builder, self.tile
        run, within = builder.divmod(own, self.run)
        further = builder.mul(run, tile.rows // (tile.thread_rows // self.run))
        return builder.add(builder.mul(self.row_slot, self.run), further, within)

    def column(self, vector: Int) -> Reg:
        """Where one of the thread's vectors begins in the tile."""
        builder = self._builder
        further = builder.mul(vector, self.tile.columns // self.vectors)
        return builder.add(builder.mul(self.column_slot, self.lanes), further)

    def shares(self, position: Position, top: Reg, left: Reg, start: Reg) -> tuple[Share, Share]:
        """The two factors' shares, for the tile with this corner, from step `start` on."""
        rows, columns, depth, own_rows, own_columns = self.tile
        return (
            Share(position, top, start, rows, depth, own_rows, self.run, self.row_slot),
            Share(position, left, start, columns, depth, own_columns, self.lanes, self.column_slot),
        )

    def multiply(
        self,
        left: Operand,
        right: Operand,
        start: Reg,
        stop: Reg,
        dtype: DType,
        meanwhile: Callable[[], None] = lambda: None,
    ) -> list[Variable]:
        """Emit the loop over steps. Return the totals, by row and then by vector.

        `meanwhile` emits more work for each turn, while its tiles are in local memory.
        """
        builder, tile = self._builder, self.tile
        zero = builder.const(0, dtype, self.lanes)
        totals = [builder.variable(zero) for _ in range(tile.thread_rows * self.vectors)]
        for stage in (left, right):
            stage.fetch()
        for first in builder.loop(start, stop, tile.depth, is_rolled=True):
            for stage in (left, right):
                stage.share(first)
            builder.barrier()
            # The next loads are under way during the arithmetic.
            with builder.only_if(builder.op("lt", builder.add(first, tile.depth), stop)):
                for stage in (left, right):
                    stage.fetch()
            # A branch after the arithmetic would make compilers hold all its operands at once.
            meanwhile()
            sums = [builder.read(total) for total in totals]
            # Steps that came in one vector are used at once, which frees its registers.
            for early, row, late, vector in itertools.product(
                range(0, tile.depth, left.steps_together),
                range(tile.thread_rows),
                range(left.steps_together),
                range(self.vectors),
            ):
                step, slot = early + late, row * self.vectors + vector
                places = range(vector * self.lanes, (vector + 1) * self.lanes)
                columns = builder.vector([right.element(step, place) for place in places])
                sums[slot] = builder.op("fma", left.element(step, row), columns, sums[slot])
            for total, value in zip(totals, sums, strict=True):
                builder.assign(total, value)
            builder.barrier()
        return totals
