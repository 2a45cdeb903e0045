"""Loop IR as OpenCL C 1.2. A bool is an int that is 0 or 1, in a vector too."""

import math

import numpy as np

from gingham.graph.dtypes import DType, boolean, float32, index32, int16, int32, int64
from gingham.loops import ir
from gingham.loops.alignment import aligned_indices
from gingham.loops.ir import MemRef, Reg
from gingham.targets.gpu.arguments import ALIGNMENT, WordLayout
from gingham.targets.opencl import matrices
from gingham.targets.opencl.exchanges import Exchange
from gingham.targets.spellings import ARITHMETIC, BITWISE, C_FUNCTIONS, COMPARISONS

# The driver defines it, since a program holds many kernels.
KERNEL_NAME = "KERNEL"
# The words come as vectors: drivers have had faults with structures.
WORDS_PER_ARGUMENT = 16

_TYPES = {
    "bool": "int",
    "uint8": "uchar",
    "int8": "char",
    "int16": "short",
    "int32": "int",
    "index32": "int",
    "uint32": "uint",
    "int64": "long",
    "float32": "float",
    "float64": "double",
}
_MASKS = {1: "char", 2: "short", 4: "int", 8: "long"}
_OPERATORS = ARITHMETIC | BITWISE | {"rem": "%"}
# C leaves a signed overflow undefined, where PyTorch wraps.
_WRAPPING = ("add", "sub", "mul", "shl", "neg")


def word_layout(function: ir.Function) -> WordLayout:
    return WordLayout.of(function, words_per_buffer=1)


def _vector(element: str, lanes: int) -> str:
    return f"{element}{lanes}" if lanes > 1 else element


def _type(dtype: DType, lanes: int = 1) -> str:
    return _vector(_TYPES[dtype.name], lanes)


def _literal(number: float, dtype: DType) -> str:
    if dtype.is_float:
        with np.errstate(over="ignore"):
            number = float(np.dtype(dtype.name).type(number))
        if math.isfinite(number):
            return f"({number.hex()}{'f' * (dtype is float32)})"
        text = "NAN" if math.isnan(number) else f"{'-' * (number < 0)}INFINITY"
    elif 0 <= number < 2**31 and _TYPES[dtype.name] == "int":
        return str(number)
    else:
        text = f"{int(number) % 2**64:#x}UL"
    return f"(({_type(dtype)}){text})"


def _converted(text: str, source: DType, target: DType, lanes: int) -> str:
    if source.is_float and not target.is_float:
        # Narrow types wrap, as in PyTorch.
        wide = int32 if target.kind == "signed" and target.size <= 4 else int64
        text, source = f"convert_{_type(wide, lanes)}({text})", wide
    is_same = _type(source) == _type(target)
    return text if is_same else f"convert_{_type(target, lanes)}({text})"


def _truth(test: str, lanes: int) -> str:
    """Turn a comparison into 0 or 1. Vectors compare to masks of their own element size."""
    return f"-convert_int{lanes}({test})" if lanes > 1 else f"({test})"


