"""A fused kernel: what the graph hands to a schedule. It says what to compute, not how."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from gingham.graph import expr as ex
from gingham.graph import index as ix
from gingham.graph.attention import Attention
from gingham.graph.dtypes import DType, float32, int16
from gingham.graph.expr import Expr
from gingham.graph.index import Axis, Index, Shape


@dataclass(eq=False)
class Buffer:
    """Flat memory. If `slot` is set, it is the memory that this storage has before the launch."""

    dtype: DType
    numel: Index
    slot: int | None = None
    name: str = field(default_factory=lambda: ix.unique_name("b"))


class PauseMarker(Buffer):
    """The kernel that writes this stands for a pause. No other may be moved across it."""


@dataclass(frozen=True)
class Store:
    """One write at each point of a kernel.

    `target` is an `Array` until layouts are chosen, then a `Buffer` with a single index.
    """

    target: Any
    indices: Shape
    value: Expr
    # The op that joins what is there with the value, or None to replace it.
    combine: str | None = None
    # One int32 that must be zero, or none of the kernel's stores happen.
    gate: Buffer | None = None


@dataclass(frozen=True)
class Stencil:
    """The roles of a contraction's axes in `result[place] = sum(image[place + tap] * weight[tap])`.

    The contraction gives the result, or with `is_gradient` the weight from the other two.
    """

    # Which factor the image is.
    image: int
    is_gradient: bool
    batch: tuple[Axis, ...]
    places: tuple[Axis, Axis]
    taps: tuple[Axis, Axis]
    # The image's channels, and the result's.
    channel: Axis
    filter: Axis
    # Winograd's method takes squares of the result of this size.
    tile: int
    # True if, on a GPU, the image's and the results' transforms share the product's launch.
    is_fused: bool = False


@dataclass(frozen=True)
class Reduction:
    op: str
    axes: tuple[Axis, ...]
    body: Expr
    is_contraction: bool
    stencil: Stencil | None = None
    # True if each element of a factor holds two steps, in bfloat16.
    is_paired: bool = False
    # If set, `body` holds attention's terms, and each store takes a numbered total.
    attention: Attention | None = None

    @property
    def is_quantized(self) -> bool:
        """True if the second factor decodes quantized weights."""
        return self.is_contraction and self.body.args[1].op in ("mul", "add")

    @property
    def is_narrow(self) -> bool:
        """True if the factors are stored in 16 bits."""
        return any(factor.dtype.is_half for factor in self.body.args)

    @property
    def is_plain(self) -> bool:
        """True if it needs no template but a reduction's."""
        return not (self.is_contraction or self.is_narrow or self.attention)

    @property
    def has_fixed_axes(self) -> bool:
        """True if no pass may change the kernel's axes."""
        return self.is_quantized or self.attention is not None

    @property
    def total(self) -> Expr:
        """The expression by which the kernel's stores refer to the reduction's result."""
        return ex.node("total", self.body.dtype)


