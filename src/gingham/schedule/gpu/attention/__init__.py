"""Attention and its gradient. A block of scores never leaves its workgroup."""

from gingham.graph.kernel import Kernel
from gingham.loops.ir import Launch
from gingham.schedule.gpu.attention.backward import Backward
from gingham.schedule.gpu.attention.forward import Forward
from gingham.schedule.gpu.spec import GPUSpec


def schedule_attention(kernel: Kernel, gpu: GPUSpec) -> Launch:
    return (Backward if kernel.attention.is_gradient else Forward)(kernel, gpu).launch()