class Printer:
    def __init__(self, function: ir.Function, exchange: Exchange | None = None) -> None:
        self._function, self._exchange = function, exchange
        self._layout = word_layout(function)
        self._multiples = aligned_indices(function)
        self._lines: list[str] = []
        self._preamble = ""
        self._written = {x.memory for x in ir.statements(function.body) if isinstance(x, ir.Write)}

    def text(self) -> str:
        function, lines = self._function, self._lines
        # A region may come twice, but no bytes that are written are reached through another name.
        parameters = [
            f"{self._space(x)} uchar *restrict region{x.position}" for x in function.buffers
        ]
        vectors = range(-(-self._layout.count // WORDS_PER_ARGUMENT))
        parameters += [f"uint{WORDS_PER_ARGUMENT} words{number}" for number in vectors]
        for memory in function.buffers:
            assert memory.position is not None
            pointer = f"{self._space(memory)} {_type(memory.dtype.in_memory)} *"
            word, _ = self._layout.places[memory.position]
            start = f"region{memory.position} + (size_t){self._word(word)} * {ALIGNMENT}"
            lines.append(f"  {pointer}{memory} = ({pointer})({start});")
        for memory in function.locals:
            element = f"{self._space(memory)} {_type(memory.dtype.in_memory)}"
            lines.append(f"  {element} {memory}[{memory.count}] __attribute__((aligned(64)));")
        lines += [f"  {_type(v.dtype, v.lanes)} {v};" for v in function.variables]
        self._block(function.body, "  ")
        size = f"__attribute__((reqd_work_group_size({function.threads}, 1, 1)))"
        head = f"{self._preamble}kernel {size} void {KERNEL_NAME}({', '.join(parameters)}) {{"
        return "\n".join([head, *lines, "}", ""])

    def _space(self, memory: MemRef) -> str:
        if memory.position is not None:
            return "global" if memory in self._written else "const global"
        return "local" if self._function.threads > 1 else "private"

    def _word(self, number: int) -> str:
        return "words{}.s{:x}".format(*divmod(number, WORDS_PER_ARGUMENT))

    def _name(self, reg: Reg) -> str:
        if reg.op != "const":
            return str(reg)
        literal = _literal(reg.attr, reg.dtype)
        return f"(({_type(reg.dtype, reg.lanes)})({literal}))" if reg.lanes > 1 else literal

    def _block(self, body: list[ir.Statement], indent: str) -> None:
        name, lines = self._name, self._lines
        for statement in body:
            match statement:
                case Reg(op="to_float16", lanes=lanes, args=(x,)):
                    store = (
                        f"{_vector('vstore_half', lanes)}_rte({name(x)}, 0, (half *)&{statement})"
                    )
                    lines.append(f"{indent}{_type(int16, lanes)} {statement}; {store};")
                case Reg(op="from_float16", lanes=lanes, args=(bits,)):
                    held = f"{_type(int16, lanes)} {statement}_bits = {name(bits)}"
                    load = f"{_vector('vload_half', lanes)}(0, (half *)&{statement}_bits)"
                    lines.append(f"{indent}{held}; {_type(float32, lanes)} {statement} = {load};")
                case Reg(op="exchange", args=(value,), attr=mask) if self._exchange:
                    swap = self._exchange.statement.format(
                        result=statement, value=name(value), mask=mask
                    )
                    lines.append(f"{indent}float {statement}; {swap}")
                case Reg(op="matrix_product", args=(left, right, totals), attr=(unit, half)):
                    self._preamble = matrices.preamble(unit)
                    added = matrices.accumulation(
                        unit, half, name(left), name(right), str(statement)
                    )
                    declared = f"{_type(float32, totals.lanes)} {statement} = {name(totals)}"
                    lines.append(f"{indent}{declared}; {added}")
                case Reg(dtype=dtype, lanes=lanes):
                    declared = f"{_type(dtype, lanes)} {statement}"
                    lines.append(f"{indent}{declared} = {self._value(statement)};")
                case ir.Write(memory, index, value):
                    lines.append(f"{indent}{self._write(memory, index, value)};")
                case ir.Assign(variable, value):
                    lines.append(f"{indent}{variable} = {name(value)};")
                case ir.Barrier():
                    lines.append(f"{indent}barrier(CLK_LOCAL_MEM_FENCE);")
                case ir.Loop(at, start, stop, step, inner):
                    if statement.is_rolled:
                        lines.append(f"{indent}#pragma unroll 1")
                    first = f"{_type(at.dtype)} {at} = {name(start)}"
                    lines.append(f"{indent}for ({first}; {at} < {name(stop)}; {at} += {step}) {{")
                    self._block(inner, indent + "  ")
                    lines.append(f"{indent}}}")
                case ir.If(condition, inner):
                    lines.append(f"{indent}if ({name(condition)}) {{")
                    self._block(inner, indent + "  ")
                    lines.append(f"{indent}}}")

    def _element(self, memory: MemRef, index: Reg, lanes: int) -> str | None:
        """What to read or assign to, unless it is a vector that may not be aligned."""
        if lanes == 1:
            return f"*({self._address(memory, index)})"
        if self._multiples[index] % lanes or lanes * memory.dtype.size > 64:
            return None
        pointer = f"{self._space(memory)} {_type(memory.dtype.in_memory, lanes)} *"
        return f"*({pointer})({self._address(memory, index)})"

    def _address(self, memory: MemRef, index: Reg) -> str:
        """Add the outer terms to the pointer first, so that a loop adds only what changes."""
        outer, inner = index, list[str]()
        while outer.op == "add" and outer.depth == index.depth:
            inner.append(self._name(outer.args[1]))
            outer = outer.args[0]
        if memory.position is None or outer.depth == index.depth:
            return f"{memory} + {self._name(index)}"
        return f"{memory} + {self._name(outer)} + ({' + '.join(inner)})"

    def _write(self, memory: MemRef, index: Reg, value: Reg) -> str:
        text = _converted(self._name(value), value.dtype, value.dtype.in_memory, value.lanes)
        if element := self._element(memory, index, value.lanes):
            return f"{element} = {text}"
        return f"vstore{value.lanes}({text}, 0, {memory} + {self._name(index)})"

    def _value(self, reg: Reg) -> str:
        op, lanes, kind = reg.op, reg.lanes, _type(reg.dtype, reg.lanes)
        args = [self._name(arg) for arg in reg.args]
        if op in _WRAPPING and reg.dtype.kind == "signed" and reg.dtype is not index32:
            unsigned = [f"as_u{kind}({arg})" for arg in args]
            text = f"-{unsigned[0]}" if op == "neg" else f" {_OPERATORS[op]} ".join(unsigned)
            return f"as_{kind}((u{kind})({text}))"
        if op in _OPERATORS:
            return f" {_OPERATORS[op]} ".join(args)
        if op in COMPARISONS:
            return _truth(f" {COMPARISONS[op]} ".join(args), lanes)
        if op in C_FUNCTIONS:
            return f"{C_FUNCTIONS[op]}({args[0]})"
        match op:
            case "task":
                return f"get_group_id(0) + {self._word(0)}"
            case "thread":
                return "get_local_id(0)"
            case "parameter":
                first, count = self._layout.places[reg.attr]
                if count == 2:
                    return f"as_{kind}((uint2)({self._word(first)}, {self._word(first + 1)}))"
                return f"as_{kind if reg.dtype.size == 4 else 'int'}({self._word(first)})"
            case "read":
                return str(reg.attr)
            case "load":
                loose = f"vload{lanes}(0, {reg.attr} + {args[0]})"
                text = self._element(reg.attr, reg.args[0], lanes) or loose
                return _truth(f"{text} != (uchar)0", lanes) if reg.dtype is boolean else text
            case "udiv":
                return f"(u{kind}){args[0]} / (u{kind}){args[1]}"
            case "neg":
                return f"-{args[0]}"
            case "fma":
                # `fma` itself is emulated, slowly, where the hardware lacks it.
                return "{} * {} + {}".format(*args)
            case "isnan":
                return _truth(f"isnan({args[0]})", lanes)
            case "min" | "max":
                left, right = args
                beats = f"{right} {'<' if op == 'min' else '>'} {left}"
                beats += f" || {right} != {right}" * reg.dtype.is_float
                return f"{beats} ? {right} : {left}"
            case "select":
                mask = _vector(_MASKS[4 if reg.dtype is boolean else reg.dtype.size], lanes)
                condition = f"convert_{mask}(-{args[0]})" if lanes > 1 else args[0]
                return f"{condition} ? {args[1]} : {args[2]}"
            case "cast":
                return _converted(args[0], reg.args[0].dtype, reg.dtype, lanes)
            case "bitcast":
                return f"as_{kind}({args[0]})"
            case "extract":
                return f"{args[0]}.s{reg.attr:x}"
            case "shuffle":
                width = reg.args[0].lanes
                args = [f"{args[lane // width]}.s{lane % width:x}" for lane in reg.attr]
        assert op in ("splat", "vector", "shuffle"), f"unknown op {op}"
        return f"({kind})({', '.join(args)})"
