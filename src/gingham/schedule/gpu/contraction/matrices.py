"""A contraction of halves on the device's matrix unit. Sums are in float32.

A team's fragments are spread evenly over the tile. The totals leave through local memory, a strip
of rows at a time, so the epilogue takes whole vectors however the unit deals them to threads.
"""

import itertools
from typing import NamedTuple

from gingham.graph.dtypes import float32, int32
from gingham.graph.kernel import Kernel
from gingham.loops.builder import Builder, Int
from gingham.loops.ir import MemRef, Reg, Variable
from gingham.schedule.gpu.contraction.half_tiles import DEPTH, HalfTile, pitch_of, registers_for
from gingham.schedule.gpu.contraction.product import TiledProduct, Workgroup
from gingham.schedule.gpu.matrix_unit import Fragment, MatrixUnit
from gingham.schedule.gpu.spec import GPU_LANES, GPUSpec

# With fewer rows, columns or steps, most of a fragment would be padding.
LEAST_SIDE = 16
# In totals that a thread holds: bringing one line of a tile to local memory.
STAGING_COST = 64


class MatrixTile(NamedTuple):
    rows: int
    columns: int
    threads: int

    def __str__(self) -> str:
        return "matrices:{}x{}/{}".format(*self)


# Each side has at least one block of four by four to stage for each thread.
TILES = tuple(
    itertools.starmap(
        MatrixTile,
        [
            *((128, 128, 256), (128, 64, 128), (64, 128, 128), (64, 64, 128)),
            *((64, 32, 64), (32, 64, 64), (32, 32, 64)),
        ],
    )
)


def takes(kernel: Kernel, unit: MatrixUnit) -> bool:
    left, right = kernel.term.args
    return left.dtype is right.dtype and left.dtype in unit.halves


