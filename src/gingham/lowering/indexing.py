"""Joining tensors, and reading or writing them at indices held in data."""

from collections.abc import Callable, Sequence
from functools import partial

from gingham.graph import expr as ex
from gingham.graph import index as ix
from gingham.graph.dtypes import int32, int64
from gingham.graph.expr import Expr, select
from gingham.graph.index import Index, Shape
from gingham.graph.values import Value, compute, full, lookup, scatter
from gingham.lowering import operands as op
from gingham.lowering.operands import Operand, apply, replaced
from gingham.lowering.registry import Lowering, Outcome, lowering, require
from gingham.lowering.strides import Ints, View, channels_last_if, like_first, packed


@lowering("cat", strides=channels_last_if())
def concatenate(parts: Sequence[Value], dim: int) -> Value:
    require(bool(parts) and all(part.rank for part in parts), "nothing to join")
    dtype = op.result_type(parts)
    # PyTorch lets a one-dimensional empty tensor join anything.
    parts = [part for part in parts if part.shape != (0,)] or parts[:1]
    dim = op.normalize_dim(dim, parts[0].rank)
    rest = replaced(parts[0].shape, dim, 0)
    require(all(part.rank == len(rest) for part in parts), "unequal ranks")
    require(all(ix.same_shape(replaced(p.shape, dim, 0), rest) for p in parts), "unequal shapes")
    joined: Value | Shape = replaced(rest, dim, sum(part.shape[dim] for part in parts))
    start: Index = 0
    for part in [part for part in parts if not part.is_empty] or parts:
        joined = scatter(joined, op.cast(part, dtype), _shifted(dim, start))
        start += part.shape[dim]
    assert isinstance(joined, Value)
    return joined


def _shifted(dim: int, by: Index) -> Callable[[Shape], Shape]:
    return lambda position: replaced(position, dim, position[dim] + by)


@lowering("flip", strides=like_first)
def flip(x: Value, dims: Sequence[int]) -> Value:
    flipped = {op.normalize_dim(dim, x.rank) for dim in dims}
    require(len(flipped) == len(dims), "a repeated dimension")
    return compute(
        x.shape, lambda at: x[[x.shape[d] - 1 - i if d in flipped else i for d, i in enumerate(at)]]
    )


def _triangle(name: str, sign: int) -> Lowering:
    @lowering(name)
    def triangle(x: Value, diagonal: Index) -> Value:
        require(x.rank >= 2, "fewer than two dimensions")

        def element(position: Shape) -> Expr:
            above = position[-1] - position[-2] - diagonal
            return select(ex.from_index(above * sign) >= 0, x[position], 0)

        return compute(x.shape, element)

    return triangle


upper_triangle, lower_triangle = _triangle("triu", 1), _triangle("tril", -1)


def _any_outside(indices: Value, size: Index, from_end: bool = False) -> Value:
    require(indices.dtype in (int32, int64), "indices of this type")
    require(size != 0, "an empty dimension")
    end = ex.from_index(size)
    least = -end if from_end else ex.const(0, int64)
    outside = apply(lambda i: (i.cast(int64) < least) | (i.cast(int64) >= end), indices)
    return op.reduce_all("max", outside)


@lowering("index_select")
def index_select(x: Value, dim: int, indices: Value) -> Outcome:
    require(x.rank > 0 and indices.rank <= 1, "these ranks")
    dim = op.normalize_dim(dim, x.rank)

    def element(position: Shape) -> Expr:
        row = lookup(indices, position[dim : dim + indices.rank], x.shape[dim])
        return x[replaced(position, dim, row)]

    failed = _any_outside(indices, x.shape[dim])
    return Outcome([compute(replaced(x.shape, dim, indices.numel), element)], failed=failed)


@lowering("index_add")
def index_add(x: Value, dim: int, indices: Value, source: Value, alpha: Expr) -> Outcome:
    dtype = op.require_floats(x, source)
    require(x.rank > 0 and indices.rank == 1, "these ranks")
    dim = op.normalize_dim(dim, x.rank)
    require(ix.same_shape(source.shape, replaced(x.shape, dim, indices.numel)), "this source")
    failed = _any_outside(indices, x.shape[dim])
    result = scatter(
        x,
        apply(lambda e: e * alpha.cast(dtype), source),
        lambda at: replaced(at, dim, lookup(indices, at[dim : dim + 1], x.shape[dim])),
        accumulate=True,
    )
    return Outcome([result], failed=failed)


