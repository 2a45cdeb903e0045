"""Each contender has a process of its own, which answers a line of text with a line of JSON."""

import contextlib
import json
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

from gingham.errors import GinghamError
from gingham.settings import CACHE_VARIABLE, environment_with

EAGER = "cpu"
LEAST_CALLS = 3

Ask = Callable[[str], Any]


@contextlib.contextmanager
def contender(worker: str, work: str, device: str, cache: str) -> Iterator[Ask]:
    command = [sys.executable, "-m", f"gingham.bench.{worker}", work, device]
    environment = environment_with(**{CACHE_VARIABLE: cache})
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=environment, **pipes) as process:

        def ask(request: str) -> Any:
            assert process.stdin and process.stdout
            with contextlib.suppress(BrokenPipeError):
                print(request, file=process.stdin, flush=True)
            if answer := process.stdout.readline():
                return json.loads(answer)
            raise GinghamError(f"{work} on {device} stopped with status {process.wait()}")

        yield ask


def serve(answer: Callable[[list[str]], Any]) -> None:
    for line in sys.stdin:
        print(json.dumps(answer(line.split())), flush=True)


def timed(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def times_for(call: Callable[[], object], seconds: float) -> list[float]:
    times: list[float] = []
    stop = time.perf_counter() + seconds
    while time.perf_counter() < stop or len(times) < LEAST_CALLS:
        times.append(timed(call))
    return times
