"""Random layers under tiny caches and many threads, so that small shapes meet every split."""

import random

import pytest
import torch
import torch.nn.functional as F
from gpu_shapes import GPUS, imitate
from support import check

from gingham.graph.passes import orientation
from gingham.schedule.cpu import pointwise, reduction
from gingham.schedule.cpu.contraction import prefetch, tiling
from gingham.schedule.gpu import reduction as teams
from gingham.schedule.gpu.contraction import depth, direct, product, staged

TUNING = [
    (tiling, "PACKED_BYTES", [2048, 16384]),
    (tiling, "TOTALS_BYTES", [1024, 8192]),
    (tiling, "CONTIGUOUS_STEPS", [16, 40]),
    (tiling, "STRIDED_STEPS", [16, 24]),
    (tiling, "COPIED_STEPS", [16, 24]),
    (tiling, "STEPS_PER_PART", [16, 1024]),
    (tiling, "ROWS_PER_PACKING", [2, 256]),
    (tiling, "LEAST_WORK_PER_TASK", [256]),
    (tiling, "FAR_STEP_BYTES", [8, 512]),
    (tiling, "PANELS_PER_STRIP", [1]),
    (prefetch, "LARGE_BYTES", [0]),
    (prefetch, "FAR_BYTES", [16]),
    (orientation, "STRIDED_COST", [0, 40, 4000]),
    (pointwise, "LEAST_WORK_PER_TASK", [64]),
    (reduction, "LEAST_WORK_PER_TASK", [64]),
    (reduction, "TERMS_PER_RUN", [2, 256]),
    (teams, "MOST_TERMS", [8, 512]),
    (teams, "SHORT_LOOP", [4, 64]),
    (depth, "LEAST_STEPS", [32, 128]),
    (depth, "USUAL_STEPS", [32, 4096]),
    (direct, "CACHED_STEPS", [16, 1024]),
    (direct, "LEAST_ROWS_TO_PACK", [2, 256]),
    (product, "LEAST_SHARING_TO_COPY", [2, 512]),
    (staged, "MOST_UNROLLED_NODES", [0, 256]),
]


def pytest_generate_tests(metafunc):
    metafunc.parametrize("seed", range(metafunc.config.getoption("--programs") // 10))


@pytest.fixture
def rng(seed, device, device_id, monkeypatch, threads):
    rng = random.Random(seed)
    for module, name, choices in TUNING:
        monkeypatch.setattr(module, name, rng.choice(choices))
    threads(rng.choice([2, 3, 5]))
    if not device_id.startswith("llvm") and (kind := rng.choice([None, *GPUS])):
        imitate(kind)
    return rng


def shuffled(rng, *shape):
    """Small whole numbers, whose sums are exact, with the dimensions in any order in memory."""
    order = rng.sample(range(len(shape)), len(shape))
    x = torch.randint(-3, 4, [shape[dim] for dim in order]).float()
    return x.permute([order.index(dim) for dim in range(len(shape))])


def test_products(device, rng):
    orders = rng.random()
    for _ in range(3):
        batch, rows, depth, columns = (
            rng.randrange(2, 4),
            *(rng.randrange(2, 130) for _ in range(3)),
        )
        same_orders = random.Random(orders)
        left, right = (
            shuffled(same_orders, batch, rows, depth),
            shuffled(same_orders, depth, columns),
        )
        bias = shuffled(rng, columns)
        check(device, lambda a, b, c: (F.linear(a, b.t(), c).relu(), a @ a.mT), left, right, bias)


def test_convolution_and_pooling(device, rng):
    groups, inputs, outputs = rng.choice([1, 1, 3]), rng.randrange(1, 20), rng.randrange(1, 40)
    taps = [rng.randrange(1, 5) for _ in range(2)]
    settings = [[rng.randrange(low, 3) for _ in taps] for low in (1, 0, 1)]
    weight, bias = shuffled(rng, groups * outputs, inputs, *taps), shuffled(rng, groups * outputs)
    pool, window = rng.choice([F.max_pool2d, F.avg_pool2d]), rng.choice([(2, 2, 0), (3, 2, 1)])
    layout = rng.choice([torch.contiguous_format, torch.channels_last])
    # With other strides on a dimension of size 1, stock PyTorch 2.13 convolves groups wrongly.
    weight = weight.clone(memory_format=rng.choice([layout, torch.contiguous_format]))

    def layer(*operands):
        return pool(F.conv2d(*operands, *settings, groups).relu(), *window).flatten(1)

    for _ in range(3):
        shape = (rng.randrange(2, 6), groups * inputs, rng.randrange(10, 20), rng.randrange(10, 20))
        image = shuffled(rng, *shape).contiguous(memory_format=layout)
        check(device, layer, image, weight, bias)
