"""Builds loop IR. Pure instructions are shared, and placed in the outermost loop that allows it.

That leaves a target's compiler nothing to do but select instructions, which keeps it quick.
"""

import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial, reduce
from typing import Any, TypeAlias

from gingham.graph.dtypes import DType, boolean, int64
from gingham.graph.expr import COMPARISONS, ON_BOOLEANS, Expr
from gingham.graph.index import Index
from gingham.graph.kernel import Buffer
from gingham.loops import ir
from gingham.loops.ir import MemRef, Reg, Variable

Int: TypeAlias = Reg | int

LOCAL_ALIGNMENT = 64
_FOLDS: dict[str, Callable[[int, int], int]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "min": min,
    "max": max,
}


def constant_of(value: Int) -> int | None:
    if isinstance(value, int):
        return value
    return int(value.attr) if value.op == "const" and not value.dtype.is_float else None


class Builder:
    def __init__(self, index_dtype: DType = int64, threads: int = 1) -> None:
        self.index_dtype = index_dtype
        self.function = ir.Function(threads=threads)
        self._blocks: list[list[ir.Statement]] = [self.function.body]
        self._known: list[dict[object, Reg]] = [{}]
        self._numbers = itertools.count()
        self._arguments: dict[ir.Argument, int] = {}
        self._memories: dict[Buffer, MemRef] = {}
        self._written: set[MemRef] = set()
        # The depth of the innermost branch that loads may not leave.
        self._fence = 0
        self._thread: Reg | None = None

    def finish(self, label: str, tasks: Index, flops: Index) -> ir.Launch:
        written = tuple(b for b, memory in self._memories.items() if memory in self._written)
        return ir.Launch(label, self.function, tuple(self._arguments), tasks, written, flops)

    # Registers

    def _emit(
        self, op: str, dtype: DType, lanes: int, args: tuple[Reg, ...] = (), attr: Any = None
    ) -> Reg:
        depth = max((arg.depth for arg in args), default=0)
        if op == "load":
            depth = max(depth, self._fence)
        key = (op, dtype, lanes, args, repr(attr) if op == "const" else attr)
        found = self._known[depth].get(key)
        if found is None:
            found = Reg(next(self._numbers), op, dtype, lanes, args, attr, depth)
            self._known[depth][key] = found
            if op != "const":
                self._blocks[depth].append(found)
        return found

    def _emit_here(
        self, op: str, dtype: DType, lanes: int, args: tuple[Reg, ...], attr: Any
    ) -> Reg:
        reg = Reg(next(self._numbers), op, dtype, lanes, args, attr, len(self._blocks) - 1)
        self._blocks[-1].append(reg)
        return reg

    def const(self, number: float, dtype: DType | None = None, lanes: int = 1) -> Reg:
        dtype = dtype or self.index_dtype
        return self._emit("const", dtype, lanes, attr=(float if dtype.is_float else int)(number))

    def true(self) -> Reg:
        return self.const(True, boolean)

    def all(self, conditions: Iterable[Reg]) -> Reg:
        unsure = [condition for condition in conditions if not constant_of(condition)]
        return reduce(partial(self.op, "and"), unsure) if unsure else self.true()

    def reg(self, value: Int) -> Reg:
        return self.const(value) if isinstance(value, int) else value

    def task(self) -> Reg:
        return self._emit("task", self.index_dtype, 1)

    def thread(self) -> Reg:
        is_alone = self.function.threads == 1
        return (
            self.const(0) if is_alone else self._thread or self._emit("thread", self.index_dtype, 1)
        )

    @contextmanager
    def afresh(self, anchor: Reg) -> Iterator[None]:
        """Keep all that follows from `thread()` from being computed before `anchor` is.

        Compilers move it out of a loop, and then lack the registers to hold it. The anchor is
        multiplied by a zero that they cannot see.
        """
        outer, self._thread = self._thread, None
        self._thread = self.add(self.thread(), self.mul(anchor, self.size_parameter(0)))
        yield
        self._thread = outer

    def _position(self, argument: ir.Argument) -> int:
        return self._arguments.setdefault(argument, len(self._arguments))

    def size_parameter(self, size: Index) -> Reg:
        """Pass a size at launch, even a constant, so that one kernel serves all its values."""
        return self._parameter(ir.SizeArgument(size), self.index_dtype)

    def _parameter(self, argument: ir.Argument, dtype: DType) -> Reg:
        self.function.numbers[self._position(argument)] = dtype
        return self._emit("parameter", dtype, 1, attr=self._position(argument))

    def size(self, size: Index) -> Reg:
        return self.const(size) if isinstance(size, int) else self.size_parameter(size)

    def scalar(self, formula: Expr) -> Reg:
        return self._parameter(ir.ScalarArgument(formula), formula.dtype)

    def op(self, op: str, *operands: Int) -> Reg:
        """Apply an op lane by lane. Scalars are spread, and plain ints take the others' type."""
        regs = [operand for operand in operands if isinstance(operand, Reg)]
        dtype = regs[-1].dtype if regs else self.index_dtype
        lanes = max((reg.lanes for reg in regs), default=1)
        args = tuple(
            self.splat(x, lanes) if isinstance(x, Reg) else self.const(x, dtype, lanes)
            for x in operands
        )
        if dtype is self.index_dtype and len(args) == 2 and (folded := self._fold(op, *args)):
            return folded
        if op == "fma" and not dtype.is_float:
            return self.op("add", self.op("mul", *args[:2]), args[2])
        if dtype is boolean:
            op = ON_BOOLEANS.get(op, op)
        result = boolean if op in COMPARISONS or op == "isnan" else dtype
        return self._emit(op, result, lanes, args)

    def _fold(self, op: str, left: Reg, right: Reg) -> Reg | None:
        a, b = constant_of(left), constant_of(right)
        if a is not None and b is not None and op in _FOLDS and max(abs(a), abs(b)) < 2**31:
            return self.const(_FOLDS[op](a, b), left.dtype, left.lanes)
        if (op, b) in (("add", 0), ("sub", 0), ("mul", 1), ("div", 1)) or (op, a) == ("mul", 0):
            return left
        if (op, a) in (("add", 0), ("mul", 1)) or (op, b) == ("mul", 0):
            return right
        return None

    def add(self, *terms: Int) -> Reg:
        """Sum from the outermost term inwards, so that partial sums leave the inner loops."""
        regs = sorted(map(self.reg, terms), key=lambda reg: (reg.depth, reg.op != "const"))
        total = self.const(0)
        offset = sum(constant_of(reg) or 0 for reg in regs)
        for reg in regs:
            if reg.op != "const":
                total = self.op("add", total, reg)
        # A constant goes last, where it folds into the address of a load or store.
        return self.op("add", total, offset)

    def sub(self, left: Int, right: Int) -> Reg:
        return self.op("sub", left, right)

    def mul(self, left: Int, right: Int) -> Reg:
        return self.op("mul", left, right)

    def divmod(self, numerator: Int, divisor: Int) -> tuple[Reg, Reg]:
        """The quotient and remainder of a nonnegative numerator and a positive divisor."""
        a, b = constant_of(numerator), constant_of(divisor)
        if a is not None and b is not None:
            return self.const(a // b), self.const(a % b)
        if b == 1:
            return self.reg(numerator), self.const(0)
        quotient = self.op("udiv", numerator, divisor)
        return quotient, self.sub(numerator, self.mul(quotient, divisor))

    def round_down(self, number: Int, multiple: int) -> Reg:
        return self.mul(self.divmod(number, multiple)[0], multiple)

    def cast(self, value: Reg, dtype: DType, op: str = "cast") -> Reg:
        return value if value.dtype is dtype else self._emit(op, dtype, value.lanes, (value,))

    # Vectors

    def repacked(self, vector: Reg, dtype: DType) -> Reg:
        """The same bytes, as elements of another size."""
        lanes = vector.lanes * vector.dtype.size // dtype.size
        return self._emit("bitcast", dtype, lanes, (vector,))

    def splat(self, value: Reg, lanes: int) -> Reg:
        if value.lanes == lanes:
            return value
        assert value.lanes == 1
        if value.op == "const":
            return self.const(value.attr, value.dtype, lanes)
        return self._emit("splat", value.dtype, lanes, (value,))

    def vector(self, elements: Sequence[Reg]) -> Reg:
        if len(elements) == 1:
            return elements[0]
        return self._emit("vector", elements[0].dtype, len(elements), tuple(elements))

    def extract(self, vector: Reg, lane: int) -> Reg:
        if vector.lanes == 1:
            return vector
        return self._emit("extract", vector.dtype, 1, (vector,), lane)

    def shuffle(self, left: Reg, right: Reg, lanes: Sequence[int]) -> Reg:
        return self._emit("shuffle", left.dtype, len(lanes), (left, right), tuple(lanes))

    def fold_lanes(self, op: str, vector: Reg) -> Reg:
        """Combine a vector's lanes, as a tree where their number allows."""
        while vector.lanes > 2 and vector.lanes % 2 == 0:
            half = vector.lanes // 2
            low = self.shuffle(vector, vector, range(half))
            vector = self.op(op, low, self.shuffle(vector, vector, range(half, 2 * half)))
        total = self.extract(vector, 0)
        for lane in range(1, vector.lanes):
            total = self.op(op, total, self.extract(vector, lane))
        return total

    def transpose(self, rows: Sequence[Reg]) -> list[Reg]:
        """Transpose a square of vectors by swapping ever smaller blocks across its diagonal."""
        result, width = list(rows), len(rows)
        block = width // 2
        while block:
            low = [lane if not lane & block else width + lane - block for lane in range(width)]
            high = [lane + block for lane in low]
            for upper in (row for row in range(width) if not row & block):
                pair = result[upper], result[upper + block]
                result[upper] = self.shuffle(*pair, low)
                result[upper + block] = self.shuffle(*pair, high)
            block //= 2
        return result

    def interleave(self, rows: Sequence[Reg]) -> list[Reg]:
        """The first lane of each row, then the second of each, and so on, as vectors again."""
        count, width, result = len(rows), rows[0].lanes, []
        for first in range(0, count * width, width):
            sources = [divmod(first + lane, count)[::-1] for lane in range(width)]
            vector = rows[sources[0][0]]
            picks = [lane for _, lane in sources]
            for row in list(dict.fromkeys(row for row, _ in sources))[1:]:
                mask = [
                    width + lane if own == row else pick
                    for (own, lane), pick in zip(sources, picks, strict=True)
                ]
                vector, picks = self.shuffle(vector, rows[row], mask), list(range(width))
            result.append(vector)
        return result

    # Memory

    def buffer(self, buffer: Buffer) -> MemRef:
        if buffer not in self._memories:
            self._memories[buffer] = MemRef(buffer.dtype, self._position(buffer))
            self.function.buffers.append(self._memories[buffer])
        return self._memories[buffer]

    def local(self, dtype: DType, count: int) -> MemRef:
        memory = MemRef(dtype, offset=self.function.local_bytes, count=count)
        self.function.locals.append(memory)
        self.function.local_bytes += -(-count * dtype.size // LOCAL_ALIGNMENT) * LOCAL_ALIGNMENT
        return memory

    def load(self, memory: MemRef, index: Int, lanes: int = 1) -> Reg:
        """A load that stays where it is, and sees every earlier write."""
        return self._emit_here("load", memory.dtype, lanes, (self.reg(index),), memory)

    def load_operand(self, memory: MemRef, index: Int, lanes: int = 1) -> Reg:
        """A load of what the launch has not yet changed: it may be shared and moved outwards."""
        return self._emit("load", memory.dtype, lanes, (self.reg(index),), memory)

    def write(self, memory: MemRef, index: Int, value: Reg) -> None:
        assert value.dtype is memory.dtype
        self._written.add(memory)
        self._blocks[-1].append(ir.Write(memory, self.reg(index), value))

    def prefetch(self, memory: MemRef, index: Reg) -> None:
        self._blocks[-1].append(ir.Prefetch(memory, index))

    def call(self, name: str, written: MemRef, *arguments: Reg | tuple[MemRef, Reg]) -> None:
        self._written.add(written)
        self._blocks[-1].append(ir.ExternalCall(name, arguments))

    def barrier(self) -> None:
        self._blocks[-1].append(ir.Barrier())

    def group_sum(self, value: Reg) -> Reg:
        """Sum a value over the task's threads. As with a barrier, all must reach it."""
        return self._emit_here("group_sum", value.dtype, 1, (value,), None)

    def exchange(self, value: Reg, mask: int) -> Reg:
        """The value of the thread whose number differs by these bits. All must reach it."""
        return self._emit_here("exchange", value.dtype, 1, (value,), mask)

    def matrix_product(self, left: Reg, right: Reg, totals: Reg, instruction: Any) -> Reg:
        """Add a product of matrices to `totals`. A whole team of threads must reach it."""
        return self._emit_here(
            "matrix_product", totals.dtype, totals.lanes, (left, right, totals), instruction
        )

    def variable(self, initial: Reg) -> Variable:
        variable = Variable(len(self.function.variables), initial.dtype, initial.lanes)
        self.function.variables.append(variable)
        self.assign(variable, initial)
        return variable

    def read(self, variable: Variable) -> Reg:
        return self._emit_here("read", variable.dtype, variable.lanes, (), variable)

    def assign(self, variable: Variable, value: Reg) -> None:
        self._blocks[-1].append(ir.Assign(variable, value))

    def take_first(self, variables: Sequence[Variable], count: int = 1) -> list[Reg]:
        """Read the first variables, and move the others up. A loop cannot index registers."""
        values = [self.read(variable) for variable in variables]
        for variable, following in zip(variables, values[count:], strict=False):
            self.assign(variable, following)
        return values[:count]

    def spill(self, memory: MemRef, totals: list[tuple[Reg, Variable]], adds: Reg | None) -> None:
        """Write each variable at its index. Where `adds` holds, add what was there."""
        if adds is not None:
            with self.when(adds):
                for index, total in totals:
                    earlier = self.load(memory, index, total.lanes)
                    self.assign(total, self.op("add", self.read(total), earlier))
        for index, total in totals:
            self.write(memory, index, self.read(total))

    # Control

    @contextmanager
    def _block(self) -> Iterator[list[ir.Statement]]:
        self._blocks.append([])
        self._known.append({})
        yield self._blocks[-1]
        self._blocks.pop()
        self._known.pop()

    def loop(self, start: Int, stop: Int, step: int = 1, is_rolled: bool = False) -> Iterator[Reg]:
        """Emit a loop: in `for counter in builder.loop(...)` the body is built at most once."""
        first, last = constant_of(start), constant_of(stop)
        if first is not None and last is not None and last - first <= step:
            if first < last:
                yield self.const(first)
            return
        depth = len(self._blocks)
        counter = Reg(next(self._numbers), "counter", self.index_dtype, 1, (), None, depth)
        with self._block() as body:
            yield counter
        self._blocks[-1].append(
            ir.Loop(counter, self.reg(start), self.reg(stop), step, body, is_rolled)
        )

    @contextmanager
    def when(self, condition: Reg) -> Iterator[None]:
        with self._block() as body:
            yield
        self._blocks[-1].append(ir.If(condition, body))

    @contextmanager
    def only_if(self, condition: Reg) -> Iterator[None]:
        """A branch whose loads stay inside, since they may be invalid when it is not taken."""
        outer = self._fence
        with nullcontext() if constant_of(condition) else self.when(condition):
            self._fence = len(self._blocks) - 1
            yield
        self._fence = outer
