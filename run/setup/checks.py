"""What is checked on the user's own pipeline before hours are spent on it."""

import copy
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import comfy.samplers
import torch
from torch import Tensor

from ...errors import FewStepError
from ...host.capture.graph import label
from ...host.capture.teacher import Teacher
from ...host.models.example import Example
from ...host.models.loading import unload_from_card
from ...host.models.model_schedule import prediction_type, schedule_of
from ...host.network.denoiser import ComfyDenoiser
from ...host.network.rows import visit_sampler
from ...samplers.noise import Stream
from ...samplers.schedule import add_noise, velocity_to_data
from ...training.contract import Batch, Denoiser
from ...training.rollouts import guided_velocity

log = logging.getLogger("fewstep")
# The share by which an answer may differ from the sampler's, for each unit of cfg, which multiplies any rounding.
ROUNDING = {"exact": 0.002, "half": 0.03, "quantised": 0.12}
# Sizes of a step along the gradient, by how far it should move the probe's reading, in lengths of the output.
# Half precision rounds a small one away, and a large one leaves the straight part.
MOVES = (0.02, 0.15, 1, 5)
# Of each layer's output, about. An adapter at zero would add so little that half precision always rounds it away.
DITHER = 0.03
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
def teacher_problem(net: ComfyDenoiser, batch: Batch, answers: Sequence[Answer], rounding: float) -> str | None:
    """Asked in another order, and once again, as training does."""
    example = batch.conditions[0].example
    guidance, errors = torch.tensor([float(example.guidance)]), []
    for x, level, data, scale in (answers[1], answers[0], answers[1]):
        ours = velocity_to_data(x, guided_velocity(net, x, level, batch.conditions, guidance), level)
        errors.append((ours - data) / scale)
    log.debug("The teacher differs from its sampler by %.1e.", max(error.norm() for error in errors))
    if not all(answer.data.isfinite().all() for answer in answers):
        return "The graph's own sampler gives NaN. Check it in ComfyUI, or set precision: fp32."
    if not (errors[0] - errors[2]).norm() <= ROUNDING["exact"]:
        return "The teacher gives two answers to one question: a node is random, or remembers earlier steps."
    if not (worst := max(error.norm() for error in errors)) <= min(0.5, rounding * max(2, example.cfg)):
        return f"Outside its sampler, the teacher's answer differs by {worst:.0%}."
    return None


@contextmanager
def _dithered(weights: Sequence[Tensor]) -> Iterator[None]:
    own, stream = [weight.data.to("cpu", copy=True) for weight in weights], Stream("dither")
    for weight in weights:
        weight.data.add_(stream.normal_like(weight), alpha=DITHER / weight[0].numel() ** 0.5)
    try:
        yield
    finally:
        for weight, values in zip(weights, own, strict=True):
            weight.data.copy_(values)


def gradient_problem(net: ComfyDenoiser, batch: Batch, answer: Answer) -> str | None:
    with _dithered(weights := list(net.trainable("student").values())):
        return _gradient_problem(net, batch, answer, weights)


def _gradient_problem(net: ComfyDenoiser, batch: Batch, answer: Answer, weights: Sequence[Tensor]) -> str | None:
    """Central differences along the gradient itself, where the signal is largest."""
    probe = Stream("probe").normal_like(answer.x)

    def velocity() -> Tensor:
        return net.velocity("student", answer.x, answer.level, batch.conditions, torch.tensor([2.0]), answer.level / 2)

    output = velocity()
    gradients = torch.autograd.grad(output, weights, probe / 16, materialize_grads=True)
    length = 16 * float(torch.stack([gradient.detach().norm() for gradient in gradients]).norm())
    size, ratios = float(output.detach().norm()), []
    kept = [weight.detach().clone() for weight in weights]

    @torch.no_grad()
    def moved(step: float) -> float:
        for weight, own, gradient in zip(weights, kept, gradients, strict=True):
            torch.add(own, gradient, alpha=16 * step / length, out=weight)
        return float((velocity() * probe).sum()) if step else 0.0

    for move in MOVES if 0 < length < torch.inf else ():
        step = move * size / length
        ratios.append((moved(step) - moved(-step)) / (2 * step * length))
        moved(0)
        log.debug("A move of %g changes the output by %.3f times what the gradient says.", move, ratios[-1])
        if abs(ratios[-1] - 1) < (0.05 if net.dtype == torch.float32 else 0.25):
            return None
    found = f"{min(ratios, key=lambda ratio: abs(ratio - 1)):.2f} times as much as it says" if ratios else "not at all"
    return f"The gradient is wrong: along it, the model's output moves {found}."


@torch.no_grad()
def denoising_problem(net: Denoiser, batch: Batch, prediction: str) -> str | None:
    """Measures the share of its input's noise that the teacher takes for the picture.

    By Tweedie's formula it is the posterior variance over sigma squared, which for latents of variance v is at
    most v / (v + sigma^2). A pair of opposite noises cancels whatever picture the teacher imagines.
    """
    noise = Stream("teacher check").normal(batch.shape, net.device)
    for sigma in () if net.path.is_distilled else SIGMAS:
        level = torch.tensor([sigma / (1 + sigma)])
        if net.path.levels[-1] <= level <= net.path.levels[0]:
            inputs = (noise * float(level), -noise * float(level))
            up, down = (velocity_to_data(x, net.velocity("teacher", x, level, batch.conditions), level) for x in inputs)
            passed = float(((up - down) * noise).mean() / (2 * sigma * noise.square().mean()))
            if not LEAST_PASSED <= passed <= LARGEST_VARIANCE / (LARGEST_VARIANCE + sigma**2):
                return (
                    f"The teacher does not denoise: at sigma {sigma:g} it takes {passed:.0%} of the noise for the "
                    f"picture. It was loaded with the prediction type {prediction}. If that is wrong, put a "
                    "ModelSamplingDiscrete node with the right one in the graph. Otherwise check the model file, the "
                    "LoRAs' strengths and any ModelSampling node."
                )
    return None


def require_sound(
    teacher: Teacher,
    net: ComfyDenoiser,
    batch: Batch,
    answers: Sequence[Answer],
    is_rounded: bool,
    is_random: bool = False,
) -> None:
    """`batch` holds the one item that `answers` are of, as the cache gives it. Random weights denoise nothing."""
    rounding = ROUNDING["quantised" if is_rounded else "exact" if net.dtype == torch.float32 else "half"]
    patched = [teacher_problem(net, batch, answers, rounding), gradient_problem(net, batch, answers[1])]
    problems = (
        patched if is_random else [*patched, denoising_problem(net, batch, prediction_type(teacher.own.sampling))]
    )
    if any(problems):
        cures = [suspects(teacher) * any(patched), "If you are sure of the teacher, set check_teacher: false."]
        text = "\n".join(filter(None, [*problems, *cures]))
        raise FewStepError(text, key="check_teacher", node=next(iter(teacher.patch_nodes), None))


def suspects(teacher: Teacher) -> str:
    """The nodes that patch the model, as a cure."""
    names = ", ".join(label(teacher.graph, key) for key in teacher.patch_nodes)
    return names and f"Leave out what patches the model, {names}, with skip: [{', '.join(teacher.patch_nodes)}]."
