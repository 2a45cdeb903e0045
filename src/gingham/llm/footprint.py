"""The memory that a model needs to generate, from its configuration alone."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from gingham.errors import GinghamError
from gingham.llm.architecture import UnknownArchitectureError, skeleton
from gingham.llm.finding import find_model
from gingham.llm.sources import CONFIG, ModelSource, read_json
from gingham.llm.widths import HEAD, QUANTIZED_BITS, TABLE, Form, Matrix, float_bytes, forms_of

# A prompt is fed this many tokens at a time, or the second number if less is left.
CHUNK, SHORT_CHUNK = 128, 32
USUAL_CONTEXT = 2048
_SIZE = re.compile(r"(\d+(?:\.\d*)?|\.\d+)\s*([mbt])", re.IGNORECASE)
_UNITS = {"m": 1e6, "b": 1e9, "t": 1e12}


@dataclass(frozen=True)
class Need:
    """The memory that a model needs, in bytes."""

    weights: int
    cache: int
    activations: int
    # The weights that each token reads.
    read: int

    @property
    def total(self) -> int:
        return self.weights + self.cache + self.activations


@dataclass(frozen=True)
class Dimensions:
    layers: int
    width: int
    heads: int
    # The width of one token's keys in one layer, and of its values.
    key_width: int
    inner: int
    vocabulary: int
    longest_context: int | None = None

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> Dimensions:
        """Read a configuration, under any family's names. One with no attention has no heads."""

        def number(names: str, default: int = 0) -> int:
            values = (config.get(name) for name in names.split())
            return next((x for x in values if type(x) is int and x > 0), default)

        width = number("hidden_size n_embd d_model")
        heads = number("num_attention_heads n_head n_heads attention_heads decoder_attention_heads")
        shared = 1 if config.get("multi_query") is True else heads
        key_heads = number("num_key_value_heads multi_query_group_num", shared)
        return cls(
            number("num_hidden_layers num_layers n_layer n_layers decoder_layers"),
            width,
            heads,
            key_heads * number("head_dim kv_channels", width // max(heads, 1)),
            number("intermediate_size ffn_hidden_size inner_hidden_size ffn_dim", 4 * width),
            number("padded_vocab_size vocab_size"),
            number("max_position_embeddings n_positions seq_length max_sequence_length") or None,
        )

    def usual_matrices(self) -> list[Matrix]:
        """A plain transformer's matrices. An inner width other than four times means a gate."""
        width, inner, keys = self.width, self.inner, self.key_width
        outputs = {
            "q_proj": width,
            "k_proj": keys,
            "v_proj": keys,
            "o_proj": width,
            "up_proj": inner,
        }
        outputs |= {} if inner == 4 * width else {"gate_proj": inner}
        layer = [
            *(Matrix(n, width, role) for role, n in outputs.items()),
            Matrix(width, inner, "down_proj"),
        ]
        table, head = (Matrix(self.vocabulary, width, role) for role in (TABLE, HEAD))
        return [table, *layer * self.layers, head]


@dataclass(frozen=True)
class Footprint:
    name: str
    dimensions: Dimensions
    matrices: list[Matrix]
    # Norms, biases and all else that is never quantized.
    others: int = 0
    # How many of a layer's experts a token is sent to.
    chosen_experts: int = 1
    # Whether the layers are those of a usual model, and not known to be this one's.
    is_guessed: bool = False

    @property
    def parameters(self) -> int:
        return self.others + sum(m.experts * m.outputs * m.inputs for m in self.matrices)

    @property
    def is_quantized(self) -> bool:
        """True if its checkpoint is, so that more bits would gain nothing."""
        return any(matrix.stored for matrix in self.matrices)

    def context(self, asked: int | None) -> int:
        longest = self.dimensions.longest_context
        if asked and longest and asked > longest:
            raise GinghamError(f"{self.name} takes at most {longest} tokens; lower --context")
        return asked or min(USUAL_CONTEXT, longest or USUAL_CONTEXT)

    def need(self, bits: int, context: int) -> Need:
        size, shape = float_bytes(bits), self.dimensions
        stored = [m.experts * m.outputs * m.inputs * size for m in self.matrices]
        if bits in QUANTIZED_BITS:
            stored = list(map(Matrix.nbytes, self.matrices, forms_of(self.matrices, bits)))
        # An embedding table is read only where a token points.
        read = (
            nbytes * min(self.chosen_experts, m.experts) // m.experts
            for m, nbytes in zip(self.matrices, stored, strict=True)
            if m.role != TABLE
        )
        # One layer's at a time, in float32: the scores twice, the inner layer, and the logits.
        chunk = CHUNK if context >= CHUNK else SHORT_CHUNK
        floats = chunk * (2 * shape.heads * context + 3 * shape.inner + 4 * shape.width)
        floats += 2 * shape.vocabulary
        # Each token is copied for each of its experts, and their groups are padded.
        each = max((m.outputs + 2 * m.inputs for m in self.matrices if m.experts > 1), default=0)
        floats += 2 * chunk * self.chosen_experts * each
        if bits == 16:
            # For a prompt, a layer's weights are widened whole.
            floats += shape.inner * shape.width + 2 * context * shape.key_width
        return Need(
            weights=sum(stored) + self.others * size,
            cache=2 * shape.layers * shape.key_width * context * size,
            activations=4 * floats,
            read=sum(read) + self.others * size,
        )


def _stored_forms(source: ModelSource, model: Any) -> Callable[[str, str], Form | None]:
    """Gives a weight's form by its name and role, as far as that is known without a download."""
    from gingham.llm.checkpoints import grouped, tensors_of

    method = grouped.method_of(source)
    if source.gguf or (not source.is_remote and any(source.folder.glob("*.safetensors"))):
        # `load` reports a damaged checkpoint, and `fit` can do without it.
        with contextlib.suppress(GinghamError):
            forms = {name: one.kept_form for name, one in tensors_of(source, model).items()}
            # Some checkpoints have older names for their experts.
            by_role = {name.rpartition(".")[2]: form for name, form in forms.items()}
            return lambda name, role: forms.get(name, by_role.get(role))
    form = method and Form(method.bits, not method.is_symmetric)
    return lambda name, role: None if role in (HEAD, TABLE) else form


def of_model(source: ModelSource, model: Any) -> Footprint:
    from gingham.llm.quantizing import candidates

    config, found = model.config.get_text_config(decoder=True).to_dict(), candidates(model)
    form_of = _stored_forms(source, model)
    matrices = [one.matrix._replace(stored=form_of(one.name, one.role)) for one in found]
    others = sum(p.numel() for p in {*model.parameters()} - {one.weight for one in found})
    chosen = config.get("num_experts_per_tok") or 1
    return Footprint(source.name, Dimensions.of(config), matrices, others, chosen)


def _of_size(name: str, parameters: float) -> Footprint:
    """Guess a model of this size: 128 times as wide as deep, with eight heads to a key."""
    if not 1e6 <= parameters <= 1e13:
        raise GinghamError(f"a size must lie between 1M and 10T, and {name} does not")
    layers = max(round((parameters / (12 * 128**2)) ** (1 / 3)), 1)
    width = 128 * layers
    shape = Dimensions(layers, width, layers, width // 8, 0, 0)
    shape = replace(shape, vocabulary=int(parameters / 24 / width))
    rest = parameters - Footprint(name, shape, shape.usual_matrices()).parameters
    shape = replace(shape, inner=round(rest / (3 * layers * width)) | 1)
    return Footprint(name, shape, shape.usual_matrices(), is_guessed=True)


def of_name(typed: str) -> Footprint:
    """The footprint of a size such as 6B, a folder or a repository. Its own code is never run."""
    if size := _SIZE.fullmatch(typed.strip()):
        return _of_size(typed.strip(), float(size[1]) * _UNITS[size[2].lower()])
    source = find_model(typed)
    try:
        return of_model(source, skeleton(source))
    except UnknownArchitectureError:
        shape = Dimensions.of(read_json(source.folder / CONFIG))
        if not (shape.layers and shape.width and shape.heads and shape.vocabulary):
            raise GinghamError(
                f"the {CONFIG} of {source.name} does not give a language model's layers, width, "
                "heads and vocabulary; ask about its size instead, as in: gingham fit 6B"
            ) from None
        return Footprint(source.name, shape, shape.usual_matrices(), is_guessed=True)
