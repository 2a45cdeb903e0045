"""Bessel's functions and their kin, over wider ranges than OpInfo's, beside float64."""

import math

import pytest
import torch
from support import assert_same

import gingham

# The first tier runs PyTorch's own float32 kernels, which are further from float64 than this.
pytestmark = pytest.mark.compiled

POSITIVE = torch.logspace(-4, 1.8, 300)
EDGES = torch.tensor([0.0, -1.5, math.inf, math.nan])


def compare(device, name, *operands, atol=1e-36):
    function = getattr(torch.special, name)
    found, exact = (
        function(*(x.to(device) for x in operands)),
        function(*(x.double() for x in operands)),
    )
    torch.testing.assert_close(found.cpu(), exact.float(), rtol=5e-5, atol=atol, equal_nan=True)
    assert not gingham.stats().fallbacks


@pytest.mark.parametrize(
    "name", ["bessel_j0", "bessel_j1", "bessel_y0", "bessel_y1", "spherical_bessel_j0"]
)
def test_waves(device, name):
    compare(device, name, torch.cat([POSITIVE, -POSITIVE, POSITIVE * 100, EDGES]), atol=2e-6)


@pytest.mark.parametrize(
    "name", [f"{s}modified_bessel_k{n}" for s in ("", "scaled_") for n in (0, 1)]
)
def test_decays(device, name):
    compare(device, name, torch.cat([POSITIVE, EDGES]))


def test_airy(device):
    compare(device, "airy_ai", torch.cat([torch.linspace(-12, 3, 300), EDGES]), atol=5e-6)
    compare(device, "airy_ai", torch.linspace(0, 20, 200))


def test_zeta(device):
    exponents = torch.tensor([0.5, 1, 1.01, 1.5, 2, 3, 7.3, 8, 30])[:, None]
    compare(device, "zeta", exponents, torch.cat([POSITIVE[100:] * 10, -POSITIVE[200:], EDGES[:2]]))


@pytest.mark.parametrize("name", ["gammainc", "gammaincc"])
def test_incomplete_gamma(device, name):
    compare(device, name, POSITIVE[::7, None], POSITIVE[::5])
    compare(device, name, EDGES[:3, None], torch.cat([EDGES[:3], torch.ones(1)]))
    shapes = torch.logspace(2, 6, 9)[:, None]
    ends = shapes + torch.linspace(-4, 4, 17) * shapes.sqrt()
    function = getattr(torch.special, name)
    assert_same(
        function(shapes.to(device), ends.to(device)),
        function(shapes.double(), ends.double()).float(),
    )
