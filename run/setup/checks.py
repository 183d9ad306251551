"""What is checked on the user's own pipeline before hours are spent on it."""

import copy
import logging
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import comfy.samplers
import torch
from torch import Tensor, nn

from ...host.capture.teacher import Teacher
from ...host.models.example import Example
from ...host.models.loading import unload_from_card
from ...host.models.model_schedule import prediction_type, schedule_of
from ...host.network.denoiser import ComfyDenoiser
from ...host.network.quantised import rounded_layers
from ...host.network.rows import visit_sampler
from ...samplers.noise import Stream
from ...samplers.schedule import add_noise, velocity_to_data
from ...training.contract import Batch, Denoiser
from ...training.low_rank import UP
from ...training.rollouts import guided_velocity
from .blame import UnsoundTeacher

log = logging.getLogger("fewstep")
# An answer may be off by this many times the measured rounding, plus a floor for each unit of cfg.
MARGIN, FLOOR = 4, 0.002
# The relative error of a layer's output when its weights or inputs are rounded to fp8.
FP8_ERROR = 0.04
# The gradient check moves each LoRA so that its layer's output changes by about half of this share. The gradient
# may miss the same share of the result, beyond the rounding and curvature that are measured.
STEP, BF16_STEP = 0.02, 0.08
# Ratios of noise to signal. Not the very top, where a healthy epsilon model's small error swamps its prediction.
SIGMAS = (5.0, 1.5, 0.5)
# An epsilon model that is read as a v model passes -0.25 at sigma 1.5. A true denoiser never passes less than 0.
LEAST_PASSED = -0.12
# Latents are scaled to about 1. At this, a flow model with no useful output still fails at sigma 5, passing 1/6.
LARGEST_VARIANCE = 3.5


class Answer(NamedTuple):
    x: Tensor
    level: Tensor
    data: Tensor
    scale: Tensor
    """The length of what the model took away, against which an error counts."""


