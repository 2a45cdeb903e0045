"""Libraries that keep their own lists of device types, and so would refuse or pass over ours.

Each is adapted when the user's code imports it, and never imported for that.
"""

import importlib.util
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from gingham.errors import warn
from gingham.pytorch.payload import DEVICE_NAME


class _Moving:
    """A safetensors file, or a slice of one, whose tensors arrive on the device."""

    def __init__(self, opened: Any) -> None:
        self._opened = opened

    def __enter__(self) -> "_Moving":
        self._opened.__enter__()
        return self

    def __exit__(self, *error: object) -> None:
        self._opened.__exit__(*error)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._opened, name)

    def __getitem__(self, key: Any) -> Any:
        return self._opened[key].to(DEVICE_NAME)

    def get_tensor(self, name: str) -> Any:
        return self._opened.get_tensor(name).to(DEVICE_NAME)

    def get_tensors(self) -> dict[str, Any]:
        return {name: self.get_tensor(name) for name in self.keys()}

    def get_slice(self, name: str) -> "_Moving":
        return _Moving(self._opened.get_slice(name))


def _adapt_safetensors(module: Any) -> None:
    stock = module.safe_open

    def safe_open(filename: Any, framework: str, device: Any = "cpu", **options: Any) -> Any:
        if str(device).partition(":")[0] != DEVICE_NAME:
            return stock(filename, framework, device, **options)
        return _Moving(stock(filename, framework, "cpu", **options))

    module.safe_open = safe_open


def _adapt_accelerate(module: Any) -> None:
    # ACCELERATE_TORCH_DEVICE would do this too, but it overrules a script that asks for the CPU.
    module.PartialState.default_device = property(lambda state: torch.device(DEVICE_NAME, 0))


def _adapt_trainer(module: Any) -> None:
    stock = module.TrainingArguments.device.fget

    def device(arguments: Any) -> Any:
        chosen, state = stock(arguments), arguments.distributed_state
        return state.device if state and state.device.type == DEVICE_NAME else chosen

    module.TrainingArguments.device = property(device)


def _adapt_hub_kernels(module: Any) -> None:
    """Kernels from the hub are built for other devices, and the loader refuses to look for ours."""
    if stock := getattr(module, "_kernels_kernelize", None):
        module._kernels_kernelize = lambda model, **options: (
            model if options.get("device") == DEVICE_NAME else stock(model, **options)
        )


def _adapt_device_map(module: Any) -> None:
    """Left to itself, "auto" finds no GPU, and silently takes the CPU."""
    stock = module.check_and_set_device_map

    def check(device_map: Any) -> Any:
        checked = stock(device_map)
        return {"": torch.device(DEVICE_NAME, 0)} if isinstance(checked, str) else checked

    module.check_and_set_device_map = check


def _adapt_compiler(module: Any) -> None:
    # The engine compiles whole steps by itself, and Inductor knows nothing of it.
    torch.compiler.set_stance("force_eager")


_ADAPTERS: dict[str, Callable[[Any], None]] = {
    "safetensors": _adapt_safetensors,
    "safetensors.torch": _adapt_safetensors,
    "accelerate.state": _adapt_accelerate,
    "transformers.training_args": _adapt_trainer,
    "transformers.integrations.hub_kernels": _adapt_hub_kernels,
    "transformers.modeling_utils": _adapt_device_map,
    "torch._dynamo": _adapt_compiler,
}


def _adapt(module: ModuleType) -> None:
    try:
        _ADAPTERS[module.__name__](module)
    except AttributeError as error:
        message = f"this version of {module.__name__} may pass over gingham's device ({error})"
        warn(message)


class _Watcher:
    """An import hook that finds nothing itself, and calls each adapter once its module has run."""

    def __init__(self) -> None:
        self._finding: set[str] = set()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in _ADAPTERS or name in self._finding:
            return None
        self._finding.add(name)
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._finding.discard(name)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_adapt(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name:
                    _adapt(module)

            spec.loader.exec_module = execute_and_adapt
        return spec


def adapt_libraries() -> None:
    for name in _ADAPTERS.keys() & sys.modules.keys():
        _adapt(sys.modules[name])
    sys.meta_path.insert(0, _Watcher())
    # The fast path of `nn.Transformer` is one host op, over nested tensors.
    torch.backends.mha.set_fastpath_enabled(False)
