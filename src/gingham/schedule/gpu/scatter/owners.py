"""A scatter with few indices, or with enough other axes to fill the device.

Each target has one owner among the threads. All scan the indices, and each applies the elements
that it owns, in order: the result is PyTorch's on the CPU, bit for bit.
"""

from gingham.graph import index as ix
from gingham.graph.index import Axis
from gingham.graph.kernel import Kernel, points
from gingham.loops.builder import Builder
from gingham.loops.ir import Launch
from gingham.loops.point import Point
from gingham.schedule.gpu import grid
from gingham.schedule.gpu.narrowing import index_dtype
from gingham.schedule.gpu.scatter.radix_sort import STEP_COST
from gingham.schedule.gpu.spec import GPUSpec, power_below
from gingham.schedule.positions import unflatten

# Keeps a launch short, and its loop within what Mesa's lavapipe runs: 65,535 turns.
MOST_STEPS = 1 << 15
STEPS_PER_OWNER = 4


def free_axes(kernel: Kernel) -> list[Axis]:
    """The axes on which two points that differ never share a target."""
    ((_, (address,)),) = kernel.writes()
    direct = [atom for monomial, _ in ix.terms_of(address) for atom in monomial]
    return [axis for axis in kernel.axes if axis in direct]


def by_owners(kernel: Kernel, gpu: GPUSpec) -> list[Launch]:
    ((_, (address,)),) = kernel.writes()
    lookups = [atom for atom in ix.atoms_of(address) if isinstance(atom, ix.Lookup)]
    free = free_axes(kernel)
    serial = [axis for axis in kernel.axes if axis not in free]
    along = free[-1] if free else None
    lanes = 1
    if along and ix.stride_along(address, along) == 1:
        lanes = grid.dividing_lanes(along.extent, gpu.lanes)
    items, steps = points(grid.in_vectors(free, lanes)), points(serial)
    owners = power_below(min(gpu.fill // ix.hint(items), ix.hint(steps) // STEPS_PER_OWNER))
    owners = owners if lookups else 1
    threads = grid.group_size(items * owners, gpu)

    def launch(first_step: int) -> Launch:
        builder = Builder(index_dtype(kernel), threads)
        flat = grid.global_thread(builder)
        owner, item = builder.divmod(flat, builder.size(items))
        position = grid.vector_position(builder, item, free, lanes)
        start = builder.size_parameter(first_step)
        stop = builder.op("min", builder.add(start, MOST_STEPS), builder.size(steps))
        with builder.only_if(grid.below(builder, flat, items * owners, threads)):
            for step in builder.loop(start, stop):
                here = position | unflatten(builder, step, serial)
                point = Point(builder, here, along, lanes)
                key = builder.add(*(point.index(lookup.index) for lookup in lookups))
                is_own = builder.op("eq", builder.op("and", key, owners - 1), owner)
                with builder.only_if(is_own if owners > 1 else builder.true()):
                    point.store(kernel.stores)
        work = items * owners * ix.minimum(steps - first_step, MOST_STEPS) * STEP_COST
        return builder.finish("scatter", ix.ceil_div(items * owners, threads), work)

    return [launch(turn * MOST_STEPS) for turn in range(ix.ceil_div(steps, MOST_STEPS))]
