"""The maths on closed-form problems, with no ComfyUI."""

from collections import Counter
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import scipy.linalg
import torch
from fewstep.evaluation.metrics import frechet_distance, recall
from fewstep.samplers.embedding import StepEmbedding
from fewstep.samplers.noise import ImageNoise, Stream, Streams
from fewstep.samplers.placement import Placement
from fewstep.samplers.schedule import (
    Schedule,
    add_noise,
    data_to_velocity,
    embedded_jump,
    euler_step,
    even_positions,
    flash_positions,
    path_velocity,
    per_row,
    velocity_to_data,
)
from fewstep.samplers.updates import sample_flash
from fewstep.training.config_file import build_config
from fewstep.training.contract import Batch
from fewstep.training.generate import generate
from fewstep.training.objectives import build_objective
from fewstep.training.objectives.consistency import draw_dyadic_jumps, two_jumps
from fewstep.training.objectives.distance import jump_error
from fewstep.training.objectives.flash import mixture_weights
from fewstep.training.objectives.shortcut import draw_jumps
from fewstep.training.optimizers import Muon
from fewstep.training.teacher import roll_out, solve_euler

LINEAR = Schedule.from_sigmas(torch.arange(1, 1001) / 1000, is_flow=True)
UNCONDITIONAL = SimpleNamespace(mean=0.0, deviation=1.0)
CONDITIONAL = SimpleNamespace(mean=1.0, deviation=0.3, negative=UNCONDITIONAL)


class Gaussians:
    """The exact velocity of Gaussian data, which counts its calls. The student is that plus a learnt constant."""

    schedule, placement, takes_guidance = LINEAR, Placement(), False

    def __init__(self, device="cpu"):
        self.device, self.rows, self.calls = torch.device(device), Counter(), Counter()
        self.offsets = {role: torch.nn.Parameter(torch.zeros(1, device=device)) for role in ("student", "critic")}

    def velocity(self, role, x, level, conditions, guidance=None, jump=None):
        self.rows[role] += len(x)
        self.calls[role] += 1
        mean, deviation = (
            per_row(torch.tensor([getattr(c, key) for c in conditions]), x) for key in ("mean", "deviation")
        )
        s = per_row(level, x)
        slope = (s - (1 - s) * deviation**2) / (s**2 + ((1 - s) * deviation) ** 2)
        return slope * (x - (1 - s) * mean) - mean + self.offsets.get(role, 0)

    def features(self, x, level, conditions):
        self.calls["features"] += 1
        return [x[:, :, None]]

    def trainable(self, role):
        return {"offset": self.offsets[role]}


class ExactShortcut(Gaussians):
    """A student that follows the self-consistency rule exactly, down to guided steps of 1/128."""

    def velocity(self, role, x, level, conditions, guidance=None, jump=None):
        if jump > 0:
            return two_jumps(self, x, level, jump, conditions, guidance)
        positive, negative = (Gaussians().velocity("teacher", x, level, [c]) for c in (CONDITIONAL, UNCONDITIONAL))
        return negative + guidance * (positive - negative)


def objective_for(net, count=8, has_images=True, **settings):
    config = build_config({"model": "m", "data": "d", "output": "o"} | settings)
    shape = (count, 1, 2, 2)

    def batches(number):
        latents = 1 + 0.3 * Stream(number).normal(shape, net.device) if has_images else None
        return Batch([CONDITIONAL] * count, shape, latents)

    return build_objective(net, config.objective, batches, Streams(0), config.guidance, nullcontext)


@pytest.mark.parametrize("seed", range(3))
def test_velocity_and_data_convert_both_ways(seed):
    stream = Stream(seed)
    (data, noise), level = stream.normal((2, 8, 3, 2), torch.device("cpu")), stream.uniform(8, 0.1)
    x, velocity = add_noise(data, noise, level), path_velocity(data, noise)
    assert torch.allclose(velocity_to_data(x, velocity, level), data, atol=1e-5)
    assert torch.allclose(data_to_velocity(x, data, level), velocity, atol=1e-5)
    assert torch.allclose(euler_step(x, velocity, level / 4), add_noise(data, noise, 0.75 * level), atol=1e-5)


def test_guided_euler_and_one_exact_jump_end_at_the_same_place():
    start = torch.tensor([[0.5]])
    assert generate(Gaussians(), "teacher", start, [CONDITIONAL], 128, 3).item() == pytest.approx(1.1894, abs=1e-4)
    for steps in (1, 2, 4, 128):
        assert generate(ExactShortcut(), "shortcut", start, [CONDITIONAL], steps, 3).item() == pytest.approx(
            1.1894, abs=1e-4
        )
    unguided_jump = start - generate(ExactShortcut(), "shortcut", start, [CONDITIONAL], 1, 1)
    assert (start - 3 * unguided_jump).item() == pytest.approx(2.443, abs=1e-3)


