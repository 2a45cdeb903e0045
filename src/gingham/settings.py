"""The only reader of the environment. docs/usage.md describes each variable."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import platformdirs

from gingham.errors import GinghamError

DEVICE_VARIABLE = "GINGHAM_DEVICE"
CACHE_VARIABLE = "GINGHAM_CACHE_DIR"
OPENCL_VENDORS_VARIABLE = "OCL_ICD_VENDORS"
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
    # Whose tile shapes a GPU gets, if not its vendor's.
    gpu_profile: str | None = None
    # Whether a GPU is held to what its interface promises of every device.
    least_features: bool = False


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
        gpu_profile=_word("GINGHAM_GPU"),
        least_features=_choice("GINGHAM_FEATURES", "all", "least") == "least",
    )


def opencl_vendors() -> Path:
    """Where the OpenCL loader on Linux finds its drivers: a folder, or one driver's file."""
    return Path(os.environ.get(OPENCL_VENDORS_VARIABLE) or "/etc/OpenCL/vendors")


@contextlib.contextmanager
def only_opencl_vendors(vendors: str | None) -> Iterator[None]:
    """The loader reads its variable once, at the first call."""
    before = os.environ.get(OPENCL_VENDORS_VARIABLE)
    if vendors:
        os.environ[OPENCL_VENDORS_VARIABLE] = vendors
    try:
        yield
    finally:
        os.environ.pop(OPENCL_VENDORS_VARIABLE, None)
        if before is not None:
            os.environ[OPENCL_VENDORS_VARIABLE] = before


def set_variables(**variables: str) -> None:
    """For a library that takes its settings from nowhere else."""
    os.environ.update(variables)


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
