"""Some steps of the recurrence behind CTC loss, which sums the chances of all alignments."""

import math

from gingham.graph import expr as ex
from gingham.graph import index as ix
from gingham.graph.expr import Expr, select
from gingham.graph.index import Index, Shape
from gingham.graph.values import Value, compute, scatter
from gingham.lowering import operands as op
from gingham.lowering.ops.vision.windows import or_else
from gingham.lowering.registry import lowering, require


@lowering("")
def alignment_steps(
    previous: Value, emissions: Value, enters: Value, may_skip: Value, steps: int
) -> Value:
    """The logarithm of each state's chance, as (step, sequence, state).

    A state is reached from itself, from the one before, or where it `may_skip`, from the one before
    that. Alignments begin where `enters` is true. As in a recurrent layer, each step reads its
    place from memory, so all share one kernel.
    """
    op.require_floats(previous, emissions)
    require(ix.same_shape(emissions.shape, (steps, *previous.shape)), "these shapes")

    def advanced(before: Value, step: Index) -> Value:
        def state(at: Shape) -> Expr:
            stay, move, skip = (or_else(before, (at[0], at[1] - n), -math.inf) for n in range(3))
            skip = select(may_skip[at], skip, -math.inf)
            top = ex.maximum(ex.maximum(stay, move), skip)
            top = select(top.eq(-math.inf), 0, top)
            total = op.log(op.exp(stay - top) + op.exp(move - top) + op.exp(skip - top)) + top
            return select(enters[(step, *at)], 0, total) + emissions[(step, *at)]

        return compute(before.shape, state)

    def with_row(history: Value | Shape, row: Value, step: Index) -> Value:
        return scatter(history, row, lambda at: (step, *at))

    history: Value | Shape = emissions.shape
    for step in op.counted_in_memory(steps):
        previous = advanced(previous, step)
        history = with_row(history, previous, step)
    assert isinstance(history, Value)
    return history
