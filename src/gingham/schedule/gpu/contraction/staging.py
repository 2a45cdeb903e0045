"""A factor's way from global to local memory, and from there to the threads.

A tile is `size` places of the factor's side by `depth` steps. Past the side's end it repeats the
last places, which reach no stored total; past the last step it holds zeros.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from gingham.graph import index as ix
from gingham.graph.index import Axis
from gingham.graph.kernel import as_stored, as_widened, points
from gingham.loops.builder import Builder, Int
from gingham.loops.floats import widened_bits
from gingham.loops.ir import MemRef, Reg
from gingham.loops.point import Point
from gingham.schedule.gpu import grid
from gingham.schedule.gpu.contraction.factor import Factor
from gingham.schedule.gpu.spec import GPU_LANES, GPUSpec
from gingham.schedule.positions import Position, unflatten

# Spreads a tile's lines over the banks of local memory, and keeps vectors aligned.
PADDING = GPU_LANES


@dataclass(frozen=True)
class Share:
    """A workgroup's share of a factor, and a thread's share of that."""

    position: Position
    first_place: Reg
    first_step: Reg
    size: int
    depth: int
    # A thread multiplies `own` places. They come in runs of `run`, spread evenly over the tile.
    own: int
    run: int
    # Its number among the threads that multiply different places.
    slot: Reg

    @property
    def gap(self) -> int:
        return self.size // (self.own // self.run)


class StepCounter:
    """A thread's position among the steps. It advances by carries, with no division in the loop."""

    def __init__(
        self,
        builder: Builder,
        axes: Sequence[Axis],
        first_step: Reg,
        depth: int,
        offset: Reg,
        lanes: int,
    ) -> None:
        self._builder, self._axes, self._lanes = builder, axes, lanes
        self._offset, self._depth = offset, depth // lanes
        self._counted = grid.in_vectors(axes, lanes)
        start = unflatten(builder, self._number(first_step), self._counted)
        self._digits = [builder.variable(builder.reg(start[axis])) for axis in self._counted]
        self._stride = unflatten(builder, self._depth, self._counted)

    def _number(self, first_step: Reg) -> Reg:
        return self._builder.add(self._builder.divmod(first_step, self._lanes)[0], self._offset)

    def exists(self, first_step: Reg) -> Reg:
        """The condition that the thread has a step in the tile that starts here."""
        count = points(self._counted)
        return grid.below(self._builder, self._number(first_step), count, self._depth)

    def take(self) -> Position:
        """Return the position, or one that exists if it is past the end, and move on by a tile."""
        builder, counted = self._builder, self._counted
        digits, carry = [builder.read(digit) for digit in self._digits], builder.const(0)
        for n, axis in reversed(list(enumerate(counted))):
            moved = builder.add(digits[n], self._stride[axis], carry)
            if n:
                extent = builder.size(axis.extent)
                wraps = builder.op("le", extent, moved)
                moved = builder.op("select", wraps, builder.sub(moved, extent), moved)
                carry = builder.cast(wraps, builder.index_dtype)
            builder.assign(self._digits[n], moved)
        if points(counted) % self._depth != 0:
            digits[0] = builder.op("min", digits[0], builder.size(counted[0].extent - 1))
        digits[-1] = builder.mul(digits[-1], self._lanes)
        return dict(zip(self._axes, digits, strict=True))


