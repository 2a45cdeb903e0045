"""Patches that mark backward passes and optimizer steps, and keep each of them whole."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from gingham.compat.registry import Patcher
from gingham.engine import interrupts
from gingham.engine.engine import Engine
from gingham.engine.guard import Guard
from gingham.engine.storage import is_ours
from gingham.engine.tape import Author
from gingham.torch_device.backend import Backend
from gingham.torch_device.module import DeviceModule

# Their steps run no code of the user's, and so wait for no other thread.
_STOCK_OPTIMIZERS = frozenset(kind for kind in vars(torch.optim).values() if isinstance(kind, type))


def signal_handlers(patch: Patcher, module: DeviceModule) -> None:
    # `signal` forwards to `_signal`, so replacing the functions there reaches every caller.
    patch.replace("signal", interrupts.wrapping_handlers, module.guard)
    patch.replace("getsignal", lambda stock: lambda number: interrupts.unwrapped(stock(number)))
    backend = module.backend
    backend.when_open(lambda _: interrupts.hold_during_forks(lambda: backend.engine.lock))
    interrupts.watch_process()


def backward(patch: Patcher, module: DeviceModule) -> None:
    for target in patch.targets:
        patch.replace(target, _guarded_backward, module.backend, module.guard)


def optimizer_steps(patch: Patcher, module: DeviceModule) -> None:
    """Wrap each optimizer's own `step`, inside PyTorch's wrapper that calls the hooks."""

    @patch.wrap("optim.Optimizer.profile_hook_step")
    def with_hooks(stock: Any, step: Any) -> Any:
        return stock(_whole_step(module.backend, step))

    # PyTorch wraps a class when its first instance is made, which may have happened already.
    kinds: list[Any] = [Optimizer]
    for kind in kinds:
        kinds += [child for child in kind.__subclasses__() if child not in kinds]
        if getattr(step := vars(kind).get("step"), "hooked", False):
            patch.undo.callback(setattr, kind, "step", step)
            kind.step = Optimizer.profile_hook_step(step.__wrapped__)
            kind.step.hooked = True


@contextlib.contextmanager
def training_step(
    engine: Engine, has_forward: bool, undo: Callable[[], None] = lambda: None
) -> Iterator[None]:
    """Mark a step whose update is made whole or not at all, and run the tape at its end.

    With `has_forward`, the update is what follows a backward pass. `undo` is called if it is lost.
    """
    recording, update = engine.tape.recording, Author(is_update=True)
    with interrupts.SignalsHeld():
        outer = recording.author, recording.after_backward
        if has_forward:
            recording.after_backward = update
        else:
            recording.author = update
        try:
            try:
                yield
            finally:
                recording.author, recording.after_backward = outer
            engine.flush("a training step ended")
        finally:
            if update.failure:
                engine.cut("a training step was given up")
                undo()


def _whole_step(backend: Backend, stock: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def step(optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        # A list: Python drops a signal handler's error while it closes an unfinished generator.
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        if not any(map(is_ours, weights)):
            return stock(optimizer, *args, **kwargs)
        engine = backend.engine
        has_closure = any(map(callable, (*args, *kwargs.values())))
        # Then no other thread and no finalizer sees half an update.
        is_alone = type(optimizer) in _STOCK_OPTIMIZERS and not has_closure
        with (
            training_step(engine, has_closure, _undoing(optimizer)),
            engine.lock if is_alone else contextlib.nullcontext(),
        ):
            return stock(optimizer, *args, **kwargs)

    return step


def _undoing(optimizer: Optimizer) -> Callable[[], None]:
    """Return a function that restores the optimizer's state on the host, such as Adam's count."""
    states = [(weight, state, state.copy()) for weight, state in _states(optimizer)]
    groups = [(group, group.copy()) for group in optimizer.param_groups]
    counters = [
        (weight, value, value.item())
        for weight, _, state in states
        for value in state.values()
        if type(value) is Tensor and value.is_cpu and not value.dim()
    ]

    def undo() -> None:
        for weight, state in _states(optimizer):
            if is_ours(weight):
                state.clear()
        for weight, state, saved in states:
            if is_ours(weight):
                state.update(saved)
        for group, saved in groups:
            group.update(saved)
        for weight, counter, number in counters:
            if is_ours(weight):
                counter.fill_(number)

    return undo


def _states(optimizer: Optimizer) -> list[tuple[Tensor, dict[str, Any]]]:
    """Each weight and its state. Some optimizers keep other things in `state` too."""
    pairs = getattr(optimizer, "state", {}).items()
    return [(key, state) for key, state in pairs if type(state) is dict and torch.is_tensor(key)]


def _guarded_backward(run: Any, backend: Backend, guard: Guard) -> Callable[..., Any]:
    def run_backward(*args: Any, **kwargs: Any) -> Any:
        if not backend.storages.has_made_any:
            return run(*args, **kwargs)
        engine = backend.engine
        with interrupts.SignalsHeld():
            with engine.lock:
                engine.backward_depth += 1
                guard.expect_errors(True)
            try:
                # Recording gains nothing from a device thread, and a late one trips an assert.
                with torch.autograd.set_multithreading_enabled(False):
                    gradients = run(*args, **kwargs)
            except SystemError:
                if guard.errors:
                    raise guard.errors.pop() from None
                raise
            finally:
                with engine.lock:
                    engine.backward_depth -= 1
                    guard.expect_errors(engine.backward_depth > 0)
                    engine.tape.has_backward = bool(engine.tape)
                    engine.tiering.note_backward()
        recording = engine.tape.recording
        if recording.after_backward and not engine.backward_depth:
            # One step of L-BFGS may call its closure for hours.
            interrupts.handle_due_signals()
            recording.author = recording.after_backward
        return gradients

    return run_backward
