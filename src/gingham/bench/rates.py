"""Times single products on a device, beside the libraries that reach the same hardware."""

import contextlib
import statistics
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass

from gingham.bench import clblast
from gingham.bench.children import EAGER, Ask, contender
from gingham.bench.products import PRODUCTS, Product

ROUNDS = 3
ROUND_SECONDS = 0.15


@dataclass(frozen=True)
class Rates:
    """By contender. One that lacks the product is left out, and one that is wrong has no rate."""

    workload: str
    model: str
    shape: str
    gflops: dict[str, float]
    wrong: list[str]


def measure_rates(workload: str, device: str, native: str | None) -> Iterator[Rates]:
    arguments = {device: device}
    if device.startswith("opencl") and clblast.library_path():
        arguments[clblast.NAME] = f"{clblast.NAME}@{device}"
    arguments |= {peer: peer for peer in (native, EAGER) if peer}
    with contextlib.ExitStack() as stack:
        cache = stack.enter_context(tempfile.TemporaryDirectory(prefix="gingham-bench-"))
        asks = {
            name: stack.enter_context(contender("multiplier", workload, argument, cache))
            for name, argument in arguments.items()
        }
        for number, product in enumerate(PRODUCTS[workload]):
            verdicts = {name: ask(f"check {number}") for name, ask in asks.items()}
            right = {name: ask for name, ask in asks.items() if verdicts[name]}
            wrong = [name for name, verdict in verdicts.items() if verdict is False]
            yield Rates(workload, product.model, product.name, _take_turns(right, product), wrong)


def _take_turns(asks: dict[str, Ask], product: Product) -> dict[str, float]:
    times: dict[str, list[float]] = {name: [] for name in asks}
    for _ in range(ROUNDS):
        for name, ask in asks.items():
            times[name] += ask(f"calls {ROUND_SECONDS}")
    return {name: product.flops / statistics.median(found) / 1e9 for name, found in times.items()}