def test_a_rollout_follows_the_exact_path_everywhere_and_beats_euler():
    noise, ones = Stream(0).normal((64, 1), torch.device("cpu")), torch.ones(64)
    rollout = roll_out(Gaussians(), noise, 16, [CONDITIONAL] * 64, ones)
    s = Stream(1).uniform(64)[:, None]
    assert torch.allclose(rollout.at(s[:, 0]), (1 - s) + noise * (s**2 + (0.3 * (1 - s)) ** 2).sqrt(), atol=0.03)
    euler = generate(Gaussians(), "teacher", noise, [CONDITIONAL] * 64, 32, 1)
    assert (rollout.end - (1 + 0.3 * noise)).norm() < (euler - (1 + 0.3 * noise)).norm()
    assert torch.allclose(rollout.at(torch.zeros(64)), rollout.end, atol=1e-6)


def test_rows_that_join_the_solver_late_end_as_they_would_alone():
    x, first, levels = torch.tensor([[0.5], [0.2], [-1.0]]), torch.tensor([0, 5, 7]), even_positions(8).float()
    guidance = torch.tensor([3.0, 1.0, 2.0])
    together = solve_euler(Gaussians(), x, levels, first, [CONDITIONAL] * 3, guidance)
    for row in range(3):
        alone = solve_euler(
            Gaussians(), x[[row]], levels[first[row] :], torch.tensor([0]), [CONDITIONAL], guidance[[row]]
        )
        assert torch.allclose(together[row], alone[0])


def test_flash_sampling_with_a_perfect_student_keeps_the_distribution():
    def ode_end(x, s, _):
        return 1 + 0.3 * (x - (1 - s)) / (s**2 + (0.3 * (1 - s)) ** 2).sqrt()

    noise = Stream(0).normal((1, 20_000), torch.device("cpu"))
    result = sample_flash(ode_end, noise, even_positions(4), ImageNoise(noise, 0))
    assert (result.mean().item(), result.std().item()) == pytest.approx((1, 0.3), abs=0.01)
    assert torch.corrcoef(torch.cat([result, noise]))[0, 1].abs() < 0.1


def test_each_image_has_its_own_noise_even_when_the_first_noise_is_off():
    first = Stream(0).normal((4, 16), torch.device("cpu"))
    assert torch.equal(ImageNoise(first, 7)(first)[2], ImageNoise(first[2:3], 7)(first[2:3])[0])
    assert not torch.equal(ImageNoise(first, 7)(first), ImageNoise(first, 8)(first))
    assert len(ImageNoise(0 * first, 7)(first).unique(dim=0)) == 4


@pytest.mark.parametrize("seed", range(5))
def test_positions_levels_and_sigmas_convert_both_ways(seed):
    stream = Stream(seed)
    schedule = Schedule.from_sigmas(stream.uniform(200, 0.01, 0.1).cumsum(0), is_flow=False)
    position = stream.uniform(50).double()
    level = schedule.level(position)
    assert torch.allclose(schedule.position(level), position)
    assert torch.allclose(schedule.to_level(schedule.to_sigma(level)), level)
    for steps in range(1, 129):
        levels = schedule.level(even_positions(steps))
        assert embedded_jump(schedule, levels[:-1], levels[1:]).any() == (steps < 125)
        for spacing in ("diffusers", "authors_sd3"):
            assert (flash_positions(schedule, spacing, steps, 0.7).diff() < 0).all()


def test_the_embedding_vanishes_at_the_base_model_whatever_it_learns():
    embedding = StepEmbedding(8)
    for weight in embedding.parameters():
        weight.data = Stream(0).normal_like(weight)
    assert not embedding(torch.zeros(1), torch.ones(1)).any()
    assert embedding(torch.tensor([0.25]), torch.ones(1)).any()
    assert embedding(torch.zeros(1), torch.tensor([2.0])).any()


def test_at_batch_one_every_jump_size_occurs():
    dyadic = [draw_dyadic_jumps(Stream(draw), 1) for draw in range(200)]
    assert {round(1 / width.item()) for _, width in dyadic} == {1, 2, 4, 8, 16, 32, 64, 128}
    assert all((start / width).item().is_integer() and width <= start <= 1 for start, width in dyadic)
    start, stop = map(torch.cat, zip(*(draw_jumps(Stream(draw), 1) for draw in range(2000)), strict=True))
    assert ((stop >= 0) & (stop < start) & (start <= 1)).all()
    assert set(range(1, 17)) | {128} <= set((1 / (start - stop)).round().int().tolist())


def test_only_a_finishing_jump_may_overshoot_what_the_vae_clips():
    """From x = 0 at level 1 a velocity lands on its negative. The targets land on black, black and grey."""
    velocity, target = torch.tensor([[1.5, 0.9, 0.3]] * 2), torch.tensor([[1.0, 1.0, 0.2]] * 2)
    arguments = (torch.zeros(2, 3), torch.ones(2), velocity, target, torch.tensor([True, False]))
    assert torch.allclose(jump_error(*arguments, 1), torch.tensor([[0, -0.25, 0.1], [0.5, -0.1, 0.1]]))
    assert torch.allclose(jump_error(*arguments, 0), velocity - target)


