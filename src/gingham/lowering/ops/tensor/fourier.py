"""The discrete Fourier transform of any length, as a few small matrix products.

Cooley and Tukey's method splits a length into factors, and each is a product with its own table.
That is more arithmetic than butterflies, in the form that every target runs fastest. A large prime
goes by Bluestein's method. Inside, numbers have the shape (real and imaginary part, rows, length).
"""

import math
from collections.abc import Callable

from gingham.graph import expr as ex
from gingham.graph import index as ix
from gingham.graph.dtypes import DType
from gingham.graph.expr import Expr, select
from gingham.graph.index import Index, Shape
from gingham.graph.values import Value, compute, contract
from gingham.lowering import operands as op
from gingham.lowering.ops.pointwise.elementary import sin_pi
from gingham.lowering.ops.vision.windows import or_else
from gingham.lowering.registry import lowering, require

# A length of up to this is one product. A longer one is split into factors of about half of it.
LONGEST_DIRECT = 64


def _root(power: Expr, order: int, part: Index, dtype: DType) -> Expr:
    """The real or imaginary part of `exp(2 pi i power / order)`. Quarter turns are exact."""
    quarters = ex.call("rem", power * 4 + ex.from_index(1 - part) * order, 4 * order)
    return sin_pi(quarters.cast(dtype) / (2 * order))


def _times(z: Value, factor: Callable[[Index, Shape], Expr]) -> Value:
    """Multiply each element by a complex number, given its part and the element's position."""

    def element(at: Shape) -> Expr:
        part, *rest = at
        crossed = z[(1 - part, *rest)] * factor(1, at)
        return z[at] * factor(0, at) + select(ex.from_index(part).eq(0), -crossed, crossed)

    return compute(z.shape, element)


def _along_second(z: Value, sign: int) -> Value:
    """Transform dimension 2 directly. A real `z` has only one part."""
    length = int(z.shape[2])

    def entry(at: Shape) -> Expr:
        given, j, part, k = at
        # An imaginary part is a quarter turn ahead.
        power = ex.from_index(j) * ex.from_index(k) * (4 * sign) + ex.from_index(given) * length
        return _root(power, 4 * length, part, z.dtype)

    table = compute((z.shape[0], length, 2, length), entry)

    def factors(at: Shape, step: Shape) -> tuple[Expr, Expr]:
        part, row, k, *rest = at
        return z[(step[0], row, step[1], *rest)], table[(*step, part, k)]

    return contract((2, *z.shape[1:]), (z.shape[0], length), factors)


def _radix(length: int) -> int | None:
    """The factor that leaves the stages most even."""
    stages = math.ceil(math.log(length, LONGEST_DIRECT // 2) - 1e-9)
    factors = [n for n in range(2, LONGEST_DIRECT + 1) if length % n == 0]
    return min(factors, key=lambda n: abs(math.log(n**stages / length)), default=None)


def _transform(z: Value, sign: int) -> Value:
    rows, length = z.shape[1], int(z.shape[2])
    if length <= LONGEST_DIRECT:
        return _along_second(z, sign)
    if (radix := _radix(length)) is None:
        return _by_convolution(z, sign)
    rest = length // radix

    def twiddle(at: Shape) -> Expr:
        return _root(ex.from_index(at[1]) * ex.from_index(at[2]) * sign, length, at[0], z.dtype)

    twiddles = compute((2, radix, rest), twiddle)
    first = _along_second(op.reshape(z, (z.shape[0], rows, radix, rest)), sign)
    turned = _times(first, lambda part, at: twiddles[(part, *at[2:])])
    second = _transform(op.reshape(turned, (2, rows * radix, rest)), sign)
    return compute(
        (2, rows, length), lambda at: second[at[0], at[1] * radix + at[2] % radix, at[2] // radix]
    )


def _by_convolution(z: Value, sign: int) -> Value:
    """Bluestein's method: `2 j k = j^2 + k^2 - (k - j)^2` makes the sum a circular convolution."""
    rows, length = z.shape[1], int(z.shape[2])
    padded = 1 << (2 * length - 2).bit_length()

    def chirp(j: Expr, part: Index, sign: int) -> Expr:
        return _root(j * j * sign, 2 * length, part, z.dtype)

    def tap(at: Shape) -> Expr:
        distance = ex.minimum(ex.from_index(at[2]), ex.from_index(padded - at[2]))
        return select(distance < length, chirp(distance, at[0], -sign) / padded, 0)

    chirps = compute((2, length), lambda at: chirp(ex.from_index(at[1]), at[0], sign))

    def chirped(x: Value) -> Value:
        whole = compute((2, rows, length), lambda at: or_else(x, at, 0))
        return _times(whole, lambda part, at: chirps[part, at[2]])

    signal, taps = chirped(z), _transform(compute((2, 1, padded), tap), -1)
    spectrum = _transform(compute((2, rows, padded), lambda at: or_else(signal, at, 0)), -1)
    return chirped(_transform(_times(spectrum, lambda part, at: taps[part, 0, at[2]]), 1))


@lowering("")
def fourier(real: Value, imaginary: Value | None, length: int, is_inverse: bool) -> list[Value]:
    """Transform the last dimension, with no scaling. `length` repeats it, and is never symbolic."""
    require(not op.require_floats(real, imaginary).is_half, "half types")
    require(real.rank > 0 and not real.is_empty and ix.same(real.shape[-1], length), "this length")
    rows = ix.product(real.shape[:-1])
    first, last = (op.reshape(x, (rows, length)) for x in (real, imaginary or real))
    z = compute(
        (2 if imaginary else 1, rows, length),
        lambda at: select(ex.from_index(at[0]).eq(0), first[at[1:]], last[at[1:]]),
    )
    result = _transform(z, 1 if is_inverse else -1)

    def part(number: int) -> Value:
        return op.reshape(compute((rows, length), lambda at: result[(number, *at)]), real.shape)

    return [part(0), part(1)]
