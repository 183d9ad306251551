"""What is checked on the user's own pipeline before hours are spent on it."""

import logging
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, NamedTuple

import comfy.utils
import torch
from torch import Tensor, nn

from ...host.capture.teacher import Teacher
from ...host.models.example import Example
from ...host.models.loading import unload_from_card
from ...host.models.model_schedule import prediction_type
from ...host.network.denoiser import ComfyDenoiser
from ...host.network.quantised import rounded_layers
from ...host.network.recording import resampled_sigmas
from ...samplers.noise import Stream
from ...samplers.schedule import add_noise, velocity_to_data
from ...training.contract import Batch, Denoiser
from ...training.low_rank import UP
from .blame import UnsoundTeacher

log = logging.getLogger("fewstep")
# The rollout is compared with ComfyUI's sampling on this many steps. On two, most samplers are the same.
STEPS = 3
# Its end may be off by this many times the measured rounding, plus a floor for each unit of cfg.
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


def stock_picture(teacher: Teacher, example: Example) -> Any:
    """The finished latent of a short sampling that ComfyUI itself loads and runs. Call it before `take_over`."""
    sampler, noise = teacher.rollout_sampler, example.noise(0)
    # A rollout seeds the global generator with 0. Another seed here exposes a random node, but a sampler that
    # adds noise may draw from it too.
    torch.manual_seed(0 if sampler.adds_noise else 1)
    teacher.reset_patches()
    picture = replace(example, sampler=sampler.sampler, sigmas=resampled_sigmas(example.sigmas, STEPS)).sample(noise, 0)
    unload_from_card()
    return picture


def packed(latent: Any) -> Tensor:
    """A video with sound as one tensor, as the model takes it."""
    return comfy.utils.pack_latents(latent.unbind())[0] if latent.is_nested else latent


@torch.no_grad()
def teacher_problem(net: ComfyDenoiser, batch: Batch, picture: Any) -> str | None:
    """Compares the end of a rollout with `stock_picture`, within the rounding of this model on this device."""
    row, picture, stream = batch.conditions[0], packed(picture).cpu(), Stream("rounding")
    example, noise = row.example, packed(row.example.noise(0)).to(net.device)
    if not picture.isfinite().all():
        return "The graph's own sampler gives NaN."

    def start_and_end(seed: int = 0, nudge: float = 0.0) -> list[Tensor]:
        own_noise, latent = (part * (1 + nudge * stream.normal_like(part)) for part in (noise, row.latent))
        levels, states, _ = net.roll_out(own_noise, [replace(row, latent=latent)], example.guidance, STEPS, seed)
        # ComfyUI returns an unfinished latent at the scale of its data.
        return [packed(net.samples(state / (1 - levels[-1]), row)) for state in (states[0], states[-1])]

    def distance(other: Tensor) -> float:
        return float((other - end).norm() / (start - end).norm())

    def scale_channels(_layer: nn.Module, _inputs: Any, output: Tensor) -> Tensor:
        return output * (1 + FP8_ERROR * stream.normal(output.shape[-1:], output.device)).to(output.dtype)

    start, end = start_and_end()
    error, floor = distance(picture), FLOOR * max(2, example.cfg)
    log.debug("The teacher differs from its sampler by %.1e.", error)
    if error <= floor:
        return None
    # Changing the input's last bit makes every layer round anew. ComfyUI also rounds 8-bit layers in other ways than
    # training does, depending on the card and on how much it loads.
    with ExitStack() as hooks:
        for layer in rounded_layers(net.model.diffusion_model):
            hooks.enter_context(layer.register_forward_hook(scale_channels))
        rounding = distance(start_and_end(nudge=torch.finfo(net.dtype).eps)[1])
    log.debug("Rounding moves the teacher by %.1e.", rounding)
    if error <= (limit := MARGIN * rounding + floor):
        return None
    if not net.sampler.adds_noise and (change := distance(start_and_end(seed=1)[1])) > limit:
        return f"From the same noise, the teacher's picture changes by {change:.0%}: a node is random."
    return f"The teacher's picture differs from your sampler's by {error:.1%}. Rounding explains {rounding:.1%}."


def gradient_problem(net: ComfyDenoiser, batch: Batch, x: Tensor, level: Tensor) -> str | None:
    """Moves the LoRA's up matrices in several directions, and asks whether the gradient predicts the output's movement.

    A random direction sees a path that is cut, since it does not depend on the gradient under test. The gradient's
    own direction sees a part that is too large. Moving only the matrices with the least gradient sees a small cut.
    """
    weights = [weight for name, weight in net.trainable("student").items() if name.endswith(UP)]
    step, stream = BF16_STEP if net.dtype == torch.bfloat16 else STEP, Stream("probe")

    def velocity() -> Tensor:
        return net.velocity("student", x, level, batch.conditions, torch.tensor([2.0]), level / 2)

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
    noise = net.schedule.noise_scale * Stream("teacher check").normal(batch.shape, net.device)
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


def require_sound(teacher: Teacher, net: ComfyDenoiser, batch: Batch, picture: Any, is_random: bool = False) -> None:
    """`batch` holds the one item that `picture` is of, as the cache gives it. Random weights denoise nothing."""
    latent, level = batch.conditions[0].latent, net.path.levels[[3 * (len(net.path.levels) - 1) // 4]]
    x = add_noise(latent, net.schedule.noise_scale * Stream("check").normal_like(latent), level)
    found = {"teacher": teacher_problem(net, batch, picture), "gradient": gradient_problem(net, batch, x, level)}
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
