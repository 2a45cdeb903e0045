"""The classical orthogonal polynomials, by their recurrences.

Degrees may be data. As with a result whose size is, the largest is read, and the rest stays on the
device.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gingham.lowering.registry import require
from gingham.torch_device.decompositions.rules import rule

# Beyond this, rounding in a recurrence outgrows the tolerance.
HIGHEST_DEGREE = 32

# From x, the degree, and the polynomials of that degree and the one before: the next one.
Step = Callable[[Tensor, int, Tensor, Tensor], Tensor]


def _family(
    name: str, first: Callable[[Tensor], Tensor], step: Step, is_shifted: bool = False
) -> None:
    @rule(f"special_{name}", is_for_complex=False)
    def apply(x: Any, degree: Any) -> Tensor:
        dtype = torch.result_type(x, degree)
        require(dtype in (torch.float32, torch.float64), "this type")
        highest = degree
        if torch.is_tensor(degree):
            highest = degree.max().item() if degree.numel() else 0
        require(highest <= HIGHEST_DEGREE, "this degree")
        device = next(v.device for v in (x, degree) if torch.is_tensor(v) and not v.is_cpu)
        x, degree = (torch.as_tensor(v, dtype=dtype, device=device) for v in (x, degree))
        x, degree = torch.broadcast_tensors(2 * x - 1 if is_shifted else x, degree.trunc())
        before, last = torch.ones_like(x), first(x)
        result: Tensor = (degree == 0).to(dtype)
        for number in range(1, int(max(highest, 0)) + 1):
            result = torch.where(degree == number, last, result)
            before, last = last, step(x, number, last, before)
        return result


def _chebyshev(x: Tensor, degree: int, last: Tensor, before: Tensor) -> Tensor:
    return 2 * x * last - before


_CHEBYSHEV_FIRSTS: dict[str, Callable[[Tensor], Tensor]] = {
    "t": lambda x: x,
    "u": lambda x: 2 * x,
    "v": lambda x: 2 * x - 1,
    "w": lambda x: 2 * x + 1,
}
for _kind, _first in _CHEBYSHEV_FIRSTS.items():
    _family(f"chebyshev_polynomial_{_kind}", _first, _chebyshev)
    _family(f"shifted_chebyshev_polynomial_{_kind}", _first, _chebyshev, is_shifted=True)
_family("hermite_polynomial_h", lambda x: 2 * x, lambda x, n, q, p: 2 * x * q - 2 * n * p)
_family("hermite_polynomial_he", lambda x: x, lambda x, n, q, p: x * q - n * p)
_family(
    "laguerre_polynomial_l",
    lambda x: 1 - x,
    lambda x, n, q, p: ((2 * n + 1 - x) * q - n * p) / (n + 1),
)
_family(
    "legendre_polynomial_p", lambda x: x, lambda x, n, q, p: ((2 * n + 1) * x * q - n * p) / (n + 1)
)