def test_the_mixture_favours_the_four_sampling_points():
    weights = mixture_weights((0.4, 0.2, 0.2, 0.2), 32)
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


def test_dmd_pulls_towards_the_teacher_and_balance_sets_its_size():
    net = Gaussians()
    realism = objective_for(net, method="flash", dmd=0.5, adversarial=0).realism
    sample, distil = torch.full((8, 1, 2, 2), 2.0), torch.full((8, 1, 2, 2), 0.01)
    arguments = (sample, [CONDITIONAL] * 8, torch.ones(8), distil, 0, 0.0)
    assert not realism.gradient(*arguments)[0].any()
    net.offsets["critic"].data -= 1  # The critic now says that the student's samples lie too high.
    pull = realism.gradient(*arguments)[0]
    assert (pull > 0).all()
    assert pull.norm().item() == pytest.approx(0.5 * distil.norm().item(), rel=1e-4)


def test_short_last_jumps_are_pulled_as_hard_as_long_ones_and_the_critic_knows_which():
    class Watched(Gaussians):
        def velocity(self, role, x, level, conditions, guidance=None, jump=None):
            velocity = super().velocity(role, x, level, conditions)
            seen[role] = SimpleNamespace(level=level, jump=jump)
            if role == "student":
                velocity.register_hook(lambda gradient: gradients.append(gradient.flatten(1).mean(1)))
            return velocity

    seen, gradients = {}, []
    for weight in (0, 1):
        net = Watched()
        net.offsets["critic"].data -= 1
        settings = {"method": "shortcut", "guidance": 1, "adversarial": 0, "dmd": weight}
        objective_for(net, 2000, **settings).backward(0, 0.0)
    jump, pull = seen["student"].jump, gradients[1] - gradients[0]
    last = torch.isclose(jump, seen["student"].level)
    assert torch.equal(seen["critic"].jump, jump[last])
    assert not pull[~last].any()
    one_step, six_steps = (pull[last & torch.isclose(jump, torch.tensor(size))].median() for size in (1.0, 1 / 6))
    assert one_step < 0
    assert 0.6 < six_steps / one_step < 1.6


def test_the_discriminator_learns_and_then_pulls_towards_real_data():
    torch.manual_seed(0)
    objective = objective_for(Gaussians(), 16, method="flash", adversarial=1, dmd=0, discriminator_positions=[0.01])
    realism, sample = objective.realism, 1 + torch.tensor([[1.0, -1], [1, -1]]).expand(16, 1, 2, 2)
    optimizer = torch.optim.Adam(realism.discriminator.parameters(), 3e-4)
    for draw in range(15):
        optimizer.zero_grad()
        pull, losses = realism.gradient(sample, [CONDITIONAL] * 16, torch.ones(16), sample, draw, 0.0)
        optimizer.step()
    assert losses["discriminator"] < 0.2
    after = realism.gradient(sample - 0.02 * pull, [CONDITIONAL] * 16, torch.ones(16), sample, draw, 0.0)[1]
    assert (
        after["adversarial"]
        < realism.gradient(sample, [CONDITIONAL] * 16, torch.ones(16), sample, draw, 0.0)[1]["adversarial"]
    )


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


def test_muon_follows_torchs():
    gradients = Stream(0).normal((5, 2, 24, 8), torch.device("cpu"))
    ours, theirs = ([torch.nn.Parameter(torch.ones(24, 8)) for _ in range(2)] for _ in range(2))
    optimizers = (
        Muon(ours, 0.01, 0.1, 0.8, torch.float32),
        torch.optim.Muon(theirs, 0.01, 0.1, momentum=0.8, adjust_lr_fn="match_rms_adamw"),
    )
    for step in gradients:
        for weights, optimizer in zip((ours, theirs), optimizers, strict=True):
            weights[0].grad, weights[1].grad = step.clone()
            optimizer.step()
    assert (ours[1] - theirs[1]).norm() < 0.03 * (theirs[1] - 1).norm()


def test_frechet_distance_matches_scipy_and_recall_sees_a_lost_mode():
    a, b = Stream(0).normal((2, 400, 6), torch.device("cpu")).double()
    b = b @ Stream(1).normal((6, 6), torch.device("cpu")).double() + 1
    root = scipy.linalg.sqrtm((a.T.cov() @ b.T.cov()).numpy())
    expected = (a.mean(0) - b.mean(0)).square().sum() + a.T.cov().trace() + b.T.cov().trace() - 2 * root.trace().real
    assert frechet_distance(a, b) == pytest.approx(expected.item())
    assert recall(a[:200], torch.cat([a[200:], a[200:] + 50])) == pytest.approx(0.5, abs=0.05)
