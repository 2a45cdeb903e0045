"""The CPU family: threads take tasks, and every inner loop uses explicit vectors."""

from gingham.graph.kernel import Kernel
from gingham.loops.functions import expand
from gingham.loops.ir import Launch
from gingham.schedule.cpu.contraction import schedule_contraction
from gingham.schedule.cpu.machine import Machine
from gingham.schedule.cpu.pointwise import schedule_pointwise
from gingham.schedule.cpu.reduction import schedule_reduction
from gingham.schedule.cpu.winograd import schedule_winograd


def schedule(kernel: Kernel, machine: Machine) -> list[Launch]:
    kernel = kernel.rewritten(expand)
    if kernel.reduction is None:
        return [schedule_pointwise(kernel, machine)]
    if kernel.reduction.stencil:
        work = schedule_winograd(kernel, machine)
        return [x for w in work for x in ([w] if isinstance(w, Launch) else schedule(w, machine))]
    template = schedule_contraction if kernel.reduction.is_contraction else schedule_reduction
    launch, rest = template(kernel, machine)
    return [launch, *schedule(rest, machine)] if rest else [launch]
