"""What the CPU schedules need to know about a processor."""

from dataclasses import dataclass

from gingham.graph.dtypes import DType

# More tasks than threads even out cores of unequal speed, and threads that start late.
TASKS_PER_THREAD = 48


@dataclass(frozen=True)
class CPUSpec:
    vector_bytes: int
    # A contraction's register tile is this many vectors wide, and uses this many accumulators.
    tile_vectors: int
    accumulators: int
    # The steps in each turn of its innermost loop.
    unroll: int
    threads: int
    has_blas: bool
    # True with AVX-512 BF16, which multiplies pairs of bfloat16s in one instruction.
    has_bfloat16_pairs: bool
    # `from_float16`, if that is an instruction.
    conversions: tuple[str, ...]

    def lanes(self, dtype: DType) -> int:
        return self.vector_bytes // dtype.size

    def tasks_for(self, work: int, least_per_task: int) -> int:
        if self.threads == 1:
            return 1
        return max(1, min(self.threads * TASKS_PER_THREAD, work // least_per_task))
