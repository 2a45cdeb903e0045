"""The device as PyTorch code sees it: saving, fallbacks, memory, and autograd's other modes."""

import copy
import io
import pickle
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import assert_same, check, run_code
from torch import nn

import gingham
from gingham.engine.storage import state_of


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("location", [None, "cpu", "gingham"])
def test_saving_keeps_values_views_and_the_device(device, zipped, location):
    base, file = torch.arange(12.0).to(device) * 2, io.BytesIO()
    torch.save([base, base.view(3, 4).t()[1:]], file, _use_new_zipfile_serialization=zipped)
    file.seek(0)
    whole, part = torch.load(file, map_location=location, weights_only=zipped)
    assert whole.device == (torch.device("cpu") if location == "cpu" else device)
    whole += 1
    assert_same(part, (torch.arange(12.0) * 2 + 1).view(3, 4).t()[1:])


def test_a_checkpoint_opens_where_there_is_no_gingham(device, tmp_path):
    torch.save({"x": torch.arange(3).to(device) + 1}, tmp_path / "saved.pt")
    assert torch.load(tmp_path / "saved.pt", mmap=True)["x"].tolist() == [1, 2, 3]
    code = "import torch; print(torch.load('saved.pt', map_location='cpu')['x'].tolist())"
    assert run_code(code, cwd=tmp_path).stdout.strip() == "[1, 2, 3]"


def test_a_copied_model_is_independent_and_loads_a_state_dict(device):
    model = nn.Linear(3, 2).to(device)
    twin, state = copy.deepcopy(model), nn.Linear(3, 2).state_dict()
    before = model(torch.ones(3).to(device))
    model.load_state_dict(state)
    assert_same(model.state_dict(), state)
    assert_same(twin(torch.ones(3).to(device)), before.cpu())
    assert type(model.cpu().weight) is nn.Parameter


def test_an_op_with_no_lowering_is_right_counted_and_reported_once(device, capsys):
    for _ in range(2):
        check(
            device,
            lambda x: torch.linalg.matrix_exp((x + 1).view(3, 3)) * 2,
            torch.randn(9),
            differentiate=False,
            lowered=False,
        )
    assert gingham.stats().fallbacks == {"aten.linalg_matrix_exp.default": 2}
    assert capsys.readouterr().err.count("aten.linalg_matrix_exp.default") == 1


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x * 3).double() % 2,
        lambda x: torch.linalg.qr(x + 1),
        lambda x: torch.linalg.lstsq(x.t(), x.t()[:, :2] + 1, driver="gels").solution,
        lambda x: (x > 0).unique(dim=1),
        lambda x: (before := x * 2, x.abs_().t().polygamma_(9), before + x),
        lambda x: torch.linalg.cholesky(x @ x.t() + x.new_ones(4).diag(), out=x.new_empty(0)),
        lambda x: torch.view_as_real(torch.complex(x, x).conj().acos() * 1j),
    ],
)
@pytest.mark.compiled
def test_fallbacks_mix_with_recorded_ops(device, function):
    check(device, function, torch.randn(4, 5), differentiate=False, lowered=False)


def test_a_fallback_works_in_the_devices_own_memory(device):
    x = torch.ones(100).double().to(device)
    memory = state_of(x).allocation
    assert_same(x.igamma_(x), torch.ones(100).double().igamma(torch.ones(100).double()))
    assert state_of(x).allocation is memory


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (y := x + 1, y.view(torch.int32).add_(1), y * 1),
        lambda x: (y := x * 2, tail := y[1:], y.resize_(60)[20:].fill_(1), y + 1, tail),
        lambda x: (y := x.clone(), y.t_(), y.add_(x.t()), y.unsqueeze_(0)),
        lambda x: (y := x + 1, x.new_empty(0).set_(y.untyped_storage(), 2, (3,), (4,)).zero_(), y),
        lambda x: (before := x + 1, x.copy_(torch.arange(5.0)), before, x * 2),
        lambda x: (x.data.mul_(2), x.detach()[0].zero_(), x + 1),
    ],
)
def test_storage_level_aliasing(device, function):
    check(device, function, torch.randn(4, 5), differentiate=False)


def test_a_write_makes_autograd_refuse_a_stale_value(device):
    for write in (lambda y: y.add_(1), lambda y: torch._foreach_add_([y], 1)):
        y = torch.ones(3, device=device, requires_grad=True).exp()
        with torch.no_grad():
            write(y)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            y.sum().backward()


