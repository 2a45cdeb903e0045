"""Devices are listed in a child process, since a broken driver can crash or hang its caller."""

import json
import os
import subprocess
import sys
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from typing import Any, Literal, TypeAlias

from gingham.settings import environment_with

Kind: TypeAlias = Literal["discrete", "integrated", "unknown", "cpu", "software"]
# The most promising first.
KINDS: tuple[Kind, ...] = ("discrete", "integrated", "unknown", "cpu", "software")
PROBE_SECONDS = 30
# Drivers write to the standard output too.
_MARK = "gingham-device "


@dataclass(frozen=True)
class Found:
    name: str
    kind: Kind = "unknown"
    memory_bytes: int = 0
    driver: str = ""
    problem: str | None = None
    # What the target needs to open it.
    place: dict[str, Any] = field(default_factory=dict)


def report(devices: Iterable[Found]) -> None:
    """The child's side. A line at a time, so that a crash loses only what came after."""
    for device in devices:
        print(f"\n{_MARK}{json.dumps(asdict(device))}", flush=True)


def run_probe(module: str, *arguments: str, **variables: str) -> tuple[list[Found], str | None]:
    """What the child found, and how it failed if it did."""
    environment = environment_with(PYTHONPATH=os.pathsep.join(sys.path), **variables)
    try:
        done = subprocess.run(
            [sys.executable, "-P", "-m", module, *arguments],
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=PROBE_SECONDS,
            check=False,
        )
        output, failure = done.stdout, None
        if done.returncode:
            last_words = done.stderr.decode(errors="replace").strip().splitlines()[-1:]
            failure = ": ".join([f"crashed with status {done.returncode}", *last_words])
    except subprocess.TimeoutExpired as expired:
        output, failure = expired.stdout or b"", f"gave no answer in {PROBE_SECONDS} s"
    lines = output.decode(errors="replace").splitlines()
    records = [line.removeprefix(_MARK) for line in lines if line.startswith(_MARK)]
    return [Found(**json.loads(record)) for record in records], failure


def in_order(devices: Iterable[Found]) -> tuple[Found, ...]:
    return tuple(sorted(devices, key=lambda found: (bool(found.problem), KINDS.index(found.kind))))
