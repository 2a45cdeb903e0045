"""The GPU family, which OpenCL and WebGPU share. A task is a group of threads."""

import sys
from collections import deque
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeAlias

from gingham.graph.kernel import Buffer, Kernel
from gingham.graph.limits import Limits
from gingham.graph.passes.pipeline import Fused
from gingham.loops.ir import Launch
from gingham.schedule.gpu.attention import schedule_attention
from gingham.schedule.gpu.contraction import schedule_contraction
from gingham.schedule.gpu.contraction.trial import trial_of_sums
from gingham.schedule.gpu.gating import gated
from gingham.schedule.gpu.halves import expanded, with_wide_factors
from gingham.schedule.gpu.joining import used_by, with_rows, with_siblings
from gingham.schedule.gpu.narrowing import narrowed
from gingham.schedule.gpu.pointwise import schedule_pointwise
from gingham.schedule.gpu.reduction import Teams, choose_teams, schedule_reduction, schedule_rows
from gingham.schedule.gpu.rows import RowKernel
from gingham.schedule.gpu.scatter import schedule_scatter
from gingham.schedule.gpu.spec import GPUSpec
from gingham.schedule.gpu.winograd import schedule_winograd
from gingham.schedule.trial import Autotuner, Trial


class _Rows(NamedTuple):
    rows: RowKernel
    teams: Teams


Work: TypeAlias = Launch | Kernel | _Rows


def schedule(
    fused: Fused, gpu: GPUSpec, autotuner: Autotuner
) -> tuple[list[Launch], Buffer | None]:
    """Run the family's passes. Return the launches, and the status that a failed check sets."""
    gpu = _checked(gpu, autotuner)
    prepared = [narrowed(expanded(kernel, gpu)) for kernel in fused.kernels]
    kernels, status = gated(prepared, fused.checks)
    joined = list(with_rows(with_siblings(kernels, gpu.limits), gpu))
    last_use = {
        buffer: number
        for number, (first, rows) in enumerate(joined)
        for buffer in used_by(rows.as_map() if rows else first)
    }
    shown = [buffer for _, buffers in fused.pauses for buffer in buffers.values()]
    last_use |= dict.fromkeys(
        [*fused.outputs.values(), *shown, *filter(None, [status])], len(joined)
    )
    work: list[Work] = []
    for number, (first, rows) in enumerate(joined):
        if rows:
            kept = rows.keeping({s.target for s in rows.stores if last_use[s.target] > number})
            work.append(_Rows(kept, choose_teams(RowKernel.of(first), gpu)))
        else:
            work.append(first)
    return _launches(work, gpu, autotuner), status


def _checked(gpu: GPUSpec, autotuner: Autotuner) -> GPUSpec:
    """The device without exchanges between threads, unless they pass a trial."""
    plain = replace(gpu, exchange_width=1)

    def trial() -> Trial:
        return trial_of_sums(
            lambda kernel, _: _launches([kernel], gpu, autotuner),
            partial(_launches, gpu=plain, autotuner=autotuner),
        )

    return gpu if gpu.exchange_width > 1 and autotuner.approves("exchange", trial) else plain


def _launches(work: Iterable[Work], gpu: GPUSpec, autotuner: Autotuner) -> list[Launch]:
    """Schedule each kernel by its template, which may leave more kernels before and after."""
    finish = partial(_launches, gpu=gpu, autotuner=autotuner)
    launches, waiting = [], deque(work)

    def next_sum() -> Kernel | None:
        """Take the next kernel if it is a reduction, some of which this one's launch may do."""
        item = waiting[0] if waiting else None
        if not (isinstance(item, Kernel) and item.reduction and item.reduction.is_plain):
            return None
        waiting.popleft()
        return item

    while waiting:
        item = waiting.popleft()
        if isinstance(item, Launch):
            launches.append(_with_constants(_with_pages(item, gpu.limits)))
        elif isinstance(item, _Rows):
            launches += finish(schedule_rows(*item, next_sum(), gpu))
        elif item.reduction and item.reduction.attention:
            launches += finish([schedule_attention(item, gpu)])
        elif item.reduction and item.reduction.stencil:
            launches += finish(schedule_winograd(item, gpu))
        elif item.reduction and item.reduction.is_contraction:
            launches += finish(schedule_contraction(item, next_sum(), gpu, autotuner, finish))
        elif item.reduction and item.reduction.is_narrow:
            launches += finish([with_wide_factors(item, gpu)])
        elif item.reduction:
            launches += finish(schedule_reduction(item, gpu))
        elif item.may_collide:
            launches += finish(schedule_scatter(item, gpu))
        else:
            launches += finish([schedule_pointwise(item, gpu)])
    return launches


def _with_constants(launch: Launch) -> Launch:
    """Mark a product's weights. Other kernels are shared more widely if they do not tell."""
    if launch.label.startswith("contract"):
        buffers = (argument for argument in launch.arguments if isinstance(argument, Buffer))
        pairs = zip(launch.function.buffers, buffers, strict=True)
        launch.function.constants = [
            memory
            for memory, buffer in pairs
            if buffer.slot is not None and buffer not in launch.written
        ]
    return launch


def _with_pages(launch: Launch, limits: Limits) -> Launch:
    if limits.page_bytes == sys.maxsize:
        return launch
    buffers = (argument for argument in launch.arguments if isinstance(argument, Buffer))
    for memory, buffer in zip(launch.function.buffers, buffers, strict=True):
        pages, nbytes = limits.pages(buffer), buffer.numel * buffer.dtype.size
        # Each comparison is a guard, so a size that needs other pages gets another plan.
        if nbytes > limits.page_bytes:
            is_exact = (pages - 1) * limits.page_bytes < nbytes <= pages * limits.page_bytes
            assert is_exact
            launch.function.pages[memory] = pages
    return launch
