"""The objectives, on teachers whose answers have a closed form."""

from dataclasses import replace

import pytest
import torch
from fewstep.errors import FewStepError
from fewstep.samplers.noise import Stream
from fewstep.samplers.placement import Placement, as_if_at
from fewstep.samplers.schedule import data_to_velocity, per_row, velocity_to_data
from fewstep.training.contract import TeacherPath
from fewstep.training.generate import generate
from fewstep.training.objectives import corrections_of
from fewstep.training.objectives.consistency import draw_dyadic_jumps
from fewstep.training.objectives.distillation import Jumps
from fewstep.training.objectives.flash import mixture_weights
from fewstep.training.objectives.losses import WeightedSum, feature_distance
from fewstep.training.objectives.realism import Samples
from fewstep.training.objectives.saturation import one_sided_target
from fewstep.training.objectives.steps import draw_steps
from gaussians import CONDITIONAL, EPSILON, LINEAR, Gaussians, objective_for

CPU = torch.device("cpu")


class Learning(Gaussians):
    """The student adds a line in x, from a learnt table of levels and jumps, to the teacher's velocity or noise."""

    def __init__(self, schedule, is_step_conditioned, span=(1, 0)):
        super().__init__(schedule=schedule, span=span)
        self.is_step_conditioned = is_step_conditioned
        self.lines = torch.nn.Parameter(torch.zeros(1, 2, 33, 33))

    def velocity(self, role, x, level, conditions, guidance=None, jump=None):
        if role != "student":
            return super().velocity(role, x, level, conditions)
        jump = torch.zeros_like(level) if jump is None else jump
        called = self.placement.call_level(level, jump)
        seen = as_if_at(x, level, called)
        places = 2 * torch.stack([called, jump * self.is_step_conditioned], dim=1)[None, None] - 1
        slope, offset = torch.nn.functional.grid_sample(self.lines, places, align_corners=True)[0, :, 0]
        change = (per_row(slope, x) * seen + per_row(offset, x)) * per_row(self.schedule.input_scale(called), x)
        data = velocity_to_data(seen, super().velocity("teacher", seen, called, conditions) + change, called)
        return data_to_velocity(x, data, level)


def train(net, objective, updates=120):
    learnt = corrections_of(objective)
    optimizer = torch.optim.Adam([net.lines, *([learnt.weights] if learnt else [])])
    for step in range(updates):
        optimizer.zero_grad()
        objective.backward(step, step / updates)
        optimizer.param_groups[0]["lr"] = 0.03 * (1 - step / updates)
        optimizer.step()
    return learnt and learnt.export()


each_schedule = pytest.mark.parametrize("schedule", [LINEAR, EPSILON], ids=["flow", "epsilon"])
FINE = {"teacher_steps": 16, "rollout_reuse": 64, "adversarial": 0, "dmd": 0}


@each_schedule
@pytest.mark.parametrize(
    "settings",
    [
        {"method": "shortcut", "for_steps": [1, 4], **FINE},
        {"method": "flash", "for_steps": [1, 4], **FINE},
        pytest.param({"method": "flash", "targets": "paper", **FINE, "teacher_steps": 96}, marks=pytest.mark.slow),
        pytest.param({"method": "shortcut", "targets": "paper", "consistency_share": 0.9}, marks=pytest.mark.slow),
    ],
    ids=["shortcut", "flash", "flash-paper", "shortcut-paper"],
)
def test_each_objective_learns_the_end_of_the_teachers_path(settings, schedule):
    method = settings["method"]
    net, noise = Learning(schedule, method == "shortcut"), Stream(0).normal((64, 1, 8, 8), CPU)
    if "consistency_share" in settings:
        net.placement = Placement()
    end = net.exact_state(noise, torch.zeros(64))

    def error(steps, corrections=None):
        return (generate(net, method, noise, [CONDITIONAL] * 64, steps, 1, 0, corrections) - end).square().mean().sqrt()

    assert error(1) > 0.25
    corrections = train(net, objective_for(net, 64, **settings), 120 if "teacher_steps" in settings else 400)
    # The paper's Flash learns from Euler steps, which fall a little short themselves.
    assert error(1, corrections) < 0.06
    four_steps = generate(net, method, noise, [CONDITIONAL] * 64, 4, 1, 0, corrections)
    assert (four_steps.mean().item(), four_steps.std().item()) == pytest.approx((1, 0.3), abs=0.04)


@each_schedule
def test_flow_matching_learns_the_datas_velocity(schedule):
    net, noise = Learning(schedule, False), Stream(0).normal((64, 1), CPU)
    net.lines.data += 0.3

    def error():
        return (
            (generate(net, "flow", noise, [CONDITIONAL] * 64, 128, 1) - net.exact_state(noise, 0 * noise)).abs().mean()
        )

    assert error() > 0.1
    train(net, objective_for(net, 256, method="flow", caption_dropout=0))
    assert error() < 0.04


