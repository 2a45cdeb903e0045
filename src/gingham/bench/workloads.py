"""The reference workloads: plain `torch.nn` models with default settings, in float32."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

CLASSES = 10


@dataclass(frozen=True)
class Workload:
    layers: Callable[[], list[nn.Module]]
    batch_shape: tuple[int, ...]
    optimizer: Callable[[Any], torch.optim.Optimizer]

    def model(self, dropout: bool = True) -> nn.Module:
        layers = [x for x in self.layers() if dropout or not isinstance(x, nn.Dropout)]
        return nn.Sequential(*layers)

    def batch(self) -> tuple[torch.Tensor, torch.Tensor]:
        return torch.rand(self.batch_shape), torch.randint(CLASSES, self.batch_shape[:1])


def _mlp() -> list[nn.Module]:
    return [
        *(nn.Linear(784, 689), nn.ReLU(), nn.Linear(689, 689), nn.ReLU()),
        *(nn.Linear(689, 689), nn.ReLU(), nn.Linear(689, CLASSES)),
    ]


def _small_cnn() -> list[nn.Module]:
    return [
        *(nn.Conv2d(1, 16, 3), nn.ReLU(), nn.Dropout(0.5), nn.MaxPool2d(2)),
        *(nn.Conv2d(16, 32, 3), nn.ReLU(), nn.Dropout(0.5), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(800, CLASSES)),
    ]


def _cnn() -> list[nn.Module]:
    return [
        *(nn.Conv2d(1, 32, 3), nn.ReLU(), nn.Conv2d(32, 64, 3), nn.ReLU()),
        *(nn.MaxPool2d(2), nn.Dropout(0.25), nn.Flatten()),
        *(nn.Linear(9216, 128), nn.ReLU(), nn.Dropout(0.5), nn.Linear(128, CLASSES)),
    ]


WORKLOADS = {
    "mlp": Workload(_mlp, (100, 784), torch.optim.Adam),
    "cnn-small": Workload(_small_cnn, (256, 1, 28, 28), torch.optim.Adadelta),
    "cnn": Workload(_cnn, (64, 1, 28, 28), torch.optim.Adadelta),
}
