"""A WebGPU adapter. Memory is bound in pages, and a program is encoded anew for each run."""

from __future__ import annotations

import operator
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gingham.errors import GinghamError
from gingham.graph.limits import Limits
from gingham.loops.ir import Function
from gingham.schedule.gpu.spec import describe_gpu, power_below
from gingham.schedule.positions import round_up
from gingham.settings import Settings
from gingham.targets.driver import BoundLaunch, Bytes
from gingham.targets.gpu.arguments import ALIGNMENT, MOST_FLOPS, Dispatch, WordLayout, WordTable
from gingham.targets.gpu.driver import MAX_SCALARS, SECTOR_LANES, GPUDriver, profile_of
from gingham.targets.registry import Found
from gingham.targets.webgpu.arrays import CELL_BYTES
from gingham.targets.webgpu.device import MOST_STAGED_BYTES, Command, Range, open_device, pointer_to
from gingham.targets.webgpu.printer import WORD_BYTES, Dialect, Printer, word_layout

# Metal has 31 places for buffers, some of which wgpu takes.
MOST_BINDINGS = 28
# A shader counts elements in 32 bits.
MOST_BYTES = 1 << 32
LARGEST_BUFFER = 1 << 31
# The pool hands a program the same few blocks again and again.
MOST_BIND_GROUPS = 8


@dataclass(frozen=True)
class WebGPUKernel:
    pipeline: Any
    group_layout: Any
    layout: WordLayout
    # For each buffer.
    pages: tuple[int, ...]
    # Zero if its words are in a uniform buffer.
    immediate_bytes: int


@dataclass(frozen=True, eq=False)
class SplitBuffer:
    """Memory as buffers of `step` bytes, and a last one for the rest."""

    buffers: tuple[Any, ...]
    step: int

    def ranges(self, start: int, stop: int, most: int) -> Iterator[Range]:
        while start < stop:
            number, offset = divmod(start, self.step)
            size = min(stop - start, self.step - offset, most)
            yield self.buffers[number], offset, size
            start += size


class WebGPUDriver(GPUDriver):
    builds_together = False

    def __init__(self, found: Found, settings: Settings, thread_count: Callable[[], int]) -> None:
        off = settings.features_off
        device = self.device = open_device(**found.place, off=off, cache_dir=settings.cache_dir)
        allowed, features = device.limits, device.features
        self._buffer_bytes = power_below(min(allowed["max-buffer-size"], LARGEST_BUFFER))
        page_bytes = power_below(
            min(allowed["max-storage-buffer-binding-size"], self._buffer_bytes)
        )
        self._most_bindings = min(allowed["max-storage-buffers-per-shader-stage"], MOST_BINDINGS)
        limits = Limits(
            SECTOR_LANES,
            # One is kept for the status of the program's checks.
            self._most_bindings - 1,
            ALIGNMENT,
            MAX_SCALARS,
            max_block_bytes=self._buffer_bytes,
            page_bytes=page_bytes,
            # Tests for NaN go by the bits.
            has_float64={"shader-f64", "shader-int64"} <= features,
            has_half_types="half" not in off,
            shares_host_memory=False,
        )
        profile = settings.gpu_profile or profile_of(f"{found.name} {device.info['vendor']}")
        if profile == "cpu":
            raise GinghamError("GINGHAM_GPU is 'cpu', which suits only OpenCL; unset it")
        threads = min(
            allowed["max-compute-invocations-per-workgroup"],
            allowed["max-compute-workgroup-size-x"],
        )
        local_bytes = allowed["max-compute-workgroup-storage-size"]
        units = None if settings.gpu_profile else found.compute_units
        spec = describe_gpu(profile, threads, local_bytes, units, limits)
        spec = replace(
            spec,
            has_subgroups="subgroup" in features,
            writes_lanes=False,
            # WGSL does not say how `pack2x16float` rounds, or what it makes of an overflow.
            conversions=() if "conversions" in off else ("from_float16",),
        )
        super().__init__(spec, found.memory_bytes, off)
        immediate_bytes = allowed["max-immediate-size"] * ("immediates" in features)
        self.dialect = Dialect("shader-int64" in features, immediate_bytes, page_bytes)
        self.identity = f"WebGPU {found.name} {found.driver}"

    def source(self, function: Function) -> str:
        return Printer(function, self.dialect).text()

    def compile(self, sources: Sequence[str]) -> bytes:
        """Return the source: WebGPU has no binaries. The driver and `dxc.py` keep their own."""
        (source,) = sources
        return source.encode()

    def load(self, binary: bytes, number: int, function: Function) -> WebGPUKernel:
        self.require_own_process()
        pages = tuple(function.pages.get(memory, 1) for memory in function.buffers)
        if sum(pages) > self._most_bindings:
            raise GinghamError(
                f"a kernel's tensors need {sum(pages)} bindings of up to "
                f"{self.dialect.page_bytes >> 20} MiB, and this adapter has {self._most_bindings}; "
                "use a smaller batch, or choose another device from `gingham devices`"
            )
        layout = word_layout(function)
        immediate_bytes = layout.count * WORD_BYTES * self.dialect.takes_immediately(layout)
        counted = zip(function.buffers, pages, strict=True)
        are_read_only = tuple(x in function.constants for x, count in counted for _ in range(count))
        pipeline, group_layout = self.device.create_pipeline(binary, are_read_only, immediate_bytes)
        return WebGPUKernel(pipeline, group_layout, layout, pages, immediate_bytes)

    def link(self, launches: Sequence[BoundLaunch], regions: int) -> EncodedProgram:
        return EncodedProgram(self, launches)

    def _create(self, nbytes: int) -> SplitBuffer:
        if nbytes > MOST_BYTES:
            raise MemoryError(f"WebGPU allows {MOST_BYTES >> 20:,} MiB in one piece")
        size, step = round_up(max(nbytes, 1), ALIGNMENT), self._buffer_bytes
        sizes = (min(size - start, step) for start in range(0, size, step))
        return SplitBuffer(tuple(map(self.device.create_buffer, sizes)), step)

    def _destroy(self, handle: SplitBuffer) -> None:
        """Destroy the buffers outright, since a cached bind group would keep them alive."""
        for buffer in handle.buffers:
            self.device.destroy(buffer)

    def fetch(self, memory: Any, start: int, stop: int) -> Callable[[], Bytes]:
        self.require_own_process()
        contents, end = np.empty(stop - start, np.uint8), 0
        waiting: list[tuple[Callable[[Bytes], None], Bytes]] = []

        def wait() -> Bytes:
            self.require_own_process()
            while waiting:
                copy_to, target = waiting.pop()
                copy_to(target)
            return contents

        for piece in memory.handle.ranges(start, stop, MOST_STAGED_BYTES):
            # One piece is staged at a time.
            wait()
            waiting.append((self.device.start_read(piece), contents[end : end + piece[2]]))
            end += piece[2]
        return wait

    def write(self, memory: Any, contents: Bytes) -> None:
        self.require_own_process()
        step = memory.handle.step
        for number, buffer in enumerate(memory.handle.buffers):
            self.device.write(buffer, contents[number * step : (number + 1) * step])

    def _wait(self) -> None:
        self.device.finish()


