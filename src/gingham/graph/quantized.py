"""The layout of quantized weights.

A matrix of `[outputs, inputs]` is cut into *panels* of 64 outputs and *blocks* of 32 inputs, or of
16 at 6 bits. A weight is `(code - 2 ** (bits - 1)) * scale + offset`. Each output of each block has
one scale, and perhaps an offset.

    codes   int32 [panel, block, word, output]   a word's codes are inputs in order, lowest first
    scales  int16 [panel, block, output]         the bits of a bfloat16, or of a float16
            int32                                the same, with an offset in the upper half

At 5 and 6 bits the words hold each code's low four bits, and one more word holds the rest. Each of
its bytes serves that byte of every word, in order and lowest first.

So neighbouring lanes or threads take neighbouring outputs, and a panel is read from end to end.
"""

from dataclasses import dataclass
from typing import NamedTuple

from gingham.graph import expr as ex
from gingham.graph.dtypes import float32, int16, int32
from gingham.graph.expr import Expr
from gingham.graph.index import Axis, Index
from gingham.graph.kernel import Reduction

PANEL = 64
# Inputs are padded to a multiple of this, the largest block.
BLOCK = 32
WORD_BITS = 32
HALF_WORD = 16


class Packing(NamedTuple):
    """How a block of codes of one width lies in words."""

    bits: int
    block: int
    low_bits: int

    @property
    def high_bits(self) -> int:
        return self.bits - self.low_bits

    @property
    def slots(self) -> int:
        return WORD_BITS // self.low_bits

    @property
    def low_words(self) -> int:
        return self.block // self.slots

    @property
    def words(self) -> int:
        return self.block * self.bits // WORD_BITS

    @property
    def middle(self) -> int:
        return 1 << self.bits - 1

    def high_shift(self, word: Index, slot: Index) -> Index:
        return (word * 2 + slot % 2) * self.high_bits + slot // 2 * 8


PACKINGS = {
    p.bits: p for p in (Packing(4, 32, 4), Packing(5, 32, 4), Packing(6, 16, 4), Packing(8, 32, 8))
}
# The number of words in a block tells its width.
BY_WORDS = {packing.words: packing for packing in PACKINGS.values()}


def decoded(
    packing: Packing, low: Expr, high: Expr, scales: Expr, word: Index, slot: Index, half: str
) -> Expr:
    """One weight. `half` names the type of its scale."""
    code = low >> ex.from_index(slot * packing.low_bits, int32) & (1 << packing.low_bits) - 1
    if packing.high_bits:
        rest = high >> ex.from_index(packing.high_shift(word, slot), int32)
        code |= (rest & (1 << packing.high_bits) - 1) << packing.low_bits

    def widened(bits: Expr) -> Expr:
        return ex.node(f"from_{half}", float32, (bits.cast(int16),))

    weight = (code - packing.middle).cast(float32) * widened(scales)
    return weight + widened(scales >> HALF_WORD) if scales.dtype is int32 else weight


@dataclass(frozen=True)
class QuantizedProduct:
    """The parts of a contraction with a `decoded` second factor."""

    x: Expr
    packing: Packing
    # The word of low bits, and any word of high ones.
    words: tuple[Expr, ...]
    # These three are in float32. The code is less the middle one.
    code: Expr
    scale: Expr
    offset: Expr | None
    # With one block, it is in no index.
    block_axis: Axis
    word_axis: Axis
    slot_axis: Axis

    @classmethod
    def of(cls, reduction: Reduction) -> "QuantizedProduct":
        x, weight = reduction.body.args
        scaled, offset = weight.args if weight.op == "add" else (weight, None)
        code, scale = scaled.args
        words = tuple(node for node in ex.walk([code]) if node.op == "load")
        packing = PACKINGS[code.args[0].args[1].attr.bit_length()]
        *_, block, word, slot = Axis("block", 1), *reduction.axes
        return cls(x, packing, words, code, scale, offset, block, word, slot)
