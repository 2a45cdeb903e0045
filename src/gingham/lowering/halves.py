"""float16 and bfloat16. A storage holds their bits, an op computes in float32 as PyTorch's kernels
do, and its results are rounded as they are written.

A lowering sees these types only on placeholders, where it gives its results' types. When a graph is
built, it is handed float32 in their place.
"""

from gingham.graph import expr as ex
from gingham.graph.dtypes import DType, float32, int16
from gingham.graph.expr import Expr
from gingham.graph.values import Map, Scatter, Value, compute, make_axes


class Widened(Map):
    """A tensor of the type `narrow`, in float32."""

    narrow: DType
    stored: Value


def stored_type(dtype: DType) -> DType:
    return int16 if dtype.is_half else dtype


def working_type(dtype: DType) -> DType:
    return float32 if dtype.is_half else dtype


def tensor_type(value: Value) -> DType:
    return value.narrow if isinstance(value, Widened) else value.dtype


def _from_bits(bits: Expr, dtype: DType) -> Expr:
    return ex.node(f"from_{dtype}", float32, (bits,))


def _to_bits(x: Expr, dtype: DType) -> Expr:
    return ex.node(f"to_{dtype}", int16, (x.cast(float32),))


def rounded(x: Expr, dtype: DType) -> Expr:
    """`x` as a tensor of this type would hold it."""
    return _from_bits(_to_bits(x, dtype), dtype).cast(x.dtype) if dtype.is_half else x


def widen(stored: Value, dtype: DType) -> Value:
    if not dtype.is_half:
        return stored
    if dtype not in stored.derived:
        axes, indices = make_axes(stored.shape)
        value = Widened(stored.shape, axes, indices, _from_bits(stored[indices], dtype))
        value.narrow, value.stored = dtype, stored
        stored.derived[dtype] = value
    return stored.derived[dtype]


def narrow(value: Value, dtype: DType) -> Value:
    base = value.base if isinstance(value, Scatter) and not value.combine else None
    if isinstance(value, Scatter) and isinstance(base, Widened) and base.narrow is dtype:
        return value.onto(base.stored, value.indices, _to_bits(value.body, dtype))
    return compute(value.shape, lambda at: _to_bits(value[at], dtype)) if dtype.is_half else value
