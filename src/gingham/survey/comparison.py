"""What it means for a device to agree with stock PyTorch on the CPU. The tests use it too."""

from typing import Any

import torch
from torch.utils._pytree import tree_leaves

TOLERANCE = 1e-4
# Four units in the last place.
HALF_TOLERANCES = {torch.float16: 2**-8, torch.bfloat16: 2**-5}


def assert_same(found: Any, wanted: Any, noise: float = 0) -> None:
    """Floats agree to 1e-4 of the result's scale, and everything else exactly."""
    for ours, theirs in zip(tree_leaves(found), tree_leaves(wanted), strict=True):
        if not isinstance(theirs, torch.Tensor):
            if ours != theirs:
                raise AssertionError(f"{ours!r} is not {theirs!r}")
            continue
        if ours.layout is not theirs.layout:
            raise AssertionError(f"the layout is {ours.layout}, not {theirs.layout}")
        ours, theirs = ours.detach().cpu().to_dense(), theirs.detach().to_dense()
        if theirs.is_complex() and ours.dtype is theirs.dtype:
            ours, theirs = (torch.view_as_real(x.resolve_conj()) for x in (ours, theirs))
        slack = 0.0
        if theirs.is_floating_point() and theirs.numel():
            scale = theirs.nan_to_num(0, 0, 0).abs().max().item()
            slack = max(HALF_TOLERANCES.get(theirs.dtype, TOLERANCE) * scale, noise)
        torch.testing.assert_close(ours, theirs, rtol=0, atol=slack, equal_nan=True)


def moved(value: Any, device: torch.device | str) -> Any:
    """A copy with the same strides and offset, in a storage of the same size."""
    if not isinstance(value, torch.Tensor):
        return value
    value = value.resolve_conj().resolve_neg()
    source: Any = value.untyped_storage()
    storage = source.clone().to(device=torch.device(device))
    tensor = torch.empty(0, dtype=value.dtype, device=device)
    return tensor.set_(storage, value.storage_offset(), value.shape, value.stride())
