"""Winograd's method as four ordinary kernels: two transforms, a batched product, and a third."""

import itertools
from collections.abc import Mapping
from dataclasses import replace

from gingham.graph import expr as ex
from gingham.graph import index as ix
from gingham.graph.dtypes import float32
from gingham.graph.expr import Expr
from gingham.graph.index import Axis, Index
from gingham.graph.kernel import Buffer, Kernel, Reduction, Store, dense_address, points
from gingham.graph.stencils import TAPS, tile_axes
from gingham.schedule.transforms import Matrix, over_square, transforms, transposed

_Square = list[list[Mapping[Axis, Index]]]


def with_winograd(kernel: Kernel) -> list[Kernel]:
    if not (kernel.reduction and (stencil := kernel.reduction.stencil)):
        return [kernel]
    image, other = (kernel.reduction.body.args[n] for n in (stencil.image, 1 - stencil.image))
    size, matrices, grid = stencil.tile, transforms(stencil.tile), tile_axes(stencil)
    side, tiles = size + TAPS - 1, (*stencil.batch, *grid)
    point, tile = Axis("point", side**2), Axis("tile", points(tiles))
    channel, filters = stencil.channel, stencil.filter

    def square(axes: tuple[Axis, Axis], starts: list[Index], count: int) -> _Square:
        untapped: dict[Axis, Index] = dict.fromkeys(stencil.taps, 0)
        return [
            [untapped | {axes[0]: starts[0] + i, axes[1]: starts[1] + j} for j in range(count)]
            for i in range(count)
        ]

    corner = [axis.index * size for axis in grid]
    places, taps = square(stencil.places, corner, size), square(stencil.taps, [0, 0], TAPS)

    def forward(load: Expr, at: _Square, matrix: Matrix, axes: tuple[Axis, ...]) -> Kernel:
        target = Buffer(float32, point.extent * points(axes))
        values = over_square(matrix, [[ex.substitute(load, cell) for cell in row] for row in at])
        stores = (
            Store(target, (dense_address(axes) + n * points(axes),), value)
            for n, value in enumerate(itertools.chain(*values))
        )
        return Kernel(axes, None, tuple(stores))

    first = forward(image, square(stencil.places, corner, side), matrices.image, (*tiles, channel))
    if stencil.is_gradient:
        second = forward(other, places, transposed(matrices.result), (*tiles, filters))
        factors = [(second, (tile, filters)), (first, (tile, channel))]
        axes, step, outer = (filters, channel), tile, (filters, channel)
        cells, matrix = taps, transposed(matrices.weight)
    else:
        second = forward(other, taps, matrices.weight, (channel, filters))
        factors = [(first, (tile, channel)), (second, (channel, filters))]
        axes, step, outer = (tile, filters), channel, (*tiles, filters)  # type: ignore[assignment]
        cells, matrix = places, matrices.result

    left, right = (
        ex.load(maker.stores[0].target, (dense_address((point, *own)),), float32)
        for maker, own in factors
    )
    totals = Buffer(float32, points((point, *axes)))
    reduction = Reduction("add", (step,), left * right, is_contraction=True)
    store = Store(totals, (dense_address((point, *axes)),), reduction.total)
    product = Kernel((point, *axes), reduction, (store,))

    loads = [
        ex.load(totals, (dense_address(outer) + n * points(outer),), float32)
        for n in range(side**2)
    ]
    results = over_square(matrix, [loads[n : n + side] for n in range(0, side**2, side)])
    stores: list[Store] = []
    for cell, result in zip(itertools.chain(*cells), itertools.chain(*results), strict=True):
        moved = Kernel((), None, kernel.stores).with_indices(
            lambda index, cell=cell: ix.substitute(index, cell)  # type: ignore[misc]
        )
        stores += [
            replace(s, value=ex.replaced(s.value, {reduction.total: result})) for s in moved.stores
        ]
    return [first, second, product, Kernel(outer, None, tuple(stores))]
