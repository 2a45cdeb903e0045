"""The graph's primitives: input, map, reduce, contract and scatter.

A value is an immutable array with a shape and no layout. A view is a map whose body is one load,
and a gather is a load whose index holds a `Lookup`.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import reduce as fold

from gingham.graph import expr as ex
from gingham.graph import index as ix
from gingham.graph.dtypes import DType
from gingham.graph.expr import Expr
from gingham.graph.index import Axis, Index, Shape

_serials = itertools.count()
# A value that a pass makes from another is numbered this far after it.
JUST_AFTER = 1 / 1024


def next_serial() -> int:
    return next(_serials)


def make_axes(shape: Shape, prefix: str = "i") -> tuple[tuple[Axis, ...], Shape]:
    """The axes that run over `shape`, and each dimension's index. Size 1 needs no axis."""
    axes = [None if size == 1 else Axis(f"{prefix}{dim}", size) for dim, size in enumerate(shape)]
    return tuple(filter(None, axes)), tuple(axis.index if axis else 0 for axis in axes)


class Value:
    def __init__(self, shape: Shape, dtype: DType) -> None:
        self.shape = shape
        self.dtype = dtype
        # Operands are made first, so serials are a topological order.
        self.serial: float = next_serial()
        self.name = ix.unique_name("v")
        # Values made from this one that a later op may want again, by a key of its choosing.
        self.derived: dict[Hashable, Value] = {}

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> Index:
        return ix.product(self.shape)

    @property
    def is_empty(self) -> bool:
        return 0 in self.shape

    def __getitem__(self, indices: Sequence[Index]) -> Expr:
        assert len(indices) == self.rank
        if self.is_empty:
            return ex.const(0, self.dtype)
        position = (0 if size == 1 else i for i, size in zip(indices, self.shape, strict=True))
        return self._element(tuple(position))

    def _element(self, indices: Shape) -> Expr:
        return ex.load(self, indices, self.dtype)


class Input(Value):
    """The elements of a storage as the program finds them, in one dimension."""

    def __init__(self, slot: int, capacity: Index, dtype: DType) -> None:
        super().__init__((capacity,), dtype)
        self.slot = slot


class Computed(Value):
    """A computed value: at each point of `axes`, the element at `indices` is `body`."""

    def __init__(self, shape: Shape, axes: tuple[Axis, ...], indices: Shape, body: Expr) -> None:
        super().__init__(shape, body.dtype)
        self.axes = axes
        self.indices = indices
        self.body = body

    def binding(self, indices: Shape) -> dict[Axis, Index]:
        """The point that computes the element at `indices`."""
        own = map(ix.sole_atom, self.indices)
        return {a: index for a, index in zip(own, indices, strict=True) if isinstance(a, Axis)}

    def looked_up(self, body: Expr) -> list[Value]:
        """The values that indices are read from, if this one is computed by `body`."""
        return [source for source, _ in ex.lookups_in([*ex.indices_in([body]), *self.indices])]

    def needed_in_memory(self, body: Expr) -> list[Value]:
        """The operands that cannot be inlined: those that hold indices, and a scatter's base."""
        base = self.base if isinstance(self, Scatter) else None
        return self.looked_up(body) + ([base] if base else [])


class Map(Computed):
    # A map of the same shape that is expected to share this one's kernel, and so its loads.
    partner: Value | None = None

    @property
    def is_free(self) -> bool:
        """True of a constant or a strided view, which cost nothing to read through."""
        if self.body.op == "load":
            return all(map(ix.is_affine, self.body.attr[1]))
        return self.body.op == "const"

    def _element(self, indices: Shape) -> Expr:
        if self.is_free:
            return ex.substitute(self.body, self.binding(indices))
        return super()._element(indices)


class Reduce(Computed):
    """A reduction: each element folds `body` over `reduced` with add, mul, max or min."""

    op: str
    reduced: tuple[Axis, ...]


class Contract(Reduce):
    """A sum of products of two loads: matmul and every convolution pass.

    The loads have the factors' type, and their product has the accumulator's. The second factor
    may instead be a quantized weight, as `graph/quantized.py` decodes it.
    """


class Scatter(Computed):
    """`base` with some elements changed. With no base, the rest is unspecified."""

    base: Value | None
    # The op that joins an old element with its new one, or None to replace it.
    combine: str | None

    def onto(self, base: Value, indices: Shape, body: Expr) -> Scatter:
        """The same change, made to another array."""
        value = Scatter(base.shape, self.axes, indices, body)
        value.base, value.combine = base, self.combine
        return value


@dataclass(frozen=True)
class Output:
    """A storage that outlives the program, and the dense strides that PyTorch gave it."""

    slot: int
    value: Value
    strides: Shape


@dataclass(frozen=True)
class Check:
    """A test of the data given to the op at `position` on the tape. `failed` is one bool."""

    position: int
    failed: Value


@dataclass(frozen=True)
class Pause:
    """A place where the program stops for the host to read `shown`. It ends one *phase*.

    By then `flags` have been checked and no input has been changed. Values from `serial` on may
    depend on inputs and scalars that are not known until afterwards.
    """

    serial: int
    shown: list[Output]
    flags: list[Value]


