import pytest
import torch

from gingham.bench.contest import WORKLOAD_NAMES
from gingham.bench.trainer import compare_with_stock
from gingham.bench.workloads import WORKLOADS


def test_the_command_offers_every_workload():
    assert tuple(WORKLOADS) == WORKLOAD_NAMES


@pytest.mark.parametrize(
    ("right", "wrong", "caught_in"),
    [
        ("fdiv", "fmul", "loss"),
        ("fcmp ole", "fcmp ogt", "gradients"),
        ("llvm.sqrt", "llvm.fabs", "weights"),
    ],
)
def test_a_planted_wrong_kernel_is_caught(device, right, wrong, caught_in):
    driver = torch.gingham.backend.engine.driver
    source = driver.source

    def planted(function):
        lines = source(function).replace(right, wrong).splitlines()
        declarations = {line for line in lines if line.startswith("declare")}
        return "\n".join([line for line in lines if line not in declarations] + list(declarations))

    driver.source = planted
    agreement = compare_with_stock(WORKLOADS["mlp"], device)
    assert not agreement.is_right
    assert not getattr(agreement, caught_in) < 1e-3