class MatrixProduct(TiledProduct[MatrixTile]):
    def __init__(self, kernel: Kernel, gpu: GPUSpec) -> None:
        super().__init__(kernel, gpu)
        assert gpu.matrix_unit
        self._unit = gpu.matrix_unit

    def tiles(self) -> list[MatrixTile]:
        _, factors = self._laid_out()

        def fits(tile: MatrixTile) -> bool:
            sides = zip(factors, (tile.rows, tile.columns), strict=True)
            staging = sum(
                registers_for(x, self._steps, n * DEPTH // tile.threads) for x, n in sides
            )
            return (
                tile.threads <= self._gpu.threads
                and tile.rows * tile.columns // tile.threads + staging <= self._unit.registers
                and _local_words(tile, self._unit) * int32.size < self._gpu.local_bytes
            )

        def cost(tile: MatrixTile) -> float:
            each = tile.rows * tile.columns + STAGING_COST * (tile.rows + tile.columns)
            return each / tile.threads * self._threads(tile)

        return sorted(filter(fits, TILES), key=cost) if min(self._sizes) >= LEAST_SIDE else []

    def _emit(self, group: Workgroup, tile: MatrixTile) -> None:
        teams = _Teams(group, tile, self._unit)
        teams.store(teams.multiply())


def _teams_down(tile: MatrixTile, unit: MatrixUnit) -> int:
    """How many teams share the tile's rows, so that each has a block that is nearly square."""
    teams = tile.threads // unit.threads
    choices = (1 << n for n in range(teams.bit_length()))
    return min(choices, key=lambda down: tile.rows // down + tile.columns * down // teams)


def _local_words(tile: MatrixTile, unit: MatrixUnit) -> int:
    strip = _teams_down(tile, unit) * unit.rows * (tile.columns + GPU_LANES)
    return max((tile.rows + tile.columns) * pitch_of(unit), strip)


class _Teams:
    def __init__(self, group: Workgroup, tile: MatrixTile, unit: MatrixUnit) -> None:
        builder: Builder = group.builder
        self._builder, self._group, self._tile, self._unit = builder, group, tile, unit
        down = _teams_down(tile, unit)
        across = tile.threads // unit.threads // down
        team, member = builder.divmod(builder.thread(), unit.threads)
        self._member = builder.divmod(member, unit.minors)
        row, column = builder.divmod(team, across)
        # A team's first row and column, and how far apart its fragments are.
        self._corner = builder.mul(row, unit.rows), builder.mul(column, unit.columns)
        self._gaps = down * unit.rows, across * unit.columns
        self._memory: MemRef = builder.local(int32, _local_words(tile, unit))

    def _offset(self, fragment: Fragment, pitch: int) -> Reg:
        """Where the thread's first element is, in a matrix whose lines are `pitch` apart."""
        moves = zip(self._member, (fragment.by_major, fragment.by_minor), strict=True)
        return self._builder.add(
            *(self._builder.mul(part, down * pitch + across) for part, (down, across) in moves)
        )

    def _fragment(self, fragment: Fragment, line: Int, step: int) -> Reg:
        builder, pitch = self._builder, pitch_of(self._unit)
        first = builder.add(builder.mul(line, pitch), self._offset(fragment, pitch))
        run = min(1 + max(word for _, word in fragment.offsets), GPU_LANES)
        vectors = {
            (down, word): builder.load(
                self._memory, builder.add(first, down * pitch + word + step // 2), run
            )
            for down, word in fragment.offsets
            if word % run == 0
        }
        return builder.vector(
            [builder.extract(vectors[down, n - n % run], n % run) for down, n in fragment.offsets]
        )

    def multiply(self) -> list[list[Variable]]:
        """Emit the loop over steps. Return the team's fragments of totals, by row and column."""
        builder, group, tile, unit = self._builder, self._group, self._tile, self._unit
        sides = (group.top, 0, tile.rows), (group.left, tile.rows, tile.columns)
        stages = [
            HalfTile(group, factor, self._memory, pitch_of(unit), *side)
            for factor, side in zip(group.factors, sides, strict=True)
        ]
        rows, columns = (
            [builder.add(corner, line + n) for n in range(0, size, gap)]
            for (_, line, size), corner, gap in zip(sides, self._corner, self._gaps, strict=True)
        )
        zero = builder.const(0, float32, len(unit.totals.offsets))
        totals = [[builder.variable(zero) for _ in columns] for _ in rows]
        half = group.factors[0].load.dtype
        for stage in stages:
            stage.fetch()
        for first in builder.loop(group.start, group.stop, DEPTH, is_rolled=True):
            for stage in stages:
                stage.share(first)
            builder.barrier()
            with builder.only_if(builder.op("lt", builder.add(first, DEPTH), group.stop)):
                for stage in stages:
                    stage.fetch()
            group.add_to_sums(stages)
            for step in range(0, DEPTH, unit.depth):
                rights = [self._fragment(unit.right, line, step) for line in columns]
                for line, own in zip(rows, totals, strict=True):
                    left = self._fragment(unit.left, line, step)
                    for right, total in zip(rights, own, strict=True):
                        more = builder.matrix_product(
                            left, right, builder.read(total), (unit, half)
                        )
                        builder.assign(total, more)
            builder.barrier()
        return totals

    def store(self, totals: list[list[Variable]]) -> None:
        builder, tile, held = self._builder, self._tile, self._unit.totals
        (strip_rows, gap), pitch = self._gaps, tile.columns + GPU_LANES
        corner = builder.add(builder.mul(self._corner[0], pitch), self._corner[1])
        first = builder.add(corner, self._offset(held, pitch))
        for strip in builder.loop(0, len(totals), is_rolled=True):
            fragments = builder.take_first([*itertools.chain(*totals)], len(totals[0]))
            for number, fragment in enumerate(fragments):
                bits = builder.cast(fragment, int32, "bitcast")
                for lane, (down, across) in enumerate(held.offsets):
                    at = builder.add(first, down * pitch + across + number * gap)
                    builder.write(self._memory, at, builder.extract(bits, lane))
            builder.barrier()
            per_row = tile.columns // GPU_LANES
            for vector in builder.loop(
                builder.thread(), strip_rows * per_row, tile.threads, is_rolled=True
            ):
                row, number_in_row = builder.divmod(vector, per_row)
                column = builder.mul(number_in_row, GPU_LANES)
                at = builder.add(builder.mul(row, pitch), column)
                found = builder.cast(builder.load(self._memory, at, GPU_LANES), float32, "bitcast")
                self._group.store(builder.add(builder.mul(strip, strip_rows), row), column, found)
            builder.barrier()