@dataclass
class Graph:
    outputs: list[Output] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)
    pauses: list[Pause] = field(default_factory=list)
    # For each op on the tape: a serial that lies after those of all its values.
    ends: list[int] = field(default_factory=list)
    # Each op's name.
    ops: list[str] = field(default_factory=list)

    @property
    def shown(self) -> list[Output]:
        return [output for pause in self.pauses for output in pause.shown]


def compute(shape: Iterable[Index], body: Callable[[Shape], Expr]) -> Map:
    sizes = tuple(shape)
    axes, indices = make_axes(sizes)
    return Map(sizes, axes, indices, body(indices))


def compute_all(shape: Shape, bodies: Callable[[Shape], Sequence[Expr]]) -> list[Map]:
    axes, indices = make_axes(shape)
    return [Map(shape, axes, indices, body) for body in bodies(indices)]


def full(shape: Iterable[Index], element: Expr) -> Map:
    return compute(shape, lambda _: element)


def copy(value: Value) -> Map:
    return compute(value.shape, value.__getitem__)


def identity_of(op: str, dtype: DType) -> float:
    return {"add": 0, "mul": 1, "max": dtype.lowest, "min": dtype.highest}[op]


def reduce(op: str, shape: Shape, extents: Shape, body: Callable[[Shape, Shape], Expr]) -> Computed:
    """Fold `body(position, step)` over every step within `extents`."""
    return _reduction(Reduce, op, shape, extents, body)


def unrolled(op: str, shape: Shape, extents: Shape, body: Callable[[Shape, Shape], Expr]) -> Map:
    """`reduce` for a few steps known in advance, as a map that can fuse like any other."""
    steps = list(itertools.product(*(range(extent) for extent in extents)))

    def element(position: Shape) -> Expr:
        return fold(lambda a, b: ex.call(op, a, b), (body(position, step) for step in steps))

    return compute(shape, element)


def contract(
    shape: Shape, extents: Shape, factors: Callable[[Shape, Shape], tuple[Expr, Expr]]
) -> Computed:
    """Sum the product of the two `factors(position, step)` over every step within `extents`."""

    def body(position: Shape, step: Shape) -> Expr:
        left, right = factors(position, step)
        return left * right

    return _reduction(Contract, "add", shape, extents, body)


def _reduction(
    kind: type[Reduce], op: str, shape: Shape, extents: Shape, body: Callable[[Shape, Shape], Expr]
) -> Computed:
    axes, indices = make_axes(shape)
    reduced, steps = make_axes(extents, "r")
    element = body(indices, steps)
    if 0 in extents:
        return full(shape, ex.const(identity_of(op, element.dtype), element.dtype))
    if op in ("max", "min"):
        # A repeated term changes neither, and an expanded index is checked this way.
        used = set[Axis]().union(*map(ix.axes_of, ex.indices_in([element])))
        reduced = tuple(axis for axis in reduced if axis in used)
    if not reduced:
        return Map(shape, axes, indices, element)
    is_plain = element.op == "mul" and all(factor.op == "load" for factor in element.args)
    # A quantized weight is decoded from two loads. With fewer in all, an operand is a constant.
    if kind is Contract and not is_plain and len(ex.loads_in([element])) < 3:
        kind = Reduce
    value = kind(shape, axes, indices, element)
    value.op, value.reduced = op, reduced
    return value


def scatter(
    base: Value | Shape,
    source: Value,
    target: Callable[[Shape], Sequence[Index]],
    combine: str | None = None,
) -> Value:
    """Put each element of `source` at `target(position)`, in `base` or in a new array.

    Elements that land on one place are applied in order.
    """
    if source.is_empty and isinstance(base, Value):
        return base
    axes, indices = make_axes(source.shape)
    shape = base.shape if isinstance(base, Value) else base
    value = Scatter(shape, axes, tuple(target(indices)), source[indices])
    value.base = base if isinstance(base, Value) else None
    value.combine = combine
    return value


def lookup(positions: Value, indices: Sequence[Index], extent: Index) -> Index:
    """An element of the integer value `positions`, for use as an index below `extent`."""
    element = positions[indices]
    source, where = element.attr if element.op == "load" else (positions, tuple(indices))
    return ix.Lookup(source, where, extent).index


def sources_of(body: Expr) -> list[Value]:
    """The source of each distinct load in `body`."""
    return [source for source, _ in ex.loads_in([body])]


def operands_of(value: Value) -> list[Value]:
    if not isinstance(value, Computed):
        return []
    return sources_of(value.body) + value.needed_in_memory(value.body)


def reachable(roots: Iterable[Value]) -> list[Value]:
    """The roots and all that they need, operands first."""
    found: set[Value] = set()
    stack = list(roots)
    while stack:
        value = stack.pop()
        if value not in found:
            found.add(value)
            stack += operands_of(value)
    return sorted(found, key=lambda value: value.serial)
