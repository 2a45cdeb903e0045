"""The vendors' matrix instructions that OpenCL reaches, and which device has which."""

import re
from typing import Any

from gingham.graph.dtypes import DType, bfloat16, float16
from gingham.schedule.gpu.matrix_unit import Fragment, MatrixUnit, grid_of

_BOTH = (float16, bfloat16)
_STILL, _DOWN, _ACROSS = (0, 0), (1, 0), (0, 1)
_EIGHT_DOWN = grid_of(range(8), range(1))


def _line(words: int) -> tuple[tuple[int, int], ...]:
    return grid_of(range(1), range(words))


# The order of steps is free if both factors agree, so a thread takes neighbouring words.
AMPERE = MatrixUnit(
    "mma.m16n8k16",
    _BOTH,
    threads=32,
    minors=4,
    rows=16,
    columns=8,
    depth=16,
    left=Fragment(_DOWN, (0, 2), grid_of(range(0, 16, 8), range(2))),
    right=Fragment(_DOWN, (0, 2), _line(2)),
    totals=Fragment(_DOWN, (0, 2), ((0, 0), (0, 1), (8, 0), (8, 1))),
    padding=8,
)
TURING = AMPERE._replace(name="mma.m16n8k8", halves=(float16,))
RDNA3 = MatrixUnit(
    "wmma",
    _BOTH,
    threads=32,
    minors=16,
    rows=16,
    columns=16,
    depth=16,
    left=Fragment(_STILL, _DOWN, _line(8)),
    right=Fragment(_STILL, _DOWN, _line(8)),
    totals=Fragment(_DOWN, _ACROSS, grid_of(range(0, 16, 2), range(1))),
    padding=4,
)
RDNA4 = RDNA3._replace(
    name="wmma.gfx12",
    left=Fragment((0, 4), _DOWN, _line(4)),
    right=Fragment((0, 4), _DOWN, _line(4)),
    totals=Fragment((8, 0), _ACROSS, _EIGHT_DOWN),
)
# No matrix unit, but two products of halves in one instruction.
RDNA2 = MatrixUnit(
    "dot2",
    (float16,),
    threads=1,
    minors=1,
    rows=1,
    columns=1,
    depth=4,
    left=Fragment(_STILL, _STILL, _line(2)),
    right=Fragment(_STILL, _STILL, _line(2)),
    totals=Fragment(_STILL, _STILL, _line(1)),
    padding=2,
)
ALCHEMIST = MatrixUnit(
    "dpas.8",
    _BOTH,
    threads=8,
    minors=8,
    rows=8,
    columns=8,
    depth=16,
    left=Fragment(_STILL, _ACROSS, _EIGHT_DOWN),
    right=Fragment(_STILL, _DOWN, _line(8)),
    totals=Fragment(_STILL, _ACROSS, _EIGHT_DOWN),
    padding=4,
    registers=54,
)
# The instruction takes one half of each row from a thread, so two threads read the same word.
BATTLEMAGE = ALCHEMIST._replace(
    name="dpas.16",
    threads=16,
    minors=2,
    columns=16,
    left=Fragment(_ACROSS, _STILL, _EIGHT_DOWN),
    right=Fragment((2, 0), _DOWN, _line(8)),
    totals=Fragment((0, 2), _ACROSS, _EIGHT_DOWN),
)
UNITS = (AMPERE, TURING, RDNA3, RDNA4, RDNA2, ALCHEMIST, BATTLEMAGE)
_AMD_CHIPS = {r"gfx11[05]\d": RDNA3, r"gfx120\d": RDNA4, r"gfx(906|101[12]|103\d)": RDNA2}


def unit_of(device: Any) -> MatrixUnit | None:
    extensions = device.extensions.split()
    if "cl_intel_subgroup_matrix_multiply_accumulate" in extensions:
        return ALCHEMIST if min(device.sub_group_sizes_intel) == 8 else BATTLEMAGE
    if "cl_nv_device_attribute_query" in extensions:
        capability = device.compute_capability_major_nv, device.compute_capability_minor_nv
        # The GTX 16 series and its kin take Turing's instruction, but have no tensor cores.
        has_cores = capability == (7, 5) and re.search(r"RTX|\bT4\b", device.name)
        return AMPERE if capability >= (8, 0) else TURING if has_cores else None
    found = (unit for chips, unit in _AMD_CHIPS.items() if re.match(chips, device.name))
    return next(found, None) if "cl_khr_fp16" in extensions else None


def preamble(unit: MatrixUnit) -> str:
    """What comes just before a kernel that uses the unit."""
    if unit in (ALCHEMIST, BATTLEMAGE):
        return f"__attribute__((intel_reqd_sub_group_size({unit.threads})))\n"
    return "#pragma OPENCL EXTENSION cl_khr_fp16 : enable\n" * (unit in _AMD_CHIPS.values())


def accumulation(unit: MatrixUnit, half: DType, left: str, right: str, totals: str) -> str:
    """The statements that add a product to `totals`. The factors are vectors of ints."""
    kind = "f16" if half is float16 else "bf16"
    if unit is AMPERE:
        return _mma(unit, kind, totals, _words(left, 0, 1, 2, 3), _words(right, 0, 1))
    if unit is TURING:
        return " ".join(
            _mma(unit, kind, totals, _words(left, 2 * n, 2 * n + 1), _words(right, n))
            for n in range(2)
        )
    if unit in (ALCHEMIST, BATTLEMAGE):
        if unit is BATTLEMAGE:
            left = f"convert_short8({left} >> (int)(get_local_id(0) % 2 * 16))"
        function = f"intel_sub_group_{kind}_{kind}_matrix_mad_k16"
        return f"{totals} = {function}({left}, {right}, {totals});"
    if unit is RDNA2:
        words = zip(_words(left, 0, 1), _words(right, 0, 1), strict=True)
        return " ".join(
            f"{totals} = __builtin_amdgcn_fdot2(as_half2({a}), as_half2({b}), {totals}, false);"
            for a, b in words
        )
    cast = f"as_{'half' if half is float16 else 'short'}{2 * len(unit.left.offsets)}"
    function = f"__builtin_amdgcn_wmma_f32_16x16x16_{kind}_w32{'_gfx12' * (unit is RDNA4)}"
    return f"{totals} = {function}({cast}({left}), {cast}({right}), {totals});"


def _words(vector: str, *lanes: int) -> list[str]:
    return [f"{vector}.s{lane}" for lane in lanes]


def _mma(unit: MatrixUnit, kind: str, totals: str, left: list[str], right: list[str]) -> str:
    def group(first: int, count: int) -> str:
        return "{" + ", ".join(f"%{n}" for n in range(first, first + count)) + "}"

    name = unit.name.replace("mma.", "mma.sync.aligned.") + f".row.col.f32.{kind}.{kind}.f32"
    groups = group(0, 4), group(4, len(left)), group(4 + len(left), len(right)), group(0, 4)
    # An operand that is written must be a variable of its own.
    sums = [f"sum{n}" for n in range(4)]
    held = ", ".join(f"{own} = {totals}.s{n}" for n, own in enumerate(sums))
    written = ", ".join(f'"+f"({own})' for own in sums)
    read = ", ".join(f'"r"({word})' for word in left + right)
    instruction = f'__asm__ volatile("{name} {", ".join(groups)};" : {written} : {read});'
    return f"{{ float {held}; {instruction} {totals} = (float4)({', '.join(sums)}); }}"