def load_in_tile(
    builder: Builder,
    factor: Factor,
    first_place: Reg,
    size: int,
    position: Position,
    number: Int,
    width: int,
    along: Axis,
    lanes: int,
) -> Reg:
    """Load from run `number`, of `width` places, in a tile of `size` places."""
    count = points(grid.in_vectors(factor.side, width))
    flat = builder.add(builder.divmod(first_place, width)[0], number)
    if count % (size // width) != 0:
        flat = builder.op("min", flat, builder.size(count - 1))
    here = position | grid.vector_position(builder, flat, factor.side, width)
    return Point(builder, here, along, lanes).values([as_stored(factor.load)])[0]


class StagedFactor(ABC):
    """All the pieces that one thread fetches are at the same step."""

    steps_together = 1
    _steps: StepCounter

    def __init__(
        self, builder: Builder, factor: Factor, share: Share, lanes: int, memory: MemRef | None
    ) -> None:
        self._builder, self._factor, self._share, self._lanes = builder, factor, share, lanes
        self._memory = memory or builder.local(as_widened(factor.load).dtype, self._count())
        zero = builder.const(0, as_stored(factor.load).dtype, lanes)
        pieces = share.size * share.depth // (lanes * builder.function.threads)
        self._held = [builder.variable(zero) for _ in range(pieces)]
        self._pitch = share.size + PADDING
        self._vectors: dict[Reg, Reg] = {}

    def _count(self) -> int:
        return (self._share.size + PADDING) * self._share.depth

    def fetch(self) -> None:
        """Start the loads of the next tile. Nothing uses them until `share`, so nothing waits."""
        position = self._share.position | self._steps.take()
        for number, held in enumerate(self._held):
            self._builder.assign(held, self._piece(number, position))

    def share(self, first_step: Reg) -> None:
        builder, exists = self._builder, self._steps.exists(first_step)
        for number, held in enumerate(self._held):
            value = widened_bits(builder, builder.read(held), self._factor.load.dtype)
            if exists.op != "const":
                value = builder.op("select", exists, value, builder.const(0, value.dtype))
            self._write(number, value)

    def _load(self, position: Position, place: Int, width: int, along: Axis, lanes: int) -> Reg:
        tile = self._factor, self._share.first_place, self._share.size
        return load_in_tile(self._builder, *tile, position, place, width, along, lanes)

    def steps_at(self, place: Reg) -> list[Reg]:
        indices = (self._builder.add(place, n * self._pitch) for n in range(self._share.depth))
        return [self._builder.load(self._memory, index) for index in indices]

    def _read(self, index: Reg, lanes: int, lane: int) -> Reg:
        if index not in self._vectors:
            self._vectors[index] = self._builder.load(self._memory, index, lanes)
        return self._builder.extract(self._vectors[index], lane)

    def element(self, step: int, own: int) -> Reg:
        """The factor at a step of the tile, and one of the thread's own places."""
        builder, share = self._builder, self._share
        run, within = divmod(own, share.run)
        index = builder.add(
            builder.mul(share.slot, share.run), step * self._pitch + run * share.gap
        )
        return self._read(index, share.run, within)

    @abstractmethod
    def _piece(self, number: int, position: Position) -> Reg: ...

    @abstractmethod
    def _write(self, number: int, piece: Reg) -> None: ...


class _BySide(StagedFactor):
    """A piece is some neighbouring places, which are loaded together if they can be."""

    def __init__(
        self,
        builder: Builder,
        factor: Factor,
        steps: Sequence[Axis],
        share: Share,
        memory: MemRef | None,
    ) -> None:
        threads, is_dense = builder.function.threads, factor.is_contiguous_along(factor.side)
        super().__init__(
            builder, factor, share, min(GPU_LANES, share.size * share.depth // threads), memory
        )
        self._width = grid.dividing_lanes(factor.side[-1].extent, self._lanes) if is_dense else 1
        per_step = threads // share.depth
        # Neighbouring threads go the way that the factor is contiguous.
        if factor.is_contiguous_along(steps) and not is_dense:
            first, self._step = builder.divmod(builder.thread(), share.depth)
        else:
            self._step, first = builder.divmod(builder.thread(), per_step)
        self._steps = StepCounter(builder, steps, share.first_step, share.depth, self._step, 1)
        self._places = [builder.add(first, n * per_step) for n in range(len(self._held))]

    def _piece(self, number: int, position: Position) -> Reg:
        builder, width, along = self._builder, self._width, self._factor.side[-1]
        count = self._lanes // width
        first = builder.mul(self._places[number], count)
        parts = [
            self._load(position, builder.add(first, n), width, along, width) for n in range(count)
        ]
        if count == 1:
            return parts[0]
        return builder.vector([builder.extract(part, n) for part in parts for n in range(width)])

    def _write(self, number: int, piece: Reg) -> None:
        builder = self._builder
        line, place = builder.mul(self._step, self._pitch), self._places[number]
        builder.write(self._memory, builder.add(line, builder.mul(place, self._lanes)), piece)


class _BySteps(StagedFactor):
    """A piece is four steps at one place. It is transposed as it is written."""

    def __init__(
        self,
        builder: Builder,
        factor: Factor,
        steps: Sequence[Axis],
        share: Share,
        memory: MemRef | None,
    ) -> None:
        super().__init__(builder, factor, share, GPU_LANES, memory)
        per_line = share.depth // GPU_LANES
        first, vector = builder.divmod(builder.thread(), per_line)
        self._steps = StepCounter(builder, steps, share.first_step, share.depth, vector, GPU_LANES)
        self._along, self._step = steps[-1], builder.mul(vector, GPU_LANES)
        apart = builder.function.threads // per_line
        self._lines = [builder.add(first, n * apart) for n in range(len(self._held))]

    def _piece(self, number: int, position: Position) -> Reg:
        return self._load(position, self._lines[number], 1, self._along, GPU_LANES)

    def _write(self, number: int, piece: Reg) -> None:
        builder = self._builder
        at = builder.add(builder.mul(self._step, self._pitch), self._lines[number])
        for lane in range(GPU_LANES):
            builder.write(
                self._memory, builder.add(at, lane * self._pitch), builder.extract(piece, lane)
            )


class StepsInnermost(_BySteps):
    """The tile keeps its steps innermost, for a target that cannot write one lane of a vector.

    That takes about 20 more registers. The first places of all runs come first, then the second
    ones, so that neighbouring threads read neighbouring lines, which are in different banks.
    """

    steps_together = GPU_LANES

    def _count(self) -> int:
        return self._share.size * (self._share.depth + PADDING)

    def _index(self, line: Int, step: Int) -> Reg:
        return self._builder.add(self._builder.mul(line, self._share.depth + PADDING), step)

    def _piece(self, number: int, position: Position) -> Reg:
        builder, share = self._builder, self._share
        within, run = builder.divmod(self._lines[number], share.size // share.run)
        place = builder.add(builder.mul(run, share.run), within)
        return self._load(position, place, 1, self._along, GPU_LANES)

    def _write(self, number: int, piece: Reg) -> None:
        self._builder.write(self._memory, self._index(self._lines[number], self._step), piece)

    def element(self, step: int, own: int) -> Reg:
        share, lane = self._share, step % GPU_LANES
        run, within = divmod(own, share.run)
        further = (within * share.size + run * share.gap) // share.run * (share.depth + PADDING)
        return self._read(self._index(share.slot, further + step - lane), GPU_LANES, lane)

    def steps_at(self, place: Reg) -> list[Reg]:
        builder, share = self._builder, self._share
        run, within = builder.divmod(place, share.run)
        line = builder.add(builder.mul(within, share.size // share.run), run)
        indices = (self._index(line, step) for step in range(0, share.depth, GPU_LANES))
        vectors = [builder.load(self._memory, index, GPU_LANES) for index in indices]
        return [builder.extract(vector, lane) for vector in vectors for lane in range(GPU_LANES)]


def staged_count(size: int, depth: int) -> int:
    """The elements of local memory that hold a tile, whichever way it lies."""
    return size * depth + PADDING * max(size, depth)


def staged(
    builder: Builder,
    factor: Factor,
    steps: tuple[Axis, ...],
    share: Share,
    gpu: GPUSpec,
    memory: MemRef | None = None,
) -> StagedFactor:
    """The way that suits the factor's layout. Without `memory`, it gets local memory of its own."""
    factor, steps = factor.merged(steps)
    side = factor.side
    is_dense = factor.is_contiguous_along(side) and ix.hint(side[-1].extent) >= GPU_LANES
    has_vectors = factor.is_contiguous_along(steps) and steps[-1].extent % GPU_LANES == 0
    fills_vectors = share.size * share.depth >= GPU_LANES * builder.function.threads
    if is_dense or not (has_vectors and fills_vectors):
        return _BySide(builder, factor, steps, share, memory)
    return (_BySteps if gpu.writes_lanes else StepsInnermost)(builder, factor, steps, share, memory)