def test_the_papers_plain_rows_learn_the_teacher_or_from_scratch_the_mean_of_the_data():
    def loss(offset, **settings):
        net = Gaussians()
        net.offsets["student"].data += offset
        settings |= {"method": "shortcut", "targets": "paper", "consistency_share": 1e-9, "huber": 0.5}
        return float(objective_for(net, 2000, **settings).backward(0, 0)["distil"])

    assert loss(0, guidance=1) == pytest.approx(0, abs=1e-6)
    assert loss(2, guidance=1) == pytest.approx((2**2 + 0.5**2) ** 0.5 - 0.5)
    exact, shifted = (loss(offset, from_scratch=True, caption_dropout=0) for offset in (0, 2))
    assert exact > 0.1 and shifted - exact == pytest.approx(2**2, abs=0.1)


def test_at_batch_one_every_jump_size_occurs():
    dyadic = [draw_dyadic_jumps(Stream(draw), 1) for draw in range(200)]
    assert {round(1 / width.item()) for _, width in dyadic} == {1, 2, 4, 8, 16, 32, 64, 128}
    assert all((start / width).item().is_integer() and width <= start <= 1 for start, width in dyadic)


@pytest.mark.parametrize("method", ["shortcut", "flash"])
def test_most_rows_are_at_the_counts_asked_for_and_no_step_is_longer_than_theirs(method):
    net = Gaussians()
    settings = objective_for(net, method=method, for_steps=[6, 3]).settings
    steps = draw_steps(net, settings, Stream(0), 4000)
    assert 0.65 < torch.isin(steps.count, torch.tensor([3, 6])).float().mean() < 0.95
    assert set(range(3, 33)) <= set(steps.count.tolist())
    assert ((steps.stop >= 0) & (steps.stop < steps.start) & (steps.start <= steps.before) & (steps.before <= 1)).all()
    assert (steps.start - steps.stop).max() <= 1 / 2


def test_later_flash_steps_also_start_from_the_finished_picture_with_new_noise():
    objective = objective_for(Gaussians(), 4000, method="flash", for_steps=4)
    jumps, rollout = objective.draw_jumps(0, 1, Stream(0)), objective.draw_jumps.pool.for_step(0)
    is_off_path = (jumps.x != rollout.at(jumps.level)).flatten(1).any(1)
    assert not is_off_path[jumps.level == 1].any()
    assert is_off_path[jumps.level < 1].float().mean() == pytest.approx(0.5, abs=0.05)
    level = per_row(jumps.level, jumps.x)
    noise = ((jumps.x - (1 - level) * rollout.end) / level)[is_off_path].flatten()
    assert noise.std() == pytest.approx(1, abs=0.05)
    assert torch.corrcoef(torch.stack([noise, rollout.end[is_off_path].flatten()]))[0, 1].abs() < 0.05


class Fenced(Learning):
    """Records the levels at which any role is called."""

    def velocity(self, role, x, level, conditions, guidance=None, jump=None):
        self.seen = torch.cat([getattr(self, "seen", level), level])
        return super().velocity(role, x, level, conditions, guidance, jump)


@pytest.mark.parametrize("span", [(0.6, 0), (1, 0.4), (0.7, 0.2)])
@pytest.mark.parametrize("method", ["shortcut", "flash"])
def test_training_stays_within_the_teachers_span_and_learns_it(method, span):
    net, noise = Fenced(LINEAR, method == "shortcut", span), Stream(0).normal((64, 1, 8, 8), CPU)
    start, low = net.start(noise, None), torch.full((64,), float(span[1]))
    wanted = net.exact_state(noise, low)
    if method == "flash" and span[1]:
        # The picture that the teacher foresees where it stops.
        wanted = velocity_to_data(wanted, net.velocity("teacher", wanted, low, [CONDITIONAL] * 64), low)

    def error(corrections=None):
        found, top = generate(net, method, noise, [CONDITIONAL] * 64, 1, 1, 0, corrections), low * 0 + span[0]
        if method == "flash":
            found = velocity_to_data(start, net.velocity("student", start, top, [CONDITIONAL] * 64, jump=top), top)
        return (found - wanted).square().mean().sqrt()

    before = error()
    assert error(train(net, objective_for(net, 32, method=method, for_steps=1, **FINE), 80)) < 0.3 * before
    objective_for(net, 32, method=method, for_steps=1).backward(0, 0.9)
    assert span[1] - 1e-6 <= net.seen.min() <= net.seen.max() <= span[0] + 1e-6


def distilled(net, steps, adds_noise=False):
    net.path = TeacherPath(net.schedule.level(torch.linspace(1, 0, steps + 1)), True, adds_noise)
    return net


