"""Sorting, and the order statistics. Ties keep their order, and NaN is the largest number.

A short row counts the elements below each one. A long row goes through a bitonic network.
One element of a long row, such as its median, is selected a digit at a time, in linear time.
"""

import functools
from collections.abc import Callable

from gingham.graph import expr as ex
from gingham.graph import index as ix
from gingham.graph.dtypes import boolean, int32, int64
from gingham.graph.expr import Expr, select
from gingham.graph.index import Index, Shape
from gingham.graph.values import Value, compute, full, lookup, reduce
from gingham.loops.floats import format_of, has_sign
from gingham.lowering import operands as op
from gingham.lowering.operands import apply
from gingham.lowering.ops.tensor.bitonic import order_by_network, power_of_two_from, precedes
from gingham.lowering.ops.tensor.reductions import argmax
from gingham.lowering.ops.tensor.scans import running
from gingham.lowering.registry import Lowering, lowering, require
from gingham.lowering.strides import like_first

LONGEST_COUNTED_ROW = 256
DIGIT_BITS = 4


def _as_integer(x: Expr) -> Expr:
    """An integer that sorts as the number does."""
    if not x.dtype.is_float:
        return x if x.dtype is int64 else x.cast(int32)
    size = format_of(x).magnitude_bits(x)
    return select(x.is_nan(), size.dtype.highest, select(has_sign(x), -size, size))


def _order_by_counting(keys: Value, count: Index) -> Value:
    def is_ahead(at: Shape, other: Shape) -> Expr:
        theirs, mine = keys[at[:-1] + other], keys[at]
        return precedes([theirs, ex.from_index(other[0])], [mine, ex.from_index(at[-1])]).cast(
            int32
        )

    def place(at: Shape, other: Shape) -> Expr:
        is_here = ranks[at[:-1] + other].eq(ex.from_index(at[-1], int32))
        return select(is_here, ex.from_index(other[0], int32), 0)

    ranks = reduce("add", keys.shape, keys.shape[-1:], is_ahead)
    return reduce("add", (*keys.shape[:-1], count), keys.shape[-1:], place)


def order_of(rows: Value, count: Index, descending: bool = False) -> Value:
    """The places of each row's first `count` elements in sorted order."""
    require(rows.shape[-1] < 2**31, "a dimension this long")
    if rows.is_empty or count == 0:
        return op.zeros((*rows.shape[:-1], count), int64)
    keys = apply(lambda x: ~_as_integer(x) if descending else _as_integer(x), rows)
    is_short = rows.shape[-1] <= LONGEST_COUNTED_ROW
    return op.cast((_order_by_counting if is_short else order_by_network)(keys, count), int64)


def _highest_bound(
    start: Value, bits: int, ranks: Value, length: Index, is_below: Callable[[Shape, Expr], Expr]
) -> Value:
    """Set `start`'s low bits as high as leaves at most `ranks` of each row's elements below it."""
    rows, digits = ranks.shape[:-1], (1 << DIGIT_BITS) - 1

    def with_digit(known: Value, shift: int) -> Value:
        def below(at: Shape, step: Shape) -> Expr:
            digit = ex.from_index(at[-1] + 1, start.dtype) << shift
            return is_below(at[:-1] + step, known[(*at[:-1], 0)] ^ digit).cast(int32)

        counts = reduce("add", (*rows, digits), (length,), below)
        fits = apply(lambda count, rank: (count <= rank.cast(int32)).cast(int32), counts, ranks)
        best = op.cast(op.reduce_dims("add", fits, [len(rows)]), start.dtype)
        return apply(lambda high, digit: high ^ digit << shift, known, best)

    return functools.reduce(with_digit, reversed(range(0, bits, DIGIT_BITS)), start)


def _place_by_selection(rows: Value, ranks: Value) -> Value:
    """The place of each row's element of this rank. It finds the key, then which of its ties."""
    length, keys = rows.shape[-1], apply(_as_integer, rows)
    require(length < 2**28, "a dimension this long")
    lowest = full(ranks.shape, ex.const(keys.dtype.lowest, keys.dtype))
    key = _highest_bound(lowest, 8 * keys.dtype.size, ranks, length, lambda at, k: keys[at] < k)

    def is_before(at: Shape, place: Expr) -> Expr:
        return precedes([keys[at], ex.from_index(at[-1], int32)], [key[(*at[:-1], 0)], place])

    bits = power_of_two_from(length).bit_length() - 1
    first = op.zeros(ranks.shape, int32)
    return op.cast(_highest_bound(first, bits, ranks, length, is_before), int64)


