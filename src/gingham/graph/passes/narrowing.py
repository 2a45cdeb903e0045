"""Let a contraction of half factors read their 16 bits, so that no wider copy is kept.

Its body is then a float32 product of two loads, one or both of a half type.
"""

from gingham.graph import expr as ex
from gingham.graph import index as ix
from gingham.graph.dtypes import DType, int16
from gingham.graph.expr import Expr
from gingham.graph.passes.blocking import needed
from gingham.graph.values import Computed, Contract, Map, Value

# A factor's bits are numbered this far after the factor.
_JUST_AFTER = 1 / 1024


def with_narrow_factors(
    bodies: dict[Computed, Expr], roots: list[Value], half: DType
) -> dict[Computed, Expr]:
    bodies, bits = dict(bodies), dict[Value, Map]()

    def bits_of(node: Expr) -> Expr | None:
        """The node's 16 bits, if it is a widened element, a zero, or a choice of such."""
        if node.op == f"from_{half}":
            return node.args[0]
        if node is ex.const(0, node.dtype):
            return ex.const(0, int16)
        if node.op == "load" and node.attr[0] in bits:
            return bits[node.attr[0]][node.attr[1]]
        if node.op == "select":
            chosen, other = map(bits_of, node.args[1:])
            if chosen is not None and other is not None:
                return ex.select(node.args[0], chosen, other)
        return None

    def factor(load: Expr) -> Expr:
        wide, indices = load.attr
        if wide not in bits:
            return load
        source, at = bits[wide][indices].attr
        # A target may copy a factor whole, so a part of a larger array is taken out first.
        if ix.hint(source.numel) > ix.hint(wide.numel):
            source, at = bits[wide], indices
        return ex.load(source, at, half)

    for value, body in list(bodies.items()):
        if isinstance(value, Contract):
            if all(x.op == "load" for x in body.args):
                bodies[value] = ex.node("mul", body.dtype, tuple(map(factor, body.args)))
        elif isinstance(value, Map) and value.dtype.is_float:
            narrow = bits_of(body)
            if narrow is not None and narrow.op != "const":
                bits[value] = own = Map(value.shape, value.axes, value.indices, narrow)
                own.serial, bodies[own] = value.serial + _JUST_AFTER, narrow
    return needed(bodies, roots) if bits else bodies
