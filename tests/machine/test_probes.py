"""Each system's probe, on files and command output in the formats that the real ones have."""

import json
import sys

import pytest

from gingham.doctor.diagnosis import diagnose
from gingham.machine import linux, macos, windows
from gingham.machine.record import Gpu
from gingham.machine.system import System

SUMMARY = """Sat Dec 26 10:00:00 2026
+---------------------------------------------------------------------------------+
| NVIDIA-SMI 550.120       Driver Version: 550.120        CUDA Version: 12.4      |
"""
NVCC = "nvcc: NVIDIA (R) Cuda compiler driver\nCuda compilation tools, release 11.8, V11.8.89"
LIBRARIES = "/lib/x86_64-linux-gnu"
LINKER = f"""912 libs found in cache `/etc/ld.so.cache'
\tlibnvidia-ml.so.1 (libc6,x86-64) => {LIBRARIES}/libnvidia-ml.so.1
\tlibcuda.so.1 (libc6,x86-64) => {LIBRARIES}/libcuda.so.1"""
PCI_NAMES = """1002  Advanced Micro Devices, Inc. [AMD/ATI]
\t73df  Navi 22 [Radeon RX 6700/6700 XT/6750 XT / 6800M/6850M XT]
\t\t1043 16c2  Radeon RX 6800M
10de  NVIDIA Corporation
# a comment
\t1b81  GP104 [GeForce GTX 1070]
\t73df  Another vendor's number
"""


@pytest.fixture
def system(tmp_path):
    def make(files=None, answers=None, denied=(), **variables):
        """A command gets the answer of the first key that its line contains."""
        for name, text in (files or {}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text + "\n")
        made = System(tmp_path, variables)
        made.run = lambda *command: next(
            (text for key, text in (answers or {}).items() if key in " ".join(command)), ""
        )
        made.can_use = lambda path: path.name not in denied
        return made

    return make


def card(slot, vendor, device, driver=None, kind="0x030000"):
    files = {
        "class": kind,
        "vendor": vendor,
        "device": device,
        "uevent": f"DRIVER={driver}\n" * bool(driver) + "PCI_CLASS=30000",
    }
    return {f"sys/bus/pci/devices/0000_0{slot}/{name}": text for name, text in files.items()}


def errors(machine):
    return {finding.cause for finding in diagnose(machine) if finding.status == "error"}


def test_linux_with_a_working_nvidia_driver(system):
    files = {
        "etc/os-release": 'NAME="Ubuntu"\nPRETTY_NAME="Ubuntu 24.04.1 LTS"',
        "proc/cpuinfo": "processor\t: 0\nflags\t\t: fpu sse2 avx avx2\nvmx flags\t: vnmi",
        "etc/OpenCL/vendors/nvidia.icd": "libnvidia-opencl.so.1",
        "usr/local/cuda/lib64/libnvJitLink.so.12": "",
        **card(1, "0x10de", "0x2684", "nvidia"),
        **card(2, "0x10de", "0x22ba", "snd_hda_intel", kind="0x040300"),
        **card(3, "0x8086", "0x56a0", "i915"),
    }
    answers = {
        "compute_cap": "NVIDIA GeForce RTX 4090, 550.120, 24564, 8.9",
        "nvidia-smi": SUMMARY,
        "nvcc": NVCC,
        "uname": "x86_64",
    }
    machine = linux.probe(system(files, answers, LD_LIBRARY_PATH="/usr/local/cuda/lib64:"))
    assert machine.gpus == [
        Gpu("nvidia", "NVIDIA GeForce RTX 4090", "8.9", None, 24564),
        Gpu("intel", "Intel Arc", driver="i915"),
    ]
    assert (machine.os_version, machine.arch, machine.cpu_flags[-1]) == (
        "Ubuntu 24.04.1 LTS",
        "x86_64",
        "avx2",
    )
    assert (machine.driver, machine.driver_cuda, machine.cuda_toolkit) == (
        "550.120",
        "12.4",
        "11.8",
    )
    assert machine.shadowing_libraries == ["/usr/local/cuda/lib64/libnvJitLink.so.12"]
    assert machine.opencl_icds == ["nvidia.icd"] and not errors(machine)


def test_an_old_driver_that_does_not_tell_the_capability(system):
    answers = {
        "compute_cap": 'Field "compute_cap" is not a valid field to query.',
        "--query-gpu": "Tesla K80, 470.256.02, 11441\nTesla K80, 470.256.02, [N/A]",
        "nvidia-smi": SUMMARY,
    }
    assert [gpu.memory_mib for gpu in linux.probe(system({}, answers)).gpus] == [11441, None]


def test_a_driver_that_was_updated_while_loaded(system):
    files = {
        "sys/module/nvidia/version": "550.90.07",
        f"{LIBRARIES[1:]}/libnvidia-ml.so.550.107.02": "",
        **card(1, "0x10de", "0x1b81", "nvidia"),
    }
    refusal = (
        "Failed to initialize NVML: Driver/library version mismatch\nNVML library version: 550.107"
    )
    machine = linux.probe(system(files, {"ldconfig": LINKER, "nvidia-smi": refusal}))
    assert machine.driver_library == "550.107.02" and errors(machine) == {"driver_library_mismatch"}


def test_a_card_with_no_driver(system):
    machine = linux.probe(
        system({"usr/share/misc/pci.ids": PCI_NAMES, **card(1, "0x10de", "0x1b81")})
    )
    assert machine.gpus == [Gpu("nvidia", "GP104 [GeForce GTX 1070]", driver="none")]
    assert errors(machine) == {"driver_missing"}


