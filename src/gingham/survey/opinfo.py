"""Runs the entries of PyTorch's own OpInfo database on the device, beside the CPU."""

import functools
import random
import warnings
from collections import Counter
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from gingham.startup import stats
from gingham.survey.comparison import assert_same, moved

COMPILED, FALLS_BACK, DIFFERS, RAISES = "compiled", "falls back", "differs", "raises"
WRONG = "wrong"
# PyTorch's own absolute tolerance for float32. A result this near the CPU's float64 is not wrong.
NOISE = 1e-5

Device = torch.device | str


class Verdict(NamedTuple):
    outcome: str
    # The ops that fell back, the sample that differed, or the error.
    detail: str = ""


@functools.cache
def _database() -> dict[str, Any]:
    # The import would forbid any later change to `torch.backends`.
    with mock.patch("torch.backends.disable_global_flags"):
        from torch.testing._internal.common_methods_invocations import op_db

    return {op.full_name: op for op in op_db}


def entries(dtype: torch.dtype = torch.float32) -> dict[str, Any]:
    return {name: op for name, op in _database().items() if dtype in op.supported_dtypes("cpu")}


def samples_of(
    name: str, most: int, dtype: torch.dtype = torch.float32, is_strided: bool = False
) -> list[Any]:
    """The first sample, and a seeded choice of the others."""
    op = _database()[name]
    if dtype not in op.supported_dtypes("cpu"):
        return []
    has_gradient = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
    first, *others = op.sample_inputs(
        "cpu", dtype, requires_grad=has_gradient and (dtype.is_floating_point or dtype.is_complex)
    )
    chosen = [first, *random.Random(name).sample(others, min(most - 1, len(others)))]
    return [sample.noncontiguous() for sample in chosen] if is_strided else chosen


def _arguments(name: str, sample: Any, device: Device, in_float64: bool) -> tuple[Any, Any]:
    def move(value: Any) -> Any:
        if isinstance(value, torch.Size):
            return value
        if isinstance(value, str | torch.device) and str(value) == "cpu":
            return device
        if not torch.is_tensor(value):
            return value
        if value.layout is not torch.strided:
            return value.to(device)
        copy = moved(value.detach(), device)
        if in_float64 and (copy.is_floating_point() or copy.is_complex()):
            copy = copy.to(torch.promote_types(copy.dtype, torch.float64))
        return copy.requires_grad_(value.requires_grad)

    given = (sample.input, *sample.args), sample.kwargs
    args, kwargs = tree_map(move, given, is_leaf=lambda value: isinstance(value, torch.Size))
    if name == "tensor_split":
        # PyTorch wants these indices on the CPU, whatever the device.
        args = (args[0], *sample.args)
    return args, kwargs


def _run(name: str, sample: Any, device: Device, seed: int, in_float64: bool = False) -> list[Any]:
    op, (args, kwargs) = _database()[name], _arguments(name, sample, device, in_float64)
    leaves = [x for x in tree_leaves((args, kwargs)) if torch.is_tensor(x) and x.requires_grad]
    torch.manual_seed(seed)
    # Entries seed themselves, which would hide that their results are random.
    with mock.patch("torch.manual_seed"):
        results = op(*args, **kwargs)
    tracked = tree_leaves(sample.output_process_fn_grad(results)) if leaves else []
    tracked = [x for x in tracked if torch.is_tensor(x) and x.requires_grad]
    generator = torch.Generator().manual_seed(1)
    kinds = [torch.complex64 if x.is_complex() else torch.float32 for x in tracked]
    upstream = [
        torch.randn(x.shape, generator=generator, dtype=kind).to(x.device, x.dtype)
        for x, kind in zip(tracked, kinds, strict=True)
    ]
    gradients = torch.autograd.grad(tracked, leaves, upstream, allow_unused=True) if tracked else ()
    return tree_leaves((results, gradients))


def _kinds(results: list[Any]) -> list[object]:
    return [(x.shape, x.dtype) if torch.is_tensor(x) else type(x) for x in results]


def _is_random(name: str, sample: Any, wanted: list[Any]) -> bool:
    if torch.Tag.nondeterministic_seeded not in _tags(name, sample):
        return False
    return any(not _agree(_run(name, sample, "cpu", seed), wanted) for seed in range(1, 17))


def _agree(found: list[Any], wanted: list[Any], noise: float = 0) -> bool:
    try:
        assert_same(found, wanted, noise)
    except AssertionError:
        return False
    return True


def _tags(name: str, sample: Any) -> set[torch.Tag]:
    tags: set[torch.Tag] = set()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(
            self, op: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            tags.update(op.tags)
            return op(*args, **kwargs or {})

    with Watch():  # type: ignore[no-untyped-call]
        _run(name, sample, "cpu", 0)
    return tags


def _compare(name: str, sample: Any, device: Device) -> str:
    wanted = _run(name, sample, "cpu", 0)
    found = [x.cpu() if torch.is_tensor(x) else x for x in _run(name, sample, device, 0)]
    if _kinds(found) != _kinds(wanted):
        return WRONG
    # The device has its own random stream, and `empty` promises no contents.
    if _agree(found, wanted) or "empty" in name or _is_random(name, sample, wanted):
        return COMPILED
    exact = _run(name, sample, "cpu", 0, in_float64=True)
    exact = [
        x.to(like.dtype) if torch.is_tensor(x) else x for x, like in zip(exact, wanted, strict=True)
    ]
    return DIFFERS if _agree(found, exact, NOISE) else WRONG


def judge(name: str, device: Device, most_samples: int, **variety: Any) -> Verdict:
    before = Counter(stats().fallbacks)
    try:
        with warnings.catch_warnings(action="ignore"):
            samples = samples_of(name, most_samples, **variety)
            outcomes = {_compare(name, sample, device): sample.summary() for sample in samples}
    except Exception as error:
        return Verdict(RAISES, f"{type(error).__name__}: {error}")
    for outcome in (WRONG, DIFFERS):
        if outcome in outcomes:
            return Verdict(outcome, outcomes[outcome])
    fallen = sorted(Counter(stats().fallbacks) - before)
    return Verdict(FALLS_BACK if fallen else COMPILED, " ".join(fallen))
