"""Scatters with more indices than a GPU's threads scan, in seeded patterns."""

from dataclasses import replace

import pytest
import torch
from gpu_cases import launched
from gpu_shapes import imitate
from support import check, running_engine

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


def test_a_scatter_of_many_operands_is_sorted_with_few_bindings(gpu):
    imitate("discrete")
    driver = running_engine().driver
    driver.limits = replace(driver.limits, max_buffers=7)
    driver.spec = replace(driver.spec, limits=driver.limits)

    def scatter(indices, a, b, c, d):
        return a.new_zeros(COUNT, 3).index_add(0, indices, a * b + c * d)

    with launched() as labels:
        operands = PATTERNS["crowded"](), *torch.randn(4, COUNT, 3).unbind()
        check(gpu, scatter, *operands, differentiate=False)
    assert "scatter sorted" in labels
