"""Finds and fetches a model's files, in a folder or in a repository on Hugging Face."""

import contextlib
import hashlib
import importlib
import json
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from gingham.errors import GinghamError

if TYPE_CHECKING:
    from gingham.llm.gguf_files import Header

CONFIG = "config.json"
_SINGLE = "model.safetensors"
_INDEX = f"{_SINGLE}.index.json"


def import_extra(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise GinghamError(
            f"language models need {error.name}; install it with: "
            'python -m pip install "transformers>=5" gguf prompt_toolkit'
        ) from error


def read_json(path: Path) -> dict[str, Any]:
    try:
        found = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise GinghamError(f"{path} cannot be read ({error}); fetch it again") from error
    if not isinstance(found, dict):
        raise GinghamError(f"{path} is not a JSON object; fetch it again")
    return found


def identity_of(path: Path) -> str:
    """Changes whenever the file does."""
    status = path.stat()
    return f"{path.resolve()} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


@contextlib.contextmanager
def explained(name: str) -> Iterator[None]:
    errors = import_extra("huggingface_hub.errors")
    try:
        yield
    except GinghamError:
        raise
    except errors.GatedRepoError as error:
        raise GinghamError(
            f"{name} is gated: accept its terms on its Hugging Face page, and then log in with "
            "`hf auth login` or set HF_TOKEN"
        ) from error
    except Exception as error:
        causes = (error, error.__cause__)
        statuses = {getattr(getattr(x, "response", None), "status_code", None) for x in causes}
        if isinstance(error, errors.HFValidationError) or statuses & {401, 403, 404}:
            raise GinghamError(
                f"{name!r} is neither a folder nor a model that Hugging Face lets you read; check "
                "the spelling (owner/name), and for a private model log in with `hf auth login`"
            ) from error
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        raise GinghamError(
            f"{name} cannot be downloaded ({reason}); check the network and run this again, which "
            "keeps the files that are whole, or name a folder that holds the model"
        ) from error


@dataclass(frozen=True)
class ModelSource:
    name: str
    # For a repository, its snapshot in the hub's cache, which fills as files are asked for.
    folder: Path
    is_remote: bool
    gguf: "Header | None" = None

    @property
    def origin(self) -> str:
        """What transformers is to load the tokenizer from."""
        return self.name

    @property
    def revision(self) -> dict[str, str]:
        """The argument that keeps every file to the configuration's commit."""
        return {"revision": self.folder.name} if self.is_remote else {}

    def optional(self, file: str) -> Path | None:
        if self.is_remote and not (self.folder / file).exists():
            hub = import_extra("huggingface_hub")
            with explained(self.name), contextlib.suppress(hub.errors.EntryNotFoundError):
                hub.hf_hub_download(self.name, file, **self.revision)
        return self.folder / file if (self.folder / file).exists() else None

    def shards(self) -> list[Path]:
        """The files of weights, after downloading those that are missing."""
        names = [_SINGLE]
        if not (self.folder / _SINGLE).exists() and (index := self.optional(_INDEX)):
            names = sorted(set(map(str, read_json(index).get("weight_map", {}).values())))
            if not names or any(Path(name).name != name for name in names):
                raise GinghamError(f"{index} does not list shards beside it; fetch it again")
        missing = [name for name in names if not (self.folder / name).exists()]
        if missing and not self.is_remote:
            raise self._lacking(missing[0])
        if missing:
            with explained(self.name):
                self.download(missing)
        return [self.folder / name for name in names]

    def _lacking(self, file: str) -> GinghamError:
        return GinghamError(
            f"{self.name} has no {file}; gingham reads weights as safetensors, which "
            "transformers' save_pretrained writes, or as GGUF"
        )

    def download(self, files: list[str]) -> None:
        """Fetch files into the hub's cache, if the disk has room for all, and check each."""
        import huggingface_hub as hub

        commit, tags, sizes = self.folder.name, {}, [0]
        for file in files:
            try:
                facts = hub.get_hf_file_metadata(hub.hf_hub_url(self.name, file, revision=commit))
            except hub.errors.EntryNotFoundError:
                raise self._lacking(file) from None
            tags[file] = facts.etag or ""
            # An earlier commit may have left the same contents in the cache.
            if hub.hf_hub_download(self.name, file, revision=commit, dry_run=True).will_download:
                sizes.append(facts.size or 0)
        # Without links, as on Windows, the hub may hold a file twice while it puts it in place.
        has_links = hub.file_download.are_symlinks_supported(self.folder)
        needed = sum(sizes) + (0 if has_links else max(sizes))
        if needed > (free := shutil.disk_usage(self.folder).free):
            raise GinghamError(
                f"{self.name} needs {needed / 2**30:.1f} GiB of disk, and {self.folder} has "
                f"{free / 2**30:.1f}; free some, or set HF_HOME to a folder on another disk"
            )
        for file, tag in tags.items():
            _require_intact(Path(hub.hf_hub_download(self.name, file, revision=commit)), tag)


def _require_intact(path: Path, tag: str) -> None:
    """Delete and refuse a damaged download. The tag of a large file is its SHA-256."""
    with path.open("rb") as contents:
        digest = hashlib.file_digest(contents, "sha256").hexdigest()
    if len(tag) == len(digest) and tag != digest:
        # The cache may keep a link to the contents.
        path.resolve().unlink()
        path.unlink(missing_ok=True)
        raise GinghamError(f"{path.name} arrived damaged, and was deleted; run this again")
