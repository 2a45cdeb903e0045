"""A model's class and configuration, with no weights."""

from typing import Any

from gingham.errors import GinghamError
from gingham.llm.sources import CONFIG, ModelSource, import_extra, read_json
from gingham.startup import import_torch


class UnknownArchitectureError(GinghamError):
    """A type of model that transformers does not implement."""


def skeleton(source: ModelSource, trust_remote_code: bool = False) -> Any:
    """Build the model on the `meta` device, where it has shapes but no weights."""
    torch, transformers = import_torch(), import_extra("transformers")
    stated = read_json(source.folder / CONFIG)
    kind = stated.get("model_type")
    has_own_code = "AutoConfig" in stated.get("auto_map", {})
    if str(kind) not in transformers.CONFIG_MAPPING and not (has_own_code and trust_remote_code):
        raise UnknownArchitectureError(
            f"{source.name} needs its repository's own code, which could do anything on this "
            "machine; if you trust it, pass --trust-remote-code (trust_remote_code=True)"
            if has_own_code
            else f"transformers {transformers.__version__} does not know {source.name}'s type of "
            f"model, {kind!r}; try: python -m pip install --upgrade transformers"
        )
    trust = {"trust_remote_code": trust_remote_code}
    try:
        where = (source.origin, source.revision) if trust_remote_code else (source.folder, {})
        config = transformers.AutoConfig.from_pretrained(where[0], **where[1], **trust)
        # gingham reads the codes itself, and transformers would look for another library.
        vars(config).pop("quantization_config", None)
        if not trust_remote_code and type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            raise ValueError(f"{kind} is not a causal language model")
        with torch.device("meta"):
            return transformers.AutoModelForCausalLM.from_config(config, **trust)
    except Exception as error:
        raise GinghamError(f"{source.name} cannot be built from its {CONFIG}: {error}") from error
