"""Products of bfloat16 factors, summed in float32.

Some processors multiply two pairs of them and add both in one instruction. Elsewhere the factors
are widened: in a copy just before the product, or as they are packed.
"""

from dataclasses import replace

from gingham.graph import expr as ex
from gingham.graph import index as ix
from gingham.graph.dtypes import float32, int16, uint32
from gingham.graph.expr import Expr
from gingham.graph.index import Axis, Index
from gingham.graph.kernel import Buffer, Kernel, dense_copy
from gingham.loops.floats import from_bfloat16
from gingham.loops.ir import Launch
from gingham.schedule.cpu.contraction import schedule_contraction
from gingham.schedule.cpu.spec import CPUSpec


def _element(buffer: Buffer, address: Index) -> Expr:
    return from_bfloat16(ex.load(buffer, (address,), int16))


def widened(kernel: Kernel, cpu: CPUSpec) -> list[Launch | Kernel | None]:
    """The same product of float32s, after the copies that it needs."""
    assert kernel.reduction
    is_contraction = kernel.reduction.is_contraction
    # The usual template widens its second factor as it packs it.
    packs = is_contraction and not (kernel.reduction.stencil or cpu.has_blas)
    copies, factors = [], []
    for number, load in enumerate(kernel.term.args):
        buffer, (address,) = load.attr
        if not load.dtype.is_half or (packs and number == 1):
            factors.append(load)
        elif is_contraction:
            axis = Axis("element", buffer.numel)
            copies.append(dense_copy(_element(buffer, axis.index), (axis,))[0])
            factors.append(ex.load(copies[-1].stores[0].target, (address,), float32))
        else:
            factors.append(_element(buffer, address))
    product = kernel.with_reduction(body=ex.node("mul", float32, tuple(factors)))
    return [*copies, *(schedule_contraction(product, cpu) if packs else [product])]


def paired(kernel: Kernel, cpu: CPUSpec) -> list[Launch | Kernel | None] | None:
    """The product two steps at a time, if the processor and one of the steps' axes allow it."""
    assert kernel.reduction
    is_plain = kernel.reduction.is_contraction and not kernel.reduction.stencil
    are_halves = all(factor.dtype.is_half for factor in kernel.term.args)
    if not (is_plain and are_halves and cpu.has_bfloat16_pairs and cpu.vector_bytes == 64):
        return None
    return next(filter(None, (_paired_along(a, kernel, cpu) for a in reversed(kernel.steps))), None)


def _paired_along(axis: Axis, kernel: Kernel, cpu: CPUSpec) -> list[Launch | Kernel | None] | None:
    half = Axis(axis.name, axis.extent // 2)
    if axis.extent % 2 != 0 or half.extent == 1:
        return None
    copies, loads, originals = [], [], {}
    for buffer, (address,) in (load.attr for load in kernel.term.args):
        step = ix.stride_along(address, axis)
        if not (isinstance(step, int) and step > 0) or buffer.numel % (2 * step) != 0:
            return None
        rest = ix.substitute(address, {axis: 0})
        block, within = rest // (2 * step), rest % (2 * step)
        if not (ix.is_affine(block) and ix.is_within(within, step)):
            return None
        if step == 1:
            # Neighbours are a pair as they lie.
            pairs = Buffer(float32, buffer.numel // 2, buffer.slot)
            originals[pairs] = buffer
        else:
            copies.append(_copy_in_pairs(buffer, step))
            pairs = copies[-1].stores[0].target
        loads.append(ex.load(pairs, ((block + half.index) * step + within,), float32))
    axes = tuple(half if own == axis else own for own in kernel.steps)
    product = kernel.with_reduction(axes=axes, body=loads[0] * loads[1], is_paired=True)
    launch, finish = schedule_contraction(product, cpu)
    arguments = tuple(originals.get(x, x) if isinstance(x, Buffer) else x for x in launch.arguments)
    return [*copies, replace(launch, arguments=arguments, flops=2 * launch.flops), finish]


def _copy_in_pairs(buffer: Buffer, step: int) -> Kernel:
    """Each element with the one `step` further on, in the bits of one float32."""
    axes = block, within = Axis("block", buffer.numel // (2 * step)), Axis("within", step)
    start = block.index * 2 * step + within.index
    low, high = (_element(buffer, start + n).bitcast(uint32) for n in (0, step))
    pair = (low >> 16 | high).bitcast(float32)
    return dense_copy(pair, axes)[0]
