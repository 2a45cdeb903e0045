"""`gingham bench`"""

import platform
import sys
from dataclasses import asdict
from typing import Annotated

import typer

import gingham
from gingham import engine
from gingham.bench.contest import WORKLOAD_NAMES, Result, Timing, run_contest
from gingham.choice import choose
from gingham.cli.common import DeviceOption, JsonOption, print_json, print_table

_NAMES = ", ".join(WORKLOAD_NAMES)
_HEADINGS = (
    *("workload", "step ms", "eager ms", "speed-up", "first step s\ncold / warm"),
    *("peak MB\nown / eager", "fallbacks", "numbers"),
)


def bench(
    workloads: Annotated[
        list[str] | None,
        typer.Argument(metavar="[WORKLOAD]...", help=f"Any of {_NAMES}. Default: all."),
    ] = None,
    device: DeviceOption = None,
    as_json: JsonOption = False,
) -> None:
    """Time training steps beside stock PyTorch on the CPU, and check their numbers."""
    names = [name.strip().lower().replace("_", "-") for name in workloads or WORKLOAD_NAMES]
    for name in names:
        if name not in WORKLOAD_NAMES:
            message = f"unknown workload {name!r}; choose from {_NAMES}"
            raise typer.BadParameter(message, param_hint="WORKLOAD")
    chosen = choose(device)
    results = []
    for name in dict.fromkeys(names):
        print(f"gingham: timing {name} on {chosen.id}", file=sys.stderr)
        results.append(run_contest(name, chosen.id))

    if as_json:
        versions = {
            "gingham": gingham.__version__,
            "torch": engine.import_torch().__version__,
            "python": platform.python_version(),
        }
        rows = list(map(asdict, results))
        print_json({"device": asdict(chosen), "versions": versions, "results": rows})
    else:
        print(f"{chosen.id} ({chosen.name}; {chosen.driver}): median step, ± half the middle 50%")
        print_table(_HEADINGS, map(_row, results))
    if not all(result.is_right for result in results):
        raise typer.Exit(1)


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
