"""float32 functions and random bits, spelled in plain arithmetic.

A call to the system's library would be scalar on a CPU and differ between GPU drivers. The
polynomials are minimax fits, lowest power first; each function is within 1e-6 relative error.
None relies on how `(a + b) - b` rounds, since shader compilers simplify that.
"""

import math
from collections.abc import Callable, Sequence

from gingham.graph import expr as ex
from gingham.graph.dtypes import float32, int32, uint32
from gingham.graph.expr import Expr, select

# (exp(r) - 1 - r) / r^2 for |r| <= 0.35.
_EXP_TAIL = (0.499999995, 0.166665737, 0.0416668609, 0.00836373325, 0.00139015272)
# atanh(s) / s as a polynomial in s^2, for |s| <= 0.172.
_ATANH = (1.0, 0.333334085, 0.199873415, 0.149643381)
# erf(x) / x as a polynomial in x^2, for |x| <= 1.
_ERF = (
    *(1.12837917, -0.376126258, 0.112835851, -0.0268538117),
    *(0.00518832721, -0.000801018953, 7.85384787e-05),
)
# log(1 - erf(x)) for 1 <= x <= 4, past which erf is 1 in float32.
_LOG_ERFC = (
    *(4.50891131e-05, -1.12893791, -0.634421179, -0.10719799),
    *(0.0244837386, -0.00395369197, 0.000394479831, -1.80488615e-05),
)
# sin(pi x) / x as a polynomial in x^2, for |x| <= 0.5.
_SIN_PI = (3.14159264, -5.16770968, 2.55006972, -0.598242106, 0.0775603493)

# Adding this rounds a small float to an integer, which then sits in the low bits.
_ROUNDER = 1.5 * 2**23
_ROUNDER_BITS = 0x4B400000
# ln 2 in two parts; the first has so few bits that its product with an exponent is exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = math.log(2) - _LN2_HIGH
_SQRT_HALF_BITS = 0x3F3504F3
_MANTISSA_BITS = 23
_EXPONENT_BIAS = 127
_LEAST_EXPONENT = -149
_INFINITY_BITS = 0x7F800000


def _fma(left: Expr, right: ex.Operand, addend: ex.Operand) -> Expr:
    return ex.call("fma", left, right, addend)


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    result = ex.const(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        result = _fma(result, x, coefficient)
    return result


def _small_expm1(x: Expr) -> Expr:
    return _fma(x * x, _polynomial(x, _EXP_TAIL), x)


def _power_of_two(exponent: Expr) -> Expr:
    return ((exponent + _EXPONENT_BIAS) << _MANTISSA_BITS).bitcast(float32)


def _with_sign_of(x: Expr, magnitude: Expr) -> Expr:
    return (magnitude.bitcast(uint32) | (x.bitcast(uint32) & 1 << 31)).bitcast(float32)


def exp(x: Expr) -> Expr:
    # Computing a result that underflows is very slow on some CPUs, and masks make many.
    vanishes = x < -104
    x = select(vanishes, 0, ex.minimum(x, 89))
    exponent = _fma(x, math.log2(math.e), _ROUNDER).bitcast(int32) - _ROUNDER_BITS
    twos = exponent.cast(float32)
    # The select keeps a fast-math compiler from adding the two parts of ln 2 together.
    rest = _fma(twos, -_LN2_LOW, select(vanishes, 0, _fma(twos, -_LN2_HIGH, x)))
    # Scaling in two steps reaches both infinity and the subnormal numbers.
    half = exponent >> 1
    result = (_small_expm1(rest) + 1) * _power_of_two(half) * _power_of_two(exponent - half)
    return select(vanishes, 0, result)


def expm1(x: Expr) -> Expr:
    return select(abs(x) < 0.35, _small_expm1(x), exp(x) - 1)


def _log_of_ratio(difference: Expr, total: Expr) -> Expr:
    """log(a / b), from a - b and a + b."""
    ratio = difference / total
    return 2 * ratio * _polynomial(ratio * ratio, _ATANH)


def log(x: Expr) -> Expr:
    # A GPU's arithmetic may take a subnormal number for zero, so this goes by the bits.
    given = x.bitcast(int32)
    subnormal = given < 1 << _MANTISSA_BITS
    bits = select(subnormal, given.cast(float32).bitcast(int32), given)
    exponent = (bits - _SQRT_HALF_BITS) >> _MANTISSA_BITS
    mantissa = (bits - (exponent << _MANTISSA_BITS)).bitcast(float32)
    twos = select(subnormal, exponent + _LEAST_EXPONENT, exponent).cast(float32)
    result = _fma(twos, math.log(2), _log_of_ratio(mantissa - 1, mantissa + 1))
    outside = select(x.eq(0), -math.inf, select(x > 0, x, math.nan))
    return select((given > 0) & (given < _INFINITY_BITS), result, outside)


def log1p(x: Expr) -> Expr:
    return select(abs(x) < 0.29, _log_of_ratio(x, x + 2), log(x + 1))


def tanh(x: Expr) -> Expr:
    decay = expm1(-2 * abs(x))
    return _with_sign_of(x, abs(decay / (decay + 2)))


def erf(x: Expr) -> Expr:
    far = 1 - exp(_polynomial(ex.minimum(abs(x), 4), _LOG_ERFC))
    return select(abs(x) < 1, x * _polynomial(x * x, _ERF), _with_sign_of(x, far))


def sinpi(x: Expr) -> Expr:
    """sin(pi x), for |x| <= 0.5 only."""
    return x * _polynomial(x * x, _SIN_PI)


def _avalanche(word: Expr) -> Expr:
    """A bijection in which each input bit flips each output bit half the time (MurmurHash3's)."""
    word = (word ^ word >> 16) * 0x85EBCA6B
    word = (word ^ word >> 13) * 0xC2B2AE35
    return word ^ word >> 16


def random(counter: Expr, first_key: Expr, second_key: Expr) -> Expr:
    """32 random bits that depend only on the key and the element's position."""
    return _avalanche(_avalanche(counter + first_key) ^ second_key)


_EXPANSIONS: dict[str, Callable[..., Expr]] = {
    function.__name__: function for function in (exp, expm1, log, log1p, tanh, erf, sinpi, random)
}


def expand(root: Expr) -> Expr:
    return ex.rewrite(root, lambda e: _EXPANSIONS[e.op](*e.args) if e.op in _EXPANSIONS else e)
