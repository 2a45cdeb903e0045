"""A product with quantized weights, and the gather that deals tokens to experts."""

from gingham.graph import index as ix
from gingham.graph.dtypes import float32, float64, int16, int32, int64
from gingham.graph.expr import Expr
from gingham.graph.index import Shape
from gingham.graph.quantized import BY_WORDS, PANEL, decoded
from gingham.graph.values import Value, compute, contract, lookup
from gingham.lowering import operands as op
from gingham.lowering.registry import lowering, require


@lowering("")
def quantized_linear(
    x: Value, codes: Value, scales: Value, is_float16: bool, experts: Value | None
) -> Value:
    """With `experts`, the weights are a stack of matrices, and `x[n]` meets number `experts[n]`."""
    dtype, stacked = op.require_floats(x), 1 if experts else 0
    are_integers = codes.dtype is int32 and scales.dtype in (int16, int32)
    require(dtype is not float64 and are_integers, "these types")
    require(x.rank > stacked and codes.rank == 4 + stacked, "these ranks")
    require(int(codes.shape[-2]) in BY_WORDS, "this number of bits")
    (*stack, panels, blocks), packing = codes.shape[:-2], BY_WORDS[int(codes.shape[-2])]
    fits = (
        ix.same(codes.shape[-1], PANEL)
        and ix.same_shape(scales.shape, (*stack, panels, blocks, PANEL))
        and ix.same(x.shape[-1], blocks * packing.block)
        and (not experts or (experts.dtype is int64 and ix.same_shape(experts.shape, x.shape[:1])))
    )
    require(fits, "shapes that cannot be multiplied")
    wide, half = op.cast(x, float32), "float16" if is_float16 else "bfloat16"

    def factors(at: Shape, step: Shape) -> tuple[Expr, Expr]:
        (*row, panel, lane), (block, word, slot) = at, step
        place = [lookup(experts, row[:1], stack[0])] if experts else []
        place += [panel, block]
        low, high = (codes[(*place, number, lane)] for number in (word, packing.words - 1))
        weight = decoded(packing, low, high, scales[(*place, lane)], word, slot, half)
        return wide[(*row, block * packing.block + word * packing.slots + slot)], weight

    steps = (blocks, packing.low_words, packing.slots)
    totals = contract((*x.shape[:-1], panels, PANEL), steps, factors)
    return compute(
        (*x.shape[:-1], panels * PANEL),
        lambda at: totals[(*at[:-1], at[-1] // PANEL, at[-1] % PANEL)].cast(dtype),
    )


@lowering("")
def take_rows(x: Value, places: Value) -> Value:
    """`x[places]`, clamped and not checked. A check would hold up every write to a cache."""
    require(x.rank == 2 and places.rank == 1 and not x.is_empty, "these ranks")
    return compute(
        (*places.shape, x.shape[1]), lambda at: x[lookup(places, at[:1], x.shape[0]), at[1]]
    )
