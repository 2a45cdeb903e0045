"""Compiles OpenCL kernels with the GPU vendors' own compilers, and reads what comes out."""

import itertools
import json
import re
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from support import ROOT, run_program, run_python

from gingham.targets.opencl.printer import KERNEL_NAME

HERE = Path(__file__).parent
TOOLS = ROOT / ".stand-ins/compilers"
LIBRARIES = TOOLS / "root/usr/lib"
OPTIONS = ["-w", "-cl-fp32-correctly-rounded-divide-sqrt"]
CLANG = ["clang-19", "-x", "cl", "-cl-std=CL1.2", "-O3", "-S", *OPTIONS]
# A compiler takes longer to start than to compile a small kernel.
KERNELS_IN_A_FILE = 24
PRODUCTS = ("contract", "winograd fused", "attention")


class Compiled(NamedTuple):
    spilled_bytes: int
    registers: int = 0
    # Of all the instructions in the loop that has the most multiply-adds.
    fma_share: float = 0
    # The matrix instructions and all the instructions, in the loop that has the most of those.
    matrix_loop: tuple[int, int] = (0, 1)


def _counted(loops, fma_pattern, matrix_pattern):
    def busiest(pattern):
        counts = [(sum(bool(re.match(pattern, op)) for op in ops), len(ops)) for ops in loops]
        return max(counts, key=lambda count: (count[0], -count[1]), default=(0, 1))

    loops = list(loops)
    fmas, total = busiest(fma_pattern)
    return fmas / total, busiest(matrix_pattern)


def _linking(library):
    return ["-Xclang", "-mlink-builtin-bitcode", "-Xclang", library]


def _amd_loops(assembly):
    loops, header = defaultdict(list), None
    for line in assembly.splitlines():
        # LLVM's comments say which loop each block is in.
        if block := re.match(r"\S*(BB\d+_\d+):|; %bb", line):
            inside = re.search(r"Header=(BB\d+_\d+)", line)
            header = inside[1] if inside else block[1] if "Loop Header" in line else None
        elif header and (op := re.match(r"\s+([a-z]\S+)", line)):
            loops[header].append(op[1])
    return loops.values()


def for_amd(file, chip):
    libraries = next(LIBRARIES.glob("**/ocml.bc")).parent
    target = ["-target", "amdgcn-amd-amdhsa", f"-mcpu={chip}"]
    listing = file.with_suffix(".s")
    # The libraries predate RDNA 3, and nothing that kernels call differs from RDNA 2's.
    version, wide = ("1030", "off") if len(chip) > len("gfx803") else (chip[3:], "on")
    names = ["opencl", "ocml", "ockl", f"oclc_isa_version_{version}", "oclc_abi_version_500"]
    names += [f"oclc_{x}_off" for x in ("daz_opt", "unsafe_math", "finite_only")]
    names += ["oclc_correctly_rounded_sqrt_on", f"oclc_wavefrontsize64_{wide}"]
    linked = [word for name in names for word in _linking(libraries / f"{name}.bc")]
    run_program(*CLANG, *target, "-nogpulib", *linked, file, "-o", listing)
    pattern = r"^k\d+:(.*?); Kernel info:.*?; NumVgprs: (\d+).*?; ScratchSize: (\d+)"
    return [
        Compiled(
            int(spill),
            int(registers),
            *_counted(_amd_loops(code), r"v_(dual_)?(fmac?|ma[cd])_f32", "v_wmma|v_dot2"),
        )
        for code, registers, spill in re.findall(pattern, listing.read_text(), re.S | re.M)
    ]


def _nvidia_loops(assembly):
    """A loop lasts from a label to a branch back to it."""
    ops, labels = [], {}
    for line in assembly.splitlines():
        if label := re.match(r"(\.L_\w+):", line):
            labels[label[1]] = len(ops)
        elif op := re.match(r"\s+/\*\w+\*/\s+(?:@\S+ )?(\w+)(?:.*`\((\S+)\))?", line):
            ops.append(op[1])
            if op[1] == "BRA" and op[2] in labels:
                yield ops[labels[op[2]] :]


def for_nvidia(file, chip):
    target = ["-target", "nvptx64-nvidia-nvcl", f"-march={chip}"]
    target += ["-Xclang", "-target-feature", "-Xclang", "+ptx71"]
    ptx, binary = file.with_suffix(".ptx"), file.with_suffix(".cubin")
    run_program(*CLANG, *target, *_linking(LIBRARIES / "clc/nvptx64--nvidiacl.bc"), file, "-o", ptx)
    ptxas, nvdisasm = (next(TOOLS.glob(f"nvidia/**/bin/{name}")) for name in ("ptxas", "nvdisasm"))
    report = run_program(ptxas, "-v", f"-arch={chip}", ptx, "-o", binary).stderr
    listing = run_program(nvdisasm, "-c", binary).stdout
    code = dict(re.findall(r"^\.text\.k(\d+):(.*?)(?=^//-----|\Z)", listing, re.S | re.M))
    figures = re.findall(r"for k(\d+)\n.*?(\d+) bytes spill stores.*\n.*Used (\d+) reg", report)
    return [
        Compiled(int(spill), int(registers), *_counted(_nvidia_loops(code[number]), "FFMA", "HMMA"))
        for number, spill, registers in sorted(figures, key=lambda row: int(row[0]))
    ]


