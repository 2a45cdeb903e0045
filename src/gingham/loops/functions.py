"""Exponentials, logarithms, powers and random bits, spelled in plain arithmetic.

A call to the system's library would be scalar on a CPU and differ between GPU drivers. The
polynomials are Chebyshev fits or Taylor series, lowest power first. docs/accuracy.md has each
function's error. A target must round every sum as it is written.
"""

import math
from collections.abc import Callable, Collection
from decimal import Decimal

from gingham.graph import expr as ex
from gingham.graph.dtypes import float32, float64
from gingham.graph.expr import Expr, select
from gingham.graph.series import fma, polynomial
from gingham.loops import floats, periodic
from gingham.loops.extended import LN2, LN10, Extended, halves_of, ordered_sum, shortened
from gingham.loops.floats import format_of, with_sign_of

# (exp(r) - 1 - r) / r^2 for |r| <= 0.35: enough for an exponential, and enough for a power.
_EXP_TAIL = {
    float32: (0.499999995, 0.166665737, 0.0416668609, 0.00836373325, 0.00139015272),
    float64: tuple(1 / math.factorial(n) for n in range(2, 15)),
}
_FINE_EXP_TAIL = _EXP_TAIL | {
    float32: (0.5, 0.166666667, 0.0416664649, 0.00833331093, 0.00139336479, 0.000198909885)
}
# (2 atanh(s) - 2 s) / s^3 as a polynomial in s^2, for |s| <= 0.172.
_ATANH_TAIL = {
    dtype: tuple(2 / n for n in range(3, end, 2)) for dtype, end in ((float32, 14), (float64, 26))
}
# (tanh(x) - x) / x^3 as a polynomial in x^2, for |x| <= 0.75.
_TANH_KNEE = 0.75
_TANH_TAIL = {
    float32: (
        -0.333333321,
        0.133331796,
        -0.0539358536,
        0.0216153189,
        -0.00793380762,
        0.00190950245,
    ),
    float64: (
        *(-0.3333333333333333, 0.13333333333332661, -0.05396825396758208, 0.021869488509711037),
        *(-0.008863234987439102, 0.0035921213885060418, -0.0014557818253310693),
        *(0.0005897469986953327, -0.00023809406936979282, 9.42476297649358e-05),
        *(-3.449472469998217e-05, 1.0048053928129499e-05, -1.6408599646831444e-06),
    ),
}
# (erf(x) - x) / x as a polynomial in x^2, for |x| <= 1.
_ERF_TAIL = {
    float32: (
        *(0.128379166, -0.376126267, 0.112835947, -0.026854212),
        *(0.00518908742, -0.000801686429, 7.87587506e-05),
    ),
    float64: (
        *(0.12837916709551256, -0.37612638903183543, 0.11283791670945006, -0.02686617064323777),
        *(0.0052239776071164225, -0.0008548325975389692, 0.00012055294904839707),
        *(-1.492473690741966e-05, 1.6447424703317362e-06, -1.6208483801871705e-07),
        *(1.3720064546777686e-08, -7.795898827002142e-10),
    ),
}
# log(1 - erf(x)) for 1 <= x <= 4, past which erf is 1 in float32.
_LOG_ERFC = (
    *(4.50891131e-05, -1.12893791, -0.634421179, -0.10719799),
    *(0.0244837386, -0.00395369197, 0.000394479831, -1.80488615e-05),
)
# exp(x^2) erfc(x) as a polynomial in (x - 2.5) / (x + 2.5), for 1 <= x <= 6, in float64.
_SCALED_ERFC = (
    *(0.21080636406114356, -0.3717367339489732, 0.251713193217456),
    *(-0.12503305237885554, 0.0399225390747838, -0.0039937011641469865),
    *(-0.002642365927759658, 0.0008759154019168855, 0.00022837955896605415),
    *(-0.00012887649615317198, -3.4172229273553035e-05, 1.8609712314617464e-05),
    *(7.48480117852628e-06, -2.2842173094341345e-06, -1.5625258507743158e-06),
    8.134380709229634e-08,
)
# Outside these, exp is zero or infinite, and so is its half.
_EXP_RANGE = {float32: (-104, 90), float64: (-746, 711)}


def _reduced(x: Expr) -> tuple[Expr, Expr, Expr]:
    """n, a and b such that x = n ln 2 + a + b, where |a + b| <= 0.35 and a is exact."""
    kind = format_of(x)
    # Adding this rounds a small float to an integer, which then sits in the low bits.
    rounder = 3 << kind.mantissa_bits - 1
    rounder_bits = (kind.bias + kind.mantissa_bits - 1 << kind.mantissa_bits) + rounder
    exponent = fma(x, math.log2(math.e), rounder).bitcast(kind.integer) - rounder_bits
    twos, (high, low) = exponent.cast(x.dtype), halves_of(LN2, x.dtype)
    return exponent, fma(twos, -high, x), twos * -low


