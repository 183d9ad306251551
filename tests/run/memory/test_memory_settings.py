"""How an update is split, scaled and fitted to a card changes its memory, and not what it learns."""

import math

import pytest
import torch
from fewstep.errors import FewStepError
from fewstep.host.network import card
from fewstep.run.memory.settings import OFFLOAD_STEP, Limits, MemorySettings, choose, step_down
from fewstep.training import loss_scale
from fewstep.training.contract import Passes
from fewstep.training.microbatches import SplitDenoiser
from gaussians import EPSILON, Gaussians, objective_for
from support import close, jumble

GIB = 2**30
EVERY_TERM = {"method": "flash", "adversarial": 1, "dmd": 1, "batch_size": 4, "teacher_steps": 2}


@pytest.mark.parametrize(
    "settings",
    [
        {"method": "shortcut", "adversarial": 1, "dmd": 1},
        {"method": "flash", "adversarial": 1, "dmd": 1, "saturation": 1},
        {"preset": "flash_sdxl"},
        {"preset": "shortcut_paper", "saturation": 1},
        {"method": "flow"},
    ],
)
def test_no_split_or_loss_scale_changes_a_loss_or_a_gradient(settings):
    def result(passes):
        torch.manual_seed(0)
        net = Gaussians(schedule=EPSILON)
        net.offsets["critic"].data += 0.1
        objective = objective_for(SplitDenoiser(net, passes.images), 12, guidance=[1, 3], **settings)
        losses = objective.backward(5, 0.9, passes)
        others = [weight for network in objective.auxiliary_networks().values() for weight in network.weights.values()]
        return {name: float(loss) for name, loss in losses.items()}, [
            weight.grad / passes.loss_scale for weight in (net.offsets["student"], *others)
        ]

    losses, gradients = result(Passes())
    for passes in (Passes(1), Passes(5, loss_scale=1024)):
        split_losses, split_gradients = result(passes)
        assert split_losses == pytest.approx(losses, rel=1e-4)
        assert all(close(found, wanted, 1e-3) for found, wanted in zip(split_gradients, gradients, strict=True))


def test_only_the_product_of_batch_size_and_accumulation_decides_an_update(make_training):
    results = []
    for batch_size, accumulation in ((4, 1), (1, 4)):
        settings = EVERY_TERM | {"batch_size": batch_size, "accumulation": accumulation, "rollout_reuse": 1}
        jumble(training := make_training("sd3", **settings))
        results.append([training.trainer.descend() for _ in range(2)])
    assert any("critic" in losses for losses in results[0])
    assert all(split == pytest.approx(whole, rel=2e-3) for whole, split in zip(*results, strict=True))


def test_one_teacher_call_serves_every_pass_of_an_update():
    net = Gaussians()
    objective = objective_for(SplitDenoiser(net, 8), 4, method="flash", guidance=3, dmd=0, rollout_reuse=4, steps=8)
    for step in range(8):
        objective.backward(step, 0, Passes(1))
    # Two rollouts of 32 midpoint steps, each with CFG on all four images at once.
    assert (net.calls["student"], net.calls["teacher"], net.rows["teacher"]) == (32, 2 * 64, 2 * 64 * 8)


def test_fp16_makes_an_update_again_when_it_overflows_and_saves_its_scale(make_training, monkeypatch):
    monkeypatch.setattr(loss_scale, "FIRST", 2.0**24)
    results = {}
    for precision in ("fp32", "fp16"):
        jumble(training := make_training("sd3", **EVERY_TERM, targets="paper", precision=precision))
        trainer = training.trainer
        assert trainer.descend()
        results[precision] = trainer.gradients
    assert trainer.step == 1 < trainer.loss_scale.value < 2.0**24
    assert all(close(results["fp16"][name], wanted, 0.05) for name, wanted in results["fp32"].items())
    resumed = make_training("sd3", **EVERY_TERM, targets="paper", precision="fp16").trainer
    resumed.load_state_dict(trainer.state_dict())
    assert resumed.loss_scale.value == trainer.loss_scale.value


def test_a_loss_that_is_not_finite_is_no_overflow(make_training):
    trainer = make_training("sd3", precision="fp16", perceptual=0).trainer
    next(iter(trainer.networks["student"].values())).data.fill_(math.nan)
    assert trainer.descend() == trainer.descend() == {}
    assert trainer.loss_scale.value == loss_scale.FIRST
    with pytest.raises(FewStepError, match="NaN or infinite"):
        trainer.descend()


def starve(training, fits, monkeypatch):
    """The model runs, and then has no memory left, unless `fits` the rows of its call."""
    velocity = training.net.velocity

    def starved(role, x, *more):
        result = velocity(role, x, *more)
        if not fits(len(x)):
            raise torch.OutOfMemoryError("CUDA out of memory")
        return result

    monkeypatch.setattr(training.net, "velocity", starved)


