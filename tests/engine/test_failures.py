"""A failed step damages nothing, and no misuse takes the process down."""

import copy
import signal

import pytest
import torch
import torch.nn.functional as F
from support import assert_same, run_code, running_engine
from torch import nn

import gingham
from gingham.runtime.program import Program

GOOD, BAD = [0, 1, 2, 1], [0, 1, 12, 1]


def train(model, optimizer, labels):
    where = model[0].weight.device
    optimizer.zero_grad()
    images = torch.linspace(-1, 1, 20).view(4, 5).to(where)
    loss = F.cross_entropy(model(images), torch.tensor(labels).to(where))
    loss.backward()
    optimizer.step()
    return loss.item()


def make_model():
    return nn.Sequential(nn.Linear(5, 16), nn.Tanh(), nn.Linear(16, 3))


def snapshot(model):
    return [weight.detach().cpu().clone() for weight in model.parameters()]


@pytest.mark.parametrize("good_steps", [0, 2])
def test_a_bad_label_raises_and_training_goes_on_as_in_stock_pytorch(device, good_steps):
    initial, results = make_model(), []
    for where in (device, "cpu"):
        model = copy.deepcopy(initial).to(where)
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=0.1)
        for _ in range(good_steps):
            train(model, optimizer, GOOD)
        before = snapshot(model)
        with pytest.raises(IndexError, match="Target 12 is out of bounds"):
            train(model, optimizer, BAD)
        assert all(map(torch.equal, before, snapshot(model)))
        for _ in range(2):
            train(model, optimizer, GOOD)
        results.append(snapshot(model))
    assert_same(*results)


@pytest.mark.parametrize("make", [torch.optim.Adam, torch.optim.AdamW, torch.optim.Adadelta])
def test_a_bad_first_step_leaves_a_usable_optimizer(device, make):
    model = make_model().to(device)
    optimizer, before = make(model.parameters(), lr=0.05), snapshot(model)
    with pytest.raises(IndexError):
        train(model, optimizer, [0, -1, 0, 0])
    assert all(map(torch.equal, before, snapshot(model)))
    losses = [train(model, optimizer, GOOD) for _ in range(5)]
    assert losses[-1] < losses[0]


def test_running_out_of_memory_raises_and_the_device_lives_on(device):
    x = torch.ones(5).to(device)
    with pytest.raises(torch.OutOfMemoryError, match="MiB"):
        torch.ones(1 << 55, device=device)[:3].cpu()
    assert (x + 1).sum().item() == 10


@pytest.mark.parametrize(
    "misuse",
    [
        lambda x: x + x[:, :3],
        lambda x: x @ x,
        lambda x: x.long() @ x.t(),
        lambda x: x.long().add_(0.5),
        lambda x: x[0].add_(x),
        lambda x: x.sum(2),
        lambda x: x[:1].expand(3, 4).add_(1),
        lambda x: x.view(-1)[1:].add_(x.view(-1)[:-1]),
        lambda x: F.conv2d(x[None, None], x.new_ones(2, 3, 2, 2)),
        lambda x: F.max_pool2d(x[None], 5),
        lambda x: F.cross_entropy(x, x[0].long()),
        lambda x: F.linear(x, x.t()),
        lambda x: x.new_empty(-1),
        lambda x: x.as_strided((9, 9), (9, 1)),
        lambda x: x.byte().fill_(300),
        pytest.param(
            lambda x: x.byte().clamp(max=300),
            marks=pytest.mark.skipif(torch.__version__ >= "2.15", reason="it is now allowed"),
        ),
        lambda x: x.masked_fill(x > 0, 1e300),
    ],
)
def test_bad_arguments_raise_what_pytorch_raises(device, misuse):
    with pytest.raises((RuntimeError, IndexError, ValueError)) as stock:
        misuse(torch.ones(3, 4))
    with pytest.raises(stock.type):
        misuse(torch.ones(3, 4).to(device))
    assert not gingham.stats().fallbacks


def test_other_devices_are_refused(device):
    x = torch.ones(3).to(device)
    for mix in (torch.add, torch.atan2, lambda a, b: b.add_(a), lambda a, b: torch.cat([a, b])):
        with pytest.raises(RuntimeError, match="same device"):
            mix(x, torch.ones(3))
    for elsewhere in (lambda: torch.ones(3, device="gingham:1"), lambda: x.to("gingham:1")):
        with pytest.raises(RuntimeError, match="there is no gingham:1"):
            elsewhere()
    assert (x * torch.tensor(2.0)).tolist() == [2, 2, 2]


def interrupt(*_):
    signal.raise_signal(signal.SIGINT)


