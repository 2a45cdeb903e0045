"""An OpenCL device: one queue, in order, which is waited for only by a read."""

from __future__ import annotations

import contextlib
import functools
import re
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyopencl as cl

from gingham.errors import GinghamError
from gingham.graph.limits import Limits
from gingham.loops.ir import Function
from gingham.schedule.gpu.spec import describe_gpu
from gingham.settings import Settings, only_opencl_vendors
from gingham.targets.driver import BoundLaunch, Bytes
from gingham.targets.gpu.arguments import ALIGNMENT, WordLayout, WordTable
from gingham.targets.gpu.driver import MAX_SCALARS, SECTOR_LANES, GPUDriver, profile_of
from gingham.targets.gpu.watchdog import Watchdog
from gingham.targets.opencl.exchanges import exchange_of
from gingham.targets.opencl.matrices import unit_of
from gingham.targets.opencl.pinned import PinnedBlocks
from gingham.targets.opencl.printer import KERNEL_NAME, WORDS_PER_ARGUMENT, Printer, word_layout
from gingham.targets.registry import Found

# With their words, these fit in the 1,024 bytes of arguments that every device takes.
MAX_BUFFERS = 24
# Keeps a dispatch's threads countable in 32 bits, and its time short.
MOST_TASKS = 1 << 18
# The host waits rather than queue more programs, and copies, than this.
MOST_PENDING = 16
# With these, a command was not queued. Any other failure may be that of earlier work.
_NO_MEMORY = (cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE, cl.status_code.OUT_OF_HOST_MEMORY)
_DOUBLES = "#pragma OPENCL EXTENSION cl_khr_fp64 : enable\n"


@functools.cache
def open_queue(platform: int, device: int, vendors: str | None = None) -> Any:
    with only_opencl_vendors(vendors):
        chosen = cl.get_platforms()[platform].get_devices()[device]
    return cl.CommandQueue(cl.Context([chosen]))


@functools.cache
def _watchdog_of(queue: Any) -> Watchdog:
    watchdog = Watchdog(is_software=bool(queue.device.type & cl.device_type.CPU))
    watchdog.kept.append(queue)
    return watchdog


@functools.cache
def _pinned_blocks_of(queue: Any) -> PinnedBlocks:
    watchdog = _watchdog_of(queue)

    def pin(nbytes: int) -> Bytes | None:
        access: Any = cl.map_flags.READ | cl.map_flags.WRITE
        try:
            buffer = cl.Buffer(queue.context, cl.mem_flags.ALLOC_HOST_PTR, nbytes)
            block: Bytes = watchdog.call(
                lambda: cl.enqueue_map_buffer(queue, buffer, access, 0, (nbytes,), np.dtype("u1"))[
                    0
                ]
            )
        except cl.Error:
            return None
        watchdog.kept.insert(0, block)
        return block

    return PinnedBlocks(pin)


def is_rdna(device: Any) -> bool:
    return bool(re.match(r"gfx1\d\d\d", device.name))


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except cl.Error as error:
        raise GinghamError(
            f"the OpenCL driver failed ({error}); update it, or choose another device from "
            "`gingham devices`"
        ) from error


@dataclass(frozen=True)
class OpenCLKernel:
    handle: Any
    threads: int
    layout: WordLayout


