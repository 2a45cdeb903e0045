"""The bits of the float types, and the conversions to and from the two half types."""

from dataclasses import dataclass

from gingham.graph import expr as ex
from gingham.graph.dtypes import DType, float16, float32, float64, int16, int32, int64
from gingham.graph.expr import Expr, select
from gingham.loops.builder import Builder
from gingham.loops.ir import Reg


@dataclass(frozen=True)
class Format:
    dtype: DType
    integer: DType
    mantissa_bits: int
    bias: int

    @property
    def infinity_bits(self) -> int:
        return 2 * self.bias + 1 << self.mantissa_bits

    def magnitude_bits(self, x: Expr) -> Expr:
        return x.bitcast(self.integer) & self.integer.highest

    def power_of_two(self, exponent: Expr) -> Expr:
        return ((exponent + self.bias) << self.mantissa_bits).bitcast(self.dtype)

    def scaled(self, x: Expr, exponent: Expr) -> Expr:
        """x * 2^exponent. Two steps reach both infinity and the subnormal numbers."""
        half = exponent >> 1
        return x * self.power_of_two(half) * self.power_of_two(exponent - half)


SINGLE = Format(float32, int32, 23, 127)
DOUBLE = Format(float64, int64, 52, 1023)

# float32 has this many more mantissa bits than float16, and this much more bias.
_SPARE_BITS = 13
_SPARE_BIAS = 112 << SINGLE.mantissa_bits
_HALF_SIGN = 0x8000
_HALF_INFINITY = 0x7C00
_HALF_LEAST_NORMAL = 0x400
_HALF_NAN, _BFLOAT_NAN = 0x7E00, 0x7FC0


def format_of(x: Expr) -> Format:
    return DOUBLE if x.dtype is float64 else SINGLE


def has_sign(x: Expr) -> Expr:
    return x.bitcast(format_of(x).integer) < 0


def with_sign_of(x: Expr, magnitude: Expr) -> Expr:
    kind = format_of(x)
    sign = x.bitcast(kind.integer) & kind.integer.lowest
    return (kind.magnitude_bits(magnitude) | sign).bitcast(x.dtype)


def _shifted_to_even(bits: Expr, count: int) -> Expr:
    return (bits + ((1 << count - 1) - 1) + (bits >> count & 1)) >> count


def to_bfloat16(x: Expr) -> Expr:
    return select(x.is_nan(), _BFLOAT_NAN, _shifted_to_even(x.bitcast(int32), 16)).cast(int16)


def from_bfloat16(bits: Expr) -> Expr:
    return (bits.cast(int32) << 16).bitcast(float32)


def to_float16(x: Expr) -> Expr:
    size = SINGLE.magnitude_bits(x)
    normal = ex.minimum(_shifted_to_even(size - _SPARE_BIAS, _SPARE_BITS), _HALF_INFINITY)
    subnormal = ex.call("round", abs(x) * 2.0**24).cast(int32)
    is_subnormal = size < _SPARE_BIAS + (1 << SINGLE.mantissa_bits)
    magnitude = select(x.is_nan(), _HALF_NAN, select(is_subnormal, subnormal, normal))
    return (magnitude | x.bitcast(int32) >> 16 & _HALF_SIGN).cast(int16)


def from_float16(bits: Expr) -> Expr:
    wide = bits.cast(int32)
    size = wide & _HALF_SIGN - 1
    normal = (size << _SPARE_BITS) + select(
        size < _HALF_INFINITY, ex.const(1, int32), 2
    ) * _SPARE_BIAS
    subnormal = (size.cast(float32) * 2.0**-24).bitcast(int32)
    magnitude = select(size < _HALF_LEAST_NORMAL, subnormal, normal)
    return (magnitude | wide & int32.lowest).bitcast(float32)


def widened_bits(builder: Builder, bits: Reg, dtype: DType) -> Reg:
    """The float32s that these bits of a half type stand for. Any other type is left as it is."""
    if not dtype.is_half:
        return bits
    if dtype is float16:
        return builder.cast(bits, float32, "from_float16")
    return builder.cast(builder.op("shl", builder.cast(bits, int32), 16), float32, "bitcast")