def for_intel(file, chip):
    folders = (LIBRARIES, *LIBRARIES.glob("*-gnu"), *LIBRARIES.glob("*-gnu/intel-opencl"))
    where = {"cwd": file.parent, "LD_LIBRARY_PATH": ":".join(map(str, folders))}
    ocloc, named = TOOLS / "root/usr/bin/ocloc", ["-output", file.stem, "-output_no_suffix"]
    options = ["-device", chip, "-options", " ".join(OPTIONS)]
    if ALL_CHIPS[chip].matrix_unit:
        # This release has the functions, and does not offer them yet.
        extension = "cl_intel_subgroup_matrix_multiply_accumulate"
        options += ["-internal_options", f"-cl-ext=+all,+{extension} -D{extension}"]
    run_program(ocloc, "compile", "-q", "-file", file, *options, *named, **where)
    binary = next(
        path for path in (file.with_suffix(".bin"), file.with_suffix("")) if path.exists()
    )
    dump = file.with_suffix(".dump")
    run_program(ocloc, "disasm", "-file", binary, "-device", chip, "-dump", dump, **where)
    # Kernels that were compiled a second time, to spare registers, come last.
    spills = {}
    for kernel in (dump / "PTM.txt").read_text().split("KernelName")[1:]:
        if named := re.match(r"\s+k(\d+)", kernel):
            # The second word of token 18 is the size of the scratch memory.
            token = re.search(r"Token 18\n.*\n\s*Hex (.*)", kernel)
            size = bytes(int(x, 16) for x in token[1].split()[4:8]) if token else b""
            spills[int(named[1])] = int.from_bytes(size, "little")
    return [Compiled(spills[number]) for number in sorted(spills)]


class Chip(NamedTuple):
    # Whose tile shapes it takes.
    profile: str
    compiler: Callable
    matrix_unit: str = ""


CHIPS = {
    "skl": Chip("intel", for_intel),
    "gfx803": Chip("amd", for_amd),
    "gfx1030": Chip("amd", for_amd, "dot2"),
    "sm_86": Chip("nvidia", for_nvidia, "mma.m16n8k16"),
}
# Only their matrix units differ from those.
MATRIX_CHIPS = {
    "acm-g10": Chip("intel", for_intel, "dpas.8"),
    "pvc": Chip("intel", for_intel, "dpas.16"),
    "gfx1100": Chip("amd", for_amd, "wmma"),
    "gfx1200": Chip("amd", for_amd, "wmma.gfx12"),
    "sm_75": Chip("nvidia", for_nvidia, "mma.m16n8k8"),
}
ALL_CHIPS = CHIPS | MATRIX_CHIPS


def compiled(sources, chip, folder):
    """Map each kernel's source to what the chip's compiler makes of it."""
    found, waiting = {}, iter(dict.fromkeys(sources))
    while batch := list(itertools.islice(waiting, KERNELS_IN_A_FILE)):
        named = (
            f"#define {KERNEL_NAME} k{n}\n{source}#undef {KERNEL_NAME}\n"
            for n, source in enumerate(batch)
        )
        file = folder / f"{chip}_{len(found)}.cl"
        file.write_text("#pragma OPENCL EXTENSION cl_khr_fp64 : enable\n" + "".join(named))
        found.update(zip(batch, ALL_CHIPS[chip].compiler(file, chip), strict=True))
    return found


def steps_of(workloads, chip, folder, target="opencl"):
    """For each workload, the launches of its first two steps, as `launches.py` describes them."""
    profile, _, unit = ALL_CHIPS[chip]
    target = f"{target}:{unit}"
    variables = {"GINGHAM_GPU": profile, "GINGHAM_CACHE_DIR": str(folder / "cache")}
    return json.loads(run_python(HERE / "launches.py", target, *workloads, **variables).stdout)


def products_of(step, chip, folder):
    """The step's matmuls, convolutions and attention, each with what the compiler makes of it."""
    products = [launch for launch in step if launch["label"].startswith(PRODUCTS)]
    results = compiled((launch["source"] for launch in products), chip, folder)
    return [(launch, results[launch["source"]]) for launch in products]


def fma_share_of_most(products, most=0.9):
    """The share of multiply-adds reached by the products that make up `most` of the work."""
    ranked = sorted(((result.fma_share, x["flops"]) for x, result in products), reverse=True)
    totals = list(itertools.accumulate(flops for _, flops in ranked))
    return next(
        share for (share, _), n in zip(ranked, totals, strict=True) if n >= most * totals[-1]
    )
