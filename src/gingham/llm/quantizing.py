"""Chooses a model's weights to quantize, and quantizes them."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from gingham.errors import GinghamError, warn
from gingham.graph.quantized import PANEL
from gingham.llm.experts import give_stack, stacks_of
from gingham.llm.layers import give_matrix, is_transposed
from gingham.llm.matrix import PackedMatrix, State, state_of
from gingham.llm.widths import HEAD, QUANTIZED_BITS, TABLE, Form, Matrix, forms_of, require_bits
from gingham.torch_device.coarse_ops import low_bit

# Weights that are quantized at once. Their temporaries then stay in the cache.
PIECE = 1 << 18


@dataclass(frozen=True)
class Candidate:
    """A weight, and the layers that share it. A stack of experts' has three dimensions."""

    name: str
    weight: nn.Parameter
    layers: list[nn.Module]
    role: str
    is_transposed: bool

    @property
    def matrix(self) -> Matrix:
        *stack, rows, columns = self.weight.shape
        sides = (columns, rows) if self.is_transposed else (rows, columns)
        return Matrix(*sides, self.role, stack[0] if stack else 1)

    def state_from(self, blocks: Callable[[slice], low_bit.Blocks]) -> State:
        """The weight's buffers. `blocks` gives some outputs, counted across all experts."""
        outputs, inputs, _, experts, _ = self.matrix
        rows = max(PIECE // (inputs * PANEL), 1) * PANEL
        pieces = (
            blocks(slice(start + first, start + min(first + rows, outputs)))
            for start in range(0, experts * outputs, outputs)
            for first in range(0, outputs, rows)
        )
        return state_of(pieces, outputs, experts if self.weight.dim() == 3 else None)

    def rounded(self, bits: int, read: Callable[[slice], Tensor]) -> State:
        """Quantize the weight. `read` returns some of its rows, counted across all experts."""
        outputs, inputs = self.matrix[:2]

        @functools.lru_cache(1)
        def turned(expert: int) -> Tensor:
            return read(slice(expert * inputs, (expert + 1) * inputs)).T

        def blocks(rows: slice) -> low_bit.Blocks:
            expert, first = divmod(rows.start, outputs)
            floats = (
                turned(expert)[first:][: rows.stop - rows.start]
                if self.is_transposed
                else read(rows)
            )
            return low_bit.rounded(_finite(floats, self.name), bits)

        return self.state_from(blocks)

    def give(self, state: State, device: torch.device) -> None:
        """Give the layers a quantized matrix in place of the weight."""
        outputs, inputs = self.matrix[:2]
        matrix = PackedMatrix(outputs, inputs, self.is_transposed, state, self.weight.dtype).to(
            device
        )
        if self.weight.dim() == 3:
            give_stack(self.layers[0], self.role, matrix)
        else:
            give_matrix(self.layers, matrix)


def _finite(weight: Tensor, name: str) -> Tensor:
    if not torch.stack(weight.aminmax()).isfinite().all():
        raise GinghamError(f"{name} holds NaN or infinity, so it cannot be quantised")
    return weight


def _can_quantize(name: str, layer: nn.Module) -> bool:
    weight = dict(layer.named_parameters(recurse=False)).get("weight")
    is_table = isinstance(layer, nn.Embedding) and layer.max_norm is None
    is_known = is_table or isinstance(layer, nn.Linear) or is_transposed(layer)
    is_plain = type(weight) is nn.Parameter and weight.is_floating_point() and weight.dim() == 2
    # Adapters are there to be trained.
    return is_known and is_plain and "lora_" not in name


def _shrinks(one: Candidate) -> bool:
    return one.matrix.nbytes(Form(min(QUANTIZED_BITS))) < 4 * one.weight.numel()


def _linear_candidates(model: nn.Module) -> Iterator[Candidate]:
    shared: dict[int, dict[str, nn.Module]] = {}
    for name, layer in model.named_modules():
        if _can_quantize(name, layer):
            shared.setdefault(id(layer.weight), {})[name] = layer
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None  # type: ignore[operator]
    for named in shared.values():
        layers, ends = list(named.values()), [name.rpartition(".")[2] for name in named]
        role = TABLE if all(isinstance(layer, nn.Embedding) for layer in layers) else ends[-1]
        role = HEAD if head in layers or "lm_head" in ends else role
        name, weight = f"{next(iter(named))}.weight".lstrip("."), layers[0].get_parameter("weight")
        if len(set(map(is_transposed, layers))) == 1:
            yield Candidate(name, weight, layers, role, is_transposed(layers[0]))


def candidates(model: nn.Module) -> list[Candidate]:
    """The linear, embedding and experts' weights that quantizing makes smaller."""
    found = list(filter(_shrinks, _linear_candidates(model)))
    for name, module in model.named_modules():
        both = [
            Candidate(f"{name}.{role}", stack, [module], role, bool(module.is_transposed))
            for role, stack in stacks_of(module).items()
        ]
        found += both if all(map(_shrinks, both)) else []
    return found


def forget_ties(model: nn.Module) -> None:
    """Clear transformers' lists of tied weights, or it would tie them again, as parameters."""
    for module in model.modules():
        if getattr(module, "all_tied_weights_keys", None):
            vars(module).update(all_tied_weights_keys={}, _tied_weights_keys=None)


def quantize(model: nn.Module, bits: int) -> None:
    require_bits(bits, QUANTIZED_BITS)
    if not isinstance(model, nn.Module):
        raise GinghamError(f"quantize takes a torch.nn.Module, not {type(model).__name__}")
    waiting = candidates(model)
    if not waiting:
        is_done = any(isinstance(layer, PackedMatrix) for layer in model.modules())
        why = "is quantised already" if is_done else "has no linear or embedding weight to shrink"
        warn(f"this model {why}, and is left as it is")
    # Before any layer is changed.
    for one in waiting:
        if one.weight.is_meta:
            raise GinghamError(f"{one.name} has no values; load them, or use gingham.load_model")
        _finite(one.weight.detach(), one.name)
    forms = forms_of([one.matrix for one in waiting], bits)
    while waiting:
        # Taken off the list, each weight is freed as soon as it is quantized.
        one, form = waiting.pop(), forms.pop()
        rows = one.weight.detach().cpu().flatten(0, -2)
        one.give(one.rounded(form.bits, rows.__getitem__), one.weight.device)
    forget_ties(model)
