"""From what a user asks `gingham install` for to versions, commands and the reason for them."""

import re
import shlex
import subprocess
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from gingham.doctor import builds
from gingham.doctor.builds import CPU, Build
from gingham.engine import OLDEST_TORCH
from gingham.errors import GinghamError
from gingham.machine import releases as table
from gingham.machine.record import Machine
from gingham.machine.releases import Release, dotted, numbers, series

COMPANIONS = ("torchvision", "torchaudio")
FAMILY = ("torch", *COMPANIONS)
FRAMEWORKS = ("tensorflow", "jax")
_NAMES = {"pytorch": "torch"}


@dataclass(frozen=True)
class Request:
    names: tuple[str, ...] = ("torch",)
    torch: str | None = None
    # In place of the index that the variant has.
    index_url: str | None = None
    python: str = "python"


@dataclass
class Plan:
    packages: dict[str, str] = field(default_factory=dict)
    variant: str = CPU
    index_url: str | None = None
    commands: list[list[str]] = field(default_factory=list)
    reasons: list[str] = field(default_factory=list)
    # What the packages need to have set, in order to use the GPU.
    variables: dict[str, str] = field(default_factory=dict)

    def command(self, os: str | None) -> str:
        return " && ".join(shell_line(command, os) for command in self.commands)


def shell_line(command: Sequence[str], os: str | None) -> str:
    return subprocess.list2cmdline(command) if os == "windows" else shlex.join(command)


def parse_request(words: Sequence[str]) -> tuple[tuple[str, ...], str | None]:
    """The packages' names, and the version of torch, if one is given."""
    names, versions = [], set()
    for word in re.sub(r"\s*=+\s*", "==", " ".join(words).lower()).replace(",", " ").split():
        name, has_version, version = word.partition("==")
        name = _NAMES.get(name, name)
        if name not in FAMILY + FRAMEWORKS:
            raise GinghamError(
                f"cannot install {word!r}; choose from torch[==VERSION], "
                f"{', '.join(COMPANIONS + FRAMEWORKS)}"
            )
        if has_version and (
            name != "torch" or not re.fullmatch(r"\d{1,4}\.\d{1,4}(\.\d{1,4}|\.\*)?", version)
        ):
            raise GinghamError(
                f"cannot install {word!r}: only torch takes a version, as in torch==2.13.0, and "
                "the build follows from the machine"
            )
        names.append(name)
        versions.update([version.removesuffix(".*")] if has_version else [])
    if len(versions) > 1:
        raise GinghamError(
            f"torch is asked for as both {' and '.join(sorted(versions))}; give one version"
        )
    return tuple(dict.fromkeys(names or ["torch"])), next(iter(versions), None)


def python_obstacle(machine: Machine) -> tuple[str, str, str] | None:
    """The cause, message and fix, if no build at all suits this Python."""
    if machine.python_arch in ("x86", "arm"):
        fix = "install a 64-bit Python from python.org, then: python -m venv .venv"
        return (
            "python_32bit",
            "This Python is 32-bit, and PyTorch, TensorFlow and JAX are built only for 64 bits",
            fix,
        )
    if builds.is_apple_silicon(machine) and machine.python_arch == "x86_64":
        return (
            "rosetta_python",
            "This is an Intel (x86_64) Python, which Rosetta translates on this Apple silicon "
            "Mac. It is slower, and pip gives it torch 2.2.2 at most",
            "install an arm64 Python (from python.org, or Miniforge for arm64 in place of an "
            "Intel conda), then: arch -arm64 python3 -m venv .venv",
        )
    if machine.libc == "musl":
        return (
            "musl_libc",
            "This system has musl, as Alpine does, and PyTorch is built only for glibc",
            "use a glibc system, such as: docker run -it python:3.13-slim bash",
        )
    return None


