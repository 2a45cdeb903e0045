"""A kernel's memory as WGSL arrays of cells: one element, four in a vector, or whole words of
smaller ones.

An array that is too large for one binding has one for each page, behind the same functions.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gingham.graph.dtypes import boolean
from gingham.loops.ir import MemRef
from gingham.targets.webgpu.scalars import Scalars

QUAD = 4
# The largest cell. A binding's size is a multiple of it.
CELL_BYTES = 16


class Access(NamedTuple):
    is_write: bool
    # It is of whole runs of this many elements, 1, 2 or 4, each from a multiple of that.
    width: int


class CellArray:
    def __init__(self, memory: MemRef, accesses: set[Access], scalars: Scalars) -> None:
        self._memory, dtype = memory, memory.dtype
        # Writing a part of a cell would race with the threads that write the rest.
        narrowest = min((access.width for access in accesses if access.is_write), default=QUAD)
        self._is_subword = dtype.size < 4 and memory.position is not None
        self._element = "i32" if dtype is boolean else scalars.type(dtype)
        has_quads = narrowest == QUAD and any(access.width == QUAD for access in accesses)
        if self._is_subword and dtype.size == 2 and has_quads:
            self._per_cell, self._cell = QUAD, "vec2u"
        elif self._is_subword:
            self._per_cell, self._cell = 4 // dtype.size, "u32"
        elif dtype.size == 4 and has_quads:
            self._per_cell, self._cell = QUAD, f"vec4<{self._element}>"
        else:
            self._per_cell, self._cell = 1, self._element
        self._is_written = any(access.is_write for access in accesses)
        self._is_atomic = self._is_subword and narrowest < self._per_cell

    def declarations(
        self, bindings: Iterator[int], pages: int, page_bytes: int, is_constant: bool
    ) -> Iterator[str]:
        memory, cell = self._memory, self._cell
        stored = "atomic<u32>" if self._is_atomic else cell
        if memory.position is None:
            yield f"var<workgroup> {memory}_0: array<{cell}, {-(-memory.count // self._per_cell)}>;"
        for page in range(pages if memory.position is not None else 0):
            # One buffer may not be bound both for reading only and for writing, and arenas are.
            access = "read" if is_constant else "read_write"
            variable = f"var<storage, {access}> {memory}_{page}: array<{stored}>"
            yield f"@group(0) @binding({next(bindings)}) {variable};"
        cells = page_bytes // (memory.dtype.size * self._per_cell)

        def routine(head: str, action: str) -> str:
            if pages == 1:
                return f"fn {head} {{ {action.format(f'{memory}_0[at]')} }}"
            cases = (
                f"case {f'{page}u' if page else 'default'} "
                f"{{ {action.format(f'{memory}_{page}[at % {cells}u]')} }}"
                for page in range(pages)
            )
            return f"fn {head} {{ switch at / {cells}u {{ {' '.join(cases)} }} }}"

        read = "return atomicLoad(&{});" if self._is_atomic else "return {};"
        yield routine(f"read_{memory}(at: u32) -> {cell}", read)
        if self._is_atomic:
            action = "atomicAnd(&{0}, ~mask); atomicOr(&{0}, bits & mask);"
            yield routine(f"patch_{memory}(at: u32, mask: u32, bits: u32)", action)
        elif self._is_written:
            yield routine(f"write_{memory}(at: u32, cell: {cell})", "{} = cell;")

    def read(self, name: str, at: str, lanes: int, width: int) -> tuple[list[str], list[str]]:
        """The statements that fetch cells, and each lane's value."""
        memory, count = self._memory, self._per_cell
        places = [f"({at} + {lane}u)" if lane else at for lane in range(lanes)]
        if count == 1:
            return [], [self._loaded(f"read_{memory}({place})") for place in places]
        run = count if width % count == 0 else 1
        names = [f"{name}_cell{lane // run}" for lane in range(lanes)]
        starts = zip(names[::run], places[::run], strict=True)
        fetches = [f"let {cell} = read_{memory}({place} / {count}u);" for cell, place in starts]
        numbers = [f"{n % run}u" if run > 1 else f"({places[n]} % {count}u)" for n in range(lanes)]
        return fetches, list(map(self._part, names, numbers))

    def _part(self, cell: str, number: str) -> str:
        if not self._is_subword:
            return f"{cell}[{number}]"
        if self._cell != "u32":
            cell, number = f"select({cell}.y, {cell}.x, {number} < 2u)", f"({number} % 2u)"
        dtype = self._memory.dtype
        bits = 8 * dtype.size
        if dtype.kind == "signed":
            return f"i32({cell} << ({32 - bits}u - {number} * {bits}u)) >> {32 - bits}u"
        return self._loaded(f"i32(({cell} >> ({number} * {bits}u)) & 255u)")

    def _loaded(self, text: str) -> str:
        return f"{text} != 0" if self._memory.dtype is boolean else text

    def write(self, at: str, values: Sequence[str]) -> list[str]:
        memory, count = self._memory, self._per_cell
        places = [f"({at} + {lane}u)" if lane else at for lane in range(len(values))]
        pairs, bits = zip(places, values, strict=True), 8 * memory.dtype.size
        if self._is_atomic:
            return [
                f"{{ let shift = {place} % {count}u * {bits}u; patch_{memory}("
                f"{place} / {count}u, {2**bits - 1}u << shift, u32({value}) << shift); }}"
                for place, value in pairs
            ]
        return [
            f"write_{memory}({places[n]} / {count}u, {self._joined(values[n : n + count])});"
            for n in range(0, len(values), count)
        ]

    def _joined(self, values: Sequence[str]) -> str:
        if self._is_subword:
            bits = 8 * self._memory.dtype.size
            parts = [
                f"((u32({v}) & {2**bits - 1}u) << {n * bits % 32}u)" for n, v in enumerate(values)
            ]
            values = [
                " | ".join(parts[n : n + 32 // bits]) for n in range(0, len(parts), 32 // bits)
            ]
        return f"{self._cell}({', '.join(values)})"
