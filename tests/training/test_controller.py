"""A run measures itself: its rate, its way back from a slip, its end, and its result."""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from fewstep.errors import FewStepError
from fewstep.samplers.noise import Stream, Streams
from fewstep.samplers.schedule import per_row
from fewstep.training.config_file import build_config
from fewstep.training.contract import Batch
from fewstep.training.gauge import build_gauge
from fewstep.training.objectives import build_objective
from fewstep.training.optimizers import Ema
from fewstep.training.pilot import SEARCH_UPDATES
from fewstep.training.trainer import Trainer
from gaussians import CONDITIONAL, Gaussians

CPU = torch.device("cpu")


class Student(Gaussians):
    """Adds a small network's output to the teacher's. The `sensitivity` of its weights decides its best rate."""

    def __init__(self, sensitivity):
        super().__init__()
        self.sensitivity, self.features_of = sensitivity, Stream(0).normal((3, 32), CPU)
        self.weight = torch.nn.Parameter(torch.zeros(32, 1))

    def velocity(self, role, x, level, conditions, guidance=None, jump=None):
        velocity = super().velocity("teacher", x, level, conditions)
        if role != "student":
            return velocity
        inputs = torch.stack(torch.broadcast_tensors(x, per_row(level, x), per_row(jump, x)), -1)
        return velocity + self.sensitivity * ((inputs @ self.features_of).sin() @ self.weight)[..., 0]


def trainer_for(sensitivity=3, may_stop=False, **settings):
    keys = {"model": "m", "output": "o", "method": "shortcut", "for_steps": 1, "perceptual": 0, "dmd": 0, "steps": 100}
    config, net = build_config(keys | {"teacher_steps": 8, "rollout_reuse": 50} | settings), Student(sensitivity)
    batch, student = Batch([CONDITIONAL] * 8, (8, 1, 4, 4), None), {"weight": net.weight}
    objective = build_objective(net, config.objective, lambda _: batch, Streams(0), config.guidance, nullcontext)
    parts = Ema(student, config.ema), config, SimpleNamespace(images=8), torch.float32, lambda: None
    return Trainer(objective, student, *parts, build_gauge(net, config, batch), may_stop)


def run(trainer, until=None):
    while not trainer.is_finished and trainer.step != until:
        trainer.update()
    return trainer


def distance_of_result(trainer):
    with trainer.result():
        found, wanted = trainer.pilot.gauge.read(trainer.corrections)
    return (found - wanted).abs().mean().item()


def ruin(trainer):
    trainer.networks["student"]["weight"].data += 5


def test_the_rate_follows_the_model_and_not_the_first_guess():
    rates = []
    for sensitivity, first in ((10, 2e-4), (10, 1e-2), (100, 2e-4)):
        trainer = trainer_for(sensitivity)
        trainer.pilot.course.rate = first
        rates.append(sensitivity * run(trainer, SEARCH_UPDATES).pilot.rate)
        assert distance_of_result(run(trainer)) < 0.4 * trainer.pilot.course.first
    assert max(rates) < 2.5 * min(rates)


def test_a_rate_that_is_set_rules():
    assert run(trainer_for(lr=1e-5), 30).pilot.rate_at(30) == 1e-5


def test_a_slip_goes_back_to_good_weights_at_half_the_rate():
    trainer = run(trainer_for(steps=140), 40)
    good, rate = distance_of_result(trainer), trainer.pilot.rate
    ruin(trainer)
    assert distance_of_result(run(trainer, 79)) == good
    assert run(trainer, 80).pilot.rate == rate / 2
    assert distance_of_result(run(trainer)) < good
    assert "rate was lowered" in trainer.remark


def test_a_set_rate_that_ruins_the_run_stops_it_at_good_weights():
    trainer = run(trainer_for(lr=1e-3), 16)
    good = trainer.networks["student"]["weight"].detach().clone()
    ruin(trainer)
    with pytest.raises(FewStepError, match=r"those of step 16\. Run again with an lr below 0\.00025, or without"):
        run(trainer)
    assert torch.equal(trainer.state_dict()["student/weight"], good)


@pytest.mark.parametrize(("step", "said"), [(1, "no better than its start"), (24, "that of step 24")])
def test_a_run_that_ends_worse_returns_its_good_weights_and_says_so(step, said):
    trainer = run(trainer_for(lr=1e-3, steps=step + 2), step)
    good = distance_of_result(trainer)
    ruin(trainer)
    assert distance_of_result(run(trainer)) == good <= trainer.pilot.course.first + 1e-6
    assert said in trainer.remark


def test_a_run_that_gains_nothing_stops_early_unless_its_length_was_set():
    def stalled(may_stop):
        trainer = trainer_for(0, may_stop, lr=1e-3)
        trainer.optimizers.pop("corrections.0")
        return run(trainer)

    assert stalled(False).step == 100
    assert "stopped at step 90" in stalled(True).remark


@pytest.mark.parametrize("stop", [6, 50, 70])
def test_a_resumed_run_steers_as_an_unbroken_one(stop):
    def go_on(trainer, until=None):
        if trainer.step < 44 < (until or 100):
            ruin(run(trainer, 44))
        return run(trainer, until)

    whole, resumed = go_on(trainer_for(ema=0.5)), trainer_for(ema=0.5)
    resumed.load_state_dict(go_on(trainer_for(ema=0.5), stop).state_dict())
    torch.testing.assert_close(go_on(resumed).state_dict(), whole.state_dict(), rtol=0, atol=0)
    assert whole.pilot.course.returns
