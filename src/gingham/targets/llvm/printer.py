"""Prints loop IR as LLVM IR: `void kernel(i64* arguments, i64 task, i8* local)`."""

import itertools
import struct
from collections.abc import Sequence

import numpy as np

from gingham.graph.dtypes import DType, boolean, float32, int16, int32, int64
from gingham.loops import ir
from gingham.loops.ir import MemRef, Reg
from gingham.targets.spellings import C_FUNCTIONS

KERNEL_NAME = "kernel"
# Without the width, LLVM splits 512-bit vectors in two on Intel processors.
_ATTRIBUTES = 'nounwind "min-legal-vector-width"="512" "prefer-vector-width"="512"'
_PREFETCH = "void @llvm.prefetch.p0"

# By op: the instruction for floats, for signed integers, and for unsigned ones and bool.
_BINARY = {
    "add": ("fadd", "add", "add"),
    "sub": ("fsub", "sub", "sub"),
    "mul": ("fmul", "mul", "mul"),
    "div": ("fdiv", "sdiv", "udiv"),
    "udiv": ("", "udiv", "udiv"),
    "rem": ("", "srem", "urem"),
    "and": ("", "and", "and"),
    "or": ("", "or", "or"),
    "xor": ("", "xor", "xor"),
    "shl": ("", "shl", "shl"),
    "shr": ("", "ashr", "lshr"),
    "lt": ("fcmp olt", "icmp slt", "icmp ult"),
    "le": ("fcmp ole", "icmp sle", "icmp ule"),
    "eq": ("fcmp oeq", "icmp eq", "icmp eq"),
    "ne": ("fcmp une", "icmp ne", "icmp ne"),
}
_INTRINSICS = C_FUNCTIONS | {"fma": "fmuladd"}


def _element(dtype: DType) -> str:
    if dtype.is_float:
        return "float" if dtype is float32 else "double"
    return "i1" if dtype is boolean else f"i{8 * dtype.size}"


def _type(dtype: DType, lanes: int) -> str:
    return _element(dtype) if lanes == 1 else f"<{lanes} x {_element(dtype)}>"


def _literal(number: float, dtype: DType, lanes: int = 1) -> str:
    if lanes > 1:
        return f"splat ({_element(dtype)} {_literal(number, dtype)})"
    if dtype.is_float:
        with np.errstate(over="ignore"):
            rounded = float(np.dtype(dtype.name).type(number))
        return "0x" + struct.pack(">d", rounded).hex()
    if dtype is boolean:
        return "true" if number else "false"
    half = 1 << (8 * dtype.size - 1)
    return str((int(number) + half) % (2 * half) - half)


def _mask(lanes: Sequence[int]) -> str:
    return f"<{len(lanes)} x i32> <{', '.join(f'i32 {lane}' for lane in lanes)}>"


def _instruction(op: str, dtype: DType) -> str:
    return _BINARY[op][0 if dtype.is_float else 1 if dtype.kind == "signed" else 2]


