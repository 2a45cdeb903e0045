"""Let a contraction of half factors read their 16 bits, so that no wider copy is kept.

Its body is then a float32 product of two loads, one or both of a half type. Attention's kernel may
read its factors so too.
"""

from gingham.graph import expr as ex
from gingham.graph import index as ix
from gingham.graph.attention import FACTORS, Attend, Terms
from gingham.graph.dtypes import DType, int16
from gingham.graph.expr import Expr
from gingham.graph.index import Shape
from gingham.graph.limits import Limits
from gingham.graph.passes.blocking import needed
from gingham.graph.values import JUST_AFTER, Computed, Contract, Map, Value


def with_narrow_factors(
    bodies: dict[Computed, Expr], roots: list[Value], limits: Limits
) -> dict[Computed, Expr]:
    attends = bool(limits.attention and limits.attention.takes_halves)
    for half in limits.narrow_factors:
        bodies = _narrowed(bodies, roots, half, attends)
    return _rounded_once(bodies, roots)


def _rounded_once(bodies: dict[Computed, Expr], roots: list[Value]) -> dict[Computed, Expr]:
    """Autocast rounds an activation anew for each op that takes it. Let them share one copy."""
    firsts, same = dict[tuple[Shape, Expr], Value](), dict[Value, Value]()
    for value, body in bodies.items():
        is_copy = type(value) is Map and body.op in ex.ROUNDINGS and body.args[0].op == "load"
        if is_copy and (first := firsts.setdefault((value.shape, body), value)) is not value:
            same[value] = first

    def shared(source: Value, indices: Shape, dtype: DType) -> Expr:
        return ex.load(same.get(source, source), indices, dtype)

    if not same:
        return bodies
    return needed({value: ex.rewrite_loads(body, shared) for value, body in bodies.items()}, roots)


def _narrowed(
    bodies: dict[Computed, Expr], roots: list[Value], half: DType, attends: bool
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

    def factor(load: Expr, is_copied: bool = True) -> Expr:
        if load.op != "load" or load.attr[0] not in bits:
            return load
        wide, indices = load.attr
        source, at = bits[wide][indices].attr
        # A target may copy a factor whole, so a part of a larger array is taken out first.
        if is_copied and ix.hint(source.numel) > ix.hint(wide.numel):
            source, at = bits[wide], indices
        return ex.load(source, at, half)

    for value, body in list(bodies.items()):
        if isinstance(value, Contract):
            if all(x.op == "load" for x in body.args):
                bodies[value] = ex.node("mul", body.dtype, tuple(map(factor, body.args)))
        elif isinstance(value, Attend) and attends:
            terms = Terms(*body.args)
            narrowed = {name: factor(getattr(terms, name), False) for name in FACTORS}
            bodies[value] = ex.node(body.op, body.dtype, tuple(terms._replace(**narrowed)))
        elif isinstance(value, Map) and value.dtype.is_float:
            narrow = bits_of(body)
            if narrow is not None and narrow.op != "const":
                bits[value] = own = Map(value.shape, value.axes, value.indices, narrow)
                own.serial, bodies[own] = value.serial + JUST_AFTER, narrow
    return needed(bodies, roots) if bits else bodies
