"""A seeded slice of PyTorch's OpInfo database. `--entries 0` takes all of it, as CI does."""

import random

import pytest
import torch
from opinfo.reasons import reason_for
from support import running_engine

from gingham.loops.builder import Builder
from gingham.survey.opinfo import COMPILED, FALLS_BACK, WRONG, entries, judge

PARTS = 8


@pytest.mark.parametrize("part", range(PARTS))
@pytest.mark.parametrize("is_strided", [False, True], ids=["as given", "strided"])
def test_entries_match_the_cpu_or_have_a_reason(device, request, is_strided, part):
    names = sorted(entries())
    random.Random(is_strided).shuffle(names)
    if is_strided:
        # These address the storage, want contiguous operands on the CPU too, or have no strides.
        words = ("as_strided", "view", "native_group_norm", "sparse.")
        names = [name for name in names if not any(word in name for word in words)]
    allowed = [COMPILED]
    if not running_engine().driver.limits.has_float64:
        allowed.append(FALLS_BACK)
    unexplained = {}
    for name in names[part : request.config.getoption("--entries") or None : PARTS]:
        verdict = judge(name, device, 3, is_strided=is_strided)
        if verdict.outcome not in allowed and not reason_for(name, verdict.outcome):
            unexplained[name] = verdict
    assert not unexplained


@pytest.mark.parametrize("part", range(PARTS))
def test_complex_entries_match_the_cpu_or_have_a_reason(device, request, part):
    names = sorted(entries(torch.complex64))
    random.Random(2).shuffle(names)
    allowed = [COMPILED] + [FALLS_BACK] * (not running_engine().driver.limits.has_float64)
    verdicts = {
        name: judge(name, device, 2, dtype=torch.complex64)
        for name in names[part : request.config.getoption("--entries") // 2 or None : PARTS]
    }
    assert not {
        name: verdict
        for name, verdict in verdicts.items()
        if verdict.outcome not in allowed and not reason_for(name, verdict.outcome, is_complex=True)
    }


@pytest.mark.compiled
def test_a_wrong_kernel_is_called_wrong(device, monkeypatch):
    stock = Builder.op
    monkeypatch.setattr(Builder, "op", lambda b, op, *x: stock(b, op.replace("floor", "ceil"), *x))
    assert judge("floor", device, 1).outcome == WRONG
