"""Runs along an axis, and the loops that cover them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from gingham.graph import index as ix
from gingham.graph.index import Axis, Index
from gingham.graph.kernel import points
from gingham.loops.builder import Builder, Int, constant_of
from gingham.loops.ir import Reg
from gingham.schedule.positions import Position, round_up, unflatten


def even_share(total: int, at_most: int, multiple: int = 1) -> int:
    """The block size that covers `total` in as few blocks as `at_most` allows, evenly."""
    blocks = -(-total // max(at_most // multiple * multiple, multiple))
    return round_up(-(-total // blocks), multiple)


@dataclass(frozen=True)
class Span:
    """`start <= i < stop` on one axis. `start` is a multiple of any vector width in use."""

    start: Int
    stop: Int
    # The axis's extent, if spans end either there or on a multiple of the vector width.
    extent: Index | None


def block_span(builder: Builder, block: Int, size: int, extent: Index) -> Span:
    """The `block`th run of `size` along an axis."""
    if isinstance(extent, int) and extent <= size:
        return Span(0, extent, extent)
    start = builder.mul(block, size)
    stop = builder.op("min", builder.add(start, size), builder.size(extent))
    return Span(start, stop, extent)


def sweep(builder: Builder, span: Span, lanes: int) -> Iterator[tuple[Reg, int]]:
    """Cover a span with (start, lanes) pieces: whole vectors, and then what is left over.

    A known remainder is one narrow vector; an unknown one goes element by element.
    """
    known = span.extent % lanes if isinstance(span.extent, int) else None
    if lanes == 1 or known == 0:
        yield from ((at, lanes) for at in builder.loop(span.start, span.stop, lanes))
        return
    whole = builder.round_down(span.stop, lanes)
    yield from ((at, lanes) for at in builder.loop(span.start, whole, lanes))
    if known is None:
        yield from ((at, 1) for at in builder.loop(whole, span.stop))
    elif constant_of(span.stop) is not None:
        yield whole, known
    else:
        with builder.when(builder.op("lt", whole, span.stop)):
            yield whole, known


class Segments:
    """A reduction's steps, as runs of at most `length` along one inner axis.

    Runs are the unit of blocking, and of sharing one long reduction among tasks.
    """

    def __init__(self, axes: Sequence[Axis], inner: Axis, longest: int, multiple: int) -> None:
        self.inner = inner
        self._outer = [axis for axis in axes if axis != inner]
        extent = inner.extent
        if isinstance(extent, int):
            self.length = extent if extent <= longest else even_share(extent, longest, multiple)
        else:
            self.length = round_up(min(longest, 2 * ix.hint(extent)), multiple)
        self._runs = ix.ceil_div(extent, self.length)
        self.count = points(self._outer) * self._runs

    def open(self, builder: Builder, segment: Int) -> tuple[Position, Span]:
        outer, run = builder.divmod(segment, builder.size(self._runs))
        span = block_span(builder, run, self.length, self.inner.extent)
        return unflatten(builder, outer, self._outer), span

    def length_of(self, builder: Builder, segment: Int) -> Int:
        if self.inner.extent % self.length == 0:
            return self.length
        run = self.open(builder, segment)[1]
        return builder.sub(run.stop, run.start)
