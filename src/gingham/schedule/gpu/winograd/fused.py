"""F(2,3) with the image's transform, the products and the results' transform in one launch.

A workgroup takes 32 tiles and 32 filters. Sixteen threads multiply at each of a tile's 16 points,
and then all swap their totals through local memory. The filters are transformed beforehand.
"""

import itertools

from gingham.graph import index as ix
from gingham.graph.dtypes import float32
from gingham.graph.index import Axis
from gingham.graph.kernel import Kernel, as_stored, points
from gingham.graph.passes.stencils import FUSED_BLOCK as BLOCK
from gingham.graph.passes.stencils import FUSED_DEPTH as DEPTH
from gingham.loops.builder import Builder, Int
from gingham.loops.floats import widened_bits
from gingham.loops.ir import Launch, Reg, Variable, size_label
from gingham.loops.point import Point
from gingham.schedule.gpu import grid
from gingham.schedule.gpu.narrowing import index_dtype
from gingham.schedule.gpu.spec import GPU_LANES, GPUSpec
from gingham.schedule.gpu.winograd.tiles import (
    Tiles,
    given,
    loads_at,
    stored_transform,
    transformed,
)
from gingham.schedule.positions import unflatten

POINTS = 16
THREADS = 256
# A thread's tiles and its filters, and how many threads share a block's.
OWN = 8
SLOTS = BLOCK // OWN
# The elements of one factor at one point. Local memory has the image's points, then the filters'.
PLANE = DEPTH * BLOCK
LOCAL_BYTES = 2 * POINTS * PLANE * float32.size


