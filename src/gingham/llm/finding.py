"""Finds the model that a user has named. Only its configuration is downloaded."""

import contextlib
import re
from os import PathLike
from pathlib import Path

from gingham.errors import GinghamError
from gingham.llm import gguf_files
from gingham.llm.sources import CONFIG, ModelSource, explained, import_extra
from gingham.settings import expand_home

# A repository, and one of its GGUF files: by a word of its name, or as a link to it.
_QUANTIZED = re.compile(
    r"([\w.-]+/[\w.-]+)(?:\s*:\s*|/(?:(?:blob|resolve)/main/)?(?=.*\.gguf))([\w./-]+)(?:\?.*)?",
    re.IGNORECASE,
)
_USUAL_QUANTIZATION = "Q4_K_M"


def find_model(typed: str | PathLike[str]) -> ModelSource:
    given, name = expand_home(typed, "the model"), str(typed).strip()
    path = given if given.exists() else expand_home(name, "the model")
    if name and path.exists():
        return _on_disk(path)
    name = re.sub(r"^(https?://)?(huggingface|hf)\.co/", "", name).rstrip("/")
    if match := _QUANTIZED.fullmatch(name):
        return _in_repository(match[1], match[2])
    if gguf_files.is_gguf(name):
        raise GinghamError(f"there is no file {path}; check the path, or write owner/name:Q4_K_M")
    hub = import_extra("huggingface_hub")
    no_config = import_extra("huggingface_hub.errors").RemoteEntryNotFoundError
    with explained(name), contextlib.suppress(no_config):
        return ModelSource(name, Path(hub.hf_hub_download(name, CONFIG)).parent, is_remote=True)
    return _in_repository(name, _USUAL_QUANTIZATION)


def _on_disk(path: Path) -> ModelSource:
    if path.is_file() and path.name != CONFIG and path.suffix != ".safetensors":
        return gguf_files.from_file(str(path), path)
    folder = path.parent if path.is_file() else path
    if (folder / CONFIG).is_file():
        return ModelSource(str(folder), folder, is_remote=False)
    files = sorted(file.name for file in folder.iterdir() if gguf_files.is_gguf(file.name))
    if len(files) == 1:
        return _on_disk(folder / files[0])
    choice = f"; name one of its files: {', '.join(files)}" if files else ""
    raise GinghamError(f"{folder} is not a model's folder: it has no {CONFIG}{choice}")


def _matching(files: list[str], word: str) -> list[str]:
    """The files that are called this, or end in it. A vision model's projector is no model."""
    ending = re.compile(rf"(.*[-./])?{re.escape(word)}(-00001-of-\d+)?(\.gguf)?", re.IGNORECASE)
    return [x for x in files if gguf_files.is_gguf(x) and "mmproj" not in x and ending.fullmatch(x)]


def _in_repository(repository: str, word: str) -> ModelSource:
    hub, name = import_extra("huggingface_hub"), f"{repository}:{word}"
    # A file that was downloaded needs no network.
    cache = (
        Path(import_extra("huggingface_hub.constants").HF_HUB_CACHE)
        / f"models--{repository.replace('/', '--')}"
    )
    cached = _matching(
        [path.as_posix() for path in cache.glob("snapshots/*/**/*") if path.exists()], word
    )
    if len({Path(path).name for path in cached}) == 1:
        return gguf_files.from_file(name, max(map(Path, cached), key=lambda x: x.stat().st_mtime))
    with explained(repository):
        facts = hub.model_info(repository)
        files = [
            file.rfilename for file in facts.siblings or () if gguf_files.is_gguf(file.rfilename)
        ]
        if len(found := _matching(files, word)) != 1:
            problem = f"has several files for {word}" if found else f"has no GGUF file for {word}"
            others = ", ".join(found or files)
            choice = (
                f"write {repository}:FILE with one of: {others}" if files else "name another model"
            )
            raise GinghamError(f"{repository} {problem}; {choice}")
        snapshot = ModelSource(repository, cache / "snapshots" / facts.sha, is_remote=True)
        return gguf_files.from_repository(name, snapshot, found[0])
