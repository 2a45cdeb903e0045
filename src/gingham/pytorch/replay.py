"""Runs a tape's ops one at a time over host copies of their storages: ours, or stock PyTorch's."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gingham.pytorch.attention import attention_by_parts
from gingham.pytorch.core import Engine
from gingham.pytorch.payload import Payload
from gingham.pytorch.signatures import torch_dtype
from gingham.pytorch.tape import Entry

aten = torch.ops.aten

# The contents of storages, each as one row of its own type. One that is absent holds zeros.
Contents = dict[Payload, Tensor]


def _linear_backward(x: Tensor, grad: Tensor, weight: Tensor, wanted: Sequence[bool]) -> Any:
    rows = grad.reshape(-1, weight.shape[0])
    found = grad @ weight, rows.T @ x.reshape(len(rows), weight.shape[1]), rows.sum(0)
    return [item if is_wanted else None for item, is_wanted in zip(found, wanted, strict=True)]


# The CPU has no kernel for these.
_STAND_INS: dict[Any, Callable[..., Any]] = {aten.linear_backward.default: _linear_backward}


def copy_of(engine: Engine, payload: Payload, dtype: torch.dtype) -> Tensor:
    if payload.allocation is None or not payload.nbytes:
        return torch.zeros(payload.nbytes // dtype.itemsize, dtype=dtype, device="cpu")
    return torch.from_numpy(engine.host_bytes(payload)).clone().view(dtype)


def dtypes_of(entry: Entry) -> dict[Payload, torch.dtype]:
    views = entry.signature.call.views
    return {p: torch_dtype(view.dtype) for p, view in zip(entry.payloads, views, strict=True)}


def _before(entry: Entry, contents: Contents) -> Contents:
    """The op's storages, with copies of those that it will change."""
    changed = {*entry.written, *entry.results}
    return {
        p: (contents[p].clone() if p in changed else contents[p])
        if p in contents
        else torch.zeros(p.nbytes // dtype.itemsize, dtype=dtype, device="cpu")
        for p, dtype in dtypes_of(entry).items()
    }


def views_of(entry: Entry, contents: Contents) -> list[Tensor]:
    return [
        contents[payload].as_strided(view.shape, view.strides, view.offset)
        for payload, view in zip(entry.payloads, entry.signature.call.views, strict=True)
    ]


def on_device(engine: Engine, entry: Entry, contents: Contents) -> Contents:
    """What the op writes, when it is a program of its own. `engine` is not the user's."""
    before, changed = _before(entry, contents), {*entry.written, *entry.results}
    owner = torch.UntypedStorage()
    twins = {p: Payload(owner, p.nbytes, dtype) for p, dtype in dtypes_of(entry).items()}
    operands = set(entry.operands)
    for payload, twin in twins.items():
        twin.is_pending = payload in changed
        if payload in operands and payload.nbytes:
            engine.adopt(twin, before[payload].view(torch.uint8).numpy())
    engine.tape.append(entry._replace(payloads=[twins[payload] for payload in entry.payloads]))
    engine.flush("an op is checked")
    return {p: copy_of(engine, twins[p], before[p].dtype) for p in twins if p in changed}


def on_stock(entry: Entry, contents: Contents, drawn: Contents | None = None) -> Contents:
    """What PyTorch's CPU kernel writes. A random op is given the device's own draws."""
    signature, after = entry.signature, _before(entry, contents)
    count = signature.call.operand_count
    views = views_of(entry, after)
    args, kwargs = signature.arguments(views[:count], entry.scalars)
    op = signature.op.overload
    if op is aten.native_dropout.default and drawn and args[2] is not False:
        mask = views_of(entry, after | drawn)[-1]
        returned: Any = aten.native_dropout_backward(args[0], mask, 1 / (1 - args[1] or 1)), mask
    elif signature.op.name == "gingham.attention.dropout" and drawn:
        weights = views_of(entry, after | drawn)[-1]
        kwargs["stays"] = ~weights.signbit()
        returned = attention_by_parts(*args, **kwargs)
    elif drawn is not None:
        return drawn
    else:
        returned = _STAND_INS.get(op, op)(*args, **kwargs)
    if not signature.op.only_writes:
        results = returned if isinstance(returned, list | tuple) else [returned]
        made = [x for x, wanted in zip(results, signature.results, strict=True) if wanted]
        for view, result in zip(views[count:], made, strict=True):
            view.copy_(result.reshape(view.shape))
    return {payload: after[payload] for payload in (*entry.written, *entry.results)}
