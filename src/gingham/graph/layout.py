"""Choose each kernel's loop order and each temporary's layout, so that accesses are contiguous.

Inputs and outputs have PyTorch's strides. A temporary takes the loop order of the first kernel
with a preference, which is how a convolution's channels-last result spreads through a network.
"""

from collections import defaultdict
from dataclasses import replace

from gingham.graph import expr as ex
from gingham.graph import index as ix
from gingham.graph.expr import Expr
from gingham.graph.index import Atom, Axis, Index, Shape
from gingham.graph.kernel import Kernel, Store, axes_in, points
from gingham.graph.limits import Limits
from gingham.graph.placement import Array

# Costs per element, in multiply-adds of a contraction's inner loop, which does 16 to 32 a cycle.
COPY_COST = 8
TRANSPOSE_COST = 16
STRIDED_COST = 40
# The slowdown of a contraction whose broadcast factor jumps to a new page at every step.
PAGE_JUMP_PENALTY = 1.25
PAGE_JUMP_ELEMENTS = 512
# A reader overrules the layout of a temporary if it does this many times the work of its writer.
OVERRULE_RATIO = 2

_Access = tuple[Array, Shape]


def choose_layouts(kernels: list[Kernel], limits: Limits) -> list[Kernel]:
    """The kernels with their axes in loop order, over flat buffers."""
    free = {a for kernel in kernels for a, _ in kernel.writes() if a.strides is None}
    ordered = [_order_and_spread(kernel, limits, insist=False) for kernel in kernels]
    _favour_heavy_readers(ordered, free)
    return [_flatten(_order_and_spread(kernel, limits, insist=True)) for kernel in kernels]


def _order_and_spread(kernel: Kernel, limits: Limits, insist: bool) -> Kernel:
    """Order the loops by the layouts known so far, and give that order to the other arrays."""
    accesses = kernel.reads() + kernel.writes()
    known = _addresses(accesses)
    ordered = _order_loops(kernel, known, limits)
    informed = any(len(ix.axes_of(address)) > 1 for _, address in known)
    if insist or informed or (ordered.reduction and ordered.reduction.is_contraction):
        for array, indices in accesses:
            if array.strides is None:
                _follow_loops(array, indices, ordered)
    return ordered


def _addresses(accesses: list[_Access]) -> list[tuple[Array, Index]]:
    return [(a, a.address(indices)) for a, indices in accesses if a.strides is not None]


def _follow_loops(array: Array, indices: Shape, kernel: Kernel) -> None:
    loops = kernel.all_axes
    if kernel.reduction:
        # Reduced axes lie just outside the innermost loop.
        loops = kernel.axes[:-1] + kernel.reduction.axes + kernel.axes[-1:]

    def depth(dim: int) -> int:
        return max((loops.index(axis) for axis in ix.axes_of(indices[dim])), default=-1)

    array.strides = ix.dense_strides(array.shape, sorted(range(len(indices)), key=depth))


def _favour_heavy_readers(kernels: list[Kernel], free: set[Array]) -> None:
    uses: defaultdict[Array, list[tuple[int, Kernel, Shape]]] = defaultdict(list)
    for kernel in kernels:
        if kernel.reduction is None and kernel.axes:
            for array, indices in kernel.reads():
                uses[array].append((ix.hint(points(kernel.axes)), kernel, indices))
    made_by_maps = {a for k in kernels if k.reduction is None for a, _ in k.writes() if a in free}
    for array, found in uses.items():
        work, kernel, indices = max(found, key=lambda use: use[0])
        heavy = work >= OVERRULE_RATIO * ix.hint(array.buffer.numel)
        if heavy and array in made_by_maps and kernel.axes[-1] in axes_in(indices):
            _follow_loops(array, indices, kernel)


def _distance(address: Index, axis: Axis) -> int | None:
    stride = ix.stride_along(address, axis)
    return None if stride is None else abs(ix.hint(stride))


def _is_strided(address: Index, axis: Axis) -> bool:
    return ix.stride_along(address, axis) not in (0, 1)


