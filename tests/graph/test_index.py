"""The index simplifier against plain integer arithmetic."""

import itertools
import operator

from hypothesis import given, settings
from hypothesis import strategies as st

from gingham.graph import index as ix
from gingham.graph.index import Axis, Guards, Symbol

SIZE = Symbol(5, Guards())
AXES = (Axis("a", 4), Axis("b", 6), Axis("c", SIZE.index))
OPERATIONS = {
    "add": (operator.add, operator.add),
    "sub": (operator.sub, operator.sub),
    "mul": (operator.mul, operator.mul),
    "div": (operator.floordiv, operator.floordiv),
    "mod": (operator.mod, operator.mod),
    "min": (ix.minimum, min),
    "max": (ix.maximum, max),
}
POSITIVE = st.sampled_from([1, 2, 3, 4, 6, 8, 12, 24, SIZE, ("mul", SIZE, 6)])
TREES = st.recursive(
    st.sampled_from(AXES) | st.integers(-7, 7) | st.just(SIZE),
    lambda inner: (
        st.tuples(st.sampled_from(["add", "add", "sub", "min", "max"]), inner, inner)
        | st.tuples(st.sampled_from(["mul", "div", "mod"]), inner, POSITIVE)
    ),
    max_leaves=8,
)


def build(tree, values=None):
    if isinstance(tree, tuple):
        name, left, right = tree
        return OPERATIONS[name][values is not None](build(left, values), build(right, values))
    if isinstance(tree, int):
        return tree
    return tree.index if values is None else values[tree]


def value_at(index, values):
    return ix.transform(index, lambda atom: values.get(atom, atom.index))


@given(TREES, st.integers(2, 7))
@settings(max_examples=400)
def test_simplifying_keeps_every_value_within_the_bounds(tree, size):
    index = build(tree)
    recombined, bounds = ix.recombine(index), ix.bounds(index)
    for point in itertools.product(range(4), range(6), (0, size - 1)):
        values = dict(zip(AXES, point, strict=True)) | {SIZE: size}
        wanted = build(tree, values)
        assert value_at(index, values) == wanted
        assert value_at(recombined, values) == wanted
        assert wanted >= 0 or not ix.is_nonnegative(index)
        assert not bounds or value_at(bounds[0], values) <= wanted <= value_at(bounds[1], values)


def test_a_reshape_of_dense_memory_leaves_no_division():
    shape = (SIZE.index, 3, 4, 5)
    flat = Axis("flat", ix.product(shape)).index
    address = ix.dot(ix.unflatten(flat, shape), ix.dense_strides(shape))
    assert ix.recombine(address) == flat


def test_a_comparison_of_sizes_leaves_a_guard():
    guards = Guards()
    left, right = Symbol(8, guards), Symbol(7, guards)
    assert ix.same(left.index, right.index + 1)
    assert left.index > 4
    assert guards.hold({left: 21, right: 20})
    assert not guards.hold({left: 21, right: 21})
    assert not guards.hold({left: 4, right: 3})
