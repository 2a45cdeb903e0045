"""A GGUF file as a model's folder. Its header becomes a configuration and a tokenizer.

Parsing a large vocabulary takes many seconds, so that is done once and kept in the cache.
"""

import hashlib
import json
import tempfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from gingham.disk_cache import DiskCache
from gingham.errors import GinghamError
from gingham.llm.sources import ModelSource, explained, identity_of, import_extra
from gingham.settings import read_settings

# Those whose files were compared with the models that they were made from. transformers maps more,
# but passes over some of their settings in silence.
ARCHITECTURES = ("llama", "qwen2", "qwen3", "qwen2moe", "qwen3moe", "gemma2", "gemma3", "phi3")
# The largest vocabularies take half of this.
HEADER_BYTES = 32 << 20
_TABLE = "tensors.json"
# GGUF's names -> transformers', for what its own mapping leaves out.
_SETTINGS = {
    "attention.key_length": "head_dim",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
}
# By depth, the Gemmas that scale their queries by the width of the model and not of a head.
_LARGEST_GEMMAS = {"gemma2": 46, "gemma3": 62}


class Entry(NamedTuple):
    kind: str
    shape: tuple[int, ...]
    offset: int
    nbytes: int


@dataclass(frozen=True)
class Header:
    architecture: str
    tensors: dict[str, Entry]


@dataclass(frozen=True)
class _GgufSource(ModelSource):
    # Gives the file, after any download.
    fetch: Callable[[], Path] = field(kw_only=True)
    # `folder` lasts as long as this does.
    holder: object = field(kw_only=True)

    @property
    def origin(self) -> str:
        return str(self.folder)

    def shards(self) -> list[Path]:
        return [self.fetch()]


def is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")


def from_file(name: str, path: Path) -> ModelSource:
    return _source(name, identity_of(path), lambda folder: path, lambda: path)


def from_repository(name: str, snapshot: ModelSource, file: str) -> ModelSource:
    """Download only the header for now. It is read from a file with a hole for the rest."""
    hub, utils = import_extra("huggingface_hub"), import_extra("huggingface_hub.utils")
    address = hub.hf_hub_url(snapshot.name, file, **snapshot.revision)

    def header(folder: Path) -> Path:
        stream = hub.get_session().stream(
            "GET", address, headers=utils.build_hf_headers(), follow_redirects=True
        )
        with stream as answer, (folder / Path(file).name).open("wb") as part:
            utils.hf_raise_for_status(answer)
            for piece in answer.iter_bytes():
                if part.tell() + part.write(piece) >= HEADER_BYTES:
                    break
            part.truncate(hub.get_hf_file_metadata(address).size)
        return Path(part.name)

    def fetch() -> Path:
        with explained(snapshot.name):
            snapshot.folder.mkdir(parents=True, exist_ok=True)
            snapshot.download([file])
        return snapshot.folder / file

    return _source(name, address, header, fetch)


def _source(
    name: str, identity: str, header: Callable[[Path], Path], fetch: Callable[[], Path]
) -> ModelSource:
    holder, cache = (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True),
        DiskCache(read_settings().cache_dir),
    )
    folder, versions = (
        Path(holder.name),
        [import_extra("transformers").__version__, identity_of(Path(__file__))],
    )
    key = hashlib.sha256(f"gguf {identity} {versions}".encode()).hexdigest()
    if stored := cache.read(key):
        for file, text in json.loads(stored).items():
            (folder / file).write_text(text, encoding="utf-8")
    else:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            _describe(name, header(Path(scratch)), folder)
        texts = {file.name: file.read_text(encoding="utf-8") for file in folder.iterdir()}
        cache.write(key, json.dumps(texts).encode())
    architecture, rows = json.loads((folder / _TABLE).read_bytes())
    tensors = {row[0]: Entry(row[1], tuple(row[2]), *row[3:]) for row in rows}
    return _GgufSource(
        name, folder, False, Header(architecture, tensors), fetch=fetch, holder=holder
    )


