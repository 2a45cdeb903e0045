"""Products with quantized weights, in integers.

Turning each code into a float would cost more than reading it from memory. Instead each block of
the other factor is scaled to 16-bit integers, which moves a result by about 1e-5 of its scale. One
instruction then multiplies two codes in each lane, and the scales are applied once a block.
"""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial, reduce
from typing import NamedTuple

from gingham.graph import expr as ex
from gingham.graph import index as ix
from gingham.graph.dtypes import float32, int32
from gingham.graph.expr import Expr
from gingham.graph.index import Axis
from gingham.graph.kernel import Buffer, Kernel, axes_in, dense_address, main_load, points
from gingham.graph.quantized import PANEL, QuantizedProduct
from gingham.loops.builder import Builder, Int
from gingham.loops.ir import Launch, MemRef, Reg, size_label
from gingham.loops.point import Point
from gingham.schedule.cpu.spec import CPUSpec
from gingham.schedule.positions import Position, unflatten
from gingham.schedule.spans import block_span

LARGEST = 32767
# Smaller blocks count as this large, so that their scale has a reciprocal.
LEAST_PEAK = 1e-33
BLOCKS_PER_TASK = 32
# A panel is read once for this many rows.
ROWS_PER_TASK = 64
# With more than one tile of rows, this many inputs of a panel are unpacked at a time for them all.
UNPACKED_INPUTS = 64
# With one row, this many sums hide the latency of a product.
LONE_ROW_VECTORS = 4
# Against the hardware's prefetcher alone, asking 24 KiB ahead reads 40% faster on a Zen 4.
# With a third of that, 5 bits lose a fifth.
ELEMENTS_AHEAD = 6144
LINE_BYTES = 64
# The low four bits of each byte, and what repeats a number in both halves of a word.
NIBBLES, BOTH = 0x0F0F0F0F, 0x10001


@dataclass(frozen=True)
class _Operand:
    """The first factor as integers, by block and then by row."""

    # The axes that choose an expert, and those that only this factor has.
    groups: list[Axis]
    rows: list[Axis]
    # Elements `n` and `n + half` of a word's worth, as the two halves of a word hold their codes.
    pairs: Buffer
    # What an integer stands for.
    units: Buffer
    # The sum of a block's integers, times the code that stands for zero, negated.
    starts: Buffer


class _Weights(NamedTuple):
    """One block of some vectors of outputs."""

    # Each pair of inputs' number, and its codes in each vector.
    pairs: Iterator[tuple[int, list[Reg]]]
    # Gives each vector's scale, and then any offset.
    scales: Callable[[], list[list[Reg]]]


