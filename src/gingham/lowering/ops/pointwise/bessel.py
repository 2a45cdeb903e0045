"""Bessel's functions of orders 0 and 1, and Airy's.

The functions of plain floats are references, to which `fitted` fits a series.
"""

import cmath
import functools
import math
from collections.abc import Callable

import numpy as np

from gingham.graph.expr import Expr, select
from gingham.graph.series import fitted
from gingham.loops.floats import with_sign_of
from gingham.lowering import operands as op
from gingham.lowering.operands import sqrt, unary

Reference = Callable[[float], float]

# Where each family's series near zero gives way to its form for large arguments.
_BESSEL_KNEE, _WAVE_KNEE, _DECAY_KNEE, _AIRY_KNEE = 8, 4, 2, 3


def _scaled_bessel_reference(order: int, x: float) -> float:
    """exp(-x) I(x), as its integral over a half turn."""
    angles = (np.arange(4096) + 0.5) * (math.pi / 4096)
    weights = np.exp(-2 * x * np.sin(angles / 2) ** 2)
    return float(np.mean(weights * (x * np.sin(angles) ** 2) ** order))


@functools.cache
def _bessel_references(order: int) -> tuple[Reference, Reference]:
    def near(x: float) -> float:
        return _scaled_bessel_reference(order, x) * (1 / x + 1 if order else 1) * math.sqrt(1 + x)

    def far(inverse: float) -> float:
        return _scaled_bessel_reference(order, 1 / inverse) / math.sqrt(inverse)

    return near, far


def _scaled_bessel(order: int, x: Expr) -> Expr:
    size, (near, far) = abs(x), _bessel_references(order)
    small = fitted(near, size, 0, _BESSEL_KNEE) / sqrt(1 + size)
    small = small * size / (1 + size) if order else small
    large = fitted(far, 1 / size, 0, 1 / _BESSEL_KNEE) / sqrt(size)
    result = select(size < _BESSEL_KNEE, small, large)
    return with_sign_of(x, result) if order else result


def _hankel(order: float, inverse: complex) -> complex:
    """What Hankel's leading term is multiplied by: at 1/x for K, and at i/x for J + iY."""
    step = 0.05
    u = np.exp(np.arange(-80, 5, step))
    terms = np.exp(-u) * u ** (order + 0.5) * (1 + u * inverse / 2) ** (order - 0.5)
    return complex(terms.sum() * step / math.gamma(order + 0.5))


@functools.cache
def _hankel_part(order: float, direction: complex, part: str) -> Reference:
    return lambda inverse: float(getattr(_hankel(order, direction * inverse), part))


@functools.cache
def _regular_part(order: int, sign: int) -> Reference:
    """J / x^order for a negative sign, or else I / x^order, as a function of x^2."""
    return lambda square: sum(
        (sign * square / 4) ** n / (math.factorial(n) * math.factorial(n + order) * 2**order)
        for n in range(40)
    )


def _singular_weight(order: int, sign: int) -> float:
    """Y or K is this many times log(x) times J or I, plus a smooth rest over x^order."""
    return 2 / math.pi if sign < 0 else 2 * order - 1


@functools.cache
def _smooth_rest(order: int, sign: int) -> Reference:
    def rest(square: float) -> float:
        x = math.sqrt(square)
        whole = math.sqrt(math.pi / (2 * x)) * math.exp(-x) * _hankel(order, 1 / x).real
        if sign < 0:
            wave = cmath.exp(1j * (x - (order / 2 + 0.25) * math.pi)) * _hankel(order, 1j / x)
            whole = math.sqrt(2 / (math.pi * x)) * wave.imag
        regular = _regular_part(order, sign)(square) * x**order
        return float((whole - _singular_weight(order, sign) * math.log(x) * regular) * x**order)

    return rest


