"""Winograd's method for 3x3 convolutions, in one launch or through memory."""

from gingham.graph.kernel import Kernel
from gingham.loops.ir import Launch
from gingham.schedule.gpu.spec import GPUSpec
from gingham.schedule.gpu.winograd.fused import LOCAL_BYTES, THREADS, Fused
from gingham.schedule.gpu.winograd.stored import through_memory


def schedule_winograd(kernel: Kernel, gpu: GPUSpec) -> list[Launch | Kernel]:
    if not kernel.stencil.is_fused:
        return through_memory(kernel, gpu)
    if gpu.threads < THREADS or gpu.local_bytes < LOCAL_BYTES:
        return [kernel.with_reduction(stencil=None)]
    return Fused(kernel, gpu).launches()