def _in_range(x: Expr) -> tuple[Expr, Expr]:
    """Return the condition that exp(x) is zero, and an x that is safe to reduce.

    Computing a result that underflows is very slow on some CPUs, and masks make many.
    """
    least, most = _EXP_RANGE[x.dtype]
    return x < least, select(x < least, 0, ex.minimum(x, most))


def _exp_in_parts(x: Expr) -> tuple[Expr, Expr]:
    """n and m such that exp(x) = 2^n m."""
    exponent, large, small = _reduced(x)
    rest = large + small
    return exponent, fma(rest * rest, polynomial(rest, _EXP_TAIL[x.dtype]), rest) + 1


def _moderate_exp(x: Expr) -> Expr:
    """exp(x), where that is known to be a normal number or NaN."""
    exponent, mantissa = _exp_in_parts(x)
    return mantissa * format_of(x).power_of_two(exponent)


def exp(x: Expr, twos: int = 0) -> Expr:
    """exp(x) * 2^twos"""
    vanishes, x = _in_range(x)
    exponent, mantissa = _exp_in_parts(x)
    return select(vanishes, 0, format_of(x).scaled(mantissa, exponent + twos if twos else exponent))


def softmax_weight(x: Expr) -> Expr:
    """exp(x) of a score less its row's largest, in two thirds of the instructions.

    A weight under exp(-80) is lost in any sum, and its products may be subnormal, so it is zero.
    """
    return select(x < -80, 0, _moderate_exp(ex.minimum(ex.maximum(x, -80), 0)))


def _fine_exp(x: Expr, more: Expr | None) -> tuple[Expr, Expr, Expr]:
    """n, r and t such that exp(x + more) = 2^n (1 + r + t), to well below the last place."""
    exponent, large, small = _reduced(x)
    small = small if more is None else small + more
    rest, lost = ordered_sum(large, small)
    tail = fma(rest * rest, polynomial(rest, _FINE_EXP_TAIL[x.dtype]), fma(lost, rest, lost))
    return exponent, rest, tail


def exp_of_sum(large: Expr, small: Expr) -> Expr:
    """exp(large + small), within 0.8 of the last place, so representable results are exact."""
    vanishes, x = _in_range(large)
    exponent, rest, tail = _fine_exp(x, select(x.eq(large), small, 0))
    total, lost = ordered_sum(ex.const(1, x.dtype), rest)
    return select(vanishes, 0, format_of(x).scaled(total + (lost + tail), exponent))


def exp2(x: Expr) -> Expr:
    # A finite x, which can be split.
    x = ex.minimum(ex.maximum(x, -4096), 4096)
    return exp_of_sum(*ordered_sum(*Extended.of(x).times(Extended.constant(LN2, x.dtype))))


def expm1(x: Expr) -> Expr:
    kind = format_of(x)
    # Below this, the result is -1.
    least = -(kind.mantissa_bits + 3) * math.log(2)
    exponent, rest, tail = _fine_exp(ex.minimum(ex.maximum(x, least), _EXP_RANGE[x.dtype][1]), None)
    # 2^n (1 - 2^-n + r + t), in an order that loses nothing.
    inverse = kind.power_of_two(-ex.minimum(exponent, 2 * kind.mantissa_bits))
    is_large = exponent > kind.mantissa_bits
    total, lost = ordered_sum(select(is_large, 1, 1 - inverse), rest)
    tail = select(is_large, tail - inverse, tail)
    return select(x.eq(0), x, kind.scaled(total + (lost + tail), exponent))


def _log_parts(x: Expr, is_fine: bool = False) -> tuple[Expr, Expr, Expr]:
    """n, a and b such that log(x) = n ln 2 + a + b, where b is small beside a, for a finite x > 0.

    A power multiplies the error by its exponent, and so needs `is_fine`.
    """
    kind = format_of(x)
    width = kind.mantissa_bits
    # A GPU's arithmetic may take a subnormal number for zero, so this goes by the bits.
    given = x.bitcast(kind.integer)
    subnormal = given < 1 << width
    bits = select(subnormal, given.cast(x.dtype).bitcast(kind.integer), given)
    sqrt_half_bits = (kind.bias - 2 << width) + int(math.sqrt(2) * 2**width)
    exponent = (bits - sqrt_half_bits) >> width
    rise = (bits - (exponent << width)).bitcast(x.dtype) - 1
    twos = select(subnormal, exponent + (1 - kind.bias - width), exponent).cast(x.dtype)
    # log(1 + rise) = 2 atanh(s), where s = rise / (2 + rise).
    inverse, parts = 1 / (rise + 2), Extended.of(rise)
    high = shortened(rise * inverse)
    s = Extended(high, fma(-high, parts.low, fma(-high, parts.high, fma(high, -2, rise))) * inverse)
    square, series = s.rounded * s.rounded, _ATANH_TAIL[x.dtype]
    if not is_fine:
        return twos, high + high, fma(s.rounded * square, polynomial(square, series), s.low + s.low)
    cube = s * s * s
    large, small = cube.times(Extended.constant(Decimal(2) / 3, x.dtype))
    total, lost = ordered_sum(high + high, large)
    rest = fma(cube.rounded * square, polynomial(square, series[1:]), small)
    return twos, total, lost + rest + (s.low + s.low)


