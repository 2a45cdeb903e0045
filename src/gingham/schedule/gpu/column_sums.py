"""Lets a row kernel begin the sums down its columns, while each group's rows are still cached.

Those are the gradients of a norm's weight and bias. A later kernel adds up the groups' parts.
"""

from gingham.graph import expr as ex
from gingham.graph import index as ix
from gingham.graph.kernel import Buffer, Kernel, points
from gingham.loops.builder import Builder
from gingham.loops.point import Point
from gingham.schedule.gpu import grid
from gingham.schedule.gpu.rows import RowKernel
from gingham.schedule.gpu.spec import GPUSpec
from gingham.schedule.partials import split_off_epilogue
from gingham.schedule.positions import unflatten
from gingham.schedule.siblings import totals_of

# With fewer rows in a group, its parts would be nearly as large as what they sum.
LEAST_ROWS = 8


def sums_columns(sums: Kernel, rows: RowKernel, gpu: GPUSpec) -> bool:
    """True if the kernel sums, down the rows, only such arrays as the row kernel reads."""
    fold = sums.reduction
    if not (fold and fold.is_plain and fold.op == "add" and len(sums.axes) == 1):
        return False
    whole, loads = rows.as_map(), ex.loads_in([fold.body])
    read = {buffer for buffer, _ in whole.reads()}
    written = {store.target for store in rows.stores}
    parts = [Buffer(total.dtype, 1) for total in totals_of(fold)]
    gates = {store.gate for store in rows.stores if store.gate}
    return (
        (points(sums.axes), points(sums.steps)) == (points(rows.steps), points(rows.axes))
        and not ex.lookups_in(ex.indices_in([fold.body]))
        and all(buffer in read - written for buffer, _ in loads)
        and all(ix.stride_along(at, sums.axes[0]) in (0, 1) for _, (at,) in loads)
        and gpu.limits.admits(
            [*read | written | gates, *parts], ex.walk([*whole.expressions, fold.body])
        )
    )


def begin_column_sums(builder: Builder, sums: Kernel, count: int, gpu: GPUSpec) -> Kernel:
    """Emit the sums over the task's `count` rows. Return the kernel that finishes them."""
    (column,), rows = sums.axes, points(sums.steps)
    part, first, finish = split_off_epilogue(sums, ix.ceil_div(rows, count))
    assert sums.reduction
    terms, lanes = totals_of(sums.reduction), grid.dividing_lanes(column.extent, gpu.lanes)
    top = builder.mul(builder.task(), count)
    bottom = builder.op("min", builder.add(top, count), builder.size(rows))
    own, step = builder.mul(builder.thread(), lanes), builder.function.threads * lanes
    for at in builder.loop(own, builder.size(column.extent), step):
        totals = [builder.variable(builder.const(0, total.dtype, lanes)) for total in terms]
        for row in builder.loop(top, bottom):
            point = Point(
                builder, unflatten(builder, row, sums.steps) | {column: at}, column, lanes
            )
            for total, term in zip(totals, point.values(terms.values()), strict=True):
                builder.assign(total, builder.op("add", builder.read(total), term))
        found = [builder.read(total) for total in totals]
        point = Point(builder, {part: builder.task(), column: at}, column, lanes)
        point.store(first.stores, found if len(found) > 1 else found[0])
    return finish
