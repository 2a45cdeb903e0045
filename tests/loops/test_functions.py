"""The expanded float32 functions against float64, over every magnitude."""

import math

import pytest
import torch

SPECIAL = [0.0, -0.0, 1.0, -1.0, math.inf, -math.inf, math.nan, 88.7, 88.8, -103.0, 1e-42, 3e38]


@pytest.mark.parametrize("name", ["exp", "expm1", "log", "log1p", "tanh", "erf", "sigmoid"])
def test_relative_error(device, name):
    magnitudes = torch.cat([torch.logspace(-37, 38, 20_000), torch.linspace(0, 12, 20_000)])
    x = torch.cat([magnitudes, -magnitudes, torch.tensor(SPECIAL)])
    function = getattr(torch, name)
    found, wanted = function(x.to(device)).cpu(), function(x.double()).float()
    smallest_normal = torch.finfo(torch.float32).tiny
    torch.testing.assert_close(found, wanted, rtol=1e-6, atol=smallest_normal, equal_nan=True)


def test_power_at_its_special_cases(device):
    values = torch.tensor([*SPECIAL[:7], 2.0, -2.0, 3.0, -3.0, 0.5, -0.5, 7.3])
    base, exponent = torch.meshgrid(values, values, indexing="ij")
    found = base.to(device).pow(exponent.to(device)).cpu()
    torch.testing.assert_close(found, base.pow(exponent), rtol=1e-5, atol=0, equal_nan=True)
