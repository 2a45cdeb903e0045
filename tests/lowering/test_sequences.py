"""Scans, sorts and searches, at lengths on both sides of each change of method."""

import math

import pytest
import torch
import torch.nn.functional as F
from support import assert_same, check

import gingham


@pytest.mark.parametrize("length", [0, 1, 32, 33, 1025, 300_001])
def test_scans(device, length):
    def scans(x, counts):
        return (
            x.cumsum(0),
            (1 + x / 999).cumprod(0),
            x.logcumsumexp(0),
            counts.cumsum(0),
            counts.cummax(0),
            counts.cummin(0),
        )

    check(
        device,
        scans,
        torch.randn(2, length).t(),
        torch.randint(-(2**40), 2**40, (length,)) >> 33 << 33,
        differentiate=False,
    )


def test_scans_carry_nan_and_infinity_forward_only(device):
    x = torch.randn(3, 70)
    x[0, 40], x[1, 33], x[2, :35] = math.nan, math.inf, -math.inf
    check(device, lambda x: (x.cumsum(1), x.cummax(1), x.logcumsumexp(1)), x, differentiate=False)


@pytest.mark.parametrize(
    ("length", "dtype"),
    [
        (0, torch.float32),
        (256, torch.float32),
        (257, torch.float32),
        (4100, torch.float32),
        (9, torch.bool),
        (99, torch.float64),
        (300, torch.int64),
    ],
)
def test_sorting_is_stable_and_puts_nan_last(device, length, dtype):
    x = torch.randint(-20, 20, (length, 3)).to(dtype)
    if dtype.is_floating_point and length:
        x[::7], x[1::9], x[2::31], x[3::11] = math.nan, -0.0, math.inf, -math.nan
    if dtype is torch.int64:
        x[::5], x[1::5] = 2**63 - 1, -(2**63)
    check(device, lambda x: [x.sort(dim=0, stable=True, descending=d) for d in (False, True)], x)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int64, torch.uint8])
@pytest.mark.parametrize("length", [256, 512, 3001])
def test_selecting_by_rank(device, length, dtype):
    x = (torch.randn(3, length) * 99).round(decimals=-1).to(dtype)
    if dtype.is_floating_point:
        x[1, ::7], x[1:, 1::9], x[2, 2::3] = math.nan, -0.0, -math.inf
    if dtype is torch.int64:
        x[1, ::3], x[2, 1::2] = 2**63 - 1, -(2**63)

    def select(x):
        ranked = [x.kthvalue(k).values for k in (1, length)]
        return x.nanmedian(1), x[::2].median(1), x.median(), ranked

    check(device, select, x, differentiate=False)


@pytest.mark.parametrize("length", [256, 257, 5000])
def test_membership(device, length):
    x, among = (torch.randint(-length, length, (n,)) / 2 for n in (900, length))
    x[:3], among[:3] = torch.tensor([[math.nan, 0, math.inf], [math.nan, -0.0, math.inf]])
    check(device, lambda x, y: [torch.isin(x.view(3, -1), y), torch.isin(y, x.long())], x, among)


@pytest.mark.parametrize(("length", "count"), [(50, 7), (1000, 1), (5000, 6), (600, 16), (600, 40)])
def test_the_largest_few(device, length, count):
    check(device, lambda x: x.topk(count), torch.randperm(2 * length).view(2, length) / 7)


@pytest.mark.parametrize("length", [0, 64, 65, 256, 70_000])
def test_searching(device, length):
    sequence, sought = torch.randint(99, (length,)).sort().values, torch.arange(-1, 101)
    check(
        device,
        lambda *x: [torch.searchsorted(*x, right=right) for right in (False, True)],
        sequence,
        sought,
    )


@pytest.mark.parametrize("shape", [(0, 4), (5, 7), (300, 301)])
@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x[x > 0], x[:, x.sum(0) > 0], x.masked_select(x < 0), (x > 1).nonzero()),
        lambda x: x.index_put([x > 0], x[x > 0] * 2).index_put([x < -1], x.new_ones(())),
        lambda x: x.masked_scatter(x > 0, x.flip(0)),
        lambda x: x.repeat_interleave((x[:, 0] > 0).long() * 3, dim=0),
    ],
)
def test_sizes_that_depend_on_the_data(device, function, shape):
    check(device, function, torch.randn(shape[::-1]).t())


def test_counting(device):
    def count(x):
        both = {"return_inverse": True, "return_counts": True}
        return (
            x.unique(**both),
            x.unique_consecutive(**both),
            x.flatten().bincount(minlength=9),
            x.mode()[0],
        )

    check(device, count, torch.randint(6, (4, 30)))


def test_a_histogram_of_integers_works_as_on_cuda(device):
    x = torch.randint(8, (99,), dtype=torch.int32)
    assert_same(x.to(device).histc(8, 0, 7), x.bincount(minlength=8).int())


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.cumsum(1),
        lambda x: x.sort(1),
        lambda x: x[x > 0],
        lambda x: F.pad(x, (2, 1), "reflect"),
        lambda x: F.interpolate(x[None], size=23, mode="linear"),
        lambda x: F.interpolate(x[None], scale_factor=1.7),
        lambda x: F.interpolate(x[None], size=41, mode="nearest-exact"),
        lambda x: F.adaptive_avg_pool1d(x, 7),
    ],
)
def test_a_changing_length_stops_planning(device, function):
    plans = []
    for length in (10, 13, 19, 26, 33, 45, 51, 62, 47, 58, 38):
        check(device, function, torch.randn(3, length))
        plans.append(gingham.stats().plans)
    assert plans[6] == plans[-1]


@pytest.mark.parametrize(
    "misuse",
    [
        lambda x: x.long() % x.long(),
        lambda x: x.masked_scatter(x >= 0, x[:2]),
        lambda x: x.repeat_interleave(x.long() - 2),
        lambda x: x.repeat_interleave(x.long(), output_size=9),
        lambda x: x.take(x.long() + 2),
        lambda x: (x - 1).multinomial(1),
        lambda x: x.bernoulli(),
        lambda x: x[x[:2] > 0],
        lambda x: F.embedding_bag(x.long() + 1, x.view(4, 1), x[:1].long()),
        lambda x: F.max_unpool1d(x[None], x[None].long() * 9, 2),
    ],
)
def test_bad_data_raises_what_pytorch_raises(device, misuse):
    x = torch.arange(4.0)
    with pytest.raises((RuntimeError, IndexError)) as stock:
        misuse(x)
    with pytest.raises(stock.type):
        misuse(x.to(device)).cpu()
    assert_same(x.to(device) + 1, x + 1)
