"""Takes the workloads' training steps as far as their kernels, and runs none of them."""

from types import SimpleNamespace

import numpy as np
import torch

from gingham import settings, startup
from gingham.bench.workers.trainer import Trainer
from gingham.bench.workloads.catalog import WORKLOADS


def dry_run(driver_class, device_id, workloads, after_step=lambda name: None):
    """A name such as `bert:float16` runs under autocast."""
    driver_class.link = lambda *_: SimpleNamespace(run=lambda *_, **__: None)
    driver_class._create = driver_class._destroy = driver_class.write = lambda *_: None
    driver_class._wait = lambda _: None
    driver_class.fetch = lambda _, memory, start, stop: lambda: np.zeros(stop - start, np.uint8)
    settings.compile_everything()
    settings.set_variables(GINGHAM_TUNING="0")
    startup.start(device_id, device_id)
    for name in workloads:
        workload, _, half = name.partition(":")
        trainer = Trainer(WORKLOADS[workload], torch.device("gingham:0"))
        if half:
            autocast = torch.autocast("gingham", getattr(torch, half))
            trainer.model.forward = autocast(trainer.model.forward)
            # As autocast would for the loss.
            trainer.model.register_forward_hook(lambda model, inputs, scores: scores.float())
        # The second finds an optimizer with a state.
        for _ in range(2):
            trainer.step()
            after_step(name)
    assert startup.stats().launches and not startup.stats().fallbacks
