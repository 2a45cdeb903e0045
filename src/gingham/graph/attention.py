"""Attention as one kernel, which takes its scores a block at a time and never stores them.

Its results are also defined by ordinary values. A target with no such kernel computes those, and
`--check` compares with them.
"""

from __future__ import annotations

import copy
from dataclasses import dataclass
from typing import NamedTuple, cast

from gingham.graph import expr as ex
from gingham.graph import index as ix
from gingham.graph.dtypes import int16
from gingham.graph.expr import Expr
from gingham.graph.index import Axis, Shape
from gingham.graph.values import JUST_AFTER, Computed, Map, Value, make_axes


@dataclass(frozen=True)
class Attention:
    """The roles of the kernel's axes."""

    # The batch's axes and the keys' heads.
    heads: tuple[Axis, ...]
    # The queries' heads that share one of those.
    member: Axis
    query: Axis
    key: Axis
    # Along a query or a key, and along a value.
    depth: Axis
    width: Axis
    is_causal: bool
    is_gradient: bool

    @property
    def axes(self) -> tuple[Axis, ...]:
        return *self.heads, self.member, self.query, self.key, self.depth, self.width


class Terms(NamedTuple):
    """The kernel's operands, in terms of its axes. The last four are zero in a forward pass."""

    query: Expr
    key: Expr
    value: Expr
    scale: Expr
    # Added to a scaled score. Minus infinity hides it.
    bias: Expr
    # What dropout multiplies a weight by.
    dropout: Expr
    grad: Expr
    # A weight is `exp(score - shift) * inverse_sum`.
    shift: Expr
    inverse_sum: Expr
    # The weighted mean of the gradients of a row's weights.
    mean: Expr


# The terms that are multiplied as matrices.
FACTORS = ("query", "key", "value", "grad")
# The kernel's results are numbered in these orders.
RESULT, SHIFT, INVERSE_SUM = range(3)
GRAD_QUERY, GRAD_KEY, GRAD_VALUE, GRAD_SCORES = range(4)


class Attend(Computed):
    """One result of the kernel, in one dimension, so that any reshape of it is a strided view."""

    def __init__(
        self, roles: Attention, terms: Terms, number: int, defined: Value, strides: Shape, at: Shape
    ) -> None:
        """The elements of `defined`, laid out by `strides`. A point makes the one `at`."""
        body = ex.node("several", terms.query.dtype, tuple(terms))
        super().__init__((defined.numel,), (), (ix.dot(at, strides),), body)
        self.roles, self.number, self.defined, self.strides = roles, number, defined, strides
        # The result that names the kernel.
        self.first = self
        # The op that rounds it to the bits of a half type, if any.
        self.rounding: str | None = None

    def rounded(self, rounding: str) -> Attend:
        """The same result of the same kernel, in 16 bits."""
        if rounding not in self.derived:
            twin = copy.copy(self)
            twin.dtype, twin.rounding, twin.name = int16, rounding, ix.unique_name("v")
            twin.serial, twin.derived = self.serial + JUST_AFTER, {}
            self.derived[rounding] = twin
        return cast(Attend, self.derived[rounding])


class Attended(Map):
    """A copy of the ordinary value that defines a result, or else a `view` of that result."""

    def __init__(self, result: Attend) -> None:
        defined = result.defined
        axes, indices = make_axes(defined.shape)
        super().__init__(defined.shape, axes, indices, ex.load(defined, indices, defined.dtype))
        self.result = result

    @property
    def is_free(self) -> bool:
        """False: its readers must not look through to one of the two before the choice is made."""
        return False

    @property
    def view(self) -> Expr:
        return ex.load(self.result, (ix.dot(self.indices, self.result.strides),), self.dtype)