def _natural(twos: Expr, large: Expr, small: Expr) -> tuple[Expr, Expr]:
    high, low = halves_of(LN2, twos.dtype)
    total, lost = ordered_sum(twos * high, large)
    return total, lost + fma(twos, low, small)


def _where_defined(x: Expr, logarithm: Expr) -> Expr:
    kind = format_of(x)
    given = x.bitcast(kind.integer)
    outside = select(x.eq(0), -math.inf, select(x > 0, x, math.nan))
    return select((given > 0) & (given < kind.infinity_bits), logarithm, outside)


def log(x: Expr) -> Expr:
    """The natural logarithm, nearly always the nearest float: scripts truncate its quotients."""
    large, small = _natural(*_log_parts(x))
    return _where_defined(x, large + small)


def log2(x: Expr) -> Expr:
    twos, *parts = _log_parts(x)
    large, small = Extended.of(*parts).times(Extended.constant(1 / LN2, x.dtype))
    total, lost = ordered_sum(twos, large)
    return _where_defined(x, total + (lost + small))


def log10(x: Expr) -> Expr:
    natural = Extended.of(*_natural(*_log_parts(x)))
    large, small = natural.times(Extended.constant(1 / LN10, x.dtype))
    return _where_defined(x, large + small)


def log1p(x: Expr) -> Expr:
    total = x + 1
    large, small = _natural(*_log_parts(total))
    lost = select(x < 1, x - (total - 1), 1 - (total - x))
    found = _where_defined(total, large + (small + lost / total))
    return select(abs(x) < 2.0 ** -(format_of(x).mantissa_bits // 2 + 2), x - x * x * 0.5, found)


def power(base: Expr, exponent: Expr) -> Expr:
    """base^exponent, for a base that is not negative and an exponent that is not zero."""
    # Past this every power but that of 1 is zero or infinite, and its parts are still finite.
    most = 2.0 ** (format_of(base).mantissa_bits + 16)
    logarithm = Extended.of(*_natural(*_log_parts(base, is_fine=True)))
    product = logarithm.times(Extended.of(ex.minimum(ex.maximum(exponent, -most), most)))
    extreme = select(base.eq(0) ^ (exponent < 0), 0, ex.const(math.inf, base.dtype))
    found = select(base.eq(0) | base.eq(math.inf), extreme, exp_of_sum(*ordered_sum(*product)))
    return select(base.eq(1), 1, select(base.is_nan() | exponent.is_nan(), math.nan, found))


def tanh(x: Expr) -> Expr:
    size, square = abs(x), x * x
    near = fma(size * square, polynomial(square, _TANH_TAIL[x.dtype]), size)
    return with_sign_of(x, select(size < _TANH_KNEE, near, 1 - 2 / (exp(size + size) + 1)))


def erf(x: Expr) -> Expr:
    size = abs(x)
    if x.dtype is float64:
        far = ex.minimum(size, 6)
        tail = polynomial((far - 2.5) / (far + 2.5), _SCALED_ERFC) * _moderate_exp(-far * far)
    else:
        tail = _moderate_exp(polynomial(ex.minimum(size, 4), _LOG_ERFC))
    near = fma(size, polynomial(x * x, _ERF_TAIL[x.dtype]), size)
    return with_sign_of(x, select(size < 1, near, 1 - tail))


def _avalanche(word: Expr) -> Expr:
    """A bijection in which each input bit flips each output bit half the time (MurmurHash3's)."""
    word = (word ^ word >> 16) * 0x85EBCA6B
    word = (word ^ word >> 13) * 0xC2B2AE35
    return word ^ word >> 16


def random(counter: Expr, first_key: Expr, second_key: Expr) -> Expr:
    """32 random bits that depend only on the key and the element's position.

    The two rounds are added. The second alone is a permutation, so no word would ever come twice.
    """
    first = _avalanche(counter + first_key)
    return _avalanche(first ^ second_key) + first


_EXPANSIONS: dict[str, Callable[..., Expr]] = {
    function.__name__: function
    for function in (
        *(exp, exp2, expm1, log, log2, log10, log1p, power, tanh, erf, random),
        *(periodic.sin, periodic.cos, periodic.sinpi, periodic.fmod),
        *(floats.to_float16, floats.from_float16, floats.to_bfloat16, floats.from_bfloat16),
    )
}


def expand(root: Expr, kept: Collection[str] = ()) -> Expr:
    """Spell out every function but the `kept` ones, which the target has itself."""

    def spelled(node: Expr) -> Expr:
        is_spelled = node.op in _EXPANSIONS and node.op not in kept
        return _EXPANSIONS[node.op](*node.args) if is_spelled else node

    return ex.rewrite(root, spelled)
