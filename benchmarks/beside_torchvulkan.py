"""Times training steps on `webgpu:0` and on torchvulkan, each in a process of its own."""

import importlib
import statistics
import subprocess
import sys
import time
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import nn

import gingham
from gingham.bench.workloads.catalog import WORKLOADS
from gingham.settings import compile_everything


def transformer():
    layers = (nn.TransformerEncoderLayer(128, 4, 512, batch_first=True) for _ in range(2))
    return [nn.Linear(32, 128), *layers, nn.Flatten(), nn.Linear(64 * 128, 10)]


MODELS = {
    "mlp": WORKLOADS["mlp"],
    "cnn": WORKLOADS["cnn"],
    "transformer": replace(WORKLOADS["mlp"], layers=transformer, batch_shape=(8, 64, 32)),
}


def step_seconds(name, side):
    if side == "gingham":
        compile_everything()
        device = gingham.device("webgpu:0")
    else:
        importlib.import_module("torchvulkan")
        device = torch.device("vulkan")
    workload, times = MODELS[name], []
    model = workload.model().to(device)
    optimizer = workload.optimizer(model.parameters())
    for _ in range(9):
        start = time.perf_counter()
        inputs, labels = (x.to(device) for x in workload.batch())
        optimizer.zero_grad()
        loss = F.cross_entropy(model(inputs), labels)
        loss.backward()
        optimizer.step()
        # The last weight is read too, so that the update has ended.
        loss.item(), [*model.parameters()][-1].cpu()
        times.append(time.perf_counter() - start)
    return statistics.median(times[3:])


def in_child(name, side):
    done = subprocess.run([sys.executable, __file__, name, side], capture_output=True, check=True)
    return float(done.stdout.split()[-1])


if sys.argv[1:]:
    print(step_seconds(*sys.argv[1:]))
else:
    for name in MODELS:
        ours, theirs = in_child(name, "gingham"), in_child(name, "torchvulkan")
        print(f"{name}: {ours * 1e3:.0f} ms against {theirs * 1e3:.0f}: {theirs / ours:.2f}x")
