"""A stable sort of integer keys, lowest digit first. It needs no atomic and no barrier.

Each thread counts the digits of its own chunk of keys. A scan of all the counts then tells it where
each of them goes.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeAlias

from gingham.graph import index as ix
from gingham.graph.dtypes import index32
from gingham.graph.index import Index
from gingham.graph.kernel import Buffer
from gingham.loops.builder import Builder
from gingham.loops.ir import Launch, Reg
from gingham.schedule.gpu import grid
from gingham.schedule.gpu.spec import GPUSpec

CHUNK = 128
# A group's counters then take 8 KiB of local memory.
DIGIT_BITS = 5
DIGITS = 1 << DIGIT_BITS
THREADS = 64
# A step waits for memory, which takes as long as this many multiply-adds.
STEP_COST = 64

# Gives the key at a place, and the place that it had at first.
Reader: TypeAlias = Callable[[Builder, Reg], tuple[Reg, Reg]]


@dataclass(frozen=True)
class Sorted:
    keys: Buffer
    places: Buffer

    def read(self, builder: Builder, at: Reg) -> tuple[Reg, Reg]:
        key, place = (builder.load(builder.buffer(x), at) for x in (self.keys, self.places))
        return key, place


class Chunks:
    """A launch with a thread for each chunk of `count` elements, and for each of `items`."""

    def __init__(self, count: Index, gpu: GPUSpec, items: Index = 1) -> None:
        self._count, self._items, self.chunks = count, items, ix.ceil_div(count, CHUNK)
        builder = self.builder = Builder(index32, 1 if gpu.is_cpu else min(THREADS, gpu.threads))
        self.number, self.item = builder.divmod(grid.global_thread(builder), builder.size(items))
        self.start = builder.mul(self.number, CHUNK)
        self.stop = builder.op("min", builder.add(self.start, CHUNK), builder.size(count))
        self.exists = builder.op("lt", self.number, builder.size(self.chunks))

    def finish(self, label: str) -> Launch:
        tasks = ix.ceil_div(self.chunks * self._items, self.builder.function.threads)
        return self.builder.finish(label, tasks, self._count * self._items * STEP_COST)


class _Pass(Chunks):
    """A pass over the keys, in which each thread has a counter for each digit."""

    def __init__(self, count: Index, gpu: GPUSpec) -> None:
        super().__init__(count, gpu)
        self.counters = self.builder.local(index32, DIGITS * self.builder.function.threads)

    def _counter(self, digit: Reg) -> Reg:
        builder = self.builder
        return builder.add(builder.mul(digit, builder.function.threads), builder.thread())

    def each_counter(self) -> Iterator[tuple[Reg, Reg]]:
        """Its index in local memory, and among the counts of all threads."""
        builder = self.builder
        for digit in builder.loop(0, DIGITS):
            first = builder.mul(digit, builder.size(self.chunks))
            yield self._counter(digit), builder.add(first, self.number)

    def count(self, key: Reg, shift: int) -> Reg:
        """Count the key's digit, and return the count before it."""
        builder = self.builder
        counter = self._counter(builder.op("and", builder.op("shr", key, shift), DIGITS - 1))
        before = builder.load(self.counters, counter)
        builder.write(self.counters, counter, builder.add(before, 1))
        return before


def radix_sort(
    read: Reader, count: Index, bound: Index, gpu: GPUSpec
) -> tuple[list[Launch], Sorted]:
    """Sort `count` keys that lie below `bound`."""
    launches, shift = [], 0
    while True:
        counts = Buffer(index32, DIGITS * ix.ceil_div(count, CHUNK))
        result = Sorted(Buffer(index32, count), Buffer(index32, count))
        scans, levels = _scanned(counts, gpu)
        launches += [_counted(read, count, shift, counts, gpu), *scans]
        launches.append(_moved(read, shift, levels, result, gpu))
        read, shift = result.read, shift + DIGIT_BITS
        if bound <= 1 << shift:
            return launches, result


def _counted(read: Reader, count: Index, shift: int, counts: Buffer, gpu: GPUSpec) -> Launch:
    own = _Pass(count, gpu)
    builder = own.builder
    with builder.only_if(own.exists):
        for counter, _ in own.each_counter():
            builder.write(own.counters, counter, builder.const(0))
        for at in builder.loop(own.start, own.stop):
            own.count(read(builder, at)[0], shift)
        for counter, place in own.each_counter():
            builder.write(builder.buffer(counts), place, builder.load(own.counters, counter))
    return own.finish("sort count")


def _scanned(counts: Buffer, gpu: GPUSpec) -> tuple[list[Launch], list[Buffer]]:
    """Replace each count by the sum before it in its chunk, and the chunks' totals likewise."""
    own, is_last = Chunks(counts.numel, gpu), counts.numel <= CHUNK
    builder, totals = own.builder, Buffer(index32, own.chunks)
    with builder.only_if(own.exists):
        total = builder.variable(builder.const(0))
        for at in builder.loop(own.start, own.stop):
            count, before = builder.load(builder.buffer(counts), at), builder.read(total)
            builder.write(builder.buffer(counts), at, before)
            builder.assign(total, builder.add(before, count))
        if not is_last:
            builder.write(builder.buffer(totals), own.number, builder.read(total))
    launches, levels = ([], []) if is_last else _scanned(totals, gpu)
    return [own.finish("sort scan"), *launches], [counts, *levels]


def _moved(read: Reader, shift: int, levels: list[Buffer], result: Sorted, gpu: GPUSpec) -> Launch:
    own = _Pass(result.keys.numel, gpu)
    builder = own.builder
    with builder.only_if(own.exists):
        for counter, place in own.each_counter():
            before = (
                builder.load(builder.buffer(level), builder.divmod(place, CHUNK**n)[0])
                for n, level in enumerate(levels)
            )
            builder.write(own.counters, counter, builder.add(*before))
        for at in builder.loop(own.start, own.stop):
            key, place = read(builder, at)
            target = own.count(key, shift)
            builder.write(builder.buffer(result.keys), target, key)
            builder.write(builder.buffer(result.places), target, place)
    return own.finish("sort move")