def test_a_distilled_teachers_own_steps_are_the_path_and_the_default_halves_them():
    net, noise = distilled(Learning(LINEAR, True), 4), Stream(0).normal((64, 1, 8, 8), CPU)
    own = generate(net, "teacher", noise, [CONDITIONAL] * 64, 4, 1)
    objective = objective_for(net, 32, method="shortcut", rollout_reuse=64)
    assert (objective.settings.for_steps, objective.auxiliary_networks()) == ((2,), {})
    found = generate(net, "shortcut", noise, [CONDITIONAL] * 64, 2, 1, 0, train(net, objective, 80))
    assert (found - own).abs().mean() < 0.2 * (net.exact_state(noise, torch.zeros(64)) - own).abs().mean()
    with pytest.raises(FewStepError, match="already takes only 4"):
        objective_for(net, method="flash", for_steps=4)
    with pytest.raises(FewStepError, match="need a many-step teacher"):
        objective_for(net, preset="flash_sd15")


def test_a_teacher_that_adds_noise_teaches_flash_its_last_call_within_each_step():
    net = distilled(Gaussians(), 4, adds_noise=True)
    rollout = objective_for(net, 4000, method="flash").draw_jumps.pool.get(0)
    half, noise = torch.full((4000,), 0.5), rollout.states[0]
    second = rollout.states[1], half + 0.25
    foreseen = velocity_to_data(second[0], net.velocity("teacher", *second, [CONDITIONAL] * 4000), second[1])
    assert torch.allclose(rollout.end_for(half), foreseen, atol=5e-3)
    assert torch.allclose(rollout.at(half), rollout.states[2], atol=1e-5)
    for level in (half, half + 0.1):
        left = (rollout.at(level) - per_row(1 - level, noise) * foreseen) / per_row(level, noise)
        assert left.std().item() == pytest.approx(1, abs=0.05)
    with pytest.raises(FewStepError, match="Use method flash"):
        objective_for(net, method="shortcut")


def test_a_few_huge_channels_do_not_blind_the_perceptual_loss():
    found, wanted = Stream(0).normal((2, 2, 64, 1, 4, 4), CPU)
    offset = torch.zeros(64, 1, 1, 1).index_fill(0, torch.arange(3), 1000)
    assert torch.isclose(feature_distance(found + offset, wanted + offset), feature_distance(found, wanted), 1e-3)
    assert feature_distance(wanted, wanted) == 0


def test_shortcut_pays_for_a_critic_only_at_one_step():
    for counts, networks in (([2, 4], set()), ([1, 4], {"critic"})):
        assert objective_for(Gaussians(), method="shortcut", for_steps=counts).auxiliary_networks().keys() == networks


def test_only_a_finishing_jump_may_overshoot_what_the_vae_clips():
    sample, target = torch.tensor([[-1.5, -0.9, -0.3]] * 2), torch.tensor([[-1.0, -1.0, -0.2]] * 2)
    arguments = (sample, target, torch.full((2,), 0.25), torch.tensor([True, False]))
    assert torch.allclose(one_sided_target(*arguments, 1), torch.tensor([[-1.5, -1.075, -0.2], [-1, -1, -0.2]]))
    assert torch.equal(one_sided_target(*arguments, 0), target)


def test_the_mixture_favours_the_four_sampling_points():
    weights = mixture_weights((0.8, 0.4, 0.4, 0.4), 32)
    assert weights.sum().item() == pytest.approx(1)
    assert sorted(weights.topk(4).indices.tolist()) == [0, 8, 16, 24]
    assert (weights[9] / weights[8]).item() == pytest.approx(torch.e**-1)


def test_a_flash_update_at_k_32_takes_at_most_38_teacher_forwards():
    net = Gaussians()
    objective = objective_for(net, 4000, preset="flash_sd15")
    objective.backward(0, 0.0)
    assert (net.calls["student"], net.calls["features"]) == (1, 1)  # The features call only sized the head.
    for phase in (1, 2, 3):
        objective.backward(phase, phase / 4)
    assert 36 < net.rows["teacher"] / (4 * 4000) <= 38
    assert net.calls["teacher"] <= 4 * 33


@pytest.mark.parametrize("balance", [False, True])
def test_the_weighted_sum_has_the_gradient_of_the_losses_that_it_logs(balance):
    weight = Stream(0).normal((3, 5), CPU).requires_grad_()
    total = WeightedSum(2 * weight, balance)
    total.add("first", total.prediction.square().sum())
    total.add("second", total.prediction[:2].sum(), 0.5)
    total.backward()
    first, second = 8 * weight.detach(), torch.tensor([[2.0] * 5] * 2 + [[0.0] * 5])
    if balance:
        second = torch.nn.functional.normalize(second) * first.norm(dim=1, keepdim=True)
    assert torch.allclose(weight.grad, first + 0.5 * second)
    assert total.losses == {"first": (2 * weight).square().sum(), "second": 2 * weight[:2].sum()}


