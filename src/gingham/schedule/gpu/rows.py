"""Join the passes of a softmax or a norm, so that one launch makes each row while it is cached.

A later kernel joins if it reads what the earlier ones store only at the point where they store
it. It then uses their expressions instead, so no thread waits for another's write.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from gingham.graph import expr as ex
from gingham.graph import index as ix
from gingham.graph.expr import Expr
from gingham.graph.index import Axis, Index
from gingham.graph.kernel import (
    Buffer,
    Kernel,
    Reduction,
    Store,
    dense_address,
    points,
    position_at,
)
from gingham.graph.limits import Limits
from gingham.schedule.siblings import totals_of

MOST_FOLDS = 4
MOST_NODES = 400


@dataclass(frozen=True)
class RowKernel:
    """Reductions over the same rows, done in turn. Each may use the earlier ones' totals."""

    axes: tuple[Axis, ...]
    steps: tuple[Axis, ...]
    # One sweep takes each. It may have several terms, and totals are numbered across all.
    folds: tuple[Reduction, ...] = ()
    # Stored once for a row, and once for each of its steps.
    row_stores: tuple[Store, ...] = ()
    step_stores: tuple[Store, ...] = ()

    @classmethod
    def of(cls, kernel: Kernel) -> RowKernel:
        return cls(kernel.axes, kernel.steps)._with(kernel, {})

    @property
    def stores(self) -> tuple[Store, ...]:
        return self.row_stores + self.step_stores

    def as_map(self) -> Kernel:
        """A kernel with the same reads and writes, for analysis only."""
        bodies = tuple(replace(self.stores[0], value=fold.body) for fold in self.folds)
        return Kernel(self.axes + self.steps, None, self.stores + bodies)

    def keeping(self, wanted: Collection[Buffer]) -> RowKernel:
        def kept(stores: tuple[Store, ...]) -> tuple[Store, ...]:
            return tuple(s for s in stores if s.target in wanted or s.target.slot is not None)

        return replace(self, row_stores=kept(self.row_stores), step_stores=kept(self.step_stores))

    def _with(self, kernel: Kernel, made: Mapping[Expr, Expr]) -> RowKernel:
        """Add a kernel, which takes what is `made` here from its expression and not from memory."""
        if kernel.reduction is None:
            return replace(self, step_stores=self.step_stores + kernel.with_swaps(made).stores)
        own = enumerate(totals_of(kernel.reduction), sum(len(totals_of(f)) for f in self.folds))
        numbered = {total: ex.node("total", total.dtype, attr=n) for n, total in own}
        kernel = kernel.with_swaps({**made, **numbered})
        assert kernel.reduction
        folds = (*self.folds, kernel.reduction)
        return replace(self, folds=folds, row_stores=self.row_stores + kernel.stores)

    def joined(self, kernel: Kernel, limits: Limits) -> RowKernel | None:
        mapping = self._onto_own_axes(kernel)
        if mapping is None or (kernel.reduction and len(self.folds) == MOST_FOLDS):
            return None
        if any(store.combine for store in kernel.stores):
            return None
        kernel = kernel.with_indices(lambda index: ix.recombine(ix.substitute(index, mapping)))
        made = {ex.load(s.target, s.indices, s.target.dtype): s.value for s in self.stores}
        if made.keys().isdisjoint(ex.walk(kernel.expressions)):
            return None
        rows = self._with(kernel, made)
        whole = rows.as_map()
        read = {buffer for buffer, _ in whole.reads()} | {s.gate for s in rows.stores if s.gate}
        written = {store.target for store in rows.stores}
        nodes = ex.walk(whole.expressions)
        is_separate = len(written) == len(rows.stores) and written.isdisjoint(read)
        fits = len(nodes) <= MOST_NODES and limits.admits(read | written, nodes)
        return rows if is_separate and fits else None

    def _onto_own_axes(self, kernel: Kernel) -> dict[Axis, Index] | None:
        """The kernel's axes in terms of these rows and steps, if it has as many of each."""
        reduction = kernel.reduction
        if points(kernel.all_axes) != points(self.axes + self.steps):
            return None
        if reduction and not (reduction.is_plain and points(kernel.axes) == points(self.axes)):
            return None
        mapping = position_at(dense_address(self.axes + self.steps), kernel.all_axes)
        per_row = [mapping[axis] for axis in kernel.axes] if reduction else []
        return mapping if all(ix.axes_of(i).isdisjoint(self.steps) for i in per_row) else None