@lowering("embedding_dense_backward")
def embedding_backward(
    grad: Value, indices: Value, rows: Index, padding_row: Index, by_frequency: bool
) -> Outcome:
    op.require_floats(grad)
    require(not by_frequency, "scale_grad_by_freq")
    require(grad.rank > 0 and ix.same_shape(grad.shape[:-1], indices.shape), "these shapes")
    failed = _any_outside(indices, rows)
    padding = ex.from_index(padding_row)
    counted = compute(
        grad.shape, lambda at: select(indices[at[:-1]].cast(int64).eq(padding), 0, grad[at])
    )
    zeros = full((rows, grad.shape[-1]), ex.const(0, grad.dtype))
    table = scatter(zeros, counted, lambda at: (lookup(indices, at[:-1], rows), at[-1]), True)
    return Outcome([table], failed=failed)


def _along(x: Value, dim: int, indices: Value) -> tuple[Callable[[Shape], Shape], Value]:
    """Where each position of `indices` points in `x`, and whether any points outside."""
    require(x.rank == indices.rank > 0 and indices.dtype is int64, "these indices")
    dim = op.normalize_dim(dim, x.rank)
    sizes = zip(replaced(indices.shape, dim, 0), x.shape, strict=True)
    require(all(own <= limit for own, limit in sizes), "indices larger than the tensor")
    failed = _any_outside(indices, x.shape[dim])
    return lambda at: replaced(at, dim, lookup(indices, at, x.shape[dim])), failed


@lowering("gather")
def gather(x: Value, dim: int, indices: Value, sparse_grad: bool) -> Outcome:
    target, failed = _along(x, dim, indices)
    return Outcome([compute(indices.shape, lambda at: x[target(at)])], failed=failed)


def _scatter_along(x: Value, dim: int, indices: Value, source: Operand, add: bool) -> Outcome:
    target, failed = _along(x, dim, indices)
    if isinstance(source, Value):
        require(source.dtype is x.dtype and source.rank == x.rank, "this source")
        sizes = zip(indices.shape, source.shape, strict=True)
        require(all(own <= limit for own, limit in sizes), "indices larger than the source")
    elements = compute(indices.shape, lambda at: op.element(source, at).cast(x.dtype))
    return Outcome([scatter(x, elements, target, add)], failed=failed)


scatter_set = lowering("scatter.src scatter.value", numbers_must_fit=True)(
    partial(_scatter_along, add=False)
)
scatter_add = lowering("scatter_add")(partial(_scatter_along, add=True))


class _Advanced:
    """`x[:, a, b]`: neighbouring dimensions indexed by integer tensors, which broadcast."""

    def __init__(self, x: Value, indices: Sequence[Value | None]) -> None:
        given = [(dim, index) for dim, index in enumerate(indices) if index]
        require(bool(given) and len(indices) <= x.rank, "these indices")
        self._first, self._end = given[0][0], given[-1][0] + 1
        require(len(given) == self._end - self._first, "index tensors that are not neighbours")
        self._sizes = x.shape[self._first : self._end]
        flags = [_any_outside(index, x.shape[dim], from_end=True) for dim, index in given]
        self.failed = apply(lambda *bad: sum(bad[1:], bad[0]), *flags)
        self._picked = op.broadcast_shapes(index.shape for _, index in given)
        self._rows = [_from_start(index, x.shape[dim]) for dim, index in given]
        self.shape = (*x.shape[: self._first], *self._picked, *x.shape[self._end :])

    def target(self, position: Shape) -> Shape:
        after = self._first + len(self._picked)
        pairs = zip(self._rows, self._sizes, strict=True)
        rows = (lookup(row, position[after - row.rank : after], size) for row, size in pairs)
        return (*position[: self._first], *rows, *position[after:])


def _from_start(indices: Value, size: Index) -> Value:
    wide = op.cast(indices, int64)
    return apply(lambda i: select(i < 0, i + ex.from_index(size), i), wide)


def _index_strides(views: Sequence[View | None], shape: Ints) -> Ints:
    """PyTorch's result follows its operands' strides, by a rule that is not reproduced here."""
    for view in filter(None, views):
        strides = [
            stride for stride, size in zip(view.strides, view.shape, strict=True) if size > 1
        ]
        require(strides == sorted(strides, reverse=True), "a permuted operand")
    return packed(shape)


@lowering("index.Tensor", strides=_index_strides)
def index(x: Value, indices: Sequence[Value | None]) -> Outcome:
    picked = _Advanced(x, indices)
    return Outcome([compute(picked.shape, lambda at: x[picked.target(at)])], failed=picked.failed)


@lowering("index_put _index_put_impl_", strides=like_first)
def index_put(
    x: Value, indices: Sequence[Value | None], source: Value, accumulate: bool, unsafe: bool = False
) -> Outcome:
    require(source.dtype is x.dtype, "mixed types")
    picked = _Advanced(x, indices)
    result = scatter(x, op.expand(source, picked.shape), picked.target, accumulate)
    return Outcome([result], failed=picked.failed)
