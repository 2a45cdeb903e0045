import copy
from dataclasses import replace

import torch
import torch.nn.functional as F
from support import assert_same, assert_same_gradients
from torch import nn

from gingham.graph.passes import recomputing


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            *(nn.Conv2d(8, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), nn.GELU()),
            *(nn.Conv2d(8, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8)),
        )

    def forward(self, x):
        return torch.tanh(x + self.layers(x))


def step(model, x):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model(x).square().mean().backward()
    optimizer.step()


def test_activations_made_again_save_memory_and_change_no_result(device, restart, monkeypatch):
    start, x = nn.Sequential(*(Block() for _ in range(5))), torch.randn(4, 8, 24, 24)
    monkeypatch.setattr(recomputing, "LEAST_VALUE_BYTES", 0)
    step(stock := copy.deepcopy(start), x)

    def arena_of_a_step(roomy_bytes):
        engine = restart(cache_dir=None)
        engine.driver.limits = replace(engine.driver.limits, roomy_bytes=roomy_bytes)
        step(model := copy.deepcopy(start).to(device), x.to(device))
        arena = engine.pool.reserved - engine.pool.in_use
        assert_same_gradients(model, stock)
        assert_same(model.state_dict(), stock.state_dict())
        return arena

    assert arena_of_a_step(0) < 0.8 * arena_of_a_step(1 << 30)


def test_updates_do_not_pile_up_behind_a_late_check(device, restart):
    """An embedding's gradient is the last op of a backward pass, and has a check."""
    sizes = []
    for is_trained in (False, True):
        layers = [layer for _ in range(8) for layer in (nn.Linear(32, 32), nn.Tanh())]
        model = nn.Sequential(nn.Embedding(10, 32).requires_grad_(is_trained), *layers).to(device)
        ids = torch.randint(10, (2048,)).to(device)
        torch.gingham.synchronize()
        engine, optimizer = restart(), torch.optim.SGD(model.parameters(), lr=0.1)
        F.cross_entropy(model(ids), ids).backward()
        optimizer.step()
        sizes.append(engine.pool.reserved - engine.pool.in_use)
    assert sizes[1] < 1.3 * sizes[0]
