"""The `llvm` device: compiles for the host, and runs a whole program in one native call."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gingham.graph.dtypes import bfloat16
from gingham.graph.kernel import Buffer
from gingham.graph.limits import AttentionLimits, Limits
from gingham.graph.passes.pipeline import Fused
from gingham.loops.ir import Function, Launch, ScalarArgument
from gingham.schedule import cpu
from gingham.schedule.cache import ScheduleCache
from gingham.schedule.cpu.spec import CPUSpec
from gingham.schedule.trial import Autotuner
from gingham.settings import Settings
from gingham.targets.driver import Address, BoundLaunch, Bytes
from gingham.targets.llvm import memory
from gingham.targets.llvm.blas import blas_symbols
from gingham.targets.llvm.compiler import Compiler, Loaded
from gingham.targets.llvm.memory import HostMemory
from gingham.targets.llvm.printer import KERNEL_NAME, Printer
from gingham.targets.llvm.processors import host_processor
from gingham.targets.llvm.threads import Team, make_team, yield_function
from gingham.targets.llvm.walker import (
    MICROTASK_NAME,
    OPENMP_WALKER_NAME,
    ROW_LENGTH,
    WALKER_NAME,
    Header,
    Row,
    walker_source,
)
from gingham.targets.registry import Found

# More streams than this defeat the prefetchers and the registers that hold their addresses.
MAX_BUFFERS = 24


@dataclass(frozen=True)
class NativeKernel:
    code: Loaded
    address: int
    local_bytes: int


class LLVMDriver:
    """The walker, the templates and the printer load at first use. A short script needs none."""

    builds_together = False
    compiles_in_parallel = True
    is_tuned = False

    def __init__(self, found: Found, settings: Settings, thread_count: Callable[[], int]) -> None:
        self._processor = processor = host_processor(settings.instruction_set)
        self.instructions = processor.instructions
        self._blas = blas_symbols(settings.blas, processor.instructions.name)
        self._has_pairs = "+avx512bf16" in processor.features.split(",")
        self.thread_count = thread_count
        self._portable_threads = settings.portable_threads
        self._local = memory.allocate(0)
        self.limits = Limits(
            self.instructions.vector_bytes // 4,
            MAX_BUFFERS,
            memory.ALIGNMENT,
            winograd_channels=16,
            stores_transforms=False,
            attention=AttentionLimits(fewest_queries=12),
            narrow_factors=(bfloat16,),
        )
        self._compiler = Compiler(processor, self._blas)
        self.identity = self._compiler.identity

    @functools.cached_property
    def team(self) -> Team:
        walker = self._compiler.compile(walker_source(self._processor.triple))
        loaded = self._compiler.load(walker, WALKER_NAME, OPENMP_WALKER_NAME, MICROTASK_NAME)
        return make_team(loaded, self._portable_threads)

    @functools.cached_property
    def _schedules(self) -> ScheduleCache[CPUSpec]:
        return ScheduleCache(cpu.schedule_kernel)

    def spec(self) -> CPUSpec:
        """The processor, with the number of threads that PyTorch allows now."""
        isa = self.instructions
        sizes = isa.vector_bytes, isa.tile_vectors, isa.accumulators, isa.unroll
        conversions = () if isa.name == "baseline" else ("from_float16",)
        return CPUSpec(*sizes, self.thread_count(), bool(self._blas), self._has_pairs, conversions)

    def schedule_settings(self) -> Hashable:
        return self.thread_count()

    def schedule(self, fused: Fused, autotuner: Autotuner) -> tuple[list[Launch], Buffer | None]:
        return cpu.schedule(fused, self.spec(), self._schedules), None

    def source(self, function: Function) -> str:
        return Printer(function).text()

    def compile(self, sources: Sequence[str]) -> bytes:
        (source,) = sources
        return self._compiler.compile(source)

    def assembly(self, source: str) -> str:
        return self._compiler.assembly(source)

    def load(self, binary: bytes, number: int, function: Function) -> NativeKernel:
        code = self._compiler.load(binary, KERNEL_NAME)
        return NativeKernel(code, code.addresses[KERNEL_NAME], function.local_bytes)

    def link(self, launches: Sequence[BoundLaunch], regions: int) -> NativeProgram:
        return NativeProgram(self, launches, regions)

    def allocate(self, nbytes: int) -> HostMemory:
        return memory.allocate(nbytes)

    def fetch(self, block: Any, start: int, stop: int) -> Callable[[], Bytes]:
        return lambda: block.contents[start:stop]

    def write(self, block: Any, contents: Bytes) -> None:
        block.contents[: contents.nbytes] = contents

    def finish(self) -> None:
        """Do nothing: a run has ended by the time that it returns."""

    def adopt(self, contents: Bytes) -> HostMemory:
        return HostMemory(contents)

    def local_memory(self, nbytes: int) -> int:
        if self._local.nbytes < nbytes:
            self._local = memory.allocate(nbytes)
        return self._local.address


class NativeProgram:
    """A program as a table for `walker.py`. An argument is a fixed part plus a run's word."""

    def __init__(self, driver: LLVMDriver, launches: Sequence[BoundLaunch], regions: int) -> None:
        self._driver = driver
        self._kernels = [launch.kernel for launch in launches]
        self._threads = min(
            driver.thread_count(), max((launch.tasks for launch in launches), default=1)
        )
        # The walker marks the start of each thread's local memory, used or not.
        self._local_bytes = max([memory.ALIGNMENT, *(k.local_bytes for k in self._kernels)])
        # Taken now, so that a run allocates nothing.
        driver.local_memory(self._threads * self._local_bytes)

        # The words are: zero, the regions' addresses, the scalars.
        def split(argument: Address | ScalarArgument | int) -> tuple[int, int]:
            if isinstance(argument, Address):
                return argument.offset, 1 + argument.region
            if isinstance(argument, ScalarArgument):
                return 0, 1 + regions + argument.formula.attr
            return argument, 0

        pairs = [split(argument) for launch in launches for argument in launch.arguments]
        self._fixed, self._word = np.array(pairs, np.int64).reshape(-1, 2).T.copy()
        self._arguments = np.empty_like(self._fixed)

        rows = 1 + len(launches)
        claims_per_thread = -(-rows // ROW_LENGTH) * ROW_LENGTH
        claim_rows = self._threads * claims_per_thread // ROW_LENGTH
        # The table and, after it, the claims. A run starts by copying this.
        self._initial = np.zeros((rows + claim_rows, ROW_LENGTH), np.int64)
        self._block = memory.allocate(self._initial.nbytes)
        self._table = self._block.contents.view(np.int64).reshape(self._initial.shape)
        header = self._initial[0]
        header[Header.THREADS] = self._threads
        header[Header.LOCAL_BYTES] = self._local_bytes
        header[Header.CLAIMS] = self._table[rows].ctypes.data
        header[Header.CLAIMS_PER_THREAD] = claims_per_thread
        header[Header.YIELD_FUNCTION] = yield_function()
        header[Header.THREAD_FUNCTION] = driver.team.thread_function
        address = self._arguments.ctypes.data
        for row, launch in zip(self._initial[1:rows], launches, strict=True):
            row[Row.KERNEL] = launch.kernel.address
            row[Row.ARGUMENTS] = address
            row[Row.TASKS] = launch.tasks
            row[Row.FLAG] = 0 if launch.flag is None else address + 8 * launch.flag
            address += 8 * len(launch.arguments)

    def run(
        self, regions: Sequence[Any], scalars: bytes, times: list[float] | None = None
    ) -> int | None:
        addresses = np.array([0, *[region.address for region in regions]], np.int64)
        words = np.concatenate((addresses, np.frombuffer(scalars, np.int64)))
        np.add(self._fixed, words[self._word], out=self._arguments)
        if times is None:
            return self._walk(0, len(self._kernels))
        for number in range(len(self._kernels)):
            start = time.perf_counter()
            failed = self._walk(number, number + 1)
            times.append(time.perf_counter() - start)
            if failed is not None:
                return failed
        return None

    def _walk(self, first: int, end: int) -> int | None:
        self._table[:] = self._initial
        header = self._table[0]
        header[Header.FIRST_ROW], header[Header.END_ROW] = 1 + first, 1 + end
        header[Header.LOCAL_MEMORY] = self._driver.local_memory(self._threads * self._local_bytes)
        self._driver.team.run(self._block.address, self._threads)
        failed_row = int(header[Header.FAILED_ROW])
        return failed_row - 1 if failed_row else None
