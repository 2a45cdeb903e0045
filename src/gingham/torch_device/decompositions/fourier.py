"""PyTorch's three Fourier transforms, one dimension at a time."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from gingham.lowering.registry import require
from gingham.torch_device.decompositions.pairs import Pair
from gingham.torch_device.decompositions.rules import rule

# By ATen's code for a normalization: the power of the length that the result is divided by.
_POWERS = (0, 0.5, 1)


def _along(re: Tensor, im: Tensor | None, dim: int, is_inverse: bool) -> Pair:
    re, im = re.movedim(dim, -1), im if im is None else im.movedim(dim, -1)
    found = torch.ops.gingham.fourier.default(re, im, re.shape[-1], is_inverse)
    return Pair(*found).each(lambda part: part.movedim(-1, dim))


def _along_each(z: Pair, dims: Sequence[int], is_inverse: bool) -> Pair:
    for dim in dims:
        z = _along(z.re, z.im, dim, is_inverse)
    return z


def _finished(x: Tensor, dims: Sequence[int], lengths: Sequence[int], normalization: int) -> Tensor:
    """Scaled, and with the transformed dimensions innermost, as the CPU leaves them."""
    places = sorted(dim % x.dim() for dim in dims)
    inner = list(range(-len(dims), 0))
    scaled: Tensor = x.movedim(places, inner) * math.prod(lengths) ** -_POWERS[normalization]
    return scaled.contiguous().movedim(inner, places)


def _require_work(x: Tensor, dims: Sequence[int]) -> None:
    is_wide = x.dtype.to_real() in (torch.float32, torch.float64)
    require(is_wide and bool(dims and x.numel()), "this type, or nothing to transform")


@rule("_fft_c2c")
def _complex_to_complex(x: Tensor, dims: list[int], normalization: int, is_forward: bool) -> Tensor:
    _require_work(x, dims)
    z, lengths = _along_each(Pair.of(x), dims, not is_forward), [x.shape[dim] for dim in dims]
    return z.each(lambda part: _finished(part, dims, lengths, normalization)).joined()


@rule("_fft_r2c", is_for_complex=False)
def _real_to_complex(x: Tensor, dims: list[int], normalization: int, is_onesided: bool) -> Tensor:
    _require_work(x, dims)
    lengths, last = [x.shape[dim] for dim in dims], dims[-1] % x.dim()
    z = _along(x, None, last, is_inverse=False)
    # The first and the middle term are real. Noise there would turn an angle from pi to -pi.
    is_real = torch.arange(lengths[-1], device=x.device) * 2 % lengths[-1] == 0
    z = Pair(z.re, z.im.masked_fill(is_real.view(-1, *[1] * (x.dim() - 1 - last)), 0))
    if is_onesided:
        z = z.each(lambda part: part.narrow(last, 0, lengths[-1] // 2 + 1))
    z = _along_each(z, dims[:-1], is_inverse=False)
    return z.each(lambda part: _finished(part, dims, lengths, normalization)).joined()


@rule("_fft_c2r")
def _complex_to_real(x: Tensor, dims: list[int], normalization: int, length: int) -> Tensor:
    _require_work(x, dims)
    last, half = dims[-1], length // 2 + 1
    require(length > 0 and x.shape[last] >= half, "this length")
    z = Pair.of(x).each(lambda part: part.narrow(last, 0, half))
    z = _along_each(z, dims[:-1], is_inverse=True)
    mirror = z.conj().each(lambda part: part.narrow(last, 1, length - half).flip(last))
    whole = (torch.cat(parts, last) for parts in ((z.re, mirror.re), (z.im, mirror.im)))
    found = _along_each(Pair(*whole), [last], is_inverse=True).re
    return _finished(found, dims, [found.shape[dim] for dim in dims], normalization)
