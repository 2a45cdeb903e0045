"""`gingham bench`"""

import platform
import sys
from dataclasses import asdict
from typing import Annotated

import typer

import gingham
from gingham import engine
from gingham.bench.contest import DEFAULT_WORKLOADS, WORKLOAD_NAMES, Result, Timing, run_contest
from gingham.bench.products import PRODUCTS
from gingham.bench.rates import Rates, measure_rates
from gingham.choice import DeviceInfo, choose, native_twin
from gingham.cli.common import DeviceOption, JsonOption, print_json, print_table

_NAMES = (*WORKLOAD_NAMES, *PRODUCTS)
_WORKLOAD_HELP = (
    f"Models: {', '.join(WORKLOAD_NAMES)} (the default is the first three). "
    f"Single products: {', '.join(PRODUCTS)}."
)
_HEADINGS = (
    *("workload", "step ms", "eager ms", "speed-up", "first step s\ncold / warm"),
    *("peak MB\nown / eager", "fallbacks", "numbers"),
)
_GPU_HEADINGS = ("each step", "launches", "Python ms", "bytes in", "bytes out", "native ms")


def bench(
    workloads: Annotated[
        list[str] | None, typer.Argument(metavar="[WORKLOAD]...", help=_WORKLOAD_HELP)
    ] = None,
    device: DeviceOption = None,
    as_json: JsonOption = False,
) -> None:
    """Time training steps or single products beside stock PyTorch, and check their numbers."""
    names = [name.strip().lower().replace("_", "-") for name in workloads or DEFAULT_WORKLOADS]
    for name in names:
        if name not in _NAMES:
            message = f"unknown workload {name!r}; choose from {', '.join(_NAMES)}"
            raise typer.BadParameter(message, param_hint="WORKLOAD")
    chosen = choose(device)
    native = native_twin(chosen)
    results: list[Result] = []
    rates: list[Rates] = []
    for name in dict.fromkeys(names):
        print(f"gingham: timing {name} on {chosen.id}", file=sys.stderr)
        if name in PRODUCTS:
            rates += measure_rates(name, chosen.id, native)
        else:
            results.append(run_contest(name, chosen.id, native))

    if as_json:
        versions = {
            "gingham": gingham.__version__,
            "torch": engine.import_torch().__version__,
            "python": platform.python_version(),
        }
        rows = {"results": list(map(asdict, results)), "products": list(map(asdict, rates))}
        print_json({"device": asdict(chosen), "versions": versions, **rows})
    else:
        _print_tables(chosen, results, rates)
    if not all(result.is_right for result in results) or any(chosen.id in r.wrong for r in rates):
        raise typer.Exit(1)


def _print_tables(device: DeviceInfo, results: list[Result], rates: list[Rates]) -> None:
    title = f"{device.id} ({device.name}; {device.driver})"
    if results:
        print(f"{title}: median step, ± half the middle 50%")
        print_table(_HEADINGS, map(_row, results))
    if rows := [_gpu_row(r, r.timing) for r in results if r.timing and r.timing.python_ms]:
        print()
        print_table(_GPU_HEADINGS, rows)
    if rates:
        print("\n" * bool(results) + f"{title}: GFLOP/s; `cpu` is stock PyTorch")
        names = list(dict.fromkeys(name for row in rates for name in (*row.gflops, *row.wrong)))
        print_table(("model", "shape", *names), (_rates_row(row, names) for row in rates))


def _gpu_row(result: Result, ours: Timing) -> tuple[str, ...]:
    return (
        result.workload,
        f"{ours.launches:.0f}",
        f"{ours.python_ms:.2f}",
        f"{ours.bytes_to_device:,.0f}",
        f"{ours.bytes_to_host:,.0f}",
        _step(result.native) if result.native else "-",
    )


def _rates_row(rates: Rates, names: list[str]) -> tuple[str, ...]:
    cells = {name: f"{rate:,.1f}" for name, rate in rates.gflops.items()}
    cells |= dict.fromkeys(rates.wrong, "WRONG")
    return rates.model, rates.shape, *(cells.get(name, "-") for name in names)


def _step(timing: Timing) -> str:
    return f"{timing.step_ms:.1f} ±{(timing.upper_quartile_ms - timing.lower_quartile_ms) / 2:.1f}"


def _row(result: Result) -> tuple[str, ...]:
    ours, eager = result.timing, result.eager
    if not (ours and eager):
        verdict = "WRONG: " + ", ".join(f"{name} {error}" for name, error in result.errors.items())
        return result.workload, *["-"] * (len(_HEADINGS) - 2), verdict
    return (
        result.workload,
        _step(ours),
        _step(eager),
        f"{result.speedup:.2f}x",
        f"{ours.first_step_s:.2f} / {result.warm_first_step_s:.2f}",
        f"{ours.peak_memory_bytes / 1e6:.0f} / {eager.peak_memory_bytes / 1e6:.0f}",
        str(sum(ours.fallbacks.values())),
        "right",
    )
