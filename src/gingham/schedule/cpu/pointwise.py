"""Maps and scatters: one pass over the kernel's axes, in vectors along the innermost."""

from collections.abc import Iterable
from dataclasses import replace

from gingham.graph import expr as ex
from gingham.graph import index as ix
from gingham.graph.dtypes import float32
from gingham.graph.index import Axis
from gingham.graph.kernel import Kernel, axes_in, points
from gingham.graph.passes.costs import distance
from gingham.loops.builder import Builder
from gingham.loops.ir import Launch
from gingham.loops.point import Point
from gingham.schedule.cases import with_cases_unrolled
from gingham.schedule.cpu.nest import TaskGrid
from gingham.schedule.cpu.scatter import scatter_by_owner, writes_whole_rows
from gingham.schedule.cpu.spec import CPUSpec

# Elements times instructions: a few microseconds, against about 0.1 to hand out a task.
LEAST_WORK_PER_TASK = 1 << 16
# The float32 elements of a cache line.
LINE = 16
# A processor overlaps turns of a loop with shorter chains by itself. GELU's has about 35 steps.
LONG_CHAIN = 28


def _in_bands(kernel: Kernel, lanes: int) -> Kernel:
    """Make a transposing map go a vector's width at a time, to use up each cache line."""
    if len(kernel.axes) < 2:
        return kernel
    *outer, inner = kernel.axes
    addresses = [address for _, (address,) in kernel.reads() + kernel.writes()]
    crossing = [address for address in addresses if (distance(address, inner) or 0) >= LINE]
    across = next((axis for axis in outer for a in crossing if distance(a, axis) == 1), None)
    if across is None or not isinstance(inner.extent, int) or inner.extent % lanes:
        return kernel
    band, lane = Axis("band", inner.extent // lanes), Axis("lane", lanes)
    outer.remove(across)
    banded = kernel.with_axes({inner: band.index * lanes + lane.index})
    return replace(banded, axes=(*outer, band, across, lane))


def longest_chain(roots: Iterable[ex.Expr]) -> int:
    chains: dict[ex.Expr, int] = {}
    for node in ex.walk(roots):
        chains[node] = 1 + max(map(chains.__getitem__, node.args), default=0)
    return max(chains.values())


def lanes_to_hide_latency(kernel: Kernel, lanes: int) -> int:
    """Take two vectors at once if each result waits on a long chain, and the rows are even."""
    extent = kernel.axes[-1].extent if kernel.axes else 1
    is_even = isinstance(extent, int) and extent % (2 * lanes) == 0
    is_long = longest_chain(store.value for store in kernel.stores) > LONG_CHAIN
    return 2 * lanes if is_even and is_long else lanes


def schedule_pointwise(kernel: Kernel, cpu: CPUSpec) -> Launch:
    lanes = cpu.lanes(float32)
    collides = kernel.may_collide
    if not (collides or any(store.combine for store in kernel.stores)):
        kernel = _in_bands(with_cases_unrolled(kernel), lanes)
        lanes = lanes_to_hide_latency(kernel, lanes)
    axes = kernel.axes
    work = ix.hint(points(axes)) * (len(ex.walk(kernel.expressions)) + len(kernel.stores))
    wanted = cpu.tasks_for(work, LEAST_WORK_PER_TASK)
    targets = ex.lookups_in(index for store in kernel.stores for index in store.indices)
    if collides and wanted > 1 and writes_whole_rows(kernel):
        return scatter_by_owner(kernel, min(wanted, cpu.threads), lanes)
    if collides:
        # Points may share a target, so one thread takes them in order. Lanes write in order too.
        wanted = 1
        if axes and axes[-1] in axes_in(indices[0] for _, indices in targets):
            lanes = 1
    builder = Builder()
    grid = TaskGrid(axes, wanted, lanes)
    # An optimizer's update is then one kernel for all of a model's tensors.
    any_length = len(axes) == 1
    for position, width in grid.visit(builder, builder.task(), any_length):
        Point(builder, position, axes[-1] if axes else None, width).store(kernel.stores)
    return builder.finish("map", grid.tasks, flops=0)
