"""What both passes share: a workgroup's two kinds of product, and its block of scores.

A group owns some rows, which are queries or keys, and meets the others a block at a time. Both
products stage their factors as a matmul does, so local memory does not grow with a head's size.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from gingham.graph import expr as ex
from gingham.graph import index as ix
from gingham.graph.attention import Attention, Terms
from gingham.graph.dtypes import float32, int32
from gingham.graph.expr import Expr, select
from gingham.graph.index import Axis
from gingham.graph.kernel import Kernel, Store
from gingham.loops.builder import Builder, Int
from gingham.loops.functions import softmax_weight
from gingham.loops.ir import MemRef, Reg, Variable
from gingham.loops.point import Point
from gingham.schedule.gpu import grid
from gingham.schedule.gpu.contraction.block import Block
from gingham.schedule.gpu.contraction.factor import Factor
from gingham.schedule.gpu.contraction.staging import PADDING, Share, staged, staged_count
from gingham.schedule.gpu.narrowing import index_dtype
from gingham.schedule.gpu.spec import GPU_LANES, GPUSpec, Tile
from gingham.schedule.positions import Position

DEPTH = 16
# A thread has four rows, and shares each with this many threads.
ROW_THREADS = 16
# A block's results are taken this many columns at a time.
MOST_COLUMNS = ROW_THREADS * GPU_LANES
# The rows that a group may own. It has four threads for each.
OWNED_ROWS = (64, 32, 16, 8, 4)


class Side(NamedTuple):
    """The queries or the keys of a block."""

    axis: Axis
    first: Reg


class Totals(NamedTuple):
    """Some columns of a result, as a vector for each of the thread's rows."""

    first: int
    tile: Tile
    rows: list[Variable]


