"""A wgpu device and its queue. All use of wgpu's C interface is here, which pins its version."""

import contextlib
import functools
import logging
import re
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import wgpu
from wgpu.backends import wgpu_native
from wgpu.backends.wgpu_native._api import ffi, lib, libf

from gingham.disk_cache import DiskCache
from gingham.errors import GinghamError
from gingham.targets.driver import Bytes
from gingham.targets.gpu.watchdog import MOST_QUEUED, Watchdog
from gingham.targets.webgpu.dxc import CachingCompiler
from gingham.targets.webgpu.panics import PanicTrap
from gingham.targets.webgpu.printer import ENTRY
from gingham.targets.webgpu.probe import adapters

# The settings' name for each optional feature -> wgpu's.
USEFUL_FEATURES = {
    "int64": "shader-int64",
    "float64": "shader-f64",
    "immediates": "immediates",
    "subgroups": "subgroup",
}
# What WebGPU promises of every adapter.
DEFAULT_LIMITS = {
    "max-buffer-size": 256 << 20,
    "max-storage-buffer-binding-size": 128 << 20,
    "max-storage-buffers-per-shader-stage": 8,
    "max-compute-invocations-per-workgroup": 256,
    "max-compute-workgroup-size-x": 256,
    "max-compute-workgroup-storage-size": 16 << 10,
    "max-compute-workgroups-per-dimension": 65535,
    "min-storage-buffer-offset-alignment": 256,
    "min-uniform-buffer-offset-alignment": 256,
    "max-immediate-size": 0,
}
_BUFFER_LIMITS = ("max-buffer-size", "max-storage-buffer-binding-size")
# The host waits for the oldest submission rather than queue more than these, for which wgpu holds
# memory. They leave room for a large step, so that the next is recorded while it runs.
MOST_SUBMISSIONS = MOST_QUEUED
MOST_DISPATCHES = 4096
MOST_STAGED_BYTES = 64 << 20
# Reads of up to this size, such as a loss, reuse their staging buffers.
SMALL_READ_BYTES = 4096
# On Metal, wgpu's wait sleeps in steps of a millisecond. So a short one is spent in polling.
METAL_POLLING_SECONDS = 0.002
_COPY_GRAIN = 4
# Metal may drop some work and say nothing. So each submission ends by counting itself, and the
# uploads that went with it, and each read brings the count along.
_TALLY = f"""
@group(0) @binding(0) var<storage, read_write> tally: array<u32, 2>;
@compute @workgroup_size(1) fn {ENTRY}() {{ tally[0] += 1u + tally[1]; tally[1] = 0u; }}
"""
_ONE = np.ones(1, np.uint32)
_STORAGE = wgpu.BufferUsage.STORAGE | wgpu.BufferUsage.COPY_SRC | wgpu.BufferUsage.COPY_DST
_STAGING = wgpu.BufferUsage.MAP_READ | wgpu.BufferUsage.COPY_DST
_UNIFORM = wgpu.BufferUsage.UNIFORM | wgpu.BufferUsage.COPY_DST

# A buffer, an offset and a size.
Range = tuple[Any, int, int]
# A pipeline, a bind group, the address and size of its immediate words, and how many groups.
Command = tuple[Any, Any, Any, int, int]


class _Submission(NamedTuple):
    # wgpu's number for it.
    number: int
    # How many of each the device had been given by then, in all.
    dispatches: int
    staged_bytes: int


class _LossWatch(logging.Handler):
    """Notices a lost device where wgpu reports it only in words."""

    def __init__(self, watchdog: Watchdog) -> None:
        super().__init__(logging.ERROR)
        self._watchdog = watchdog

    def emit(self, record: logging.LogRecord) -> None:
        self.hear(record.getMessage())

    def hear(self, message: str) -> None:
        if re.search("device (is |was )?lost", message.lower()):
            self._watchdog.lose("its driver was reset, or crashed")


