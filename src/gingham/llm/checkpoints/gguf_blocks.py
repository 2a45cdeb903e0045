"""GGUF's kinds of block as gingham's, with the same codes.

Each function takes `[row, block, byte]`. The K kinds have blocks of 256, in which a float16
multiplies a small integer for each 32 or 16 inputs. That product is rounded to a float16.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from gingham.llm.widths import Form
from gingham.torch_device.coarse_ops.low_bit import Blocks


def _half(raw: Tensor, start: int) -> Tensor:
    return raw[..., start : start + 2].contiguous().view(torch.float16).float()


def _planes(raw: Tensor, run: int, bits: int) -> Tensor:
    """Codes that lie as the lowest bits of `run` bytes, then their next bits, and so on."""
    runs = raw.unflatten(-1, (-1, run))
    planes = [runs >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)]
    return torch.stack(planes, -2).flatten(-3)


def _blocks(bits: int, codes: Tensor, scales: Tensor, least: Tensor | None = None) -> Blocks:
    """`least` is the weight whose code is zero, if that does not follow from the scale."""
    narrow = scales.flatten(1).half()
    offsets = None if least is None else (least.flatten(1) + narrow * 2.0 ** (bits - 1)).half()
    return Blocks(bits, codes.flatten(1), narrow, offsets)


def _plain(bits: int, has_least: bool, raw: Tensor) -> Blocks:
    codes = _planes(raw[..., -16:], 16, 4)
    if bits == 5:
        codes |= _planes(raw[..., -20:-16], 1, 1) << 4
    return _blocks(bits, codes, _half(raw, 0), _half(raw, 2) if has_least else None)


def _q8_0(raw: Tensor) -> Blocks:
    return _blocks(8, raw[..., 2:] ^ 128, _half(raw, 0))


def _q4_or_5_k(bits: int, raw: Tensor) -> Blocks:
    # Eight scales and eight minima of 6 bits. The later four of each borrow the earlier's top bits.
    first, second, third = raw[..., 4:16].split(4, -1)
    scales = torch.cat([first & 63, third & 15 | first >> 6 << 4], -1)
    minima = torch.cat([second & 63, third >> 4 | second >> 6 << 4], -1)
    codes = _planes(raw[..., -128:], 32, 4)
    if bits == 5:
        codes |= _planes(raw[..., 16:48], 32, 1) << 4
    return _blocks(bits, codes, _half(raw, 0) * scales, -_half(raw, 2) * minima)


def _q6_k(raw: Tensor) -> Blocks:
    codes = _planes(raw[..., :128], 64, 4) | _planes(raw[..., 128:192], 32, 2) << 4
    return _blocks(6, codes, _half(raw, 208) * raw[..., 192:208].view(torch.int8))


class Kind(NamedTuple):
    form: Form
    convert: Callable[[Tensor], Blocks]


KINDS = {
    "Q4_0": Kind(Form(4), partial(_plain, 4, False)),
    "Q4_1": Kind(Form(4, True), partial(_plain, 4, True)),
    "Q5_0": Kind(Form(5), partial(_plain, 5, False)),
    "Q5_1": Kind(Form(5, True), partial(_plain, 5, True)),
    "Q8_0": Kind(Form(8), _q8_0),
    "Q4_K": Kind(Form(4, True), partial(_q4_or_5_k, 4)),
    "Q5_K": Kind(Form(5, True), partial(_q4_or_5_k, 5)),
    "Q6_K": Kind(Form(6), _q6_k),
}
