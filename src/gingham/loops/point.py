"""Emit a kernel's expressions at one point of its loops."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from typing import TypeAlias

from gingham.graph import expr as ex
from gingham.graph import index as ix
from gingham.graph.dtypes import DType, int64
from gingham.graph.expr import Expr
from gingham.graph.index import Atom, Axis, Index
from gingham.graph.kernel import Buffer, Store
from gingham.loops.builder import Builder, Int
from gingham.loops.ir import Reg

# The result of a kernel's reduction, or of each by its number.
Totals: TypeAlias = Reg | Mapping[int, Reg] | Sequence[Reg]


class Point:
    """A position on every axis. With `along`, it stands for `lanes` neighbours on that axis."""

    def __init__(
        self,
        builder: Builder,
        position: Mapping[Axis, Int],
        along: Axis | None = None,
        lanes: int = 1,
    ) -> None:
        self._builder = builder
        self._position = position
        self._along = along if lanes > 1 else None
        self.lanes = lanes

    def index(self, index: Index) -> Reg:
        """The index at the first lane."""
        builder = self._builder
        terms = []
        for monomial, factor in ix.terms_of(index):
            term = builder.const(factor)
            for reg in sorted(map(self._atom, monomial), key=lambda reg: reg.depth):
                term = builder.mul(reg, term)
            terms.append(term)
        return builder.add(*terms)

    def _atom(self, atom: Atom) -> Reg:
        builder = self._builder
        if isinstance(atom, Axis):
            return builder.reg(self._position[atom])
        if ix.is_size(atom.index):
            return builder.size(atom.index)
        if isinstance(atom, ix.Lookup):
            assert isinstance(atom.source, Buffer)
            found = builder.load_operand(builder.buffer(atom.source), self.index(atom.operands[0]))
            # Clamp before narrowing, so that a huge index cannot wrap into range.
            wide = int64 if found.dtype is int64 else builder.index_dtype
            last = builder.cast(builder.size(atom.extent - 1), wide)
            clamped = builder.op("max", builder.op("min", builder.cast(found, wide), last), 0)
            return builder.cast(clamped, builder.index_dtype)
        assert isinstance(atom, ix.BinaryAtom)
        left, right = map(self.index, atom.operands)
        if atom.function in ("min", "max"):
            return builder.op(atom.function, left, right)
        if ix.is_nonnegative(atom.operands[0]):
            quotient, remainder = builder.divmod(left, right)
        else:
            below_zero = builder.op("lt", builder.op("rem", left, right), 0)
            correction = builder.cast(below_zero, builder.index_dtype)
            quotient = builder.sub(builder.op("div", left, right), correction)
            remainder = builder.sub(left, builder.mul(quotient, right))
        return quotient if atom.function == "div" else remainder

    def _stride(self, index: Index) -> Index | None:
        return 0 if self._along is None else ix.stride_along(index, self._along)

    def _each_lane(self, index: Index) -> list[Reg]:
        builder, along = self._builder, self._along
        assert along
        stride = self._stride(index)
        if stride is not None:
            first, step = self.index(index), self.index(stride)
            return [builder.add(first, builder.mul(step, lane)) for lane in range(self.lanes)]
        starts = (builder.add(self._position[along], lane) for lane in range(self.lanes))
        return [Point(builder, {**self._position, along: at}).index(index) for at in starts]

    def _index_value(self, index: Index, dtype: DType) -> Reg:
        builder, stride = self._builder, self._stride(index)
        if stride is None:
            return builder.cast(builder.vector(self._each_lane(index)), dtype)
        first = builder.cast(self.index(index), dtype)
        if stride == 0:
            return first
        ramp = builder.vector([builder.const(lane, dtype) for lane in range(self.lanes)])
        steps = builder.op("mul", ramp, builder.cast(self.index(stride), dtype))
        return builder.op("add", first, steps)

    def load(self, buffer: Buffer, address: Index) -> Reg:
        builder, stride = self._builder, self._stride(address)
        memory = builder.buffer(buffer)
        if stride in (0, 1):
            return builder.load_operand(memory, self.index(address), self.lanes if stride else 1)
        if stride == 2 and builder.index_dtype is int64 and self.lanes > 4 and self.lanes % 2 == 0:
            # Two vectors that end where the last lane does, so that nothing is read past it.
            first = self.index(address)
            halves = (builder.add(first, n) for n in (0, self.lanes - 1))
            low, high = (builder.load_operand(memory, at, self.lanes) for at in halves)
            picks = [2 * lane + (2 * lane >= self.lanes) for lane in range(self.lanes)]
            return builder.shuffle(low, high, picks)
        return builder.vector([builder.load_operand(memory, at) for at in self._each_lane(address)])

    def values(self, roots: Iterable[Expr], totals: Totals | None = None) -> list[Reg]:
        """Each expression at every lane. What is the same for all lanes is computed once."""
        builder, roots = self._builder, list(roots)
        regs: dict[Expr, Reg] = {}
        for expr in ex.walk(roots):
            args = [regs[arg] for arg in expr.args]
            match expr.op:
                case "const":
                    regs[expr] = builder.const(expr.attr, expr.dtype)
                case "scalar":
                    regs[expr] = builder.scalar(expr)
                case "formula":
                    regs[expr] = builder.scalar(expr.attr)
                case "index":
                    regs[expr] = self._index_value(expr.attr, expr.dtype)
                case "load":
                    regs[expr] = self.load(expr.attr[0], expr.attr[1][0])
                case "total":
                    assert totals
                    regs[expr] = totals if isinstance(totals, Reg) else totals[expr.attr]
                case "cast" | "bitcast" | "from_float16" | "to_float16":
                    regs[expr] = builder.cast(args[0], expr.dtype, expr.op)
                case op:
                    regs[expr] = builder.op(op, *args)
        return [builder.splat(regs[root], self.lanes) for root in roots]

    def store(self, stores: tuple[Store, ...], totals: Totals | None = None) -> None:
        builder = self._builder
        gate = next((store.gate for store in stores if store.gate), None)
        with builder.when(builder.op("eq", self.load(gate, 0), 0)) if gate else nullcontext():
            self._store(stores, totals)

    def _store(self, stores: tuple[Store, ...], totals: Totals | None) -> None:
        """Compute every value before the first write, since a target may also be an operand."""
        values = self.values((store.value for store in stores), totals)
        for store, value in zip(stores, values, strict=True):
            (address,) = store.indices
            if self._along is None or self._stride(address) == 1:
                self._write(store, self.index(address), value)
            else:
                for lane, at in enumerate(self._each_lane(address)):
                    self._write(store, at, self._builder.extract(value, lane))

    def _write(self, store: Store, index: Reg, value: Reg) -> None:
        builder = self._builder
        memory = builder.buffer(store.target)
        if store.combine:
            value = builder.op(store.combine, builder.load(memory, index, value.lanes), value)
        builder.write(memory, index, value)
