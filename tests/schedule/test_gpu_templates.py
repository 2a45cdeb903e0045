"""The GPU family in the shapes of hardware that may not be here, and its autotuner."""

import shutil
import sys
from dataclasses import replace

import gpu_cases
import pytest
import torch
import torch.nn.functional as F
from gpu_shapes import GPUS, imitate
from support import assert_same, check, require, run_program
from vendor_emulation import emulate_exchange

import gingham
from gingham.schedule.gpu import contraction
from gingham.schedule.gpu.contraction.staged import StagedProduct
from gingham.schedule.gpu.spec import PROFILES, Tile

TILES = sorted({tile for profile in PROFILES.values() for tile in profile.tiles})


@pytest.mark.parametrize("name", gpu_cases.cases())
@pytest.mark.parametrize("kind", ["own", *GPUS])
def test_each_template(gpu, kind, name):
    if kind in GPUS:
        imitate(kind)
    gpu_cases.check_case(gpu, name)


@pytest.mark.parametrize("tile", TILES, ids=str)
def test_each_tile(gpu, restart, monkeypatch, tile):
    spec = restart(gpu_profile="nvidia").driver.spec
    if (
        tile.threads > spec.threads
        or (tile.rows + tile.columns + 8) * (tile.depth + 4) * 4 > spec.local_bytes
    ):
        pytest.skip("too large for this device")
    monkeypatch.setattr(StagedProduct, "tiles", lambda _: [tile])
    # With an odd depth a thread fetches single elements, and with this even one whole vectors.
    depth = 44 if TILES.index(tile) % 2 else 43
    operands = torch.randn(tile.rows + 5, depth), torch.randn(2 * tile.columns - 4, depth)
    check(gpu, lambda x, weight: F.linear(x, weight).relu(), *operands, differentiate=False)


@pytest.mark.target("opencl")
@pytest.mark.parametrize(("width", "partner"), [(8, "^"), (32, "^"), (32, "&")])
def test_threads_exchange_values_unless_that_fails_its_trial(gpu, capsys, width, partner):
    imitate("discrete")
    emulate_exchange(width, partner)
    check(gpu, gpu_cases.normalize, torch.randn(19, 601), differentiate=False)
    assert ("exchange is wrong" in capsys.readouterr().err) == (partner != "^")


@pytest.mark.parametrize("rows", [43, 1300])
def test_a_bias_is_summed_with_its_weight_alike_in_every_tile(gpu, restart, monkeypatch, rows):
    x, grad, sums = torch.randn(rows, 20), torch.randn(rows, 70), []
    for tile in (Tile(64, 16, 8, 8, 8), Tile(32, 32, 16, 4, 4)):
        restart(gpu_profile="nvidia")
        monkeypatch.setattr(StagedProduct, "tiles", lambda _, tile=tile: [tile])
        layer = torch.nn.Linear(20, 70).to(gpu)
        with gpu_cases.launched() as labels:
            layer(x.to(gpu)).backward(grad.to(gpu))
            sums.append(layer.bias.grad.cpu())
        # Only a product that is split has reductions after it.
        assert rows > 1000 or "reduce add" not in labels
    assert_same(sums[0], grad.sum(0))
    assert torch.equal(*sums)


def test_a_sum_that_outgrows_its_plan_stays_accurate(gpu):
    def total(length):
        # Equal terms round the same way each time, which is the worst case.
        check(gpu, lambda x: x.sum(0), torch.full((length, 70), 0.1), differentiate=False)

    total(5), total(9)
    plans = gingham.stats().plans
    total(513), total(8191)
    assert gingham.stats().plans == plans


def oclgrind_log(tmp_path, kind, fault="no fault", *names):
    require(shutil.which("oclgrind"), "Oclgrind is not installed")
    log = tmp_path / "log"
    command = ["oclgrind", "--data-races", "--uniform-writes", "--log", log, sys.executable]
    profile = "cpu" if kind == "cpu" else ""
    done = run_program(
        *command, gpu_cases.__file__, kind, fault, *names, check=not names, GINGHAM_GPU=profile
    )
    assert log.exists(), done.stderr
    return log.read_text()


@pytest.mark.target("opencl")
@pytest.mark.parametrize("kind", ["cpu", *GPUS])
def test_no_template_has_a_race_or_an_overrun(gpu, tmp_path, kind):
    assert oclgrind_log(tmp_path, kind) == ""


@pytest.mark.target("opencl")
def test_oclgrind_sees_a_missing_barrier(gpu, tmp_path):
    assert "data race" in oclgrind_log(tmp_path, "apple", "barrier(CLK_LOCAL_MEM_FENCE)", "rows")


@pytest.fixture
def tuned_product(gpu, restart, monkeypatch, tmp_path, capsys):
    """Multiplies on a new engine that tunes even small products, and returns what it said."""
    monkeypatch.setattr(contraction, "LEAST_TUNED_PRODUCTS", 1)
    monkeypatch.setattr(contraction, "MOST_CANDIDATES", 2)

    def multiply():
        restart(gpu_profile="other", tuning_seconds=600, cache_dir=tmp_path, debug=1)
        check(gpu, torch.mm, torch.randn(70, 20), torch.randn(20, 45), differentiate=False)
        return capsys.readouterr().err

    return multiply


def test_the_winner_of_a_trial_is_kept_on_disk(tuned_product):
    assert tuned_product().count(" ms, tile:") == 1
    assert "tune" not in tuned_product()
    assert gingham.stats().compiles == 0


@pytest.mark.parametrize("wrong_count", [1, 2])
def test_a_wrong_candidate_is_dropped_for_good(tuned_product, monkeypatch, wrong_count):
    schedule, wrong = StagedProduct.schedule, []

    def skipping_a_group(product, tile, following=None):
        *before, launch = schedule(product, tile, following)
        if len(wrong) < wrong_count and tile not in wrong:
            wrong.append(tile)
        return [*before, replace(launch, tasks=launch.tasks - (tile in wrong))]

    monkeypatch.setattr(StagedProduct, "schedule", skipping_a_group)
    assert tuned_product().count("is wrong on this device") == wrong_count
    said = tuned_product()
    assert not any(str(tile) in said for tile in wrong)