def conda_forge_advice() -> str:
    limits = table.tables()["limits"]
    return (
        f"PyPI's torch for Intel Macs stops at {limits['last_intel_mac']}, and gingham's engine "
        "needs "
        f"{OLDEST_TORCH}. conda-forge has {limits['conda_forge_intel_mac']}, with which the "
        "engine can "
        "use this Mac's GPU as webgpu:0"
    )


CONDA_FORGE_COMMAND = (
    f'conda create -n gingham -c conda-forge python=3.13 "pytorch>={OLDEST_TORCH}" llvmlite'
)


def make_plan(machine: Machine, request: Request) -> Plan:
    if obstacle := python_obstacle(machine):
        raise GinghamError(f"{obstacle[1]}; {obstacle[2]}")
    plan = Plan()
    for name in (name for name in FRAMEWORKS if name in request.names):
        _add_framework(plan, machine, request, name)
    if not set(FAMILY).isdisjoint(request.names):
        _add_torch(plan, machine, request)
    return plan


def _install(
    machine: Machine,
    request: Request,
    specifiers: Sequence[str],
    index: str | None,
    again: bool = False,
) -> list[str]:
    """Both installers fetch everything before they remove anything."""
    start, anew = [request.python, "-m", "pip", "install"], "--force-reinstall"
    if machine.installer == "uv":
        start, anew = ["uv", "pip", "install", "--python", request.python], "--reinstall"
    return [*start, *specifiers, *[anew] * again, *(["--index-url", index] if index else [])]


def _hold_numpy_back(plan: Plan, machine: Machine, request: Request) -> None:
    numpy = series(machine.version_of("numpy"))
    # With none installed, pip would take NumPy 2, which needs Python 3.9.
    is_threat = numpy >= (2, 0) if numpy else not () < series(machine.python) < (3, 9)
    if is_threat and "numpy" not in plan.packages:
        plan.packages["numpy"] = table.tables()["limits"]["numpy_1"]
        plan.commands.append(
            _install(machine, request, [f"numpy=={plan.packages['numpy']}"], request.index_url)
        )
        plan.reasons.append("That version is older than NumPy 2, so NumPy stays at 1.")


def _candidates(machine: Machine, version: str | None, names: Sequence[str]) -> list[Release]:
    found = table.releases()
    if version:
        length = version.count(".") + 1
        found = [r for r in found if numbers(r.torch, length) == numbers(version, length)]
    refusal = table.tables()["limits"]["torchvision_refuses"]
    if "torchvision" in names and machine.python == refusal["python"]:
        return [r for r in found if series(r.torchvision) < series(refusal["from"])]
    return found


def _no_wheel(machine: Machine, version: str | None, among: list[Release]) -> GinghamError:
    if builds.is_intel_mac(machine):
        return GinghamError(
            f"PyPI has no such torch for this Python on an Intel Mac. {conda_forge_advice()}: "
            f"{CONDA_FORGE_COMMAND}"
        )
    if not among:
        known = f"{table.releases()[-1].torch} to {table.releases()[0].torch}"
        return GinghamError(
            f"torch {version} is not among the releases that suit this request ({known}); leave "
            "the version out"
        )
    first, last = among[-1].python[0], among[0].python[1]
    if not any(builds.has_python(release, machine) for release in among):
        wanted = (
            f"torch {version}"
            if version
            else f"torch, as far as the tables of {table.tables()['as_of']} know,"
        )
        return GinghamError(
            f"{wanted} needs Python {first} to {last}, and this is {machine.python}; make an "
            f"environment with: uv venv --python {last}"
        )
    system = machine.os_version if machine.os == "macos" else f"glibc {machine.libc}"
    return GinghamError(
        f"torch {version or ''} for Python {machine.python} needs a newer system than {system}; "
        "update it, or use an older Python and leave the version out"
    )


