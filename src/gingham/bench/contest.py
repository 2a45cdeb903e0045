"""Times a device and eager PyTorch in turns, since a machine's speed drifts."""

import contextlib
import math
import statistics
import tempfile
from dataclasses import dataclass, field
from functools import partial

from gingham.bench.children import EAGER, Ask, contender

DEFAULT_WORKLOADS = ("mlp", "cnn-small", "cnn")
WORKLOAD_NAMES = (*DEFAULT_WORKLOADS, "vgg16", "resnet18", "mobilenet", "bert")
ROUNDS = 8
ROUND_SECONDS = 0.5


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
    # These are for each step, on the engine's devices.
    launches: float | None = None
    bytes_to_device: float | None = None
    bytes_to_host: float | None = None
    # The processor time that it takes to record a step and queue it on a GPU.
    python_ms: float | None = None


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
    # Stock PyTorch on the same GPU, where it reaches that.
    native: Timing | None = None


def run_contest(workload: str, device: str, native: str | None = None) -> Result:
    with contextlib.ExitStack() as stack:
        cache = stack.enter_context(tempfile.TemporaryDirectory(prefix="gingham-bench-"))
        start = partial(contender, "worker", workload, cache=cache)
        ours = stack.enter_context(start(device))
        cold = ours("step")
        with start(device) as again:
            warm, check = again("step"), again("check")
        errors = {name: e if math.isfinite(e) else None for name, e in check["errors"].items()}
        if not check["is_right"]:
            return Result(workload, device, False, errors)
        peers = [stack.enter_context(start(peer)) for peer in (EAGER, native) if peer]
        timings = _take_turns([(ours, cold), *((ask, ask("step")) for ask in peers)])
    speedup = timings[1].step_ms / timings[0].step_ms
    return Result(workload, device, True, errors, speedup, warm, *timings)


def _take_turns(contenders: list[tuple[Ask, float]]) -> list[Timing]:
    for ask, _ in contenders:
        ask(f"warm {ROUND_SECONDS}")
    rounds = [[ask(f"steps {ROUND_SECONDS}") for ask, _ in contenders] for _ in range(ROUNDS)]
    timings = []
    for number, (ask, first_step) in enumerate(contenders):
        times = [seconds * 1e3 for turns in rounds for seconds in turns[number]]
        lower, median, upper = statistics.quantiles(times, n=4)
        timings.append(Timing(median, lower, upper, len(times), first_step, **ask("totals")))
    return timings
