"""Decide which values are stored, and inline the others into their readers."""

from collections import defaultdict
from dataclasses import dataclass

from gingham.graph import expr as ex
from gingham.graph import index as ix
from gingham.graph.attention import Attend
from gingham.graph.expr import Expr
from gingham.graph.index import Shape
from gingham.graph.kernel import axes_in
from gingham.graph.limits import Limits
from gingham.graph.passes.fusion import flat_index
from gingham.graph.values import Computed, Contract, Input, Map, Reduce, Value, sources_of

# Longer chains are cut, which bounds the time to plan and compile a kernel.
MAX_DEPTH = 24
# The most copies of one body that inlining may make.
MAX_COPIES = 16
# A sole reader may evaluate this many times the value's size: padding evaluates its border too.
PADDING_SLACK = 2
# An expression of this many nodes and no load is cheaper to repeat than to read.
CHEAP_NODES = 8
# A map of this many bytes leaves the cache, and is better made again by up to this many readers.
LARGE_BYTES = 512 << 10
MOST_REPEATS = 4
# It may have this many nodes, all of which take one or two instructions.
QUICK_NODES = 20
_QUICK_OPS = ex.COMPARISONS | {"load", "const", "scalar", "index", "cast", "select", "and", "or"}
_QUICK_OPS |= {"add", "sub", "mul", "neg", "min", "max"} | ex.WIDENINGS


@dataclass(frozen=True)
class _Use:
    """One place where a stored value's kernel evaluates another value."""

    evaluations: int
    depth: int


_Uses = dict[tuple[Value, Shape], _Use]


def inline(
    defined: dict[Computed, Expr], roots: list[Value], limits: Limits
) -> dict[Computed, Expr]:
    """The values to store, operands first, each with a body that loads only stored values."""
    stored, repeatable, shared = _choose_stored(defined, set(roots))
    bodies: dict[Computed, Expr] = {}

    def expand(expr: Expr) -> Expr:
        if expr.op != "load" or expr.attr[0] in stored or expr.attr[0] not in bodies:
            return expr
        source, indices = expr.attr
        return ex.substitute(bodies[source], source.binding(indices))

    for value, own in defined.items():
        body = ex.rewrite(own, expand)
        if not limits.admits(arrays_of(value, body), ex.walk([body])):
            stored.update(sources_of(own))
            body = own
        elif value in repeatable and _is_quick_to_repeat(value, body, shared):
            stored.remove(value)
            shared.update(sources_of(body))
        bodies[value] = body
    return {value: body for value, body in bodies.items() if value in stored}


def arrays_of(value: Computed, body: Expr) -> set[Value]:
    """What a kernel that made `value` from `body` would read and write."""
    return {value, *sources_of(body), *value.looked_up(body)}


def _choose_stored(
    defined: dict[Computed, Expr], stored: set[Value]
) -> tuple[set[Value], set[Value], set[Value]]:
    """Go from readers to operands, counting how often each element would be computed.

    Return the values to store, those of them that are stored only to spare a few repeats, and
    the values that stay in memory even if one reader goes.
    """
    uses: defaultdict[Value, _Uses] = defaultdict(dict)
    repeatable, shared = set[Value](), set[Value]()
    for value, body in reversed(defined.items()):
        own = uses.pop(value, {})
        if value in stored or len(own) > 1:
            shared.add(value)
        if value in stored or not isinstance(value, Map) or not _worth_inlining(value, body, own):
            if value not in stored and isinstance(value, Map) and _has_few_uses(value, own):
                repeatable.add(value)
            stored.add(value)
            own = _as_root(value)
        stored.update(value.needed_in_memory(body))
        if isinstance(value, Contract | Attend):
            # Dropout's seed is not worth a launch.
            stored.update(x for x in sources_of(body) if isinstance(value, Contract) or x.rank)
        for source, indices in ex.loads_in([body]):
            for (root, position), use in own.items():
                mapping = {} if value in stored else value.binding(position)
                composed = tuple(ix.substitute(index, mapping) for index in indices)
                earlier = uses[source].get((root, composed), use)
                depth = max(earlier.depth, use.depth + 1)
                uses[source][root, composed] = _Use(use.evaluations, depth)
    return stored, repeatable, shared


def _as_root(value: Computed) -> _Uses:
    axes = value.axes + (value.reduced if isinstance(value, Reduce) else ())
    evaluations = ix.hint(ix.product(axis.extent for axis in axes))
    partner = value.partner if isinstance(value, Map) else None
    return {(partner or value, value.indices): _Use(evaluations, 0)}


def _worth_inlining(value: Map, body: Expr, uses: _Uses) -> bool:
    if any(use.depth > MAX_DEPTH for use in uses.values()):
        return False
    nodes = ex.walk([body])
    if len(nodes) <= CHEAP_NODES and not any(n.op in ("load", "random") for n in nodes):
        return True
    if len(uses) > MAX_COPIES:
        return False
    # Halves are kept in 16 bits: each reader widens them, and a product's epilogue rounds them.
    if body.op == "load" or (body.op in ex.WIDENINGS and body.args[0].op == "load"):
        return True
    if body.op in ex.ROUNDINGS and _is_from_product(value, body):
        return False
    # Autocast's copy of a bias is not worth a launch.
    if body.op in ex.ROUNDINGS and len(value.axes) == 1 and _is_small_input(body.args[0]):
        return True
    evaluations = sum(use.evaluations for use in uses.values())
    return evaluations <= ix.hint(value.numel) * (PADDING_SLACK if len(uses) == 1 else 1)


def _is_small_input(node: Expr) -> bool:
    source = node.attr[0] if node.op == "load" else None
    return isinstance(source, Input) and ix.hint(source.numel) * source.dtype.size < LARGE_BYTES


def _is_from_product(value: Value, body: Expr) -> bool:
    """True if a contraction of the same size comes just before, apart from a view and a bias."""
    for _ in range(3):
        sources = [source for source in sources_of(body) if source.numel == value.numel]
        if len(sources) != 1 or not isinstance(sources[0], Map):
            return any(isinstance(source, Contract) for source in sources)
        body = sources[0].body
    return False


def _has_few_uses(value: Map, uses: _Uses) -> bool:
    size, evaluations = ix.hint(value.numel), sum(use.evaluations for use in uses.values())
    is_large = size * value.dtype.size >= LARGE_BYTES
    is_shallow = all(use.depth <= MAX_DEPTH for use in uses.values())
    # Part of a pass counts for nothing: a loss reads one score of each row.
    is_rare = len(uses) <= MAX_COPIES and evaluations // size <= MOST_REPEATS
    return is_large and is_shallow and is_rare


def _is_quick_to_repeat(value: Computed, body: Expr, shared: set[Value]) -> bool:
    """True if storing the value would spare its readers neither bytes nor much arithmetic."""
    nodes = ex.walk([body])
    if len(nodes) > QUICK_NODES or any(node.op not in _QUICK_OPS for node in nodes):
        return False
    loads = ex.loads_in([body])
    if not all(ix.is_affine(flat_index(source, at)) for source, at in loads):
        return False
    large = [source for source, at in loads if axes_in(at).issuperset(value.axes)]
    # An input that was read later could not be overwritten in place so soon.
    return len(large) <= 1 and all(
        isinstance(source, Computed)
        and source.dtype.size <= value.dtype.size
        and (source in shared or source.dtype.size < value.dtype.size)
        for source in large
    )
