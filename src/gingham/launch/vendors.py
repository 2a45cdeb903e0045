"""Makes `torch.cuda` and `torch.mps` answer for the chosen device."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

_LIBRARY_FOLDERS = frozenset({"site-packages", "dist-packages"})
_MEMORY_FIGURES = (
    *("memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved"),
)


def stand_in_for_vendors(target: torch.device) -> None:
    module = torch.get_device_module(target.type)

    def forward(name: str, absent: Any = None) -> Callable[..., Any]:
        """There is one device, so an argument that picks one is dropped."""
        function = getattr(module, name, lambda: absent)
        return lambda *args, **kwargs: function()

    answers: dict[str, Callable[..., Any]] = {
        "is_available": lambda: True,
        "device_count": lambda: 1,
        "synchronize": forward("synchronize"),
        "empty_cache": forward("empty_cache"),
        "manual_seed": getattr(module, "manual_seed", lambda seed: None),
    }
    if target.type == "cuda":
        torch.cuda.set_device(target)
    else:
        _answer_scripts(
            torch.cuda,
            **answers,
            **{name: forward(name, absent=0) for name in _MEMORY_FIGURES},
            manual_seed_all=answers["manual_seed"],
            reset_peak_memory_stats=forward("reset_peak_memory_stats"),
            get_device_name=forward("get_device_name", absent=str(target)),
            is_bf16_supported=forward("is_bf16_supported", absent=False),
            current_device=lambda: 0,
            set_device=lambda device: None,
        )
    if target.type != "mps":
        _answer_scripts(torch.mps, **answers)
        _answer_scripts(torch.backends.mps, is_available=lambda: True, is_built=lambda: True)


def _answer_scripts(module: Any, **answers: Callable[..., Any]) -> None:
    """Installed libraries still get the truth: told of a GPU, they reach for its driver."""

    def for_scripts(stock: Any, answer: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(stock)
        def function(*args: Any, **kwargs: Any) -> Any:
            frame = inspect.currentframe()
            assert frame and frame.f_back
            is_script = frame.f_back.f_globals.get("__name__") == "__main__"
            is_library = not is_script and _is_installed(frame.f_back.f_code.co_filename)
            return (stock if is_library else answer)(*args, **kwargs)

        return function

    for name, answer in answers.items():
        setattr(module, name, for_scripts(getattr(module, name), answer))


@functools.cache
def _is_installed(filename: str) -> bool:
    return not _LIBRARY_FOLDERS.isdisjoint(Path(filename).parts)
