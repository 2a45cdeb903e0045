"""Times a schedule's candidates on the user's own device, and keeps the winners on disk."""

import hashlib
import time
from collections.abc import Callable, Sequence

from gingham.disk_cache import DiskCache
from gingham.errors import GinghamError
from gingham.graph import index as ix
from gingham.loops.ir import Launch
from gingham.runtime.counters import Counters, Detail
from gingham.runtime.kernel_cache import KernelCache
from gingham.runtime.pool import Pool
from gingham.runtime.program import Plan, Program
from gingham.schedule.trial import Autotuner, Trial
from gingham.targets.driver import Driver

# The first run of a candidate may include compiling. It then runs until either bound is met.
MOST_RUNS = 8
ENOUGH_SECONDS = 0.05
# A wait may be as coarse as a millisecond, so launches are repeated until a timing is this long.
SHORTEST_SECONDS = 0.01
MOST_REPEATS = 256
_APPROVED, _REJECTED = "approved", "rejected"

# Runs a candidate as many times in a row as it is told, and gives the seconds.
Runner = Callable[[int], float]


class Untuned:
    """An `Autotuner` that takes the first candidate."""

    def __init__(self, checker: Autotuner) -> None:
        self.rejected, self.approves = checker.rejected, checker.approves

    def best(self, problem: str, names: Sequence[str], trial: Callable[[], Trial]) -> str | None:
        return names[0]


class DeviceAutotuner:
    """An `Autotuner` that times. After `seconds` in all, the rest wait for another process."""

    def __init__(self, driver: Driver, disk: DiskCache, counters: Counters, seconds: float) -> None:
        self._driver, self._disk, self._counters, self._seconds = driver, disk, counters, seconds
        # Trials are no part of the user's program, so they count apart.
        self._own_counters = Counters(Detail.ALWAYS)
        self._kernels = KernelCache(driver, DiskCache(None), self._own_counters)
        self._winners: dict[str, str] = {}
        self._verdicts: dict[str, bool] = {}
        self.rejected = set(self._recall(_REJECTED).split())

    def best(self, problem: str, names: Sequence[str], trial: Callable[[], Trial]) -> str | None:
        problem = f"{problem} among {' '.join(names)}"
        winner = self._winners.get(problem) or self._recall(problem)
        if winner not in names and self._seconds > 0:
            start = time.perf_counter()
            try:
                times = self._hold(trial(), names, _best_time)
            except MemoryError:
                return names[0]
            finally:
                self._seconds -= time.perf_counter() - start
            report = ", ".join(f"{name} {seconds * 1e3:.3f} ms" for name, seconds in times.items())
            self._counters.log(Detail.EVENTS, f"tune {problem.partition(' among')[0]}: {report}")
            if not times:
                return None
            winner = min(times, key=times.__getitem__)
            self._disk.write(self._key(problem), winner.encode())
        self._winners[problem] = winner if winner in names else names[0]
        return self._winners[problem]

    def approves(self, name: str, trial: Callable[[], Trial]) -> bool:
        if name not in self._verdicts:
            if not (verdict := self._recall(name)):
                verdict = _APPROVED if self._hold(trial(), [name], _run_once) else _REJECTED
                self._disk.write(self._key(name), verdict.encode())
            self._verdicts[name] = verdict == _APPROVED
        return self._verdicts[name]

    def _key(self, problem: str) -> str:
        return hashlib.sha256(f"{self._driver.identity}\ntuning {problem}".encode()).hexdigest()

    def _recall(self, problem: str) -> str:
        return (self._disk.read(self._key(problem)) or b"").decode()

    def _hold(
        self, trial: Trial, names: Sequence[str], timed: Callable[[Runner], float]
    ) -> dict[str, float]:
        """Run a trial. Return the time of each candidate that gives the right answer."""
        driver, pool = self._driver, Pool(self._driver)
        memory = [pool.allocate(ix.hint(b.numel) * b.dtype.size) for b in trial.buffers]

        def runner(launches: Sequence[Launch]) -> Runner:
            program = Program(Plan(self._kernels.compiled(launches)), None, driver)
            inputs = [memory[slot] for slot in program.input_slots]

            def run(repeats: int) -> float:
                start = time.perf_counter()
                for _ in range(repeats):
                    program.run(inputs, b"", pool, self._own_counters)
                driver.finish()
                return time.perf_counter() - start

            return run

        # One build serves both.
        self._kernels.compiled([*trial.prepare, *trial.compare])
        runner(trial.prepare)(1)
        compare, times = runner(trial.compare), {}
        for name in names:
            try:
                seconds = timed(runner(trial.candidate(name)))
            except GinghamError as error:
                self._counters.log(Detail.EVENTS, f"tune: {name} cannot run: {error}")
                continue
            compare(1)
            if driver.fetch(memory[trial.buffers.index(trial.differs)].memory, 0, 1)()[0]:
                self._reject(name)
            else:
                times[name] = seconds
        return times

    def _reject(self, name: str) -> None:
        self._counters.log(Detail.ALWAYS, f"{name} is wrong on this device, and will not be used")
        self.rejected.add(name)
        self._disk.write(self._key(_REJECTED), " ".join(sorted(self.rejected)).encode())


def _run_once(run: Runner) -> float:
    return run(1)


def _best_time(run: Runner) -> float:
    """The least time of one run."""
    run(1)
    repeats = 1
    while (seconds := run(repeats)) < SHORTEST_SECONDS and repeats < MOST_REPEATS:
        repeats *= 4
    times = [seconds]
    while len(times) < MOST_RUNS and sum(times) < ENOUGH_SECONDS:
        times.append(run(repeats))
    return min(times) / repeats
