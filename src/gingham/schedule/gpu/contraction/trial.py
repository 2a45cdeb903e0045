"""A contraction on made-up operands, whose answer is known exactly."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import TypeAlias

from gingham.graph import expr as ex
from gingham.graph import index as ix
from gingham.graph.dtypes import DType, boolean, float32, int16, int32, uint32
from gingham.graph.expr import Expr
from gingham.graph.index import Axis, Index
from gingham.graph.kernel import (
    Buffer,
    Kernel,
    Reduction,
    Store,
    dense_address,
    main_load,
    points,
    position_at,
)
from gingham.loops import functions
from gingham.loops.ir import Launch
from gingham.schedule.trial import Trial

Finish: TypeAlias = Callable[[Iterable[Launch | Kernel]], list[Launch]]
# Schedules a kernel in the way that has this name.
Candidate: TypeAlias = Callable[[Kernel, str], list[Launch]]

# No sum comes near it.
_SPOILT = 2.0**40
# The answer is checked at this many places, since a plain reduction is slow.
SAMPLES = 1 << 14
# A prime: samples then fall on every place within a tile.
_SCRAMBLE = 7919


def _dense_product(dtype: DType, depth: int, is_contraction: bool) -> Kernel:
    row, column, step = map(Axis, ("row", "column", "step"), (72, 88, depth))
    stored = int16 if dtype.is_half else dtype
    factors = tuple(
        ex.load(Buffer(stored, points([side, step])), (dense_address([side, step]),), dtype)
        for side in (row, column)
    )
    term = ex.node("mul", float32, factors)
    return Kernel((row, column), Reduction("add", (step,), term, is_contraction), ())


def trial_of_unit(half: DType, candidate: Candidate, finish: Finish) -> Trial:
    """A product for a matrix unit, with one factor so small that float16's would be subnormal."""
    return make_trial(_dense_product(half, 104, True), candidate, finish, False, 2.0**-24)


def trial_of_sums(candidate: Candidate, finish: Finish) -> Trial:
    """Plain reductions, each long enough for a team of threads."""
    return make_trial(_dense_product(float32, 1000, False), candidate, finish, True)


def make_trial(
    kernel: Kernel, candidate: Candidate, finish: Finish, is_exact: bool, scale: float = 1
) -> Trial:
    """Unless `is_exact`, answers are rounded to integers first: RDNA 3's matrix unit is off in the
    last place even for these. The first factor is multiplied by `scale`.
    """
    reduction = kernel.reduction
    assert reduction
    factors, outputs = list(map(main_load, reduction.body.args)), points(kernel.axes)
    types = [x.dtype if x.dtype.is_half else float32 for x in reduction.body.args]
    sample = Axis("sample", min(ix.hint(outputs), SAMPLES))
    left, right = (
        Buffer(int16 if dtype.is_half else dtype, buffer.numel, slot)
        for slot, ((buffer, _), dtype) in enumerate(zip(factors, types, strict=True))
    )
    found, wanted = Buffer(float32, outputs, 2), Buffer(float32, sample.extent, 3)
    differs = Buffer(boolean, 1, 4)

    loads = map(ex.load, (left, right), ((at,) for _, at in factors), types)
    reduction = replace(reduction, body=ex.node("mul", float32, tuple(loads)))
    address = dense_address(kernel.axes)
    plain = Kernel(kernel.axes, reduction, (Store(found, (address,), reduction.total),))

    gap = ix.hint(outputs) // ix.hint(sample.extent)
    place = outputs - 1 - sample.index * gap - sample.index * _SCRAMBLE // 64 % gap
    position = position_at(place, kernel.axes)
    untiled = Reduction("add", reduction.axes, ex.substitute(reduction.body, position), False)
    answer = Kernel((sample,), untiled, (Store(wanted, (sample.index,), untiled.total),))

    total = ex.load(found, (place,), float32)
    total = total if is_exact else ex.call("round", total * (1 / scale)) * scale
    unequal = total.ne(ex.load(wanted, (sample.index,), float32))
    search = Reduction("max", (sample,), unequal, False)
    verdict = Kernel((), search, (Store(differs, (0,), search.total),))
    spoil = _filled(found, float32, lambda _: ex.const(_SPOILT, float32))
    operands = (
        _filled(left, types[0], lambda at: _small_integer(at) * scale),
        _filled(right, types[1], lambda at: _small_integer(at + 1)),
    )
    return Trial(
        [left, right, found, wanted, differs],
        finish([*operands, answer, spoil]),
        lambda name: candidate(plain, name),
        finish([verdict, spoil]),
        differs,
    )


def _filled(buffer: Buffer, dtype: DType, element: Callable[[Index], Expr]) -> Kernel:
    axis = Axis("element", buffer.numel)
    value = element(axis.index)
    if dtype.is_half:
        value = functions.expand(ex.node(f"to_{dtype}", int16, (value,)))
    return Kernel((axis,), None, (Store(buffer, (axis.index,), value),))


def _small_integer(position: Index) -> Expr:
    """-3, -1, 1 or 3: sums of their products are exact in any order."""
    key = ex.const(0, uint32)
    bits = functions.random(ex.from_index(position, uint32), key, key)
    return (bits >> 30).bitcast(int32).cast(float32) * 2 - 3
