"""Five kernels: two transforms, a batched product, a third transform, and a repair."""

from gingham.graph import expr as ex
from gingham.graph import index as ix
from gingham.graph.dtypes import float32
from gingham.graph.index import Axis
from gingham.graph.kernel import Buffer, Kernel, Reduction, Store, dense_address, points
from gingham.loops.ir import Launch
from gingham.loops.point import Point
from gingham.schedule.gpu import grid
from gingham.schedule.gpu.spec import GPUSpec
from gingham.schedule.gpu.winograd.tiles import Tiles, loads_at, stored_transform
from gingham.schedule.transforms import transposed


def through_memory(kernel: Kernel, gpu: GPUSpec) -> list[Launch | Kernel]:
    tiles, channel, filters = Tiles(kernel, gpu), kernel.stencil.channel, kernel.stencil.filter
    point, tile = Axis("point", len(tiles.pixels) ** 2), Axis("tile", points(tiles.axes))
    pixels = loads_at(tiles.image, tiles.pixels)
    first = stored_transform(tiles.matrices.image, pixels, (*tiles.axes, channel))
    if kernel.stencil.is_gradient:
        matrix, loads = transposed(tiles.matrices.result), loads_at(tiles.other, tiles.places)
        second = stored_transform(matrix, loads, (*tiles.axes, filters))
        factors = [(second, (tile, filters)), (first, (tile, channel))]
        axes, step = (filters, channel), tile
    else:
        loads = loads_at(tiles.other, tiles.taps)
        second = stored_transform(tiles.matrices.weight, loads, (channel, filters))
        factors = [(first, (tile, channel)), (second, (channel, filters))]
        axes, step = (tile, filters), channel

    left, right = (
        ex.load(maker.stores[0].target, (dense_address((point, *own)),), float32)
        for maker, own in factors
    )
    totals = Buffer(float32, points((point, *axes)))
    reduction = Reduction("add", (step,), left * right, is_contraction=True)
    store = Store(totals, (dense_address((point, *axes)),), reduction.total)
    product = Kernel((point, *axes), reduction, (store,))
    return [first, second, product, _results(tiles, totals), tiles.redone()]


def _results(tiles: Tiles, totals: Buffer) -> Launch:
    builder, lanes, count = tiles.threads(tiles.outer)
    flat, threads = grid.global_thread(builder), builder.function.threads
    addresses = (
        dense_address(tiles.outer) + n * points(tiles.outer) for n in range(len(tiles.pixels) ** 2)
    )
    with builder.only_if(grid.below(builder, flat, count, threads)):
        position = grid.vector_position(builder, flat, tiles.outer, lanes)
        point = Point(builder, position, tiles.outer[-1], lanes)
        tiles.finish(builder, flat, point.values(ex.load(totals, (x,), float32) for x in addresses))
    return builder.finish("winograd results", ix.ceil_div(count, threads), flops=0)
