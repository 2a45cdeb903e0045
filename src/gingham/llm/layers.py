"""Layers whose weight is quantized. Each keeps its class's own `forward`, and is still an instance
of it, so that libraries such as peft know it. Its `weight` is a stand-in for the codes.

Saved models find `PackedMatrix` and `_new_layer` here, and hold the name `packed`.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from gingham.errors import GinghamError
from gingham.llm.matrix import PackedMatrix, quantized_class, state_of
from gingham.torch_device.coarse_ops import low_bit

_DESCRIPTIONS = frozenset(
    """
    shape dtype device ndim layout requires_grad grad grad_fn is_leaf is_cpu is_cuda is_meta
    is_nested is_sparse size dim numel element_size is_floating_point __len__
    """.split()  # noqa: SIM905
)
_WRITES = frozenset({"__set__", "__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__"})
# How an adapter is merged, and taken out again.
_SIGNS = {"__iadd__": 1, "add_": 1, "__isub__": -1, "sub_": -1}
# Rounding to 4 bits again would give back most of the old codes, and so lose a small change.
CHANGED_BITS = 8


class LowBitWeight(Tensor):
    """A quantized weight. Products and look-ups use its codes; any other use makes floats anew."""

    matrix: PackedMatrix
    is_transposed: bool

    @classmethod
    def of(cls, matrix: PackedMatrix, is_transposed: bool) -> "LowBitWeight":
        shape = (matrix.outputs, matrix.inputs)[:: -1 if is_transposed else 1]
        weight = matrix.blank.expand(shape).as_subclass(cls)
        weight.matrix, weight.is_transposed = matrix, is_transposed
        return weight

    def become(self, values: Tensor) -> "LowBitWeight":
        if isinstance(values, LowBitWeight) and values.matrix is self.matrix:
            return self
        if values.shape != self.shape or not values.isfinite().all():
            raise GinghamError(
                f"a quantised weight's values must be finite, and of shape {tuple(self.shape)}"
            )
        rows = values.detach().cpu().T if self.is_transposed else values.detach().cpu()
        self.matrix.adopt(state_of([low_bit.rounded(rows, CHANGED_BITS)], len(rows)))
        return self

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        if name in _DESCRIPTIONS:
            return super().__torch_function__(func, types, args, kwargs)  # type: ignore[no-untyped-call]
        if name in _SIGNS and isinstance(args[0], cls):
            return args[0].become(
                torch.add(args[0].float(), args[1], alpha=_SIGNS[name] * kwargs.get("alpha", 1))
            )
        if name == "copy_" and isinstance(args[0], cls):
            return args[0].become(args[1])
        if name == "__set__" and func.__self__.__name__ == "data" and isinstance(args[0], cls):
            args[0].become(args[1])
            return None
        is_write = name in _WRITES or (name.endswith("_") and not name.endswith("__"))
        if isinstance(
            args[0] if args and is_write else kwargs.get("tensor", kwargs.get("out")), cls
        ):
            raise GinghamError(
                "a quantised weight cannot be changed, other than by adding to it or replacing "
                "it whole; change the model before it is quantised"
            )
        if (found := _from_codes(name, *args, **kwargs)) is not None:
            return found

        def floats(weight: LowBitWeight) -> Tensor:
            return weight.matrix.floats().T if weight.is_transposed else weight.matrix.floats()

        args, kwargs = tree_map_only(cls, floats, (args, kwargs))
        return func(*args, **kwargs or {})


def _from_codes(name: str, /, *args: Any, **kwargs: Any) -> Tensor | None:
    match name, args, kwargs:
        case "data" | "detach", [LowBitWeight() as weight], _:
            return weight
        case "T" | "t", [LowBitWeight() as weight], _:
            return LowBitWeight.of(weight.matrix, not weight.is_transposed)
        case "linear", [x, LowBitWeight(is_transposed=False) as weight, *bias], _:
            return weight.matrix.multiply(x, *bias, **kwargs)
        case "matmul" | "__matmul__", [x, LowBitWeight(is_transposed=True) as w], _ if not kwargs:
            return w.matrix.multiply(x)
        case "addmm", [addend, x, LowBitWeight(is_transposed=True) as weight], _ if not kwargs:
            return weight.matrix.multiply(x, addend)
        case "embedding", [ids, LowBitWeight(is_transposed=False) as weight], {"max_norm": None}:
            return weight.matrix.look_up(ids)
    return None


def is_transposed(layer: nn.Module) -> bool:
    """Return whether a layer keeps its weight as `[inputs, outputs]`, as GPT-2's do."""
    return any(kind.__name__ == "Conv1D" for kind in type(layer).__mro__)


class QuantizedLayer(nn.Module):
    packed: PackedMatrix

    @property
    def weight(self) -> Tensor:
        return LowBitWeight.of(self.packed, is_transposed(self))

    def __reduce_ex__(self, protocol: Any) -> tuple[Callable[..., Any], Any, Any]:
        return _new_layer, (type(self).__bases__[1],), self.__dict__


def _new_layer(stock: Any) -> nn.Module:
    return object.__new__(quantized_class(QuantizedLayer, stock))


def give_matrix(layers: list[nn.Module], matrix: PackedMatrix) -> None:
    """Replace tied layers' weight. Only the first lists the matrix, so it moves and saves once."""
    for layer in layers:
        del layer.weight
        stock: Any = type(layer)
        layer.__class__ = quantized_class(QuantizedLayer, stock)
    layers[0].packed = matrix
    for layer in layers[1:]:
        vars(layer)["packed"] = matrix
