"""Attention and its gradient, a block of scores at a time."""

from gingham.graph.kernel import Kernel
from gingham.loops.ir import Launch
from gingham.schedule.cpu.attention.backward import Backward
from gingham.schedule.cpu.attention.forward import Forward
from gingham.schedule.cpu.spec import CPUSpec


def schedule_attention(kernel: Kernel, cpu: CPUSpec) -> list[Launch | Kernel]:
    if kernel.attention.is_gradient:
        return Backward(kernel, cpu).launches()
    return [Forward(kernel, cpu).launch()]
