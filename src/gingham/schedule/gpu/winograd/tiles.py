"""What both forms share: a tile's squares of operands, its last transform, and its repair."""

import itertools
from collections.abc import Mapping, Sequence

from gingham.graph import expr as ex
from gingham.graph import index as ix
from gingham.graph.dtypes import float32, int32
from gingham.graph.expr import Expr
from gingham.graph.index import Axis, Index
from gingham.graph.kernel import Buffer, Kernel, Store, dense_address, points
from gingham.graph.passes.stencils import TAPS, tile_axes
from gingham.loops.builder import Builder
from gingham.loops.ir import Launch, Reg
from gingham.loops.point import Point
from gingham.schedule.gpu import grid
from gingham.schedule.gpu.halves import with_wide_factors
from gingham.schedule.gpu.narrowing import index_dtype
from gingham.schedule.gpu.spec import GPUSpec
from gingham.schedule.positions import Position
from gingham.schedule.transforms import Matrix, over_square, transforms, transposed
from gingham.schedule.winograd_repair import Repair, noise_of

Square = list[list[Mapping[Axis, Index]]]


def transformed(matrix: Matrix, square: Sequence[Expr]) -> list[Expr]:
    """Apply a transform along both sides of a square, which is given row by row."""
    side = len(matrix[0])
    rows = [square[n : n + side] for n in range(0, side**2, side)]
    return list(itertools.chain(*over_square(matrix, rows)))


def given(count: int) -> list[Expr]:
    """Stand-ins for values that are in registers."""
    return [ex.node("total", float32, attr=n) for n in range(count)]


def loads_at(load: Expr, square: Square) -> list[Expr]:
    return [ex.substitute(load, cell) for cell in itertools.chain(*square)]


def stored_transform(matrix: Matrix, loads: Sequence[Expr], axes: tuple[Axis, ...]) -> Kernel:
    """The kernel that stores a transform at each point of `axes`, with its own points outermost."""
    values = transformed(matrix, loads)
    target = Buffer(float32, len(values) * points(axes))
    stores = (
        Store(target, (dense_address(axes) + n * points(axes),), value)
        for n, value in enumerate(values)
    )
    return Kernel(axes, None, tuple(stores))


class Tiles:
    def __init__(self, kernel: Kernel, gpu: GPUSpec) -> None:
        kernel, stencil = with_wide_factors(kernel, gpu), kernel.stencil
        self.kernel, self._gpu, self.matrices = kernel, gpu, transforms(stencil.tile)
        self.image, self.other = (kernel.term.args[n] for n in (stencil.image, 1 - stencil.image))
        blocks = tile_axes(stencil)
        self.axes = (*stencil.batch, *blocks)

        def square(axes: tuple[Axis, Axis], starts: Sequence[Index], count: int) -> Square:
            untapped: dict[Axis, Index] = dict.fromkeys(stencil.taps, 0)
            return [
                [untapped | {axes[0]: starts[0] + i, axes[1]: starts[1] + j} for j in range(count)]
                for i in range(count)
            ]

        corner = [axis.index * stencil.tile for axis in blocks]
        # What a tile reads of the image, where its results are, and a filter's taps.
        self.pixels = square(stencil.places, corner, stencil.tile + TAPS - 1)
        self.places = square(stencil.places, corner, stencil.tile)
        self.taps = square(stencil.taps, [0, 0], TAPS)
        # A square of results is made at each point of `outer`.
        self.outer = (*self.axes, stencil.filter)
        self._within, self._cells, self._last = stencil.places, self.places, self.matrices.result
        if stencil.is_gradient:
            self.outer = (stencil.filter, stencil.channel)
            self._within, self._cells = stencil.taps, self.taps
            self._last = transposed(self.matrices.weight)
        self._spoiled = Buffer(int32, points(self.outer))

    def threads(self, axes: tuple[Axis, ...]) -> tuple[Builder, int, Index]:
        """Give each vector of these axes a thread. Return the builder, lanes and thread count."""
        gpu = self._gpu
        lanes = grid.dividing_lanes(axes[-1].extent, gpu.lanes) if gpu.is_cpu else 1
        count = points(grid.in_vectors(axes, lanes))
        return Builder(index_dtype(self.kernel), grid.group_size(count, gpu)), lanes, count

    def finish(self, builder: Builder, number: Reg, products: list[Reg]) -> None:
        """The last transform and the epilogue, for vector `number` of `outer`.

        A spoiled tile is only marked as that.
        """
        along, lanes = self.outer[-1], products[0].lanes
        position = grid.vector_position(builder, number, self.outer, lanes)
        point, noise = Point(builder, position, along, lanes), noise_of(builder, products)
        places: list[Position] = [
            position | {axis: point.index(cell[axis]) for axis in self._within}
            for cell in itertools.chain(*self._cells)
        ]
        repair = Repair(builder, self.kernel, places[0], along, lanes)
        flag = builder.cast(repair.is_spoiled(noise), int32)
        builder.write(builder.buffer(self._spoiled), number, flag)
        with builder.only_if(builder.op("eq", flag, 0)):
            results = point.values(transformed(self._last, given(len(products))), products)
            wholes = repair.to_wholes(results, noise)
            for place, result, whole in zip(places, results, wholes, strict=True):
                total = repair.to_zero(builder.op("select", repair.counts(), whole, result), noise)
                Point(builder, place, along, lanes).store(self.kernel.stores, total)

    def redone(self) -> Launch:
        """The direct form and the epilogue, for each result of the tiles that were marked."""
        kernel, outer, corner = self.kernel, self.outer, self._cells[0][0]
        within = Axis("down", len(self._cells)), Axis("across", len(self._cells))
        builder, lanes, count = self.threads((*within, *outer))
        flat, threads = grid.global_thread(builder), builder.function.threads
        with builder.only_if(grid.below(builder, flat, count, threads)):
            tile = builder.divmod(flat, builder.size(points(grid.in_vectors(outer, lanes))))[1]
            flag = builder.load(builder.buffer(self._spoiled), tile)
            with builder.only_if(builder.op("ne", flag, 0)):
                position = grid.vector_position(builder, flat, (*within, *outer), lanes)
                for axis, offset in zip(self._within, within, strict=True):
                    position[axis] = Point(builder, position).index(corner[axis] + offset.index)
                total = Repair(builder, kernel, position, outer[-1], lanes).total(position)
                Point(builder, position, outer[-1], lanes).store(kernel.stores, total)
        return builder.finish("winograd redone", ix.ceil_div(count, threads), flops=0)