def test_double_backward_and_function_transforms(device):
    def layer(weight, x):
        return F.linear(x, weight).tanh().sum()

    def penalty(weight, x):
        return torch.autograd.grad(layer(weight, x), x, create_graph=True)[0].square().sum()

    def transforms(weight, x):
        each = torch.func.vmap(torch.func.grad(layer), (None, 0))(weight, x)
        return each, torch.func.jvp(layer, (weight, x), (weight * 2, x * 3))

    weight, x = torch.randn(3, 4), torch.randn(5, 4)
    check(device, penalty, weight, x)
    assert_same(transforms(weight.to(device), x.to(device)), transforms(weight, x))


def test_inference_mode_and_the_default_device(device):
    with torch.inference_mode(), torch.device(device):
        y = nn.Linear(3, 2)(torch.tensor([1.0, 2, 3]))
        assert y.device == device and y.isfinite().all().item()


@pytest.mark.parametrize("where", ["cpu", "gingham"])
def test_generators_can_be_pickled(device, where):
    generator = torch.Generator(where).manual_seed(3)
    twin = pickle.loads(pickle.dumps(generator))
    assert twin.device.type == where and isinstance(twin, torch.Generator)
    assert torch.equal(twin.get_state(), generator.get_state())


def test_numpy_takes_a_copy(device):
    assert np.asarray(torch.arange(3, device=device)).tolist() == [0, 1, 2]


def test_printing_compiles_nothing(device):
    text = repr(torch.tensor([[1.5, float("nan")]]).to(device))
    assert text == "tensor([[1.5000,    nan]], device='gingham:0')"
    assert replace(gingham.stats(), bytes_to_device=0, bytes_to_host=0) == gingham.Stats()


def test_memory_figures(device):
    start = torch.gingham.memory_allocated()
    blank, filled = torch.empty(1000, device=device), torch.ones(1 << 20, device=device)
    assert torch.gingham.memory_allocated() - start == blank.nbytes + filled.nbytes
    assert torch.accelerator.memory_allocated() == torch.gingham.memory_allocated()
    del blank, filled
    assert torch.gingham.memory_allocated() == start
    assert torch.gingham.max_memory_allocated() >= start + (4 << 20)
    assert torch.gingham.memory_reserved() >= 4 << 20
    torch.gingham.empty_cache()
    torch.gingham.reset_peak_memory_stats()
    assert torch.gingham.memory_reserved() == torch.gingham.max_memory_allocated() == start


@pytest.mark.compiled
def test_it_is_the_accelerator(device):
    assert torch.accelerator.current_accelerator().type == device.type == "gingham"
    kept = torch.ones(3, device=device)
    torch.accelerator.synchronize()
    assert gingham.stats().launches == 1 and kept.sum().item() == 3


@pytest.mark.parametrize(
    ("level", "shown", "hidden"),
    [
        (1, "cut after 1 ops: a tensor is read", "GFLOP/s"),
        (1, "compile .*contract .*not in the cache", "GB/s"),
        (2, "GFLOP/s", "loop IR"),
        (3, "fused kernel", "source of"),
        (4, "source of", "assembly"),
    ],
)
@pytest.mark.compiled
def test_debug_levels(device, restart, capsys, level, shown, hidden):
    restart(debug=level, cache_dir=None)
    (torch.ones(9, 9).to(device) @ torch.ones(9, 9).to(device)).cpu()
    text = capsys.readouterr().err
    assert re.search(shown, text) and hidden not in text


def test_python_threads_share_the_tape(device):
    weight, results = torch.randn(40, 40), {}
    on_device = weight.to(device)

    def work(number):
        results[number] = [((on_device * (number + n)) @ on_device).cpu() for n in range(25)]

    workers = [threading.Thread(target=work, args=(number,)) for number in range(4)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    for number in range(4):
        assert_same(results[number], [(weight * (number + n)) @ weight for n in range(25)])


def test_another_thread_reads_a_finished_result_without_cutting_the_tape(device):
    finished = torch.ones(3).to(device)
    pending = finished * 2
    with ThreadPoolExecutor() as pool:
        assert pool.submit(finished.tolist).result() == [1, 1, 1]
        assert not gingham.stats().launches
        assert pool.submit(pending.tolist).result() == [2, 2, 2]
