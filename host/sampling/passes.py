"""One sampler node's share of a sampling: the sigmas that it really takes, and what it hands to the next node.

An epsilon model's student is trained on lower sigmas than the `simple` scheduler's, and takes those in their place. To
the rest of the graph the scheduler's still hold: for the windows of ControlNets, and for a latent that is passed on.
"""

import copy
import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import comfy.k_diffusion.sampling
import comfy.samplers
import torch
from torch import Tensor

from ...samplers.noise import ImageNoise
from ...samplers.placement import Placement
from ...samplers.schedule import FINEST_STEPS, Schedule
from ..models.example import controls_of
from ..models.model_schedule import schedule_of

# A latent is scaled on its way between nodes, and may be stored in 16 bits.
SAME_LATENT = 0.01


class OwnSampler(comfy.samplers.KSAMPLER):
    """The SAMPLER of a FewStep node, whose sigmas are already the adapter's."""

    def __init__(self, function: Any, stock_sigmas: dict[float, float], guidance: float | None = None) -> None:
        super().__init__(function)
        self.stock_sigmas, self.guidance = stock_sigmas, guidance


@dataclass(frozen=True)
class FreshNoise:
    """The noise that `lcm` adds after each step, which can be taken up again at any step."""

    seed: int | None
    first_noise: Tensor | None
    """Given, each image has its own stream, as under our sampler."""
    steps_done: int = 0

    def sampler(self, like: Tensor) -> Callable[..., Tensor]:
        if self.first_noise is None:
            draw = comfy.k_diffusion.sampling.default_noise_sampler(like, seed=self.seed)
        else:
            streams = ImageNoise(self.first_noise, self.seed or 0)

            def draw(*_: Any) -> Tensor:
                return streams(like)

        for _ in range(self.steps_done):
            draw(None, None)
        return draw


@dataclass(frozen=True)
class Handover:
    """What a pass that stopped early knew beyond the latent that it returned."""

    returned: Tensor
    stock_sigma: float
    sigma: float
    state: Tensor
    noise: FreshNoise
    prediction: Tensor | None

    def is_of(self, latent: Tensor, sigma: Tensor) -> bool:
        if latent.shape != self.returned.shape or not math.isclose(sigma, self.stock_sigma, rel_tol=1e-4):
            return False
        return bool((latent.cpu() - self.returned).norm() <= SAME_LATENT * self.returned.norm())


# ComfyUI passes nothing but the latent between samplers. One that is not found here is taken at its stated sigma.
_handovers: deque[Handover] = deque(maxlen=4)


def _trained_sigmas(schedule: Schedule, placement: Placement, sigmas: Tensor) -> Tensor | None:
    """For any run of steps of the `simple` scheduler. Other sigmas are the user's choice."""
    calls, table = sigmas[sigmas > 0].tolist(), schedule.to_sigma(schedule.levels[1:]).flip(0).tolist()
    # Some schedules repeat their top sigma, so that its position is not 1.
    is_top = math.isclose(sigmas[0], table[0], rel_tol=1e-5)
    start = 0 if is_top else 1 - float(schedule.position(schedule.path_of(sigmas[0])))
    for steps in range(len(calls), FINEST_STEPS + 1):
        first = round(start * steps)
        simple = (table[int(step * (len(table) / steps))] for step in range(first, steps))
        if first + len(calls) <= steps and all(map(partial(math.isclose, rel_tol=1e-5), simple, calls)):
            trained = schedule.to_sigma(schedule.level(placement.positions(steps)[first : first + len(calls)]))
            return torch.cat([trained.to(sigmas), sigmas[len(calls) :]])
    return None


