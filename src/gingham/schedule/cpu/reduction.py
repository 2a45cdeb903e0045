"""Reductions: vectors run along the reduced axis or across outputs, whichever is contiguous."""

from gingham.graph import expr as ex
from gingham.graph import index as ix
from gingham.graph.dtypes import float32, float64
from gingham.graph.index import Axis
from gingham.graph.kernel import Kernel, Reduction, points
from gingham.graph.passes.costs import strided_count
from gingham.graph.values import identity_of
from gingham.loops.builder import Builder
from gingham.loops.ir import Launch, Reg, Variable
from gingham.loops.point import Point
from gingham.schedule.cpu.contraction.prefetch import CACHE_LINE, FAR_BYTES
from gingham.schedule.cpu.nest import TaskGrid
from gingham.schedule.cpu.pointwise import LEAST_WORK_PER_TASK, LINE, longest_chain
from gingham.schedule.cpu.spec import CPUSpec
from gingham.schedule.partials import split_off_epilogue
from gingham.schedule.positions import Position
from gingham.schedule.siblings import totals_of
from gingham.schedule.spans import Segments, Span, block_span, sweep

# Independent accumulators, which hide the latency of each addition.
UNROLL = 4
# A float32 accumulator takes at most this many terms before it is added to a float64 total.
TERMS_PER_RUN = 256
# Bodies longer than this are not unrolled: they have parallel work enough.
SHORT_BODY_NODES = 24
# A term with a longer chain of steps, such as `exp`, takes two vectors at once along a long row.
LONG_TERM = 16
LONG_ROW = 512
# Half of the smallest level 2 cache in use.
BLOCK_BYTES = 256 << 10
# The hardware does not follow steps that lie far apart, so each asks for one this far ahead.
STEPS_AHEAD = 12


