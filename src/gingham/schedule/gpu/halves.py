"""Half types on a GPU, whose printers have conversions of their own."""

from gingham.graph import expr as ex
from gingham.graph.dtypes import DType, float16, float32, int32
from gingham.graph.kernel import Kernel, as_widened
from gingham.loops.builder import Builder
from gingham.loops.functions import expand
from gingham.loops.ir import Reg
from gingham.schedule.gpu.spec import GPUSpec


def expanded(kernel: Kernel, gpu: GPUSpec) -> Kernel:
    """Spell out each function in plain arithmetic, apart from those that the target has."""
    return kernel.rewritten(lambda root: expand(root, kept=gpu.conversions))


def with_wide_factors(kernel: Kernel, gpu: GPUSpec) -> Kernel:
    """The same product, widening each half as it is loaded."""
    factors = tuple(map(as_widened, kernel.term.args))
    return expanded(kernel.with_reduction(body=ex.node("mul", kernel.term.dtype, factors)), gpu)


def widened_bits(builder: Builder, bits: Reg, dtype: DType) -> Reg:
    """The float32s that these bits of a half type stand for. Any other type is left as it is."""
    if not dtype.is_half:
        return bits
    if dtype is float16:
        return builder.cast(bits, float32, "from_float16")
    return builder.cast(builder.op("shl", builder.cast(bits, int32), 16), float32, "bitcast")
