"""What a step stores of its largest arrays."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support import assert_same, assert_same_gradients, check
from torch import nn

from gingham.graph.passes import inlining, overwriting


def arena_bytes(engine):
    torch.gingham.synchronize()
    return engine.pool.reserved - engine.pool.in_use


def test_cross_entropy_holds_one_array_of_scores(device, restart):
    stock, x = nn.Linear(16, 4100), torch.randn(2, 512, 16)
    labels, model = torch.randint(4100, (1024,)), copy.deepcopy(stock).to(device)
    labels[::7] = -100
    engine, losses = restart(), []
    for own in (stock, model):
        place = own.weight.device
        losses.append(F.cross_entropy(own(x.to(place)).view(-1, 4100), labels.to(place)))
        losses[-1].backward()
    assert arena_bytes(engine) < 1.5 * 1024 * 4100 * 4
    assert_same(losses[1].detach(), losses[0].detach())
    assert_same_gradients(model, stock)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: (x @ w).softmax(-1) @ w,
        lambda x, w: (x @ w).log_softmax(0).t() @ x,
        lambda x, w: F.layer_norm(x @ w, (24,), w[0], w[1]) @ w,
        # Each of these reads a temporary at other places than it writes.
        lambda x, w: ((y := x @ w) + y.t() * y.sum()) @ w,
        lambda x, w: ((y := x @ w).flip(0) - y.amax(1)) @ w,
        # The second map is not the first's last reader.
        lambda x, w: ((y := x @ w) - y.mean(0)).exp() @ w + y,
    ],
)
def test_repeating_and_overwriting_change_no_result(device, restart, monkeypatch, function):
    monkeypatch.setattr(inlining, "LARGE_BYTES", 0)
    monkeypatch.setattr(overwriting, "HUGE_BYTES", 0)
    restart(cache_dir=None)
    check(device, function, torch.randn(24, 24), torch.randn(24, 24) / 5)


def test_autocast_keeps_activations_in_16_bits(device, restart):
    layers = [layer for _ in range(8) for layer in (nn.Linear(64, 64), nn.ReLU())]
    model, x = nn.Sequential(*layers).to(device), torch.randn(4096, 64).to(device)
    sizes = []
    for is_mixed in (False, True):
        torch.gingham.synchronize()
        engine = restart()
        if not engine.driver.limits.narrow_factors:
            pytest.skip("this target multiplies float32s")
        with torch.autocast(device.type, torch.bfloat16, enabled=is_mixed):
            loss = model(x).square().mean()
        loss.backward()
        sizes.append(arena_bytes(engine))
        model.zero_grad()
    assert sizes[1] < 0.75 * sizes[0]


def stepping(x, weight):
    x, state = x.tanh(), weight[0]
    for t in range(x.shape[1]):
        state = torch.tanh(state * weight + x[:, t] + x[:, max(t - 1, 0) : t + 1].sum(1))
    return state + x.mean(1)


def test_the_gradient_of_a_loop_over_slices(device):
    check(device, stepping, torch.randn(3, 17, 5), torch.randn(3, 5))


def test_a_loop_over_slices_holds_no_array_for_each(device, restart):
    x, weight = (torch.randn(n).to(device).requires_grad_() for n in ((4, 24, 512), (4, 512)))
    torch.gingham.synchronize()
    engine = restart()
    stepping(x, weight).sum().backward()
    assert arena_bytes(engine) < 6 * x.nbytes
