"""Times a device and eager PyTorch in turns, since a machine's speed drifts."""

import contextlib
import json
import math
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from gingham.errors import GinghamError
from gingham.settings import CACHE_VARIABLE, environment_with

WORKLOAD_NAMES = ("mlp", "cnn-small", "cnn")
EAGER = "cpu"
ROUNDS = 8
ROUND_SECONDS = 0.5

Ask = Callable[[str], Any]


@dataclass(frozen=True)
class Timing:
    """Milliseconds a step: the median, and the quartiles as its spread."""

    step_ms: float
    lower_quartile_ms: float
    upper_quartile_ms: float
    steps: int
    first_step_s: float
    peak_memory_bytes: int
    threads: int
    fallbacks: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Result:
    """A device whose numbers are wrong has no times."""

    workload: str
    device: str
    is_right: bool
    # The worst relative errors of the loss, gradients and weights; None where not finite.
    errors: dict[str, float | None]
    speedup: float | None = None
    # The device's first step has an empty kernel cache; this one has the cache that it left.
    warm_first_step_s: float | None = None
    timing: Timing | None = None
    eager: Timing | None = None


@contextlib.contextmanager
def _contender(workload: str, device: str, cache: str) -> Iterator[Ask]:
    command = [sys.executable, "-m", "gingham.bench.worker", workload, device]
    environment = environment_with(**{CACHE_VARIABLE: cache})
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=environment, **pipes) as process:

        def ask(request: str) -> Any:
            assert process.stdin and process.stdout
            with contextlib.suppress(BrokenPipeError):
                print(request, file=process.stdin, flush=True)
            if answer := process.stdout.readline():
                return json.loads(answer)
            raise GinghamError(f"{workload} on {device} stopped with status {process.wait()}")

        yield ask


def run_contest(workload: str, device: str) -> Result:
    with (
        tempfile.TemporaryDirectory(prefix="gingham-bench-") as cache,
        _contender(workload, device, cache) as ours,
    ):
        cold = ours("step")
        with _contender(workload, device, cache) as again:
            warm, check = again("step"), again("check")
        errors = {name: e if math.isfinite(e) else None for name, e in check["errors"].items()}
        if not check["is_right"]:
            return Result(workload, device, False, errors)
        with _contender(workload, EAGER, cache) as eager:
            timing, stock = _take_turns([(ours, cold), (eager, eager("step"))])
    speedup = stock.step_ms / timing.step_ms
    return Result(workload, device, True, errors, speedup, warm, timing, stock)


def _take_turns(contenders: list[tuple[Ask, float]]) -> list[Timing]:
    # The first round only warms up.
    rounds = [[ask(f"steps {ROUND_SECONDS}") for ask, _ in contenders] for _ in range(1 + ROUNDS)]
    timings = []
    for number, (ask, first_step) in enumerate(contenders):
        times = [seconds * 1e3 for turns in rounds[1:] for seconds in turns[number]]
        lower, median, upper = statistics.quantiles(times, n=4)
        timings.append(Timing(median, lower, upper, len(times), first_step, **ask("totals")))
    return timings
