"""Prints the launches of the workloads' first two steps as JSON: `launches.py TARGET WORKLOAD...`.

A target such as `opencl:wmma` has the matrix unit of that name. Threads exchange values as the
vendor in GINGHAM_GPU has them do.

A launch's bytes are those of each array that it reads, plus those of each that it writes. A
reduction counts no more of an array than it has terms.
"""

import json
import math
import sys
from collections import defaultdict

from dry_run import dry_run

from gingham.graph import index as ix
from gingham.graph.kernel import Buffer
from gingham.loops import ir
from gingham.runtime.kernel_cache import KernelCache
from gingham.settings import read_settings
from gingham.targets.opencl import driver as opencl
from gingham.targets.opencl.exchanges import EXCHANGES
from gingham.targets.opencl.matrices import UNITS
from gingham.targets.webgpu.driver import WebGPUDriver

asked, *workloads = sys.argv[1:]
target, _, unit = asked.partition(":")
opencl.unit_of = lambda _: {known.name: known for known in UNITS}[unit] if unit else None
opencl.is_rdna = lambda _: unit.startswith(("dot2", "wmma"))
opencl.exchange_of = lambda _: EXCHANGES.get(read_settings().gpu_profile)
steps, planned, stock_compiled = defaultdict(list), [], KernelCache.compiled


def bytes_of(launch):
    # It leaves at once, unless a tile was not finite.
    if launch.label == "winograd redone":
        return 0
    function = launch.function
    read = {x.attr for x in ir.statements(function.body) if getattr(x, "op", "") == "load"}
    buffers = (argument for argument in launch.arguments if isinstance(argument, Buffer))
    most = ix.hint(launch.flops) if launch.label.startswith("reduce") else math.inf
    return sum(
        min(ix.hint(buffer.numel), most)
        * buffer.dtype.size
        * ((memory in read) + (buffer in launch.written))
        for buffer, memory in zip(buffers, function.buffers, strict=True)
    )


def noting(cache, launches):
    for launch in launches:
        facts = {"label": launch.label, "flops": ix.hint(launch.flops), "bytes": bytes_of(launch)}
        planned.append(facts | {"source": cache._driver.source(launch.function)})
    return stock_compiled(cache, launches)


def end_step(name):
    steps[name].append(planned.copy())
    planned.clear()


driver = {"opencl": opencl.OpenCLDriver, "webgpu": WebGPUDriver}[target]
driver.compile, driver.load = lambda *_: b"nothing", lambda *_: object()
KernelCache.compiled = noting
dry_run(driver, f"{target}:0", workloads, end_step)
print(json.dumps(steps))
