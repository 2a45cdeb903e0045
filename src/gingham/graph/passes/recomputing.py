"""Makes a stored map again for its late readers, where its operands are kept until then anyway.

A backward pass reads each activation's result and its operand. Keeping only the operand takes a
third less memory, for one more pass over the result.
"""

import itertools
from collections import defaultdict

from gingham.graph import expr as ex
from gingham.graph import index as ix
from gingham.graph.attention import Attend
from gingham.graph.expr import Expr
from gingham.graph.values import Computed, Input, Map, Value, sources_of

LEAST_VALUE_BYTES = 512 << 10
# A reader is late if this many times the value's bytes are stored since the one before it.
LONG_GAP = 12
# An operand this many times smaller than the value costs nothing to keep.
SMALL_SHARE = 8
# A copy's serial lies this far before its first reader's.
_JUST_BEFORE = 1 / 256


def _bytes(value: Value) -> int:
    return ix.hint(value.numel) * value.dtype.size


def _swapped(body: Expr, swaps: dict[Value, Map]) -> Expr:
    return ex.rewrite_loads(body, lambda old, at, dtype: ex.load(swaps.get(old, old), at, dtype))


def recompute(
    bodies: dict[Computed, Expr], roots: set[Value], roomy_bytes: int
) -> tuple[dict[Computed, Expr], set[Value]]:
    """Add the copies to the stored values. Return all of those, and the set of copies."""
    # How many bytes have been stored by the time that each value is.
    clock: dict[Value, int] = dict(
        zip(bodies, itertools.accumulate(map(_bytes, bodies)), strict=True)
    )
    if max(clock.values(), default=0) < roomy_bytes:
        return bodies, set()
    bodies, pinned = dict(bodies), set(roots)
    readers: defaultdict[Value, list[Computed]] = defaultdict(list)
    for value, body in bodies.items():
        for source in dict.fromkeys(sources_of(body)):
            readers[source].append(value)
        pinned.update(value.needed_in_memory(body))
        # The results of one kernel must keep one body.
        pinned.update(sources_of(body) if isinstance(value, Attend) else ())

    copies: dict[Value, Map] = {}
    for value in list(bodies):
        size, own = _bytes(value), readers[value]
        if (
            not isinstance(value, Map)
            or value in pinned
            or size < LEAST_VALUE_BYTES
            or len(own) < 2
        ):
            continue
        gap, first = max(
            (clock[b] - clock[a], n + 1) for n, (a, b) in enumerate(itertools.pairwise(own))
        )
        moment, body = clock[own[first]], bodies[value]
        large = [source for source in sources_of(body) if _bytes(source) * SMALL_SHARE > size]

        def is_at_hand(source: Value, moment: int = moment, size: int = size) -> bool:
            if source in copies:
                return clock[copies[source]] - moment < LONG_GAP * size
            return isinstance(source, Input) or any(clock[r] >= moment for r in readers[source])

        is_kept = all(is_at_hand(source) for source in large)
        if gap < LONG_GAP * size or not (large and is_kept) or ex.lookups_in(ex.indices_in([body])):
            continue
        copy = copies[value] = Map(value.shape, value.axes, value.indices, body)
        copy.serial, clock[copy] = own[first].serial - _JUST_BEFORE, moment
        bodies[copy] = _swapped(
            body, {source: copies[source] for source in large if source in copies}
        )
        for reader in own[first:]:
            bodies[reader] = _swapped(bodies[reader], {value: copy})

    # A copy goes before the copies that read it, too.
    made = set(copies.values())
    for copy in reversed(copies.values()):
        for source in sources_of(bodies[copy]):
            if source in made:
                source.serial = min(source.serial, copy.serial - _JUST_BEFORE)
    return dict(sorted(bodies.items(), key=lambda item: item[0].serial)), {*made}
