"""Device tensors cross to other processes, such as a DataLoader's workers, by value."""

from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import reduce_tensor

from gingham.pytorch import private
from gingham.pytorch.payload import DEVICE_NAME, is_ours


@dataclass(frozen=True)
class _Call:
    """Unpickling it calls the function."""

    function: Callable[[], None]

    def __reduce__(self) -> tuple[Any, ...]:
        return self.function, ()


def _rebuild(
    started: None,
    kind: type,
    contents: Any,
    dtype: torch.dtype,
    shape: torch.Size,
    requires_grad: bool,
) -> Tensor:
    tensor = (
        torch.from_numpy(contents).view(dtype).view(shape)
        if len(contents)
        else torch.empty(shape, dtype=dtype, device="cpu")
    )
    tensor = tensor.to(DEVICE_NAME)
    return (
        torch.nn.Parameter(tensor, requires_grad)
        if kind is torch.nn.Parameter
        else tensor.requires_grad_(requires_grad)
    )


def send_by_value(start_engine: Callable[[], None]) -> None:
    """`start_engine` is called in the process that receives a tensor, which may be a new one."""

    def reduce(tensor: Tensor) -> Any:
        if not is_ours(tensor):
            return reduce_tensor(tensor)
        # Not a CPU tensor: that would travel as a handle, which dies with its sender's copy.
        contents = tensor.detach().cpu().reshape(-1).contiguous().view(torch.uint8).numpy()
        return _rebuild, (
            _Call(start_engine),
            type(tensor),
            contents,
            tensor.dtype,
            tensor.shape,
            tensor.requires_grad,
        )

    for kind in (Tensor, torch.nn.Parameter):
        ForkingPickler.register(kind, reduce)

    stock = getattr(torch.UntypedStorage, private.NEW_SHARED_STORAGE)

    def new_shared(size: int, *, device: Any = "cpu") -> Any:
        if torch.device(device).type == DEVICE_NAME:
            return torch.UntypedStorage(size, device=device)
        return stock(size, device=device)

    setattr(torch.UntypedStorage, private.NEW_SHARED_STORAGE, staticmethod(new_shared))
