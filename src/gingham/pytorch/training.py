"""Backward passes and optimizer steps: their cuts, and keeping them from aborting the process."""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from gingham.pytorch import interrupts, private
from gingham.pytorch.backend import Backend


class Guard(private.DeviceGuard):  # type: ignore[misc]
    """C++ calls `type_` for every op under autograd, where an exception aborts the process.

    During a backward pass it does so even while a hook's error is set, which must be put aside.
    """

    type_: Any = interrupts.WATCHED_GUARD_METHOD

    def __init__(self) -> None:
        super().__init__()
        self.errors: list[BaseException] = []
        self._raise_if_set = ctypes.pythonapi.PyErr_Occurred
        # With an error set, an attribute is found only if the class and the instance both have it.
        self.__dict__["type_"] = self._type_despite_errors

    def expect_errors(self, expected: bool) -> None:
        Guard.type_ = None if expected else interrupts.WATCHED_GUARD_METHOD

    def _type_despite_errors(self) -> Any:
        try:
            self._raise_if_set()
        except BaseException as error:
            self.errors.append(error)
        return private.DEVICE_TYPE


def watch_training(backend: Backend, guard: Guard) -> None:
    interrupts.watch()
    private.wrap_backward(functools.partial(_guarded_backward, backend, guard))

    # The hooks' caller is the wrapper around `step`: Ctrl-C lets the whole step end.
    def before_step(*_: Any) -> None:
        interrupts.hold(depth=1)

    def after_step(*_: Any) -> None:
        try:
            backend.engine.cut("an optimizer step ended")
        finally:
            interrupts.release(depth=1)

    register_optimizer_step_pre_hook(before_step)
    register_optimizer_step_post_hook(after_step)


def _guarded_backward(
    backend: Backend, guard: Guard, run: Callable[..., Any]
) -> Callable[..., Any]:
    @functools.wraps(run)
    def backward(*args: Any, **kwargs: Any) -> Any:
        engine = backend.engine
        interrupts.hold()
        with engine.lock:
            engine.backward_depth += 1
            guard.expect_errors(True)
        try:
            # Recording gains nothing from a device thread, and starting one late trips an assert.
            with torch.autograd.set_multithreading_enabled(False):
                return run(*args, **kwargs)
        except SystemError:
            if guard.errors:
                raise guard.errors.pop() from None
            raise
        finally:
            with engine.lock:
                engine.backward_depth -= 1
                guard.expect_errors(engine.backward_depth > 0)
                engine.tape_has_backward = bool(engine.tape)
            interrupts.release()

    return backward
