"""The passes in order: from a graph of values to kernels over buffers."""

import itertools
from dataclasses import dataclass, field

from gingham.graph.attention import Attend
from gingham.graph.kernel import Buffer, Kernel, merge_dense_axes, split_divided_axes
from gingham.graph.limits import Limits
from gingham.graph.passes.blocking import definitions
from gingham.graph.passes.fusion import fuse
from gingham.graph.passes.inlining import inline
from gingham.graph.passes.layout import choose_layouts
from gingham.graph.passes.narrowing import with_narrow_factors
from gingham.graph.passes.overwriting import with_temporaries_reused
from gingham.graph.passes.placement import Array, Placement
from gingham.graph.passes.recomputing import recompute
from gingham.graph.values import Computed, Graph, Output, Value, reachable


@dataclass(frozen=True)
class Fused:
    """A program as kernels. None writes to an input until every check and pause has passed."""

    kernels: list[Kernel]
    # Storage slot -> the buffer that holds its contents afterwards.
    outputs: dict[int, Buffer]
    # The flag of each check -> its op's position on the tape.
    checks: dict[Buffer, int]
    # For each pause: how many kernels come before it, and by slot what the host reads there.
    pauses: list[tuple[int, dict[int, Buffer]]] = field(default_factory=list)
    # Where each stored value lies.
    arrays: dict[Value, Array] = field(default_factory=dict)


def fuse_graph(graph: Graph, limits: Limits, fusion: bool = True) -> Fused:
    flags = [check.failed for check in graph.checks]
    roots = [output.value for output in graph.outputs + graph.shown] + flags
    if fusion:
        bodies = definitions(roots, limits)
        bodies = with_narrow_factors(bodies, roots, limits)
        stored, copies = recompute(inline(bodies, roots, limits), set(roots), limits.roomy_bytes)
        # A copy that joined its operand's kernel would be made early again.
        groups = fuse(stored, {*flags, *copies}, limits, graph.pauses)
    else:
        bodies = {value: value.body for value in reachable(roots) if isinstance(value, Computed)}
        groups = fuse(bodies, set(flags), None, graph.pauses)
    placement = Placement(graph, groups)
    order = groups.in_order({groups.maker[flag] for flag in flags})
    kernels = [split_divided_axes(placement.kernel(group)) for group in order]
    kernels = [merge_dense_axes(kernel) for kernel in choose_layouts(kernels, limits)]
    kept = {placement.array(root).buffer for root in roots}
    kernels = with_temporaries_reused(kernels, placement.arrays.values(), kept)

    def buffers(outputs: list[Output]) -> dict[int, Buffer]:
        return {output.slot: placement.array(output.value).buffer for output in outputs}

    return Fused(
        kernels,
        buffers(graph.outputs),
        {placement.array(check.failed).buffer: check.position for check in graph.checks},
        [
            (sum(group.phase <= phase for group in order), buffers(pause.shown))
            for phase, pause in enumerate(graph.pauses)
        ],
        dict(itertools.starmap(_as_defined, placement.arrays.items())),
    )


def _as_defined(value: Value, array: Array) -> tuple[Value, Array]:
    """Attention's own results stand for the ordinary values that define them."""
    if not isinstance(value, Attend) or value.rounding:
        return value, array
    return value.defined, Array(array.buffer, value.defined.shape, value.strides)