def _opened(name: str, path: Path) -> Any:
    gguf = import_extra("gguf")
    with path.open("rb") as file:
        if file.read(4) != b"GGUF":
            raise GinghamError(
                f"{name} is not a GGUF file; name one, or a folder that has a config.json"
            )
    try:
        return gguf.GGUFReader(path)
    except (ValueError, IndexError, KeyError, OverflowError) as error:
        if "GGMLQuantizationType" in str(error):
            raise _unreadable(
                name, f"number {str(error).split()[0].removeprefix('np.uint32(').rstrip(')')}"
            ) from error
        raise GinghamError(
            f"{name} is cut off or damaged ({error}); delete {path.resolve()}, and fetch it again"
        ) from error


def _unreadable(name: str, kind: str) -> GinghamError:
    return GinghamError(
        f"{name} holds weights of the kind {kind}, which gingham cannot read; take the model's "
        "Q4_K_M or Q8_0 file, or try: python -m pip install --upgrade gguf"
    )


def _require_readable(name: str, kinds: Iterable[Any]) -> None:
    gguf, numpy = import_extra("gguf"), import_extra("numpy")
    for kind in kinds:
        try:
            gguf.dequantize(numpy.zeros((1, gguf.GGML_QUANT_SIZES[kind][1]), "uint8"), kind)
        except NotImplementedError:
            raise _unreadable(name, kind.name) from None


def _describe(name: str, path: Path, folder: Path) -> None:
    """Write the configuration, the tokenizer and the table of tensors."""
    reader, transformers = _opened(name, path), import_extra("transformers")

    def stated(key: str) -> Any:
        return reader.fields[key].contents() if key in reader.fields else None

    if (architecture := stated("general.architecture")) not in ARCHITECTURES:
        raise GinghamError(
            f"{name} holds a model of the architecture {architecture!r}; from GGUF, gingham reads "
            f"{', '.join(ARCHITECTURES)}. Name the model that it was made from"
        )
    if (stated("split.count") or 1) > 1:
        raise GinghamError(
            f"{name} is one part of several; join them with `llama-gguf-split --merge`"
        )
    _require_readable(name, {tensor.tensor_type for tensor in reader.tensors})
    try:
        mapped = import_extra("transformers.modeling_gguf_pytorch_utils").load_gguf_checkpoint(
            str(path)
        )
        settings = _completed(
            mapped["config"], architecture, lambda key: stated(f"{architecture}.{key}")
        )
        config = transformers.AutoConfig.for_model(**settings)
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            path.parent, gguf_file=path.name, config=config
        )
    except Exception as error:
        raise GinghamError(
            f"{name} does not describe a model that transformers can build: {error}"
        ) from error
    config.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    rows = [
        [x.name, x.tensor_type.name, x.shape[::-1].tolist(), int(x.data_offset), int(x.n_bytes)]
        for x in reader.tensors
    ]
    (folder / _TABLE).write_text(json.dumps([architecture, rows]), encoding="utf-8")


def _completed(
    settings: dict[str, Any], architecture: str, stated: Callable[[str], Any]
) -> dict[str, Any]:
    settings = settings | {own: stated(key) for key, own in _SETTINGS.items() if stated(key)}
    if architecture == "llama" and (experts := stated("expert_count")):
        settings |= {"model_type": "mixtral", "num_local_experts": experts}
    if architecture == "phi3":
        settings["sliding_window"] = stated("attention.sliding_window") or None
    if architecture in _LARGEST_GEMMAS:
        is_largest = stated("block_count") == _LARGEST_GEMMAS[architecture]
        each = stated("embedding_length") // stated("attention.head_count")
        settings["query_pre_attn_scalar"] = each if is_largest else settings["head_dim"]
    if (kind := stated("rope.scaling.type")) not in (None, "none"):
        settings["rope_scaling"] = {"rope_type": kind, "factor": stated("rope.scaling.factor")}
        if kind == "yarn":
            length = stated("rope.scaling.original_context_length")
            settings["rope_scaling"]["original_max_position_embeddings"] = length
    return settings
