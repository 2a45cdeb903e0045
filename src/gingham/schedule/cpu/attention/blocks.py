"""What both passes share: the walk over blocks of keys and strips of queries, and the scores."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from gingham.graph import expr as ex
from gingham.graph import index as ix
from gingham.graph.attention import Terms
from gingham.graph.dtypes import int32
from gingham.graph.expr import Expr, select
from gingham.graph.index import Axis
from gingham.graph.kernel import Kernel, points
from gingham.loops.builder import Builder, Int
from gingham.loops.functions import softmax_weight
from gingham.loops.ir import Reg
from gingham.loops.point import Point
from gingham.schedule.cpu.attention.matrices import Matrices, Matrix, Reader
from gingham.schedule.cpu.spec import CPUSpec
from gingham.schedule.positions import Position, round_up
from gingham.schedule.spans import Span, even_share

# A strip's scores for a block of keys stay in the level 1 cache.
STRIP = 32
BLOCK_KEYS = 96
# A block of queries shares each copy of keys and values. Its own copies stay in level 2.
QUERY_BLOCK_BYTES = 64 << 10


class Run(NamedTuple):
    """Consecutive queries or keys."""

    first: Reg
    length: Reg


class Pair(NamedTuple):
    """A strip of queries, `offset` into its block, and the keys of a block that it may see."""

    offset: Reg
    queries: Run
    keys: Run


class Blocks:
    """Emits one task. Scores lie transposed, so a softmax never combines a vector's lanes."""

    def __init__(self, kernel: Kernel, cpu: CPUSpec, may_skip: bool = True) -> None:
        self.roles, self.terms = kernel.attention, Terms(*kernel.term.args)
        self.builder, self.dtype = Builder(), kernel.term.dtype
        self.hidden = self.builder.const(-math.inf, self.dtype)
        self.matrices = Matrices(self.builder, self.dtype, cpu)
        self.depth, self.width = int(self.roles.depth.extent), int(self.roles.width.extent)
        self.block_keys = round_up(
            BLOCK_KEYS, math.lcm(self.matrices.tile_rows, self.matrices.lanes)
        )
        rows, heads = ix.hint(self.roles.query.extent), ix.hint(points(self.roles.axes[:-4]))
        most = QUERY_BLOCK_BYTES // self.dtype.size // max(self.depth, self.width)
        self.block_queries = even_share(rows, min(most, rows * heads // (4 * cpu.threads)), STRIP)
        self.query_blocks = Axis("block", ix.ceil_div(self.roles.query.extent, self.block_queries))
        # The task's place on the heads, and then on the member.
        self.position: Position = {}
        self.keys = self.matrices.new(self.block_keys, self.depth)
        self.values = self.matrices.new(self.block_keys, self.width)
        self.scores = self.matrices.new(self.block_keys, STRIP)
        self._has_bias, self._may_skip = not self.terms.bias.is_const(0), may_skip

    def operand(self, number: int) -> Expr:
        return ex.node("total", self.dtype, attr=number)

    def evaluate(self, formula: Expr, query: Int, key: Int, *operands: Reg) -> Reg:
        """A formula of `operand`s, for a vector of queries and one key."""
        position = self.position | {self.roles.query: query, self.roles.key: key}
        point = Point(self.builder, position, self.roles.query, self.matrices.lanes)
        return point.values([formula], operands)[0]

    def exp(self, x: Reg) -> Reg:
        return self.evaluate(softmax_weight(self.operand(0)), 0, 0, x)

    def reader(self, term: Expr, rows: Axis, first: Int, along: Axis, left: Int = 0) -> Reader:
        """Read a term from row `first` and column `left` on. Rows past the end repeat the last."""
        builder = self.builder

        def read(row: Reg, column: Reg, lanes: int) -> Reg:
            inside = builder.op("min", builder.add(first, row), builder.size(rows.extent - 1))
            position = self.position | {rows: inside, along: builder.add(left, column)}
            return Point(builder, position, along, lanes).values([term])[0]

        return read

    def by_strips(self, columns: int) -> Matrix:
        """Memory for a block of queries: each strip has `columns` rows, with the queries across."""
        return self.matrices.new(self.block_queries // STRIP * columns, STRIP)

    def strip_of(self, whole: Matrix, offset: Reg) -> Matrix:
        columns = whole.memory.count // self.block_queries
        return whole.moved(self.builder.mul(self.builder.divmod(offset, STRIP)[0], columns))

    def run(self, first: Int, most: int, stop: Int) -> Run:
        builder = self.builder
        return Run(builder.reg(first), builder.op("min", builder.sub(stop, first), most))

    def query_block(self, number: Int) -> Run:
        first = self.builder.mul(number, self.block_queries)
        return self.run(first, self.block_queries, self.builder.size(self.roles.query.extent))

    def strips(self, block: Run) -> Iterator[tuple[Reg, Run]]:
        builder, stop = self.builder, self.builder.add(*block)
        for offset in builder.loop(0, block.length, STRIP):
            yield offset, self.run(builder.add(block.first, offset), STRIP, stop)

    def padded(self, count: Reg, multiple: int) -> Reg:
        return self.builder.round_down(self.builder.add(count, multiple - 1), multiple)

    def columns(self, queries: Run) -> Reg:
        return self.padded(queries.length, self.matrices.panel)

    def packed_queries(self, term: Expr, along: Axis, block: Run) -> Matrix:
        length = int(along.extent)
        whole = self.by_strips(length)
        for offset, queries in self.strips(block):
            read = self.reader(term, self.roles.query, queries.first, along)
            found = self.matrices.transposing(self.columns(queries), Span(0, length, length), read)
            for row, column, vector in found:
                self.strip_of(whole, offset).write(row, column, vector)
        return whole

    def key_blocks(self, block: Run) -> Iterator[Run]:
        """Copy each block of keys and values that these queries may see."""
        builder, roles, stop = self.builder, self.roles, self.builder.size(self.roles.key.extent)
        stop = builder.op("min", stop, builder.add(*block)) if roles.is_causal else stop
        for first in builder.loop(0, stop, self.block_keys):
            keys = self.run(first, self.block_keys, stop)
            rows = self.padded(keys.length, self.matrices.tile_rows)
            for target, term, along in (
                (self.keys, self.terms.key, roles.depth),
                (self.values, self.terms.value, roles.width),
            ):
                self.matrices.copy(target, rows, self.reader(term, roles.key, first, along))
            yield keys

    def scored(self, block: Run, keys: Run, packed: Matrix) -> Iterator[Pair]:
        """Put each strip's scores for these keys in `scores`, unless the mask hides them all."""
        builder = self.builder
        for offset, queries in self.strips(block):
            pair, is_seen = Pair(offset, queries, keys), builder.true()
            if self.roles.is_causal:
                reach = builder.sub(builder.add(*queries), keys.first)
                is_seen = builder.op("lt", 0, reach)
                # Whole tiles, so that a tile's rows are either masked or past the last key.
                reach = self.padded(builder.op("max", reach, 0), self.matrices.tile_rows)
                pair = pair._replace(keys=Run(keys.first, builder.op("min", keys.length, reach)))
            elif self._has_bias:
                is_seen = self._put_bias(pair)
            with builder.only_if(is_seen):
                self._put_scores(pair, self.strip_of(packed, offset))
                yield pair

    def _put_bias(self, pair: Pair) -> Reg:
        """Write the bias where the scores will be. Return the condition that any is not hidden."""
        builder, roles, lanes = self.builder, self.roles, self.matrices.lanes
        highest = builder.variable(builder.splat(self.hidden, lanes))
        read = self.reader(
            self.terms.bias, roles.query, pair.queries.first, roles.key, pair.keys.first
        )
        keys = Span(0, pair.keys.length, roles.key.extent)
        for key, query, vector in self.matrices.transposing(self.columns(pair.queries), keys, read):
            self.scores.write(key, query, vector)
            builder.assign(highest, builder.op("max", builder.read(highest), vector))
        is_seen = builder.op("ne", builder.fold_lanes("max", builder.read(highest)), self.hidden)
        return is_seen if self._may_skip else builder.true()

    def _put_scores(self, pair: Pair, queries: Matrix) -> None:
        builder, roles, lanes = self.builder, self.roles, self.matrices.lanes
        score = self.operand(0) * self.terms.scale
        if roles.is_causal:
            is_ahead = ex.from_index(roles.key.index, int32) > ex.from_index(
                roles.query.index, int32
            )
            score = select(is_ahead, -math.inf, score)
        sizes = pair.keys.length, self.columns(pair.queries), self.depth
        for key, query, total in self.matrices.product(self.keys, queries, *sizes):
            place = builder.add(pair.queries.first, query), builder.add(pair.keys.first, key)
            found = self.evaluate(score, *place, total)
            if self._has_bias:
                found = builder.op("add", found, self.scores.load(key, query, lanes))
            self.scores.write(key, query, found)

    def dropout(self, pair: Pair, key: Reg, query: Reg) -> Reg | None:
        if self.terms.dropout.is_const(1):
            return None
        add = self.builder.add
        return self.evaluate(
            self.terms.dropout, add(pair.queries.first, query), add(pair.keys.first, key)
        )
