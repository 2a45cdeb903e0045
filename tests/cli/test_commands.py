import json
from dataclasses import asdict

import pytest
from support import invoke, run_gingham

import gingham
from gingham.bench.contest import Result
from gingham.bench.rates import Rates


@pytest.mark.parametrize("command", ["devices", "run", "bench", "doctor", "install", "setup"])
def test_help(command):
    assert command in invoke("--help").output
    assert f"{command} [OPTIONS]" in invoke(command, "--help").output


def test_devices():
    listed = json.loads(invoke("devices", "--json").stdout)
    assert listed == [asdict(device) for device in gingham.devices()]
    table = invoke("devices").stdout
    assert all(device["id"] in table for device in listed)


def test_mistakes_name_the_way_out():
    assert "choose from mlp, cnn-small, cnn" in invoke("bench", "resnet").output
    assert "there is no file 'absent.py'" in invoke("run", "absent.py").output
    done = run_gingham("bench", "--device", "gpu9", check=False)
    assert done.returncode == 1 and "llvm:0, cpu" in done.stderr


def test_bench_checks_and_times_both_sides():
    (result,) = json.loads(run_gingham("bench", " MLP", "--json").stdout)["results"]
    assert result["workload"] == "mlp" and result["is_right"]
    assert result["speedup"] == result["eager"]["step_ms"] / result["timing"]["step_ms"]
    assert result["timing"]["threads"] == result["eager"]["threads"]
    assert result["timing"]["fallbacks"] == {}
    assert result["timing"]["launches"] > 0 and result["eager"]["launches"] is None


def test_wrong_numbers_have_no_time_and_fail_the_command(monkeypatch):
    wrong = Result("mlp", "llvm:0", False, {"loss": 0.5})
    monkeypatch.setattr("gingham.cli.bench.run_contest", lambda *_: wrong)
    done = invoke("bench", "mlp")
    assert done.exit_code == 1 and "WRONG: loss 0.5" in done.stdout


def test_a_wrong_product_has_no_rate_and_fails_the_command(monkeypatch):
    wrong = Rates("matmul", "mlp", "1x2x3", {"cpu": 12.0}, ["llvm:0"])
    monkeypatch.setattr("gingham.cli.bench.measure_rates", lambda *_: [wrong])
    done = invoke("bench", "MatMul", "--device", "llvm")
    assert done.exit_code == 1 and done.stdout.split()[-3:] == ["1x2x3", "12.0", "WRONG"]
