"""Keras spends more time in Python than a small model does in its kernels, so steps are repeated.

Its other backends trace a step once in the same way. Here that happens only where no code of the
user's runs within the step, and never with `run_eagerly`.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch

from gingham.pytorch.capture import Captured

_TRUSTED = ("keras", "numpy", "optree", "ml_dtypes")
_SETTING_TYPES = frozenset({bool, int, float, str})


def adapt_keras_trainer(module: Any, target: torch.device) -> None:
    trainer = getattr(module, "TorchTrainer", None) or module.Trainer
    backend = torch.get_device_module(target.type).backend
    # By model: its steps, the attributes that a callback might change, and its weights.
    known: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
    trainer.train_step = _repeating(trainer.train_step, known, backend)
    trainer.make_train_function = _forgetting(trainer.make_train_function, known)


def _forgetting(stock: Callable[..., Any], known: Any) -> Callable[..., Any]:
    """Each `fit` starts with this."""

    @functools.wraps(stock)
    def make(model: Any, *args: Any, **kwargs: Any) -> Any:
        known.pop(model, None)
        return stock(model, *args, **kwargs)

    return make


def _repeating(stock: Callable[..., Any], known: Any, backend: Any) -> Callable[..., Any]:
    @functools.wraps(stock)
    def step(model: Any, data: Any) -> Any:
        if model.run_eagerly:
            return stock(model, data)
        if model not in known:
            parts = [*model._flatten_layers(include_self=False), model.optimizer, model.loss]
            attributes = [vars(part) for part in parts if hasattr(part, "__dict__")]
            weights = [weight.value for weight in model.trainable_weights]
            known[model] = Captured(backend, _TRUSTED), attributes, weights
        captured, attributes, weights = known[model]

        def call(batch: Any) -> Any:
            return stock(model, batch), [weight.grad for weight in weights]

        settings = [v for each in attributes for v in each.values() if type(v) in _SETTING_TYPES]
        logs, gradients = captured.call(call, data, (id(model.optimizer), *settings))
        for weight, gradient in zip(weights, gradients, strict=True):
            weight.grad = gradient
        # Or else the thread that reads the logs would cut the tape, wherever it then ends.
        backend.engine.cut("a step of Keras ended")
        return logs

    return step
