"""One factor of a contraction, with the axes that it has to itself."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from gingham.graph import expr as ex
from gingham.graph import index as ix
from gingham.graph.expr import Expr
from gingham.graph.index import Axis, Index
from gingham.graph.kernel import Kernel, dense_copy, dense_pair, main_load, points


@dataclass(frozen=True)
class Factor:
    # A load, or the decoding of a quantized weight, which then happens on the way.
    load: Expr
    # The axes of the result that the other factor lacks, outermost first.
    side: tuple[Axis, ...]

    @classmethod
    def of(cls, load: Expr, side: Sequence[Axis], written: Index) -> Factor:
        """Order the side by the factor's layout if that is contiguous, or else by the result's."""
        address = main_load(load)[1]
        guide = address if any(ix.stride_along(address, axis) == 1 for axis in side) else written
        order = sorted(
            side, key=lambda axis: -abs(ix.hint(ix.stride_along(guide, axis) or 1 << 62))
        )
        return cls(load, tuple(order))

    @property
    def extent(self) -> Index:
        return points(self.side)

    def is_contiguous_along(self, axes: Sequence[Axis]) -> bool:
        loads = ex.loads_in([self.load])
        return any(ix.stride_along(address, axes[-1]) == 1 for _, (address,) in loads[:1])

    def is_worth_copying(self, batch: Sequence[Axis], steps: Sequence[Axis]) -> bool:
        """True if a copy would help, as for a filter with its taps innermost, but no image."""
        is_no_larger = points([*batch, *steps, *self.side]) <= main_load(self.load)[0].numel
        return is_no_larger and not any(map(self.is_contiguous_along, (self.side, steps)))

    def copied(self, batch: Sequence[Axis], steps: Sequence[Axis]) -> tuple[Kernel, Factor]:
        kernel, load = dense_copy(self.load, (*batch, *steps, *self.side))
        return kernel, replace(self, load=load)

    def merged(self, steps: tuple[Axis, ...]) -> tuple[Factor, tuple[Axis, ...]]:
        """This factor and its steps, with each dense run of axes as one."""
        indices = list(ex.indices_in([self.load]))
        mapping = dense_pair(steps, indices) or dense_pair(self.side, indices)
        if not mapping:
            return self, steps

        def renamed(axes: tuple[Axis, ...]) -> tuple[Axis, ...]:
            return tuple(new for old in axes for new in ix.axes_of(mapping.get(old, old.index)))

        return Factor(ex.substitute(self.load, mapping), renamed(self.side)).merged(renamed(steps))
