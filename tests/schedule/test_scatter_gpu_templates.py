"""Scatters with more indices than a GPU's threads scan, in seeded patterns."""

import pytest
import torch
from gpu_shapes import imitate
from support import check

COUNT = 17_003
PATTERNS = {
    "equal": lambda: torch.full((COUNT,), 77),
    "different": lambda: torch.randperm(COUNT),
    "crowded": lambda: (torch.rand(COUNT) ** 9 * COUNT).long(),
}


def scatters(indices, rows, counts):
    blank, spread = rows.new_zeros(COUNT, 3), indices[:, None].expand(-1, 3)
    return (
        blank.index_add(0, indices, rows),
        blank.scatter(0, spread, rows),
        blank.scatter_reduce(0, (spread + counts) % COUNT, rows, "amax", include_self=False),
        counts.t().contiguous().index_add(1, indices, counts.t()),
    )


@pytest.mark.parametrize("pattern", PATTERNS)
def test_any_pattern_of_indices(gpu, pattern):
    imitate("discrete")
    operands = PATTERNS[pattern](), torch.randn(COUNT, 3), torch.randint(3, (COUNT, 3))
    check(gpu, scatters, *operands, differentiate=False)