def samplers_answers(example: Example) -> list[Answer]:
    """Two calls of the user's guider, loaded and run by ComfyUI itself. Ask before the model is taken over."""
    answers = []

    def ask(guider: Any, options: dict[str, Any], latent: Tensor, mask: Tensor | None, sigmas: Tensor) -> None:
        schedule, denoise = (
            schedule_of(guider.inner_model.model_sampling),
            comfy.samplers.KSamplerX0Inpaint(guider, sigmas),
        )
        denoise.latent_image, denoise.noise = latent, Stream("check").normal_like(latent)
        for sigma in sigmas[[(len(sigmas) - 1) // 4, 3 * (len(sigmas) - 1) // 4]].split(1):
            level = schedule.to_level(sigma.cpu())
            x = add_noise(latent, denoise.noise, level)
            scaled = x * float(schedule.input_scale(level))
            data = denoise(scaled, sigma, mask, options, 0)
            answers.append(Answer(x, level, data, (scaled - data).norm()))

    visit_sampler(example, copy.copy(example.guider), ask)
    unload_from_card()
    return answers


@torch.no_grad()
def teacher_problem(net: ComfyDenoiser, batch: Batch, answers: Sequence[Answer]) -> str | None:
    """Compares the teacher with its sampler and with itself, within the rounding of this model on this device."""
    example, (early, late), stream = batch.conditions[0].example, answers, Stream("rounding")
    if not all(answer.data.isfinite().all() for answer in answers):
        return "The graph's own sampler gives NaN."

    def error(answer: Answer, seed: int, nudge: float = 0.0) -> Tensor:
        x, level = answer.x * (1 + nudge * stream.normal_like(answer.x)), answer.level
        with torch.random.fork_rng([net.device] if net.device.type == "cuda" else []):
            torch.manual_seed(seed)
            velocity = guided_velocity(net, x, level, batch.conditions, torch.tensor([float(example.guidance)]))
        return (velocity_to_data(answer.x, velocity, level) - answer.data) / answer.scale

    # Changing the input's last bit makes every layer round anew. The two early calls have one seed and follow the
    # same call, so a node that is random or remembers is not mistaken for rounding.
    first_late, first_early, second_late = error(late, 1), error(early, 0), error(late, 2)
    rounding = float((error(early, 0, torch.finfo(net.dtype).eps) - first_early).norm())
    floor, change = FLOOR * max(2, example.cfg), float((second_late - first_late).norm())
    if not change <= MARGIN * rounding + floor:
        return (
            f"The model's output for one input changes by {change:.0%}: a node is random, or remembers earlier steps."
        )

    def scale_channels(_layer: nn.Module, _inputs: Any, output: Tensor) -> Tensor:
        return output * (1 + FP8_ERROR * stream.normal(output.shape[-1:], output.device)).to(output.dtype)

    # ComfyUI rounds these layers in other ways than training does, depending on the card and on how much it loads.
    if layers := rounded_layers(net.model.diffusion_model):
        with ExitStack() as hooks:
            for layer in layers:
                hooks.enter_context(layer.register_forward_hook(scale_channels))
            rounding = max(rounding, float((error(early, 0) - first_early).norm()))
    worst = float(max(first_late.norm(), first_early.norm()))
    log.debug("The teacher differs from its sampler by %.1e, and rounding moves it by %.1e.", worst, rounding)
    if not worst <= MARGIN * rounding + floor:
        return f"Outside its sampler, the teacher's answer differs by {worst:.1%}. Rounding explains {rounding:.1%}."
    return None


def gradient_problem(net: ComfyDenoiser, batch: Batch, answer: Answer) -> str | None:
    """Moves the LoRA's up matrices in several directions, and asks whether the gradient predicts the output's movement.

    A random direction sees a path that is cut, since it does not depend on the gradient under test. The gradient's
    own direction sees a part that is too large. Moving only the matrices with the least gradient sees a small cut.
    """
    weights = [weight for name, weight in net.trainable("student").items() if name.endswith(UP)]
    step, stream = BF16_STEP if net.dtype == torch.bfloat16 else STEP, Stream("probe")

    def velocity() -> Tensor:
        return net.velocity("student", answer.x, answer.level, batch.conditions, torch.tensor([2.0]), answer.level / 2)

    # Directions and gradients stay in system memory, since the card was fitted with no room for them.
    cpu = torch.device("cpu")
    random = [stream.normal(weight.shape, cpu) * step / weight.shape[1] ** 0.5 for weight in weights]
    first = _dot_product_test(velocity, weights, random, step)
    if first.problem:
        return first.problem
    lengths = torch.stack([gradient.norm() for gradient in first.gradients])

    def weakest(most: Tensor | float) -> list[Tensor]:
        """These have little effect, so they must move further to show above the rounding."""
        return [4 * move * (length <= most) for move, length in zip(random, lengths, strict=True)]

    # In fp16, a small gradient can underflow to zero.
    if net.dtype != torch.float16 and (idle := int((lengths == 0).sum())):
        with torch.no_grad():
            moved, here = _moved(velocity, weights, weakest(0)), velocity()
            if (moved - here).norm() > MARGIN * (velocity() - here).norm() + FLOOR * here.norm():
                return f"The gradient is wrong: {idle} of {len(weights)} layers get none, though some shape the output."
    for gradient in first.gradients:
        # At this length, the gradient moves the output about a third as far as the random direction did.
        gradient *= first.energy / (3 * lengths.square().sum() + 1e-30)
    problem = _dot_product_test(velocity, weights, first.gradients, step).problem
    return problem or _dot_product_test(velocity, weights, weakest(lengths.quantile(0.25)), step).problem


@torch.no_grad()
def _moved(velocity: Callable[[], Tensor], weights: Sequence[Tensor], direction: Iterable[Tensor]) -> Tensor:
    kept = [weight.data for weight in weights]
    for weight, move in zip(weights, direction, strict=True):
        weight.data = weight + move.to(weight.device)
    output = velocity()
    for weight, own in zip(weights, kept, strict=True):
        weight.data = own
    return output


class Movement(NamedTuple):
    energy: float
    """The squared length of the output's change."""
    gradients: Sequence[Tensor]
    """Of the output's component along that change."""
    problem: str | None


def _dot_product_test(
    velocity: Callable[[], Tensor], weights: Sequence[Tensor], direction: Sequence[Tensor], slack: float, tries: int = 3
) -> Movement:
    """With J d from central differences and its transpose from autograd, <J'J d, d> = |J d|^2."""
    ahead, behind = (_moved(velocity, weights, (sign * move for move in direction)) for sign in (1, -1))
    here = velocity()
    change, bend = (ahead - behind) / 2, (ahead + behind) / 2 - here.detach()
    # Values of about 1/16 neither overflow nor vanish in an fp16 backward pass.
    scale = 16 * float(change.square().mean().sqrt()) or 1.0
    gradients = torch.autograd.grad(here, weights, change / scale, materialize_grads=True)
    gradients = tuple(scale * gradient.detach().cpu() for gradient in gradients)
    predicted = float(sum((gradient * move).sum() for gradient, move in zip(gradients, direction, strict=True)))
    # A model that was linear and exact would have no bend, so the bend measures curvature and rounding together.
    energy, noise = float(change.square().sum()), float(bend.square().sum())
    share, tolerance = (predicted / energy, slack + 2 * noise / energy) if energy else (1.0, 0.0)
    log.debug("The gradient predicts %.3f of the output's movement, and may be off by %.3f.", share, tolerance)
    if share > 1 + tolerance and tries > 1:
        # An output that levels off on both sides shows no bend. It looks straight over a shorter move.
        return _dot_product_test(velocity, weights, [move / 3 for move in direction], slack, tries - 1)
    problem = f"The gradient is wrong: it predicts {share:.0%} of how the output moves with the adapter's weights."
    return Movement(energy, gradients, None if abs(share - 1) <= tolerance else problem)


@torch.no_grad()
def denoising_problem(net: Denoiser, batch: Batch, prediction: str) -> str | None:
    """Measures the share of its input's noise that the teacher takes for the picture.

    By Tweedie's formula it is the posterior variance over sigma squared, which for latents of variance v is at
    most v / (v + sigma^2). A pair of opposite noises cancels whatever picture the teacher imagines.
    """
    noise = Stream("teacher check").normal(batch.shape, net.device)
    if net.path.is_distilled:
        return None
    for sigma in SIGMAS:
        level = torch.tensor([sigma / (1 + sigma)])
        if net.path.levels[-1] <= level <= net.path.levels[0]:
            inputs = (noise * float(level), -noise * float(level))
            up, down = (velocity_to_data(x, net.velocity("teacher", x, level, batch.conditions), level) for x in inputs)
            passed = float(((up - down) * noise).mean() / (2 * sigma * noise.square().mean()))
            if not LEAST_PASSED <= passed <= LARGEST_VARIANCE / (LARGEST_VARIANCE + sigma**2):
                return (
                    f"The teacher does not denoise: at sigma {sigma:g} it takes {passed:.0%} of the noise for the "
                    f"picture. It was loaded with the prediction type {prediction}."
                )
    return None


def require_sound(
    teacher: Teacher, net: ComfyDenoiser, batch: Batch, answers: Sequence[Answer], is_random: bool = False
) -> None:
    """`batch` holds the one item that `answers` are of, as the cache gives it. Random weights denoise nothing."""
    found = {"teacher": teacher_problem(net, batch, answers), "gradient": gradient_problem(net, batch, answers[1])}
    if not is_random:
        found["denoising"] = denoising_problem(net, batch, prediction_type(teacher.own.sampling))
    if not (problems := {check: problem for check, problem in found.items() if problem}):
        return
    cure = "See that the graph draws a sound picture in ComfyUI, and report this with the graph."
    if "denoising" in problems:
        cure = (
            "If that type is wrong, put a ModelSamplingDiscrete node with the right one in the graph. "
            "Otherwise check the model file and the LoRAs' strengths."
        )
    elif net.dtype != torch.float32:
        cure = f"Try precision: fp32. {cure}"
    raise UnsoundTeacher(teacher, problems, f"{cure} If you are sure of the teacher, set check_teacher: false.")