def _kept_build(machine: Machine, request: Request) -> Build | None:
    """Adding a companion leaves a torch alone that is as good for the GPU as any."""
    release = table.release_of(machine.version_of("torch"))
    if (
        "torch" in request.names
        or not release
        or numbers(release.torch) != numbers(machine.version_of("torch"))
    ):
        return None
    best, variant = builds.best_gpu_build(machine), builds.installed_variant(machine)
    own = builds.best_build(machine, [replace(release, variants=[variant] if variant else [])])
    is_same = own and (machine.os == "macos" or own.variant == variant)
    return (
        own
        if own and is_same and "torch" not in machine.broken and bool(own.gpus) == bool(best)
        else None
    )


def _add_torch(plan: Plan, machine: Machine, request: Request) -> None:
    # An installed companion would be left broken.
    names = ["torch", *(name for name in COMPANIONS if name in request.names or machine.has(name))]
    among, is_unknown = (
        _candidates(machine, request.torch, names),
        table.is_newer_than_tables(request.torch),
    )
    if is_unknown:
        among = table.releases()[:1]
    build = _kept_build(machine, request) or builds.best_build(machine, among)
    if build is None:
        raise _no_wheel(machine, request.torch, among)
    versions = {name: getattr(build.release, name) for name in names}
    plan.reasons += _reasons(machine, build, request.torch)
    if is_unknown:
        assert request.torch
        versions["torch"] = request.torch
        plan.reasons.append(
            f"torch {request.torch} is newer than gingham's tables of {table.tables()['as_of']}, "
            f"so its build is assumed to be as for {build.release.torch}."
        )
    # Only these wheels have the variant in their version. Without it, pip would keep another build.
    is_tagged = machine.os != "macos" and machine.arch != "arm64"
    pins = [
        f"{name}=={version}{f'+{build.variant}' * is_tagged}" for name, version in versions.items()
    ]
    is_stale = not is_tagged and builds.installed_variant(machine) not in (None, build.variant)
    again = is_stale or any(
        name in machine.broken and numbers(machine.version_of(name)) == numbers(versions[name])
        for name in names
    )
    own_index = None if machine.os == "macos" else f"{table.tables()['index']}/{build.variant}"
    plan.variant, plan.index_url = build.variant, request.index_url or own_index
    plan.packages |= versions
    plan.commands.append(_install(machine, request, pins, plan.index_url, again))
    if build.override:
        plan.variables["HSA_OVERRIDE_GFX_VERSION"] = build.override
    if not table.takes_numpy_2(versions["torch"], machine.os):
        _hold_numpy_back(plan, machine, request)


def _reasons(machine: Machine, build: Build, asked: str | None) -> Iterator[str]:
    cards = ", ".join(dict.fromkeys(map(str, build.gpus or machine.gpus or [])))
    ceiling, needs_engine = builds.cuda_ceiling(machine), False
    if builds.vendor_of(build.variant) == "nvidia":
        driver = (
            f"a driver for CUDA {dotted(ceiling)}"
            if ceiling
            else "the NVIDIA driver, which you must install if there is none"
        )
        yield f"{build} has code for {cards}, and runs on {driver}. It needs no CUDA toolkit."
    elif build.override:
        yield (
            f"No build has code for {cards}, but {build} usually runs on it after: export "
            f"HSA_OVERRIDE_GFX_VERSION={build.override}"
        )
    elif build.gpus:
        yield f"{build} can use {cards} on this system."
    elif builds.is_intel_mac(machine):
        yield f"{conda_forge_advice()}: {CONDA_FORGE_COMMAND}"
    elif machine.gpus or builds.is_apple_silicon(machine):
        needs_engine = True
        yield (
            f"No build{f' of torch {asked}' * bool(asked)} can use {cards or 'the GPU'} with this "
            f"driver, system and Python, so this is the CPU build. {builds.engine_advice(machine)}"
        )
    else:
        needs_engine = True
        yield (
            "No GPU was found, so this is the CPU build, which is the smallest. gingham's engine "
            "speeds it up as llvm:0."
        )
    if left := [
        str(gpu) for gpu in machine.gpus_of("nvidia") if build.gpus and gpu not in build.gpus
    ]:
        yield f"It cannot use {', '.join(left)} as well."
    is_old = series(build.release.torch) < series(OLDEST_TORCH) or () < series(machine.python) < (
        3,
        11,
    )
    if needs_engine and is_old:
        yield f"The engine needs torch {OLDEST_TORCH} and Python 3.11, or newer."
    if not asked and build.release != table.releases()[0]:
        yield (
            f"The newest release, {table.releases()[0].torch}, is not known to suit this GPU, "
            "driver, system, Python or installed torch."
        )


