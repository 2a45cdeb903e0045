"""Attention in blocks: each family's own kernel, and the strips that ordinary kernels take."""

import math
import random
from dataclasses import replace

import pytest
import torch
from gpu_cases import launched
from gpu_shapes import GPUS, imitate
from support import assert_same, check, running_engine
from torch.nn.functional import scaled_dot_product_attention as attend

import gingham
from gingham.lowering.ops.nn import attention

MASKS = ("none", "causal", "window", "padding", "bias")


def heads(batch, count, length, width, dtype=torch.float32):
    return torch.randn(batch, length, count, width).to(dtype).transpose(1, 2)


def check_random_case(device, seed, longest, rare_type=torch.float64):
    pick = random.Random(seed)
    batch, shared, members = pick.randint(1, 2), pick.randint(1, 3), pick.choice([1, 1, 2, 3])
    rows, keys = pick.randint(12, longest), pick.choice([1, *pick.sample(range(2, longest), 9)])
    depth = pick.choice([1, 5, 16, 24, 43])
    width, dtype = (
        pick.choice([depth, depth, 9]),
        pick.choice([torch.float32] * 5 + [rare_type]),
    )
    kind = MASKS[seed % len(MASKS)]
    # With one key, a bias has no gradient.
    keys = max(keys, 2) if kind == "bias" else keys
    gaps = torch.arange(rows)[:, None] - torch.arange(keys)
    mask = {
        "window": (gaps >= 0) & (gaps < 20),
        "padding": torch.arange(keys) < torch.randint(1, keys + 1, (batch, 1, 1, 1)),
        "bias": torch.randn(1, shared * members, rows, keys, dtype=dtype).masked_fill(
            gaps < -9, -math.inf
        ),
    }.get(kind)
    shapes = [(rows, shared * members, depth), (keys, shared, depth), (keys, shared, width)]
    sizes = [batch * math.prod(shape) for shape in shapes]

    def joined(flat, mask):
        parts = zip(flat.split(sizes), shapes, strict=True)
        operands = (part.view(batch, *shape).transpose(1, 2) for part, shape in parts)
        found = attend(*operands, mask, is_causal=kind == "causal", enable_gqa=True)
        return found.transpose(1, 2).flatten()

    # One gradient for all three. With one key, two of them are zero but for rounding.
    check(device, joined, torch.randn(sum(sizes), dtype=dtype), mask)


@pytest.mark.target("llvm")
def test_the_kernel_at_random_sizes(tuned, request):
    first = sum(request.node.name.encode())
    for seed in range(first, first + len(MASKS)):
        check_random_case(tuned, seed, 330)


@pytest.mark.large
@pytest.mark.parametrize("seed", range(len(MASKS)))
def test_the_gpu_kernel_at_random_sizes(gpu, seed):
    imitate(list(GPUS)[seed % len(GPUS)])
    with launched() as labels:
        check_random_case(gpu, seed, 200, rare_type=torch.float32)
    assert sum(label.startswith("attention") for label in labels) >= 2


@pytest.mark.large
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_the_gpu_kernel_takes_halves(gpu, gpu_id, dtype):
    imitate("discrete")
    # PoCL takes minutes to compile a wide head's barriers.
    width = 80 if gpu_id.startswith("webgpu") else 24
    with launched() as labels:
        check(gpu, attend, *(heads(1, 2, 70, width, dtype) for _ in range(3)))
    assert sum(label.startswith("attention") for label in labels) >= 2


@pytest.mark.large
def test_the_gpu_kernel_draws_alike_in_both_passes(gpu):
    imitate("apple")
    check_dropout(gpu)


@pytest.fixture
def in_strips(device, monkeypatch):
    monkeypatch.setattr(attention, "MOST_SCORES", 0)
    monkeypatch.setattr(attention, "STRIP_ROWS", 8)
    driver = running_engine().driver
    driver.limits = replace(driver.limits, attention=None)
    return device


@pytest.mark.parametrize("seed", range(len(MASKS)))
def test_strips_at_random_sizes(in_strips, seed):
    check_random_case(in_strips, seed, 60)


@pytest.mark.parametrize("form", ["device", "in_strips"])
def test_dropout_draws_alike_in_both_passes(device, request, form):
    check_dropout(request.getfixturevalue(form))


def check_dropout(device):
    """With the identity for values, the result shows the weights that were applied."""
    inputs = heads(2, 4, 37, 3), heads(2, 2, 101, 3), torch.eye(101).repeat(2, 2, 1, 1)
    ours = [x.to(device).requires_grad_() for x in inputs]
    found = attend(*ours, dropout_p=0.25, enable_gqa=True)
    stays = found.cpu() != 0
    assert 0.73 < stays.float().mean() < 0.77
    stock = [x.requires_grad_() for x in inputs]
    query, key, value = stock[0], *(x.repeat_interleave(2, 1) for x in stock[1:])
    wanted = (query @ key.mT / 3**0.5).softmax(-1) * stays / 0.75 @ value
    gradients = (
        torch.autograd.grad(y.square().sum(), x) for y, x in ((found, ours), (wanted, stock))
    )
    assert_same(*zip((found, wanted), gradients, strict=True))


def test_a_row_that_a_mask_lowers_by_a_huge_number_has_even_weights(device):
    mask = torch.zeros(20, 30)
    mask[3] = torch.finfo().min
    inputs = (torch.randn(2, length, 8) for length in (20, 30, 30))
    check(device, lambda *operands: attend(*operands, mask.to(operands[0].device)), *inputs)


@pytest.mark.parametrize("operand", range(3))
def test_a_nan_that_is_seen_reaches_the_result(device, operand):
    inputs = [torch.randn(2, 40, 8) for _ in range(3)]
    inputs[operand][1, 17, 2] = math.nan
    check(device, attend, *inputs, differentiate=False)


@pytest.mark.parametrize("wanted", range(3))
def test_one_gradient_alone(device, wanted):
    inputs = [heads(1, 2, 50, 8) for _ in range(3)]

    def of_one(x):
        return attend(*(x if n == wanted else y.to(x.device) for n, y in enumerate(inputs)))

    check(device, of_one, inputs[wanted])


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.compiled
def test_lengths_that_vary_share_a_plan(device, is_causal):
    def masked(query, key, value):
        mask = None if is_causal else (query[..., :1] * key[..., :1].mT).detach() > -1
        return attend(query, key, value, mask, is_causal=is_causal)

    plans = []
    for length in (20, 27, 33, 130, 13, 257):
        check(
            device, masked, heads(2, 2, length, 8), *(heads(2, 2, length + 3, 8) for _ in range(2))
        )
        plans.append(gingham.stats().plans)
    assert plans[2] == plans[-1]


def test_strips_at_lengths_that_vary(in_strips):
    for length in (18, 20, 25, 26, 19, 9):
        inputs = (heads(1, 2, length, 4) for _ in range(3))
        check(in_strips, lambda *operands: attend(*operands, is_causal=True), *inputs)
