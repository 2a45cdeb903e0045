"""A machine's record as JSON, which people edit by hand and attach to bug reports."""

import getpass
import json
import re
import typing
from dataclasses import asdict, fields, is_dataclass, replace
from pathlib import Path
from typing import Any

from gingham.errors import GinghamError, warn
from gingham.machine.record import FORMAT, Machine, architecture
from gingham.settings import write_atomically

MOST_BYTES = 1 << 20
_WORDS = {
    "os": {
        "linux": "linux",
        "windows": "windows",
        "win32": "windows",
        "macos": "macos",
        "darwin": "macos",
    },
    "vendor": {"advanced micro devices": "amd"},
}
_VERSIONS = (
    *("python", "compute_capability", "torch_cuda", "torch_hip"),
    *("driver_library", "driver_cuda", "cuda_toolkit"),
)
_LOWERCASE = (
    "os",
    "vendor",
    "gfx",
    "installer",
    "libc",
    "kind",
    "cpu_flags",
    "packages",
    "requested",
)
_KINDS = {
    str: "text",
    int: "a whole number",
    bool: "true or false",
    list: "a list",
    dict: "an object",
}


class _Reader:
    def __init__(self, path: Path) -> None:
        self._path = path

    def _refuse(self, key: str, value: object, wanted: str) -> GinghamError:
        return GinghamError(
            f"in {self._path}, {key} is {json.dumps(value)[:60]}; it must be {wanted}, or be left "
            "out"
        )

    def read(self, kind: Any, value: Any, key: str, name: str = "") -> Any:
        """`key` is the whole path to the value, and `name` that of the field that it is in."""
        if type(None) in typing.get_args(kind):
            return None if value is None else self.read(typing.get_args(kind)[0], value, key, name)
        plain = dict if is_dataclass(kind) else typing.get_origin(kind) or kind
        if plain is str and type(value) is int:
            value = str(value)
        if plain is int and isinstance(value, str) and value.strip().isdecimal():
            value = int(value)
        if type(value) is not plain:
            raise self._refuse(key or "the record", value, _KINDS[plain])
        if plain is list:
            (item,) = typing.get_args(kind)
            return [self.read(item, each, f"{key}[{n}]", name) for n, each in enumerate(value)]
        if plain is dict:
            return (
                self._record(kind, value, key)
                if is_dataclass(kind)
                else self._mapping(value, key, name)
            )
        return self._text(value.strip(), key, name) if isinstance(value, str) else value

    def _mapping(self, given: dict[str, Any], key: str, name: str) -> dict[str, str | None]:
        case = str.upper if name == "env" else str.lower
        return {
            case(entry.strip()): self.read(str | None, value, f"{key}.{entry}", name)
            for entry, value in given.items()
        }

    def _record(self, kind: Any, given: dict[str, Any], key: str) -> Any:
        kinds, found = {item.name: item.type for item in fields(kind)}, {}
        for typed, value in given.items():
            name = typed.strip().lower().replace("-", "_")
            whole = f"{key}.{typed}".removeprefix(".")
            if name not in kinds:
                warn(f"in {self._path}, the key {whole} is unknown, and is ignored")
            elif value is not None:
                found[name] = self.read(kinds[name], value, whole, name)
        return kind(**found)

    def _text(self, text: str, key: str, name: str) -> str:
        is_version = name in (*_VERSIONS, "packages", "requested") or key.lower() == "driver"
        if is_version and not re.match(r"v?\d{1,9}(\.\d{1,9})*(?!\d)", text, re.I):
            raise self._refuse(key, text, 'a version such as "12.4"')
        if name == "compute_capability" and "." not in text:
            raise self._refuse(key, text, 'a version such as "8.6"')
        text = text.lower() if name in _LOWERCASE else text
        if name == "os" and text not in _WORDS[name]:
            raise self._refuse(key, text, "linux, windows or macos")
        return architecture(text) if name.endswith("arch") else _WORDS.get(name, {}).get(text, text)


def load(path: Path) -> Machine:
    try:
        if path.stat().st_size > MOST_BYTES:
            raise GinghamError(
                f"{path} is over 1 MiB, so it is no record; make one with `gingham doctor --save`"
            )
        # As a float, Python 3.10 would become 3.1.
        given = json.loads(path.read_bytes(), parse_float=str)
    except OSError as error:
        raise GinghamError(f"{path} cannot be read: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise GinghamError(f"{path} is not JSON ({error}); correct it, or save it again") from error
    is_wrapped = isinstance(given, dict) and "machine" in given
    machine: Machine = _Reader(path).read(Machine, given["machine"] if is_wrapped else given, "")
    if (machine.format or 0) > FORMAT:
        raise GinghamError(
            f"in {path}, format is {machine.format}, which is newer than this gingham; upgrade it"
        )
    return machine


def _without_names(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_names(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_without_names, value))
    if not isinstance(value, str):
        return value
    if len(Path.home().parts) > 1:
        value = value.replace(str(Path.home()), "~")
    value = re.sub(r"(?i)([/\\](?:home|users)[/\\]+)[^/\\:;'\"\n]+", r"\1USER", value)
    return re.sub(rf"(?i)(?<![^\W_]){re.escape(getpass.getuser())}(?![^\W_])", "USER", value)


def save(machine: Machine, path: Path) -> None:
    """Only free text loses the user's name: some people's is `nvidia`."""
    texts = ("env", "broken", "errors", "libcuda_path", "shadowing_libraries", "opencl_icds")
    devices = machine.devices and [
        replace(
            device, problem=_without_names(device.problem), failure=_without_names(device.failure)
        )
        for device in machine.devices
    ]
    private = replace(
        machine, devices=devices, **{name: _without_names(getattr(machine, name)) for name in texts}
    )
    known = asdict(private, dict_factory=lambda pairs: {k: v for k, v in pairs if v is not None})
    write_atomically(path, json.dumps(known, indent=2) + "\n")