@dataclass(frozen=True)
class Kernel:
    """One loop nest. At each point of `axes` it reduces if need be, loads, and then stores.

    Axes go from outermost to innermost. A contraction's last axis is its columns, along which
    only its second factor varies.
    """

    axes: tuple[Axis, ...]
    reduction: Reduction | None
    stores: tuple[Store, ...]

    @property
    def steps(self) -> tuple[Axis, ...]:
        """The axes that are reduced over. A map has none."""
        return self.reduction.axes if self.reduction else ()

    @property
    def all_axes(self) -> tuple[Axis, ...]:
        return self.axes + self.steps

    @property
    def term(self) -> Expr:
        """What the reduction folds at each step. In a contraction, its `args` are the factors."""
        assert self.reduction
        return self.reduction.body

    @property
    def stencil(self) -> Stencil:
        assert self.reduction and self.reduction.stencil
        return self.reduction.stencil

    @property
    def attention(self) -> Attention:
        assert self.reduction and self.reduction.attention
        return self.reduction.attention

    @property
    def expressions(self) -> list[Expr]:
        values = [store.value for store in self.stores]
        return [self.reduction.body, *values] if self.reduction else values

    def indices(self) -> list[Index]:
        stored = [index for store in self.stores for index in store.indices]
        return [*ex.indices_in(self.expressions), *stored]

    def reads(self) -> list[tuple[Any, Shape]]:
        return ex.loads_in(self.expressions) + ex.lookups_in(self.indices())

    def writes(self) -> list[tuple[Any, Shape]]:
        return [(store.target, store.indices) for store in self.stores]

    @property
    def may_collide(self) -> bool:
        return any(may_collide(self.axes, store.indices) for store in self.stores)

    def epilogue_accesses(self) -> list[tuple[Any, Shape]]:
        return ex.loads_in(store.value for store in self.stores) + self.writes()

    def rewritten(self, change: Callable[[Expr], Expr]) -> Kernel:
        """Apply `change` to each whole expression."""
        reduction = self.reduction and replace(self.reduction, body=change(self.reduction.body))
        stores = tuple(replace(store, value=change(store.value)) for store in self.stores)
        return Kernel(self.axes, reduction, stores)

    def with_swaps(self, swaps: Mapping[Expr, Expr]) -> Kernel:
        return self.rewritten(lambda root: ex.replaced(root, swaps))

    def with_reduction(self, **changes: Any) -> Kernel:
        assert self.reduction
        return replace(self, reduction=replace(self.reduction, **changes))

    def with_indices(self, change: Callable[[Index], Index]) -> Kernel:
        kernel = self.rewritten(lambda root: ex.rewrite_indices(root, change))
        stores = (replace(s, indices=tuple(map(change, s.indices))) for s in kernel.stores)
        return replace(kernel, stores=tuple(stores))

    def with_axes(self, mapping: Mapping[Axis, Index]) -> Kernel:
        """Change variables. Each old axis gives its place to the new ones in its index."""

        def renamed(axes: tuple[Axis, ...]) -> tuple[Axis, ...]:
            indices = (mapping.get(axis, axis.index) for axis in axes)
            atoms = (atom for index in indices for atom in ix.atoms_of(index))
            return tuple(dict.fromkeys(atom for atom in atoms if isinstance(atom, Axis)))

        kernel = self.with_indices(lambda index: ix.recombine(ix.substitute(index, mapping)))
        reduction = kernel.reduction and replace(kernel.reduction, axes=renamed(kernel.steps))
        return Kernel(renamed(self.axes), reduction, kernel.stores)

    def __str__(self) -> str:
        names: dict[Expr, str] = {}
        lines = [f"for {', '.join(map(str, self.axes)) or 'one point'}:"]
        for number, expr in enumerate(ex.walk(self.expressions)):
            names[expr] = f"t{number}"
            if expr.op == "load":
                text = f"{expr.attr[0].name}{list(expr.attr[1])}"
            elif expr.op == "total" and self.reduction:
                body, axes = names[self.reduction.body], list(self.reduction.axes)
                text = f"{self.reduction.op} of {body} over {axes}"
            else:
                operands = [names[arg] for arg in expr.args] or [str(expr.attr)]
                text = f"{expr.op}({', '.join(operands)})"
            lines.append(f"  t{number}: {expr.dtype} = {text}")
        for store in self.stores:
            sign = f"{store.combine or ''}="
            lines.append(f"  {store.target.name}{list(store.indices)} {sign} {names[store.value]}")
        return "\n".join(lines)


def may_collide(axes: Iterable[Axis], target: Shape) -> bool:
    """True if two points may write one element. An index into a dimension of size 1 leaves no
    `Lookup` behind, but then its axis is missing from the target."""
    return bool(ex.lookups_in(target)) or not axes_in(target).issuperset(axes)


