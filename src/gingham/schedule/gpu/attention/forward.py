"""The forward pass: a workgroup owns some queries, with a running softmax over the keys."""

import math
from functools import partial, reduce

from gingham.graph.attention import INVERSE_SUM, RESULT, SHIFT
from gingham.graph.dtypes import float32
from gingham.graph.kernel import points
from gingham.loops.ir import Launch, Reg
from gingham.loops.point import Point
from gingham.schedule.attention import flops_of, label_of
from gingham.schedule.gpu.attention.blocks import Blocks, Side, operand
from gingham.schedule.gpu.contraction.factor import Factor
from gingham.schedule.gpu.spec import GPU_LANES
from gingham.schedule.positions import unflatten


class Forward(Blocks):
    def launch(self) -> Launch:
        builder, roles, terms = self.builder, self.roles, self.terms
        blocks = self.blocks_of(roles.query)
        grid = [*roles.heads, roles.member, blocks]
        self.position = unflatten(builder, builder.task(), grid)
        # The last block goes first, since a causal mask leaves it the most work.
        number = builder.sub(builder.size(blocks.extent - 1), self.position[blocks])
        queries = Side(roles.query, builder.mul(number, self.tile.rows))
        results = self.zeros(roles.width)
        # These have a lane for each row. A thread sums only its own weights until the end.
        maxima = builder.variable(builder.const(-math.inf, float32, GPU_LANES))
        sums = builder.variable(builder.const(0, float32, GPU_LANES))
        for keys in self.met(queries):
            products = self.products(queries, keys, (terms.query, terms.key), roles.depth)
            scores = [
                self.evaluate(queries, keys, row, self.score(operand(0)), product, past=-math.inf)
                for row, product in enumerate(products)
            ]
            earlier = builder.read(maxima)
            own = [reduce(self._higher, self._elements(row)) for row in scores]
            highest = reduce(self._higher, self.across_rows(own), earlier)
            shifts = self._shifts(highest)
            decays = self.exp(builder.sub(earlier, shifts))
            weights, of_rows = self.by_rows(
                partial(self._weigh, queries, keys), scores, self._elements(shifts)
            )
            added = builder.vector(of_rows)
            builder.assign(maxima, highest)
            builder.assign(sums, builder.op("add", builder.mul(builder.read(sums), decays), added))
            values = Factor(terms.value, (roles.width,))
            self.accumulate(results, weights, keys, values, self._elements(decays))
        of_all = self.across_rows(self._elements(builder.read(sums)))
        total = reduce(partial(builder.op, "add"), of_all)
        inverses = builder.op("select", builder.op("eq", total, 0), 0, builder.op("div", 1, total))
        self.store(queries, RESULT, roles.width, results, self._elements(inverses))
        kept = {SHIFT: self._shifts(builder.read(maxima)), INVERSE_SUM: inverses}
        with builder.only_if(self.leads_rows):
            for row, position in self.each_row(queries):
                totals = {number: builder.extract(x, row) for number, x in kept.items()}
                Point(builder, position).store(self.stores_of(*kept), totals)
        return builder.finish(label_of(roles), points(grid), flops_of(roles, 1, 1))

    def _weigh(
        self, queries: Side, keys: Side, row: Reg, scores: Reg, shift: Reg
    ) -> tuple[Reg, Reg]:
        """A row's weights after dropout, and their sum before it."""
        weights = self.exp(self.builder.sub(scores, shift))
        applied = self.evaluate(queries, keys, row, operand(0) * self.terms.dropout, weights)
        return applied, self.builder.fold_lanes("add", weights)

    def _elements(self, vector: Reg) -> list[Reg]:
        return [self.builder.extract(vector, lane) for lane in range(vector.lanes)]

    def _higher(self, one: Reg, other: Reg) -> Reg:
        """A NaN may be passed over here. It reaches the result through its weight."""
        return self.builder.op("select", self.builder.op("lt", one, other), other, one)

    def _shifts(self, maxima: Reg) -> Reg:
        """A row that is hidden throughout has no weight at all."""
        hidden = self.builder.const(-math.inf, float32)
        return self.builder.op("select", self.builder.op("eq", maxima, hidden), 0, maxima)