def lacks_avx(machine: Machine) -> bool:
    flags = machine.cpu_flags
    is_x86 = machine.arch == "x86_64" or (machine.arch is None and "sse2" in (flags or []))
    return (
        is_x86
        and bool(flags or machine.format)
        and flags is not None
        and not any(f.startswith("avx") for f in flags)
    )


def gpu_extra(machine: Machine, name: str, version: str | None) -> dict[str, Any] | None:
    """The extra with which TensorFlow or JAX uses an NVIDIA GPU of this machine."""
    extras: list[dict[str, Any]] = table.tables()[name]["extras"]
    for extra in extras if machine.os in (None, "linux") else []:
        is_offered = series(version) >= series(extra.get("from", "0"))
        for gpu in machine.gpus_of("nvidia"):
            is_new_enough = not () < series(builds.capability_of(gpu)) < series(extra["capability"])
            if (
                is_offered
                and is_new_enough
                and builds.driver_runs(machine, series(extra["cuda"]), gpu)
            ):
                return extra
    return None


def has_windows_gpu_tensorflow(machine: Machine) -> bool:
    pythons = table.tables()["tensorflow"]["windows_gpu"]["python"]
    return (
        machine.os == "windows"
        and bool(machine.gpus_of("nvidia"))
        and table.is_between(machine.python, pythons)
    )


def _add_framework(plan: Plan, machine: Machine, request: Request, name: str) -> None:
    if lacks_avx(machine):
        raise GinghamError(
            f"{name}'s wheels need AVX, which this processor lacks; PyTorch's do not: gingham "
            "install torch"
        )
    facts = table.tables()[name]
    is_old = (
        name == "tensorflow" and has_windows_gpu_tensorflow(machine) and machine.python is not None
    )
    rows = (
        [facts["windows_gpu"]]
        if is_old
        else [facts["intel_mac"]]
        if builds.is_intel_mac(machine)
        else facts["versions"]
    )
    version = next(
        (row["version"] for row in rows if table.is_between(machine.python, row["python"])), None
    )
    if version is None:
        first, last = rows[-1]["python"][0], rows[0]["python"][1]
        raise GinghamError(
            f"{name} needs Python {first} to {last} here, and this is {machine.python}; make an "
            f"environment with: uv venv --python {last}"
        )
    extra = gpu_extra(machine, name, version)
    plan.packages[name], plan.index_url = version, request.index_url
    plan.variant = extra["name"] if extra else "gpu" if is_old else CPU
    specifier = f"{name}[{extra['name']}]" if extra else name
    plan.commands.append(
        _install(
            machine, request, [f"{specifier}=={version}"], request.index_url, name in machine.broken
        )
    )
    if is_old:
        plan.reasons.append(
            f"tensorflow {version} is the last to use a GPU on Windows itself, given CUDA 11.2 "
            "and cuDNN 8.1. Later ones need WSL2."
        )
        _hold_numpy_back(plan, machine, request)
    elif extra:
        plan.reasons.append(
            f"{specifier} brings its own CUDA libraries, and suits this GPU and driver."
        )
    else:
        plan.reasons.append(
            f"{name} will use the CPU: its GPU builds are for recent NVIDIA cards, on Linux or in "
            "WSL2."
        )
