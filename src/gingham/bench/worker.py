"""One contender in a process of its own: `python -m gingham.bench.worker WORKLOAD DEVICE`.

It answers each request on its standard input with a line of JSON.
"""

import json
import sys
import time
from dataclasses import asdict
from typing import Any

import psutil
import torch

from gingham import engine
from gingham.bench.trainer import Trainer, compare_with_stock
from gingham.bench.workloads import WORKLOADS
from gingham.choice import choose, open_device

LEAST_STEPS = 3


def _timed(trainer: Trainer) -> float:
    start = time.perf_counter()
    trainer.step()
    return time.perf_counter() - start


def _steps_for(trainer: Trainer, seconds: float) -> list[float]:
    times: list[float] = []
    while sum(times) < seconds or len(times) < LEAST_STEPS:
        times.append(_timed(trainer))
    return times


def _peak_memory() -> int:
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024


def main(name: str, device_id: str) -> None:
    workload, device = WORKLOADS[name], open_device(choose(device_id))
    trainer = Trainer(workload, device)
    for line in sys.stdin:
        answer: Any
        match line.split():
            case ["step"]:
                answer = _timed(trainer)
            case ["steps", seconds]:
                answer = _steps_for(trainer, float(seconds))
            case ["check"]:
                agreement = compare_with_stock(workload, device)
                answer = {"errors": asdict(agreement), "is_right": agreement.is_right}
            case _:
                answer = {
                    "peak_memory_bytes": _peak_memory(),
                    "threads": torch.get_num_threads(),
                    "fallbacks": engine.stats().fallbacks,
                }
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
