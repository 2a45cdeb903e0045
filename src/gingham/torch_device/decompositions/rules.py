"""The table of decompositions.

A rule takes an op's arguments in schema order, and raises `UnsupportedError` for any that it leaves
to PyTorch's CPU kernel. The in-place and `out=` forms follow from it.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

Function = TypeVar("Function", bound=Callable[..., Any])


class Rule(NamedTuple):
    function: Callable[..., Any]
    # True if it serves only calls with a complex argument.
    is_for_complex: bool


RULES: dict[str, Rule] = {}


def rule(names: str, is_for_complex: bool = True) -> Callable[[Function], Function]:
    """Make a function the rule of all overloads of the space-separated ATen ops."""

    def register(function: Function) -> Function:
        RULES.update(dict.fromkeys(names.split(), Rule(function, is_for_complex)))
        return function

    return register


def has_complex(values: Iterable[Any]) -> bool:
    """Return whether any is complex, or the lazily negated imaginary part of a conjugate."""

    def is_complex(value: Any) -> bool:
        if isinstance(value, Tensor):
            return value.is_complex() or value.is_neg()
        if isinstance(value, list | tuple):
            return has_complex(value)
        return value.is_complex if isinstance(value, torch.dtype) else isinstance(value, complex)

    return any(map(is_complex, values))
