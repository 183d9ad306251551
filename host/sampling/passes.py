"""The noise levels at which an adapter is called in one pass, which is one sampler node's share of a sampling.

The scheduler decides where a pass starts and stops, and how many steps it takes. The adapter places the steps between
as it was trained. A pass ends at the sigma that the graph expects, so any model can go on from its latent alone.
"""

import math
from collections.abc import Callable
from functools import partial, update_wrapper
from itertools import count
from typing import Any, NamedTuple

import comfy.k_diffusion.sampling
import comfy.samplers
import torch
from torch import Tensor
from tqdm.auto import tqdm

from ...adapter_file import AdapterInfo
from ...samplers.noise import ImageNoise, Stream
from ...samplers.placement import Placement
from ...samplers.schedule import Schedule
from ...samplers.updates import sample_flash, sample_shortcut
from ..models.example import controls_of
from ..models.model_schedule import schedule_of

# The step limit of a Flash adapter whose file does not record its trained counts.
MOST_FLASH_STEPS = 8


class Pass(NamedTuple):
    """The sigmas that one sampler node takes with an adapter."""

    sigmas: Tensor
    even_sigmas: Tensor
    """The same steps evenly spread, as `simple` has them. Start and end percents are compared with these."""


@torch.no_grad()
def _run_rule(
    rule: Callable[..., Tensor], model: Any, x: Tensor, sigmas: Tensor, extra_args: dict[str, Any],
    callback: Callable[..., None] | None = None, disable: bool = False,
) -> Tensor:  # fmt: skip
    """Runs one of the trainer's update rules as a ComfyUI sampler function."""
    schedule = schedule_of(model.inner_model.inner_model.model_sampling)
    levels, steps = schedule.path_of(sigmas), count()
    scales = schedule.input_scale(levels).tolist()

    def predict(x: Tensor, _level: Tensor, _next_level: Tensor) -> Tensor:
        step = next(steps)
        x = x * scales[step]
        data = model(x, sigmas[step] * x.new_ones(len(x)), **extra_args)
        if callback:
            callback({"x": x, "i": step, "sigma": sigmas[step], "sigma_hat": sigmas[step], "denoised": data})
        progress.update()
        return data

    if rule is sample_flash:
        fresh_noise = ImageNoise(model.noise, extra_args.get("seed") or 0)
        rule = partial(rule, fresh_noise=fresh_noise, noise_scale=schedule.noise_scale)
    with tqdm(total=len(sigmas) - 1, disable=disable) as progress:
        return rule(predict, x / scales[0], levels) * scales[-1]


class OwnSampler(comfy.samplers.KSAMPLER):
    """The SAMPLER of a FewStep node. It knows the sigmas that the node made, which are taken as they are."""

    def __init__(self, method: str, planned: Pass, guidance: float | None = None) -> None:
        rule: Any = sample_flash if method == "flash" else sample_shortcut
        super().__init__(update_wrapper(partial(_run_rule, rule), rule))
        self.method, self.guidance = method, guidance
        self.even_sigma_of = dict(zip(planned.sigmas.tolist(), planned.even_sigmas.tolist(), strict=True))


def span_positions(info: AdapterInfo | None, schedule: Schedule) -> list[float]:
    """The positions from and to which the adapter was trained."""
    return schedule.position(torch.tensor(info.span).double()).clamp(max=1).tolist() if info else [1.0, 0.0]


def end_positions(schedule: Schedule, sigmas: Tensor) -> tuple[float, float]:
    levels = schedule.path_of(sigmas[[0, -1]])
    start, stop = schedule.position(levels).tolist()
    # Schedulers round the top sigma, and some schedules repeat it, so that its position is not quite 1.
    return 1.0 if levels[0] >= (1 - 1e-6) * schedule.levels[-1] else start, stop


def sigmas_at(schedule: Schedule, positions: Tensor) -> Tensor:
    return schedule.to_sigma(schedule.level(positions)).float()


def trained_pass(info: AdapterInfo | None, schedule: Schedule, steps: int, start: float, stop: float) -> Pass:
    """The trained steps from the position `start` down, squeezed to end at `stop` if another pass takes the rest."""
    length = start - min(stop, span_positions(info, schedule)[1])
    trained, even = (
        sigmas_at(schedule, stop + placement.positions(steps, length) * ((start - stop) / length))
        for placement in (info.placement if info else Placement(), Placement())
    )
    return Pass(trained, even)


def is_plain_model(info: AdapterInfo, schedule: Schedule, sigmas: Tensor) -> bool:
    """At 128 steps or more a Shortcut model behaves as its teacher, and works with any sampler and cfg."""
    return info.method == "shortcut" and not schedule.jumps(schedule.path_of(sigmas)).any()


def plan_pass(info: AdapterInfo, schedule: Schedule, sampler: Any, sigmas: Tensor, is_empty: bool) -> Pass:
    """What the adapter takes in place of `sigmas`. An empty latent starts where the teacher did."""
    if is_plain_model(info, schedule, sigmas):
        return Pass(sigmas, sigmas)
    (high, low), (start, stop) = span_positions(info, schedule), end_positions(schedule, sigmas)
    if is_empty and high > stop:
        start = high
    steps, most = len(sigmas) - 1, max(info.for_steps, default=MOST_FLASH_STEPS)
    if info.method == "flash" and steps > most:
        # Each Flash step draws the picture anew, so its errors add up where a solver's would shrink.
        steps = max(1, round(most * min(1, (start - stop) / (high - low))))
    elif isinstance(sampler, OwnSampler) and sampler.even_sigma_of.keys() >= set(sigmas.tolist()):
        return Pass(sigmas, sigmas.new_tensor([sampler.even_sigma_of[each] for each in sigmas.tolist()]))
    return Pass(*(each.to(sigmas) for each in trained_pass(info, schedule, steps, start, stop)))


def fresh_noise_seed(sampler: Any, seed: int, noise: Tensor, sigmas: Tensor) -> int:
    """The seed of the noise that Flash adds after each step. Adding the same noise twice burns the picture."""
    if not noise.any():
        # This pass continues another, which may have had the same seed.
        return Stream("later pass", seed, f"{sigmas[0]:.3g}").below(2**31)
    if isinstance(sampler, OwnSampler) or not noise.is_cpu:
        return seed
    # On a CPU, `lcm` in ComfyUI v0.3.75 draws the starting noise again.
    first = comfy.k_diffusion.sampling.default_noise_sampler(noise, seed=seed)(None, None)
    return (seed + 1) % 2**64 if torch.equal(first, noise) else seed


def move_windows(this: Pass, conds: dict[str, Any]) -> None:
    """Makes each start and end percent cover the steps that it would at even sigmas. ComfyUI resets them each pass."""
    if torch.equal(this.even_sigmas, this.sigmas):
        return
    pairs = list(zip(this.even_sigmas.tolist(), this.sigmas.tolist(), strict=True))

    def moved(start: float, end: float) -> tuple[float, float]:
        inside = [sigma for even, sigma in pairs if start >= even >= end]
        return max(inside, default=-1.0), min(inside, default=math.inf)

    every_cond = [cond for listed in conds.values() for cond in listed or ()]
    for cond in every_cond:
        if cond.keys() & {"timestep_start", "timestep_end"}:
            window = moved(cond.get("timestep_start", math.inf), cond.get("timestep_end", 0.0))
            cond["timestep_start"], cond["timestep_end"] = window
    for control in set(controls_of(every_cond)):
        if control.timestep_range is not None:
            control.timestep_range = moved(*control.timestep_range)