def _lane_waste(extent: int, lanes: int) -> float:
    return -(-extent // lanes) * lanes / extent


def _outermost_first(axes: tuple[Axis, ...], known: list[tuple[Array, Index]]) -> list[Axis]:
    """Sort by the strides of the largest arrays; what they leave open keeps its order."""
    addresses = [address for _, address in sorted(known, key=lambda k: -ix.hint(k[0].buffer.numel))]
    distances = {axis: [_distance(address, axis) for address in addresses] for axis in axes}

    def belongs_outside(axis: Axis, other: Axis) -> bool:
        for mine, theirs in zip(distances[axis], distances[other], strict=True):
            if mine and theirs and mine != theirs:
                return mine > theirs
        return False

    order: list[Axis] = []
    for axis in axes:
        inner = (place for place, other in enumerate(order) if belongs_outside(axis, other))
        order.insert(next(inner, len(order)), axis)
    return order


def _run_length(axis: Axis, axes: list[Axis], addresses: list[Index]) -> int:
    """The extent of `axis` once the axes that continue it in every address have merged with it."""
    run = ix.hint(axis.extent)
    for outer in reversed(axes):
        pairs = [(_distance(address, axis), _distance(address, outer)) for address in addresses]
        if outer != axis and all(s is not None and s * run == t for s, t in pairs):
            run *= ix.hint(outer.extent)
    return run


def _order_loops(kernel: Kernel, known: list[tuple[Array, Index]], limits: Limits) -> Kernel:
    axes = _outermost_first(kernel.axes, known)
    if kernel.reduction:
        reduced = tuple(_outermost_first(kernel.reduction.axes, known))
        kernel = replace(kernel, reduction=replace(kernel.reduction, axes=reduced))
    if kernel.reduction and kernel.reduction.is_contraction:
        if oriented := _orient_contraction(kernel, axes, limits):
            return oriented
        kernel = replace(kernel, reduction=replace(kernel.reduction, is_contraction=False))
    addresses = [address for _, address in known]

    def cost(axis: Axis) -> float:
        strided = sum(_is_strided(address, axis) for address in addresses)
        waste = _lane_waste(_run_length(axis, axes, addresses), limits.lanes)
        return (len(addresses) + 1) * COPY_COST * waste + strided * STRIDED_COST

    if axes:
        axes.sort(key=min(reversed(axes), key=cost).__eq__)
    return replace(kernel, axes=tuple(axes))


def _orient_contraction(kernel: Kernel, axes: list[Axis], limits: Limits) -> Kernel | None:
    """Pick the column axis: the factor that has it is packed, the other is read where it lies.

    None if there is no reuse to tile for, as in a matrix-vector product.
    """
    assert kernel.reduction
    reduction = kernel.reduction
    epilogue = [address for _, address in _addresses(kernel.epilogue_accesses())]
    outputs, depth = ix.hint(points(axes)), ix.hint(points(reduction.axes))
    options = []
    for broadcast, packed in (reduction.body.args, reduction.body.args[::-1]):
        streamed, copied = _address_or_dense(broadcast), _address_or_dense(packed)
        rows = [axis for axis in axes if axis not in ix.axes_of(copied)]
        if not rows or not ix.is_affine(streamed):
            continue
        steps = [_distance(streamed, axis) or 0 for axis in reduction.axes]
        slowdown = PAGE_JUMP_PENALTY if min(steps) >= PAGE_JUMP_ELEMENTS else 1
        for column in reversed(axes):
            if column in rows or column in ix.axes_of(streamed):
                continue
            if not _is_strided(copied, column):
                packing = COPY_COST
            elif ix.stride_along(copied, reduction.axes[-1]) == 1:
                packing = TRANSPOSE_COST
            else:
                packing = STRIDED_COST
            width = _run_length(column, axes, [streamed, copied, *epilogue])
            cost = outputs * depth * slowdown * _lane_waste(width, limits.lanes)
            cost += outputs / ix.hint(points(rows)) * depth * packing
            cost += outputs * STRIDED_COST * sum(_is_strided(a, column) for a in epilogue)
            options.append((cost, column, broadcast * packed, streamed))
    if not options:
        return None
    _, column, body, streamed = min(options, key=lambda option: option[0])
    order = sorted(axes, key=lambda axis: (axis not in ix.axes_of(streamed), axis == column))
    return replace(kernel, axes=tuple(order), reduction=replace(reduction, body=body))


def _address_or_dense(load: Expr) -> Index:
    array, indices = load.attr
    return ix.recombine(ix.dot(indices, array.strides or ix.dense_strides(array.shape)))


def _flatten(kernel: Kernel) -> Kernel:
    def flat_lookup(atom: Atom) -> Index:
        if isinstance(atom, ix.Lookup) and isinstance(array := atom.source, Array):
            return ix.Lookup(array.buffer, (array.address(atom.operands),), atom.extent).index
        return atom.index

    def flat_load(expr: Expr) -> Expr:
        if expr.op != "load":
            return expr
        array, indices = expr.attr
        return ex.load(array.buffer, (array.address(indices),), expr.dtype)

    def flat_store(store: Store) -> Store:
        return replace(
            store, target=store.target.buffer, indices=(store.target.address(store.indices),)
        )

    if ex.lookups_in(kernel.indices()):
        kernel = kernel.with_indices(lambda index: ix.transform(index, flat_lookup))
    kernel = kernel.rewritten(lambda root: ex.rewrite(root, flat_load))
    return replace(kernel, stores=tuple(map(flat_store, kernel.stores)))
