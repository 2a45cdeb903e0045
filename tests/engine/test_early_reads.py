"""A read before `backward` pauses a guessed program. Right or wrong, the guess changes nothing."""

import copy
import gc
import random
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from support import assert_same, computed, running_engine
from torch import nn

import gingham
from gingham.engine.branch_predictor import BranchPredictor
from gingham.runtime import plan_maker
from gingham.runtime.pool import Pool
from gingham.runtime.program import Program
from gingham.settings import read_settings
from gingham.verify.checker import Checker

pytestmark = pytest.mark.compiled


@pytest.fixture
def resumed(monkeypatch):
    """The phase at which each paused run was taken up again."""
    phases, stock = [], Program.finish

    def finish(program, first_phase, *rest):
        phases.extend([first_phase] * bool(first_phase))
        return stock(program, first_phase, *rest)

    monkeypatch.setattr(Program, "finish", finish)
    return phases


def small_model():
    return nn.Sequential(nn.Linear(5, 8, bias=False), nn.BatchNorm1d(8), nn.Linear(8, 3))


class Loop:
    def __init__(self, model, where, shape=(5,)):
        self.model, self.where, self.shape = copy.deepcopy(model).to(where), where, shape
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.1)
        self.generator = torch.Generator().manual_seed(3)
        self.seen = []

    def forward(self, size=6, label=0):
        self.inputs = torch.randn(size, *self.shape, generator=self.generator).to(self.where)
        labels = torch.randint(3, (size,), generator=self.generator)
        labels[0] = label
        self.labels, self.scores = labels.to(self.where), self.model(self.inputs)
        self.loss = F.cross_entropy(self.scores, self.labels)

    def read(self, tensor):
        self.seen.append(tensor.detach().to("cpu", copy=True))

    def update(self):
        self.loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def steps(self, count, between=lambda loop: None, size=6):
        for _ in range(count):
            self.forward(size)
            self.seen.append(torch.tensor(self.loss.item()))
            between(self)
            self.update()


def compare(device, script, model=None, **options):
    model, results = model or small_model(), []
    for where in (device, "cpu"):
        script(loop := Loop(model, where, **options))
        results.append((loop.seen, loop.model.state_dict()))
    assert_same(*results)


@pytest.mark.parametrize("fusion", [True, False])
def test_from_the_third_step_on_a_step_is_one_program(device, restart, resumed, fusion):
    restart(fusion=fusion)

    def script(loop):
        loop.steps(2)
        plans = gingham.stats().plans
        loop.steps(4)
        assert gingham.stats().plans == plans

    compare(device, script)
    assert resumed == [1] * 4


