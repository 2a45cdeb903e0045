"""The loop nest of a map's or a reduction's outputs."""

from collections.abc import Iterator

from gingham.graph import index as ix
from gingham.graph.index import Axis, Index
from gingham.graph.kernel import points
from gingham.loops.builder import Builder
from gingham.loops.ir import Reg
from gingham.schedule.positions import Position, unflatten
from gingham.schedule.spans import Span, sweep


class TaskGrid:
    """Deals a nest of axes to tasks: the outermost axes are dealt singly, the next in chunks."""

    def __init__(self, axes: tuple[Axis, ...], wanted: int, lanes: int) -> None:
        self._axes, self._lanes = axes, lanes
        self._dealt = 0
        while self._dealt < len(axes) - 1 and ix.hint(points(axes[: self._dealt + 1])) < wanted:
            self._dealt += 1
        singles = points(axes[: self._dealt])
        extent = axes[self._dealt].extent if axes else 1
        multiple = lanes if self._dealt == len(axes) - 1 else 1
        chunks = -(-wanted // ix.hint(singles))
        self._chunk: Index = ix.ceil_div(extent, chunks * multiple) * multiple
        self._chunks = ix.ceil_div(extent, self._chunk)
        self.tasks = singles * self._chunks

    def visit(
        self, builder: Builder, task: Reg, any_length: bool = False
    ) -> Iterator[tuple[Position, int]]:
        """Each (position, lanes) of this task. With `any_length`, no extent is compiled in."""
        if not self._axes:
            yield {}, 1
            return
        chunked, *inner = self._axes[self._dealt :]
        size = builder.size_parameter if any_length else builder.size
        single, chunk = builder.divmod(task, size(self._chunks)) if self._dealt else (0, task)
        position = unflatten(builder, single, self._axes[: self._dealt])
        if self._chunks == 1 and not any_length:
            span = Span(0, size(chunked.extent), chunked.extent)
        else:
            start = builder.mul(chunk, size(self._chunk))
            stop = builder.op("min", builder.add(start, size(self._chunk)), size(chunked.extent))
            span = Span(start, stop, None if any_length else chunked.extent)
        yield from self._nest(builder, position, [chunked, *inner], span)

    def _nest(
        self, builder: Builder, position: Position, axes: list[Axis], span: Span
    ) -> Iterator[tuple[Position, int]]:
        axis, *inner = axes
        if not inner:
            for at, lanes in sweep(builder, span, self._lanes):
                yield position | {axis: at}, lanes
            return
        whole = Span(0, builder.size(inner[0].extent), inner[0].extent)
        for at in builder.loop(span.start, span.stop):
            yield from self._nest(builder, position | {axis: at}, inner, whole)
