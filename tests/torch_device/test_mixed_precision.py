"""float16, bfloat16, autocast and GradScaler."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from support import assert_same, check, running_engine
from torch import nn

import gingham

HALVES = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)


def assert_identical(found, wanted):
    found = found.cpu()
    torch.testing.assert_close(found, wanted, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(found.signbit() | found.isnan(), wanted.signbit() | wanted.isnan())


@HALVES
def test_every_half_number_widens_and_every_tie_rounds_as_on_the_cpu(device, dtype):
    every = torch.arange(-(2**15), 2**15).short().view(dtype)
    assert_identical(every.to(device).float(), every.float())
    ties = ((every[1:].double() + every[:-1].double()) / 2).float()
    limits = torch.tensor([65519.996, 65520, 3.4e38, math.inf, 2.0**-25, 1e-30])
    x = torch.cat([ties, limits, -limits])
    x = torch.cat([x, x.nextafter(x * 2), x.nextafter(x * 0)])
    assert_identical(x.to(device).to(dtype), x.to(dtype))
    assert not gingham.stats().fallbacks


@HALVES
def test_each_op_rounds_its_result_even_when_fused(device, dtype):
    x = torch.randn(999).to(dtype)
    assert_identical((x.to(device) + 300) - 300, (x + 300) - 300)


@HALVES
def test_sums_are_taken_in_float32(device, dtype):
    check(device, lambda x: (x.sum(), x @ x, x.mean(), x.cumsum(0)), torch.ones(5000, dtype=dtype))


@HALVES
def test_promotion_and_numbers(device, dtype):
    def combine(x, *others):
        operands = [*others, *(other[0] for other in others), 3, 2.5]
        return [x * y for y in operands], x == 0.1, x % 0.3, (x / 0).nan_to_num(), x.exp2()

    types = (torch.bool, torch.int64, torch.float16, torch.bfloat16, torch.float32)
    x = torch.tensor([0.1, 7.3, -90.0], dtype=dtype)
    check(device, combine, x, *(torch.tensor([3, 0, 9]).to(t) for t in types), differentiate=False)


@HALVES
def test_writes_through_views_and_random_numbers(device, dtype):
    def write(x):
        x[1::2, 3:].mul_(2)
        x[torch.tensor([0, 4]), 1] = 5
        return torch.cat([x, x.flip(0)]).view(torch.int16)

    check(device, write, torch.randn(5, 7).to(dtype), differentiate=False)
    fractions = torch.rand(1 << 16, dtype=dtype, device=device).cpu()
    assert fractions.max() < 1 and abs(fractions.float().mean() - 0.5) < 0.01


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("kind", ["Conv", "ConvTranspose"])
def test_a_convolution_with_a_bias_takes_halves_under_autocast(device, kind, rank):
    layer = getattr(nn, f"{kind}{rank}d")(2, 3, 2)
    x = torch.randn(2, 2, *[4] * rank).bfloat16()
    with torch.autocast("gingham", torch.bfloat16):
        found = copy.deepcopy(layer).to(device)(x.to(device))
    assert_same(found, layer.bfloat16().float()(x.float()).bfloat16())


@HALVES
def test_autocast_follows_the_rules_of_cuda(device, dtype):
    x = torch.randn(2, 4, 4, device=device)
    with torch.autocast("gingham", dtype):
        narrow = x @ x
        narrowed = (
            narrow,
            F.conv1d(x, x),
            F.linear(x, x[0]),
            F.scaled_dot_product_attention(x, x, x),
            narrow.relu(),
        )
        widened = (
            narrow.softmax(0),
            narrow.sum(),
            F.layer_norm(narrow, [4]),
            F.mse_loss(narrow, x),
            narrow**2,
            torch.addcmul(narrow, x, narrow),
        )
        with torch.autocast("gingham", enabled=False):
            untouched = x @ x, x.cpu() @ x.cpu()
    assert {y.dtype for y in narrowed} == {dtype}
    assert {y.dtype for y in widened + untouched} == {torch.float32}
    assert_same(narrow, x.cpu().to(dtype) @ x.cpu().to(dtype))


@pytest.mark.parametrize(
    ("dtype", "fused"),
    [(torch.float16, False), (torch.float16, True), (torch.bfloat16, True)],
    ids=str,
)
def test_a_model_trains_under_autocast_and_skips_the_steps_that_overflow(device, dtype, fused):
    layers = (
        nn.Conv2d(2, 4, 3, bias=False),
        nn.BatchNorm2d(4),
        nn.Tanh(),
        nn.Flatten(),
        nn.Linear(36, 3),
    )
    start, images, labels, results = (
        nn.Sequential(*layers),
        torch.randn(8, 2, 5, 5),
        torch.randint(3, (8,)),
        [],
    )
    for where in (device, torch.device("cpu")):
        model = copy.deepcopy(start).to(where)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, fused=fused)
        scaler, scales = torch.amp.GradScaler(where.type, 1024.0, growth_interval=2), []
        for gain in (1, math.inf, 1, 1, 1):
            optimizer.zero_grad()
            with torch.autocast(where.type, dtype):
                loss = F.cross_entropy(model(images.to(where)), labels.to(where))
            scaler.scale(loss * gain).backward()
            scaler.step(optimizer)
            scaler.update()
            scales.append(scaler.get_scale())
        pairs = zip(model.parameters(), start.parameters(), strict=True)
        results.append((scales, [(new.cpu() - old).to(dtype) for new, old in pairs]))
    assert_same(*results)
    assert results[0][0] == [1024, 512, 512, 1024, 1024]
    # GradScaler inverts its scale in float64.
    assert not (gingham.stats().fallbacks and running_engine().driver.limits.has_float64)