class Pass:
    def __init__(
        self, sampling: Any, placement: Placement, sampler: Any, sigmas: Tensor, noise: Tensor, latent: Tensor,
        extra_args: dict[str, Any],
    ) -> None:  # fmt: skip
        self.sampling, self.schedule, self.sampler, self.latent = sampling, schedule_of(sampling), sampler, latent
        self.sigmas = self.stock_sigmas = self.given_sigmas = sigmas
        is_own, goes_on = isinstance(sampler, OwnSampler), not noise.any()
        self.noise = FreshNoise(extra_args.get("seed"), noise if is_own else None)
        self.prediction: Tensor | None = None
        self.steps_done = 0
        if replace(placement, max_sigma=None) != Placement():
            if is_own:
                self.stock_sigmas = sigmas.new_tensor(
                    [sampler.stock_sigmas.get(each, each) for each in sigmas.tolist()]
                )
            elif goes_on or sigmas[0] >= sampling.sigma_max * (1 - 1e-5):
                trained = _trained_sigmas(self.schedule, placement, sigmas)
                self.sigmas = sigmas if trained is None else torch.cat([sigmas[:1], trained[1:]])
        if goes_on and (earlier := next((each for each in _handovers if each.is_of(latent, sigmas[0])), None)):
            self._take_over(earlier)

    def _take_over(self, earlier: Handover) -> None:
        if earlier.sigma <= self.sigmas[1]:
            return
        self.sigmas = torch.cat([self.sigmas.new_tensor([earlier.sigma]), self.sigmas[1:]])
        self.latent, self.noise = self.latent + (earlier.state - earlier.returned).to(self.latent), earlier.noise
        self.prediction = None if earlier.prediction is None else earlier.prediction.to(self.latent)
        if getattr(self.sampler, "sampler_function", None) in (comfy.k_diffusion.sampling.sample_lcm, sample_flash):
            self.sampler = copy.copy(self.sampler)
            self.sampler.extra_options = self.sampler.extra_options | {"noise_sampler": self.noise.sampler(self.latent)}

    def move_windows(self, conds: dict[str, Any]) -> None:
        """A window covers the steps that it would at the stock sigmas. ComfyUI sets these limits anew each time."""
        if self.stock_sigmas is self.sigmas:
            return
        pairs = list(zip(self.stock_sigmas.tolist(), self.sigmas.tolist(), strict=True))

        def moved(start: float, end: float) -> tuple[float, float]:
            inside = [sigma for stock, sigma in pairs if start >= stock >= end]
            return max(inside, default=-1.0), min(inside, default=math.inf)

        every_cond = [cond for listed in conds.values() for cond in listed or ()]
        for cond in every_cond:
            if cond.keys() & {"timestep_start", "timestep_end"}:
                window = moved(cond.get("timestep_start", math.inf), cond.get("timestep_end", 0.0))
                cond["timestep_start"], cond["timestep_end"] = window
        for control in set(controls_of(every_cond)):
            if control.timestep_range is not None:
                control.timestep_range = moved(*control.timestep_range)

    def watching(self, callback: Callable[..., None] | None) -> Callable[..., None]:
        def note(step: int, prediction: Tensor, *rest: Any) -> None:
            self.prediction, self.steps_done = prediction, step + 1
            if callback:
                callback(step, prediction, *rest)

        return note

    def hand_over(self, result: Tensor) -> Tensor:
        """The latent at the sigma where the graph expects it, so that any model can go on from it."""
        given, reached = self.given_sigmas[-1], self.sigmas[-1]
        if given == 0:
            return result
        returned = result
        if given != reached and self.prediction is not None:
            state = self.sampling.noise_scaling(reached, torch.zeros_like(result), result)
            returned = self.sampling.inverse_noise_scaling(given, self.prediction.lerp(state, given / reached))
        first_noise = None if self.noise.first_noise is None else self.noise.first_noise.cpu()
        noise = replace(self.noise, first_noise=first_noise, steps_done=self.noise.steps_done + len(self.sigmas) - 1)
        prediction = None if self.prediction is None else self.prediction.cpu()
        _handovers.appendleft(
            Handover(returned.cpu().clone(), float(given), float(reached), result.cpu().clone(), noise, prediction)
        )
        return returned


def sample_flash(
    model: Any, x: Tensor, sigmas: Tensor, extra_args: dict[str, Any], noise_sampler: Any = None, **others: Any
) -> Tensor:
    """`lcm`, but an image is the same alone as in its batch."""
    noise_sampler = noise_sampler or FreshNoise(extra_args.get("seed"), model.noise).sampler(x)
    return comfy.k_diffusion.sampling.sample_lcm(model, x, sigmas, extra_args, noise_sampler=noise_sampler, **others)
