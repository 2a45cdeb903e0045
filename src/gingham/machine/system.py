"""The probes' way to the system, through which tests give them any machine's files and output."""

import contextlib
import os
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from gingham.settings import environment_with

COMMAND_SECONDS = 20


@dataclass
class System:
    root: Path = Path("/")
    variables: Mapping[str, str] = field(default_factory=environment_with)
    # Commands that gave no answer.
    errors: list[str] = field(default_factory=list)

    def paths(self, pattern: str) -> list[Path]:
        """Those that match an absolute pattern."""
        with contextlib.suppress(OSError, ValueError):
            return sorted(self.root.glob(pattern.lstrip("/")))
        return []

    def name_of(self, path: Path) -> str:
        return f"/{path.relative_to(self.root).as_posix()}"

    def read(self, path: str | Path) -> str:
        """Empty if it cannot be read."""
        with contextlib.suppress(OSError):
            whole = path if isinstance(path, Path) else self.root / path.lstrip("/")
            return whole.read_text("utf-8", errors="replace").strip()
        return ""

    def can_use(self, path: Path) -> bool:
        return os.access(path, os.R_OK | os.W_OK)

    def run(self, *command: str) -> str:
        """What it printed, even if it failed. Empty if there is no such program."""
        try:
            done = subprocess.run(
                command,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=COMMAND_SECONDS,
                check=False,
            )
        except OSError:
            return ""
        except subprocess.TimeoutExpired:
            self.errors.append(f"{command[0]} gave no answer in {COMMAND_SECONDS} s")
            return ""
        return done.stdout.decode(errors="replace").strip()
