"""The forward pass: a task takes a block of queries, with a running softmax over the keys."""

import math

from gingham.graph.attention import INVERSE_SUM, RESULT, SHIFT
from gingham.graph.kernel import Kernel, points
from gingham.loops.ir import Launch, Reg
from gingham.loops.point import Point
from gingham.schedule.attention import flops_of, label_of
from gingham.schedule.cpu.attention.blocks import STRIP, Blocks, Pair, Run
from gingham.schedule.cpu.spec import CPUSpec
from gingham.schedule.positions import unflatten
from gingham.schedule.spans import Span


class Forward(Blocks):
    def __init__(self, kernel: Kernel, cpu: CPUSpec) -> None:
        super().__init__(kernel, cpu)
        self._stores = kernel.stores
        self._totals = self.by_strips(self.width)
        self._maxima, self._sums = self.by_strips(1), self.by_strips(1)
        # What a strip's earlier totals are multiplied by, now that its maxima have grown.
        self._decays = self.matrices.new(1, STRIP)

    def launch(self) -> Launch:
        builder, roles, matrices = self.builder, self.roles, self.matrices
        grid = [*roles.heads, roles.member, self.query_blocks]
        self.position = unflatten(builder, builder.task(), grid)
        # The last block goes first, since a causal mask leaves it the most work.
        last = builder.size(self.query_blocks.extent - 1)
        block = self.query_block(builder.sub(last, self.position[self.query_blocks]))
        queries = self.packed_queries(self.terms.query, roles.depth, block)
        for whole, number in ((self._totals, 0), (self._maxima, -math.inf), (self._sums, 0)):
            matrices.fill(whole, whole.memory.count // STRIP, number)
        for keys in self.key_blocks(block):
            for pair in self.scored(block, keys, queries):
                self._weigh(pair)
                self._add_values(pair)
        for offset, strip in self.strips(block):
            self._finish(offset, strip)
        return builder.finish(label_of(roles), points(grid), flops_of(roles, 1, 1))

    def _shift(self, maximum: Reg) -> Reg:
        """A row that is hidden throughout has no weight at all."""
        return self.builder.op("select", self.builder.op("eq", maximum, self.hidden), 0, maximum)

    def _weigh(self, pair: Pair) -> None:
        """Turn the scores into weights, and bring the maxima and the sums up to date."""
        builder, lanes, panel = self.builder, self.matrices.lanes, self.matrices.panel
        maxima, sums = (self.strip_of(whole, pair.offset) for whole in (self._maxima, self._sums))
        for first in builder.loop(0, self.columns(pair.queries), panel):
            queries = [builder.add(first, lane) for lane in range(0, panel, lanes)]
            highest = {query: builder.variable(maxima.load(0, query, lanes)) for query in queries}
            for key in builder.loop(0, pair.keys.length):
                for query, so_far in highest.items():
                    # A NaN is passed over here, and reaches the result through its weight.
                    old, new = builder.read(so_far), self.scores.load(key, query, lanes)
                    builder.assign(
                        so_far, builder.op("select", builder.op("lt", old, new), new, old)
                    )
            shifts = {query: self._shift(builder.read(highest[query])) for query in queries}
            added = {
                query: builder.variable(builder.const(0, self.dtype, lanes)) for query in queries
            }
            for key in builder.loop(0, pair.keys.length):
                for query, total in added.items():
                    weight = self.exp(
                        builder.sub(self.scores.load(key, query, lanes), shifts[query])
                    )
                    builder.assign(total, builder.op("add", builder.read(total), weight))
                    factor = self.dropout(pair, key, query)
                    self.scores.write(key, query, builder.mul(weight, factor) if factor else weight)
            for query, total in added.items():
                decay = self.exp(builder.sub(maxima.load(0, query, lanes), shifts[query]))
                self._decays.write(0, query, decay)
                maxima.write(0, query, builder.read(highest[query]))
                earlier = sums.load(0, query, lanes)
                sums.write(0, query, builder.op("fma", earlier, decay, builder.read(total)))

    def _add_values(self, pair: Pair) -> None:
        totals, lanes = self.strip_of(self._totals, pair.offset), self.matrices.lanes
        sizes = self.width, self.columns(pair.queries), pair.keys.length
        for row, query, total in self.matrices.product(self.values.transposed, self.scores, *sizes):
            earlier, decay = totals.load(row, query, lanes), self._decays.load(0, query, lanes)
            totals.write(row, query, self.builder.op("fma", earlier, decay, total))

    def _finish(self, offset: Reg, strip: Run) -> None:
        builder, roles = self.builder, self.roles
        totals, maxima, sums = (
            self.strip_of(x, offset) for x in (self._totals, self._maxima, self._sums)
        )
        of_result = tuple(store for store in self._stores if store.value.attr == RESULT)
        of_rows = tuple(store for store in self._stores if store.value.attr != RESULT)
        for query in builder.loop(0, strip.length):
            total = sums.load(0, query)
            inverse = builder.op(
                "select", builder.op("eq", total, 0), 0, builder.op("div", 1, total)
            )
            sums.write(0, query, inverse)
            point = Point(builder, self.position | {roles.query: builder.add(strip.first, query)})
            point.store(of_rows, {SHIFT: self._shift(maxima.load(0, query)), INVERSE_SUM: inverse})
        columns = Span(0, self.width, self.width)
        for query, column, vector in self.matrices.turning_back(totals, strip.length, columns):
            place = {roles.query: builder.add(strip.first, query), roles.width: column}
            point = Point(builder, self.position | place, roles.width, vector.lanes)
            point.store(of_result, {RESULT: builder.mul(vector, sums.load(0, query))})