def schedule_quantized(kernel: Kernel, cpu: CPUSpec) -> list[Launch]:
    assert kernel.reduction
    product = QuantizedProduct.of(kernel.reduction)
    shared = axes_in(main_load(factor)[1] for factor in (product.code, product.scale))
    own = axes_in(ex.indices_in([product.x]))
    groups = [axis for axis in kernel.axes[:-1] if axis in shared and axis in own]
    rows = [axis for axis in kernel.axes[:-1] if axis not in shared]
    count = points([*groups, *rows, product.block_axis])
    pairs = Buffer(int32, count * product.packing.block // 2)
    operand = _Operand(groups, rows, pairs, Buffer(float32, count), Buffer(int32, count))
    return [_to_integers(product, operand), _IntegerProduct(kernel, product, operand, cpu).launch()]


def _to_integers(product: QuantizedProduct, operand: _Operand) -> Launch:
    builder, count, slots = Builder(), operand.units.numel, int(product.slot_axis.extent)
    own = block_span(builder, builder.task(), BLOCKS_PER_TASK, count)
    for number in builder.loop(own.start, own.stop):
        position = unflatten(builder, number, [*operand.groups, product.block_axis, *operand.rows])
        starts = (
            {product.word_axis: n, product.slot_axis: 0} for n in range(product.packing.low_words)
        )
        places = (Point(builder, position | at, product.slot_axis, slots) for at in starts)
        words = [point.values([product.x])[0] for point in places]
        sizes = reduce(partial(builder.op, "max"), [builder.op("abs", word) for word in words])
        peak = builder.op(
            "max", builder.fold_lanes("max", sizes), builder.const(LEAST_PEAK, float32)
        )
        factor = builder.op("div", LARGEST, peak)
        integers = [builder.cast(builder.op("round", builder.mul(x, factor)), int32) for x in words]
        for n, word in enumerate(integers):
            low = builder.shuffle(word, word, range(slots // 2))
            high = builder.shuffle(word, word, range(slots // 2, slots))
            pairs = builder.op("or", builder.op("and", low, 0xFFFF), builder.op("shl", high, 16))
            place = builder.add(builder.mul(number, product.packing.block // 2), n * slots // 2)
            builder.write(builder.buffer(operand.pairs), place, pairs)
        total = builder.fold_lanes("add", reduce(partial(builder.op, "add"), integers))
        start = builder.mul(total, -product.packing.middle)
        builder.write(builder.buffer(operand.starts), number, start)
        # An infinity leaves integers of no meaning, so it must give NaN and not just any infinity.
        unit = builder.op("add", builder.op("div", peak, LARGEST), builder.sub(peak, peak))
        builder.write(builder.buffer(operand.units), number, unit)
    return builder.finish("to integers", ix.ceil_div(count, BLOCKS_PER_TASK), flops=0)


class _IntegerProduct:
    def __init__(
        self, kernel: Kernel, product: QuantizedProduct, operand: _Operand, cpu: CPUSpec
    ) -> None:
        self._kernel, self._product, self._operand = kernel, product, operand
        self._builder, self._lanes = Builder(), cpu.lanes(int32)
        self._lane, self._rows = kernel.axes[-1], points(operand.rows)
        # The codes and their shifted copies take a third of the registers.
        self._height = cpu.accumulators * 2 // 3 // cpu.tile_vectors
        if isinstance(self._rows, int):
            self._height = min(self._height, self._rows)
        self._is_one_tile = self._height == self._rows
        self._share = (
            self._height if self._is_one_tile else ROWS_PER_TASK // self._height * self._height
        )
        self._width = self._lanes * (LONE_ROW_VECTORS if self._rows == 1 else cpu.tile_vectors)
        self._totals = self._builder.local(float32, self._share * PANEL)
        self._numbers = [x for x in (product.scale, product.offset) if x is not None]

    def launch(self) -> Launch:
        builder, kernel = self._builder, self._kernel
        band = Axis("band", ix.ceil_div(self._rows, self._share))
        grid = [*(axis for axis in kernel.axes[:-1] if axis not in self._operand.rows), band]
        position = unflatten(builder, builder.task(), grid)
        own = block_span(builder, position[band], self._share, self._rows)
        for place in builder.loop(0, self._share * PANEL, self._lanes):
            builder.write(self._totals, place, builder.const(0, float32, self._lanes))
        if self._is_one_tile:
            for block in builder.loop(0, builder.size(self._product.block_axis.extent)):
                for left in builder.loop(0, PANEL, self._width):
                    self._add(position, 0, 0, block, left, self._decoded(position, block, left))
        else:
            self._multiply_unpacked(position, own.start, own.stop)
        for row in builder.loop(own.start, own.stop):
            here = position | unflatten(builder, row, self._operand.rows)
            first = builder.mul(builder.sub(row, own.start), PANEL)
            for lane in builder.loop(0, PANEL, self._lanes):
                total = builder.load(self._totals, builder.add(first, lane), self._lanes)
                self._at(here | {self._lane: lane}).store(kernel.stores, total)
        sizes = (self._rows, points(kernel.steps), points(grid[:-1]) * PANEL)
        label = f"quantized{self._product.packing.bits} {size_label(sizes)}"
        return builder.finish(label, points(grid), 2 * ix.product(sizes))

    def _multiply_unpacked(self, position: Position, start: Int, stop: Int) -> None:
        builder, block_size = self._builder, self._product.packing.block
        count, blocks = UNPACKED_INPUTS // block_size, builder.size(self._product.block_axis.extent)
        heights = block_size // 2, len(self._numbers)
        memories = (
            builder.local(int32, count * heights[0] * PANEL),
            builder.local(float32, count * heights[1] * PANEL),
        )

        def places(kind: int, block: Reg, left: Int, line: int) -> list[tuple[MemRef, Reg]]:
            first = builder.add(builder.mul(block, heights[kind] * PANEL), left, line * PANEL)
            return [
                (memories[kind], builder.add(first, n)) for n in range(0, self._width, self._lanes)
            ]

        def lines(kind: int, block: Reg, left: Int) -> Iterator[list[Reg]]:
            for line in range(heights[kind]):
                yield [builder.load(*at, self._lanes) for at in places(kind, block, left, line)]

        for first in builder.loop(0, blocks, count):
            length = builder.op("min", builder.sub(blocks, first), count)
            for block in builder.loop(0, length):
                for left in builder.loop(0, PANEL, self._width):
                    weights = self._decoded(position, builder.add(first, block), left)
                    for kind, found in enumerate((weights.pairs, enumerate(weights.scales()))):
                        for line, values in found:
                            for at, value in zip(
                                places(kind, block, left, line), values, strict=True
                            ):
                                builder.write(*at, value)
            for top in builder.loop(start, stop, self._height):
                for left in builder.loop(0, PANEL, self._width):
                    for block in builder.loop(0, length):
                        weights = _Weights(
                            enumerate(lines(0, block, left)), partial(list, lines(1, block, left))
                        )
                        self._add(position, start, top, builder.add(first, block), left, weights)

    def _decoded(self, position: Position, block: Reg, left: Int) -> _Weights:
        builder, product, packing = self._builder, self._product, self._product.packing
        columns = (builder.add(left, n) for n in range(0, self._width, self._lanes))
        vectors = [position | {product.block_axis: block, self._lane: n} for n in columns]

        def loaded(load: Expr, word: int) -> list[Reg]:
            places = [at | {product.word_axis: word} for at in vectors]
            self._prefetch(load, places)
            return [self._at(at).values([load])[0] for at in places]

        def shifted(x: Reg, shift: int) -> Reg:
            return builder.op("shr" if shift > 0 else "shl", x, abs(shift)) if shift else x

        def in_bytes(low: Reg, high: Reg, word: int, slot: int) -> Reg:
            """Four codes, one in the low bits of each byte."""
            if not packing.high_bits:
                return shifted(low, 4 * slot)
            rest = builder.op(
                "and", shifted(high, int(packing.high_shift(word, slot)) - 4), ~NIBBLES
            )
            return builder.op("or", builder.op("and", shifted(low, 4 * slot), NIBBLES), rest)

        def pairs() -> Iterator[tuple[int, list[Reg]]]:
            highs = loaded(product.words[-1], 0) if packing.high_bits else []
            per_byte, mask = packing.slots // 4, ((1 << packing.bits) - 1) * BOTH
            for word in range(packing.low_words):
                lows = loaded(product.words[0], word)
                for slot, byte in itertools.product(range(per_byte), range(2)):
                    codes = (
                        in_bytes(*both, word, slot)
                        for both in zip(lows, highs or lows, strict=True)
                    )
                    number = (2 * word + byte) * per_byte + slot
                    yield number, [builder.op("and", shifted(x, 8 * byte), mask) for x in codes]

        def scales() -> list[list[Reg]]:
            self._prefetch(product.scale, vectors)
            return [[self._at(at).values([x])[0] for at in vectors] for x in self._numbers]

        return _Weights(pairs(), scales)

    def _add(
        self, position: Position, start: Int, top: Int, block: Reg, left: Int, weights: _Weights
    ) -> None:
        """Add one block's products to the totals of a tile. Rows past the edge repeat the last."""
        builder, operand, packing = self._builder, self._operand, self._product.packing
        row = Axis("row", self._rows)
        address = dense_address([*operand.groups, self._product.block_axis, row])
        last, here = builder.size(self._rows - 1), position | {self._product.block_axis: block}
        rows = [builder.op("min", builder.add(top, n), last) for n in range(self._height)]
        numbers = [Point(builder, here | {row: at}).index(address) for at in rows]
        starts = [self._element(operand.starts, number) for number in numbers]
        sums = [[first] * (self._width // self._lanes) for first in starts]
        for pair, codes in weights.pairs:
            for number, line in zip(numbers, sums, strict=True):
                factor = self._element(
                    operand.pairs, builder.add(builder.mul(number, packing.block // 2), pair)
                )
                line[:] = [
                    builder.op("dot2", factor, *both) for both in zip(codes, line, strict=True)
                ]
        scales, *offsets = weights.scales()
        for n, (number, line) in enumerate(zip(numbers, sums, strict=True)):
            unit, first = (
                self._element(operand.units, number),
                builder.mul(builder.sub(top, start), PANEL),
            )
            for vector, (found, scale) in enumerate(zip(line, scales, strict=True)):
                term = builder.mul(builder.cast(found, float32), scale)
                if offsets:
                    size = builder.const(-1 / packing.middle, float32)
                    whole = builder.mul(builder.cast(starts[n], float32), size)
                    term = builder.op("fma", whole, offsets[0][vector], term)
                place = builder.add(first, left, n * PANEL + vector * self._lanes)
                total = builder.load(self._totals, place, self._lanes)
                builder.write(self._totals, place, builder.op("fma", term, unit, total))

    def _prefetch(self, factor: Expr, vectors: list[Position]) -> None:
        builder, (buffer, address) = self._builder, main_load(factor)
        for at in vectors[:: LINE_BYTES // buffer.dtype.size // self._lanes]:
            builder.prefetch(builder.buffer(buffer), self._at(at).index(address + ELEMENTS_AHEAD))

    def _at(self, position: Position) -> Point:
        return Point(self._builder, position, self._lane, self._lanes)

    def _element(self, buffer: Buffer, index: Int) -> Reg:
        builder = self._builder
        return builder.splat(builder.load(builder.buffer(buffer), index), self._lanes)
