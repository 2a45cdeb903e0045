"""A bitonic sorting network whose passes are maps, so that no thread waits for another.

A pass takes elements in sets of `WAYS`, and does all the steps that stay within a set. Its map
chooses among the set's results by position, which the schedules unroll.
"""

import functools
from collections.abc import Callable, Sequence
from typing import TypeAlias

from gingham.graph import expr as ex
from gingham.graph import index as ix
from gingham.graph.dtypes import int32, int64
from gingham.graph.expr import Expr, select
from gingham.graph.index import Index, Shape
from gingham.graph.values import Value, compute_all
from gingham.lowering import operands as op
from gingham.lowering.ops.tensor.rearranging import narrowed
from gingham.lowering.ops.vision.windows import or_else

# Eight take a third more passes, and 32 would crowd a GPU's registers.
WAYS = 16

# Keys that are compared in turn. The last holds the element's place in its low 32 bits.
_Keys: TypeAlias = Sequence[Value]
_Element: TypeAlias = Sequence[Expr]
_Steps: TypeAlias = Callable[[list[_Element]], list[_Element]]


def precedes(left: _Element, right: _Element) -> Expr:
    if len(left) == 1:
        return left[0] < right[0]
    return (left[0] < right[0]) | (left[0].eq(right[0]) & precedes(left[1:], right[1:]))


def power_of_two_from(least: Index) -> int:
    return next(1 << n for n in range(64) if least <= 1 << n)


def _merged(elements: list[_Element], count: int) -> list[_Element]:
    """The first `count` in order, of elements that rise and then fall."""
    half, low, high = len(elements) // 2, list[_Element](), list[_Element]()
    if not half:
        return elements
    for left, right in zip(elements[:half], elements[half:], strict=True):
        stays, pairs = precedes(left, right), list(zip(left, right, strict=True))
        low.append([select(stays, x, y) for x, y in pairs])
        high.append([select(stays, y, x) for x, y in pairs])
    return _merged(low, count) + (_merged(high, count) if count > half else [])


def _sorted(elements: list[_Element], run: int, count: int) -> list[_Element]:
    """The first `count` in order, of elements whose runs of this length are in order."""
    half = len(elements) // 2
    if half < run:
        return elements
    low, high = (_sorted(part, run, count) for part in (elements[:half], elements[half:]))
    return _merged(low + high[::-1], count)


def _pass(
    keys: _Keys, ways: int, distance: int, kept: int, is_mirrored: bool, steps: _Steps
) -> _Keys:
    """Make `kept` elements of each set. If mirrored, each block's second half is read backwards."""
    *outer, length = keys[0].shape

    def results(at: Shape) -> list[Expr]:
        *row, place = at
        start, step = place // (kept * distance) * (ways * distance), place % distance
        places = [way * distance + step for way in range(ways)]
        if is_mirrored:
            places[ways // 2 :] = [ways * distance - 1 - x for x in places[: ways // 2]]
        made, *others = steps([[key[(*row, start + x)] for key in keys] for x in places])
        for way, other in enumerate(others, 1):
            is_here = ex.from_index(place // distance % kept).eq(way)
            made = [select(is_here, *pair) for pair in zip(other, made, strict=True)]
        return list(made)

    return compute_all((*outer, length // ways * kept), results)


def order_by_network(values: Value, count: Index) -> Value:
    """The places of each row's first `count` integers in sorted order."""
    length, wanted = power_of_two_from(values.shape[-1]), power_of_two_from(count)

    def first_keys(at: Shape) -> list[Expr]:
        value, place = or_else(values, at, values.dtype.highest), ex.from_index(at[-1])
        return [value, place] if value.dtype is int64 else [value.cast(int64) << 32 | place]

    keys: _Keys = compute_all((*values.shape[:-1], length), first_keys)
    run, most = 1, WAYS // len(keys)
    # Once runs are as long as what is wanted, the larger half of each merge is dropped.
    while run < (left := ix.hint(keys[0].shape[-1])):
        if run < most:
            ways = min(most, left)
            kept = min(ways, wanted)
            keys = _pass(
                keys, ways, 1, kept, False, functools.partial(_sorted, run=run, count=kept)
            )
            run = kept
        else:
            keys, run = _merge_runs(keys, run, most, run == wanted), min(2 * run, wanted)
    return op.cast(narrowed(keys[-1], values.rank - 1, 0, count), int32)


def _merge_runs(keys: _Keys, run: int, most: int, is_halved: bool) -> _Keys:
    """Merge each two runs. The first pass takes the odd steps, so all merges share the others."""
    distance = 1
    while distance * most <= run:
        distance *= most
    ways = 2 * run // distance
    kept = ways // 2 if is_halved else ways
    keys = _pass(keys, ways, distance, kept, True, functools.partial(_merged, count=kept))
    while distance > 1:
        distance //= most
        keys = _pass(keys, most, distance, most, False, functools.partial(_merged, count=most))
    return keys