def points(axes: Iterable[Axis]) -> Index:
    return ix.product(axis.extent for axis in axes)


def dense_address(axes: Sequence[Axis]) -> Index:
    """Where a point lies among all the points of `axes`, the last of which changes fastest."""
    strides = ix.dense_strides(tuple(axis.extent for axis in axes))
    return ix.dot((axis.index for axis in axes), strides)


def position_at(flat: Index, axes: Sequence[Axis]) -> dict[Axis, Index]:
    """The inverse of `dense_address`: each axis's index at the point numbered `flat`."""
    return dict(zip(axes, ix.unflatten(flat, tuple(axis.extent for axis in axes)), strict=True))


def dense_copy(load: Expr, axes: tuple[Axis, ...]) -> tuple[Kernel, Expr]:
    """A kernel that copies what `load` reads in the order of `axes`, and the load of that copy."""
    stored = as_stored(load)
    copy, address = Buffer(stored.dtype, points(axes)), (dense_address(axes),)
    return Kernel(axes, None, (Store(copy, address, stored),)), ex.load(copy, address, load.dtype)


def as_stored(factor: Expr) -> Expr:
    """A factor of a half type as its bits, and any other as it is."""
    return ex.load(factor.attr[0], factor.attr[1], int16) if factor.dtype.is_half else factor


def as_widened(factor: Expr) -> Expr:
    """A factor of a half type as a float32, and any other as it is."""
    if not factor.dtype.is_half:
        return factor
    return ex.node(f"from_{factor.dtype}", float32, (as_stored(factor),))


def main_load(factor: Expr) -> tuple[Any, Index]:
    """A factor's buffer and address. A quantized factor gives those of its codes."""
    buffer, (address,) = ex.loads_in([factor])[0]
    return buffer, address


def axes_in(indices: Iterable[Index]) -> frozenset[Axis]:
    return frozenset().union(*map(ix.axes_of, indices))


def split_divided_axes(kernel: Kernel) -> Kernel:
    """Where `axis // n` or `axis % n` occurs and `n` divides the extent, loop over both parts."""
    if kernel.reduction and kernel.reduction.has_fixed_axes:
        return kernel
    for atom in (atom for index in kernel.indices() for atom in ix.atoms_of(index)):
        if not isinstance(atom, ix.BinaryAtom) or atom.function not in ("div", "mod"):
            continue
        axis, divisor = ix.sole_atom(atom.operands[0]), atom.operands[1]
        if isinstance(axis, Axis) and axis.extent % divisor == 0:
            outer = Axis(f"{axis.name}.0", axis.extent // divisor)
            inner = Axis(f"{axis.name}.1", divisor)
            return split_divided_axes(kernel.with_axes({axis: outer.index * divisor + inner.index}))
    return kernel


def merge_dense_axes(kernel: Kernel) -> Kernel:
    """Make one loop of two neighbours that every index walks as one."""
    if kernel.reduction and (kernel.reduction.stencil or kernel.reduction.has_fixed_axes):
        return kernel
    indices = kernel.indices()
    mapping = dense_pair(kernel.axes, indices) or dense_pair(kernel.steps, indices)
    return merge_dense_axes(kernel.with_axes(mapping)) if mapping else kernel


def dense_pair(axes: Sequence[Axis], indices: Sequence[Index]) -> dict[Axis, Index]:
    """The change of variables that merges two neighbours which every index walks as one, if any."""

    def walks_as_one(index: Index, outer: Axis, inner: Axis) -> bool:
        step = ix.stride_along(index, inner)
        return step is not None and ix.stride_along(index, outer) == step * inner.extent

    for outer, inner in itertools.pairwise(axes):
        if all(walks_as_one(index, outer, inner) for index in indices):
            merged = Axis(f"{outer.name}{inner.name}", outer.extent * inner.extent)
            return {outer: 0, inner: merged.index}
    return {}
