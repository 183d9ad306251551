"""One coordinate system for every model: x = (1 - s) data + s noise, at level s and position u."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from .noise import to_device

FlashSpacing = Literal["diffusers", "authors_sd3"]
FINEST_STEPS = 128


def per_row(values: Tensor, like: Tensor) -> Tensor:
    """One value per image (or one for all), shaped to broadcast over `like`."""
    return to_device(values, like.device).reshape(-1, *[1] * (like.ndim - 1))


def add_noise(data: Tensor, noise: Tensor, level: Tensor) -> Tensor:
    s = per_row(level, data)
    return (1 - s) * data + s * noise


def path_velocity(data: Tensor, noise: Tensor) -> Tensor:
    """dx/ds along the straight path from `data` to `noise`."""
    return noise - data


def euler_step(x: Tensor, velocity: Tensor, jump: Tensor) -> Tensor:
    """`x` after its level falls by `jump`."""
    return x - per_row(jump, x) * velocity


def velocity_to_data(x: Tensor, velocity: Tensor, level: Tensor) -> Tensor:
    return euler_step(x, velocity, level)


def data_to_velocity(x: Tensor, data: Tensor, level: Tensor) -> Tensor:
    return (x - data) / per_row(level, x)


@dataclass(frozen=True)
class Schedule:
    """A model's own noise schedule. Of N ascending sigmas, the i-th stands at position (i + 1) / N."""

    levels: Tensor
    is_flow: bool
    noise_scale: float = 1.0
    """The standard deviation of the model's noise, which ModelNoiseScale sets."""

    @classmethod
    def from_sigmas(cls, sigmas: Tensor, is_flow: bool, noise_scale: float = 1.0) -> "Schedule":
        table = torch.cat([torch.zeros(1), sigmas.detach().float().cpu()]).double()
        return cls(table if is_flow else table / (1 + table), is_flow, noise_scale)

    def level(self, position: Tensor) -> Tensor:
        index = position.double().clamp(0, 1) * (len(self.levels) - 1)
        below = index.floor().long().clamp(max=len(self.levels) - 2)
        return torch.lerp(self.levels[below], self.levels[below + 1], index - below).to(position.dtype)

    def position(self, level: Tensor) -> Tensor:
        above = torch.searchsorted(self.levels, level.double()).clamp(1, len(self.levels) - 1)
        low, high = self.levels[above - 1], self.levels[above]
        return ((above - 1 + (level - low) / (high - low)) / (len(self.levels) - 1)).to(level.dtype)

    def to_sigma(self, level: Tensor) -> Tensor:
        return level if self.is_flow else level / (1 - level)

    def to_level(self, sigma: Tensor) -> Tensor:
        return sigma if self.is_flow else sigma / (1 + sigma)

    def path_of(self, sigmas: Tensor) -> Tensor:
        """The levels of a sampler's sigmas, on the CPU and in full precision."""
        return self.to_level(sigmas.cpu().double())

    def jumps(self, path: Tensor) -> Tensor:
        """What a Shortcut model is told at each step down these levels."""
        return embedded_jump(self, path[:-1], path[1:])

    def input_scale(self, level: Tensor) -> Tensor:
        """ComfyUI's x is ours times this."""
        return torch.ones_like(level) if self.is_flow else 1 / (1 - level)


def even_positions(steps: int) -> Tensor:
    return torch.linspace(1, 0, steps + 1, dtype=torch.float64)


def flash_positions(schedule: Schedule, spacing: FlashSpacing, steps: int, denoise: float = 1.0) -> Tensor:
    """The steps that other programs take with a Flash adapter."""
    if spacing == "diffusers":
        # LCMScheduler picks from 50 timesteps, so it cannot take more steps than that.
        grid = max(50, steps)
        calls = 1 - (torch.arange(steps) * grid // steps).double() / grid
    else:
        # Even from the top down to the smallest sigma, which is then shifted a second time.
        lowest = float(schedule.level(torch.tensor(1e-3))) if schedule.is_flow else 1e-3
        calls = torch.linspace(1, lowest, steps, dtype=torch.float64)
    return torch.cat([calls * denoise, calls.new_zeros(1)])


def embedded_jump(schedule: Schedule, level: Tensor, next_level: Tensor) -> Tensor:
    """The jump that a Shortcut model is told of: zero, the plain velocity, at the finest step size."""
    width = schedule.position(level) - schedule.position(next_level)
    # Stock schedulers round to 1/1000, which widens some of 128 steps by 2.4%.
    return torch.where(width <= 1.03 / FINEST_STEPS, 0.0, level - next_level)
