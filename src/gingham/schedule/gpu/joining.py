"""Finds the kernels that can share a launch: sibling sums, and a softmax's or a norm's passes."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import TypeVar

from gingham.graph import expr as ex
from gingham.graph.kernel import Buffer, Kernel, PauseMarker
from gingham.graph.limits import Limits
from gingham.schedule.gpu.reduction import choose_teams
from gingham.schedule.gpu.rows import RowKernel
from gingham.schedule.gpu.spec import GPUSpec
from gingham.schedule.siblings import joined_sibling

# A kernel may move past this many others to join a launch.
LOOKAHEAD = 4

Joined = TypeVar("Joined")


def _written(kernel: Kernel) -> set[Buffer]:
    return {buffer for buffer, _ in kernel.writes()}


def used_by(kernel: Kernel) -> set[Buffer]:
    gates = {store.gate for store in kernel.stores if store.gate}
    return {buffer for buffer, _ in kernel.reads()} | _written(kernel) | gates


def _take(waiting: list[Kernel], join: Callable[[Kernel], Joined | None]) -> Joined | None:
    """Take from the end of `waiting` a kernel that can join, and can pass those in its way."""
    written, used = set[Buffer](), set[Buffer]()
    for place in reversed(range(len(waiting))[-1 - LOOKAHEAD :]):
        kernel = waiting[place]
        if any(isinstance(buffer, PauseMarker) for buffer in _written(kernel)):
            break
        is_free = written.isdisjoint(used_by(kernel)) and used.isdisjoint(_written(kernel))
        if is_free and not kernel.may_collide and (joined := join(kernel)):
            del waiting[place]
            return joined
        written |= _written(kernel)
        used |= used_by(kernel)
    return None


def _is_plain_reduction(kernel: Kernel) -> bool:
    reduction = kernel.reduction
    return bool(reduction and reduction.is_plain)


def with_siblings(kernels: list[Kernel], limits: Limits) -> list[Kernel]:
    """Go backwards, and move the earlier sum down: the later one's update may have to wait."""
    waiting, result = list(kernels), []
    while waiting:
        last = waiting.pop()

        def join(earlier: Kernel, last: Kernel = last) -> Kernel | None:
            both = joined_sibling(earlier, last)
            return (
                both if both and limits.admits(used_by(both), ex.walk(both.expressions)) else None
            )

        both = _take(waiting, join) if _is_plain_reduction(last) else None
        result.append(both or last)
    return result[::-1]


def with_rows(kernels: list[Kernel], gpu: GPUSpec) -> Iterator[tuple[Kernel, RowKernel | None]]:
    """Each launch's first kernel and, if others have joined it, the row kernel that they make."""
    waiting = kernels[::-1]
    while waiting:
        first, rows = waiting.pop(), None
        if _is_plain_reduction(first):
            start = RowKernel.of(first)
            teams = choose_teams(start, gpu)
            while not (teams.is_across or teams.share) and (
                longer := _take(waiting, partial((rows or start).joined, limits=gpu.limits))
            ):
                rows = longer
        yield first, rows
