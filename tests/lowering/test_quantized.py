import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_same

import gingham
from gingham.graph.quantized import PACKINGS
from gingham.torch_device.coarse_ops import low_bit, quantized


def quantize(weights, bits):
    return list(low_bit.packed(low_bit.rounded(weights, bits))[:2])


def quantized_pair(outputs, inputs, bits):
    return quantize(torch.randn(outputs, inputs), bits)


def agrees(device, x, pair, finish=lambda y: y):
    floats = low_bit.dequantize(*pair)[:, : x.shape[-1]]
    found = finish(quantized.linear(x.to(device), *(part.to(device) for part in pair)))
    assert_same(found, finish((x.float() @ floats.T).to(x.dtype)))
    assert not gingham.stats().fallbacks


def test_the_stored_form_is_as_documented():
    weights = torch.zeros(2, 32)
    weights[1, :3] = torch.tensor([-4, 0.5, 3.5])
    codes, scales = quantize(weights, 4)
    assert codes.shape == (1, 1, 4, 64) and scales.shape == (1, 1, 64)
    assert codes[0, 0, 0, 1].item() & 0xFFFFFFFF == 0x88888F90
    assert scales[0, 0, 1].view(torch.bfloat16).item() == 0.5


@settings(max_examples=30)
@given(st.integers(1, 70), st.integers(1, 70), st.sampled_from([4, 5, 6, 8]), st.integers(-30, 30))
def test_no_weight_moves_by_more_than_a_step(outputs, inputs, bits, exponent):
    torch.manual_seed(outputs)
    weights = torch.randn(outputs, inputs) * 10.0**exponent
    restored = low_bit.dequantize(*quantize(weights, bits))
    step = weights.abs().amax(1, keepdim=True) / (2 ** (bits - 1) - 1)
    assert ((restored[:outputs, :inputs] - weights).abs() <= step).all()
    assert not restored[outputs:].any() and not restored[:, inputs:].any()


SHAPES = [((1,), 130, 288, 4), ((1,), 64, 32, 8), ((2, 35), 100, 70, 4), ((5,), 128, 64, 8)]
SHAPES += [((1,), 70, 96, 5), ((1,), 70, 32, 6), ((67,), 70, 160, 5), ((9,), 64, 96, 6)]


@pytest.mark.parametrize(("rows", "outputs", "inputs", "bits"), SHAPES)
def test_products_on_the_gpu_targets(gpu, rows, outputs, inputs, bits):
    agrees(gpu, torch.randn(*rows, inputs), quantized_pair(outputs, inputs, bits), torch.relu)


@pytest.mark.parametrize("profile", ["nvidia", "apple"])
@pytest.mark.parametrize("rows", [1, 37])
def test_products_with_a_real_gpus_tiles(gpu, restart, profile, rows):
    restart(gpu_profile=profile)
    agrees(gpu, torch.randn(rows, 96), quantized_pair(130, 96, 4))


@pytest.mark.target("llvm")
@pytest.mark.parametrize("instructions", [None, "baseline"])
@pytest.mark.parametrize(("rows", "outputs", "inputs", "bits"), SHAPES)
def test_products_on_the_cpu(device, restart, instructions, rows, outputs, inputs, bits):
    restart(instruction_set=instructions)
    agrees(device, torch.randn(*rows, inputs), quantized_pair(outputs, inputs, bits), torch.relu)


