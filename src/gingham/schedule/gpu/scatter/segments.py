"""A scatter with many indices: sort them by target, and fold each run of equal ones.

A thread folds the runs of one chunk. Its last run may go on in the next chunk, so that total is
carried to a shorter list, which is folded in the same way. No pattern of indices is slow.
"""

from collections.abc import Callable
from dataclasses import replace

from gingham.graph import expr as ex
from gingham.graph import index as ix
from gingham.graph.dtypes import index32
from gingham.graph.index import Axis
from gingham.graph.kernel import Buffer, Kernel, points
from gingham.loops.builder import Builder
from gingham.loops.ir import Launch, Reg
from gingham.loops.point import Point
from gingham.schedule.gpu import grid
from gingham.schedule.gpu.scatter.owners import free_axes
from gingham.schedule.gpu.scatter.radix_sort import CHUNK, Chunks, radix_sort
from gingham.schedule.gpu.spec import GPUSpec
from gingham.schedule.positions import Position, unflatten

# Gives the thread's value at a place in a sorted list.
_Values = Callable[[Chunks, Reg], Reg]


class SortedScatter:
    def __init__(self, kernel: Kernel, gpu: GPUSpec) -> None:
        (store,), self._gpu = kernel.stores, gpu
        (address,), self._value = store.indices, store.value
        # A whole row moves with one index. Only the other axes are sorted.
        self._row = [a for a in free_axes(kernel) if ix.stride_along(address, a) is not None]
        self._keyed = [axis for axis in kernel.axes if axis not in self._row]
        start = ix.substitute(address, dict.fromkeys(self._row, 0))
        unit = points(self._row) if start % points(self._row) == 0 else 1
        self._key, self._key_axis = (
            start // unit,
            Axis("key", ix.ceil_div(store.target.numel, unit)),
        )
        place = self._key_axis.index * unit + address - start
        self._store = replace(store, indices=(place,), value=ex.node("total", store.value.dtype))
        self._along, self._lanes = self._row[-1] if self._row else None, 1
        if self._along and ix.stride_along(address, self._along) == 1:
            self._lanes = grid.dividing_lanes(self._along.extent, gpu.lanes)
        self._items = points(grid.in_vectors(self._row, self._lanes))

    def launches(self) -> list[Launch]:
        def key_at(builder: Builder, at: Reg) -> tuple[Reg, Reg]:
            return Point(builder, unflatten(builder, at, self._keyed)).index(self._key), at

        launches, found = radix_sort(key_at, points(self._keyed), self._key_axis.extent, self._gpu)

        def value_at(own: Chunks, at: Reg) -> Reg:
            place = own.builder.load(own.builder.buffer(found.places), at)
            position = unflatten(own.builder, place, self._keyed)
            return self._point(own, position).values([self._value])[0]

        finish = self._folded if self._store.combine else self._last_of_each
        return launches + finish(found.keys, value_at)

    def _point(self, own: Chunks, position: Position) -> Point:
        row = grid.vector_position(own.builder, own.item, self._row, self._lanes)
        return Point(own.builder, position | row, self._along, self._lanes)

    def _apply(self, own: Chunks, key: Reg, value: Reg) -> None:
        self._point(own, {self._key_axis: key}).store((self._store,), value)

    def _last_of_each(self, keys: Buffer, value_at: _Values) -> list[Launch]:
        own = Chunks(keys.numel, self._gpu, self._items)
        builder = own.builder
        memory, last = builder.buffer(keys), builder.size(keys.numel - 1)
        with builder.only_if(own.exists):
            for at in builder.loop(own.start, own.stop):
                key = builder.load(memory, at)
                following = builder.load(memory, builder.op("min", builder.add(at, 1), last))
                ends = builder.op("ne", key, following), builder.op("eq", at, last)
                with builder.only_if(builder.op("or", *ends)):
                    self._apply(own, key, value_at(own, at))
        return [own.finish("scatter sorted")]

    def _folded(self, keys: Buffer, value_at: _Values) -> list[Launch]:
        own, combine = Chunks(keys.numel, self._gpu, self._items), self._store.combine
        builder, is_last = own.builder, keys.numel <= CHUNK
        carried = Buffer(self._value.dtype, own.chunks * self._items * self._lanes)
        carried_keys = Buffer(index32, own.chunks)
        assert combine

        def carry_index(own: Chunks, at: Reg) -> Reg:
            first = own.builder.mul(at, own.builder.size(self._items))
            return own.builder.mul(own.builder.add(first, own.item), self._lanes)

        def carry_at(own: Chunks, at: Reg) -> Reg:
            return own.builder.load(own.builder.buffer(carried), carry_index(own, at), self._lanes)

        with builder.only_if(own.exists):
            run = builder.variable(builder.load(builder.buffer(keys), own.start))
            total = builder.variable(value_at(own, own.start))
            for at in builder.loop(builder.add(own.start, 1), own.stop):
                key, value = builder.load(builder.buffer(keys), at), value_at(own, at)
                earlier, so_far = builder.read(run), builder.read(total)
                is_new = builder.op("ne", key, earlier)
                with builder.only_if(is_new):
                    self._apply(own, earlier, so_far)
                joined = builder.op(combine, so_far, value)
                builder.assign(total, builder.op("select", is_new, value, joined))
                builder.assign(run, key)
            if is_last:
                self._apply(own, builder.read(run), builder.read(total))
            else:
                builder.write(
                    builder.buffer(carried), carry_index(own, own.number), builder.read(total)
                )
                with builder.only_if(builder.op("eq", own.item, 0)):
                    builder.write(builder.buffer(carried_keys), own.number, builder.read(run))
        rest = [] if is_last else self._folded(carried_keys, carry_at)
        return [own.finish("scatter sorted"), *rest]
