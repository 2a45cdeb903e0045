"""The self-test's script: `trial.py DEVICE [--engine] [--brief]`.

Without `--engine` it needs only torch, so it runs in a Python that lacks gingham.
"""

from __future__ import annotations

import json
import math
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

# Of a result's scale. A vendor's convolutions may use Winograd or FFTs, and faults are far larger.
TOLERANCE = 1e-3
CHECKED_STEPS = 3
SMALL_BATCH, LARGE_BATCH = 4, 256
# A device this quick is timed on the large batch too: the small one would measure only Python.
QUICK_SECONDS = 0.03
_WIDE = [-(2**45) - 3, 2**31, -1, 2**61 + 5]
_LARGE_ELEMENTS = 35_000_000


def tell(**facts: Any) -> None:
    print("\ngingham-says " + json.dumps(facts), flush=True)


def _extremes() -> torch.Tensor:
    return torch.cat(
        [torch.linspace(-120, 120, 1021), torch.tensor([math.nan, math.inf, -math.inf])]
    )


class Check(NamedTuple):
    name: str
    function: Callable[..., Any]
    operands: list[torch.Tensor]
    with_gradients: bool = False
    # What the engine should try to work without, if this fails.
    feature: str = ""


def _checks() -> list[Check]:
    """The ops to compare. Their sizes fit no tile."""
    randn, rows = torch.randn, torch.randint(7, (90,))
    return [
        Check("matmul", torch.mm, [randn(67, 301), randn(301, 45)]),
        Check(
            "conv2d",
            lambda x, w: F.conv2d(x, w, stride=2),
            [randn(3, 5, 15, 15), randn(18, 5, 3, 3)],
            with_gradients=True,
        ),
        Check("max_pool2d", lambda x: F.max_pool2d(x, 2), [randn(2, 5, 10, 14)], True),
        Check("sum", lambda x: x.sum(), [torch.rand(1_000_003)], feature="subgroups"),
        Check("softmax", lambda x: x.softmax(1), [randn(9, 777) * 30], feature="subgroups"),
        Check("embedding", F.embedding, [rows, randn(7, 33)], True, "int64"),
        Check(
            "tanh, sin and relu of extremes",
            lambda x: x.tanh() + x.clamp(-99, 99).sin() + x.relu().clamp(max=1),
            [_extremes()],
        ),
        Check(
            "int64 arithmetic",
            lambda x, y: x.abs() * 3 + y.long() * (y.long() >= 2),
            [torch.tensor(_WIDE), torch.tensor([-9, 2, 1, 7]).int()],
            feature="int64",
        ),
        Check("float16", lambda x: (x.t().half() * 3).float(), [randn(37, 70)], feature="half"),
    ]


