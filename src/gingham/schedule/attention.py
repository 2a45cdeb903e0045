"""How both families describe a launch of attention."""

from gingham.graph.attention import Attention
from gingham.graph.index import Index
from gingham.graph.kernel import points
from gingham.loops.ir import size_label


def label_of(roles: Attention) -> str:
    sizes = size_label([points(roles.axes[:-3]), roles.key.extent, roles.depth.extent])
    return f"attention {'gradient ' * roles.is_gradient}{sizes}"


def flops_of(roles: Attention, along_keys: int, along_values: int) -> Index:
    """The work of so many products of each kind, without what a causal mask saves."""
    lengths = along_keys * roles.depth.extent + along_values * roles.width.extent
    return 2 * points(roles.axes[:-2]) * lengths // (1 + roles.is_causal)
