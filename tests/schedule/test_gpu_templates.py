"""The GPU family in the shapes of hardware that may not be here, and its autotuner."""

import shutil
import sys
from dataclasses import replace

import gpu_cases
import pytest
import torch
import torch.nn.functional as F
from gpu_shapes import GPUS, imitate
from support import check, require, run_program

import gingham
from gingham.schedule.gpu import contraction
from gingham.schedule.gpu.contraction.staged import StagedProduct
from gingham.schedule.gpu.spec import PROFILES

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

    def skipping_a_group(product, tile):
        *before, launch = schedule(product, tile)
        if len(wrong) < wrong_count and tile not in wrong:
            wrong.append(tile)
        return [*before, replace(launch, tasks=launch.tasks - (tile in wrong))]

    monkeypatch.setattr(StagedProduct, "schedule", skipping_a_group)
    assert tuned_product().count("is wrong on this device") == wrong_count
    said = tuned_product()
    assert not any(str(tile) in said for tile in wrong)
