import pytest
import torch
import torch.nn.functional as F
from support import assert_same

import gingham

COUNT = 1 << 20
# Five standard errors of a correlation or a standardised mean.
NOISE = 5 / COUNT**0.5


def correlation(left, right):
    return torch.corrcoef(torch.stack([left, right]).double())[0, 1].abs().item()


def test_uniform_numbers_are_even_and_independent(device):
    first, second = (torch.rand(COUNT, device=device).cpu() for _ in range(2))
    assert first.min() >= 0 and first.max() < 1
    pairs = (first[::2] * 32).long() * 32 + (first[1::2] * 32).long()
    expected = COUNT / 2 / 1024
    chi_squared = ((pairs.bincount() - expected) ** 2 / expected).sum()
    assert abs(chi_squared - 1023) < 5 * (2 * 1023) ** 0.5
    assert correlation(first, second) < NOISE
    for lag in (1, 2, 16, 676, 1 << 16):
        assert correlation(first, first.roll(lag)) < NOISE
    assert not gingham.stats().fallbacks


def test_normal_numbers_follow_the_distribution(device):
    x = torch.empty(COUNT, device=device).normal_(3, 2).cpu().double().sub(3).div(2)
    gap = torch.special.ndtr(x.sort().values) - torch.arange(COUNT) / COUNT
    assert gap.abs().max() < 2 / COUNT**0.5
    assert correlation(x, x.roll(1)) < NOISE


@pytest.mark.parametrize("p", [0.1, 0.5])
def test_dropout_keeps_its_share_and_backward_uses_the_same_mask(device, p):
    x = torch.ones(COUNT, device=device, requires_grad=True)
    y = F.dropout(x, p)
    y.sum().backward()
    assert abs((y == 0).float().mean().item() - p) < NOISE / 2
    assert_same(y.max(), torch.tensor(1 / (1 - p)))
    assert torch.equal(x.grad.cpu(), y.detach().cpu())


def test_draws_do_not_depend_on_layout_threads_or_instructions(device, restart, threads):
    draws = []
    for count, instructions, layout in (
        (1, None, "contiguous_format"),
        (3, "baseline", "channels_last"),
    ):
        threads(count)
        restart(instruction_set=instructions)
        torch.manual_seed(7)
        x = torch.ones(8, 16, 30, 30).to(device, memory_format=getattr(torch, layout))
        draws.append(F.dropout(x).cpu())
    assert torch.equal(*draws)


def test_the_device_has_a_stream_of_its_own(device):
    before = torch.get_rng_state()
    with torch.random.fork_rng():
        first = torch.rand(9, device=device), torch.randperm(9, device=device)
    again = torch.rand(9, device=device), torch.randperm(9, device=device)
    assert_same(first, [x.cpu() for x in again])
    assert torch.equal(before, torch.get_rng_state())


def test_invalid_parameters_raise(device):
    x = torch.empty(3, device=device)
    for draw in (lambda: x.bernoulli_(1.5), lambda: x.uniform_(2, 1), lambda: x.normal_(0, -1)):
        with pytest.raises(RuntimeError):
            draw()
