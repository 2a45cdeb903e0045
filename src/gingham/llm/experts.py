"""The experts of a mixture, quantized. A token reads only the weights of those that it is sent to.

No size depends on the routing, so nothing is read on the host, and every step is the same program.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gingham.llm.matrix import PackedMatrix, quantized_class
from gingham.torch_device.coarse_ops.quantized import take_rows

# The names of transformers' stacked weights -> those of their matrices, which its patterns for
# saving a checkpoint must not match.
STACKS = {"gate_up_proj": "packed_gated", "up_proj": "packed_up", "down_proj": "packed_down"}
# An expert's weight is decoded once for up to this many tokens.
MOST_ROWS = 16


def stacks_of(module: nn.Module) -> dict[str, nn.Parameter]:
    """The two stacks of a module that has transformers' common form of experts, or else none."""
    is_common = hasattr(module, "is_transposed") and hasattr(module, "has_bias")
    own = dict(module.named_parameters(recurse=False))
    stacks = {name: own[name] for name in STACKS if name in own and own[name].dim() == 3}
    is_plain = is_common and not getattr(module, "has_post_expert_norm", False)
    return stacks if is_plain and len(stacks) == 2 else {}


class _Groups(NamedTuple):
    """The choices, dealt into groups of equal size that each go to one expert."""

    experts: Tensor
    # The choice at each place. Places that are left over get any.
    choices: Tensor
    # The place of each choice.
    places: Tensor


def _grouped(chosen: Tensor, count: int, rows: int) -> _Groups:
    def up_to(end: int) -> Tensor:
        return torch.arange(end, device=chosen.device)

    is_chosen = chosen == up_to(count)[:, None]
    taken = is_chosen.cumsum(1)
    sizes = (taken[:, -1] + (rows - 1)) // rows
    ends = sizes.cumsum(0)
    # For each expert: the place of its last choice so far.
    latest = taken - 1 + ((ends - sizes) * rows)[:, None]
    groups = (len(chosen) + count * (rows - 1)) // rows
    experts = (up_to(groups)[:, None] >= ends[:-1]).sum(1)
    choices = (take_rows(latest, experts)[:, None] < up_to(groups * rows).view(-1, rows, 1)).sum(2)
    return _Groups(experts, choices.flatten(), (is_chosen * latest).sum(0))


class QuantizedExperts(nn.Module):
    packed_down: PackedMatrix

    @property
    def _first_stack(self) -> str:
        return "gate_up_proj" if STACKS["gate_up_proj"] in self._modules else "up_proj"

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        (tokens, each), width = top_k_index.shape, hidden_states.shape[-1]
        x = hidden_states[:, None].expand(-1, each, -1).reshape(-1, width)
        chosen, count = top_k_index.reshape(-1).long(), len(self.packed_down.codes)
        # Each expert's last group is half empty, on average.
        rows = min(1 << max((len(chosen) // (2 * count)).bit_length() - 1, 0), MOST_ROWS)
        if rows == 1:
            y = self._by_groups(x[:, None], chosen)[:, 0]
        else:
            groups = _grouped(chosen, count, rows)
            dealt = take_rows(x, groups.choices).view(-1, rows, width)
            y = take_rows(self._by_groups(dealt, groups.experts).flatten(0, 1), groups.places)
        return (y.reshape(tokens, each, width) * top_k_weights[..., None]).sum(1).to(x.dtype)

    def _by_groups(self, x: Tensor, experts: Tensor) -> Tensor:
        stock: Any = self

        def bias(stack: str) -> Tensor | None:
            return (
                take_rows(getattr(self, f"{stack}_bias"), experts)[:, None]
                if stock.has_bias
                else None
            )

        activate = stock._apply_gate if self._first_stack == "gate_up_proj" else stock.act_fn
        first = getattr(self, STACKS[self._first_stack])
        inner = activate(first.multiply(x, bias(self._first_stack), experts).flatten(0, 1))
        return self.packed_down.multiply(
            inner.unflatten(0, x.shape[:2]), bias("down_proj"), experts
        )

    def _load_from_state_dict(self, state: Any, prefix: str, *arguments: Any) -> None:
        """Format 1 has experts in floats, and they are loaded as that."""
        if f"{prefix}down_proj" in state:
            for name in (self._first_stack, "down_proj"):
                matrix = self._modules.pop(STACKS[name])
                assert isinstance(matrix, PackedMatrix)
                sides = (matrix.outputs, matrix.inputs)[:: -1 if matrix.is_transposed else 1]
                self.register_parameter(
                    name, nn.Parameter(matrix.blank.new_empty(len(matrix.codes), *sides))
                )
            self.__class__ = type(self).__bases__[1]
        nn.Module._load_from_state_dict(self, state, prefix, *arguments)

    def __reduce_ex__(self, protocol: Any) -> tuple[Callable[..., Any], Any, Any]:
        return _new_experts, (type(self).__bases__[1],), self.__dict__


def _new_experts(stock: Any) -> nn.Module:
    """Saved models hold this name."""
    return object.__new__(quantized_class(QuantizedExperts, stock))


def give_stack(module: Any, name: str, matrix: PackedMatrix) -> None:
    delattr(module, name)
    setattr(module, STACKS[name], matrix)
    if not isinstance(module, QuantizedExperts):
        stock: Any = type(module)
        module.__class__ = quantized_class(QuantizedExperts, stock)
