"""Runs one of our scripts in any Python, and hears its messages until it ends, dies or hangs."""

import json
import queue
import signal
import subprocess
import tempfile
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from gingham.settings import environment_with

# A first import from a slow disk takes this long.
IMPORT_SECONDS = 120
# Drivers write to the standard output too.
_MARK = b"gingham-says "
# Run by its path, a script would have its neighbours hide the packages of the same name.
_LAUNCHER = "import runpy, sys; del sys.argv[0]; runpy.run_path(sys.argv[0], run_name='__main__')"
_WINDOWS_CRASHES = {0xC0000005: "access violation", 0xC000001D: "Illegal instruction"}


class Ending(NamedTuple):
    # None if it ended well.
    failure: str | None
    stderr: str


def _crash(status: int, stderr: str) -> str:
    if status < 0 or status in _WINDOWS_CRASHES:
        return f"crashed ({_WINDOWS_CRASHES.get(status) or signal.strsignal(-status)})"
    lines = stderr.rpartition("Traceback (most recent call last):")[2].strip().splitlines()
    said = " ".join(
        line for line in lines if not line.startswith(" ") and not line.startswith("File")
    )
    return f"failed ({said[-400:] or f'status {status}'})"


def run_script(
    command: list[str],
    hear: Callable[[dict[str, Any]], None],
    patience: Callable[[], float],
    variables: Mapping[str, str] | None = None,
) -> Ending:
    """`command` is a Python, a script and its arguments. `patience` gives seconds to wait."""
    python, *arguments = command
    lines: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        log = Path(folder, "stderr")
        with log.open("wb") as errors:
            process = subprocess.Popen(
                [python, "-c", _LAUNCHER, *arguments],
                cwd=folder,
                env=environment_with(**variables or {}),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=errors,
            )

        def listen() -> None:
            assert process.stdout
            with process.stdout:
                for line in process.stdout:
                    if line.startswith(_MARK) and line.endswith(b"\n"):
                        lines.put(line)
            lines.put(b"")

        threading.Thread(target=listen, daemon=True).start()
        status = None
        try:
            while line := lines.get(timeout=patience()):
                hear(json.loads(line.removeprefix(_MARK)))
            status = process.wait(patience())
        except (queue.Empty, subprocess.TimeoutExpired):
            pass
        finally:
            # It is not waited for: a process that is stuck in a driver may never end.
            process.kill()
        stderr = log.read_text("utf-8", errors="replace")
    if status is None:
        return Ending(f"gave no answer in {patience():g} s", stderr)
    return Ending(_crash(status, stderr) if status else None, stderr)