class OpenCLDriver(GPUDriver):
    builds_together = True

    def __init__(self, found: Found, settings: Settings, thread_count: Callable[[], int]) -> None:
        with _explained():
            self.queue = open_queue(**found.place)
        device = self._device = self.queue.device
        profile = profile_of(f"{device.name} {device.vendor}")
        if device.type & cl.device_type.CPU and profile != "emulated":
            profile = "other" if device.type & cl.device_type.GPU else "cpu"
        units = device.max_compute_units if settings.gpu_profile in (None, profile) else None
        profile = settings.gpu_profile or profile
        off = settings.features_off
        limits = Limits(
            max(device.native_vector_width_float, 4) if profile == "cpu" else SECTOR_LANES,
            MAX_BUFFERS,
            ALIGNMENT,
            MAX_SCALARS,
            max_block_bytes=device.max_mem_alloc_size,
            has_float64="cl_khr_fp64" in device.extensions.split() and "float64" not in off,
            has_half_types="half" not in off,
            shares_host_memory=False,
        )
        threads = min(device.max_work_group_size, device.max_work_item_sizes[0])
        spec = describe_gpu(profile, threads, device.local_mem_size, units, limits)
        if "conversions" not in off:
            spec = replace(spec, conversions=("from_float16", "to_float16"))
        if "matrices" not in off and (unit := unit_of(device)):
            spec = spec.with_matrix_unit(unit)
        # Older Radeons would be left one wave.
        if profile == "nvidia" or is_rdna(device):
            spec = spec.with_fused_winograd()
        self.exchange = None if "subgroups" in off else exchange_of(device)
        if self.exchange:
            spec = replace(spec, exchange_width=self.exchange.width)
        super().__init__(spec, device.global_mem_size, off)
        self._options = ["-w"]
        if device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT:
            self._options.append("-cl-fp32-correctly-rounded-divide-sqrt")
        versions = (device.platform.version, device.name, device.version, device.driver_version)
        # PoCL keeps binaries on disk by itself, and compiles everything again to hand one over.
        self._keeps_source = spec.is_cpu and "Portable Computing" in device.platform.name
        self.identity = " ".join([*versions, *self._options, str(self._keeps_source)])
        # The last binary and its program: a step's kernels come from the same one.
        self._program: tuple[bytes, Any] = (b"", None)
        # The events of each program and copy that may be running. A copy's keeps its array alive.
        self._pending: deque[list[Any]] = deque()
        self._watchdog = _watchdog_of(self.queue)
        self._lend = (lambda _: None) if spec.is_cpu else _pinned_blocks_of(self.queue).lend

    def source(self, function: Function) -> str:
        return Printer(function, self.exchange).text()

    def compile(self, sources: Sequence[str]) -> bytes:
        self.require_own_process()
        named = (
            f"#define {KERNEL_NAME} k{n}\n{s}#undef {KERNEL_NAME}\n" for n, s in enumerate(sources)
        )
        text = _DOUBLES * self.limits.has_float64 + "".join(named)
        with _explained():
            program = self._built(text)
            binary = text.encode() if self._keeps_source else program.binaries[0]
        self._program = bytes(binary), program
        return self._program[0]

    def _built(self, *code: Any) -> Any:
        program: Any = cl.Program(self.queue.context, *code)
        with warnings.catch_warnings():
            # Some drivers write a log even with -w, and the user can do nothing about it.
            warnings.simplefilter("ignore", cl.CompilerWarning)
            return program.build(self._options, cache_dir=False)

    def load(self, binary: bytes, number: int, function: Function) -> OpenCLKernel | None:
        self.require_own_process()
        try:
            if binary != self._program[0]:
                code = [binary.decode()] if self._keeps_source else [[self._device], [binary]]
                self._program = binary, self._built(*code)
            handle = cl.Kernel(self._program[1], f"k{number}")
        except cl.Error:
            return None
        allowed = handle.get_work_group_info(
            cl.kernel_work_group_info.WORK_GROUP_SIZE, self._device
        )
        if allowed < function.threads:
            raise self.too_many_threads(function.threads, allowed)
        return OpenCLKernel(handle, function.threads, word_layout(function))

    def link(self, launches: Sequence[BoundLaunch], regions: int) -> QueuedProgram:
        return QueuedProgram(self, launches)

    def _create(self, nbytes: int) -> Any:
        if nbytes > self.limits.max_block_bytes:
            most = self.limits.max_block_bytes / 2**20
            raise MemoryError(f"the driver allows {most:,.0f} MiB in one piece")
        self._watchdog.require_alive()
        try:
            buffer = cl.Buffer(self.queue.context, cl.mem_flags.READ_WRITE, max(nbytes, 1))
            # Drivers put off allocating until first use, which would fail in the middle of a step.
            flags = cl.mem_migration_flags.CONTENT_UNDEFINED
            cl.enqueue_migrate_mem_objects(self.queue, [buffer], flags)
        except cl.Error as error:
            raise MemoryError(str(error)) from error
        return buffer

    def fetch(self, memory: Any, start: int, stop: int) -> Callable[[], Bytes]:
        self.require_own_process()
        if start == stop:
            return lambda: np.empty(0, np.uint8)
        pinned = self._lend(stop - start)
        contents = np.empty(stop - start, np.uint8) if pinned is None else pinned
        with self.queueing(contents.nbytes) as events:
            source = {"src": memory.handle, "src_offset": start}
            events.append(cl.enqueue_copy(self.queue, contents, **source, is_blocking=False))

        def wait() -> Bytes:
            self.require_own_process()
            self._wait_for(events[0].wait)
            return contents if pinned is None else contents.copy()

        return wait

    def write(self, memory: Any, contents: Bytes) -> None:
        self.require_own_process()
        if contents.nbytes:
            if (pinned := self._lend(contents.nbytes)) is not None:
                pinned[:], contents = contents, pinned
            with self.queueing(contents.nbytes) as events:
                events.append(
                    cl.enqueue_copy(self.queue, memory.handle, contents, is_blocking=False)
                )

    @contextlib.contextmanager
    def queueing(self, work: int) -> Iterator[list[Any]]:
        """Give a list for the events of what the block queues, which is `work` operations."""
        self._watchdog.require_alive()
        self._watchdog.expect(work)
        self._retire()
        if len(self._pending) >= MOST_PENDING:
            self._wait_for(self._pending[0][-1].wait)
        events: list[Any] = []
        try:
            yield events
        except cl.Error as error:
            if error.code in _NO_MEMORY:
                raise MemoryError("the GPU's memory is full") from None
            raise self._lost(error) from error
        finally:
            if events:
                self._pending.append(events)

    def _wait_for(self, wait: Callable[[], None]) -> None:
        # A copy's event waits for the GPU as it is freed.
        self._watchdog.kept.append(self._pending)
        try:
            self._watchdog.call(wait)
        except cl.Error as error:
            raise self._lost(error) from error
        self._watchdog.kept.pop()
        self._retire()
        self._watchdog.expect_only(len(self._pending))

    def _retire(self) -> None:
        """Check what has ended. A driver may go on past a command that failed."""
        pending = self._pending
        try:
            while pending and pending[0][-1].command_execution_status <= 0:
                if (status := min(x.command_execution_status for x in pending.popleft())) < 0:
                    raise self._lost(f"a command ended with error {status}")
        except cl.Error as error:
            raise self._lost(error) from error

    def _lost(self, cause: object) -> GinghamError:
        return self._watchdog.lose(f"its driver was reset, or ran out of memory ({cause})")

    def _destroy(self, handle: Any) -> None:
        if not self._watchdog.loss:
            handle.release()

    def _wait(self) -> None:
        self._wait_for(self.queue.finish)