def _engine_checks() -> list[Check]:
    """What differs among the drivers that compile the engine's kernels."""
    wide, divisors = torch.tensor(_WIDE), torch.tensor([7, -3, 2**40, -(2**33) - 1])
    tiny = torch.logspace(-9, -3, 61)
    return [
        Check("int64 division", lambda x, y: x // y + x % y, [wide, divisors], feature="int64"),
        Check("every float16", _through_float16, [_every_float16()], feature="conversions"),
        Check("bfloat16", lambda x: x.t().bfloat16() * 3, [torch.randn(37, 70)], feature="half"),
        Check(
            "float16 matmul",
            torch.mm,
            [_signs(67, 72).half(), _signs(72, 45).half()],
            feature="matrices",
        ),
        Check(
            "bfloat16 matmul",
            torch.mm,
            [_signs(67, 72).bfloat16(), _signs(72, 45).bfloat16()],
            feature="matrices",
        ),
        Check("attention", _attention, [torch.randn(1, 2, 75, 24)], True, "attention"),
        Check(
            "float64",
            lambda x: (x + 1e-12 - x) * 1e12,
            [torch.rand(99, dtype=torch.float64)],
            feature="float64",
        ),
        # A compiler's fast math assumes that there is no NaN, and regroups sums.
        Check("NaN and infinity", _classified, [_extremes()]),
        Check("expm1 and log1p near 0", lambda x: (x.expm1() + x.log1p()) / x, [tiny]),
        Check("rounding", lambda x: (x.round() - x.floor()).int(), [torch.arange(-99, 99) / 4]),
        Check("a large buffer", _far_ends, [torch.arange(5).int()], feature="large-buffers"),
    ]


def _signs(*shape: int) -> torch.Tensor:
    """Sums of their products need no rounding, even in bfloat16."""
    return torch.randn(shape).sign()


def _attention(x: torch.Tensor) -> torch.Tensor:
    return F.scaled_dot_product_attention(x, x.flip(2), x.flip(3), is_causal=True)


def _every_float16() -> torch.Tensor:
    halves = torch.arange(-(2**15), 2**15).short().view(torch.float16)
    return halves[~halves.isnan()]


def _through_float16(x: torch.Tensor) -> torch.Tensor:
    """The bits of each number widened, and of an eighth more rounded, as integers to be exact."""
    wide = x.float()
    return torch.cat([wide.view(torch.int32), (wide * 1.125).half().view(torch.int16).int()])


def _classified(x: torch.Tensor) -> torch.Tensor:
    return torch.stack([x.isnan(), x.isinf(), (x * 0).isnan(), x.maximum(-x).isnan(), x != x])


def _far_ends(start: torch.Tensor) -> torch.Tensor:
    """Write and read a tensor that is larger than the 128 MiB that every GPU binds at once."""
    whole = torch.arange(_LARGE_ELEMENTS, dtype=torch.int32, device=start.device) + start[3]
    whole[-1:].cpu()
    return whole[::4099] + whole.flip(0)[::4099] * 2


def _results(
    function: Callable[..., Any], operands: list[torch.Tensor], with_gradients: bool, device: Any
) -> dict[str, torch.Tensor]:
    moved = [x.to(device, copy=True) for x in operands]
    leaves = [x.requires_grad_() for x in moved if with_gradients and x.is_floating_point()]
    result = function(*moved)
    upstream = torch.linspace(-1, 2, result.numel()).view(result.shape).to(device)
    gradients = torch.autograd.grad(result, leaves, upstream) if leaves else ()
    found = {"": result, **{f"gradient {n + 1} of ": g for n, g in enumerate(gradients)}}
    return {what: x.detach().cpu() for what, x in found.items()}


def _require_same(name: str, found: torch.Tensor, wanted: torch.Tensor) -> None:
    if wanted.is_floating_point():
        found, wanted = found.double(), wanted.double()
        scale = float(wanted.nan_to_num(0, 0, 0).abs().max())
        is_same = torch.isclose(found, wanted, 0, TOLERANCE * scale, equal_nan=True)
    else:
        is_same = found == wanted
    if not is_same.all():
        got, right = found[~is_same].flatten()[0].item(), wanted[~is_same].flatten()[0].item()
        tell(failure=f"{name} gave {got:.6g} where the CPU gives {right:.6g}")
        sys.exit()


class _Training:
    """A small training loop. Its layers are smooth, so rounding cannot flip a gradient."""

    def __init__(self, device: Any) -> None:
        torch.manual_seed(1)
        weights = [torch.randn(32, 32, 3, 3) / 17, torch.randn(10, 32 * 24 * 24) / 136]
        self.weights, self._device = [w.to(device).requires_grad_() for w in weights], device
        self._batches: dict[int, list[torch.Tensor]] = {}

    def step(self, batch: int) -> list[torch.Tensor]:
        if batch not in self._batches:
            torch.manual_seed(batch)
            data = torch.rand(batch, 32, 26, 26), torch.rand(batch, 10)
            self._batches[batch] = [x.to(self._device) for x in data]
        (images, target), (filters, last) = self._batches[batch], self.weights
        loss = F.mse_loss(F.linear(F.conv2d(images, filters).tanh().flatten(1), last), target)
        gradients = torch.autograd.grad(loss, self.weights)
        with torch.no_grad():
            for n, gradient in enumerate(gradients):
                self.weights[n].sub_(gradient, alpha=1e-3)
        loss.item()
        return [loss.detach(), *gradients]

    def seconds_a_step(self, batch: int) -> float:
        times = []
        for _ in range(3):
            start = time.perf_counter()
            self.step(batch)
            times.append(time.perf_counter() - start)
        return min(times)


def _open(device_id: str) -> Any:
    if "--engine" not in sys.argv:
        # TensorFloat-32 is not a fault, but it would look like one.
        torch.backends.cudnn.allow_tf32 = False
        return torch.device(device_id)
    from gingham import settings, startup

    settings.compile_everything()
    startup.start(device_id, device_id)
    return torch.device("gingham:0")


def main(device_id: str) -> None:
    tell(doing="opening the device")
    device = _open(device_id)
    torch.manual_seed(0)
    checks = _checks() + (_engine_checks() if "--engine" in sys.argv else [])
    for name, function, operands, with_gradients, feature in checks:
        tell(doing=name, feature=feature)
        found = _results(function, operands, with_gradients, device)
        for what, wanted in _results(function, operands, with_gradients, "cpu").items():
            _require_same(what + name, found[what], wanted)
    tell(doing="training", feature="")
    tested, stock = _Training(device), _Training("cpu")
    for step in range(1, CHECKED_STEPS + 1):
        found_list = tested.step(SMALL_BATCH)
        for n, wanted in enumerate(stock.step(SMALL_BATCH)):
            _require_same(
                f"{f'gradient {n}' if n else 'the loss'} of training step {step}",
                found_list[n].cpu(),
                wanted,
            )
    tell(doing="timing")
    seconds = tested.seconds_a_step(SMALL_BATCH)
    rate = SMALL_BATCH / seconds
    if seconds < QUICK_SECONDS and "--brief" not in sys.argv:
        rate = max(rate, LARGE_BATCH / tested.seconds_a_step(LARGE_BATCH))
    tell(images_per_second=round(rate))


if __name__ == "__main__":
    main(sys.argv[1])
