"""A factor's way to local memory for a matrix unit: in 16 bits, with its steps innermost.

A thread brings blocks of four places by four steps. It loads them along whichever of the two is
contiguous, and turns them in its registers.
"""

from gingham.graph.dtypes import int16, int32
from gingham.graph.index import Axis
from gingham.loops.builder import Int
from gingham.loops.floats import widened_bits
from gingham.loops.ir import MemRef, Reg
from gingham.schedule.gpu import grid
from gingham.schedule.gpu.contraction.factor import Factor
from gingham.schedule.gpu.contraction.product import Workgroup
from gingham.schedule.gpu.contraction.staging import StepCounter, load_in_tile
from gingham.schedule.gpu.matrix_unit import MatrixUnit
from gingham.schedule.positions import Position

DEPTH = 32
BLOCK = 4


def pitch_of(unit: MatrixUnit) -> int:
    """How many words apart a tile's lines are."""
    return DEPTH // 2 + unit.padding


def load_shape(factor: Factor, steps: tuple[Axis, ...]) -> tuple[int, int]:
    """How many places, and how many steps, one load can take. One of the two is 1."""
    factor, steps = factor.merged(steps)
    length = grid.dividing_lanes(steps[-1].extent, BLOCK)
    if length > 1 and factor.is_contiguous_along(steps):
        return 1, length
    width = grid.dividing_lanes(factor.side[-1].extent, BLOCK)
    return (width if factor.is_contiguous_along(factor.side) else 1), 1


def registers_for(factor: Factor, steps: tuple[Axis, ...], elements: int) -> int:
    """What a thread needs to count steps and hold its elements. A lone half takes one."""
    _, merged = factor.merged(steps)
    counters = BLOCK // grid.dividing_lanes(merged[-1].extent, BLOCK)
    return counters * len(merged) + elements // min(max(load_shape(factor, steps)), 2)


class HalfTile:
    def __init__(
        self,
        group: Workgroup,
        factor: Factor,
        memory: MemRef,
        pitch: int,
        first_place: Reg,
        first_line: int,
        size: int,
    ) -> None:
        builder = self._builder = group.builder
        self._factor, steps = factor.merged(group.steps)
        self._group, self._memory, self._pitch, self._steps = group, memory, pitch, steps
        self._first_place, self._first_line, self._size = first_place, first_line, size
        place, self._step = builder.divmod(builder.thread(), DEPTH // BLOCK)
        apart = builder.function.threads // (DEPTH // BLOCK)
        # Where each of the thread's blocks begins, counted in blocks.
        self._places = [builder.add(place, n) for n in range(0, size // BLOCK, apart)]
        # One counter serves a block's steps if they never straddle two rows of an image.
        self._run = grid.dividing_lanes(steps[-1].extent, BLOCK)
        count = BLOCK // self._run
        offsets = (builder.add(builder.mul(self._step, count), n) for n in range(count))
        self._counters = [
            StepCounter(builder, steps, group.start, DEPTH, offset, self._run) for offset in offsets
        ]
        self._width, self._length = load_shape(factor, group.steps)
        # Each load's first place and step in its block.
        self._loads = [
            (place, step)
            for place in range(0, BLOCK, self._width)
            for step in range(0, BLOCK, self._length)
        ]
        zero = builder.const(0, int16, self._width * self._length)
        self._held = [[builder.variable(zero) for _ in self._loads] for _ in self._places]

    def fetch(self) -> None:
        """Start the loads of the next tile. Nothing uses them until `share`, so nothing waits."""
        builder, last = self._builder, self._steps[-1]
        positions = [self._group.position | counter.take() for counter in self._counters]
        for block, held in zip(self._places, self._held, strict=True):
            for (place, step), variable in zip(self._loads, held, strict=True):
                position = positions[step // self._run]
                position = position | {last: builder.add(position[last], step % self._run)}
                number = builder.add(builder.mul(block, BLOCK // self._width), place // self._width)
                along = last if self._length > 1 else self._factor.side[-1]
                builder.assign(variable, self._load(position, number, along, variable.lanes))

    def _load(self, position: Position, number: Int, along: Axis, lanes: int) -> Reg:
        tile = self._factor, self._first_place, self._size
        return load_in_tile(self._builder, *tile, position, number, self._width, along, lanes)

    def share(self, first_step: Reg) -> None:
        builder = self._builder
        exist = [counter.exists(first_step) for counter in self._counters]
        for block, held in zip(self._places, self._held, strict=True):
            elements = {}
            for (place, step), variable in zip(self._loads, held, strict=True):
                bits, exists = builder.read(variable), exist[step // self._run]
                if exists.op != "const":
                    bits = builder.op("select", exists, bits, builder.const(0, int16))
                for lane in range(bits.lanes):
                    at = (place + lane, step) if self._width > 1 else (place, step + lane)
                    elements[at] = builder.extract(bits, lane)
            for place in range(BLOCK):
                halves = builder.vector([elements[place, step] for step in range(BLOCK)])
                line = builder.add(builder.mul(block, BLOCK), self._first_line + place)
                index = builder.add(builder.mul(line, self._pitch), builder.mul(self._step, 2))
                builder.write(self._memory, index, builder.repacked(halves, int32))

    def steps_at(self, place: Reg) -> list[Reg]:
        builder = self._builder
        line = builder.mul(builder.add(place, self._first_line), self._pitch)
        words = (
            builder.load(self._memory, builder.add(line, n), 2) for n in range(0, DEPTH // 2, 2)
        )
        half = self._factor.load.dtype
        vectors = [widened_bits(builder, builder.repacked(pair, int16), half) for pair in words]
        return [builder.extract(vector, lane) for vector in vectors for lane in range(BLOCK)]