@functools.cache
def open_device(
    interface: str, number: int, off: frozenset[str], cache_dir: Path | None
) -> "WgpuDevice":
    compiler = CachingCompiler(DiskCache(cache_dir)) if interface == "DX12" else None
    return WgpuDevice(adapters([interface])[interface][number], off, compiler)


def pointer_to(words: Any) -> Any:
    return ffi.from_buffer(words)


def features_of(adapter: Any, off: frozenset[str]) -> frozenset[str]:
    # wgpu's translation of an int64 division does not compile on Metal.
    off |= {"int64"} if adapter.info["backend_type"] == "Metal" else set()
    wanted = {feature for name, feature in USEFUL_FEATURES.items() if name not in off}
    return frozenset(wanted & adapter.features)


def _limits_of(adapter: Any, off: frozenset[str]) -> dict[str, int]:
    limits = dict(adapter.limits)
    for name, usual in DEFAULT_LIMITS.items():
        if ("large-buffers" if name in _BUFFER_LIMITS else "high-limits") in off:
            limits[name] = (max if name.startswith("min") else min)(limits[name], usual)
    return limits


@ffi.callback("void(WGPUMapAsyncStatus, WGPUStringView, void *, void *)")  # type: ignore[untyped-decorator]
def _note_mapping(status: int, message: Any, place: Any, _: Any) -> None:
    ffi.cast("int *", place)[0] = status


