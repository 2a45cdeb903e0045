"""Reads the environment and the saved device; no other module does. docs/usage.md lists both."""

import contextlib
import json
import os
import re
import sys
import tempfile
import tomllib
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

import platformdirs

from gingham.errors import GinghamError, warn

DEVICE_VARIABLE = "GINGHAM_DEVICE"
CACHE_VARIABLE = "GINGHAM_CACHE_DIR"
OPENCL_VENDORS_VARIABLE = "OCL_ICD_VENDORS"
CONFIG_VARIABLE = "GINGHAM_CONFIG_DIR"
RUN_VARIABLE = "GINGHAM_RUN"
TIER_VARIABLE = "GINGHAM_TIER"
FEATURES_VARIABLE = "GINGHAM_FEATURES"
# Saved settings carry this, and later releases must still read them.
FORMAT = 1
MAX_DEBUG = 5
TUNING_SECONDS = 30
# Stands in place of a device's id, and leaves the choice to gingham.
AUTOMATIC = "auto"
# What a GPU can be held to work without. Its interface promises none of them but the last.
FEATURES = (
    "float64",
    "int64",
    "subgroups",
    "immediates",
    "large-buffers",
    "high-limits",
    "conversions",
    "matrices",
    "attention",
    "half",
)
LEAST_FEATURES = frozenset(FEATURES) - {"half"}
_STARTS_A_WORKER = re.compile(r"(import sys; )?from multiprocessing\.(spawn|forkserver) import")
_SAVED_KEYS = {"format": int, "device": str, "name": str}


@dataclass(frozen=True)
class Settings:
    device: str | None = None
    debug: int = 0
    cache_dir: Path | None = None
    instruction_set: str | None = None
    portable_threads: bool = False
    fusion: bool = True
    # "compiled" or "eager" holds every op to that tier.
    tier: str = "auto"
    # A library for large matrix products, or "0" for none even on a Mac.
    blas: str | None = None
    # How long a process may spend on timing a GPU's kernels.
    tuning_seconds: float = TUNING_SECONDS
    # The vendor whose tile shapes a GPU gets, if not its own.
    gpu_profile: str | None = None
    # Which of `FEATURES` a GPU is not to use.
    features_off: frozenset[str] = frozenset()


def expand_home(typed: str | os.PathLike[str], source: str) -> Path:
    """Expand `~` in a path that a user typed. `source` names its option or variable, for errors."""
    try:
        return Path(typed).expanduser()
    except RuntimeError:
        raise GinghamError(
            f"{source} is {os.fspath(typed)!r}, which names no user's home; give the whole path, "
            "or start it with ~/ for your own home"
        ) from None


def _folder(variable: str, usual: str) -> Path:
    return expand_home(os.environ.get(variable, "").strip() or usual, variable).absolute()


def read_settings() -> Settings:
    return Settings(
        device=_word(DEVICE_VARIABLE),
        debug=int(_choice("GINGHAM_DEBUG", *map(str, range(MAX_DEBUG + 1)))),
        cache_dir=_folder(CACHE_VARIABLE, platformdirs.user_cache_dir("gingham")),
        instruction_set=_word("GINGHAM_CPU"),
        portable_threads=_choice("GINGHAM_THREADS", "auto", "portable") == "portable",
        fusion=_choice("GINGHAM_FUSION", "1", "0") == "1",
        tier=_choice(TIER_VARIABLE, "auto", "compiled", "eager"),
        blas=os.environ.get("GINGHAM_BLAS", "").strip() or None,
        tuning_seconds=TUNING_SECONDS * int(_choice("GINGHAM_TUNING", "1", "0")),
        gpu_profile=_word("GINGHAM_GPU"),
        features_off=_features_off(),
    )


def _features_off() -> frozenset[str]:
    meanings = {"all": set(), "least": LEAST_FEATURES} | {f"no-{n}": {n} for n in FEATURES}
    words = (_word(FEATURES_VARIABLE) or "").replace(",", " ").split()
    if unknown := [word for word in words if word not in meanings]:
        raise GinghamError(
            f"{FEATURES_VARIABLE} has {unknown[0]!r}; set it to one or more of "
            f"{', '.join(meanings)}, or unset it"
        )
    return frozenset(name for word in words for name in meanings[word])


@dataclass(frozen=True)
class SavedChoice:
    device: str
    # The device's name, since ids can move when hardware comes and goes.
    name: str | None = None


def settings_file() -> Path:
    return _folder(CONFIG_VARIABLE, platformdirs.user_config_dir("gingham")) / "settings.toml"


def _settings_text() -> str:
    try:
        return settings_file().read_text("utf-8-sig")
    except (FileNotFoundError, NotADirectoryError):
        return ""
    except (OSError, UnicodeError) as error:
        raise GinghamError(
            f"{settings_file()} cannot be read as UTF-8 ({error}); correct or delete it"
        ) from error


def read_saved_choice() -> SavedChoice | None:
    path, text = settings_file(), _settings_text()
    try:
        given = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        found = re.search(r"at line (\d+)", str(error))
        line = text.splitlines()[int(found[1]) - 1 if found else -1].strip()
        raise GinghamError(
            f"in {path}, `{line}` is not TOML ({error}); write it as in "
            'device = "llvm:0", or delete it'
        ) from error
    values: dict[str, Any] = {}
    for typed, value in given.items():
        key = typed.lower()
        if key not in _SAVED_KEYS:
            warn(f"in {path}, the key {typed} is unknown, and is ignored")
        elif type(value) is not _SAVED_KEYS[key] or key in values:
            wanted = "a whole number" if key == "format" else "text in quotes"
            raise GinghamError(
                f"in {path}, {typed} is {value!r}; it must be {wanted}, and be given once"
            )
        values[key] = value
    if values.get("format", FORMAT) > FORMAT:
        raise GinghamError(
            f"in {path}, format is {values['format']}, which is newer than this gingham; upgrade it"
        )
    device = "".join(values.get("device", "").split()).lower()
    return SavedChoice(device, values.get("name")) if device not in ("", AUTOMATIC) else None


