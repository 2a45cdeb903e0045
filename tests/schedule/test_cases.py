"""Maps that choose by position are unrolled."""

import torch
from support import check

import gingham
from gingham.graph import expr as ex
from gingham.graph.dtypes import float32
from gingham.graph.index import Axis
from gingham.graph.kernel import Buffer, Kernel, Store
from gingham.schedule.cases import with_cases_unrolled

ROW, CASE = Axis("row", 100), Axis("case", 8)
SOURCE = Buffer(float32, 800)


def choosing():
    """A map whose eight cases are the first eight powers of one load."""
    x = power = chosen = ex.load(SOURCE, (ROW.index,), float32)
    for case in range(1, 8):
        power = power * x
        chosen = ex.select(ex.from_index(CASE.index).eq(case), power, chosen)
    store = Store(Buffer(float32, 800), (8 * ROW.index + CASE.index,), chosen)
    return Kernel((ROW, CASE), None, (store,))


def test_cases_that_share_their_work_do_it_once():
    kernel = with_cases_unrolled(choosing())
    assert kernel.axes == (ROW,) and len(kernel.stores) == 8
    assert [node.op for node in ex.walk(kernel.expressions)] == ["load", *["mul"] * 7]


def test_the_innermost_axis_stays_for_a_small_saving():
    x, at = ex.load(SOURCE, (CASE.index,), float32), ex.from_index(CASE.index)
    store = Store(Buffer(float32, 8), (CASE.index,), ex.select(at.eq(0), x, x * x * x * x))
    assert with_cases_unrolled(Kernel((CASE,), None, (store,))).axes == (CASE,)


def test_a_long_sort_takes_four_steps_a_launch(device):
    x = torch.randn(4096)
    before = gingham.stats().launches
    check(device, lambda x: x.sort(), x, differentiate=False)
    # The network has 78 steps.
    assert gingham.stats().launches - before < 30
