"""ATen ops as graph values. A lowering states the mathematics and knows no target.

To add an op: write a function in the file for its family, and register it with `lowering` or
`pointwise`. Raise `UnsupportedError` for any arguments that it does not cover, valid or not: the op
then runs on PyTorch's own CPU kernel, which gives the right answer or the right error.
"""

from gingham.lowering import (
    activations,
    arithmetic,
    convolution,
    indexing,
    losses,
    matmul,
    normalization,
    optimizers,
    pooling,
    randomness,
    reductions,
)
from gingham.lowering.registry import Lowering

LOWERINGS = [
    lowering
    for family in (
        *(activations, arithmetic, convolution, indexing, losses, matmul),
        *(normalization, optimizers, pooling, randomness, reductions),
    )
    for lowering in vars(family).values()
    if isinstance(lowering, Lowering)
]
