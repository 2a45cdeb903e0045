"""Seeded random sizes and arguments, so that most calls reuse a plan made for other sizes."""

import random

import pytest
import torch
import torch.nn.functional as F
from support import check

# Each takes an image, and two more numbers from 1 to 12.
FUNCTIONS = {
    "nearest": lambda x, a, b: F.interpolate(x, (a, 2 * b)),
    "nearest exact": lambda x, a, b: F.interpolate(x, (a, b), mode="nearest-exact"),
    "bilinear": lambda x, a, b: F.interpolate(x, (a, b), mode="bilinear", align_corners=a > b),
    "antialiased": lambda x, a, b: F.interpolate(x, (a + 1, b + 1), mode="bicubic", antialias=True),
    "adaptive": lambda x, a, b: (F.adaptive_avg_pool2d(x, (a, b)), F.adaptive_max_pool2d(x, 3)),
    "reflect": lambda x, a, b: F.pad(x, (a % x.shape[3], b % x.shape[3], 1, 0), "reflect"),
    "replicate": lambda x, a, b: F.pad(x, (a, b, 0, 2), "replicate"),
    "roll and triangle": lambda x, a, b: x.roll((a, b - 6), (2, 3)).triu(a - 3),
    "norms": lambda x, a, b: (F.group_norm(x, 2), F.layer_norm(x, x.shape[1:])),
    "convolution": lambda x, a, b: F.conv2d(x, x[:, :, :2, :2], None, 1 + a % 3, b % 4),
    "top": lambda x, a, b: x.flatten(1).topk(a),
    "mask": lambda x, a, b: x[x > (a - 6) / 4],
    "patches": lambda x, a, b: F.fold(F.unfold(x, 2), x.shape[2:], 2).unfold(3, 2, 1),
    "distances": lambda x, a, b: F.pdist(x[0].flatten(0, 1)),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_plans_hold_for_every_size_that_passes_their_guards(device, request, name):
    draw = random.Random(name).randint
    for _ in range(request.config.getoption("--programs") // 20):
        x, numbers = torch.randn(2, 4, draw(2, 9), draw(2, 9)), (draw(1, 12), draw(1, 12))
        check(device, FUNCTIONS[name], x, *numbers)


def test_grouped_convolutions_of_several_widths_may_share_a_structure(device):
    for channels in (4, 6, 10):
        image, weight = torch.randn(2, channels, 5, 5), torch.randn(channels, 1, 3, 3)
        check(device, lambda x, w: torch.conv2d(x, w, groups=len(w)), image, weight)
