"""Reductions and row kernels: a team of threads folds each row, then combines in a tree."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial, reduce

from gingham.graph import expr as ex
from gingham.graph import index as ix
from gingham.graph.dtypes import DType, float32
from gingham.graph.index import Axis
from gingham.graph.kernel import Kernel, Reduction, points
from gingham.graph.passes.costs import strided_count
from gingham.graph.values import identity_of
from gingham.loops.builder import Builder, Int
from gingham.loops.ir import Launch, Reg
from gingham.loops.point import Point
from gingham.schedule.gpu import grid
from gingham.schedule.gpu.column_sums import LEAST_ROWS, begin_column_sums, sums_columns
from gingham.schedule.gpu.narrowing import index_dtype
from gingham.schedule.gpu.rows import RowKernel
from gingham.schedule.gpu.spec import GPUSpec, power_above, power_below
from gingham.schedule.partials import split_off_epilogue
from gingham.schedule.positions import Position, round_up
from gingham.schedule.siblings import totals_of

# Bounds the rounding of a float32 accumulator, which stays under 1e-5 even for equal terms.
MOST_TERMS = 512
# A length that varies may outgrow that in one plan, by being summed in this many runs. A row
# kernel's five sweeps then stay within the 65,535 turns that Mesa's lavapipe runs.
MOST_RUNS = 16
# A second launch is worth it only to cut a longer loop than this.
SHORT_LOOP = 64
LEAST_TERMS = 4
# This many neighbouring threads read memory together.
WARP = 32
RADIX = 4

# The first of some consecutive steps, and how many they are.
Run = tuple[Int, int]


@dataclass(frozen=True)
class Teams:
    """How threads share rows. They go along the last step axis, or across the last row axis."""

    steps: tuple[Axis, ...]
    is_across: bool
    lanes: int
    size: int
    # How many of a row's vectors a team takes, if not all.
    share: int | None


def choose_teams(rows: RowKernel, gpu: GPUSpec) -> Teams:
    addresses = [where[0] for _, where in ex.loads_in(fold.body for fold in rows.folds)]

    def cost(axis: Axis) -> float:
        return strided_count(addresses, axis) / 2 + 1 / min(ix.hint(axis.extent), WARP // 2)

    inner = min((*rows.axes[-1:], *reversed(rows.steps)), key=cost)
    is_across = inner in rows.axes
    steps = tuple(sorted(rows.steps, key=inner.__eq__))
    lanes = grid.dividing_lanes(inner.extent, gpu.lanes)
    if not gpu.is_cpu and strided_count(addresses, inner):
        lanes = 1
    items = ix.hint(points(grid.in_vectors(rows.axes, lanes if is_across else 1)))
    length = points(grid.in_vectors(steps, 1 if is_across else lanes))

    size = 1
    if not gpu.is_cpu:
        neighbours = min(power_above(items), WARP) if is_across else 1
        needed = max(gpu.fill // items, ix.hint(length) // SHORT_LOOP, 1 if is_across else WARP)
        useful = -(-ix.hint(length) // LEAST_TERMS)
        size = min(power_above(min(needed, useful)), power_below(gpu.threads // neighbours))
    terms = -(-ix.hint(length) // size)
    # A processor's thread is quick, and its launches are dear.
    is_long = terms > (MOST_TERMS if gpu.is_cpu else SHORT_LOOP)
    parts = min(gpu.fill // (items * size), terms // LEAST_TERMS) if is_long else 1
    if parts < 2 and terms <= MOST_TERMS and length <= MOST_RUNS * MOST_TERMS * size:
        return Teams(steps, is_across, lanes, size, None)
    share = round_up(-(-ix.hint(length) // max(parts, 2)), size)
    return Teams(steps, is_across, lanes, size, min(share, MOST_TERMS * size))


def schedule_reduction(kernel: Kernel, gpu: GPUSpec) -> list[Launch | Kernel]:
    rows = RowKernel.of(kernel)
    teams = choose_teams(rows, gpu)
    if teams.share is None:
        return [_Emitter(rows, teams, index_dtype(kernel), gpu).launch()]
    length = points(grid.in_vectors(teams.steps, 1 if teams.is_across else teams.lanes))
    part, first, finish = split_off_epilogue(kernel, ix.ceil_div(length, teams.share))
    first = replace(first, axes=(part, *kernel.axes))
    return [_Emitter(RowKernel.of(first), teams, index_dtype(first), gpu).launch(), finish]


def schedule_rows(
    rows: RowKernel, teams: Teams, following: Kernel | None, gpu: GPUSpec
) -> list[Launch | Kernel]:
    """Schedule a row kernel and the kernel after it, if given, whose sums it may begin."""
    emitter = _Emitter(rows, teams, index_dtype(rows.as_map()), gpu)
    is_worthwhile = emitter.per_group >= LEAST_ROWS and not gpu.is_software
    if following and is_worthwhile and sums_columns(following, rows, gpu):
        following = begin_column_sums(emitter.builder, following, emitter.per_group, gpu)
    return [emitter.launch(), *filter(None, [following])]


class _Emitter:
    """Emits a row kernel. If rows are split into parts, their first axis runs over those."""

    def __init__(self, rows: RowKernel, teams: Teams, indices: DType, gpu: GPUSpec) -> None:
        self._rows, self._teams, self._gpu = rows, teams, gpu
        self._along = rows.axes[-1] if teams.is_across else teams.steps[-1]
        self._row_lanes, self._step_lanes = (teams.lanes, 1)[:: 1 if teams.is_across else -1]
        self._count = points(grid.in_vectors(rows.axes, self._row_lanes))
        self._length = points(grid.in_vectors(teams.steps, self._step_lanes))
        threads = grid.group_size(self._count, gpu)
        self.per_group = min(threads // teams.size, power_above(ix.hint(self._count)))
        builder = self.builder = Builder(indices, self.per_group * teams.size)
        if teams.is_across:
            self._member, slot = builder.divmod(builder.thread(), self.per_group)
        else:
            slot, self._member = builder.divmod(builder.thread(), teams.size)
        row = builder.add(builder.mul(builder.task(), self.per_group), slot)
        self._is_inside = grid.below(builder, row, self._count, self.per_group)
        if self._count % self.per_group != 0:
            # A team past the end repeats the last row, so as to meet every barrier.
            row = builder.op("min", row, builder.size(self._count - 1))
        self._position = grid.vector_position(builder, row, rows.axes, self._row_lanes)

    def launch(self) -> Launch:
        builder, rows, teams = self.builder, self._rows, self._teams
        totals: dict[int, Reg] = {}
        for fold in rows.folds:
            for own in self._own_totals(fold, totals):
                own = own if teams.is_across else builder.fold_lanes(fold.op, own)
                totals[len(totals)] = self._combine(fold.op, own)
        with builder.only_if(self._is_inside):
            for point in self._sweep() if rows.step_stores else ():
                point.store(rows.step_stores, totals)
            leads = builder.op("eq", self._member, 0) if teams.size > 1 else builder.true()
            with builder.only_if(leads):
                point = Point(builder, self._position, self._along, self._row_lanes)
                point.store(rows.row_stores, totals)
        is_plain = len(rows.folds) == 1 and not rows.step_stores
        label = f"{'reduce' if is_plain else 'rows'} {' '.join(fold.op for fold in rows.folds)}"
        flops = points(rows.axes[teams.share is not None :] + rows.steps) * len(totals)
        return builder.finish(label, ix.ceil_div(self._count, self.per_group), flops)

    def _own_totals(self, fold: Reduction, totals: dict[int, Reg]) -> list[Reg]:
        builder, teams, dtype = self.builder, self._teams, fold.body.dtype
        bodies = list(totals_of(fold).values())

        def folded(terms: Iterator[list[Reg]]) -> list[Reg]:
            identity = builder.const(identity_of(fold.op, dtype), dtype, teams.lanes)
            own = [builder.variable(identity) for _ in bodies]
            for values in terms:
                for total, term in zip(own, values, strict=True):
                    builder.assign(total, builder.op(fold.op, builder.read(total), term))
            return list(map(builder.read, own))

        def swept(run: Run | None = None) -> list[Reg]:
            return folded(point.values(bodies, totals) for point in self._sweep(run))

        def runs(length: int) -> Iterator[list[Reg]]:
            for start in builder.loop(0, builder.size(self._length), length):
                yield swept((start, length))

        may_grow = teams.share is None and not isinstance(self._length, int)
        rounds = fold.op == "add" and dtype is float32
        return folded(runs(MOST_TERMS * teams.size)) if may_grow and rounds else swept()

    def _sweep(self, run: Run | None = None) -> Iterator[Point]:
        builder, teams = self.builder, self._teams
        if teams.share:
            run = builder.mul(self._position[self._rows.axes[0]], teams.share), teams.share
        is_alone = teams.size == 1 and run is None
        for position in self._nested(teams.steps) if is_alone else self._dealt(run):
            yield Point(builder, self._position | position, self._along, teams.lanes)

    def _nested(self, axes: tuple[Axis, ...]) -> Iterator[Position]:
        axis, inner = axes[0], axes[1:]
        stop = self.builder.size(axis.extent)
        for at in self.builder.loop(0, stop, 1 if inner else self._step_lanes):
            yield from ({axis: at} | rest for rest in (self._nested(inner) if inner else [{}]))

    def _dealt(self, run: Run | None) -> Iterator[Position]:
        builder, teams = self.builder, self._teams
        start: Int = 0
        stop = builder.size(self._length)
        if run:
            start, stop = run[0], builder.op("min", builder.add(*run), stop)
        for step in builder.loop(builder.add(start, self._member), stop, teams.size):
            yield grid.vector_position(builder, step, teams.steps, self._step_lanes)

    def _combine(self, op: str, value: Reg) -> Reg:
        """The fold of `value` over the team, in each of its members."""
        builder, lanes, active = self.builder, value.lanes, self._teams.size
        if active == 1:
            return value
        # Nothing says which threads share a subgroup, so the team must be the whole group.
        is_whole = self.per_group == 1 and lanes == 1
        if self._gpu.has_subgroups and is_whole and op == "add" and value.dtype is float32:
            return builder.group_sum(value)
        # This many neighbours have the same value.
        alike = 1
        while (
            not self._teams.is_across
            and value.dtype is float32
            and alike < min(active, self._gpu.exchange_width)
        ):
            value = builder.op(op, value, builder.exchange(value, alike))
            alike *= 2
        if (active := active // alike) == 1:
            return value
        memory = builder.local(value.dtype, builder.function.threads * lanes)
        apart = lanes * (self.per_group if self._teams.is_across else alike)
        own = builder.mul(builder.thread(), lanes)
        member, within = builder.divmod(self._member, alike)
        first = builder.sub(own, builder.add(builder.mul(member, apart), within))

        def folded(first: Reg, count: int, step: int) -> Reg:
            places = (builder.add(first, number * step) for number in range(count))
            return reduce(partial(builder.op, op), [builder.load(memory, i, lanes) for i in places])

        builder.write(memory, own, value)
        builder.barrier()
        while active > RADIX:
            active //= RADIX
            with builder.when(builder.op("lt", member, active)):
                builder.write(memory, own, folded(own, RADIX, active * apart))
            builder.barrier()
        return folded(first, active, apart)
