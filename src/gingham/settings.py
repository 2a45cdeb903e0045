"""The only reader of the environment. docs/usage.md describes each variable."""

import os
from dataclasses import dataclass
from pathlib import Path

import platformdirs

from gingham.errors import GinghamError

DEVICE_VARIABLE = "GINGHAM_DEVICE"
CACHE_VARIABLE = "GINGHAM_CACHE_DIR"
MAX_DEBUG = 5
TUNING_SECONDS = 30


@dataclass(frozen=True)
class Settings:
    device: str | None = None
    debug: int = 0
    cache_dir: Path | None = None
    instruction_set: str | None = None
    portable_threads: bool = False
    fusion: bool = True
    # How long a process may spend on timing a GPU's kernels.
    tuning_seconds: float = TUNING_SECONDS


def read_settings() -> Settings:
    cache_dir = os.environ.get(CACHE_VARIABLE, "").strip()
    return Settings(
        device=_word(DEVICE_VARIABLE),
        debug=int(_choice("GINGHAM_DEBUG", *map(str, range(MAX_DEBUG + 1)))),
        cache_dir=Path(cache_dir or platformdirs.user_cache_dir("gingham")).expanduser().absolute(),
        instruction_set=_word("GINGHAM_CPU"),
        portable_threads=_choice("GINGHAM_THREADS", "auto", "portable") == "portable",
        fusion=_choice("GINGHAM_FUSION", "1", "0") == "1",
        tuning_seconds=TUNING_SECONDS * int(_choice("GINGHAM_TUNING", "1", "0")),
    )


def environment_with(**variables: str) -> dict[str, str]:
    """This process's environment, changed for a child."""
    return {**os.environ, **variables}


def _word(variable: str) -> str | None:
    return os.environ.get(variable, "").strip().lower() or None


def _choice(variable: str, default: str, *others: str) -> str:
    word = _word(variable) or default
    if word != default and word not in others:
        choices = ", ".join((default, *others))
        raise GinghamError(f"{variable} is {word!r}; set it to one of {choices}, or unset it")
    return word