class WgpuDevice:
    def __init__(self, adapter: Any, off: frozenset[str], dxc: CachingCompiler | None) -> None:
        self.info: dict[str, Any] = dict(adapter.info)
        self.features, self.limits = features_of(adapter, off), _limits_of(adapter, off)
        self._compiling = dxc.caching if dxc else contextlib.nullcontext
        self._watchdog = Watchdog(self.info["adapter_type"] == "CPU", PanicTrap)
        self._watch = _LossWatch(self._watchdog)
        logging.getLogger("wgpu").addHandler(self._watch)
        with self._explained():
            self.handle = adapter.request_device_sync(
                required_features=sorted(self.features), required_limits=self.limits
            )
            self._watchdog.kept.append(self.handle)
            stage = {"module": self._unguarded_module(_TALLY.encode()), "entry_point": ENTRY}
            with self._compiling():
                counter = self.handle.create_compute_pipeline(layout="auto", compute=stage)
        self._tally, self._counted, self._has_uploads = self.create_buffer(8), 0, False
        group = self.create_bind_group(counter.get_bind_group_layout(0), [(self._tally, 0, 8)])
        self._count: Command = counter, group, None, 0, 1
        self._layouts = functools.cache(self._make_layouts)
        self._idle_staging: list[Any] = []
        self._map_status = ffi.new("int *")
        # Those that may still be running, and the last that is known to have ended.
        self._submissions: deque[_Submission] = deque()
        self._ended = _Submission(0, 0, 0)
        self._dispatches = self._staged_bytes = 0

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        self._watchdog.require_alive()
        try:
            yield
        except GinghamError:
            raise
        except (wgpu.GPUError, RuntimeError) as error:
            self._watch.hear(str(error))
            self._watchdog.require_alive()
            # Most refusals come as validation errors.
            if isinstance(error, wgpu.GPUOutOfMemoryError) or "Not enough memory" in str(error):
                raise MemoryError("the GPU's memory is full") from None
            raise GinghamError(
                f"the graphics driver failed ({error}); update it, or choose another device from "
                "`gingham devices`"
            ) from error
        self._watchdog.require_alive()

    def destroy(self, buffer: Any) -> None:
        if not self._watchdog.loss:
            buffer.destroy()

    def create_buffer(self, nbytes: int, is_uniform: bool = False) -> Any:
        with self._explained():
            return self.handle.create_buffer(
                size=nbytes, usage=_UNIFORM if is_uniform else _STORAGE
            )

    def _make_layouts(
        self, are_read_only: tuple[bool, ...], immediate_bytes: int
    ) -> tuple[Any, Any]:
        kinds = ["read-only-storage" if is_so else "storage" for is_so in are_read_only]
        kinds += ["uniform"] * (not immediate_bytes)
        entries = [
            {"binding": number, "visibility": wgpu.ShaderStage.COMPUTE, "buffer": {"type": kind}}
            for number, kind in enumerate(kinds)
        ]
        group = self.handle.create_bind_group_layout(entries=entries)
        whole = self.handle.create_pipeline_layout(
            bind_group_layouts=[group], immediate_size=immediate_bytes
        )
        return group, whole

    def create_pipeline(
        self, source: bytes, are_read_only: tuple[bool, ...], immediate_bytes: int
    ) -> tuple[Any, Any]:
        """The pipeline, and the layout of its bind group."""
        with self._explained(), self._compiling():
            group, whole = self._layouts(are_read_only, immediate_bytes)
            stage = {"module": self._unguarded_module(source), "entry_point": ENTRY}
            return self.handle.create_compute_pipeline(layout=whole, compute=stage), group

    def _unguarded_module(self, source: bytes) -> Any:
        """Make a shader without wgpu's slow bounds checks. Kernels clamp their own indices."""
        code, text = ffi.new("char[]", source), ffi.new("WGPUShaderSourceWGSL *")
        text.chain.sType, text.code = lib.WGPUSType_ShaderSourceWGSL, (code, len(source))
        chain = {"nextInChain": ffi.addressof(text, "chain")}
        descriptor = ffi.new("WGPUShaderModuleDescriptor *", chain)
        module = libf.wgpuDeviceCreateShaderModuleTrusted(self.handle._internal, descriptor, 0)
        return wgpu_native.GPUShaderModule("", module, self.handle)

    def create_bind_group(self, layout: Any, ranges: Iterable[Range]) -> Any:
        entries = [
            {"binding": number, "resource": {"buffer": buffer, "offset": offset, "size": size}}
            for number, (buffer, offset, size) in enumerate(ranges)
        ]
        with self._explained():
            return self.handle.create_bind_group(layout=layout, entries=entries)

    def run(self, commands: Sequence[Command], work: int) -> None:
        """Submit the commands as one pass. `work` is how long they take, in operations."""
        self._dispatches += len(commands)
        with self._explained():
            self._submit(self._encoder_with(commands), work)

    def _encoder_with(self, commands: Iterable[Command]) -> Any:
        """Encode the commands and the count. wgpu's Python methods take three times as long."""
        encoder = self.handle.create_command_encoder()
        compute = encoder.begin_compute_pass()
        inner = compute._internal
        for pipeline, group, words, nbytes, tasks in (*commands, self._count):
            lib.wgpuComputePassEncoderSetPipeline(inner, pipeline._internal)
            lib.wgpuComputePassEncoderSetBindGroup(inner, 0, group._internal, 0, ffi.NULL)
            if nbytes:
                lib.wgpuComputePassEncoderSetImmediates(inner, 0, words, nbytes)
            lib.wgpuComputePassEncoderDispatchWorkgroups(inner, tasks, 1, 1)
        compute.end()
        return encoder

    def _submit(self, encoder: Any, work: int = 0) -> None:
        encoded = encoder.finish()

        def submit() -> None:
            queue = self.handle.queue._internal
            number = lib.wgpuQueueSubmitForIndex(queue, 1, [encoded._internal])
            self._submissions.append(_Submission(number, self._dispatches, self._staged_bytes))
            self._counted += 1 + self._has_uploads
            self._has_uploads = False
            while len(self._submissions) > MOST_SUBMISSIONS or (
                len(self._submissions) > 1
                and self._dispatches - self._ended.dispatches > MOST_DISPATCHES
            ):
                self._wait_for_oldest()

        self._watchdog.expect(work)
        self._watchdog.call(submit)

    def _wait_for_oldest(self) -> None:
        self._wait_for(self._submissions[0].number)

    def _wait_for(self, submission: int) -> None:
        """Wait until that submission has ended. Only the watchdog's thread may call this."""
        device = self.handle._internal
        if self.info["backend_type"] == "Metal":
            until = time.perf_counter() + METAL_POLLING_SECONDS
            while not lib.wgpuDevicePoll(device, False, ffi.NULL) and time.perf_counter() < until:
                pass
        lib.wgpuDevicePoll(device, True, [submission])
        while self._submissions and self._submissions[0].number <= submission:
            self._ended = self._submissions.popleft()
        self._watchdog.expect_only(len(self._submissions))

    def finish(self) -> None:
        with self._explained():
            self._submit(self._encoder_with([]))
            self._watchdog.call(lambda: self._wait_for(self._submissions[-1].number))

    def write(self, buffer: Any, contents: Bytes) -> None:
        """Copy bytes to the buffer's start. The last word is written whole."""
        for start in range(0, contents.nbytes, MOST_STAGED_BYTES):
            piece = contents[start : start + MOST_STAGED_BYTES]
            if missing := -piece.nbytes % _COPY_GRAIN:
                piece = np.concatenate([piece, np.zeros(missing, np.uint8)])
            with self._explained():
                while (
                    self._staged_bytes + piece.nbytes - self._ended.staged_bytes > MOST_STAGED_BYTES
                ):
                    if not self._submissions:
                        self._submit(self._encoder_with([]))
                    self._watchdog.call(self._wait_for_oldest)
                if not self._has_uploads:
                    self._upload(self._tally, _ONE.nbytes, _ONE)
                    self._has_uploads = True
                self._upload(buffer, start, piece)
            self._staged_bytes += piece.nbytes

    def _upload(self, buffer: Any, offset: int, contents: Any) -> None:
        queue, source = self.handle.queue._internal, ffi.from_buffer(contents)
        libf.wgpuQueueWriteBuffer(queue, buffer._internal, offset, source, contents.nbytes)

    def start_read(self, source: Range) -> Callable[[Bytes], None]:
        """Start a read, and return a function that waits and copies the bytes to its argument."""
        buffer, offset, nbytes = source
        skipped = offset % _COPY_GRAIN
        size = skipped + nbytes + -(skipped + nbytes) % _COPY_GRAIN
        idle = self._idle_staging if size <= SMALL_READ_BYTES else []
        with self._explained():
            room = max(size, SMALL_READ_BYTES) + _ONE.nbytes
            staging = idle.pop() if idle else self.handle.create_buffer(size=room, usage=_STAGING)
            encoder = self._encoder_with([])
            encoder.copy_buffer_to_buffer(buffer, offset - skipped, staging, 0, size)
            encoder.copy_buffer_to_buffer(self._tally, 0, staging, size, _ONE.nbytes)
            self._submit(encoder)
        submission, counted = self._submissions[-1].number, self._counted % 2**32

        def wait(target: Bytes) -> None:
            with self._explained():
                mapped = self._watchdog.call(lambda: self._mapped(staging, submission))
                if mapped is None or mapped[size:].view(np.uint32)[0] != counted:
                    raise self._watchdog.lose("its driver dropped some of the work")
                target[:] = mapped[skipped : skipped + nbytes]
                libf.wgpuBufferUnmap(staging._internal)
            idle.append(staging)

        return wait

    def _mapped(self, staging: Any, submission: int) -> Bytes | None:
        status = self._map_status
        status[0] = 0
        told = {"mode": lib.WGPUCallbackMode_AllowProcessEvents, "callback": _note_mapping}
        libf.wgpuBufferMapAsync(
            staging._internal, lib.WGPUMapMode_Read, 0, staging.size, told | {"userdata1": status}
        )
        self._wait_for(submission)
        if status[0] != lib.WGPUMapAsyncStatus_Success:
            return None
        start = lib.wgpuBufferGetMappedRange(staging._internal, 0, staging.size)
        return np.frombuffer(ffi.buffer(start, staging.size), np.uint8)
