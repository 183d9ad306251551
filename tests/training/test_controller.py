"""A run steers itself by its held-out pictures: its rate, its rounds, its way back from a slip, and its result."""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from fewstep.errors import FewStepError
from fewstep.samplers.noise import Stream, Streams
from fewstep.samplers.schedule import per_row
from fewstep.training import controller
from fewstep.training.config_file import build_config
from fewstep.training.contract import Batch
from fewstep.training.controller import Controller
from fewstep.training.objectives import build_objective
from fewstep.training.optimizers import Ema
from fewstep.training.rounds import round_end
from fewstep.training.trainer import Trainer
from fewstep.training.validation import Validation, build_validation
from gaussians import CONDITIONAL, Gaussians

CPU = torch.device("cpu")
KEYS = {"model": "m", "output": "o", "method": "shortcut", "for_steps": 1, "perceptual": 0, "dmd": 0, "steps": 160}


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
    config = build_config(KEYS | {"teacher_steps": 8, "rollout_reuse": 50, "batch_size": 4} | settings)
    net, batch = Student(sensitivity), Batch([CONDITIONAL] * 16, (16, 1, 4, 4), None)
    student, given = {"weight": net.weight}, (Streams(0), config.guidance, nullcontext, {}, config.steps)
    objective = build_objective(net, config.objective, lambda _: batch, *given)
    parts = Ema(student, config.ema), config, SimpleNamespace(images=16), torch.float32
    return Trainer(objective, student, *parts, build_validation(net, config, lambda _: batch, 1, {}), may_stop)


def run(trainer, until=None):
    while not trainer.is_finished and trainer.step != until:
        trainer.update()
    return trainer


def distance_of_result(trainer):
    with trainer.result():
        return trainer.controller.validation.run(trainer.corrections)[0].mean().item()


def ruin(trainer):
    trainer.networks["student"]["weight"].data += 5


def steered(distance_at, measures_goal=True, **settings):
    """A controller after a whole run whose readings are made up from the step and the rate."""
    steering = Controller(build_config(KEYS | settings), Validation(None, measures_goal), may_stop=True)
    steering.set_baseline(torch.full((16,), 0.3), 1)
    step = 0
    while not steering.is_finished:
        if steering.is_due(step := step + 1):
            steering.decide(torch.full((16,), distance_at(step, steering.rate)), step)
    return steering


def test_rounds_double_and_leave_no_short_remainder():
    def ends(steps):
        return sorted({round_end(step, steps) for step in range(steps)})

    assert [ends(steps) for steps in (5, 200, 700, 1280)] == [[5], [200], [160, 320, 700], [160, 320, 640, 1280]]


@pytest.mark.parametrize("best", [1e-6, 1.1e-4, 3.3e-4, 1e-3, 3e-3, 1])
def test_the_search_finds_the_best_rate_within_its_bounds(best):
    steering = steered(lambda _, rate: 0.05 + 0.02 * abs(torch.tensor(rate / best).log().item()))
    assert steering.rate == pytest.approx(min(max(best, 3e-3 / 81), 3e-3), rel=0.05)


def test_rounding_noise_in_the_readings_leaves_the_rate_alone():
    for seed in range(20):
        stream = Stream(seed)
        steering = steered(lambda *_, stream=stream: stream.uniform(1, 0.196, 0.204).item())
        assert steering.rate == controller.DEFAULT_RATE


def test_the_rate_follows_the_model_and_ends_near_the_best_of_a_sweep():
    for sensitivity, rates in ((3, (5e-4, 4e-3, 1e-2)), (300, (2e-5, 1e-4, 5e-4))):
        best = min(distance_of_result(run(trainer_for(sensitivity, lr=lr))) for lr in rates)
        found = run(trainer_for(sensitivity))
        assert distance_of_result(found) < best + 0.05 * found.controller.state.baseline
        assert (found.controller.rate < controller.DEFAULT_RATE) == (sensitivity == 300)


def test_a_rate_that_is_set_rules():
    assert run(trainer_for(lr=1e-5), 30).controller.rate_at(30) == 1e-5


def test_trained_weights_are_kept_with_a_remark_when_they_are_a_little_worse():
    level = steered(lambda *_: 0.309)
    assert level.state.kept_step == 160 and "further from the teacher's than they were at its start" in level.remark()
    drifting = steered(lambda step, _: 0.2 + 0.18 * step / 160, measures_goal=False, lr=1e-3)
    assert drifting.state.kept_step == 160 and "further from the teacher's" in drifting.remark()


def test_a_run_goes_on_while_a_doubling_gains_and_ends_when_one_does_not():
    def until(last):
        return steered(lambda step, _: 0.2 * (160 / min(step, last)) ** 0.2, steps=1280, lr=1e-3)

    assert [until(last).state.last_round_end for last in (160, 320, 1280)] == [320, 640, 1280]
    assert "more training will not help" in until(160).remark()
    assert until(1280).remark() is None


def test_a_teacher_that_cannot_be_learnt_ends_after_one_round_unless_the_length_was_set():
    def stalled(may_stop):
        trainer = trainer_for(0, may_stop, steps=320)
        trainer.optimizers.pop("corrections.0")
        return run(trainer)

    assert stalled(False).step == 320
    assert (early := stalled(True)).step == 160 and "will not help" in early.remark


def test_a_slip_goes_back_to_good_weights_at_half_the_rate():
    trainer = run(trainer_for(steps=200), 80)
    good, rate = distance_of_result(trainer), trainer.controller.rate
    ruin(trainer)
    assert distance_of_result(run(trainer, 119)) == good
    assert run(trainer, 120).controller.rate == rate / 2
    assert distance_of_result(run(trainer)) < good
    assert "rate was lowered" in trainer.remark


def test_a_set_rate_that_ruins_the_run_stops_it_at_good_weights():
    trainer = run(trainer_for(lr=1e-3), 12)
    good = trainer.networks["student"]["weight"].detach().clone()
    ruin(trainer)
    with pytest.raises(FewStepError, match=r"those of step 12\. Run again with an lr below 0\.00025, or without"):
        run(trainer)
    assert torch.equal(trainer.state_dict()["student/weight"], good)


@pytest.mark.parametrize(("step", "said"), [(1, "no better than its start"), (24, "that of step 24")])
def test_a_run_that_ends_worse_returns_its_good_weights_and_goes_on_from_them(step, said):
    trainer = run(trainer_for(lr=1e-3, steps=step + 2), step)
    good = distance_of_result(trainer)
    ruin(trainer)
    assert distance_of_result(run(trainer)) == good <= trainer.controller.state.baseline + 1e-6
    assert said in trainer.remark
    assert trainer.state_dict()["student/weight"].abs().max() < 1


@pytest.mark.parametrize("stop", [6, 24, 90, 160, 170])
def test_a_resumed_run_steers_as_an_unbroken_one(stop):
    def go_on(trainer, until=None):
        if trainer.step < 84 < (until or 240):
            ruin(run(trainer, 84))
        return run(trainer, until)

    whole, resumed = go_on(trainer_for(ema=0.5, steps=240)), trainer_for(ema=0.5, steps=240)
    resumed.load_state_dict(go_on(trainer_for(ema=0.5, steps=240), stop).state_dict())
    torch.testing.assert_close(go_on(resumed).state_dict(), whole.state_dict(), rtol=0, atol=0)
    assert whole.controller.state.rollbacks
