"""Complex numbers, Fourier transforms, CTC loss and polynomials, all without a fallback."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from support import assert_same, assert_same_gradients, check
from torch import nn

import gingham


def of_parts(function):
    """`check` differentiates real tensors, so the complex ones are made inside."""

    def wrapped(*parts):
        result = function(*map(torch.view_as_complex, parts))
        return torch.view_as_real(result.resolve_conj()) if result.is_complex() else result

    return wrapped


# One product, two stages, three, a large prime, and a large prime beside a factor.
@pytest.mark.parametrize("length", [1, 7, 64, 400, 2048, 131, 2 * 257])
def test_a_transform_of_any_length(device, length):
    check(device, of_parts(torch.fft.fft), torch.randn(3, length, 2))
    check(device, lambda x: torch.fft.irfft(torch.fft.rfft(x) * 1j, length), torch.randn(2, length))


def test_a_long_transform_keeps_its_digits(device):
    x = torch.randn(70_001)
    found, exact = torch.fft.rfft(x.to(device)).cpu(), torch.fft.rfft(x.double())
    assert (found - exact).abs().max() < 3e-6 * exact.abs().max()


def test_the_real_terms_of_a_real_transform_have_exact_angles(device):
    x = torch.randn(40, 400)
    assert_same(torch.fft.rfft(x.to(device)).angle()[:, ::200], torch.fft.rfft(x).angle()[:, ::200])


EDGES = [0.0, -0.0, 1e-20, -1e-3, 1.0, -1.0, 4.0, -30.0]


@pytest.mark.parametrize("name", ["sqrt", "log", "exp", "tanh", "sgn", "angle", "sin", "expm1"])
def test_zeros_and_branch_cuts(device, name):
    z = torch.view_as_complex(torch.cartesian_prod(*[torch.tensor(EDGES)] * 2))
    found, wanted = getattr(z.to(device), name)().cpu(), getattr(z.cdouble(), name)()
    torch.testing.assert_close(found, wanted.to(found.dtype), rtol=1e-5, atol=1e-30)


def test_sizes_and_quotients_do_not_overflow(device):
    z = torch.tensor([3e30 + 4e30j, 1e-30j, -2e25 + 1e-3j])
    for function in (torch.abs, lambda z: z / z.conj(), torch.reciprocal):
        torch.testing.assert_close(function(z.to(device)).cpu(), function(z), rtol=1e-5, atol=1e-37)


def test_writes_in_place_and_through_conjugates(device):
    def writes(z, w):
        z = z.clone()
        z.mul_(z).add_(w.conj(), alpha=2j)
        z[1:3] = 1 - 2j
        z.conj()[4].copy_(w[0])
        z.copy_(z.conj())
        z[torch.tensor([0, 5])] = w[:2]
        return z * w.conj().imag

    check(device, of_parts(writes), torch.randn(6, 5, 2), torch.randn(6, 5, 2), differentiate=False)


def test_what_pytorch_refuses_is_still_refused(device):
    z, x = torch.randn(3, 3, dtype=torch.complex64).to(device), torch.randn(3, 3).to(device)
    for refused in (lambda: z @ x, lambda: x.mul_(z), lambda: z < z, lambda: z[0].add_(z)):
        with pytest.raises(RuntimeError):
            refused()


def test_complex_noise_has_unit_variance(device):
    z = torch.randn(20_000, dtype=torch.complex64, device=device)
    assert abs(z.var().item() - 1) < 0.03 and not gingham.stats().fallbacks


@pytest.mark.parametrize("zero_infinity", [False, True])
@pytest.mark.parametrize("is_padded", [False, True])
def test_ctc_loss(device, is_padded, zero_infinity):
    # The third has no label, and the last has too few steps for its labels.
    times, counts = [70, 33, 9, 5], [12, 5, 0, 8]
    targets = torch.randint(1, 4, (4, 12) if is_padded else (sum(counts),))

    def loss(scores, targets):
        return F.ctc_loss(scores.log_softmax(2), targets, times, counts, 0, "none", zero_infinity)

    check(device, loss, torch.randn(70, 4, 6), targets)


class Listener(nn.Module):
    def __init__(self):
        super().__init__()
        self.window = nn.Parameter(torch.hann_window(100))
        self.layers = nn.Sequential(nn.Conv1d(51, 16, 3, padding=1), nn.GELU(), nn.Conv1d(16, 7, 1))

    def forward(self, sound):
        spectrum = torch.stft(sound, 100, 40, window=self.window, return_complex=True)
        return self.layers(spectrum.abs().square().log1p()).permute(2, 0, 1).log_softmax(2)


def test_a_spectrogram_with_a_ctc_loss_trains_with_no_fallback(device):
    stock = Listener()
    models = {"cpu": stock, device: copy.deepcopy(stock).to(device)}
    for samples in (1500, 1500, 1700):
        sound, targets, losses = torch.randn(3, samples), torch.randint(1, 7, (3, 6)), []
        lengths = torch.randint(20, 38, (3,)), torch.randint(1, 7, (3,))
        for place, model in models.items():
            model.zero_grad()
            losses.append(F.ctc_loss(model(sound.to(place)), targets.to(place), *lengths))
            losses[-1].backward()
            torch.optim.SGD(model.parameters(), lr=0.01).step()
        assert_same(losses[1], losses[0])
        assert_same_gradients(models[device], stock)
    assert not gingham.stats().fallbacks


@pytest.mark.compiled
def test_a_high_degree_is_left_to_the_cpu(device):
    x, legendre = torch.linspace(-1, 1, 50), torch.special.legendre_polynomial_p
    degrees = torch.arange(50.0) % 35 - 2.5
    check(device, legendre, x, degrees, differentiate=False)
    check(device, legendre, x, degrees + 9, differentiate=False, lowered=False)
    assert math.isclose(legendre(x.to(device), 2)[0].item(), 1)
