"""What real systems and drivers do, and the software drivers do not."""

import math
import sys
from types import SimpleNamespace

import psutil
import pytest
import torch
from support import check, running_engine

from gingham.machine.system import System
from gingham.runtime import autotuner
from gingham.targets.llvm import threads
from gingham.targets.llvm.probe import cpu_name
from gingham.targets.opencl import probe as opencl_probe
from gingham.targets.webgpu import device as wgpu_device
from gingham.targets.webgpu import probe as webgpu_probe
from gingham.targets.webgpu.card_sizes import CardSize, card_sizes

on_windows = pytest.mark.skipif(sys.platform != "win32", reason="Windows only")


def adapter(**info):
    known = {"device": "card", "description": "", "vendor_id": 1, "device_id": 2}
    return SimpleNamespace(
        info={"backend_type": "Vulkan", "adapter_type": "DiscreteGPU", **known, **info},
        features={"shader-int64", "subgroup"},
        limits={"max-compute-invocations-per-workgroup": 256},
        request_device_sync=lambda: None,
    )


def test_metal_gets_no_int64():
    assert wgpu_device.features_of(adapter(backend_type="Metal"), frozenset()) == {"subgroup"}
    assert "shader-int64" in wgpu_device.features_of(adapter(), frozenset())


def test_a_card_has_its_own_size_and_an_integrated_gpu_less_than_all_memory(monkeypatch):
    monkeypatch.setattr(
        webgpu_probe, "card_sizes", lambda interface: {(1, 2): CardSize(4 << 30, 36)}
    )
    card, shared = (
        webgpu_probe._describe(adapter(adapter_type=kind), {"interface": "Vulkan"})
        for kind in ("DiscreteGPU", "IntegratedGPU")
    )
    assert card.memory_bytes == 4 << 30 and card.compute_units == shared.compute_units == 36
    assert 0 < shared.memory_bytes < 0.7 * psutil.virtual_memory().total


@pytest.mark.target("webgpu")
def test_vulkan_tells_an_adapters_memory(gpu):
    info = running_engine().driver.device.info
    if info["backend_type"] != "Vulkan":
        pytest.skip("this adapter is not Vulkan's")
    assert card_sizes("Vulkan")[info["vendor_id"], info["device_id"]].memory_bytes >= 256 << 20


def test_rusticl_without_a_device_is_told_how_to_get_one(monkeypatch):
    platform = SimpleNamespace(name="rusticl", get_devices=list)
    monkeypatch.setattr("pyopencl.get_platforms", lambda: [platform])
    (found,) = opencl_probe._ask_drivers()
    assert "RUSTICL_ENABLE" in found.problem


def test_tuning_tells_kernels_apart_through_a_wait_of_whole_milliseconds():
    quick, slow = (
        autotuner._best_time(lambda repeats, each=each: math.ceil(repeats * each) / 1000)
        for each in (0.2, 0.3)
    )
    assert slow / quick == pytest.approx(1.5, rel=0.1)


def test_a_command_is_not_waited_for_past_its_own_end():
    """Its child holds the output open for longer than any test may take."""
    sleeper = [sys.executable, "-c", "import time; time.sleep(9999)"]
    code = f"import subprocess; print(subprocess.Popen({sleeper}).pid)"
    child = psutil.Process(int(System().run(sys.executable, "-c", code)))
    child.kill()


@on_windows
def test_the_processor_has_its_brand_name():
    assert cpu_name() and "Stepping" not in cpu_name()


@pytest.mark.target("llvm")
@pytest.mark.skipif(sys.platform == "darwin", reason="never tried there")
def test_kernels_run_on_pytorchs_own_threads(device, request):
    request.getfixturevalue("threads")(2)
    assert isinstance(running_engine().driver.team, threads.OpenMPTeam)
    check(device, torch.mm, torch.randn(300, 200), torch.randn(200, 300))


def test_half_types_run_on_the_host_where_they_are_off(gpu, restart):
    restart(features_off=frozenset({"half"}))
    check(gpu, lambda x: x * 3, torch.randn(9).half(), lowered=False)
    check(gpu, lambda x: x * 3, torch.randn(9))
