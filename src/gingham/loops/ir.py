"""The loop IR: typed registers, structured loops and flat buffers.

A function runs once for each task of a launch: on one thread of a CPU, or on a group of a GPU's
threads. A register is a scalar, or a vector of `lanes`.

| op | arguments | `attr` |
|---|---|---|
| const | | the number |
| parameter | | its position among the function's parameters |
| task thread | | |
| add sub mul div udiv rem neg abs min max and or xor shl shr | operands of the result's type | |
| sqrt floor ceil trunc round fma | float operands | |
| dot2 | as `fma`, with two bfloat16s in each float32 of the factors, or int16s in an int32 | |
| lt le eq ne isnan select cast bitcast | as usual | |
| from_float16, to_float16 | the bits as an int16, or a float32, where the target has them | |
| splat, vector | one scalar, or one for each lane | |
| extract | a vector | the lane |
| shuffle | two vectors | the lanes to take from their concatenation |
| group_sum | a float32 scalar from each of a task's threads | |
| exchange | a float32 scalar | the bits in which the other thread's number differs |
| matrix_product | a thread's words of two factors, and its totals | a unit and a half type |
| load | the first element's index | a `MemRef` |
| read | | a `Variable` |

Integer `div` and `rem` truncate; `udiv` is the quicker `div` of operands that are not negative.
`min` and `max` pass NaN on. `fma` may round once or twice.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from gingham.graph.dtypes import DType
from gingham.graph.expr import Expr
from gingham.graph.index import Index, hint
from gingham.graph.kernel import Buffer


@dataclass(frozen=True, eq=False)
class MemRef:
    """Global memory passed as parameter `position`, or `count` elements of a task's own."""

    dtype: DType
    position: int | None = None
    offset: int = 0
    count: int = 0

    def __str__(self) -> str:
        return f"local{self.offset}" if self.position is None else f"buffer{self.position}"


@dataclass(frozen=True, eq=False)
class Variable:
    number: int
    dtype: DType
    lanes: int

    def __str__(self) -> str:
        return f"var{self.number}"


@dataclass(eq=False, slots=True)
class Reg:
    """An instruction and its result. `depth` is how many loops and branches surround it."""

    number: int
    op: str
    dtype: DType
    lanes: int
    args: tuple[Reg, ...]
    attr: Any
    depth: int

    def __str__(self) -> str:
        return str(self.attr) if self.op == "const" else f"r{self.number}"


@dataclass(frozen=True)
class Write:
    memory: MemRef
    index: Reg
    value: Reg


@dataclass(frozen=True)
class Prefetch:
    """A hint that this element is needed soon. The index may lie outside the memory."""

    memory: MemRef
    index: Reg


@dataclass(frozen=True)
class Assign:
    variable: Variable
    value: Reg


@dataclass(frozen=True)
class Loop:
    """`for counter in range(start, stop, step)`, with a positive step."""

    counter: Reg
    start: Reg
    stop: Reg
    step: int
    body: list[Statement]
    # True if copies of the body would only crowd the registers.
    is_rolled: bool = False


@dataclass(frozen=True)
class If:
    condition: Reg
    body: list[Statement]


@dataclass(frozen=True)
class ExternalCall:
    """A call of a void C function on the host. A pair stands for an element's address."""

    name: str
    arguments: tuple[Reg | tuple[MemRef, Reg], ...]


@dataclass(frozen=True)
class Barrier:
    """Every thread of the task waits here, and then sees the others' writes to local memory."""


Statement: TypeAlias = Reg | Write | Prefetch | Assign | Loop | If | Barrier | ExternalCall


@dataclass(frozen=True)
class ScalarArgument:
    """An expression of the program's run-time scalars and nothing else."""

    formula: Expr


@dataclass(frozen=True)
class SizeArgument:
    size: Index


Argument: TypeAlias = Buffer | ScalarArgument | SizeArgument


@dataclass(eq=False)
class Function:
    body: list[Statement] = field(default_factory=list)
    buffers: list[MemRef] = field(default_factory=list)
    variables: list[Variable] = field(default_factory=list)
    locals: list[MemRef] = field(default_factory=list)
    local_bytes: int = 0
    # The types of the parameters that are not buffers, by position.
    numbers: dict[int, DType] = field(default_factory=dict)
    threads: int = 1
    # For each buffer that is larger than one of the target's pages: how many it fills.
    pages: dict[MemRef, int] = field(default_factory=dict)
    # Buffers that are only read, and share their region of memory with no other.
    constants: list[MemRef] = field(default_factory=list)

    def __str__(self) -> str:
        return "\n".join(_lines(self.body, ""))


@dataclass(frozen=True)
class Launch:
    """Run `function` for tasks `0..tasks-1`, in any order, with one argument a parameter."""

    label: str
    function: Function
    arguments: tuple[Argument, ...]
    tasks: Index
    written: tuple[Buffer, ...]
    flops: Index


def size_label(sizes: Iterable[Index]) -> str:
    """Sizes as a launch's label shows them, such as `64x128x10`."""
    return "x".join(str(hint(size)) for size in sizes)


def statements(body: list[Statement]) -> Iterator[Statement]:
    """Every statement in order, nested ones included."""
    for statement in body:
        yield statement
        if isinstance(statement, Loop | If):
            yield from statements(statement.body)


def _lines(body: list[Statement], indent: str) -> Iterator[str]:
    for statement in body:
        match statement:
            case Reg(op=op, dtype=dtype, lanes=lanes, args=args, attr=attr):
                operands = [*([] if attr is None else [attr]), *args]
                kind = f"{dtype}x{lanes}" if lanes > 1 else dtype
                yield f"{indent}{statement}: {kind} = {op}({', '.join(map(str, operands))})"
            case Write(memory, index, value):
                yield f"{indent}{memory}[{index}] = {value}"
            case Prefetch(memory, index):
                yield f"{indent}prefetch {memory}[{index}]"
            case Assign(variable, value):
                yield f"{indent}{variable} = {value}"
            case ExternalCall(name):
                yield f"{indent}call {name}"
            case Barrier():
                yield f"{indent}barrier"
            case Loop(counter, start, stop, step, inner):
                yield f"{indent}for {counter} in range({start}, {stop}, {step}):"
                yield from _lines(inner, indent + "  ")
            case If(condition, inner):
                yield f"{indent}if {condition}:"
                yield from _lines(inner, indent + "  ")
