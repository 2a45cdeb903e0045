"""Quantized weights as tensors, in the form that `graph/quantized.py` describes.

All of this is PyTorch's ops. Decoding works on any device.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from gingham.graph.quantized import BLOCK, BY_WORDS, PACKINGS, PANEL, WORD_BITS

# Where a block's largest weight may lie, in steps past the last code. At 8 bits one will do.
OVERSHOOTS = {4: (0, -0.6, 0.5), 5: (0, -0.6, 0.5), 6: (0, -1.3, -0.6), 8: (-1,)}


class Blocks(NamedTuple):
    """Some rows of a quantized matrix."""

    bits: int
    # uint8, as [row, input].
    codes: Tensor
    # bfloat16 or float16, as [row, block].
    scales: Tensor
    offsets: Tensor | None = None

    def floats(self) -> Tensor:
        codes = self.codes.unflatten(1, (-1, PACKINGS[self.bits].block)).float()
        weights: Tensor = (codes - PACKINGS[self.bits].middle) * self.scales[..., None]
        return (weights if self.offsets is None else weights + self.offsets[..., None]).flatten(1)


class Packed(NamedTuple):
    codes: Tensor
    scales: Tensor
    is_float16: bool = False


def rounded(rows: Tensor, bits: int) -> Blocks:
    """Round each block with the best of a few scales. Large weights count for more in its error."""
    packing = PACKINGS[bits]
    x = F.pad(rows.float(), (0, -rows.shape[1] % BLOCK)).unflatten(1, (-1, packing.block))
    lowest, highest = x.amin(-1, keepdim=True), x.amax(-1, keepdim=True)
    # A scale has a sign, so the larger end gets the longer side of the codes.
    extremes = torch.where(-lowest > highest, lowest, highest)

    def codes_of(exact: Tensor) -> Tensor:
        return exact.round_().clamp_(-packing.middle, packing.middle - 1)

    step = torch.full_like(extremes, -1 / (packing.middle + OVERSHOOTS[bits][0]))
    if len(OVERSHOOTS[bits]) > 1:
        unit = x / extremes.masked_fill(extremes == 0, 1)
        weights, best = unit.abs().add_(0.4), torch.zeros_like(extremes)
        for overshoot in OVERSHOOTS[bits]:
            codes = codes_of(unit * -(packing.middle + overshoot))
            weighted = weights * codes
            fit, size = (weighted * unit).sum(-1, True), weighted.mul_(codes).sum(-1, True)
            # With the least-squares scale, the error is a constant less this.
            gain = fit * fit / size
            step, best = torch.where(gain > best, fit / size, step), torch.fmax(gain, best)
    scales = (extremes * step).bfloat16()
    codes = codes_of(x / scales.float().masked_fill_(scales == 0, 1)).add_(packing.middle)
    return Blocks(bits, codes.to(torch.uint8).flatten(1), scales[..., 0])


def _in_words(parts: Tensor, bits: int) -> Tensor:
    """Join the last dimension's fields of this many bits, lowest first."""
    first, *rest = parts.unflatten(-1, (-1, 8 // bits)).unbind(-1)
    for place, field in enumerate(rest, 1):
        first = first | field << place * bits
    words: Tensor = first.contiguous().view(torch.int32)
    return words


def packed(blocks: Blocks) -> Packed:
    """Zeros fill the last panel."""
    packing, padding = PACKINGS[blocks.bits], (0, 0, 0, -len(blocks.codes) % PANEL)
    codes = F.pad(blocks.codes, padding).unflatten(1, (-1, packing.block))
    words = _in_words(codes & 15 if packing.high_bits else codes, packing.low_bits)
    if packing.high_bits:
        by_byte = (codes >> packing.low_bits).unflatten(-1, (-1, 4, 2))
        words = torch.cat(
            [words, _in_words(by_byte.transpose(-2, -3).flatten(-3), packing.high_bits)], -1
        )
    scales = blocks.scales.contiguous().view(torch.int16)
    if blocks.offsets is not None:
        scales = torch.stack([blocks.scales, blocks.offsets], -1).view(torch.int32)[..., 0]
    words, scales = (
        x.unflatten(0, (-1, PANEL)).movedim(1, -1) for x in (words, F.pad(scales, padding))
    )
    return Packed(words.contiguous(), scales.contiguous(), blocks.scales.dtype is torch.float16)


def fields(words: Tensor, bits: int) -> Tensor:
    """Split each word of the last dimension into numbers of this many bits, lowest first."""
    shifts = torch.arange(0, WORD_BITS, bits, dtype=torch.int32, device=words.device)
    return (words[..., None] >> shifts & (1 << bits) - 1).flatten(-2)


def _from_bits(bits: Tensor, is_float16: bool) -> Tensor:
    """Decode a half's bits in arithmetic, since a view as another type would cut the tape."""
    digits, bias = (10, 15) if is_float16 else (7, 127)
    exponent, fraction = (bits & 0x7FFF) >> digits, bits & (1 << digits) - 1
    mantissa = (fraction + (exponent > 0) * (1 << digits)).float() / (1 << digits)
    size: Tensor = mantissa * torch.exp2((exponent.clamp(min=1) - bias).float())
    return torch.where(bits & 0x8000 != 0, -size, size)


def decode(words: Tensor, scales: Tensor, is_float16: bool) -> Tensor:
    """Rows of weights in float32, from `[..., block, word]` and `[..., block]`."""
    packing = BY_WORDS[words.shape[-1]]
    codes = fields(words[..., : packing.low_words], packing.low_bits)
    if packing.high_bits:
        by_byte = fields(words[..., -1:], packing.high_bits).unflatten(-1, (4, -1, 2))
        codes = codes | by_byte.transpose(-2, -3).flatten(-3) << packing.low_bits
    weights = (codes - packing.middle) * _from_bits(scales.int(), is_float16)[..., None]
    if scales.dtype is torch.int32:
        weights = weights + _from_bits(scales >> 16, is_float16)[..., None]
    return weights.flatten(-2)


def dequantize(codes: Tensor, scales: Tensor, is_float16: bool = False) -> Tensor:
    """A matrix, or a stack of them, with its padding."""
    return decode(codes.movedim(-1, -3), scales.mT, is_float16).flatten(-3, -2)