class Printer:
    def __init__(self, function: ir.Function) -> None:
        self._function = function
        self._lines: list[str] = []
        self._declarations: dict[str, None] = {}
        self._numbers = itertools.count()
        self._names: dict[Reg, str] = {}
        self._label = "entry"

    def text(self) -> str:
        for variable in self._function.variables:
            self._lines.append(f"  %{variable} = alloca {_type(variable.dtype, variable.lanes)}")
        for memory in self._function.buffers:
            self._lines.append(f"  %{memory} = load ptr, ptr {self._argument(memory.position)}")
        self._block(self._function.body)
        head = f"define void @{KERNEL_NAME}(ptr %arguments, i64 %task, ptr %local) {_ATTRIBUTES} {{"
        return "\n".join([head, "entry:", *self._lines, "  ret void", "}", *self._declarations, ""])

    def _emit(self, instruction: str) -> str:
        name = f"%t{next(self._numbers)}"
        self._lines.append(f"  {name} = {instruction}")
        return name

    def _start(self, label: str) -> None:
        self._lines.append(f"{label}:")
        self._label = label

    def _name(self, reg: Reg) -> str:
        return _literal(reg.attr, reg.dtype, reg.lanes) if reg.op == "const" else self._names[reg]

    def _typed(self, reg: Reg) -> str:
        return f"{_type(reg.dtype, reg.lanes)} {self._name(reg)}"

    def _argument(self, position: int | None) -> str:
        return self._emit(f"getelementptr i64, ptr %arguments, i64 {position}")

    def _address(self, memory: MemRef, index: Reg) -> str:
        base = f"%{memory}"
        if memory.position is None:
            base = self._emit(f"getelementptr i8, ptr %local, i64 {memory.offset}")
        element = _element(memory.dtype.in_memory)
        return self._emit(f"getelementptr {element}, ptr {base}, {self._typed(index)}")

    def _pointer(self, memory: MemRef, index: Reg) -> str:
        return f"ptr {self._address(memory, index)}, align {memory.dtype.size}"

    def _block(self, body: list[ir.Statement]) -> None:
        for statement in body:
            match statement:
                case Reg():
                    self._names[statement] = self._value(statement)
                case ir.Write(memory, index, value):
                    stored = value.dtype.in_memory
                    name = self._convert(self._name(value), value.dtype, stored, value.lanes)
                    pointer = self._pointer(memory, index)
                    self._lines.append(f"  store {_type(stored, value.lanes)} {name}, {pointer}")
                case ir.Prefetch(memory, index):
                    self._declarations[f"declare {_PREFETCH}(ptr, i32, i32, i32)"] = None
                    # Data, for reading, into level 2.
                    arguments = f"ptr {self._address(memory, index)}, i32 0, i32 2, i32 1"
                    self._lines.append(f"  call {_PREFETCH}({arguments})")
                case ir.ExternalCall(name, given):
                    typed = [
                        self._typed(x) if isinstance(x, Reg) else f"ptr {self._address(*x)}"
                        for x in given
                    ]
                    kinds = ", ".join(item.split()[0] for item in typed)
                    self._declarations[f"declare void @{name}({kinds})"] = None
                    self._lines.append(f"  call void @{name}({', '.join(typed)})")
                case ir.Assign(variable, value):
                    self._lines.append(f"  store {self._typed(value)}, ptr %{variable}")
                case ir.Loop():
                    self._loop(statement)
                case ir.If(condition, inner):
                    label = f"if{next(self._numbers)}"
                    self._branch(self._name(condition), label, f"{label}.end")
                    self._start(label)
                    self._block(inner)
                    self._lines.append(f"  br label %{label}.end")
                    self._start(f"{label}.end")

    def _branch(self, condition: str, if_true: str, if_false: str) -> None:
        self._lines.append(f"  br i1 {condition}, label %{if_true}, label %{if_false}")

    def _loop(self, loop: ir.Loop) -> None:
        """Print a loop with its test at the bottom, as LLVM's own passes would arrange it."""
        label, before = f"loop{next(self._numbers)}", self._label
        start, stop = self._name(loop.start), self._name(loop.stop)
        counter = self._names[loop.counter] = f"%{label}.at"
        self._branch(self._emit(f"icmp slt i64 {start}, {stop}"), label, f"{label}.end")
        self._start(label)
        phi = len(self._lines)
        self._block(loop.body)
        following = self._emit(f"add nsw i64 {counter}, {loop.step}")
        incoming = f"[{start}, %{before}], [{following}, %{self._label}]"
        self._lines.insert(phi, f"  {counter} = phi i64 {incoming}")
        self._branch(self._emit(f"icmp slt i64 {following}, {stop}"), label, f"{label}.end")
        self._start(f"{label}.end")

    def _value(self, reg: Reg) -> str:
        kind, args = _type(reg.dtype, reg.lanes), reg.args
        if reg.op in _BINARY:
            instruction = _instruction(reg.op, args[0].dtype)
            result = self._emit(f"{instruction} {self._typed(args[0])}, {self._name(args[1])}")
            # Hide a quotient's origin. LLVM reduces no strength in a loop whose addresses come from
            # an unknown divisor, and the tiles of a product then spill.
            is_opaque = instruction in ("udiv", "urem") and args[1].op != "const"
            return self._emit(f"freeze {kind} {result}") if is_opaque else result
        if reg.op in _INTRINSICS:
            suffix = f"{f'v{reg.lanes}' if reg.lanes > 1 else ''}f{8 * reg.dtype.size}"
            callee = f"{kind} @llvm.{_INTRINSICS[reg.op]}.{suffix}"
            self._declarations[f"declare {callee}({', '.join([kind] * len(args))})"] = None
            return self._emit(f"call {callee}({', '.join(map(self._typed, args))})")
        match reg.op:
            case "dot2" if not reg.dtype.is_float:
                return self._integer_pairs(reg)
            case "dot2":
                halves = f"<{2 * reg.lanes} x bfloat>"
                pairs = [self._emit(f"bitcast {self._typed(x)} to {halves}") for x in args[:2]]
                callee = f"{kind} @llvm.x86.avx512bf16.dpbf16ps.{32 * reg.lanes}"
                self._declarations[f"declare {callee}({kind}, {halves}, {halves})"] = None
                operands = [self._typed(args[2]), *(f"{halves} {pair}" for pair in pairs)]
                return self._emit(f"call {callee}({', '.join(operands)})")
            case "task":
                return "%task"
            case "parameter":
                return self._emit(f"load {kind}, ptr {self._argument(reg.attr)}")
            case "read":
                return self._emit(f"load {kind}, ptr %{reg.attr}")
            case "load":
                stored, pointer = reg.dtype.in_memory, self._pointer(reg.attr, args[0])
                loaded = self._emit(f"load {_type(stored, reg.lanes)}, {pointer}")
                return self._convert(loaded, stored, reg.dtype, reg.lanes)
            case "neg":
                negate = f"fneg {kind}" if reg.dtype.is_float else f"sub {kind} zeroinitializer,"
                return self._emit(f"{negate} {self._name(args[0])}")
            case "isnan":
                return self._emit(f"fcmp uno {self._typed(args[0])}, zeroinitializer")
            case "min" | "max":
                return self._extreme(reg)
            case "select":
                return self._emit(f"select {', '.join(map(self._typed, args))}")
            case "cast":
                return self._convert(self._name(args[0]), args[0].dtype, reg.dtype, reg.lanes)
            case "from_float16":
                halves = f"<{reg.lanes} x half>" if reg.lanes > 1 else "half"
                narrow = self._emit(f"bitcast {self._typed(args[0])} to {halves}")
                return self._emit(f"fpext {halves} {narrow} to {kind}")
            case "bitcast":
                return self._emit(f"bitcast {self._typed(args[0])} to {kind}")
        return self._lane_op(reg)

    def _integer_pairs(self, reg: Reg) -> str:
        """Print an integer `dot2` portably. On x86, LLVM makes one or two instructions of it."""
        count, kind = 2 * reg.lanes, _type(int32, reg.lanes)
        halves, wide = _type(int16, count), _type(int32, count)
        split = (self._emit(f"bitcast {self._typed(x)} to {halves}") for x in reg.args[:2])
        left, right = (self._emit(f"sext {halves} {x} to {wide}") for x in split)
        products = self._emit(f"mul nsw {wide} {left}, {right}")
        even, odd = (
            self._emit(f"shufflevector {wide} {products}, {wide} poison, {_mask(lanes)}")
            for lanes in (range(0, count, 2), range(1, count, 2))
        )
        both = self._emit(f"add {kind} {even}, {odd}")
        return self._emit(f"add {self._typed(reg.args[2])}, {both}")

    def _lane_op(self, reg: Reg) -> str:
        kind, args = _type(reg.dtype, reg.lanes), reg.args
        if reg.op == "extract":
            return self._emit(f"extractelement {self._typed(args[0])}, i32 {reg.attr}")
        if reg.op == "shuffle":
            vectors = ", ".join(map(self._typed, args))
            return self._emit(f"shufflevector {vectors}, {_mask(reg.attr)}")
        vector = "poison"
        for lane, arg in enumerate(args):
            vector = self._emit(f"insertelement {kind} {vector}, {self._typed(arg)}, i32 {lane}")
        if reg.op == "vector":
            return vector
        assert reg.op == "splat", f"unknown op {reg.op}"
        mask = f"<{reg.lanes} x i32> zeroinitializer"
        return self._emit(f"shufflevector {kind} {vector}, {kind} poison, {mask}")

    def _extreme(self, reg: Reg) -> str:
        """Keep the left operand unless the right one beats it, so that a NaN on the left stays."""
        left, right = reg.args
        lower, higher = (left, right) if reg.op == "max" else (right, left)
        flags = _type(boolean, reg.lanes)
        less = _instruction("lt", reg.dtype)
        beats = self._emit(f"{less} {self._typed(lower)}, {self._name(higher)}")
        if reg.dtype.is_float and not (right.op == "const" and right.attr == right.attr):
            is_nan = self._emit(f"fcmp uno {self._typed(right)}, zeroinitializer")
            beats = self._emit(f"or {flags} {beats}, {is_nan}")
        return self._emit(f"select {flags} {beats}, {self._typed(right)}, {self._typed(left)}")

    def _convert(self, name: str, source: DType, target: DType, lanes: int) -> str:
        typed, kind = f"{_type(source, lanes)} {name}", _type(target, lanes)
        if _element(source) == _element(target):
            return name
        if target is boolean:
            return self._emit(f"{_instruction('ne', source)} {typed}, zeroinitializer")
        if source.is_float and not target.is_float:
            # Narrow types wrap, as in PyTorch. Out of range, the result is arbitrary but stable.
            wide = int32 if target.kind == "signed" and target.size <= 4 else int64
            converted = self._emit(f"fptosi {typed} to {_type(wide, lanes)}")
            frozen = self._emit(f"freeze {_type(wide, lanes)} {converted}")
            return self._convert(frozen, wide, target, lanes)
        widens = target.size > source.size or source is boolean
        if source.is_float:
            instruction = "fpext" if widens else "fptrunc"
        elif target.is_float:
            instruction = "sitofp" if source.kind == "signed" else "uitofp"
        else:
            instruction = "trunc" if not widens else "sext" if source.kind == "signed" else "zext"
        return self._emit(f"{instruction} {typed} to {kind}")
