"""Connectionist temporal classification: the loss, and its gradient as PyTorch defines it.

A sequence's states are its labels with a blank around each. Tensors are (time, sequence, state).
"""

import itertools
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gingham.lowering.registry import require
from gingham.torch_device.decompositions.rules import rule

# Time is taken in pieces of this many steps, so that lengths which differ share their kernels.
STEPS = 32


class _Lattice:
    def __init__(self, scores: Tensor, targets: Tensor, *lengths: Any, blank: int) -> None:
        times, counts = (x.tolist() if isinstance(x, Tensor) else list(x) for x in lengths)
        _require_valid(scores, targets, times, counts, blank)
        longest, device = max(counts), scores.device
        rooms = counts if targets.dim() == 1 else [targets.shape[1]] * len(counts)
        starts = list(itertools.accumulate(rooms[:-1], initial=0))
        facts = torch.tensor([times, counts, starts], device="cpu").to(device)[..., None]
        self.last_time, self.last_state = facts[0] - 1, 2 * facts[1]
        self.time = torch.arange(len(scores), device=device)[:, None, None]
        self.state = torch.arange(2 * longest + 1, device=device)
        is_label = (self.state % 2 == 1) & (self.state < self.last_state)
        places = torch.where(is_label, facts[2] + self.state // 2, 0)
        self.labels = torch.where(is_label, targets.to(device).flatten().long()[places], blank)
        self.exists = (self.time <= self.last_time) & (self.state <= self.last_state)
        self.classes = self.labels.expand(len(scores), -1, -1)
        self.emissions = scores.gather(2, self.classes).where(self.exists, -math.inf)
        self.ends = (
            (self.time == self.last_time) & (self.state >= self.last_state - 1) & self.exists
        )


def _require_valid(
    scores: Tensor, targets: Tensor, times: list[int], counts: list[int], blank: int
) -> None:
    require(scores.dim() == 3 and scores.dtype in (torch.float32, torch.float64), "these scores")
    require(targets.dtype in (torch.int32, torch.int64) and targets.numel() > 0, "these targets")
    require(0 < len(times) == len(counts) == scores.shape[1], "this number of lengths")
    require(0 < min(times) <= max(times) <= len(scores) and min(counts) >= 0, "these lengths")
    is_joined = targets.shape == (sum(counts),)
    is_padded = (
        targets.dim() == 2 and len(targets) == len(counts) and targets.shape[1] >= max(counts)
    )
    require((is_joined or is_padded) and 0 <= blank < scores.shape[2], "these targets")


def _swept(emissions: Tensor, enters: Tensor, labels: Tensor) -> Tensor:
    length, padding = len(emissions), (0, 0, 0, 0, 0, -len(emissions) % STEPS)
    may_skip = labels != F.pad(labels, (2, 0), value=-1)[:, :-2]
    history = [torch.full_like(emissions[:1], -math.inf)]
    pieces = (F.pad(x.expand(emissions.shape), padding).split(STEPS) for x in (emissions, enters))
    for emitted, entering in zip(*pieces, strict=True):
        # Copies have no offset, so every piece is the same call.
        operands = (x.clone() for x in (history[-1][-1], emitted, entering))
        history.append(torch.ops.gingham.alignment_steps.default(*operands, may_skip, STEPS))
    return torch.cat(history[1:])[:length]


@rule("_ctc_loss", is_for_complex=False)
def _loss(
    scores: Tensor, targets: Tensor, times: Any, counts: Any, blank: int, zero_infinity: bool
) -> tuple[Tensor, Tensor]:
    lattice = _Lattice(scores, targets, times, counts, blank=blank)
    forward = _swept(lattice.emissions, (lattice.time == 0) & (lattice.state < 2), lattice.labels)
    loss = -forward.where(lattice.ends, -math.inf).logsumexp((0, 2))
    return loss, forward.transpose(0, 1).contiguous()


@rule("_ctc_loss_backward", is_for_complex=False)
def _gradient(grad: Tensor, scores: Tensor, *arguments: Any) -> Tensor:
    *alignment, loss, forward, blank, zero_infinity = arguments
    lattice, loss = _Lattice(scores, *alignment, blank=blank), loss[:, None]
    flipped = lattice.emissions.flip(0, 2), lattice.ends.flip(0, 2), lattice.labels.flip(1)
    both = forward.transpose(0, 1) + _swept(*flipped).flip(0, 2)
    shares = (both + loss - lattice.emissions).exp().where(lattice.exists, 0)
    by_class = scores.new_zeros(scores.shape).scatter_add(2, lattice.classes, shares)
    # A sequence with no alignment has an infinite loss, and NaN throughout its gradient.
    found: Tensor = (scores.exp() - by_class + (loss - loss)) * grad[:, None]
    counts = lattice.time <= lattice.last_time
    return found.where(counts & (loss != math.inf) if zero_infinity else counts, 0)
