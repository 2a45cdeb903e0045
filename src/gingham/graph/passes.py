"""The passes in order: from a graph of values to kernels over buffers."""

from dataclasses import dataclass

from gingham.graph.fusion import fuse
from gingham.graph.inlining import inline
from gingham.graph.kernel import Buffer, Kernel, merge_dense_axes, split_divided_axes
from gingham.graph.layout import choose_layouts
from gingham.graph.limits import Limits
from gingham.graph.placement import Placement
from gingham.graph.values import Computed, Graph, reachable


@dataclass(frozen=True)
class Fused:
    """No kernel writes to an input's memory until every check has passed."""

    kernels: list[Kernel]
    # Storage slot -> the buffer that holds its contents afterwards.
    outputs: dict[int, Buffer]
    # The flag of each check -> its op's position on the tape.
    checks: dict[Buffer, int]


def fuse_graph(graph: Graph, limits: Limits, fusion: bool = True) -> Fused:
    flags = [check.failed for check in graph.checks]
    roots = [output.value for output in graph.outputs] + flags
    if fusion:
        groups = fuse(inline(roots, limits), set(flags), limits)
    else:
        bodies = {value: value.body for value in reachable(roots) if isinstance(value, Computed)}
        groups = fuse(bodies, set(flags), None)
    placement = Placement(graph, groups)
    kernels = [split_divided_axes(placement.kernel(group)) for group in groups.in_order()]
    return Fused(
        [merge_dense_axes(kernel) for kernel in choose_layouts(kernels, limits)],
        {output.slot: placement.array(output.value).buffer for output in graph.outputs},
        {placement.array(check.failed).buffer: check.position for check in graph.checks},
    )