def test_a_convolutional_network_and_a_last_shorter_batch(device, resumed):
    def script(loop):
        for _ in range(3):
            loop.steps(3)
            loop.steps(1, size=4)

    layers = nn.Conv2d(1, 4, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(16, 3)
    compare(device, script, nn.Sequential(*layers), shape=(1, 6, 6))
    assert len(resumed) == 7 + 1


def test_several_reads_with_changes_between_them(device, resumed):
    def between(loop):
        loop.read(loop.scores.t()[1:])
        loop.read(loop.model[1].running_mean)
        loop.read(loop.labels)
        loop.loss /= len(loop.seen)
        loop.read(loop.loss)
        assert not loop.loss.isnan()
        loop.loss = loop.loss * torch.tensor([len(loop.seen) / 2]).to(loop.where).sum()

    compare(device, lambda loop: loop.steps(5, between))
    assert resumed == [3] * 3


def test_a_storage_that_is_written_in_part_on_both_sides_of_the_read(device, resumed):
    def script(loop):
        bank = torch.zeros(4, 3).to(loop.where)
        for _ in range(5):
            bank[0] += 1
            loop.forward()
            bank[1] += loop.scores.detach()[0]
            loop.read(bank)
            bank[2] += bank[1]
            loop.update()
        # The guess is dropped, so a write that had landed would be made twice.
        bank[0] += 1
        loop.forward()
        bank[1] += loop.scores.detach()[0]
        loop.read(bank)
        loop.read(bank * 2)

    compare(device, script)
    assert len(resumed) == 3


def in_another_thread(loop):
    with ThreadPoolExecutor(1) as pool:
        for tensor in (loop.model[0].weight, loop.loss, loop.scores):
            pool.submit(loop.read, tensor).result()


def fall_back(loop):
    loop.read(torch.linalg.svdvals(loop.inputs))
    loop.read(torch.linalg.svdvals(loop.scores.detach()))


SURPRISES = {
    "another read": lambda loop: loop.read(loop.scores),
    "another op": lambda loop: loop.loss.mul_(3),
    "another program": lambda loop: loop.read(torch.ones(99, 99, device=loop.where).cumsum(0)),
    "an upload": lambda loop: loop.model[2].bias.data.copy_(torch.ones(3)),
    "a changed weight": lambda loop: loop.model[2].weight.data.mul_(2),
    "a fallback": fall_back,
    "an emptied cache": lambda loop: torch.gingham.empty_cache(),
    "another thread": in_another_thread,
    "no backward pass": lambda loop: loop.forward(),
}


@pytest.mark.parametrize("surprise", SURPRISES)
def test_a_wrong_guess_changes_nothing_and_guessing_starts_again(device, resumed, surprise):
    def script(loop):
        loop.steps(3)
        loop.steps(1, SURPRISES[surprise])
        loop.steps(5)

    compare(device, script)
    assert 3 <= len(resumed) <= 5


def test_the_cycle_of_gradient_accumulation_is_learnt(device, resumed):
    def script(loop):
        for batch in range(32):
            if batch == 24 and loop.where == device:
                resumed.clear()
            loop.forward()
            loop.read(loop.loss)
            loop.update() if batch % 4 == 3 else loop.loss.backward()

    compare(device, script)
    assert len(resumed) == 8


def test_steps_that_follow_no_pattern_are_seldom_guessed_at():
    choices, predictor, wrong = random.Random(0), BranchPredictor("a"), 0
    for step in choices.choices("ab", k=2000):
        if guess := predictor.trusted_guess:
            predictor.reward() if guess == step else predictor.penalize()
            wrong += guess != step
        predictor.observe(step)
    assert wrong < 10


def test_the_gradient_has_the_dropout_mask_that_was_read(device, resumed):
    weight, masks = torch.ones(64).to(device).requires_grad_(), set()
    for _ in range(5):
        weight.grad = None
        dropped = F.dropout(weight).square()
        seen = dropped.tolist()
        dropped.sum().backward()
        assert (weight.grad / 2).tolist() == seen
        masks.add(tuple(seen))
    assert len(masks) == 5 and len(resumed) == 3


def test_a_bad_label_raises_at_the_read(device, resumed):
    def script(loop):
        loop.steps(3)
        with pytest.raises(IndexError, match="Target 7 is out of bounds"):
            loop.forward(label=7)
            loop.loss.item()
        loop.steps(2)

    compare(device, script)
    assert len(resumed) == 3


def test_a_bad_index_after_the_read_leaves_the_weights_alone(device, resumed):
    def penalty_at(place):
        def between(loop):
            index = computed(torch.tensor([place]), loop.where)
            loop.loss = loop.loss + loop.scores.index_select(0, index).sum()

        return between

    def script(loop):
        loop.steps(3, penalty_at(1))
        with pytest.raises(IndexError):
            loop.steps(1, penalty_at(60))
        loop.optimizer.zero_grad()
        loop.steps(2, penalty_at(2))

    compare(device, script)
    assert len(resumed) == 4


def test_ctrl_c_during_the_first_phase(device, resumed, monkeypatch):
    stock = Program.advance

    def interrupted(*arguments):
        signal.raise_signal(signal.SIGINT)
        return stock(*arguments)

    def script(loop):
        loop.steps(3)
        loop.forward()
        if loop.where == device:
            with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
                patch.setattr(Program, "advance", interrupted)
                loop.loss.item()
        loop.read(loop.loss)
        loop.update()

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        compare(device, script)
    finally:
        signal.signal(signal.SIGINT, before)
    assert len(resumed) == 2


def test_with_no_memory_for_the_whole_step_it_is_cut(device, resumed, monkeypatch):
    def refuse_once(pool, sizes):
        monkeypatch.setattr(Pool, "arenas", stock)
        raise torch.OutOfMemoryError

    def script(loop):
        loop.steps(3)
        if loop.where == device:
            monkeypatch.setattr(Pool, "arenas", refuse_once)
        loop.steps(1)

    stock = Pool.arenas
    compare(device, script)
    assert len(resumed) == 1


def test_the_checker_replays_the_whole_step(device, resumed):
    engine = running_engine()
    engine.checker = Checker(engine, read_settings())
    Loop(nn.Linear(5, 3), device).steps(4)
    assert engine.checker.finding().agrees and len(resumed) == 2


# A target that is tuned stores no plan, since another process may have more time to tune.
@pytest.mark.target("llvm")
def test_a_plan_with_a_pause_is_read_back_from_disk(device, restart, resumed, monkeypatch):
    monkeypatch.setattr(plan_maker, "LEAST_STORED_OPS", 1)
    Loop(small_model(), device).steps(2)
    restart()
    monkeypatch.delattr(plan_maker, "fuse_graph")
    compare(device, lambda loop: loop.steps(4))
    assert len(resumed) == 2


def test_the_history_keeps_no_memory(device):
    loop = Loop(small_model(), device)
    loop.steps(3)
    for _ in range(3):
        loop.forward()
        loop.read(loop.loss)
    loop.read(loop.scores)
    del loop
    gc.collect()
    assert running_engine().pool.in_use == 0


def test_a_storage_seen_as_another_type_after_the_read(device, resumed):
    def between(loop):
        loop.read(loop.inputs.view(torch.int32) >> 23)

    compare(device, lambda loop: loop.steps(4, between))
    assert not resumed
