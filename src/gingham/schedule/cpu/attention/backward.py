"""The backward pass: a task owns the gradients of one head's keys and values.

With too few heads for the threads, a head's blocks of queries are dealt to several tasks. Each has
sums of its own, which a second kernel adds in a fixed order.
"""

from dataclasses import replace

from gingham.graph import expr as ex
from gingham.graph import index as ix
from gingham.graph.attention import GRAD_KEY, GRAD_QUERY, GRAD_SCORES, GRAD_VALUE
from gingham.graph.index import Axis
from gingham.graph.kernel import Buffer, Kernel, Reduction, Store, points
from gingham.loops.builder import Int
from gingham.loops.ir import Launch, Reg
from gingham.loops.point import Point
from gingham.schedule.attention import flops_of, label_of
from gingham.schedule.cpu.attention.blocks import STRIP, Blocks, Pair, Run
from gingham.schedule.cpu.attention.matrices import Matrix
from gingham.schedule.cpu.spec import CPUSpec
from gingham.schedule.positions import unflatten
from gingham.schedule.spans import Span

# With fewer tasks than this for each thread, some would stand idle at the end.
TASKS_PER_THREAD = 2


class Backward(Blocks):
    def __init__(self, kernel: Kernel, cpu: CPUSpec) -> None:
        self._stores = {store.value.attr: store for store in kernel.stores}
        super().__init__(kernel, cpu, may_skip=GRAD_SCORES not in self._stores)
        roles, matrices = self.roles, self.matrices
        self._work = [roles.member, self.query_blocks]
        wanted = -(-TASKS_PER_THREAD * cpu.threads // ix.hint(points(roles.heads)))
        self._part = Axis(
            "part", min(wanted, ix.hint(points(self._work))) if cpu.threads > 1 else 1
        )
        self._grad_scores = matrices.new(self.block_keys, STRIP)
        self._grad_queries = self.by_strips(self.depth)
        # By the result's number: the axis along its rows, and a block of it.
        self._of_keys = {
            number: (along, matrices.new(self.block_keys, int(along.extent)))
            for number, along in ((GRAD_KEY, roles.depth), (GRAD_VALUE, roles.width))
            if number in self._stores
        }

    def launches(self) -> list[Launch | Kernel]:
        builder, roles = self.builder, self.roles
        sums = [self._split(number) for number in self._of_keys if self._part.extent != 1]
        grid = [*roles.heads, self._part]
        self.position = unflatten(builder, builder.task(), grid)
        for number, (along, _) in self._of_keys.items():
            keys = builder.size(roles.key.extent)
            for key, column, lanes in self.matrices.each_vector(keys, int(along.extent)):
                zero = builder.const(0, self.dtype, lanes)
                self._store(number, {roles.key: key}, along, column, zero)
        count = builder.size(points(self._work))
        for item in builder.loop(self.position[self._part], count, int(self._part.extent)):
            self.position |= unflatten(builder, item, self._work)
            self._take(self.query_block(self.position[self.query_blocks]))
        return [builder.finish(label_of(roles), points(grid), flops_of(roles, 3, 2)), *sums]

    def _split(self, number: int) -> Kernel:
        """Send a result to each part's own memory. Return the kernel that adds the parts."""
        store, part = self._stores[number], self._part
        numel = store.target.numel
        partials, element = Buffer(self.dtype, part.extent * numel), Axis("element", numel)
        address = part.index * numel + store.indices[0]
        self._stores[number] = replace(store, target=partials, indices=(address,))
        term = ex.load(partials, (part.index * numel + element.index,), self.dtype)
        total = Reduction("add", (part,), term, is_contraction=False)
        return Kernel((element,), total, (Store(store.target, (element.index,), total.total),))

    def _store(
        self,
        number: int,
        row: dict[Axis, Int],
        along: Axis,
        column: Reg,
        vector: Reg,
        adds: bool = False,
    ) -> None:
        store = replace(self._stores[number], combine="add" if adds else None)
        point = Point(self.builder, self.position | row | {along: column}, along, vector.lanes)
        point.store((store,), {number: vector})

    def _scaled(self, vector: Reg) -> Reg:
        return self.builder.mul(vector, Point(self.builder, {}).values([self.terms.scale])[0])

    def _take(self, block: Run) -> None:
        builder, roles, terms, matrices = self.builder, self.roles, self.terms, self.matrices
        queries = self.packed_queries(terms.query, roles.depth, block)
        grads = self.packed_queries(terms.grad, roles.width, block)
        of_rows = [
            self.packed_queries(term, Axis("alone", 1), block)
            for term in (terms.shift, terms.inverse_sum, terms.mean)
        ]
        # By the result's number: its first factor, and its second for the whole block.
        factors = {
            GRAD_KEY: (self._grad_scores, self._rows(terms.query, roles.depth, block)),
            GRAD_VALUE: (self.scores, self._rows(terms.grad, roles.width, block)),
        }
        matrices.fill(self._grad_queries, self._grad_queries.memory.count // STRIP, 0)
        for keys in self.key_blocks(block):
            for _, totals in self._of_keys.values():
                matrices.fill(totals, self.padded(keys.length, matrices.tile_rows), 0)
            for pair in self.scored(block, keys, queries):
                self._differentiate(pair, grads, of_rows)
                for number, (_, totals) in self._of_keys.items():
                    left, right = factors[number]
                    sizes = pair.keys.length, totals.row_stride, pair.queries.length
                    self._accumulate(totals, left, right.moved(pair.offset), *sizes)
                if GRAD_QUERY in self._stores:
                    totals = self.strip_of(self._grad_queries, pair.offset)
                    extents = self.depth, self.columns(pair.queries), pair.keys.length
                    self._accumulate(totals, self.keys.transposed, self._grad_scores, *extents)
                if GRAD_SCORES in self._stores:
                    self._store_grad_scores(pair)
            self._store_of_keys(keys)
        for offset, strip in self.strips(block) if GRAD_QUERY in self._stores else ():
            totals, columns = (
                self.strip_of(self._grad_queries, offset),
                Span(0, self.depth, self.depth),
            )
            for query, column, vector in matrices.turning_back(totals, strip.length, columns):
                row: dict[Axis, Int] = {roles.query: builder.add(strip.first, query)}
                self._store(GRAD_QUERY, row, roles.depth, column, self._scaled(vector))

    def _rows(self, term: ex.Expr, along: Axis, block: Run) -> Matrix:
        rows = self.matrices.new(self.block_queries, int(along.extent))
        self.matrices.copy(
            rows, block.length, self.reader(term, self.roles.query, block.first, along)
        )
        return rows

    def _accumulate(self, totals: Matrix, left: Matrix, right: Matrix, *sizes: Int) -> None:
        for row, column, total in self.matrices.product(left, right, *sizes):
            earlier = totals.load(row, column, total.lanes)
            totals.write(row, column, self.builder.op("add", earlier, total))

    def _differentiate(self, pair: Pair, grads: Matrix, of_rows: list[Matrix]) -> None:
        """Turn the scores into the weights that were applied, and make the scores' gradients."""
        builder, lanes, columns = self.builder, self.matrices.lanes, self.columns(pair.queries)
        strip, sizes = self.strip_of(grads, pair.offset), (pair.keys.length, columns, self.width)
        for key, query, total in self.matrices.product(self.values, strip, *sizes):
            self._grad_scores.write(key, query, total)
        for query in builder.loop(0, columns, lanes):
            shift, inverse_sum, mean = (
                self.strip_of(whole, pair.offset).load(0, query, lanes) for whole in of_rows
            )
            for key in builder.loop(0, pair.keys.length):
                weight = self.exp(builder.sub(self.scores.load(key, query, lanes), shift))
                applied = weight = builder.mul(weight, inverse_sum)
                grad = self._grad_scores.load(key, query, lanes)
                if factor := self.dropout(pair, key, query):
                    applied, grad = builder.mul(weight, factor), builder.mul(grad, factor)
                self.scores.write(key, query, applied)
                self._grad_scores.write(key, query, builder.mul(weight, builder.sub(grad, mean)))

    def _store_grad_scores(self, pair: Pair) -> None:
        add, roles = self.builder.add, self.roles
        keys = Span(0, pair.keys.length, roles.key.extent)
        found = self.matrices.turning_back(self._grad_scores, pair.queries.length, keys)
        for query, key, vector in found:
            row: dict[Axis, Int] = {roles.query: add(pair.queries.first, query)}
            self._store(GRAD_SCORES, row, roles.key, add(pair.keys.first, key), vector)

    def _store_of_keys(self, keys: Run) -> None:
        for number, (along, totals) in self._of_keys.items():
            for key, column, lanes in self.matrices.each_vector(keys.length, totals.row_stride):
                vector = totals.load(key, column, lanes)
                vector = self._scaled(vector) if number == GRAD_KEY else vector
                row: dict[Axis, Int] = {self.roles.key: self.builder.add(keys.first, key)}
                self._store(number, row, along, column, vector, adds=True)
