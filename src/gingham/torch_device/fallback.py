"""Runs an op that has no lowering on PyTorch's CPU kernel, over the device's memory or a copy."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from gingham.engine import torch_internals
from gingham.engine.engine import Engine, as_storage
from gingham.engine.storage import DEVICE_NAME, is_ours, set_view, state_of
from gingham.lowering.registry import UnsupportedError
from gingham.runtime.costs import fallbacks_of
from gingham.runtime.counters import Detail
from gingham.torch_device.backend import (
    Backend,
    extent,
    host_twin,
    mixed_devices,
    require_index_zero,
)
from gingham.torch_device.coarse_ops.table import reference_of
from gingham.torch_device.decompositions import decomposed, has_decomposition
from gingham.torch_device.generators import as_default, stream_for_fallback

# Ops that take some tensors from the CPU on every device: indices, lengths and lists of numbers.
_HOST_OPERAND_OPS = (
    *("aten.index.", "aten.index_put", "aten._index_put", "aten._foreach_addc"),
    *("aten._pack_padded", "aten._ctc_loss"),
)


def takes_host_indices(op: Any) -> bool:
    return str(op).startswith(_HOST_OPERAND_OPS)


def map_nested(change: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(map_nested(change, item) for item in value)
    return change(value)


def tensors_in(values: Any) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, list | tuple):
            yield from tensors_in(value)
        elif isinstance(value, Tensor):
            yield value


def fall_back(
    backend: Backend, op: Any, args: Sequence[Any], kwargs: dict[str, Any], cause: str
) -> Any:
    engine, schema = backend.engine, torch_internals.schema(op)
    tensors = list(tensors_in([*args, *kwargs.values()]))
    for tensor in tensors:
        if not is_ours(tensor) and tensor.dim() and not takes_host_indices(op):
            raise mixed_devices(op, tensor.device)
    is_decomposable = has_decomposition(op, args, kwargs)
    # The first tier of a device with the host's memory is PyTorch's CPU kernel anyway.
    is_first_tier = is_decomposable and engine.tiering.at_once
    if is_decomposable and not is_first_tier:
        with contextlib.suppress(UnsupportedError):
            return decomposed(op, args, kwargs)
    ours = [tensor for tensor in tensors if is_ours(tensor)]
    written = list(filter(is_ours, tensors_in(written_arguments(schema, args, kwargs))))
    with engine.lock:
        if written or any(state_of(tensor).pending_writes for tensor in ours):
            engine.cut(f"{op} runs on the host")
        start = time.perf_counter()
        outs = tensors_in(kwargs.get(item.name) for item in schema.arguments if item.is_out)
        call = _HostCall(backend, ours, [tensor for tensor in outs if not tensor.numel()])
        args = with_tensor_operand(op, map_nested(call.to_host, args))
        kwargs = {name: map_nested(call.to_host, value) for name, value in kwargs.items()}
        if torch.Tag.nondeterministic_seeded in op.tags:
            result = _draw(op, args, kwargs, engine.generator)
        else:
            result = reference_of(op)(*args, **kwargs)
        call.write_back(written)
        call.follow_resizes()
        result = map_nested(call.to_device, result)
        if not is_first_tier:
            note_fallback(engine, str(op), time.perf_counter() - start, cause)
    return result


def note_fallback(engine: Engine, name: str, seconds: float, cause: str) -> None:
    counters = engine.counters
    counters.fallbacks[name] += 1
    if counters.costs:
        counters.costs.add(fallbacks_of(name), seconds)
    detail = Detail.ALWAYS if counters.fallbacks[name] == 1 else Detail.EVENTS
    counters.log(detail, f"fallback: {name} runs on PyTorch's CPU kernel ({cause})")


def written_arguments(schema: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Iterator[Any]:
    for position, item in enumerate(schema.arguments):
        # Batch norm updates its running statistics, though its schema does not say so.
        if item.is_write or item.name.startswith("running_"):
            yield args[position] if position < len(args) else kwargs.get(item.name)


class _HostCall:
    """The CPU twins of one op's tensors."""

    def __init__(self, backend: Backend, tensors: list[Tensor], empty_outs: list[Tensor]) -> None:
        self._backend = backend
        # Views of one storage share one on the host too, so that PyTorch sees their overlaps.
        self._bytes = functools.cache(backend.engine.host_bytes)
        memory = functools.cache(lambda state: as_storage(self._bytes(state)))
        self._twins = {id(x): (x, host_twin(x, memory(state_of(x)))) for x in tensors}
        # The op will grow these, and only PyTorch's own memory can grow.
        for out in filter(is_ours, empty_outs):
            self._twins[id(out)] = out, torch.empty(out.shape, dtype=out.dtype, device="cpu")
        self._lent = {
            host.untyped_storage().data_ptr(): tensor.untyped_storage()
            for tensor, host in self._twins.values()
            if host.untyped_storage().nbytes()
        }

    def to_host(self, value: Any) -> Any:
        if isinstance(value, torch.device) and value.type == DEVICE_NAME:
            require_index_zero(value)
            return torch.device("cpu")
        return self._twins[id(value)][1] if id(value) in self._twins else value

    def write_back(self, tensors: list[Tensor]) -> None:
        for state in dict.fromkeys(map(state_of, tensors)):
            self._backend.engine.commit(state, self._bytes(state))

    def follow_resizes(self) -> None:
        for tensor, host in self._twins.values():
            if host.untyped_storage().data_ptr() not in self._lent:
                if host.shape != tensor.shape:
                    length = extent(host.shape, host.stride())
                    tensor.resize_(length).as_strided_(host.shape, host.stride())
                    tensor.copy_(host)
            elif (tensor.shape, tensor.stride()) != (host.shape, host.stride()):
                _view_like(tensor, tensor.untyped_storage(), host)

    def to_device(self, host: Any) -> Any:
        if not isinstance(host, Tensor):
            return host
        for tensor, twin in self._twins.values():
            if twin is host:
                return tensor
        if host.is_mkldnn or not torch_internals.is_plain(host):
            raise NotImplementedError(
                f"{DEVICE_NAME} has only dense and sparse tensors; keep this one on the CPU"
            )
        if host.layout is not torch.strided:
            return host.to(self._backend.storages.device)
        if torch_internals.is_zero_tensor(host):
            host = torch.zeros(host.shape, dtype=host.dtype, device="cpu")
        host = host.resolve_conj().resolve_neg()
        memory = host.untyped_storage()
        tensor, state = self._backend.storages.tensor(host.shape, None, host.dtype, memory.nbytes())
        storage = self._lent.get(memory.data_ptr())
        if storage is None:
            storage = tensor.untyped_storage()
            contents = torch.empty(0, dtype=torch.uint8, device="cpu").set_(memory)
            self._backend.engine.adopt(state, contents.numpy())
            if memory.nbytes():
                self._lent[memory.data_ptr()] = storage
        _view_like(tensor, storage, host)
        return tensor


