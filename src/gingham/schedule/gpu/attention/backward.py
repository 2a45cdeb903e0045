"""The backward pass: a workgroup owns a block of keys, and then one of queries.

So each score is made twice, and no two groups add to one gradient. Under a causal mask, the early
keys and the late queries have the most work, and a group's two blocks even that out.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from gingham.graph import index as ix
from gingham.graph.attention import GRAD_KEY, GRAD_QUERY, GRAD_SCORES, GRAD_VALUE
from gingham.graph.dtypes import float32
from gingham.graph.index import Axis
from gingham.graph.kernel import points
from gingham.loops.functions import softmax_weight
from gingham.loops.ir import Launch, Reg
from gingham.loops.point import Point
from gingham.schedule.attention import flops_of, label_of
from gingham.schedule.gpu.attention.blocks import MOST_COLUMNS, Blocks, Side, operand
from gingham.schedule.gpu.contraction.factor import Factor
from gingham.schedule.gpu.spec import GPU_LANES
from gingham.schedule.positions import unflatten


class Backward(Blocks):
    def launch(self) -> Launch:
        builder, roles = self.builder, self.roles
        key_blocks, query_blocks = map(self.blocks_of, (roles.key, roles.query))
        of_queries = [roles.member, query_blocks]
        turn = Axis("turn", ix.maximum(key_blocks.extent, points(of_queries)))
        grid = [*roles.heads, turn]
        self.position = unflatten(builder, builder.task(), grid)
        number = self.position[turn]
        if self.stores_of(GRAD_KEY, GRAD_VALUE):
            with self._if_among(turn, [key_blocks]):
                self._for_keys(Side(roles.key, builder.mul(number, self.tile.rows)))
        if self.stores_of(GRAD_QUERY, GRAD_SCORES):
            with self._if_among(turn, of_queries):
                self.position |= unflatten(builder, number, of_queries)
                first = builder.mul(self.position[query_blocks], self.tile.rows)
                self._for_queries(Side(roles.query, first))
        return builder.finish(label_of(roles), points(grid), flops_of(roles, 4, 3))

    @contextmanager
    def _if_among(self, turn: Axis, blocks: list[Axis]) -> Iterator[None]:
        """A branch that the whole group takes, if there is a block for its turn."""
        builder, count = self.builder, points(blocks)
        exists = builder.op("lt", self.position[turn], builder.size(count))
        with builder.only_if(builder.true() if turn.extent == count else exists):
            yield
            # PoCL lets all threads follow the first, after the last barrier in a branch.
            builder.barrier()

    def _for_keys(self, keys: Side) -> None:
        """Take both gradients in one walk if a thread can hold them, and else one in each."""
        wanted = [number for number in (GRAD_VALUE, GRAD_KEY) if self.stores_of(number)]
        is_crowded = int(self.roles.depth.extent) + int(self.roles.width.extent) > 2 * MOST_COLUMNS
        for numbers in [[number] for number in wanted] if is_crowded else [wanted]:
            self._walk_queries(keys, numbers)

    def _walk_queries(self, keys: Side, numbers: list[int]) -> None:
        builder, roles, terms = self.builder, self.roles, self.terms
        of_keys = self.zeros(roles.depth) if GRAD_KEY in numbers else []
        of_values = self.zeros(roles.width) if GRAD_VALUE in numbers else []
        for member in builder.loop(0, builder.size(roles.member.extent), is_rolled=True):
            self.position[roles.member] = member
            for queries in self.met(keys):
                applied, of_scores = self._differentiate(keys, queries, bool(of_keys))
                self.accumulate(of_values, applied, queries, Factor(terms.grad, (roles.width,)))
                self.accumulate(of_keys, of_scores, queries, Factor(terms.query, (roles.depth,)))
        self.store(keys, GRAD_KEY, roles.depth, of_keys, self._scales())
        ones = [builder.const(1, float32)] * GPU_LANES
        self.store(keys, GRAD_VALUE, roles.width, of_values, ones)

    def _for_queries(self, queries: Side) -> None:
        roles = self.roles
        results = self.zeros(roles.depth) if self.stores_of(GRAD_QUERY) else []
        for keys in self.met(queries):
            _, of_scores = self._differentiate(queries, keys)
            self.store_scores(queries, keys, GRAD_SCORES, of_scores)
            self.accumulate(results, of_scores, keys, Factor(self.terms.key, (roles.depth,)))
        self.store(queries, GRAD_QUERY, roles.depth, results, self._scales())

    def _scales(self) -> list[Reg]:
        return Point(self.builder, {}).values([self.terms.scale]) * GPU_LANES

    def _differentiate(self, own: Side, other: Side, needs_both: bool = True) -> list[list[Reg]]:
        """The weights that were applied to the values, and the gradients of the scores.

        Without `needs_both`, the second are meaningless, and the compiler drops them.
        """
        roles, terms = self.roles, self.terms
        weight = softmax_weight(self.score(operand(0)) - terms.shift) * terms.inverse_sum
        of_score = weight * (operand(1) * terms.dropout - terms.mean)

        def of_row(row: Reg, *products: Reg) -> tuple[Reg, Reg]:
            evaluate = partial(self.evaluate, own, other, row)
            return evaluate(weight * terms.dropout, *products), evaluate(of_score, *products)

        products = self.products(own, other, (terms.query, terms.key), roles.depth)
        of_weights = products
        if needs_both:
            of_weights = self.products(own, other, (terms.grad, terms.value), roles.width)
        return self.by_rows(of_row, products, of_weights)
