"""Pooling over two dimensions. Gradients gather from the few windows that cover each pixel."""

import itertools
import math
from collections.abc import Callable, Sequence

from gingham.graph import expr as ex
from gingham.graph import index as ix
from gingham.graph.dtypes import int32, int64, uint8
from gingham.graph.expr import Expr, select
from gingham.graph.index import Index, Shape
from gingham.graph.values import Value, compute, reduce, unrolled
from gingham.lowering import operands as op
from gingham.lowering.registry import lowering, require
from gingham.lowering.strides import channels_last_if
from gingham.lowering.windows import Window, make_windows, or_else

# Windows up to this size become straight-line code, which fuses with its neighbours.
UNROLLED_TAPS = 9


def _fold(name: str, shape: Shape, taps: Shape, body: Callable[[Shape, Shape], Expr]) -> Value:
    is_small = all(isinstance(n, int) for n in taps) and ix.product(taps) <= UNROLLED_TAPS
    return (unrolled if is_small else reduce)(name, shape, taps, body)


class _Pool:
    def __init__(self, x: Value, settings: Sequence[Shape], ceil_mode: bool) -> None:
        op.require_floats(x)
        require(x.rank in (3, 4) and not x.is_empty, "this shape")
        taps, stride, *rest = settings
        self.x = x
        self.windows = make_windows(2, taps, stride or taps, *rest)
        require(all(2 * w.padding <= w.taps for w in self.windows), "this much padding")
        self.taps = tuple(window.taps for window in self.windows)
        places = map(Window.places, self.windows, x.shape[-2:], [ceil_mode] * 2)
        self.shape = (*x.shape[:-2], *places)

    def source(self, place: Shape, tap: Shape) -> Shape:
        return (*place[:-2], *map(Window.source, self.windows, place[-2:], tap))

    def tap_number(self, tap: Sequence[Index]) -> Expr:
        return ex.from_index(tap[0] * self.taps[1] + tap[1], int32)

    def spread_back(self, grad: Value, share: Callable[[Shape, Shape, Shape], Expr]) -> Value:
        """Sum `share(pixel, place, tap)` over the windows that cover each pixel."""
        require(ix.same_shape(grad.shape, self.shape), "a gradient of this shape")
        op.require_floats(grad, self.x)

        def term(pixel: Shape, back: Shape) -> Expr:
            places, offsets = [], []
            for window, index, step in zip(self.windows, pixel[-2:], back, strict=True):
                places.append((index + window.padding) // window.stride - step)
                offsets.append((index + window.padding) % window.stride + step * window.stride)
            taps = [offset // w.dilation for offset, w in zip(offsets, self.windows, strict=True)]
            gaps = [offset % w.dilation for offset, w in zip(offsets, self.windows, strict=True)]
            covers = ex.inside((*places, *taps, *gaps), (*self.shape[-2:], *self.taps, 1, 1))
            place = (*pixel[:-2], *map(ix.clamp, places, self.shape[-2:]))
            return select(covers, share(pixel, place, tuple(taps)), 0)

        reach = tuple(-(-window.span // window.stride) for window in self.windows)
        return _fold("add", self.x.shape, reach, term)


@lowering("max_pool2d_with_indices", strides=channels_last_if(0))
def max_pool(
    x: Value, taps: Shape, stride: Shape, padding: Shape, dilation: Shape, ceil_mode: bool
) -> tuple[Value, Value]:
    pool = _Pool(x, (taps, stride, padding, dilation), ceil_mode)
    count = math.prod(pool.taps)

    def candidate(place: Shape, tap: Shape) -> Expr:
        return or_else(x, pool.source(place, tap), -math.inf)

    def priority(place: Shape, tap: Shape) -> Expr:
        """PyTorch picks the last NaN, or else the first maximum."""
        element, number = candidate(place, tap), pool.tap_number(tap)
        wins = element.eq(best[place]) & ex.inside(pool.source(place, tap), x.shape)
        return select(element.is_nan(), -1 - number, select(wins, number, count - 1))

    best = _fold("max", pool.shape, pool.taps, candidate)
    if count <= UNROLLED_TAPS:
        winner = compute(pool.shape, lambda place: _scan_window(pool, place, best, candidate))
        winner.partner = best
    else:
        first = reduce("min", pool.shape, pool.taps, priority)
        winner = compute(pool.shape, lambda at: select(first[at] < 0, -1 - first[at], first[at]))

    def flat_index(place: Shape) -> Expr:
        number, (rows, columns) = winner[place].cast(int64), pool.windows
        top, left = map(ex.from_index, pool.source(place, (0, 0))[-2:])
        row = top + number / columns.taps * rows.dilation
        column = left + ex.call("rem", number, columns.taps) * columns.dilation
        return row * ex.from_index(x.shape[-1]) + column

    indices = compute(pool.shape, flat_index)
    # The gradient reads this small number instead, so the int64 indices need never be stored.
    indices.derived["winner", *pool.windows] = winner
    return best, indices


def _scan_window(
    pool: _Pool, place: Shape, best: Value, candidate: Callable[[Shape, Shape], Expr]
) -> Expr:
    taps = list(itertools.product(*map(range, pool.taps)))
    winner = ex.const(0, int32)
    for tap in reversed(taps):
        inside = ex.inside(pool.source(place, tap), pool.x.shape)
        winner = select(
            candidate(place, tap).eq(best[place]) & inside, pool.tap_number(tap), winner
        )
    for tap in taps:
        winner = select(candidate(place, tap).is_nan(), pool.tap_number(tap), winner)
    return winner.cast(uint8)


@lowering("max_pool2d_with_indices_backward", strides=channels_last_if(1))
def max_pool_backward(
    grad: Value,
    x: Value,
    taps: Shape,
    stride: Shape,
    padding: Shape,
    dilation: Shape,
    ceil_mode: bool,
    indices: Value,
) -> Value:
    pool = _Pool(x, (taps, stride, padding, dilation), ceil_mode)
    require(indices.dtype is int64 and ix.same_shape(indices.shape, pool.shape), "these indices")
    winner = indices.derived.get(("winner", *pool.windows))

    def share(pixel: Shape, place: Shape, tap: Shape) -> Expr:
        if winner:
            chosen = winner[place].cast(int32).eq(pool.tap_number(tap))
        else:
            chosen = indices[place].eq(ex.from_index(pixel[-2] * x.shape[-1] + pixel[-1]))
        return select(chosen, grad[place], 0)

    return pool.spread_back(grad, share)


def _divisor(pool: _Pool, place: Shape, with_padding: bool, override: int | None) -> Expr:
    if override is not None:
        require(override != 0, "a divisor of zero")
        return ex.const(override, pool.x.dtype)
    count: Index = 1
    for window, index, size in zip(pool.windows, place[-2:], pool.x.shape[-2:], strict=True):
        start, border = window.source(index, 0), window.padding * with_padding
        count *= ix.minimum(start + window.taps, size + border) - ix.maximum(start, -border)
    return ex.from_index(count, pool.x.dtype)


@lowering("avg_pool2d", strides=channels_last_if(0))
def average_pool(
    x: Value,
    taps: Shape,
    stride: Shape,
    padding: Shape,
    ceil_mode: bool,
    with_padding: bool,
    override: int | None,
) -> Value:
    pool = _Pool(x, (taps, stride, padding, (1,)), ceil_mode)
    total = _fold("add", pool.shape, pool.taps, lambda at, t: or_else(x, pool.source(at, t), 0))
    return compute(pool.shape, lambda at: total[at] / _divisor(pool, at, with_padding, override))


@lowering("avg_pool2d_backward", strides=channels_last_if(1))
def average_pool_backward(
    grad: Value,
    x: Value,
    taps: Shape,
    stride: Shape,
    padding: Shape,
    ceil_mode: bool,
    with_padding: bool,
    override: int | None,
) -> Value:
    pool = _Pool(x, (taps, stride, padding, (1,)), ceil_mode)
    return pool.spread_back(
        grad, lambda _, at, __: grad[at] / _divisor(pool, at, with_padding, override)
    )


def _even_windows(x: Value, places: Shape) -> tuple[Shape, Shape, Shape, bool, bool, None]:
    """Average pooling's arguments, where an adaptive pool's windows all have one size."""
    require(x.rank in (3, 4) and len(places) == 2 and all(n > 0 for n in places), "this shape")
    pairs = list(zip(x.shape[-2:], places, strict=True))
    require(all(ix.same(size % n, 0) for size, n in pairs), "windows of unequal size")
    taps = tuple(size // n for size, n in pairs)
    return taps, taps, (0,), False, True, None


@lowering("_adaptive_avg_pool2d", strides=channels_last_if(0))
def adaptive_average_pool(x: Value, places: Shape) -> Value:
    pooled: Value = average_pool(x, *_even_windows(x, places))
    return pooled


@lowering("_adaptive_avg_pool2d_backward", strides=channels_last_if(1))
def adaptive_average_pool_backward(grad: Value, x: Value) -> Value:
    gradient: Value = average_pool_backward(grad, x, *_even_windows(x, grad.shape[-2:]))
    return gradient