def test_a_lack_of_memory_steps_down_and_makes_the_same_update(make_training, monkeypatch, caplog):
    roomy, starved = (make_training("sd3", **EVERY_TERM, targets="paper", guidance=1) for _ in range(2))
    for training in (roomy, starved):
        training.trainer.load_state_dict(roomy.trainer.state_dict())
    starve(starved, lambda rows: rows == 1 or not torch.is_grad_enabled(), monkeypatch)
    assert starved.trainer.descend() == pytest.approx(roomy.trainer.descend(), rel=1e-3)
    assert (starved.trainer.step, starved.memory.fit.images) == (1, 1)
    assert "Memory ran out in step 1, which is made again with 2 per pass" in caplog.text
    starve(starved, lambda _: False, monkeypatch)
    with pytest.raises(torch.OutOfMemoryError):
        starved.trainer.descend()


def test_the_rehearsal_meets_every_later_term_and_changes_nothing(make_training, monkeypatch):
    settings = {"adversarial": [0, 0, 1, 0], "dmd": [0, 0, 0, 1], "batch_size": 2}
    plain, rehearsed = (make_training("sd3", **settings) for _ in range(2))
    starve(rehearsed, lambda rows: rehearsed.net.roles.active != "critic" or rows == 1, monkeypatch)
    rehearsed.probe.fit_to_card(decodes=True)
    assert rehearsed.memory.fit.images == 1
    assert rehearsed.trainer.descend() == pytest.approx(plain.trainer.descend(), rel=1e-3)
    assert card.peak_bytes(rehearsed.net.device) > 0


def peak_of(fit, blocks=10):
    update = fit.images * (1 if fit.checkpointing else 12)
    return GIB * (1 + blocks * (1 - fit.offload) + max(update, fit.teacher_images / 2))


@pytest.mark.parametrize(
    ("gibibytes", "expected"),
    [
        (80, MemorySettings(4, 4, False, 0)),
        (24, MemorySettings(4, 4, True, 0)),
        (17, MemorySettings(2, 4, True, 0)),
        (12, MemorySettings(1, 2, True, 0.25)),
        (2, MemorySettings(1, 1, True, 1)),
    ],
)
@pytest.mark.parametrize("spills", [True, False], ids=["windows", "linux"])
def test_the_choice_for_a_card(gibibytes, expected, spills):
    def measure(fit):
        return peak_of(fit) if spills or peak_of(fit) <= gibibytes * GIB else math.inf

    assert choose(gibibytes * GIB, measure, Limits(4, 4), 10 * GIB) == expected


def test_the_rehearsal_puts_its_choice_into_force_and_leaves_room_to_decode(make_training, monkeypatch):
    """Every trial is really run. Only the allocator's figures are made up, as a CPU keeps none."""
    training = make_training("sd3", batch_size=4, teacher_steps=2)
    memory, decode = training.memory, training.net.decode
    memory.limits = Limits(4, 4, checkpointing=True)
    monkeypatch.setattr(card, "capacity_and_taken", lambda _: (17 * GIB, 0))
    monkeypatch.setattr(card, "peak_bytes", lambda _: peak_of(memory.fit))

    def hungry_decode(*given):
        if not memory.fit.offload:
            raise torch.OutOfMemoryError
        return decode(*given)

    monkeypatch.setattr(training.net, "decode", hungry_decode)
    for decodes, offload in ((False, 0), (True, OFFLOAD_STEP)):
        training.probe._choose_by_peaks(decodes)
        assert memory.fit == MemorySettings(2, 4, True, offload)
        assert (training.net.blocks.checkpointing, training.net.offloader.share) == (True, offload)


def test_the_choice_heeds_the_user_other_programs_and_the_clock():
    assert choose(80 * GIB, peak_of, Limits(4, 2, True, 0.5), 10 * GIB) == MemorySettings(2, 4, True, 0.5)
    assert choose(8 * GIB, peak_of, Limits(4, 4, False, 0), 10 * GIB) == MemorySettings(1, 1, False, 0)
    assert choose(24 * GIB, peak_of, Limits(4, 4), 10 * GIB, taken=12 * GIB).offload > 0
    assert choose(32 * GIB, peak_of, Limits(4, 4), 10 * GIB) == MemorySettings(4, 4, True, 0)
    assert choose(32 * GIB, peak_of, Limits(4, 4), 10 * GIB, clock=lambda fit: fit.checkpointing) == MemorySettings(
        1, 4, False, 0
    )


def test_stepping_down_ends_at_the_leanest_that_the_user_allows():
    for limits, last in (
        (Limits(6, 6), MemorySettings(1, 1, True, 1)),
        (Limits(6, 6, False, 0), MemorySettings(1, 1, False, 0)),
    ):
        fit = MemorySettings(3, 6, False, 0)
        while leaner := step_down(fit, limits):
            assert peak_of(leaner) <= peak_of(fit) and leaner != fit
            fit = leaner
        assert fit == last