def schedule_reduction(kernel: Kernel, cpu: CPUSpec) -> tuple[Launch, Kernel | None]:
    reduction = kernel.reduction
    assert reduction
    nodes, sums = len(ex.walk(kernel.expressions)), len(totals_of(reduction))
    along = _vector_axis(kernel, cpu.lanes(float32))
    width = cpu.lanes(float32)
    if nodes <= SHORT_BODY_NODES and isinstance(along.extent, int) and along.extent >= 2 * width:
        # What is left over is one vector, and a long one of an odd length is taken apart.
        fitting = (n for n in (UNROLL, 3, 2) if along.extent % (n * width) <= width)
        most = min(along.extent // width, cpu.accumulators // sums)
        width *= next((n for n in fitting if n <= most), 1)
    elif along in kernel.axes and sums <= 2:
        # Each step may lie in a cache line of its own, which one AVX2 vector would half use.
        is_even = isinstance(along.extent, int) and along.extent % LINE == 0
        width = max(width, LINE) if is_even else width
    is_long_row = ix.hint(along.extent) >= LONG_ROW
    if sums == 1 and is_long_row and longest_chain([reduction.body]) > LONG_TERM:
        width = max(width, 2 * cpu.lanes(float32))
    across = along in kernel.axes
    inner = reduction.axes[-1] if across else along
    steps = 1 if across else width
    segments = Segments(reduction.axes, inner, TERMS_PER_RUN * steps, steps)

    wanted = cpu.tasks_for(ix.hint(points(kernel.all_axes)) * nodes, LEAST_WORK_PER_TASK)
    count = ix.hint(segments.count)
    blocks = min(_cache_blocks(kernel), count) if across else 1
    grid = TaskGrid(kernel.axes, -(-wanted // blocks), width if across else 1)
    share = -(-count * ix.hint(grid.tasks) // wanted) if blocks == 1 else -(-count // blocks)
    is_split = (blocks > 1 or 2 * ix.hint(grid.tasks) <= wanted) and share < count

    builder = Builder()
    task, tasks, stores, finish = builder.task(), grid.tasks, kernel.stores, None
    own: Position = {}
    span = Span(0, builder.size(segments.count), None)
    if is_split:
        part, first, finish = split_off_epilogue(kernel, ix.ceil_div(segments.count, share))
        stores = first.stores
        own[part], task = builder.divmod(task, builder.size(grid.tasks))
        span = block_span(builder, own[part], share, segments.count)
        tasks = tasks * part.extent
    for position, lanes in grid.visit(builder, task):
        fold = _Fold(builder, reduction, segments, lanes)
        for segment in builder.loop(span.start, span.stop):
            fold.add_segment(position, segment, along, lanes if across else width)
        Point(builder, position | own, along, lanes).store(stores, fold.results())
    return builder.finish(f"reduce {reduction.op}", tasks, points(kernel.all_axes) * sums), finish


def _cache_blocks(kernel: Kernel) -> int:
    """How many blocks of steps to take, so that each stays cached while all outputs sweep it."""
    steps, outputs = kernel.steps, kernel.axes
    nbytes = 0
    for buffer, (address,) in ex.loads_in([kernel.term]):
        strides = {
            axis: abs(ix.hint(ix.stride_along(address, axis) or 0)) for axis in kernel.all_axes
        }
        # An output axis that lies outside the steps is a block already.
        longest = max(strides[axis] for axis in steps)
        apart = points(axis for axis in outputs if strides[axis] > longest)
        nbytes += bool(longest) * ix.hint(buffer.numel) * buffer.dtype.size // ix.hint(apart)
    blocks = min(nbytes // BLOCK_BYTES, ix.hint(points(steps)) // TERMS_PER_RUN)
    return blocks if blocks > 2 else 1


def _vector_axis(kernel: Kernel, lanes: int) -> Axis:
    addresses = [indices[0] for _, indices in ex.loads_in([kernel.term])]

    def cost(axis: Axis) -> float:
        strided = strided_count(addresses, axis)
        return 1 / min(ix.hint(axis.extent), lanes) + strided / 2

    # On a tie prefer an output axis, which needs no sum across lanes.
    return min((*kernel.axes[-1:], *reversed(kernel.steps)), key=cost)


class _Fold:
    """The running total of `lanes` outputs."""

    def __init__(
        self, builder: Builder, reduction: Reduction, segments: Segments, lanes: int
    ) -> None:
        self._builder, self._reduction, self._segments = builder, reduction, segments
        self._dtype = reduction.body.dtype
        self._identity = identity_of(reduction.op, self._dtype)
        widen = self._dtype is float32 and reduction.op == "add" and segments.count != 1
        start = builder.const(self._identity, float64 if widen else self._dtype, lanes)
        self._terms = totals_of(reduction)
        self._totals = [builder.variable(start) for _ in self._terms]

    def _combine(self, variable: Variable, value: Reg) -> None:
        builder, op = self._builder, self._reduction.op
        if value.lanes != variable.lanes:
            value = builder.fold_lanes(op, value)
        value = builder.cast(value, variable.dtype)
        builder.assign(variable, builder.op(op, builder.read(variable), value))

    def add_segment(self, position: Position, segment: Reg, along: Axis, width: int) -> None:
        builder, inner = self._builder, self._segments.inner
        outer, span = self._segments.open(builder, segment)
        start = builder.const(self._identity, self._dtype, width)
        runs = [builder.variable(start) for _ in self._terms]
        for at, lanes in sweep(builder, span, width if along == inner else 1):
            lanes = lanes if along == inner else width
            point = Point(builder, position | outer | {inner: at}, along, lanes)
            if along != inner:
                self._prefetch(point, along)
            values = point.values(self._terms.values())
            for into, value in zip(runs if lanes == width else self._totals, values, strict=True):
                self._combine(into, value)
        for total, run in zip(self._totals, runs, strict=True):
            self._combine(total, builder.read(run))

    def _prefetch(self, point: Point, along: Axis) -> None:
        for buffer, (address,) in ex.loads_in(self._terms.values()):
            step, size = ix.stride_along(address, self._segments.inner) or 0, buffer.dtype.size
            is_far = ix.hint(step) * size >= FAR_BYTES
            is_large = ix.hint(buffer.numel) * size > 8 * BLOCK_BYTES
            if is_far and is_large and ix.stride_along(address, along) == 1:
                for lane in range(0, point.lanes, CACHE_LINE // size):
                    ahead = point.index(address + STEPS_AHEAD * step + lane)
                    self._builder.prefetch(self._builder.buffer(buffer), ahead)

    def results(self) -> dict[int, Reg]:
        builder, pairs = self._builder, zip(self._terms, self._totals, strict=True)
        return {term.attr: builder.cast(builder.read(total), self._dtype) for term, total in pairs}
