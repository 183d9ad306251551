"""The maths on closed-form problems, with no ComfyUI."""

import pytest
import scipy.linalg
import torch
from fewstep.evaluation.metrics import frechet_distance, paired_kernel_terms, recall
from fewstep.samplers.corrections import Corrections
from fewstep.samplers.embedding import StepEmbedding
from fewstep.samplers.noise import ImageNoise, Stream
from fewstep.samplers.placement import Placement, as_if_at
from fewstep.samplers.schedule import (
    Schedule,
    add_noise,
    data_to_velocity,
    embedded_jump,
    euler_step,
    even_positions,
    flash_positions,
    path_velocity,
    velocity_to_data,
)
from fewstep.samplers.updates import sample_flash
from fewstep.training.generate import generate
from fewstep.training.objectives.consistency import two_jumps
from fewstep.training.optimizers import Muon
from fewstep.training.rollouts import solve_euler
from gaussians import CONDITIONAL, EPSILON, LINEAR, UNCONDITIONAL, Gaussians, pure_noise


class ExactShortcut(Gaussians):
    """A student that follows the self-consistency rule exactly, down to guided steps of 1/128."""

    def velocity(self, role, x, level, conditions, guidance=None, jump=None):
        if jump > 0:
            return two_jumps(self, x, level, jump, conditions, guidance)
        positive, negative = (Gaussians().velocity("teacher", x, level, [c]) for c in (CONDITIONAL, UNCONDITIONAL))
        return negative + guidance * (positive - negative)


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


@pytest.mark.parametrize("counts", [(1, 2, 4), (4, 8)])
@pytest.mark.parametrize("denoise", [1, 0.9, 0.3])
def test_a_placement_descends_from_denoise_and_only_lowers_long_jumps(denoise, counts):
    placement = Placement.for_model(EPSILON, predicts_noise=True, counts=counts)
    for steps in range(1, 129):
        positions = placement.positions(steps, denoise)
        assert (positions[0], positions[-1], len(positions)) == (denoise, 0, steps + 1)
        assert (positions.diff() < 0).all()
        assert torch.allclose(Placement().positions(steps, denoise), torch.linspace(denoise, 0, steps + 1).double())
        levels = EPSILON.level(positions)
        called = placement.call_level(levels[:-1], embedded_jump(EPSILON, levels[:-1], levels[1:]))
        assert ((levels[1:] < called) & (called <= levels[:-1])).all()
        assert EPSILON.to_sigma(called[-1]) <= placement.max_sigma + 1e-6
    assert torch.allclose(positions, denoise * even_positions(128))
    assert torch.equal(called, levels[:-1])


def test_only_an_epsilon_model_has_a_reach_and_a_lowered_call_sees_the_same_input():
    assert Placement.for_model(LINEAR, predicts_noise=False) == Placement()
    assert Placement.for_model(EPSILON, predicts_noise=False).max_sigma is None
    noise, high, low = Stream(0).normal((1, 8), torch.device("cpu")), torch.tensor([0.99]), torch.tensor([0.8])
    assert torch.allclose(as_if_at(pure_noise(noise, high), high, low), pure_noise(noise, low))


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


def test_kid_matches_its_definition():
    a, b = Stream(0).normal((2, 12, 6), torch.device("cpu")).double()

    def mean_kernel(xs, ys):
        pairs = [(x, y) for i, x in enumerate(xs) for j, y in enumerate(ys) if i != j]
        return sum((x @ y / 6 + 1) ** 3 for x, y in pairs) / len(pairs)

    wanted = mean_kernel(a, a) + mean_kernel(b, b) - 2 * mean_kernel(a, b)
    assert float(paired_kernel_terms(a, b).mean()) == pytest.approx(wanted)


def test_a_flash_students_later_steps_stay_under_half_its_reach():
    placement = Placement.for_model(EPSILON, predicts_noise=True, is_step_conditioned=False)
    for steps in (1, 2, 3, 4, 8, 32, 128):
        sigmas = EPSILON.to_sigma(EPSILON.level(placement.positions(steps)))
        assert (sigmas.diff() < 0).all()
        assert sigmas[1] <= placement.max_sigma / 2 + 1e-3
    assert sigmas[1] == pytest.approx(placement.max_sigma / 2, abs=1e-3)


def test_counts_above_the_trained_ones_take_the_first_and_last_jump_of_the_highest():
    placement = Placement.for_model(EPSILON, predicts_noise=True, counts=(4, 8))
    four, eight = placement.positions(4), placement.positions(8)
    assert four[1] < eight[1] and four[-2] > eight[-2]
    for steps in (9, 32, 127):
        assert torch.allclose(placement.positions(steps)[[0, 1, -2, -1]], eight[[0, 1, -2, -1]])
    # Between the ends, 14 steps halve each of the six jumps.
    assert torch.allclose(placement.positions(14)[1:-1:2], eight[1:-1])


@pytest.mark.parametrize("predicts_noise", [True, False])
def test_a_default_flash_student_needs_no_placement_on_sds_schedule(predicts_noise):
    assert Placement.for_model(EPSILON, predicts_noise, is_step_conditioned=False, counts=(4, 8)) == Placement()


def test_history_makes_euler_steps_nearly_second_order():
    net, noise = Gaussians(), Stream(0).normal((64, 1), torch.device("cpu"))
    end = net.exact_state(noise, torch.zeros(64))

    def error(history):
        corrections = Corrections(values=((0.0, history),))
        return (generate(net, "shortcut", noise, [CONDITIONAL] * 64, 16, 1, corrections=corrections) - end).norm()

    assert error(0.5) < 0.5 * error(0)


def test_corrections_belong_to_their_jump_and_never_to_the_plain_velocity():
    corrections = Corrections(((1, 0.5), (0.5, 0)), ((0.3, 0), (0.1, 0.2), (0, 0.5)))
    halves = corrections.of_steps(LINEAR, torch.tensor([1, 0.499, 0]))
    assert torch.equal(halves, torch.tensor([[0.3, 0], [0.1, 0.2]]))
    others = corrections.of_steps(LINEAR, torch.tensor([1, 0.6, 0.595]))
    assert others.tolist() == [[0, 0.5], [0, 0]]
