"""Winograd's method keeps the direct form's zeros, counts, NaNs and infinities."""

import pytest
import torch
import torch.nn.functional as F
from gpu_cases import fuse_winograd, launched
from gpu_shapes import imitate
from support import assert_same, check


@pytest.fixture
def convolve(device):
    """All three passes on both sides. It fails unless the device used Winograd's method."""

    def passes(image, weight, grad):
        image, weight = (x.detach().requires_grad_() for x in (image, weight))
        result = F.conv2d(image, weight, padding=1)
        return [result.detach(), *torch.autograd.grad(result, (image, weight), grad)]

    def both(*inputs):
        with launched() as labels:
            found = [x.cpu() for x in passes(*(x.to(device) for x in inputs))]
        assert any(label.startswith("winograd") for label in labels)
        # In float64 PyTorch takes the direct form too.
        return found, [x.float() for x in passes(*(x.double() for x in inputs))]

    return both


@pytest.fixture(
    params=[(128, 16), pytest.param((37, 18), marks=pytest.mark.target("llvm"))], ids=str
)
def shapes(request):
    channels, size = request.param
    return (4, channels, size, size), (channels, channels, 3, 3)


def holes(shape):
    return (torch.rand(shape[0], 1, *shape[2:]) > 0.85).float().expand(shape).contiguous()


def test_a_mask_is_counted_exactly(convolve, shapes):
    found, wanted = convolve(holes(shapes[0]), torch.ones(shapes[1]), holes(shapes[0]))
    assert all(map(torch.equal, found, wanted))


@pytest.mark.parametrize("most", [2, 256, 20_000])
def test_whole_numbers_stay_whole(convolve, shapes, most):
    image, weight = torch.randint(most, shapes[0]).float(), torch.randint(-3, 4, shapes[1]).float()
    found, wanted = convolve(image, weight, torch.randint(-1, 2, shapes[0]).float())
    assert all(map(torch.equal, found[:2], wanted[:2]))


def test_a_window_of_zeros_gives_zero_under_any_weights(convolve, shapes):
    image, grad = (holes(shapes[0]) * torch.randn(shapes[0]) for _ in range(2))
    found, wanted = convolve(image, torch.randn(shapes[1]), grad)
    assert_same(found, wanted)
    for ours, theirs in zip(found[:2], wanted, strict=False):
        assert (theirs == 0).sum() > 1000 and (ours[theirs == 0] == 0).all()


@pytest.mark.parametrize("special", [torch.nan, torch.inf])
@pytest.mark.parametrize("operand", range(3), ids=["image", "weight", "gradient"])
def test_a_special_value_reaches_only_what_reads_it(convolve, shapes, special, operand):
    inputs = [torch.randn(shapes[0]), torch.randn(shapes[1]), torch.randn(shapes[0])]
    if operand == 1:
        inputs[1][5, 3, 1, 1] = special
    else:
        inputs[operand][1, 3, 7, 6] = special
    if operand == 0:
        inputs[0][0, -1, 0, -1] = special
    assert_same(*convolve(*inputs))


@pytest.mark.target("opencl")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_the_fused_form_on_a_gpu(gpu, dtype):
    imitate("discrete")
    image, weight = torch.randn(3, 32, 10, 14).to(dtype), torch.randn(64, 32, 3, 3).to(dtype)
    counts = holes(image.shape).to(dtype), torch.ones_like(weight)
    image[1, 3, 7, 6] = torch.nan

    def layer(image, weight):
        return F.conv2d(image, weight, padding=1)

    with fuse_winograd(), launched() as labels:
        check(gpu, layer, image, weight, differentiate=dtype is torch.float32)
        assert torch.equal(layer(*(x.to(gpu) for x in counts)).cpu(), layer(*counts))
    assert any(label.startswith("winograd fused") for label in labels)
