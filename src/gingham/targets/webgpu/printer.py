"""Loop IR as WGSL. Each lane of a vector is a scalar of its own, as it is on the hardware."""

import itertools
import math
from collections import defaultdict
from dataclasses import dataclass

from gingham.graph.dtypes import uint32
from gingham.loops import ir
from gingham.loops.alignment import aligned_indices
from gingham.loops.ir import MemRef, Reg
from gingham.targets.gpu.arguments import WordLayout
from gingham.targets.webgpu.arrays import QUAD, Access, CellArray
from gingham.targets.webgpu.library import SUBGROUP_BUILTINS, SUBGROUP_MEMORY, functions_for
from gingham.targets.webgpu.scalars import Scalars

ENTRY = "main"
WORD_BYTES = 4


@dataclass(frozen=True)
class Dialect:
    """What a device adds to plain WebGPU."""

    has_int64: bool
    immediate_bytes: int
    page_bytes: int

    def takes_immediately(self, layout: WordLayout) -> bool:
        """True if the words go as immediates, and not in a uniform buffer after the arrays."""
        return layout.count * WORD_BYTES <= self.immediate_bytes


def word_layout(function: ir.Function) -> WordLayout:
    return WordLayout.of(function, words_per_buffer=0)


class Printer:
    def __init__(self, function: ir.Function, dialect: Dialect) -> None:
        self._function, self._dialect = function, dialect
        self._scalars, self._layout = Scalars(dialect.has_int64), word_layout(function)
        self._multiples = aligned_indices(function)
        self._names: dict[Reg, list[str]] = {}
        # Constants are named, since WGSL refuses arithmetic on literals that overflows.
        self._constants: dict[str, str] = {}
        self._lines: list[str] = []
        self._uses_subgroups = False
        self._sums: set[Reg] = set()
        accesses: defaultdict[MemRef, set[Access]] = defaultdict(set)
        for statement in ir.statements(function.body):
            match statement:
                case Reg(op="load", args=(index,), attr=memory, lanes=lanes):
                    accesses[memory].add(Access(False, self._width(index, lanes)))
                case ir.Write(memory, index, value):
                    accesses[memory].add(Access(True, self._width(index, value.lanes)))
        memories = function.buffers + function.locals
        self._arrays = {m: CellArray(m, accesses[m], self._scalars) for m in memories}

    def _width(self, index: Reg, lanes: int) -> int:
        return math.gcd(lanes, self._multiples[index], QUAD)

    def text(self) -> str:
        function, bindings = self._function, itertools.count()
        head: list[str] = []
        for memory, array in self._arrays.items():
            pages = function.pages.get(memory, 1)
            head += array.declarations(
                bindings, pages, self._dialect.page_bytes, memory in function.constants
            )
        space = f"@group(0) @binding({next(bindings)}) var<uniform>"
        if self._dialect.takes_immediately(self._layout):
            space = "var<immediate>"
        self._block(function.body, "  ")
        main = [
            f"@compute @workgroup_size({function.threads})",
            f"fn {ENTRY}(@builtin(workgroup_id) group: vec3u,",
            *(
                f"        @builtin({n}) {n}: u32,"
                for n in SUBGROUP_BUILTINS
                if self._uses_subgroups
            ),
            "        @builtin(local_invocation_index) thread: u32) {",
            # Grids have one row. The factor hides that the high bits are zero.
            "  opaque = group.y * 0x9e3779b9u;",
            *(f"  let {name} = {literal};" for literal, name in self._constants.items()),
            *(
                f"  var {variable}_{lane}: {self._scalars.type(variable.dtype)};"
                for variable in function.variables
                for lane in range(variable.lanes)
            ),
            *self._lines,
            "}\n",
        ]
        head += [
            f"struct Words {{ {' '.join(f'w{n}: u32,' for n in range(self._layout.count))} }}",
            f"{space} words: Words;",
            "var<private> opaque: u32;",
            *[SUBGROUP_MEMORY] * self._uses_subgroups,
        ]
        return "\n".join([*head, *functions_for("\n".join(self._lines)), *main])

    def _lanes(self, reg: Reg) -> list[str]:
        if reg.op != "const":
            return self._names[reg]
        literal = self._scalars.literal(reg.attr, reg.dtype)
        return [self._constants.setdefault(literal, f"c{len(self._constants)}")] * reg.lanes

    def _place(self, index: Reg) -> str:
        return self._scalars.cast(self._lanes(index)[0], index.dtype, uint32)

    def _block(self, body: list[ir.Statement], indent: str) -> None:
        lanes = self._lanes
        for statement in body:
            match statement:
                case Reg():
                    lines = self._define(statement)
                case ir.Write(memory, index, value):
                    lines = self._arrays[memory].write(self._place(index), lanes(value))
                case ir.Assign(variable, value):
                    lines = [f"{variable}_{n} = {name};" for n, name in enumerate(lanes(value))]
                case ir.Barrier():
                    lines = ["workgroupBarrier();"]
                case ir.Loop(body=inner) | ir.If(body=inner):
                    self._lines.append(f"{indent}{self._opening(statement)} {{")
                    self._block(inner, indent + "  ")
                    lines = ["}"]
            self._lines += (indent + line for line in lines)

    def _opening(self, statement: ir.Loop | ir.If) -> str:
        if isinstance(statement, ir.If):
            return f"if {self._lanes(statement.condition)[0]}"
        at, scalars = statement.counter, self._scalars
        self._names[at] = [str(at)]
        test = scalars.apply("lt", [at, at], [str(at), self._lanes(statement.stop)[0]])
        step = scalars.apply("add", [at, at], [str(at), scalars.literal(statement.step, at.dtype)])
        return f"for (var {at} = {self._lanes(statement.start)[0]}; {test}; {at} = {step})"

    def _define(self, reg: Reg) -> list[str]:
        args = list(map(self._lanes, reg.args))
        joined = [name for names in args for name in names]
        lines: list[str] = []
        match reg.op:
            case "splat" | "vector":
                self._names[reg] = joined * (reg.lanes // len(joined))
                return lines
            case "extract" | "shuffle":
                picks = reg.attr if reg.op == "shuffle" else [reg.attr]
                self._names[reg] = [joined[lane] for lane in picks]
                return lines
            case "load":
                place, width = self._place(reg.args[0]), self._width(reg.args[0], reg.lanes)
                lines, values = self._arrays[reg.attr].read(str(reg), place, reg.lanes, width)
            case "read":
                values = [f"{reg.attr}_{lane}" for lane in range(reg.lanes)]
            case _:
                values = [self._value(reg, [x[lane] for x in args]) for lane in range(reg.lanes)]
        names = self._names[reg] = [f"{reg}_{lane}" for lane in range(reg.lanes)]
        return lines + [f"let {name} = {value};" for name, value in zip(names, values, strict=True)]

    def _value(self, reg: Reg, args: list[str]) -> str:
        scalars = self._scalars
        match reg.op:
            case "task":
                return scalars.cast("group.x + words.w0", uint32, reg.dtype)
            case "thread":
                return scalars.cast("thread", uint32, reg.dtype)
            case "parameter":
                first, count = self._layout.places[reg.attr]
                return scalars.from_words([f"words.w{first + n}" for n in range(count)], reg.dtype)
            case "cast":
                return scalars.cast(args[0], reg.args[0].dtype, reg.dtype)
            case "group_sum":
                self._uses_subgroups = True
                return f"group_sum({args[0]}, {', '.join(SUBGROUP_BUILTINS)})"
            case "fma" if reg.args[2].op == "read" or reg.args[2] in self._sums:
                # A contraction's running total. Any order will do, and it has no time to spare.
                self._sums.add(reg)
                return f"fma({', '.join(args)})"
            case "from_float16":
                return f"hidden_f32(unpack2x16float(u32({args[0]})).x)"
            case "bitcast":
                return f"bitcast<{scalars.type(reg.dtype)}>({args[0]})"
        return scalars.apply(reg.op, reg.args, args)