@pytest.mark.parametrize(
    ("method", "balance", "share"), [("shortcut", True, 1), ("shortcut", False, 0.1), ("flash", True, 0.1)]
)
def test_only_a_balanced_shortcut_pulls_as_hard_on_a_small_error_as_on_a_large_one(method, balance, share):
    def pull(error):
        net, x, ones = Gaussians(), torch.zeros(1, 1, 2, 2), torch.ones(1)
        target = error + velocity_to_data(x, net.velocity("teacher", x, ones, [CONDITIONAL]), ones)
        jumps = Jumps(x, ones, ones, [CONDITIONAL], ones, target, ones < 0)
        objective = objective_for(net, method=method, balance=balance, huber=0, colour=0, perceptual=0, dmd=0)
        replace(objective, draw_jumps=lambda *_: jumps).backward(0, 0)
        return float(net.offsets["student"].grad)

    assert pull(0.2) / pull(2) == pytest.approx(share, rel=0.03)


def samples_of(latents):
    ones = torch.ones(len(latents))
    return Samples(
        latents.clone().requires_grad_(), [CONDITIONAL] * len(latents), ones, ones, torch.arange(len(latents))
    )


def test_dmd_pulls_towards_the_teacher():
    net, samples = Gaussians(), samples_of(torch.full((8, 1, 2, 2), 2.0))
    realism = objective_for(net, method="flash", dmd=0.5, adversarial=0, colour=0).realism

    def gradient():
        return torch.autograd.grad(realism.distribution_matching_losses(samples, Stream(0))[0], samples.latents)[0]

    assert not gradient().any()
    net.offsets["critic"].data -= 1  # The critic now says that the student's samples lie too high.
    assert (gradient() > 0).all()


def test_dmd_leaves_overall_colour_to_the_colour_term():
    net, samples = Gaussians(), samples_of(Stream(0).normal((8, 1, 2, 2), CPU))
    net.offsets["critic"].data += 1

    def gradient(colour):
        loss, _ = objective_for(net, method="flash", colour=colour).realism.distribution_matching_losses(
            samples, Stream(0)
        )
        return torch.autograd.grad(loss, samples.latents)[0]

    whole = gradient(0)
    assert whole.mean((2, 3)).abs().min() > 1e-3
    assert torch.allclose(gradient(1), whole - whole.mean((2, 3), keepdim=True), atol=1e-6)


def test_only_finished_samples_meet_the_critic_which_is_told_their_jump():
    class Watched(Gaussians):
        def velocity(self, role, x, level, conditions, guidance=None, jump=None):
            seen[role] = level, jump
            return super().velocity(role, x, level, conditions)

    seen = {}
    objective_for(Watched(), 200, method="shortcut", adversarial=0, dmd=1).backward(0, 0.0)
    level, jump = seen["student"]
    assert 0 < len(seen["critic"][1]) < len(jump)
    assert torch.equal(seen["critic"][1], jump[torch.isclose(jump, level)])


def test_the_discriminator_learns_and_then_pulls_towards_real_data():
    torch.manual_seed(0)
    objective = objective_for(Gaussians(), 16, method="flash", adversarial=1, dmd=0, discriminator_positions=[0.01])
    realism, samples = objective.realism, samples_of(1 + torch.tensor([[1.0, -1], [1, -1]]).expand(16, 1, 2, 2))
    optimizer = torch.optim.Adam(realism.discriminator.parameters(), 3e-4)
    for step in range(15):
        optimizer.zero_grad()
        realism.adversarial_losses(samples, step, Stream(step))[1].backward()
        optimizer.step()
    before, own_loss = realism.adversarial_losses(samples, 0, Stream(0))
    assert own_loss < 0.2
    pull = torch.autograd.grad(before, samples.latents)[0]
    moved = samples_of(samples.latents.detach() - 0.1 * pull / pull.norm())
    assert realism.adversarial_losses(moved, 0, Stream(0))[0] < before


@pytest.mark.parametrize("has_images", [True, False])
@pytest.mark.parametrize(
    "settings",
    [
        {"method": "shortcut", "adversarial": 1, "dmd": 1},
        {"method": "flash", "adversarial": 1, "dmd": 1},
        {"preset": "shortcut_paper"},
        {"preset": "flash_sdxl"},
    ],
)
def test_no_objective_reads_a_value_back_from_the_device(settings, has_images):
    """Meta tensors hold no values, so any wait for the device, or any stray CPU tensor, raises."""
    net = Gaussians("meta")
    losses = objective_for(net, 32, has_images, guidance=[1, 3], **settings).backward(0, 0.9)
    assert losses["distil"].is_meta
    assert net.offsets["student"].grad is not None