@pytest.mark.parametrize("moment", ["forward", "backward", "update", "launch"])
@pytest.mark.compiled
def test_ctrl_c_leaves_the_weights_alone_or_lets_the_step_end(device, monkeypatch, moment):
    model = make_model()
    reference, model = copy.deepcopy(model), model.to(device)
    before = snapshot(model)
    train(reference, torch.optim.SGD(reference.parameters(), 0.1), GOOD)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, foreach=False)

    def after_interrupting(owner, name):
        stock = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, **k: (stock(*a, **k), interrupt())[0])

    if moment == "forward":
        model[1].register_forward_hook(interrupt)
    elif moment == "backward":
        model[2].weight.register_hook(interrupt)
    elif moment == "update":
        after_interrupting(torch.Tensor, "add_")
    else:
        after_interrupting(Program, "run")
    with pytest.raises(KeyboardInterrupt):
        train(model, optimizer, GOOD)
    monkeypatch.undo()
    assert_same(
        snapshot(model), before if moment in ("forward", "backward") else snapshot(reference)
    )


def test_ctrl_c_still_works_after_an_optimizer_raised(device):
    with pytest.raises(ZeroDivisionError):
        torch.optim.SGD(make_model().parameters()).step(lambda: 1 / 0)
    with pytest.raises(KeyboardInterrupt):
        interrupt()


def test_a_scripts_own_handler_is_called_once(device):
    calls, model = [], make_model().to(device)
    signal.signal(signal.SIGINT, lambda number, frame: calls.append(number))
    model[2].weight.register_hook(interrupt)
    train(model, torch.optim.SGD(model.parameters()), GOOD)
    assert calls == [signal.SIGINT]


@pytest.mark.compiled
def test_handlers_look_unwrapped_and_can_use_autograd(device):
    tracked, model = [], make_model().to(device)

    def handler(*_):
        tracked.append((model[0].weight * 2).requires_grad)

    assert signal.signal(signal.SIGINT, handler) is signal.default_int_handler
    assert signal.getsignal(signal.SIGINT) is handler
    signals = [signal.SIGINT]
    running_engine().tape.observer = lambda entry: signals and signal.raise_signal(signals.pop())
    model[0].weight.exp()
    assert tracked == [True]


def test_a_signal_is_let_in_between_the_closures_of_one_step(device):
    x, calls = torch.ones(3, device=device, requires_grad=True), []

    def closure():
        calls.append(interrupt())
        (loss := x.exp().sum()).backward()
        return loss

    with pytest.raises(KeyboardInterrupt):
        torch.optim.LBFGS([x]).step(closure)
    assert len(calls) == 1


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM"])
def test_a_storm_of_real_signals_never_splits_a_step(name):
    run_code(f"""
        import random, signal, threading, torch, gingham
        from signal import {name} as NUMBER
        signal.signal(NUMBER, signal.default_int_handler if NUMBER == 2 else lambda *_: exit())
        device = gingham.device()
        weights = [torch.zeros(40, 40, device=device, requires_grad=True) for _ in range(6)]
        optimizer = torch.optim.SGD(weights, lr=1, foreach=False)

        def step():
            optimizer.zero_grad()
            sum(weight.sum() for weight in weights).backward()
            optimizer.step()

        step()
        for _ in range(60):
            try:
                threading.Timer(random.uniform(0.001, 0.02), signal.raise_signal, [NUMBER]).start()
                for _ in range(20_000):
                    step()
                raise AssertionError("the interrupt was lost")
            except (KeyboardInterrupt, SystemExit):
                torch.set_grad_enabled(True)
            assert len(set(torch.stack(weights).flatten().tolist())) == 1
    """)


def test_what_crashes_a_bare_python_device_works_or_raises():
    run_code("""
        import copy, io, pickle, pytest, torch, gingham
        torch.ones(2, requires_grad=True).sum().backward()
        device = gingham.device()
        x = torch.arange(6.0, device=device).requires_grad_()

        y = x * 2
        y.register_hook(lambda grad: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            y.sum().backward()
        x.square().sum().backward()
        assert x.grad.tolist() == [0, 2, 4, 6, 8, 10]

        assert copy.deepcopy(x).tolist() == pickle.loads(pickle.dumps(x)).tolist() == x.tolist()
        assert torch.linalg.svdvals(x.diag()).flip(0).tolist() == x.tolist()

        storage = torch.UntypedStorage(8, device="gingham").fill_(3)
        storage[1] = 4
        if torch.__version__ >= "2.12":
            assert storage.resize_(12).nbytes() == 12
        else:
            pytest.raises(gingham.GinghamError, storage.resize_, 12).match("needs PyTorch 2.12")
        assert storage.tolist()[:3] == [3, 4, 3] and storage.new().nbytes() == 0
        assert storage[1:3].tolist() == [4, 3] and repr(storage)
        unsupported = storage.share_memory_, storage.pin_memory, x.detach().__dlpack__, x.to_sparse
        for attempt in unsupported:
            try:
                attempt()
            except (RuntimeError, TypeError, BufferError, ValueError):
                pass

        data = torch.utils.data.TensorDataset(torch.arange(4.0))
        assert len(list(torch.utils.data.DataLoader(data, pin_memory=True, num_workers=1))) == 4
        assert x.to("cpu", non_blocking=True).tolist() == x.tolist()
    """)
