"""A product of quantized weights with too few rows for a tile, as in decoding one token."""

import operator
from functools import reduce

from gingham.graph import expr as ex
from gingham.graph.index import Axis
from gingham.graph.kernel import Kernel
from gingham.graph.quantized import QuantizedProduct


def by_blocks(kernel: Kernel) -> Kernel:
    """A plain reduction whose step is a whole block, so that it reads each word and scale once."""
    assert kernel.reduction
    product = QuantizedProduct.of(kernel.reduction)
    unrolled: tuple[Axis, ...] = (product.word_axis, product.slot_axis)
    steps = (product.block_axis,)
    if product.block_axis.extent == 1:
        steps, unrolled = (product.word_axis,), unrolled[1:]
    body = (
        reduce(operator.add, ex.at_every_point(product.x * product.code, unrolled)) * product.scale
    )
    if product.offset is not None:
        body += reduce(operator.add, ex.at_every_point(product.x, unrolled)) * product.offset
    return kernel.with_reduction(axes=steps, body=body, is_contraction=False)
