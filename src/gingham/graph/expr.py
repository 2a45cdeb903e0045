"""Scalar expressions: what a value or a kernel computes for one element.

Nodes are interned, so equal expressions are one object and common work is done once.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from gingham.graph import index as ix
from gingham.graph.dtypes import DType, boolean, int64
from gingham.graph.index import Axis, Index, Lookup, Named, Shape

WIDENINGS, ROUNDINGS = {"from_bfloat16", "from_float16"}, {"to_bfloat16", "to_float16"}
COMPARISONS = frozenset({"lt", "le", "eq", "ne"})


def _operator(op: str) -> Callable[[Expr, Operand], Expr]:
    return lambda self, other: call(op, self, other)


def _reflected(op: str) -> Callable[[Expr, Operand], Expr]:
    return lambda self, other: call(op, other, self)


class Expr:
    """`op` applied to `args`. The leaves keep their detail in `attr`:

    const: the number. scalar: its position among the program's run-time scalars.
    index: an `Index`. load: (source, indices). formula: an `Expr` that the host evaluates.
    total: the result of the kernel's reduction; its number, where there are several.
    """

    __slots__ = ("__weakref__", "args", "attr", "dtype", "op")

    def __init__(self, op: str, dtype: DType, args: tuple[Expr, ...], attr: Any) -> None:
        self.op = op
        self.dtype = dtype
        self.args = args
        self.attr = attr

    def __reduce__(self) -> tuple[Any, ...]:
        return node, (self.op, self.dtype, self.args, self.attr)

    def __bool__(self) -> bool:
        raise TypeError("an expression has no truth value until it runs; use select()")

    __add__, __radd__ = _operator("add"), _reflected("add")
    __sub__, __rsub__ = _operator("sub"), _reflected("sub")
    __mul__, __rmul__ = _operator("mul"), _reflected("mul")
    __truediv__, __rtruediv__ = _operator("div"), _reflected("div")
    __lt__, __gt__ = _operator("lt"), _reflected("lt")
    __le__, __ge__ = _operator("le"), _reflected("le")
    __and__ = _operator("and")
    __or__ = _operator("or")
    __xor__ = _operator("xor")
    __lshift__ = _operator("shl")
    __rshift__ = _operator("shr")
    eq = _operator("eq")
    ne = _operator("ne")

    def __neg__(self) -> Expr:
        return call("neg", self)

    def __abs__(self) -> Expr:
        return call("abs", self) if self.dtype.is_float else select(self < 0, -self, self)

    def __invert__(self) -> Expr:
        return self ^ (-1 if self.dtype.kind == "signed" else self.dtype.highest)

    def is_nan(self) -> Expr:
        return node("isnan", boolean, (self,)) if self.dtype.is_float else const(False, boolean)

    def is_const(self, number: float) -> bool:
        return self.op == "const" and self.attr == number

    def cast(self, dtype: DType) -> Expr:
        if dtype is self.dtype:
            return self
        if dtype is boolean:
            return self.ne(0)
        if self.op == "const" and (dtype.is_float or self.attr in (0, 1)):
            return const(self.attr, dtype)
        return node("cast", dtype, (self,))

    def bitcast(self, dtype: DType) -> Expr:
        return node("bitcast", dtype, (self,))


Operand: TypeAlias = Expr | float
_interned: weakref.WeakValueDictionary[object, Expr] = weakref.WeakValueDictionary()


def node(op: str, dtype: DType, args: tuple[Expr, ...] = (), attr: Any = None) -> Expr:
    # A constant goes by its text, which tells 0.0 from -0.0 and makes NaN equal to itself.
    key = (op, dtype, args, repr(attr) if op == "const" else attr)
    found = _interned.get(key)
    if found is None:
        found = _interned[key] = Expr(op, dtype, args, attr)
    return found


def const(number: float, dtype: DType) -> Expr:
    return node("const", dtype, attr=float(number) if dtype.is_float else int(number))


def from_index(index: Index, dtype: DType = int64) -> Expr:
    if dtype.is_float:
        return from_index(index).cast(dtype)
    return const(index, dtype) if isinstance(index, int) else node("index", dtype, attr=index)


def load(source: Named, indices: Shape, dtype: DType) -> Expr:
    return node("load", dtype, attr=(source, indices))


def _unify(operands: tuple[Operand, ...]) -> tuple[Expr, ...]:
    dtypes = {operand.dtype for operand in operands if isinstance(operand, Expr)}
    assert len(dtypes) == 1, f"operands have the types {dtypes}"
    (dtype,) = dtypes
    return tuple(x if isinstance(x, Expr) else const(x, dtype) for x in operands)


# Arithmetic on bool saturates.
ON_BOOLEANS = {"add": "or", "max": "or", "mul": "and", "min": "and"}


def call(op: str, *operands: Operand) -> Expr:
    """Apply an op to operands of one type. Plain numbers take that type."""
    args = _unify(operands)
    dtype = args[0].dtype
    if dtype is boolean:
        op = ON_BOOLEANS.get(op, op)
    if op == "mul" or (op == "and" and dtype is boolean):
        for factor, other in (args, args[::-1]):
            if factor.is_const(1):
                return other
    return node(op, boolean if op in COMPARISONS else dtype, args)


def select(condition: Expr, if_true: Operand, if_false: Operand) -> Expr:
    chosen, other = _unify((if_true, if_false))
    if condition.op == "const":
        return chosen if condition.attr else other
    return node("select", chosen.dtype, (condition, chosen, other))


def maximum(left: Operand, right: Operand) -> Expr:
    """The larger operand. NaN in either gives NaN."""
    return call("max", left, right)


def minimum(left: Operand, right: Operand) -> Expr:
    return call("min", left, right)


def inside(indices: Iterable[Index], extents: Iterable[Index]) -> Expr:
    """The condition that `0 <= index < extent` for every pair. It tests only what is uncertain."""
    condition = const(True, boolean)
    for index, extent in zip(indices, extents, strict=True):
        if not ix.is_nonnegative(index):
            condition &= from_index(index) >= 0
        if not ix.is_nonnegative(extent - 1 - index):
            condition &= from_index(index) < from_index(extent)
    return condition


def walk(roots: Iterable[Expr]) -> list[Expr]:
    """List each node once, after its arguments. Fused chains are too deep for recursion."""
    done: dict[Expr, None] = {}
    stack = list(roots)[::-1]
    while stack:
        for arg in stack[-1].args:
            if arg not in done:
                stack.append(arg)
                break
        else:
            done[stack.pop()] = None
    return list(done)


def rewrite(root: Expr, change: Callable[[Expr], Expr]) -> Expr:
    """Pass every node through `change`, arguments first."""
    results: dict[Expr, Expr] = {}
    for old in walk([root]):
        args = tuple(map(results.__getitem__, old.args))
        results[old] = change(old if args == old.args else node(old.op, old.dtype, args, old.attr))
    return results[root]


def replaced(root: Expr, swaps: Mapping[Expr, Expr]) -> Expr:
    return rewrite(root, lambda expr: swaps.get(expr, expr))


def rewrite_loads(root: Expr, change: Callable[[Any, Shape, DType], Expr]) -> Expr:
    """Replace each load by `change(source, indices, dtype)`."""
    return rewrite(root, lambda e: change(e.attr[0], e.attr[1], e.dtype) if e.op == "load" else e)


def rewrite_indices(root: Expr, change: Callable[[Index], Index]) -> Expr:
    def changed(expr: Expr) -> Expr:
        if expr.op == "load":
            source, indices = expr.attr
            return load(source, tuple(map(change, indices)), expr.dtype)
        return from_index(change(expr.attr), expr.dtype) if expr.op == "index" else expr

    return rewrite(root, changed)


def substitute(root: Expr, mapping: Mapping[Axis, Index]) -> Expr:
    moved = {axis: index for axis, index in mapping.items() if ix.sole_atom(index) != axis}
    return rewrite_indices(root, lambda index: ix.substitute(index, moved)) if moved else root


def at_every_point(root: Expr, axes: Sequence[Axis]) -> list[Expr]:
    """Unroll `axes`: one copy of the expression for each of their points, in order."""
    places = itertools.product(*(range(axis.extent) for axis in axes))
    return [substitute(root, dict(zip(axes, place, strict=True))) for place in places]


def indices_in(roots: Iterable[Expr]) -> Iterator[Index]:
    for expr in walk(roots):
        if expr.op == "load":
            yield from expr.attr[1]
        elif expr.op == "index":
            yield expr.attr


def loads_in(roots: Iterable[Expr]) -> list[tuple[Any, Shape]]:
    """The (source, indices) of each distinct load."""
    return [expr.attr for expr in walk(roots) if expr.op == "load"]


def lookups_in(indices: Iterable[Index]) -> list[tuple[Any, Shape]]:
    """The (source, indices) of each index that is read from data."""
    atoms = dict.fromkeys(atom for index in indices for atom in ix.atoms_of(index))
    return [(atom.source, atom.operands) for atom in atoms if isinstance(atom, Lookup)]