class EncodedProgram:
    def __init__(self, driver: WebGPUDriver, launches: Sequence[BoundLaunch]) -> None:
        device = driver.device
        self._driver, self._count = driver, len(launches)
        most_tasks = device.limits["max-compute-workgroups-per-dimension"]
        self._table = WordTable(
            launches, ALIGNMENT // WORD_BYTES, (driver.spec.busy_groups, most_tasks)
        )
        self._uniforms = None
        if not all(dispatch.launch.kernel.immediate_bytes for dispatch in self._table.dispatches):
            self._uniforms = device.create_buffer(self._table.words.nbytes, is_uniform=True)
        self.submissions: list[list[_BoundDispatch]] = []
        self._works: list[int] = []
        for dispatch in self._table.dispatches:
            work = dispatch.work
            if not self._works or self._works[-1] + work >= MOST_FLOPS:
                self.submissions.append([])
                self._works.append(0)
            self._works[-1] += work
            self.submissions[-1].append(
                _BoundDispatch(driver, dispatch, self._table, self._uniforms)
            )

    def run(self, regions: Sequence[Any], scalars: bytes, times: list[float] | None = None) -> None:
        driver, device = self._driver, self._driver.device
        driver.require_own_process()
        self._table.fill(scalars)
        blocks = [region.handle for region in regions]
        # All that can fail comes before the first submission.
        submissions = [[step.command(blocks) for step in steps] for steps in self.submissions]
        if self._uniforms:
            device.write(self._uniforms, self._table.words.view(np.uint8))
        if times is None:
            for commands, work in zip(submissions, self._works, strict=True):
                device.run(commands, work)
            return
        device.finish()
        times += [0.0] * self._count
        every = (command for commands in submissions for command in commands)
        for dispatch, command in zip(self._table.dispatches, every, strict=True):
            start = time.perf_counter()
            device.run([command], dispatch.work)
            device.finish()
            times[dispatch.number] += time.perf_counter() - start


class _BoundDispatch:
    """A dispatch, with its command for each set of blocks that it has met lately."""

    def __init__(
        self, driver: WebGPUDriver, dispatch: Dispatch, table: WordTable, uniforms: Any
    ) -> None:
        self._driver, self._dispatch, self._uniforms = driver, dispatch, uniforms
        self._words = pointer_to(table.words[dispatch.first_word :])
        self._own_blocks = operator.itemgetter(*(address.region for address in dispatch.addresses))
        self._commands: dict[object, Command] = {}

    def command(self, blocks: Sequence[SplitBuffer]) -> Command:
        key, commands = self._own_blocks(blocks), self._commands
        if key not in commands:
            if len(commands) == MOST_BIND_GROUPS:
                del commands[next(iter(commands))]
            kernel, tasks = self._dispatch.launch.kernel, self._dispatch.tasks
            group = self._driver.device.create_bind_group(kernel.group_layout, self._ranges(blocks))
            commands[key] = kernel.pipeline, group, self._words, kernel.immediate_bytes, tasks
        return commands[key]

    def _ranges(self, blocks: Sequence[SplitBuffer]) -> Iterator[Range]:
        dispatch, kernel = self._dispatch, self._dispatch.launch.kernel
        for address in dispatch.addresses:
            stop = address.offset + round_up(max(address.nbytes, 1), CELL_BYTES)
            page_bytes = self._driver.dialect.page_bytes
            yield from blocks[address.region].ranges(address.offset, stop, page_bytes)
        if not kernel.immediate_bytes:
            size = round_up(kernel.layout.count * WORD_BYTES, CELL_BYTES)
            yield self._uniforms, dispatch.first_word * WORD_BYTES, size