def test_a_radeon_that_the_user_may_not_open(system):
    nodes = "sys/class/kfd/kfd/topology/nodes"
    files = {
        f"{nodes}/0/properties": "cpu_cores_count 16\ngfx_target_version 0\ndevice_id 0",
        f"{nodes}/1/properties": "simd_count 80\ngfx_target_version 90010\ndevice_id 29663",
        "sys/bus/pci/devices/0000_01/mem_info_vram_total": "12868124672",
        "usr/share/hwdata/pci.ids": PCI_NAMES,
        **dict.fromkeys(("dev/kfd", "dev/dri/renderD128"), ""),
        **card(1, "0x1002", "0x73df", "amdgpu"),
    }
    machine = linux.probe(system(files, {"stat": "render 993"}, denied=["kfd"]))
    (gpu,) = machine.gpus
    assert (gpu.name[:7], gpu.gfx, gpu.memory_mib) == ("Navi 22", "gfx90a", 12272)
    assert machine.render_node_group == "render" and errors(machine) == {"device_permission"}


def test_a_container_that_was_not_given_the_gpu(system):
    machine = linux.probe(system({".dockerenv": "", **card(1, "0x10de", "0x1db6", "nvidia")}))
    assert errors(machine) == {"container_no_gpu"}


def test_wsl_with_a_linux_driver_inside(system):
    files = {
        "proc/sys/kernel/osrelease": "5.15.167.4-microsoft-standard-WSL2",
        "var/lib/dpkg/status": "Package: libnvidia-compute-510\nStatus: install ok installed\n\n"
        "Package: nvidia-utils-470\nStatus: deinstall ok config-files",
        "dev/dxg": "",
        **card(1, "0x1414", "0x008e", "dxgkrnl", kind="0x030200"),
    }
    machine = linux.probe(system(files, {"ldconfig": LINKER}))
    assert machine.system_packages == ["libnvidia-compute-510"] and errors(machine) == {
        "wsl_linux_driver"
    }


def displays(*cards):
    return json.dumps({"SPDisplaysDataType": cards})


def test_apple_silicon_as_seen_through_rosetta(system):
    answers = {
        "proc_translated": "1",
        "osproductversion": "14.7.1",
        "memsize": "17179869184",
        "cpu.features": "FPU SSE2",
        "system_profiler": displays(
            {"sppci_model": "Apple M2", "spdisplays_vendor": "sppci_vendor_Apple"}
        ),
    }
    machine = macos.probe(system({}, answers))
    assert (machine.arch, machine.os_version, machine.cpu_flags) == ("arm64", "14.7.1", None)
    assert machine.gpus == [Gpu("apple", "Apple M2", memory_mib=16384)]


def test_an_intel_mac(system):
    cards = (
        {"sppci_model": "Intel UHD Graphics 630", "spdisplays_vram_shared": "1536 MB"},
        {
            "sppci_model": "Radeon Pro 560X",
            "spdisplays_vendor": "sppci_vendor_amd",
            "spdisplays_vram": "4 GB",
        },
    )
    machine = macos.probe(
        system(
            {},
            {
                "cpu.features": "SSE4.2 AVX1.0",
                "leaf7": "AVX2 BMI1",
                "system_profiler": displays(*cards),
            },
        )
    )
    assert machine.arch == "x86_64" and {"avx", "avx2"} <= set(machine.cpu_flags)
    assert [(gpu.vendor, gpu.memory_mib) for gpu in machine.gpus] == [
        ("intel", 1536),
        ("amd", 4096),
    ]


def test_windows(system):
    def adapter(name, place, version):
        return {"Name": name, "PNPDeviceID": place, "DriverVersion": version}

    answer = {
        "Version": "10.0.22631",
        "Runtime": [True, False, True],
        "Cards": [
            adapter("NVIDIA GeForce RTX 3060", r"PCI\VEN_10DE&DEV_2504&REV_A1\4&1", "32.0.15.6094"),
            adapter(
                "Microsoft Basic Display Adapter", r"PCI\VEN_1002&DEV_164E\4&2", "10.0.22621.1"
            ),
            adapter("Microsoft Remote Display Adapter", r"SWD\REMOTEDISPLAYENUM\1", "10.0.22621.1"),
        ],
        "Memory": [
            {
                "DriverDesc": "NVIDIA GeForce RTX 3060",
                "HardwareInformation.qwMemorySize": 12884901888,
            }
        ],
    }
    variables = {"PROCESSOR_ARCHITECTURE": "x86", "PROCESSOR_ARCHITEW6432": "AMD64"}
    machine = windows.probe(system({}, {"powershell": json.dumps(answer)}, **variables))
    assert machine.gpus == [
        Gpu("nvidia", "NVIDIA GeForce RTX 3060", None, None, 12288, "32.0.15.6094"),
        Gpu("amd", driver="none"),
    ]
    assert (machine.arch, machine.driver) == ("x86_64", "560.94") and errors(machine) == {
        "missing_vc_runtime"
    }


@pytest.mark.parametrize("module", [macos, windows])
def test_what_cannot_be_asked_is_unknown(system, module):
    assert module.probe(system()).gpus is None


def test_a_command_that_hangs_or_is_absent(monkeypatch):
    monkeypatch.setattr("gingham.machine.system.COMMAND_SECONDS", 0.2)
    real = System()
    assert (
        real.run(sys.executable, "-c", "import time; time.sleep(99)")
        == real.run("no-such-program")
        == ""
    )
    assert len(real.errors) == 1 and "gave no answer" in real.errors[0]