class QueuedProgram:
    def __init__(self, driver: OpenCLDriver, launches: Sequence[BoundLaunch]) -> None:
        self._driver, self._count = driver, len(launches)
        self._table = WordTable(launches, WORDS_PER_ARGUMENT, (driver.spec.busy_groups, MOST_TASKS))
        self._steps, self._work = [], sum(dispatch.work for dispatch in self._table.dispatches)
        for dispatch in self._table.dispatches:
            kernel, first = dispatch.launch.kernel, dispatch.first_word
            regions = [address.region for address in dispatch.addresses]
            starts = range(first, first + kernel.layout.count, WORDS_PER_ARGUMENT)
            words = [self._table.words[start : start + WORDS_PER_ARGUMENT] for start in starts]
            sizes = (dispatch.tasks * kernel.threads,), (kernel.threads,)
            self._steps.append((dispatch.number, kernel.handle, regions, words, *sizes))

    def run(self, regions: Sequence[Any], scalars: bytes, times: list[float] | None = None) -> None:
        driver, queue = self._driver, self._driver.queue
        driver.require_own_process()
        self._table.fill(scalars)
        if times is not None:
            driver.finish()
            times += [0.0] * self._count
        handles = [region.handle for region in regions]
        with driver.queueing(self._work) as events:
            for number, kernel, used, words, grid, group in self._steps:
                start = time.perf_counter()
                for position, region in enumerate(used):
                    kernel.set_arg(position, handles[region])
                for position, vector in enumerate(words, len(used)):
                    # `set_arg` gets here by way of a C++ exception, which takes 100 times as long.
                    kernel._set_arg_buf(position, vector)
                events.append(cl.enqueue_nd_range_kernel(queue, kernel, grid, group))
                if times is not None:
                    driver.finish()
                    times[number] += time.perf_counter() - start
            queue.flush()
