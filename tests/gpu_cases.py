"""A small case for each GPU template, at awkward sizes. Run as a program, it is Oclgrind's."""

import contextlib
import sys
from dataclasses import replace
from unittest import mock

import torch
import torch.nn.functional as F
from gpu_shapes import GPUS, imitate
from support import check, running_engine

import gingham
from gingham.graph.passes import stencils
from gingham.graph.passes.memory import MemoryPlan
from gingham.runtime import pool, program


def convolve(image, weight):
    return F.max_pool2d(F.conv2d(image, weight, stride=(2, 1), padding=1).relu(), 2)


def reduce(x):
    return x.sum(), x.amax(0), x.sum(1), (x > 0).sum(0)


def normalize(x):
    return x.softmax(1), F.layer_norm(x, x.shape[1:])


def batch_norm(x):
    return F.batch_norm(x, None, None, training=True)


def attend(x):
    return F.scaled_dot_product_attention(x, x.flip(1), x.flip(2), is_causal=True)


def spread(indices, rows):
    """Sums, and the last element to reach each place."""
    zeros = rows.new_zeros(70, 4)
    return zeros.index_add(0, indices, rows), zeros[:, 0].scatter(0, indices, rows[:, 0].detach())


def cases():
    """By name: a word of the label that it must launch, a function, and its inputs."""
    rand, bytes_ = torch.randn, torch.randint(99, (7, 13), dtype=torch.uint8)
    return {
        "matmul": ("contract", F.linear, rand(37, 19), rand(70, 19), rand(70)),
        "vector matmul": ("contract", torch.bmm, rand(2, 20, 12), rand(2, 12, 36)),
        "split matmul": ("contract", torch.mm, rand(5, 1301), rand(1301, 9)),
        "convolution": ("contract", convolve, rand(3, 5, 9, 7), rand(12, 5, 3, 3)),
        "float16 matmul": ("contract", F.linear, rand(37, 24).half(), rand(72, 24).half()),
        "bfloat16 convolution": (
            "contract",
            F.conv2d,
            rand(3, 8, 7, 6).bfloat16(),
            rand(12, 8, 3, 3).bfloat16(),
        ),
        "sibling sums": ("reduce", batch_norm, rand(9, 5, 41, 37) + 3),
        "sorted scatter": ("sort", spread, torch.randint(70, (2100,)) ** 2 // 70, rand(2100, 4)),
        "reduction": ("reduce", reduce, rand(67, 132)),
        "split reduction": ("reduce", lambda x: x.sum(0), rand(9001, 3)),
        "rows": ("rows", normalize, rand(19, 301)),
        "column sums": (
            "rows",
            lambda x, *y: F.layer_norm(x, (132,), *y),
            rand(203, 132),
            rand(132),
            rand(132),
        ),
        "attention": ("attention", attend, rand(1, 35, 8)),
        "map": ("map", lambda x, y: (x.t().contiguous() * 2, y + y, y > 9), rand(21, 35), bytes_),
        "scatter": ("scatter", F.embedding, torch.randint(9, (45,)), rand(9, 12)),
    }


@contextlib.contextmanager
def launched():
    """Give a list of the labels of the launches that the block plans."""
    driver, labels = running_engine().driver, []
    schedule = driver.schedule

    def noting_labels(*arguments):
        launches, status = schedule(*arguments)
        labels.extend(launch.label for launch in launches)
        return launches, status

    driver.schedule = noting_labels
    yield labels
    driver.schedule = schedule


def fuse_winograd():
    """Within the context that this returns, the fused form takes even small convolutions."""
    driver = running_engine().driver
    driver.limits = replace(driver.limits, fused_winograd_work=0)
    return mock.patch.object(stencils, "LEAST_GAIN", 0)


def check_case(device, name):
    word, function, *inputs = cases()[name]
    with launched() as labels:
        check(device, function, *inputs)
    if word != "attention" or running_engine().driver.limits.attention:
        assert word in (label.split()[0] for label in labels), labels


def give_each_buffer_its_exact_size():
    """An overrun into a pooled block's slack, or into an arena's next tenant, would not show."""

    def apart(temporaries, outputs, *_):
        places = [(len(outputs) + number, 0) for number in range(len(temporaries))]
        return MemoryPlan(places, [item.nbytes for item in temporaries])

    engine = running_engine()
    program.plan_memory, pool.SMALLEST_BLOCK, pool.STEPS_PER_DOUBLING = apart, 1, 1 << 40
    engine.pool.arenas = lambda sizes: list(map(engine.driver.allocate, sizes))


if __name__ == "__main__":
    kind, fault, *names = sys.argv[1:]
    torch.manual_seed(0)
    device = gingham.device("opencl:0")
    assert "Oclgrind" in running_engine().driver.identity
    give_each_buffer_its_exact_size()
    if kind in GPUS:
        imitate(kind)
    source = running_engine().driver.source
    running_engine().driver.source = lambda function: source(function).replace(fault, "")
    for name in names or cases():
        check_case(device, name)
    if kind == "discrete":
        with fuse_winograd(), launched() as labels:
            operands = torch.randn(1, 16, 12, 16), torch.randn(32, 16, 3, 3)
            check(device, F.conv2d, *operands, differentiate=False)
        assert any(label.startswith("winograd fused") for label in labels)
