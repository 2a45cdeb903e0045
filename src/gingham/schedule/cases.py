"""Unrolls a map's short choice by position, or each place would compute every case."""

from dataclasses import replace

from gingham.graph import expr as ex
from gingham.graph import index as ix
from gingham.graph.expr import Expr
from gingham.graph.index import Axis
from gingham.graph.kernel import Kernel

MOST_CASES = 16
MOST_UNROLLED_NODES = 640
# The innermost axis has the vectors or the neighbouring threads, which are worth this many repeats.
LEAST_SAVING = 4


def with_cases_unrolled(kernel: Kernel) -> Kernel:
    nodes = ex.walk(kernel.expressions)
    tested = set(map(_tested_axis, nodes))
    for axis in kernel.axes:
        if axis in tested and isinstance(axis.extent, int) and axis.extent <= MOST_CASES:
            cases = [kernel.with_axes({axis: n}).rewritten(_decided) for n in range(axis.extent)]
            whole = replace(cases[0], stores=tuple(s for case in cases for s in case.stores))
            size = len(ex.walk(whole.expressions))
            pays = axis != kernel.axes[-1] or size * LEAST_SAVING <= axis.extent * len(nodes)
            if pays and size <= MOST_UNROLLED_NODES:
                return whole
    return kernel


def _tested_axis(node: Expr) -> Axis | None:
    """The axis that this node compares with a constant, if any."""
    if node.op != "eq" or [arg.op for arg in node.args] != ["index", "const"]:
        return None
    atom = ix.sole_atom(node.args[0].attr)
    return atom if isinstance(atom, Axis) else None


def _decided(root: Expr) -> Expr:
    """Make the choices whose test compares two constants."""

    def chosen(node: Expr) -> Expr:
        test = node.args[0] if node.op == "select" else None
        if test is None or test.op != "eq" or any(arg.op != "const" for arg in test.args):
            return node
        return node.args[1 if test.args[0].attr == test.args[1].attr else 2]

    return ex.rewrite(root, chosen)
