"""The references of the two ops that Fourier transforms and CTC loss are decomposed into."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor


def fourier(
    real: Tensor, imaginary: Tensor | None, length: int, is_inverse: bool
) -> tuple[Tensor, Tensor]:
    z = real if imaginary is None else torch.complex(real, imaginary)
    found = torch.fft.ifft(z, norm="forward") if is_inverse else torch.fft.fft(z)
    first, second = (
        x.clone(memory_format=torch.contiguous_format) for x in (found.real, found.imag)
    )
    return first, second


def alignment_steps(
    previous: Tensor, emissions: Tensor, enters: Tensor, may_skip: Tensor, steps: int
) -> Tensor:
    history = []
    for emitted, is_start in zip(emissions, enters, strict=True):
        padded = F.pad(previous, (2, 0), value=-math.inf)
        ways = [previous, padded[:, 1:-1], padded[:, :-2].where(may_skip, -math.inf)]
        previous = torch.stack(ways).logsumexp(0).masked_fill(is_start, 0) + emitted
        history.append(previous)
    return torch.stack(history).contiguous()
