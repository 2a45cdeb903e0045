"""The instruction sets that kernels are tuned for."""

from dataclasses import dataclass

from llvmlite import binding as llvm

from gingham.errors import GinghamError


@dataclass(frozen=True)
class InstructionSet:
    name: str
    architectures: tuple[str, ...]
    needs: tuple[str, ...]
    # The oldest processor that has it, for LLVM.
    cpu: str
    vector_bytes: int
    tile_vectors: int
    accumulators: int
    unroll: int


_X86 = ("x86_64",)
_AVX512 = ("avx512f", "avx512vl", "avx512bw", "avx512dq")
# Best first. A tile's accumulators leave registers for a row of the panel and a broadcast, and
# without FMA for a product too. Unrolled, the last two make LLVM spill registers.
INSTRUCTION_SETS = (
    InstructionSet("avx512", _X86, _AVX512, "x86-64-v4", 64, 4, 24, 4),
    InstructionSet("avx2", _X86, ("avx2", "fma", "f16c"), "x86-64-v3", 32, 2, 12, 4),
    InstructionSet("neon", ("aarch64", "arm64"), (), "generic", 16, 4, 24, 1),
    InstructionSet("baseline", (), (), "generic", 16, 2, 10, 1),
)


@dataclass(frozen=True)
class Processor:
    instructions: InstructionSet
    triple: str
    cpu: str
    features: str = ""


def host_instruction_sets() -> list[InstructionSet]:
    architecture = llvm.get_process_triple().split("-")[0]
    features = llvm.get_host_cpu_features() if architecture in _X86 else {}
    return [
        candidate
        for candidate in INSTRUCTION_SETS
        if architecture in (candidate.architectures or (architecture,))
        and all(map(features.get, candidate.needs))
    ]


def host_processor(limit: str | None = None) -> Processor:
    """This machine's processor, or one with only the instruction set named `limit`."""
    available = {candidate.name: candidate for candidate in host_instruction_sets()}
    best, triple = next(iter(available.values())), llvm.get_process_triple()
    if limit is None or limit == best.name:
        features = llvm.get_host_cpu_features().flatten() if best.architectures == _X86 else ""
        return Processor(best, triple, llvm.get_host_cpu_name(), features)
    if limit not in available:
        raise GinghamError(
            f"GINGHAM_CPU is {limit!r}, but this processor offers: {', '.join(available)}"
        )
    return Processor(available[limit], triple, available[limit].cpu)
