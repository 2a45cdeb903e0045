"""What the registered kernels share. PyTorch takes one registration, but the engine can change."""

from dataclasses import dataclass
from typing import Any

import torch

from gingham.pytorch import private
from gingham.pytorch.core import Engine
from gingham.pytorch.payload import DEVICE_NAME, Storages, payload_of


@dataclass
class Backend:
    engine: Engine
    storages: Storages

    def host(
        self, tensor: torch.Tensor, memory: torch.UntypedStorage | None = None
    ) -> torch.Tensor:
        """The CPU tensor that shares a device tensor's memory, good until the next flush."""
        if memory is None:
            memory = self.engine.host_storage(payload_of(tensor))
        alias = torch.empty(0, dtype=tensor.dtype, device="cpu")
        alias.set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())
        private.set_conj(alias, tensor.is_conj())
        private.set_neg(alias, tensor.is_neg())
        return alias

    def resize_storage(self, storage: Any, nbytes: int) -> None:
        engine, payload = self.engine, storage.payload
        with engine.lock:
            if payload.nbytes:
                engine.flush("a storage is resized")
            old = payload.allocation and (payload.allocation, engine.host_bytes(payload))
            self.storages.resize(storage, nbytes)
            payload.allocation, payload.nbytes = None, nbytes
            if old and len(kept := old[1][:nbytes]):
                engine.host_bytes(payload)[: len(kept)] = kept


def require_index_zero(device: Any) -> None:
    if isinstance(device, str):
        device = torch.device(device)
    index = device.index if isinstance(device, torch.device) else device
    if index is not None and index > 0:
        raise RuntimeError(
            f"there is no {DEVICE_NAME}:{index}: a process has one device, {DEVICE_NAME}:0"
        )


def mixed_devices(op: object, other: torch.device) -> RuntimeError:
    return RuntimeError(
        "Expected all tensors to be on the same device, but found at least two devices, "
        f"{DEVICE_NAME}:0 and {other}, in {op}. Move the other tensor with .to(device)"
    )
