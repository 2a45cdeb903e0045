"""Products of halves on each vendor's matrix instruction, which is emulated."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from gpu_cases import launched
from gpu_shapes import imitate
from support import check
from vendor_emulation import emulate

from gingham.graph.dtypes import bfloat16
from gingham.schedule.gpu.contraction.matrices import TILES, MatrixProduct
from gingham.targets.opencl import matrices

pytestmark = pytest.mark.target("opencl")


def check_on_unit(device, function, *inputs, **options):
    with launched() as labels:
        check(device, function, *inputs, **options)
    products = [label for label in labels if label.startswith("contract")]
    assert products and all("matrices:" in label for label in products)


@pytest.mark.parametrize("unit", matrices.UNITS, ids=lambda unit: unit.name)
def test_each_unit(gpu, unit):
    imitate("discrete")
    emulate(unit)
    half = torch.bfloat16 if bfloat16 in unit.halves and unit.threads < 32 else torch.float16
    operands = torch.randn(37, 44).to(half), torch.randn(44, 52).to(half)
    check_on_unit(gpu, torch.mm, *operands, differentiate=False)


@pytest.mark.large
@pytest.mark.parametrize("tile", TILES, ids=str)
def test_each_tile(gpu, monkeypatch, tile):
    imitate("discrete")
    emulate(matrices.RDNA3 if TILES.index(tile) % 3 else matrices.AMPERE)
    monkeypatch.setattr(MatrixProduct, "tiles", lambda _: [tile])
    operands = torch.randn(tile.rows + 5, 43), torch.randn(2 * tile.columns - 4, 43)
    check_on_unit(gpu, F.linear, *(x.bfloat16() for x in operands), differentiate=False)


def test_all_three_passes_of_a_convolution_and_its_bias(gpu):
    imitate("discrete")
    emulate(matrices.RDNA2)
    operands = torch.randn(3, 18, 15, 14), torch.randn(20, 18, 3, 3), torch.randn(20)
    check_on_unit(gpu, lambda *x: F.conv2d(*x, padding=1), *(x.half() for x in operands))


@pytest.mark.parametrize(
    "fault",
    [
        ("float f16", "flaot f16"),
        ("f16(a.y) * f16(b.y)", "f16(a.y) * f16(b.x)"),
        ("{ return vload_half", "{ return !(bits & 0x7c00) ? 0 : vload_half"),
    ],
    ids=["does not compile", "is wrong", "drops subnormals"],
)
def test_a_unit_that_fails_its_trial_is_not_used(gpu, fault):
    imitate("discrete")
    emulate(matrices.RDNA2, fault)
    with launched() as labels:
        operands = torch.randn(17, 20).half(), torch.randn(20, 16).half()
        check(gpu, torch.mm, *operands, differentiate=False)
    assert [label for label in labels if "tile:" in label]


@pytest.mark.parametrize(
    ("name", "extensions", "version", "unit"),
    [
        ("NVIDIA GeForce RTX 3060", "cl_nv_device_attribute_query", (8, 6), "mma.m16n8k16"),
        ("NVIDIA GeForce RTX 2060", "cl_nv_device_attribute_query", (7, 5), "mma.m16n8k8"),
        ("NVIDIA GeForce GTX 1660", "cl_nv_device_attribute_query", (7, 5), None),
        ("gfx1103", "cl_khr_fp16", (), "wmma"),
        ("gfx906:sramecc+:xnack-", "cl_khr_fp16", (), "dot2"),
        ("gfx1010:xnack-", "cl_khr_fp16", (), None),
        ("AMD Radeon RX 7600 (radeonsi, navi33)", "cl_khr_fp16", (), None),
        ("Arc A750", "cl_intel_subgroup_matrix_multiply_accumulate", (8, 16, 32), "dpas.8"),
        ("Arc B580", "cl_intel_subgroup_matrix_multiply_accumulate", (16, 32), "dpas.16"),
    ],
)
def test_which_device_has_which_unit(name, extensions, version, unit):
    device = SimpleNamespace(name=name, extensions=extensions, sub_group_sizes_intel=version)
    device.compute_capability_major_nv, device.compute_capability_minor_nv, *_ = *version, 0, 0
    assert getattr(matrices.unit_of(device), "name", None) == unit
