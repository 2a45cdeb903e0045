"""Maps: a thread for each vector, with neighbouring threads on neighbouring addresses."""

from dataclasses import replace

from gingham.graph import expr as ex
from gingham.graph import index as ix
from gingham.graph.index import Axis, Index
from gingham.graph.kernel import Kernel, dense_address, points, position_at
from gingham.graph.passes.costs import distance, strided_count
from gingham.loops.builder import Builder
from gingham.loops.ir import Launch
from gingham.loops.point import Point
from gingham.schedule.cases import with_cases_unrolled
from gingham.schedule.gpu import grid
from gingham.schedule.gpu.narrowing import index_dtype
from gingham.schedule.gpu.spec import GPUSpec, power_below
from gingham.schedule.positions import Position, unflatten

# A transposing map is walked in squares of this side, so that both ends use whole cache lines.
PATCH = 16
# A longer body has work enough for each load, and four copies of it are slow to compile.
SHORT_BODY_NODES = 96


def schedule_pointwise(kernel: Kernel, gpu: GPUSpec) -> Launch:
    if in_pairs := _in_whole_words(kernel, gpu):
        return _linear(in_pairs, gpu, lanes=2)
    if not (_shared_words(kernel, gpu) or any(store.combine for store in kernel.stores)):
        kernel = with_cases_unrolled(kernel)
    if len(kernel.axes) < 2:
        return _linear(kernel, gpu, _lanes(kernel, gpu) if kernel.axes else 1)
    *outer, inner = kernel.axes
    lanes = _lanes(kernel, gpu)
    if gpu.is_cpu:
        lanes = min(lanes, power_below(ix.hint(inner.extent)))
    # How many neighbouring threads go along each of the two axes of a patch.
    patch = {inner: 1}
    if crossing := _crossing_axis(kernel):
        outer.remove(crossing)
        patch = {crossing: PATCH, inner: max(PATCH // lanes, 1)}
    steps = {axis: threads * (lanes if axis == inner else 1) for axis, threads in patch.items()}
    blocks = [Axis(f"{a.name}.block", ix.ceil_div(a.extent, step)) for a, step in steps.items()]
    within = [Axis(f"{axis.name}.thread", threads) for axis, threads in patch.items()]
    count = points([*outer, *blocks, *within])

    threads = grid.group_size(count, gpu)
    builder = Builder(index_dtype(kernel), threads)
    flat = grid.global_thread(builder)
    position = unflatten(builder, flat, [*outer, *blocks, *within])
    inside = [grid.below(builder, flat, count, threads)]
    for (axis, step), block, thread in zip(steps.items(), blocks, within, strict=True):
        index = block.index * step + thread.index * (step // patch[axis])
        position[axis] = Point(builder, position).index(index)
        inside.append(grid.below(builder, position[axis], axis.extent, step))
    with builder.only_if(builder.all(inside)):
        pieces = [(position[inner], lanes)]
        stop = builder.size(inner.extent)
        is_whole = inner.extent % lanes == 0
        for at, width in pieces if is_whole else grid.cover(builder, position[inner], stop, lanes):
            Point(builder, position | {inner: at}, inner, width).store(kernel.stores)
    return builder.finish("map", ix.ceil_div(count, threads), flops=0)


def _shared_words(kernel: Kernel, gpu: GPUSpec) -> list[Index]:
    """The addresses of the halves that it writes, where writing one alone takes two atomics."""
    halves = [address for buffer, (address,) in kernel.writes() if buffer.dtype.size == 2]
    return [] if gpu.writes_lanes else halves


def _in_whole_words(kernel: Kernel, gpu: GPUSpec) -> Kernel | None:
    """The map along the halves that it writes, if it would otherwise write them one by one."""
    halves = _shared_words(kernel, gpu)
    if not (halves and kernel.axes) or _lanes(kernel, gpu) > 1:
        return None
    axes = sorted(kernel.axes, key=lambda axis: -(distance(halves[0], axis) or 0))
    if set(halves) != {dense_address(axes)} or points(axes) % 2 != 0:
        return None
    element = Axis("element", points(axes))
    return replace(kernel.with_axes(position_at(element.index, axes)), axes=(element,))


def _linear(kernel: Kernel, gpu: GPUSpec, lanes: int) -> Launch:
    """Schedule a map of one axis. Its length is an argument, so all updates share one kernel."""
    axis = kernel.axes[0] if kernel.axes else Axis("point", 1)
    threads = grid.group_size(gpu.fill * grid.CPU_THREADS, gpu) if kernel.axes else 1
    builder = Builder(index_dtype(kernel), threads)
    at, stop = builder.mul(grid.global_thread(builder), lanes), builder.size_parameter(axis.extent)
    position: Position = {axis: at}
    if gpu.is_cpu and lanes > 1:
        for position[axis], width in grid.cover(builder, at, stop, lanes):
            Point(builder, position, axis, width).store(kernel.stores)
    else:
        with builder.only_if(builder.op("lt", at, stop)):
            Point(builder, position, axis, lanes).store(kernel.stores)
    return builder.finish("map", ix.ceil_div(axis.extent, threads * lanes), flops=0)


def _lanes(kernel: Kernel, gpu: GPUSpec) -> int:
    inner = kernel.axes[-1]
    if gpu.is_cpu:
        return gpu.lanes
    is_strided = strided_count((where[0] for _, where in kernel.writes()), inner)
    is_long = len(ex.walk(kernel.expressions)) > SHORT_BODY_NODES
    return 1 if is_strided or is_long or inner.extent % gpu.lanes != 0 else gpu.lanes


def _crossing_axis(kernel: Kernel) -> Axis | None:
    """An outer axis along which an access is contiguous that is not along the innermost."""
    *outer, inner = kernel.axes
    accesses = kernel.writes() + kernel.reads()
    strided = [where[0] for _, where in accesses if strided_count(where, inner)]
    for axis in reversed(outer):
        is_long = min(ix.hint(axis.extent), ix.hint(inner.extent)) >= PATCH // 2
        if is_long and any(ix.stride_along(address, axis) == 1 for address in strided):
            return axis
    return None
