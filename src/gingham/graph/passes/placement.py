"""Give each stored value an array, reusing an operand's memory where the order allows it."""

from collections import defaultdict
from dataclasses import dataclass, field

from gingham.graph import expr as ex
from gingham.graph import index as ix
from gingham.graph.attention import Attend
from gingham.graph.dtypes import DType
from gingham.graph.expr import Expr
from gingham.graph.index import Atom, Index, Shape, unique_name
from gingham.graph.kernel import Buffer, Kernel, Reduction, Store, may_collide
from gingham.graph.passes.fusion import FusionGroup, Grouping
from gingham.graph.values import (
    Contract,
    Graph,
    Input,
    Map,
    Output,
    Reduce,
    Scatter,
    Value,
    make_axes,
)


@dataclass(eq=False)
class Array:
    """A buffer seen with a shape. `strides` is None until the layout is chosen."""

    buffer: Buffer
    shape: Shape
    strides: Shape | None = None
    name: str = field(default_factory=lambda: unique_name("a"))

    @property
    def dtype(self) -> DType:
        return self.buffer.dtype

    def address(self, indices: Shape) -> Index:
        assert self.strides is not None
        return ix.recombine(ix.dot(indices, self.strides))


class Placement:
    def __init__(self, graph: Graph, groups: Grouping) -> None:
        self._groups = groups
        self.arrays: dict[Value, Array] = {}
        self._kept = {item.value for item in graph.outputs + graph.shown}
        self._kept |= {check.failed for check in graph.checks}
        self._last_phase = len(graph.pauses)
        self._checks = {groups.maker[check.failed] for check in graph.checks}
        self._overwritten: set[Value] = set()
        self._readers: defaultdict[Value, set[FusionGroup]] = defaultdict(set)
        scatters = [group for group in groups.all if isinstance(group.anchor, Scatter)]
        for group in groups.all:
            for source in group.sources():
                self._readers[source].add(group)
        self._inputs = {value.slot: value for value in self._readers if isinstance(value, Input)}
        for group in scatters:
            self._place_scatter(group)
        for output in graph.shown:
            self.array(output.value).strides = output.strides
        for output in graph.outputs:
            self.array(output.value).strides = output.strides
            self._try_in_place(output)

    def array(self, value: Value) -> Array:
        if value not in self.arrays:
            slot = value.slot if isinstance(value, Input) else None
            buffer = Buffer(value.dtype, value.numel, slot)
            strides = None if slot is None else (1,)
            self.arrays[value] = Array(buffer, value.shape, strides)
        return self.arrays[value]

    def _try_overwrite(self, old: Value, writer: FusionGroup) -> bool:
        """Order every other use of `old` before `writer`, and every check if a user can see it."""
        if old in self._kept or old in self._overwritten:
            return False
        earlier = self._readers[old] - {writer}
        if self.array(old).buffer.slot is not None:
            # A program may be given up at any pause.
            if writer.phase < self._last_phase:
                return False
            earlier |= self._checks
        if not self._groups.try_order(earlier, writer):
            return False
        self._overwritten.add(old)
        return True

    def _place_scatter(self, group: FusionGroup) -> None:
        (stage,) = group.stages
        assert isinstance(stage.value, Scatter)
        base = stage.value.base
        if base is None:
            return
        collides = may_collide(group.axes, stage.indices)
        own_reads = [indices for source, indices in group.reads() if source is base]
        safe = all(indices == stage.indices and not collides for indices in own_reads)
        if not (safe and self._try_overwrite(base, group)):
            # Load the stored value itself: indexing it might look through to its source.
            axes, indices = make_axes(base.shape)
            duplicate = Map(base.shape, axes, indices, ex.load(base, indices, base.dtype))
            copier = self._groups.add(duplicate, duplicate.body, group.phase)
            self._groups.try_order({copier}, group)
            for source, _ in copier.reads():
                self._readers[source].add(copier)
            self._readers[duplicate].add(group)
            base = duplicate
        self.arrays[stage.value] = self.array(base)

    def _try_in_place(self, output: Output) -> None:
        """Write an output over its input if that is safe. New memory costs more traffic."""
        old = self._inputs.get(output.slot)
        if old is None or isinstance(output.value, Scatter):
            return
        group = self._groups.maker[output.value]
        array = self.array(output.value)
        written = next(array.address(s.indices) for s in group.stages if s.value is output.value)
        if old in group.early_sources():
            return
        own_reads = [indices[0] for source, indices in group.loads() if source is old]
        same_place = all(ix.recombine(index) == written for index in own_reads)
        if same_place and self._try_overwrite(old, group):
            array.buffer = self.array(old).buffer

    def kernel(self, group: FusionGroup) -> Kernel:
        """Make a group's kernel, over arrays. What only the group reads is never stored."""
        made: dict[Value, Expr] = {}
        reduction = None
        stores = []

        def from_registers(source: Value, indices: Shape, dtype: DType) -> Expr:
            return made[source] if source in made else ex.load(self.array(source), indices, dtype)

        for stage in group.stages:
            value = stage.value
            made[value] = ex.rewrite_loads(stage.body, from_registers)
            if isinstance(value, Reduce):
                is_contraction = isinstance(value, Contract)
                reduction = Reduction(value.op, value.reduced, made[value], is_contraction)
                made[value] = reduction.total
            elif isinstance(value, Attend):
                roles = value.roles
                reduction = Reduction("add", roles.axes, made[value], False, attention=roles)
                total = ex.node("total", stage.body.dtype, attr=value.number)
                made[value] = (
                    ex.node(value.rounding, value.dtype, (total,)) if value.rounding else total
                )
            if value in self._kept or self._readers[value] - {group}:
                combine = value.combine if isinstance(value, Scatter) else None
                stores.append(Store(self.array(value), stage.indices, made[value], combine))
        kernel = Kernel(group.axes, reduction, tuple(stores))
        if group.lookups():
            return kernel.with_indices(lambda index: ix.transform(index, self._look_up_in_array))
        return kernel

    def _look_up_in_array(self, atom: Atom) -> Index:
        if isinstance(atom, ix.Lookup) and isinstance(atom.source, Value):
            return ix.Lookup(self.array(atom.source), atom.operands, atom.extent).index
        return atom.index
