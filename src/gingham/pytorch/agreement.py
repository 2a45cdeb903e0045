"""Whether two results of one computation differ by more than rounding can explain."""

from typing import NamedTuple

import torch
from torch import Tensor

TOLERANCE = 1e-4
# Four units in the last place.
_HALF_TOLERANCES = {torch.float16: 2**-8, torch.bfloat16: 2**-5}
# Of a weight that an update barely changes.
_UPDATE_ROUNDING = 1e-6
# A float32 sum of a thousand terms is off by about a tenth of this.
_JITTER = 8e-6
# How many times further than jittered inputs move it a result may be.
SPREAD_FACTOR = 4


class Difference(NamedTuple):
    largest: float
    scale: float
    norm: float


def distance(found: Tensor, wanted: Tensor) -> Tensor:
    """Zero where both are the same NaN or infinity, and infinite where only one is."""
    wide = found.dtype if found.dtype is torch.float32 else torch.float64
    gap = (found.to(wide) - wanted.to(wide)).abs_()
    if found.is_floating_point() and not gap.isfinite().all():
        is_same = (found == wanted) | (found.isnan() & wanted.isnan())
        gap = gap.nan_to_num_(torch.inf, torch.inf).masked_fill_(is_same, 0)
    # Float64 cannot tell all large integers apart.
    return gap if found.is_floating_point() else gap.clamp_(min=(found != wanted).to(wide))


def norm_of(gap: Tensor) -> float:
    return float(torch.linalg.vector_norm(gap, dtype=torch.float64))


def _largest_finite(values: Tensor) -> float:
    return float(values.abs().nan_to_num_(0, 0).max())


def difference(found: Tensor, wanted: Tensor, before: Tensor | None) -> Difference | None:
    """None if they agree. An update in place is measured against the change that it makes."""
    if torch.equal(found, wanted):
        return None
    gap = distance(found, wanted)
    largest = float(gap.max())
    if not wanted.is_floating_point():
        return Difference(largest, float(wanted.double().abs().max()), norm_of(gap))
    scale = _largest_finite(wanted)
    allowed = _HALF_TOLERANCES.get(wanted.dtype, TOLERANCE) * scale
    if before is not None and wanted.dtype not in _HALF_TOLERANCES:
        change = _largest_finite(wanted - before)
        allowed = min(allowed, TOLERANCE * change + _UPDATE_ROUNDING * scale)
    # A GPU may flush numbers below the normal range to zero.
    if largest <= max(allowed, torch.finfo(wanted.dtype).tiny):
        return None
    return Difference(largest, scale, norm_of(gap))


class Jitter:
    """Moves numbers a little further than rounding does.

    Trials 2n and 2n + 1 move them in opposite ways, so one of the two crosses any near tie.
    """

    def __init__(self, trial: int) -> None:
        self._generator = torch.Generator().manual_seed(trial // 2)
        self._sign = 1 if trial % 2 else -1

    def __call__(self, values: Tensor) -> Tensor:
        if not values.is_floating_point():
            return values
        size = self._sign * max(_JITTER, 2 * torch.finfo(values.dtype).eps)
        noise = torch.rand(values.shape, generator=self._generator, device="cpu")
        moved = (values * noise.sub_(0.5).mul_(2 * size).add_(1)).to(values.dtype)
        # Whole numbers are counts, labels and masks, which nothing has rounded.
        return torch.where(values == values.round(), values, moved)
