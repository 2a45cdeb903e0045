"""Choose each value's definition: attention's results come from its own kernel where that pays."""

from collections import defaultdict

from gingham.graph import expr as ex
from gingham.graph import index as ix
from gingham.graph.attention import Attend, Attended
from gingham.graph.dtypes import DType, float64
from gingham.graph.expr import Expr
from gingham.graph.index import Shape
from gingham.graph.kernel import points
from gingham.graph.limits import Limits
from gingham.graph.passes.inlining import arrays_of
from gingham.graph.values import Computed, Map, Value, reachable, sources_of

# A task that meets no more rows than this ends before ordinary kernels would have been launched.
SHORT_WALK = 512


def definitions(roots: list[Value], limits: Limits) -> dict[Computed, Expr]:
    """The body of each value that the roots need, operands first."""
    bodies = {value: value.body for value in reachable(roots) if isinstance(value, Computed)}
    kernels = defaultdict(list)
    for value in bodies:
        if isinstance(value, Attended):
            kernels[value.result.first].append(value)
    chosen = {
        value: value.view
        for results in kernels.values()
        if _suits([value.result for value in results], limits)
        for value in results
    }
    if not chosen:
        return bodies
    bodies |= chosen | {value.result: value.result.body for value in chosen}
    bodies = needed(bodies, roots)
    pinned = {*roots, *(x for value, body in bodies.items() for x in value.needed_in_memory(body))}
    return needed(_through_views(bodies, set(chosen), pinned, limits), roots)


def _suits(results: list[Attend], limits: Limits) -> bool:
    """True if the target's own kernel should make these results of one attention."""
    roles, body, allowed = results[0].roles, results[0].body, limits.attention
    if not allowed or (body.dtype is float64 and not allowed.takes_float64):
        return False
    heads, queries = points(roles.heads), points([roles.member, roles.query])
    # For each head: how many rows have tasks of their own, and how many each of those meets.
    walks = [(queries, roles.key.extent)]
    walks += [walks[0][::-1]] * roles.is_gradient
    # A result may be stored rounded as well.
    arrays = [*results, *arrays_of(results[0], body)]
    return (
        roles.query.extent >= allowed.fewest_queries
        and all(axis.extent <= allowed.widest for axis in (roles.depth, roles.width))
        and all(met <= allowed.longest for _, met in walks)
        and all(
            ix.hint(met) <= SHORT_WALK or 2 * ix.hint(heads * own) >= allowed.busy_rows
            for own, met in walks
        )
        and limits.admits(arrays, ex.walk([body]))
    )


def needed(bodies: dict[Computed, Expr], roots: list[Value]) -> dict[Computed, Expr]:
    """Only the values that the roots need, operands first."""
    found, kept = set(roots), {}
    for value in sorted(bodies, key=lambda value: -value.serial):
        if value in found:
            kept[value] = bodies[value]
            found.update(sources_of(kept[value]), value.needed_in_memory(kept[value]))
    return dict(reversed(kept.items()))


def _through_views(
    bodies: dict[Computed, Expr], chosen: set[Value], pinned: set[Value], limits: Limits
) -> dict[Computed, Expr]:
    """Read the results in place. A reshape that joins heads becomes a view, and needs no copy."""
    views: dict[Value, Expr] = {}

    def through(source: Value, indices: Shape, dtype: DType) -> Expr:
        if source not in views:
            return ex.load(source, indices, dtype)
        assert isinstance(source, Map)
        return ex.rewrite_indices(
            ex.substitute(views[source], source.binding(indices)), ix.recombine
        )

    takes_halves = limits.attention and limits.attention.takes_halves
    result: dict[Computed, Expr] = {}
    for value, body in bodies.items():
        is_moved = not views.keys().isdisjoint(sources_of(body))
        new = ex.rewrite_loads(body, through) if is_moved else body
        if new.op in ex.ROUNDINGS and new.args[0].op == "load" and takes_halves:
            source, indices = new.args[0].attr
            if isinstance(source, Attend):
                rounded = source.rounded(new.op)
                result[rounded], new = result[source], ex.load(rounded, indices, rounded.dtype)
        result[value] = new
        is_view = new.op == "load" and all(map(ix.is_affine, new.attr[1]))
        is_new = is_moved or value in chosen
        if is_new and is_view and isinstance(value, Map) and value not in pinned:
            views[value] = new
    return result