class _RowsToSort:
    """A tensor with the dimension of interest last."""

    def __init__(self, x: Value, dim: int) -> None:
        self._rank, self._dim = x.rank, op.normalize_dim(dim, x.rank)
        self.values = op.moved(op.at_least_1d(x), self._dim, -1)
        self.length = self.values.shape[-1]

    def at(self, rows: Value, places: Value) -> Value:
        return compute(places.shape, lambda at: rows[(*at[:-1], lookup(places, at, self.length))])

    def place_of(self, ranks: Value) -> Value:
        """Where the element of each row's rank lies."""
        if self.length <= LONGEST_COUNTED_ROW or self.values.is_empty:
            return self.at(order_of(self.values, self.length), ranks)
        return _place_by_selection(self.values, ranks)

    def results(self, places: Value, keepdim: bool = True) -> list[Value]:
        """The elements at `places`, and those places, in the tensor's own order of dimensions."""
        found = [self.at(self.values, places), places]
        if keepdim and self._rank:
            return [op.moved(value, -1, self._dim) for value in found]
        return [op.reshape(value, value.shape[:-1]) for value in found]


@lowering("sort.stable", strides=like_first)
def sort(x: Value, is_stable: bool | None, dim: int, descending: bool) -> list[Value]:
    rows = _RowsToSort(x, dim)
    return rows.results(order_of(rows.values, rows.length, descending))


@lowering("topk")
def top(x: Value, count: Index, dim: int, largest: bool, is_sorted: bool) -> list[Value]:
    rows = _RowsToSort(x, dim)
    require(
        1 - bool(x.rank) <= count <= rows.length and x.dtype is not boolean, "this count, or bool"
    )
    return rows.results(order_of(rows.values, count, descending=largest))


@lowering("kthvalue")
def kth_smallest(x: Value, k: Index, dim: int, keepdim: bool) -> list[Value]:
    rows = _RowsToSort(x, dim)
    require(0 < k <= rows.length and x.dtype is not boolean, "this place, or bool")
    ranks = full((*rows.values.shape[:-1], 1), ex.from_index(k - 1))
    return rows.results(rows.place_of(ranks), keepdim)


def _median(name: str, ignores_nan: bool) -> tuple[Lowering[list[Value]], Lowering[Value]]:
    @lowering(f"{name}.dim")
    def along_dim(x: Value, dim: int, keepdim: bool) -> list[Value]:
        rows = _RowsToSort(x, dim)
        require(rows.length > 0 and x.dtype is not boolean, "an empty dimension, or bool")
        length = ex.from_index(rows.length)

        def rank(numbers: Expr) -> Expr:
            if ignores_nan:
                return (select(numbers > 0, numbers, length) - 1) >> 1
            return select(numbers < length, numbers, (length - 1) >> 1)

        are_numbers = apply(lambda e: (~e.is_nan()).cast(int64), rows.values)
        ranks = apply(rank, op.reduce_dims("add", are_numbers, [are_numbers.rank - 1]))
        return rows.results(rows.place_of(ranks), keepdim)

    return along_dim, lowering(name)(lambda x: along_dim(op.flattened(x), 0, False)[0])


median, median_of_numbers = _median("median", False), _median("nanmedian", True)


@lowering("mode")
def mode(x: Value, dim: int, keepdim: bool) -> list[Value]:
    """The least of the most frequent values, at its last place."""
    rows = _RowsToSort(x, dim)
    require(rows.length > 0, "an empty dimension")
    order = order_of(rows.values, rows.length)
    values = rows.at(rows.values, order)

    def start_of_run(at: Shape) -> Expr:
        goes_on = values[at].eq(values[(*at[:-1], ix.maximum(at[-1] - 1, 0))])
        return select(goes_on, 0, ex.from_index(at[-1]))

    starts = running("max", compute(values.shape, start_of_run))
    lengths = compute(values.shape, lambda at: ex.from_index(at[-1]) - starts[at])
    return rows.results(rows.at(order, argmax(lengths, -1, True)), keepdim)