def save_choice(choice: SavedChoice) -> None:
    """Write the default device into settings.toml, and keep the user's comments and other keys."""
    import tomlkit

    read_saved_choice()
    document = tomlkit.parse(_settings_text())
    spellings = {key.lower(): key for key in document}
    for key, value in (("format", FORMAT), ("device", choice.device), ("name", choice.name)):
        if value is None:
            document.pop(spellings.get(key, key), None)
        else:
            document[spellings.get(key, key)] = value
    write_atomically(settings_file(), tomlkit.dumps(document))


def write_atomically(path: Path, text: str) -> None:
    """Replace a file in one step, so that a failure or an interrupt leaves the old one whole."""
    target = path.resolve()
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target.parent) as folder:
            with Path(folder, "new").open("w", encoding="utf-8") as file:
                file.write(text)
                file.flush()
                os.fsync(file.fileno())
            Path(file.name).replace(target)
    except OSError as error:
        raise GinghamError(f"{path} cannot be written: {error.strerror}") from error


def opencl_vendors() -> Path:
    """Where the OpenCL loader on Linux finds its drivers: a folder, or one driver's file."""
    return Path(os.environ.get(OPENCL_VENDORS_VARIABLE) or "/etc/OpenCL/vendors")


@contextlib.contextmanager
def only_opencl_vendors(vendors: str | None) -> Iterator[None]:
    """Show the OpenCL loader only these drivers. It looks once, at the first call into OpenCL."""
    before = os.environ.get(OPENCL_VENDORS_VARIABLE)
    if vendors:
        os.environ[OPENCL_VENDORS_VARIABLE] = vendors
    try:
        yield
    finally:
        os.environ.pop(OPENCL_VENDORS_VARIABLE, None)
        if before is not None:
            os.environ[OPENCL_VENDORS_VARIABLE] = before


def driver_variables() -> dict[str, str]:
    """The variables that decide which GPUs and drivers a process finds."""
    pattern = r"(OCL|OPENCL|POCL|RUSTICL|VK|WGPU|MESA|DRI|EGL|ZE|HSA|ROCR|HIP|CUDA|GPU|(DY)?LD)_"
    return {name: value for name, value in sorted(os.environ.items()) if re.match(pattern, name)}


def set_variables(**variables: str) -> None:
    """Set environment variables, for a library that takes its settings from nowhere else."""
    os.environ.update(variables)


def allow_mps_fallback() -> None:
    """Let ops that a Mac's GPU lacks run on the CPU. PyTorch looks once, as it is imported."""
    if sys.platform == "darwin":
        os.environ.setdefault("PYTORCH_ENABLE_MPS_FALLBACK", "1")


def is_helper_process() -> bool:
    """True in a process that `multiprocessing` has started, and in a descendant of a run."""
    run = read_run()
    is_descendant = run is not None and run.first_process not in (None, os.getpid())
    return is_descendant or any(map(_STARTS_A_WORKER.match, sys.orig_argv))


def compile_everything() -> None:
    """Hold this process's engine to the compiled tier, to test or time the compiler's kernels."""
    set_variables(**{TIER_VARIABLE: "compiled"})


def environment_with(**variables: str) -> dict[str, str]:
    """This process's environment, changed for a child of gingham's own, which no run redirects."""
    return {**os.environ, RUN_VARIABLE: "", **variables}


@dataclass(frozen=True)
class Run:
    """What `gingham run` passes to the script's process, and that to its descendants."""

    device: str | None = None
    check: bool = False
    # A file that a descendant makes when it uses the device. None in the first process.
    witness: str | None = None
    # The fields of the device's `DeviceInfo`, once it has been chosen.
    chosen: dict[str, Any] | None = None
    first_process: int | None = None


def read_run() -> Run | None:
    text = os.environ.get(RUN_VARIABLE)
    return Run(**json.loads(text)) if text else None


def export_run(run: Run, boot_folder: Path) -> None:
    folders = [str(boot_folder), *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
    os.environ["PYTHONPATH"] = os.pathsep.join(dict.fromkeys(folders))
    os.environ[RUN_VARIABLE] = json.dumps(asdict(run))


def world_size() -> int:
    """How many workers `torchrun` has started."""
    return int(_word("WORLD_SIZE") or 1)


class Rendezvous(NamedTuple):
    """How a launcher's workers find each other."""

    first_host: str | None
    spans_hosts: bool
    gloo_interface: str | None


def read_rendezvous() -> Rendezvous:
    here = int(_word("LOCAL_WORLD_SIZE") or world_size())
    return Rendezvous(_word("MASTER_ADDR"), here < world_size(), _word("GLOO_SOCKET_IFNAME"))


def keras_backend() -> str | None:
    return _word("KERAS_BACKEND")


def _word(variable: str) -> str | None:
    return os.environ.get(variable, "").strip().lower() or None


def _choice(variable: str, default: str, *others: str) -> str:
    word = _word(variable) or default
    if word != default and word not in others:
        choices = ", ".join((default, *others))
        raise GinghamError(f"{variable} is {word!r}; set it to one of {choices}, or unset it")
    return word