def random_blocks(outputs, inputs, bits, has_offsets):
    """As other libraries store them. Some scales are subnormal."""
    scales = torch.randn(2, outputs, inputs // PACKINGS[bits].block) * 1e-4
    codes = torch.randint(1 << bits, (outputs, inputs), dtype=torch.uint8)
    return low_bit.Blocks(bits, codes, scales[0].half(), scales[1].half() if has_offsets else None)


def experts_agree(device, rows, bits, has_offsets):
    stack = [random_blocks(64, 96, bits, has_offsets) for _ in range(3)]
    codes, scales, _ = zip(*map(low_bit.packed, stack), strict=True)
    x, chosen = torch.randn(4, rows, 96, requires_grad=True), torch.tensor([2, 0, 2, 1])
    wanted = x @ torch.stack([blocks.floats() for blocks in stack])[chosen].mT
    weights = (torch.stack(parts).to(device) for parts in (codes, scales))
    found = quantized.linear(x.to(device), *weights, True, chosen.to(device))
    assert_same(found, wanted)
    assert_same(*(torch.autograd.grad(y.square().sum(), x) for y in (found, wanted)))
    assert not gingham.stats().fallbacks


EXPERTS = [(1, 4, True), (1, 6, False), (2, 8, False), (9, 5, True)]


@pytest.mark.target("llvm")
@pytest.mark.parametrize("instructions", [None, "baseline"])
@pytest.mark.parametrize("case", EXPERTS, ids=str)
def test_offsets_float16_scales_and_experts_on_the_cpu(device, restart, instructions, case):
    restart(instruction_set=instructions)
    experts_agree(device, *case)


@pytest.mark.parametrize("case", EXPERTS, ids=str)
def test_offsets_float16_scales_and_experts_on_the_gpu_targets(gpu, case):
    experts_agree(gpu, *case)


def test_searching_for_a_scale_lowers_the_error(monkeypatch):
    weights = torch.randn(64, 256)
    searched = (low_bit.rounded(weights, 4).floats() - weights).square().sum()
    monkeypatch.setitem(low_bit.OVERSHOOTS, 4, (0,))
    assert searched < 0.95 * (low_bit.rounded(weights, 4).floats() - weights).square().sum()


def test_changing_rows_strided_inputs_and_reshaping_epilogues(device):
    pair = quantized_pair(128, 64, 4)
    for rows in (3, 7, 66, 5):
        x = torch.randn(64, rows).T
        agrees(device, x, pair, lambda y: y.view(-1, 8, 16).transpose(0, 1).contiguous().abs())
    assert gingham.stats().plans <= 3


@pytest.mark.parametrize("scale", [0, 1e-25, 1e25])
def test_inputs_of_any_size_and_the_largest_sums(device, scale):
    pair = quantize(-torch.ones(64, 64), 8)
    pair[0].fill_(-1)
    agrees(device, torch.full((2, 64), float(scale)), pair)


def test_halves_and_a_row_that_is_not_finite(device):
    pair = quantized_pair(64, 64, 4)
    agrees(device, torch.randn(3, 64).bfloat16(), pair)
    x = torch.randn(3, 64)
    x[0, 5], x[1, 40] = torch.nan, torch.inf
    found = quantized.linear(*(item.to(device) for item in (x, *pair))).cpu()
    assert not found[:2].isfinite().any() and found[2].isfinite().all()


def test_the_gradient_is_taken_in_pieces(device, monkeypatch):
    monkeypatch.setattr(quantized, "PIECE", 64 * 64)
    pair, upstream = quantized_pair(192, 50, 4), torch.randn(4, 192)
    x = torch.randn(4, 50, device=device, requires_grad=True)
    quantized.linear(x, *(part.to(device) for part in pair)).backward(upstream.to(device))
    assert_same(x.grad, upstream @ low_bit.dequantize(*pair)[:, :50])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_few_places_of_a_cache_are_changed_without_a_copy(device, dtype):
    wanted, new = torch.randn(2, 2, 4096, 16).to(dtype), torch.randn(2, 3, 16).to(dtype)
    cache, places = wanted.to(device), torch.tensor([7, 0, 9])
    torch.gingham.reset_peak_memory_stats()
    cache[1].index_copy_(1, places.to(device), new.to(device))
    assert torch.gingham.max_memory_allocated() < 1.1 * cache.nbytes
    wanted[1].index_copy_(1, places, new)
    assert torch.equal(cache.cpu(), wanted)
