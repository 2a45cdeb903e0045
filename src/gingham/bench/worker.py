"""A contender that trains: `python -m gingham.bench.worker WORKLOAD DEVICE`."""

import statistics
import sys
from dataclasses import asdict
from typing import Any

import psutil
import torch

from gingham import engine
from gingham.bench.children import serve, timed, times_for
from gingham.bench.trainer import Trainer, compare_with_stock
from gingham.bench.workloads import WORKLOADS
from gingham.choice import choose, open_device


def _peak_memory() -> int:
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024


class Worker:
    def __init__(self, name: str, device_id: str) -> None:
        self._workload, self._chosen = WORKLOADS[name], choose(device_id)
        self._device = open_device(self._chosen)
        self._trainer = Trainer(self._workload, self._device)
        self._when_warm = engine.stats()

    def answer(self, request: list[str]) -> Any:
        match request:
            case ["step"]:
                return timed(self._trainer.step)
            case ["warm", seconds]:
                times_for(self._trainer.step, float(seconds))
                self._trainer.queueing_seconds.clear()
                self._when_warm = engine.stats()
                return None
            case ["steps", seconds]:
                return times_for(self._trainer.step, float(seconds))
            case ["check"]:
                agreement = compare_with_stock(self._workload, self._device)
                return {"errors": asdict(agreement), "is_right": agreement.is_right}
        return self._totals()

    def _totals(self) -> dict[str, Any]:
        stats, queueing = engine.stats(), self._trainer.queueing_seconds
        totals = {
            "peak_memory_bytes": _peak_memory(),
            "threads": torch.get_num_threads(),
            "fallbacks": stats.fallbacks,
        }
        if self._chosen.runner == "engine":
            for name in ("launches", "bytes_to_device", "bytes_to_host"):
                since_warm = getattr(stats, name) - getattr(self._when_warm, name)
                totals[name] = since_warm / len(queueing)
            if self._chosen.kind != "cpu":
                # Windows counts a thread's time in ticks of 16 ms, which only a mean evens out.
                totals["python_ms"] = statistics.mean(queueing) * 1e3
        return totals


if __name__ == "__main__":
    serve(Worker(*sys.argv[1:]).answer)
