"""The CPU family: threads take tasks, and every inner loop uses explicit vectors."""

from collections.abc import Iterable

from gingham.graph.kernel import Kernel
from gingham.graph.passes.pipeline import Fused
from gingham.loops.functions import expand
from gingham.loops.ir import Launch
from gingham.schedule.cache import ScheduleCache
from gingham.schedule.cpu.attention import schedule_attention
from gingham.schedule.cpu.blas import schedule_blas
from gingham.schedule.cpu.contraction import schedule_contraction
from gingham.schedule.cpu.depthwise import unrolled, with_adjacent_operands, with_taps_joined
from gingham.schedule.cpu.pairs import paired, widened
from gingham.schedule.cpu.pointwise import schedule_pointwise
from gingham.schedule.cpu.quantized import schedule_quantized
from gingham.schedule.cpu.reduction import schedule_reduction
from gingham.schedule.cpu.spec import CPUSpec
from gingham.schedule.cpu.winograd import schedule_winograd
from gingham.schedule.siblings import with_siblings_joined


def schedule(fused: Fused, cpu: CPUSpec, cache: ScheduleCache[CPUSpec]) -> list[Launch]:
    """Run the family's passes, then schedule each kernel through a cache of `schedule_kernel`."""
    kernels = with_siblings_joined(fused.kernels)
    return [launch for kernel in kernels for launch in cache.launches(kernel, cpu)]


def schedule_kernel(kernel: Kernel, cpu: CPUSpec) -> list[Launch]:
    return _launches([kernel.rewritten(lambda root: expand(root, kept=cpu.conversions))], cpu)


def _launches(work: Iterable[Launch | Kernel | None], cpu: CPUSpec) -> list[Launch]:
    """Schedule each kernel by its template, which may leave more kernels before and after."""
    launches = []
    for item in filter(None, work):
        if isinstance(item, Launch):
            launches.append(item)
        elif item.reduction is None:
            launches.append(schedule_pointwise(item, cpu))
        elif item.reduction.is_narrow:
            launches += _launches(paired(item, cpu) or widened(item, cpu), cpu)
        elif item.reduction.attention:
            launches += _launches(schedule_attention(item, cpu), cpu)
        elif item.reduction.stencil:
            launches += _launches(schedule_winograd(item, cpu), cpu)
        elif item.reduction.is_quantized:
            launches += schedule_quantized(item, cpu)
        elif item.reduction.is_contraction:
            by_library = cpu.has_blas and schedule_blas(item)
            launches += _launches(by_library or schedule_contraction(item, cpu), cpu)
        else:
            *copies, item = with_adjacent_operands(item)
            item = unrolled(item)
            rest = schedule_reduction(with_taps_joined(item), cpu) if item.reduction else [item]
            launches += _launches([*copies, *rest], cpu)
    return launches
