"""Times `index_add` of a million elements beside a gather of as many: `scatters.py DEVICE`."""

import sys
import time

import torch

import gingham
from gingham.settings import compile_everything

COUNT = 1 << 20
PATTERNS = {
    "all equal": torch.zeros(COUNT, dtype=torch.int64),
    "all different": torch.randperm(COUNT),
    "a few crowded": (torch.rand(COUNT) ** 8 * COUNT).long(),
}


def seconds(function):
    times = []
    for _ in range(12):
        start = time.perf_counter()
        result = function()
        torch.gingham.synchronize()
        times.append(time.perf_counter() - start)
        del result
    return min(times)


compile_everything()
device = gingham.device(sys.argv[1])
x, zeros = torch.randn(COUNT).to(device), torch.zeros(COUNT).to(device)
for name, pattern in PATTERNS.items():
    indices = pattern.to(device)
    gather = seconds(lambda indices=indices: x.index_select(0, indices))
    scatter = seconds(lambda indices=indices: zeros.index_add(0, indices, x))
    print(
        f"{name}: {scatter * 1e3:.1f} ms, {scatter / gather:.0f} gathers of {gather * 1e3:.1f} ms"
    )