def _near_zero(order: int, sign: int, x: Expr, knee: float) -> tuple[Expr, Expr]:
    """J and Y for a negative sign, or else I and K."""
    regular, rest = (
        fitted(f(order, sign), x * x, 0, knee**2) for f in (_regular_part, _smooth_rest)
    )
    regular, rest = (regular * x, rest / x) if order else (regular, rest)
    singular = op.log(x) * regular * _singular_weight(order, sign) + rest
    return regular, select(x.eq(0), sign * math.inf, singular)


def _wave(order: float, phase: float, x: Expr, least: float) -> tuple[Expr, Expr]:
    """exp(i (x - phase)) times Hankel's factor. Subtracting the phase would round x."""
    p, q = (fitted(_hankel_part(order, 1j, part), 1 / x, 0, 1 / least) for part in ("real", "imag"))
    p, q = p * math.cos(phase) + q * math.sin(phase), q * math.cos(phase) - p * math.sin(phase)
    return p * op.cos(x) - q * op.sin(x), p * op.sin(x) + q * op.cos(x)


def _oscillating(order: int, kind: int, x: Expr) -> Expr:
    """J for the kind 0, and Y for 1."""
    size = x if kind else abs(x)
    far = _wave(order, (order / 2 + 0.25) * math.pi, size, _WAVE_KNEE)[kind]
    near = _near_zero(order, -1, size, _WAVE_KNEE)[kind]
    found = select(size < _WAVE_KNEE, near, far * sqrt(2 / math.pi / size))
    return select(x < 0, -found, found) if order else found


def _decaying(order: int, is_scaled: bool, x: Expr) -> Expr:
    near = _near_zero(order, 1, x, _DECAY_KNEE)[1]
    far = fitted(_hankel_part(order, 1, "real"), 1 / x, 0, 1 / _DECAY_KNEE) * sqrt(math.pi / 2 / x)
    near, far = (near * op.exp(x), far) if is_scaled else (near, far * op.exp(-x))
    return select(x < _DECAY_KNEE, near, far)


def _airy_series(x: float) -> float:
    """The power series that solves y'' = x y."""
    terms = [3 ** (-2 / 3) / math.gamma(2 / 3), -(3 ** (-1 / 3)) / math.gamma(1 / 3), 0.0]
    for n in range(3, 90):
        terms.append(terms[n - 3] / (n * (n - 1)))
    return sum(term * x**n for n, term in enumerate(terms))


def _airy(x: Expr) -> Expr:
    root, least = sqrt(abs(x)), 2 / 3 * _AIRY_KNEE**1.5
    phase = abs(x) * root * (2 / 3)
    decay = fitted(_hankel_part(1 / 3, 1, "real"), 1 / phase, 0, 1 / least) * op.exp(-phase) / 2
    far = select(x < 0, _wave(1 / 3, math.pi / 4, phase, least)[0], decay) / sqrt(root * math.pi)
    near = fitted(_airy_series, x, -_AIRY_KNEE, _AIRY_KNEE)
    return select(abs(x) < _AIRY_KNEE, near, select(op.is_finite(x), far, math.nan))


i0e = unary("special_i0e", functools.partial(_scaled_bessel, 0))
i1e = unary("special_i1e", functools.partial(_scaled_bessel, 1))
i0 = unary("i0 special_modified_bessel_i0", lambda x: _scaled_bessel(0, x) * op.exp(abs(x)))
i1 = unary("special_i1 special_modified_bessel_i1", lambda x: _scaled_bessel(1, x) * op.exp(abs(x)))
oscillating = tuple(
    unary(f"special_bessel_{name}{order}", functools.partial(_oscillating, order, kind))
    for order in (0, 1)
    for kind, name in enumerate("jy")
)
decaying = tuple(
    unary(
        f"special_{scaled}modified_bessel_k{order}",
        functools.partial(_decaying, order, bool(scaled)),
    )
    for order in (0, 1)
    for scaled in ("", "scaled_")
)
spherical_j0 = unary(
    "special_spherical_bessel_j0",
    lambda x: select(abs(x).eq(math.inf), 0, select(x.eq(0), 1, op.sin(x) / x)),
)
airy = unary("special_airy_ai", _airy)