def _score_tile(rows: int) -> Tile:
    columns = max(rows, ROW_THREADS)
    return Tile(rows, columns, DEPTH, GPU_LANES, columns // ROW_THREADS)


def _local_counts(tile: Tile) -> list[int]:
    """The elements of both factors of the scores, of a result's factor, and of the scores."""
    of_result = (MOST_COLUMNS + PADDING) * DEPTH
    of_scores = (tile.rows + PADDING) * tile.columns
    return [staged_count(tile.rows, DEPTH), staged_count(tile.columns, DEPTH), of_result, of_scores]


def _choose_tile(roles: Attention, gpu: GPUSpec) -> Tile:
    # A length that varies may grow, and keeps its plan.
    lengths = (axis.extent for axis in (roles.query, roles.key))
    longest = max(length if isinstance(length, int) else OWNED_ROWS[0] for length in lengths)
    # The gradient holds two kinds of score, and two results beside them.
    most_scores = max(gpu.most_totals, 32) // (4 if roles.is_gradient else 2)
    return next(
        tile
        for tile in map(_score_tile, OWNED_ROWS)
        if tile.threads <= gpu.threads
        and tile.thread_rows * tile.thread_columns <= most_scores
        and sum(_local_counts(tile)) * float32.size < gpu.local_bytes
        and tile.rows // 2 < max(longest, ROW_THREADS)
    )


class _Scores:
    """A block of scores in local memory, as the first factor of a product."""

    steps_together = 1

    def __init__(self, builder: Builder, memory: MemRef, share: Share) -> None:
        self._builder, self._memory, self._share = builder, memory, share

    def fetch(self) -> None:
        """They are there already."""

    def share(self, first_step: Reg) -> None:
        self._line = self._builder.sub(first_step, self._share.first_step)
        self._vectors: dict[int, Reg] = {}

    def element(self, step: int, own: int) -> Reg:
        builder, pitch = self._builder, self._share.size + PADDING
        if step not in self._vectors:
            first = builder.mul(self._line, pitch), builder.mul(self._share.slot, GPU_LANES)
            index = builder.add(*first, step * pitch)
            self._vectors[step] = builder.load(self._memory, index, GPU_LANES)
        return builder.extract(self._vectors[step], own)


class Blocks:
    """Emits one workgroup. A thread holds a vector of scores for each of its rows."""

    def __init__(self, kernel: Kernel, gpu: GPUSpec) -> None:
        self.roles, self.terms, self._gpu = kernel.attention, Terms(*kernel.term.args), gpu
        self._stores = kernel.stores
        tile = self.tile = _choose_tile(self.roles, gpu)
        builder = self.builder = Builder(index_dtype(kernel), tile.threads)
        self._left, self._right, self._summed, self._scores = (
            builder.local(float32, count) for count in _local_counts(tile)
        )
        # The task's place on the heads, and then on the member.
        self.position: Position = {}

    @property
    def _block(self) -> Block:
        return Block(self.builder, self.tile)

    def stores_of(self, *numbers: int) -> tuple[Store, ...]:
        """The stores of the results with these numbers."""
        return tuple(
            store
            for store in self._stores
            if any(node.op == "total" and node.attr in numbers for node in ex.walk([store.value]))
        )

    def blocks_of(self, axis: Axis) -> Axis:
        return Axis("block", ix.ceil_div(axis.extent, self.tile.rows))

    def met(self, own: Side) -> Iterator[Side]:
        """Emit the loop over the other side's blocks, without those that a causal mask hides."""
        builder, roles = self.builder, self.roles
        other = roles.key if own.axis is roles.query else roles.query
        start: Int = 0
        stop = builder.size(other.extent)
        if roles.is_causal and other is roles.key:
            stop = builder.op("min", stop, builder.add(own.first, self.tile.rows))
        elif roles.is_causal:
            start = builder.round_down(own.first, self.tile.columns)
        for first in builder.loop(start, stop, self.tile.columns, is_rolled=True):
            with builder.afresh(first):
                yield Side(other, first)

    def products(self, own: Side, other: Side, pair: Sequence[Expr], along: Axis) -> list[Reg]:
        """The block's dot products. `pair` has a term of the queries and one of the keys."""
        builder, start = self.builder, self.builder.const(0)
        left, right = (
            staged(builder, Factor(term, (side.axis,)), (along,), share, self._gpu, memory)
            for term, side, share, memory in zip(
                pair if own.axis is self.roles.query else pair[::-1],
                (own, other),
                self._block.shares(self.position, own.first, other.first, start),
                (self._left, self._right),
                strict=True,
            )
        )
        totals = self._block.multiply(left, right, start, builder.size(along.extent), float32)
        return list(map(builder.read, totals))

    def score(self, product: Expr) -> Expr:
        roles, found = self.roles, product * self.terms.scale
        if not self.terms.bias.is_const(0):
            found = found + self.terms.bias
        is_ahead = ex.from_index(roles.key.index, int32) > ex.from_index(roles.query.index, int32)
        return select(is_ahead, -math.inf, found) if roles.is_causal else found

    def exp(self, x: Reg) -> Reg:
        point = Point(self.builder, {}, lanes=x.lanes)
        return point.values([softmax_weight(operand(0))], [x])[0]

    def _pieces(self, own: Side, other: Side, row: Int) -> Iterator[tuple[range, Point, Reg, Reg]]:
        """The parts of a row's vector that lie whole inside or outside the scores.

        Each has its lanes, a point that exists, and the conditions that its row and columns do.
        """
        builder, block = self.builder, self._block
        width = grid.dividing_lanes(other.axis.extent, block.lanes)

        def place(side: Side, offset: Reg, size: int, width: int) -> tuple[Reg, Reg]:
            at = builder.add(side.first, offset)
            exists = grid.below(builder, at, side.axis.extent, size)
            if exists.op != "const":
                at = builder.op("min", at, builder.size(side.axis.extent - width))
            return at, exists

        at_row, has_row = place(own, block.row(row), self.tile.rows, 1)
        for lane in range(0, block.lanes, width):
            offset = builder.add(block.column(0), lane)
            column, has_column = place(other, offset, self.tile.columns, width)
            position = self.position | {own.axis: at_row, other.axis: column}
            point = Point(builder, position, other.axis, width)
            yield range(lane, lane + width), point, has_row, has_column

    def _lanes(self, vector: Reg, lanes: range) -> Reg:
        if vector.lanes == len(lanes):
            return vector
        return self.builder.vector([self.builder.extract(vector, lane) for lane in lanes])

    def evaluate(
        self, own: Side, other: Side, row: Int, formula: Expr, *operands: Reg, past: float = 0
    ) -> Reg:
        """A formula of `operand`s at a row's scores, and `past` beyond the last."""
        builder, elements = self.builder, []
        for lanes, point, _, exists in self._pieces(own, other, row):
            (found,) = point.values([formula], [self._lanes(x, lanes) for x in operands])
            if exists.op != "const":
                found = builder.op("select", exists, found, builder.const(past, float32))
            elements += [builder.extract(found, lane) for lane in range(len(lanes))]
        return found if found.lanes == len(elements) else builder.vector(elements)

    def by_rows(
        self, change: Callable[[Reg, Reg, Reg], tuple[Reg, Reg]], *both: list[Reg]
    ) -> list[list[Reg]]:
        """Change two values of each row, in a loop: all rows at once would spill registers."""
        builder = self.builder
        held = [[builder.variable(value) for value in rows] for rows in both]
        for row in builder.loop(0, GPU_LANES, is_rolled=True):
            first, second = (builder.take_first(rows)[0] for rows in held)
            for rows, changed in zip(held, change(row, first, second), strict=True):
                builder.assign(rows[-1], changed)
        return [[builder.read(x) for x in rows] for rows in held]

    def store_scores(self, own: Side, other: Side, number: int, scores: list[Reg]) -> None:
        for row, vector in enumerate(scores) if (stores := self.stores_of(number)) else ():
            for lanes, point, *exists in self._pieces(own, other, row):
                with self.builder.only_if(self.builder.all(exists)):
                    point.store(stores, {number: self._lanes(vector, lanes)})

    def across_rows(self, values: list[Reg]) -> Iterator[Reg]:
        """Yield the `values` of each thread that shares this one's rows, with a lane a row."""
        builder, block = self.builder, self._block
        first = builder.mul(block.row_slot, GPU_LANES)
        line = builder.mul(block.column_slot, self.tile.rows + PADDING)
        builder.write(self._left, builder.add(line, first), builder.vector(values))
        builder.barrier()
        for slot in range(ROW_THREADS):
            index = builder.add(first, slot * (self.tile.rows + PADDING))
            yield builder.load(self._left, index, GPU_LANES)

    def zeros(self, along: Axis) -> list[Totals]:
        """The totals of a result whose rows run `along` this axis."""
        builder, found = self.builder, []
        for first in range(0, int(along.extent), MOST_COLUMNS):
            lanes = next((n for n in (1, 2) if along.extent <= first + n * ROW_THREADS), GPU_LANES)
            tile = Tile(self.tile.rows, lanes * ROW_THREADS, DEPTH, GPU_LANES, lanes)
            zero = builder.const(0, float32, lanes)
            found.append(Totals(first, tile, [builder.variable(zero) for _ in range(GPU_LANES)]))
        return found

    def accumulate(
        self,
        results: list[Totals],
        scores: list[Reg],
        other: Side,
        factor: Factor,
        decays: Sequence[Reg] = (),
    ) -> None:
        """Scale the totals by `decays`, and add `scores` times the block's rows of `factor`."""
        builder, block, tile = self.builder, self._block, self.tile
        for lane in range(block.lanes if results else 0):
            line = builder.mul(builder.add(block.column(0), lane), tile.rows + PADDING)
            column = builder.vector([builder.extract(row, lane) for row in scores])
            builder.write(self._scores, builder.add(line, block.row(0)), column)
        end = builder.size(other.axis.extent)
        stop = builder.op("min", builder.add(other.first, tile.columns), end)
        for first, own_tile, totals in results:
            own_block = Block(builder, own_tile)
            corner = builder.const(0), builder.const(first)
            of_rows, of_columns = own_block.shares(self.position, *corner, other.first)
            left = _Scores(builder, self._scores, of_rows)
            right = staged(builder, factor, (other.axis,), of_columns, self._gpu, self._summed)
            # A block's sum starts from zero, so rounding grows only with the number of blocks.
            parts = own_block.multiply(left, right, other.first, stop, float32)
            for row, (total, part) in enumerate(zip(totals, parts, strict=True)):
                earlier = builder.read(total)
                earlier = builder.mul(earlier, decays[row]) if decays else earlier
                builder.assign(total, builder.op("add", earlier, builder.read(part)))

    def each_row(self, own: Side) -> Iterator[tuple[int, Position]]:
        """Emit a branch for each of the thread's rows, which is taken if it exists."""
        builder = self.builder
        for row in range(GPU_LANES):
            at = builder.add(own.first, self._block.row(row))
            with builder.only_if(grid.below(builder, at, own.axis.extent, self.tile.rows)):
                yield row, self.position | {own.axis: at}

    @property
    def leads_rows(self) -> Reg:
        """The condition that the thread is the first of those which share its rows."""
        return self.builder.op("eq", self._block.column_slot, 0)

    def store(
        self, own: Side, number: int, along: Axis, results: list[Totals], scales: Sequence[Reg]
    ) -> None:
        """Store a result, each row times its scale."""
        builder, stores = self.builder, self.stores_of(number)
        for row, position in self.each_row(own) if results else ():
            for first, tile, totals in results:
                block = Block(builder, tile)
                vector = builder.mul(builder.read(totals[row]), scales[row])
                width = grid.dividing_lanes(along.extent, block.lanes)
                for lane in range(0, block.lanes, width):
                    column = builder.add(block.column(0), first + lane)
                    exists = grid.below(builder, column, along.extent, first + tile.columns)
                    piece = self._lanes(vector, range(lane, lane + width))
                    with builder.only_if(exists):
                        point = Point(builder, position | {along: column}, along, width)
                        point.store(stores, {number: piece})


def operand(number: int) -> Expr:
    return ex.node("total", float32, attr=number)
