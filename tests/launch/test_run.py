import gzip
import re
import struct
import textwrap

import pytest
import torch
from support import ROOT, run_gingham, run_python

EXAMPLE = ROOT / "examples" / "mnist.py"


@pytest.fixture
def script(tmp_path):
    def write(code):
        path = tmp_path / "my script.py"
        path.write_text(textwrap.dedent(code))
        return path

    return write


@pytest.mark.parametrize("kind", ["gingham", "cpu"])
def test_every_way_of_naming_a_gpu_reaches_the_chosen_device(script, device_id, kind):
    device_id = "cpu" if kind == "cpu" else device_id
    path = script("""
        import io, sys, torch
        assert torch.cuda.is_available() and torch.backends.mps.is_available()
        assert torch.cuda.device_count() == 1 and torch.cuda.get_device_name(0)
        torch.cuda.set_device(0)
        torch.cuda.manual_seed_all(1)
        x, file = torch.ones(3), io.BytesIO()
        torch.save(x, file)
        with torch.device("cuda"):
            implicit = torch.zeros(2)
        accelerator = torch.accelerator.current_accelerator() or "cpu"
        generator = torch.Generator(device="cuda").manual_seed(1)
        tensors = [
            x.to("cuda"), x.to("cuda:0", torch.float64), x.to(device=torch.device("mps")), x.to(0),
            x.cuda(), x.cuda(0, non_blocking=True), x.to(accelerator), implicit,
            torch.tensor([1], device="cuda"), torch.arange(3, device="mps"),
            torch.rand(3, device="cuda", generator=generator), x.new_ones(2, device="cuda"),
            torch.zeros_like(x, device="cuda"), torch.nn.Linear(2, 2, device="cuda").weight,
            torch.nn.Linear(2, 2).to("cuda").weight, torch.nn.Linear(2, 2).cuda().weight,
            torch.load(io.BytesIO(file.getvalue()), map_location="cuda"),
        ]
        assert {tensor.device.type for tensor in tensors} == {sys.argv[1]}
        assert x.to("cpu").is_cpu and torch.ones(1).is_cpu and x.to(torch.int8).is_cpu
        assert isinstance(generator, torch.Generator)

        weight = torch.ones(2, 2, device="cuda", requires_grad=True)
        optimizer, scaler = torch.optim.SGD([weight], 1), torch.amp.GradScaler()
        with torch.autocast("cuda"):
            loss = (weight * 2).sum()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        torch.cuda.synchronize(), torch.mps.synchronize(), torch.cuda.empty_cache()
        assert weight.sum().item() == -4 and torch.cuda.max_memory_allocated() >= 0

        # PyTorch 2.16 has dropped it.
        @getattr(torch.jit, "script", lambda function: function)
        def scripted(n: int):
            return torch.ones(n) + torch.zeros_like(torch.arange(n))

        assert scripted(3).sum() == 3
    """)
    done = run_gingham("run", "--device", device_id, path, kind)
    assert f"running on {device_id}" in done.stderr


def test_it_behaves_as_python_does(script, tmp_path):
    (tmp_path / "neighbour.py").write_text("NAME = 'found'")
    path = script("""
        import sys, neighbour
        print(__name__, sys.argv[1:], neighbour.NAME)
        sys.exit(7)
    """)
    arguments = ("--device", "x y", "--help", "--", "-h")
    ours, stock = (run(path, *arguments, check=False) for run in (run_python, run_gingham_run))
    assert (ours.returncode, ours.stdout) == (stock.returncode, stock.stdout)
    assert ours.returncode == 7


def run_gingham_run(*arguments, **options):
    return run_gingham("run", *arguments, **options)


def test_a_traceback_starts_at_the_script(script):
    done = run_gingham_run(script("1 / 0"), check=False)
    assert done.returncode == 1
    assert re.findall(r'File ".*[/\\](.*)"', done.stderr) == ["my script.py"]


def test_an_error_that_the_script_never_read_is_still_reported(script):
    path = script("import torch; torch.ones(3, device='cuda')[torch.tensor([5])]")
    done = run_gingham_run(path, check=False)
    assert done.returncode == 1 and "index 5 is out of bounds" in done.stderr


def test_the_example_learns_real_digits_with_no_fallback():
    assert "gingham" not in EXAMPLE.read_text().lower()
    done = run_gingham_run(EXAMPLE, GINGHAM_DEBUG="1")
    assert float(re.findall(r"accuracy ([\d.]+)%", done.stdout)[-1]) > 95
    assert "cut after" in done.stderr and "fallback" not in done.stderr


def test_the_example_reads_idx_files_and_names_a_bad_one(tmp_path):
    def idx(*shape):
        values = torch.randint(10, shape, dtype=torch.uint8).numpy().tobytes()
        return struct.pack(f">{1 + len(shape)}I", 0x800 + len(shape), *shape) + values

    (tmp_path / "train-images-idx3-ubyte.gz").write_bytes(gzip.compress(idx(9, 28, 28)))
    (tmp_path / "train-labels-idx1-ubyte").write_bytes(idx(9))
    (tmp_path / "T10K-images.idx3-ubyte").write_bytes(idx(4, 28, 28))
    command = (EXAMPLE, "--data", tmp_path, "--epochs", "1")
    assert "has no t10k-labels-idx1-ubyte" in run_python(*command, check=False).stderr
    (tmp_path / "t10k-labels-idx1-ubyte").write_bytes(idx(4)[:-1])
    assert "t10k-labels-idx1-ubyte is damaged" in run_python(*command, check=False).stderr
    (tmp_path / "t10k-labels-idx1-ubyte").write_bytes(idx(4))
    assert "training on 9 digits, testing on 4" in run_python(*command).stdout
