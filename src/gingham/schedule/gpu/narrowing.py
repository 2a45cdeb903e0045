"""Keep 64-bit arithmetic off the device wherever 32 bits give the same result."""

from gingham.graph import expr as ex
from gingham.graph import index as ix
from gingham.graph.dtypes import DType, index32, int64
from gingham.graph.expr import Expr
from gingham.graph.formulas import hoist_formulas
from gingham.graph.kernel import Kernel, points

# Leaves room for the threads of a grid that overshoots its kernel's points.
NARROW_REACH = 1 << 29


def index_dtype(kernel: Kernel) -> DType:
    # Attention's axes are never walked as one.
    is_attention = kernel.reduction and kernel.reduction.attention
    sizes = [] if is_attention else [points(kernel.axes), points(kernel.steps)]
    sizes += [buffer.numel for buffer, _ in kernel.reads() + kernel.writes()]
    for node in ex.walk(kernel.expressions):
        if node.op == "index" and (ends := ix.bounds(node.attr)):
            sizes += [-ends[0], ends[1]]
    return index32 if all(size < NARROW_REACH for size in set(sizes)) else int64


def narrowed(kernel: Kernel) -> Kernel:
    kernel = kernel.rewritten(hoist_formulas)
    if index_dtype(kernel) is int64:
        return kernel
    return kernel.rewritten(lambda root: ex.rewrite(root, _narrowed))


def _as_index(node: Expr) -> Expr | None:
    is_small = node.op == "index" or (node.op == "const" and abs(node.attr) < NARROW_REACH)
    return ex.from_index(node.attr, index32) if is_small and node.dtype is int64 else None


def _narrowed(node: Expr) -> Expr:
    if node.op != "cast" and node.op not in ex.COMPARISONS:
        return node
    args = tuple(found for arg in node.args if (found := _as_index(arg)) is not None)
    return ex.node(node.op, node.dtype, args) if len(args) == len(node.args) else node
