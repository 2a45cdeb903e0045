"""Half types on a GPU, whose printers have conversions of their own."""

from gingham.graph import expr as ex
from gingham.graph.kernel import Kernel, as_widened
from gingham.loops.functions import expand
from gingham.schedule.gpu.spec import GPUSpec


def expanded(kernel: Kernel, gpu: GPUSpec) -> Kernel:
    """Spell out each function in plain arithmetic, apart from those that the target has."""
    return kernel.rewritten(lambda root: expand(root, kept=gpu.conversions))


def with_wide_factors(kernel: Kernel, gpu: GPUSpec) -> Kernel:
    """The same product, widening each half as it is loaded."""
    factors = tuple(map(as_widened, kernel.term.args))
    return expanded(kernel.with_reduction(body=ex.node("mul", kernel.term.dtype, factors)), gpu)
