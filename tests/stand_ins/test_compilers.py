"""The workloads' kernels through the GPU vendors' own compilers. This proves no result or speed."""

import json
import re

import pytest
from stand_ins.compilers import (
    ALL_CHIPS,
    CHIPS,
    HERE,
    MATRIX_CHIPS,
    compiled,
    fma_share_of_most,
    products_of,
    steps_of,
)
from support import run_program

from gingham.targets.opencl.printer import KERNEL_NAME

pytestmark = pytest.mark.timeout(3600)


@pytest.fixture
def workloads(request):
    return request.config.getoption("--workloads").split(",")


@pytest.mark.parametrize("chip", CHIPS)
def test_every_opencl_kernel_compiles_with_no_spill(chip, workloads, tmp_path):
    names = [name + suffix for name in workloads for suffix in ("", ":float16")]
    steps = [step for both in steps_of(names, chip, tmp_path).values() for step in both]
    labels = {launch["source"]: launch["label"] for step in steps for launch in step}
    results = compiled(labels, chip, tmp_path)
    print(f"{chip}: {len(results)} kernels")
    assert results and not [labels[source] for source in results if results[source].spilled_bytes]


@pytest.mark.parametrize("chip", MATRIX_CHIPS)
def test_every_product_on_a_matrix_unit_compiles_with_no_spill(chip, workloads, tmp_path):
    both = steps_of([f"{name}:float16" for name in workloads], chip, tmp_path).values()
    products = [x for _, step in both for x in step if "matrices:" in x["label"]]
    results = products_of(products, chip, tmp_path)
    assert results and not [x["label"] for x, result in results if result.spilled_bytes]


@pytest.mark.parametrize("chip", [chip for chip in ALL_CHIPS if ALL_CHIPS[chip].matrix_unit])
def test_a_product_of_bfloat16s_compiles(chip, tmp_path):
    ((_, step),) = steps_of(["mlp:bfloat16"], chip, tmp_path).values()
    labels = [launch["label"] for launch, _ in products_of(step, chip, tmp_path)]
    assert any("matrices:" in label for label in labels) == (chip not in ("gfx1030", "sm_75"))


@pytest.mark.parametrize("chip", ["gfx803", "sm_86"])
@pytest.mark.parametrize("workload", ["bert", "resnet18"])
def test_inner_loops_are_mostly_multiply_adds(workload, chip, tmp_path):
    step = steps_of([workload], chip, tmp_path)[workload][-1]
    assert fma_share_of_most(products_of(step, chip, tmp_path)) >= 0.8


@pytest.mark.parametrize("chip", CHIPS)
def test_a_spill_is_seen(chip, tmp_path):
    numbers = range(300)
    crowded = "".join(
        [
            f"kernel void {KERNEL_NAME}(global volatile float *x) {{ x += get_global_id(0);",
            *(f"float v{n} = x[{n}];" for n in numbers),
            "for (int i = 0; i < x[999]; i++) {",
            *(f"v{n} = v{n} * v{(n + 7) % 300} + x[i];" for n in numbers),
            "}",
            *(f"x[{n}] = v{n};" for n in numbers),
            "}\n",
        ]
    )
    assert compiled([crowded], chip, tmp_path)[crowded].spilled_bytes


def test_every_shader_compiles_with_dxc_and_only_once(workloads, tmp_path):
    def counts():
        command = HERE / "wine", "python", HERE / "direct3d_kernels.py", *workloads
        done = run_program(*command, check=False, seconds=3000, GINGHAM_CACHE_DIR=f"Z:{tmp_path}")
        assert done.returncode == 0, done.stdout
        return json.loads(re.search(r'{"pipelines.*}', done.stdout)[0])

    first, second = counts(), counts()
    print(f"DXC: {first}")
    assert 1 < first["compiled"] <= first["pipelines"] == second["pipelines"]
    assert {"shader-int64", "subgroup"} <= set(first["features"]) and not second["compiled"]


@pytest.mark.parametrize("workload", ["bert", "resnet18"])
def test_no_half_is_stored_by_an_atomic(workload, tmp_path):
    (steps,) = steps_of([f"{workload}:float16"], "gfx803", tmp_path, "webgpu").values()
    assert not [x["label"] for x in steps[-1] if re.search(r"patch_\w+\(.*65535u <<", x["source"])]
