"""Finds the contractions that are passes of a 3x3 convolution, for Winograd's method."""

import itertools
from dataclasses import replace

from gingham.graph import expr as ex
from gingham.graph import index as ix
from gingham.graph.dtypes import float32
from gingham.graph.index import Axis, Index
from gingham.graph.kernel import Buffer, Kernel, Stencil, points
from gingham.graph.limits import Limits

TAPS = 3
TILE_SIZES = (2, 4)
# What the transforms cost for each point of a tile, in multiply-adds: of an image's channel, and
# of a filter, which is also transposed.
IMAGE_COST = 14
FILTER_COST = 7
# The direct method must cost this many times as much, since its tiles are the more efficient.
LEAST_GAIN = 1.3
# The fused form takes this many tiles and filters in a workgroup, and channels in a turn.
FUSED_BLOCK = 32
FUSED_DEPTH = 8
MOST_STORED_BYTES = 128 << 20
MOST_EPILOGUE_NODES = 64
# One thread redoes a result. With its outer loop, this is within the 65,535 turns of lavapipe.
MOST_REDONE_STEPS = 1 << 15


def find_stencil(kernel: Kernel, addresses: list[Index], limits: Limits) -> Stencil | None:
    """Recognise a 3x3 convolution worth transforming, from its two factors' `addresses`."""
    if kernel.term.dtype is not float32 or not all(map(ix.is_affine, addresses)):
        return None
    if all(factor.dtype in limits.matrix_factors for factor in kernel.term.args):
        return None
    found = (
        stencil
        for image, is_gradient in itertools.product((0, 1), (False, True))
        if (stencil := _roles(kernel, addresses, image, is_gradient, limits))
    )
    return min(found, key=_cost, default=None)


def _roles(
    kernel: Kernel, addresses: list[Index], image: int, is_gradient: bool, limits: Limits
) -> Stencil | None:
    strides = {a: ix.stride_along(addresses[image], a) for a in ix.axes_of(addresses[image])}
    places, taps = kernel.axes, kernel.steps
    if is_gradient:
        places, taps = taps, places
    pairs = [
        (place, tap)
        for place, tap in itertools.product(places, taps)
        if tap.extent == TAPS and place in strides and strides[place] == strides.get(tap)
    ]
    paired = {axis for pair in pairs for axis in pair}
    filters = [axis for axis in kernel.axes if axis not in strides]
    batch = tuple(axis for axis in places if axis in strides and axis not in paired)
    channels = [axis for axis in taps if axis in strides and axis not in paired]
    if (len(pairs), len(paired), len(filters), len(channels)) != (2, 4, 1, 1):
        return None
    (row, row_tap), (column, column_tap) = sorted(
        pairs, key=lambda pair: -abs(ix.hint(strides[pair[0]] or 0))
    )
    others = {
        *filters,
        *((*batch, row, column) if is_gradient else (*channels, row_tap, column_tap)),
    }
    if ix.axes_of(addresses[1 - image]) != others or len(kernel.all_axes) != 6 + len(batch):
        return None
    widths = channels[0].extent, filters[0].extent
    if not all(isinstance(width, int) for width in widths):
        return None
    axes = (row, column), (row_tap, column_tap), channels[0], filters[0]
    options = [Stencil(image, is_gradient, batch, *axes, tile) for tile in TILE_SIZES]
    fused = replace(options[0], is_fused=True)
    if min(map(int, widths)) < limits.winograd_channels:
        options = []
    if _can_be_fused(fused, limits):
        options.append(fused)
    if limits.stores_transforms:
        options = [stencil for stencil in options if _can_be_stored(stencil, kernel, limits)]

    def cost(stencil: Stencil) -> int:
        return _cost(stencil) + _stored_bytes(stencil) * limits.flops_per_byte

    best = min(options, key=cost, default=None)
    is_quicker = best and LEAST_GAIN * cost(best) <= ix.hint(points(kernel.all_axes))
    return best if is_quicker else None


def _can_be_fused(stencil: Stencil, limits: Limits) -> bool:
    tiles = ix.hint(points((*stencil.batch, *tile_axes(stencil))))
    channels, filters = int(stencil.channel.extent), int(stencil.filter.extent)
    return (
        limits.fused_winograd_work is not None
        and not stencil.is_gradient
        and (channels % FUSED_DEPTH, filters % FUSED_BLOCK) == (0, 0)
        and tiles * filters >= limits.fused_winograd_work
    )


def _can_be_stored(stencil: Stencil, kernel: Kernel, limits: Limits) -> bool:
    """True if the tiles cover the result exactly, and each transformed array fits in a page."""
    tiles = ix.hint(points((*stencil.batch, *tile_axes(stencil))))
    sizes = sorted([tiles, ix.hint(stencil.channel.extent), ix.hint(stencil.filter.extent)])
    largest = sizes[1] * sizes[2]
    if stencil.is_fused:
        largest = ix.hint(points((stencil.channel, stencil.filter)))
    nbytes = (stencil.tile + TAPS - 1) ** 2 * largest * float32.size
    is_whole = all(place.extent % stencil.tile == 0 for place in stencil.places)
    # The epilogue is compiled once for every place of a tile.
    is_small = len(ex.walk(kernel.expressions)) <= MOST_EPILOGUE_NODES
    # The last transform also binds the products, and a flag for each tile that must be redone.
    arrays = {array.buffer for array, _ in kernel.reads() + kernel.writes()}
    fits = limits.admits([*arrays, Buffer(float32, 1), Buffer(float32, 1)])
    is_short = points(kernel.steps) <= MOST_REDONE_STEPS
    return (
        is_whole
        and is_small
        and fits
        and is_short
        and nbytes <= min(limits.page_bytes, MOST_STORED_BYTES)
    )


def tile_axes(stencil: Stencil) -> tuple[Axis, Axis]:
    down, across = (
        Axis(f"{place.name}.tile", ix.ceil_div(place.extent, stencil.tile))
        for place in stencil.places
    )
    return down, across


def _cost(stencil: Stencil) -> int:
    tiles = ix.hint(points((*stencil.batch, *tile_axes(stencil))))
    channels, filters = ix.hint(stencil.channel.extent), ix.hint(stencil.filter.extent)
    each = (tiles + FILTER_COST) * channels * filters + IMAGE_COST * tiles * (channels + filters)
    return (stencil.tile + TAPS - 1) ** 2 * each


def _stored_bytes(stencil: Stencil) -> int:
    """The transformed arrays. Each byte is moved twice, and a multiply-add is two flops."""
    tiles = ix.hint(points((*stencil.batch, *tile_axes(stencil))))
    channels, filters = ix.hint(stencil.channel.extent), ix.hint(stencil.filter.extent)
    each = tiles * (channels + filters) * (not stencil.is_fused) + channels * filters
    return (stencil.tile + TAPS - 1) ** 2 * each * float32.size