def _view_like(tensor: Tensor, storage: torch.UntypedStorage, host: Tensor) -> None:
    set_view(tensor, storage, host.storage_offset(), host.shape, host.stride())


@functools.cache
def _needs_tensor(op: Any, position: int) -> bool:
    schema = torch_internals.schema(op)
    takes_numbers = torch_internals.takes_numbers_as_tensors(schema.name.partition("::")[2])
    return not takes_numbers and all(str(a.type) == "Tensor" for a in schema.arguments[position:2])


def with_tensor_operand(op: Any, args: Sequence[Any]) -> Sequence[Any]:
    """Wrap a number in a tensor where needed: `x % 2` arrives as `remainder.Tensor(x, 2)`."""
    numbers = [isinstance(value, int | float | complex) for value in args[:2]]
    tensors = [isinstance(value, Tensor) for value in args[:2]]
    if not (any(numbers) and any(tensors) and _needs_tensor(op, position := numbers.index(True))):
        return args
    wrapped = torch.scalar_tensor(args[position], dtype=torch.result_type(*args[:2]), device="cpu")
    return (*args[:position], wrapped, *args[position + 1 :])


def _draw(op: Any, args: Sequence[Any], kwargs: dict[str, Any], own: torch.Generator) -> Any:
    """Run a random op on a stream that follows from its generator, or from the device's `own`."""
    names = [item.name for item in torch_internals.schema(op).arguments]
    if "generator" not in names:
        with as_default(stream_for_fallback(own)):
            return op(*args, **kwargs)
    position = names.index("generator")
    kwargs = dict(zip(names[position:], args[position:], strict=False)) | kwargs
    stream = stream_for_fallback(kwargs.get("generator") or own)
    return op(*args[:position], **(kwargs | {"generator": stream}))