class Fused:
    def __init__(self, kernel: Kernel, gpu: GPUSpec) -> None:
        self._tiles, self._stencil = Tiles(kernel, gpu), kernel.stencil
        self._image = kernel.term.args[kernel.stencil.image]
        builder = self._builder = Builder(index_dtype(kernel), THREADS)
        self._memory = builder.local(float32, LOCAL_BYTES // float32.size)
        self._count = points(self._tiles.axes)
        self._grid = down, across = (
            Axis("down", ix.ceil_div(self._count, BLOCK)),
            Axis("across", self._stencil.filter.extent // BLOCK),
        )
        position = unflatten(builder, builder.task(), self._grid)
        self._top, self._left = (builder.mul(position[axis], BLOCK) for axis in (down, across))
        self._point, slot = builder.divmod(builder.thread(), SLOTS**2)
        self._row_slot, self._column_slot = builder.divmod(slot, SLOTS)

    def launches(self) -> list[Launch | Kernel]:
        tiles, sides = self._tiles, (self._stencil.channel, self._stencil.filter)
        filters = stored_transform(tiles.matrices.weight, loads_at(tiles.other, tiles.taps), sides)
        self._finish(self._multiply(filters))
        label = f"winograd fused {size_label([self._count, *(axis.extent for axis in sides)])}"
        flops = 2 * POINTS * self._count * points(sides)
        return [filters, self._builder.finish(label, points(self._grid), flops), tiles.redone()]

    def _image_index(self, channel: Int, slot: Reg, within: Int) -> Reg:
        """Each channel turns its slots by one, so neighbouring threads write to different banks."""
        builder = self._builder
        turns = builder.divmod(channel, SLOTS)[1]
        turned = builder.divmod(builder.add(slot, turns), SLOTS)[1]
        return builder.add(builder.mul(channel, BLOCK), builder.mul(turned, OWN), within)

    def _multiply(self, filters: Kernel) -> list[list[Variable]]:
        """Emit the loop over channels. Return the totals, by tile and then by vector."""
        builder, tiles, stencil, memory = self._builder, self._tiles, self._stencil, self._memory
        # A thread transforms one channel of one tile. Neighbours take neighbouring channels.
        rest, low = builder.divmod(builder.thread(), SLOTS)
        high, tile = builder.divmod(rest, BLOCK)
        channel = builder.add(builder.mul(high, SLOTS), low)
        number = builder.op("min", builder.add(self._top, tile), builder.size(self._count - 1))
        position = unflatten(builder, number, tiles.axes)
        image_index = self._image_index(channel, *builder.divmod(tile, OWN))
        # It also brings some vectors of the filters, which are as many points apart.
        line, vector = builder.divmod(builder.thread(), BLOCK // GPU_LANES)
        point, step = builder.divmod(line, DEPTH)
        apart, width = THREADS * GPU_LANES // PLANE, int(stencil.filter.extent)
        plane, source = (
            int(stencil.channel.extent) * width,
            builder.buffer(filters.stores[0].target),
        )
        corner = builder.add(
            builder.mul(point, plane),
            builder.mul(step, width),
            self._left,
            builder.mul(vector, GPU_LANES),
        )

        def fetched(first: Int) -> list[Reg]:
            here = Point(builder, position | {stencil.channel: builder.add(first, channel)})
            start = builder.add(corner, builder.mul(first, width))
            indices = (builder.add(start, n * plane) for n in range(0, POINTS, apart))
            vectors = [builder.load(source, index, GPU_LANES) for index in indices]
            return here.values(loads_at(as_stored(self._image), tiles.pixels)) + vectors

        held = [builder.variable(value) for value in fetched(0)]
        zero = builder.const(0, float32, GPU_LANES)
        totals = [[builder.variable(zero) for _ in range(OWN // GPU_LANES)] for _ in range(OWN)]
        stop = builder.size(stencil.channel.extent)
        for first in builder.loop(0, stop, DEPTH, is_rolled=True):
            values = [builder.read(variable) for variable in held]
            formulas = transformed(tiles.matrices.image, given(POINTS))
            pixels = [widened_bits(builder, bits, self._image.dtype) for bits in values[:POINTS]]
            for n, value in enumerate(Point(builder, {}).values(formulas, pixels)):
                builder.write(memory, builder.add(image_index, n * PLANE), value)
            for n, value in enumerate(values[POINTS:]):
                own = builder.mul(builder.thread(), GPU_LANES)
                builder.write(memory, builder.add(own, (POINTS + n * apart) * PLANE), value)
            builder.barrier()
            # The next loads are under way during the arithmetic.
            with builder.only_if(builder.op("lt", following := builder.add(first, DEPTH), stop)):
                for variable, value in zip(held, fetched(following), strict=True):
                    builder.assign(variable, value)
            self._add_products(totals)
            builder.barrier()
        return totals

    def _add_products(self, totals: list[list[Variable]]) -> None:
        builder, plane = self._builder, self._builder.mul(self._point, PLANE)

        def vectors(first: Reg) -> list[Reg]:
            indices = (builder.add(plane, first, n) for n in range(0, OWN, GPU_LANES))
            return [builder.load(self._memory, index, GPU_LANES) for index in indices]

        for step in range(DEPTH):
            rows = vectors(self._image_index(step, self._row_slot, 0))
            own = builder.mul(self._column_slot, OWN)
            columns = vectors(builder.add(own, POINTS * PLANE + step * BLOCK))
            for row, sums in enumerate(totals):
                factor = builder.extract(rows[row // GPU_LANES], row % GPU_LANES)
                for total, column in zip(sums, columns, strict=True):
                    builder.assign(total, builder.op("fma", factor, column, builder.read(total)))

    def _finish(self, totals: list[list[Variable]]) -> None:
        """In each turn, a thread gives up two of its tiles, and finishes one filter of one tile."""
        builder, given_up = self._builder, THREADS // (BLOCK * SLOTS)
        line = builder.mul(self._row_slot, given_up * BLOCK)
        own = builder.add(
            builder.mul(self._point, THREADS), line, builder.mul(self._column_slot, OWN)
        )
        row, column = builder.divmod(builder.thread(), BLOCK)
        slot, within = builder.divmod(row, given_up)
        for first in builder.loop(0, OWN, given_up, is_rolled=True):
            vectors = builder.take_first([*itertools.chain(*totals)], given_up * len(totals[0]))
            offsets = itertools.product(range(given_up), range(0, OWN, GPU_LANES))
            for (down, across), vector in zip(offsets, vectors, strict=True):
                builder.write(self._memory, builder.add(own, down * BLOCK + across), vector)
            builder.barrier()
            tile = builder.add(self._top, builder.mul(slot, OWN), first, within)
            with builder.only_if(grid.below(builder, tile, self._count, BLOCK)):
                indices = (builder.add(builder.thread(), n * THREADS) for n in range(POINTS))
                products = [builder.load(self._memory, index) for index in indices]
                start = builder.mul(tile, builder.size(self._stencil.filter.extent))
                self._tiles.finish(builder, builder.add(start, self._left, column), products)
            builder.barrier()
