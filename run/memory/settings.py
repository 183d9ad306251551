"""Chooses the fastest settings that fit a card, and the next leaner ones. None of them changes what is learnt."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache

from ...training.config import Config

# The rest is for the driver's context, the desktop, fragmentation, and prompts longer than the one tried.
SHARE_OF_CARD, SHARE_OF_FREE = 0.8, 0.92
OFFLOAD_GRAIN, OFFLOAD_STEP = 20, 0.15


@dataclass(frozen=True)
class MemorySettings:
    images: int
    """In a pass with gradients."""
    teacher_images: int
    """In a pass without, as of a rollout."""
    checkpointing: bool
    offload: float

    def __str__(self) -> str:
        offload = f"{self.offload:.0%} of the blocks offloaded" if self.offload else "no offload"
        checkpointing = "on" if self.checkpointing else "off"
        sizes = f"{self.images} per pass, {self.teacher_images} per teacher pass"
        return f"{sizes}, checkpointing {checkpointing}, {offload}"


@dataclass(frozen=True)
class Limits:
    """What the user left to choose. None is free."""

    images_per_update: int
    most_images: int
    checkpointing: bool | None = None
    offload: float | None = None

    @classmethod
    def of(cls, config: Config, user_set_keys: frozenset[str]) -> "Limits":
        return cls(
            config.images_per_update,
            config.batch_size if "batch_size" in user_set_keys else config.images_per_update,
            config.gradient_checkpointing if "gradient_checkpointing" in user_set_keys else None,
            None if config.offload == "auto" else config.offload,
        )


def choose(
    capacity: int,
    peak_bytes: Callable[[MemorySettings], float],
    limits: Limits,
    block_bytes: int,
    taken: int = 0,
    clock: Callable[[MemorySettings], float] | None = None,
) -> MemorySettings:
    """The least offload, then the largest passes. If nothing fits, the leanest settings that `limits` allow.

    Other programs have `taken` some of the card's `capacity`, in bytes.
    `peak_bytes` is infinite where memory ran out. `clock` gives the seconds per image, and decides between a larger
    pass with checkpointing and a smaller one without. With none the larger wins, as it launches fewer kernels.
    """
    budget, peak_bytes = min(SHARE_OF_CARD * capacity, SHARE_OF_FREE * (capacity - taken)), cache(peak_bytes)

    def first_fitting(candidates: list[MemorySettings]) -> MemorySettings | None:
        return next((fit for fit in candidates if peak_bytes(fit) <= budget), None)

    def largest_pass(like: MemorySettings, most: int) -> MemorySettings | None:
        return first_fitting([replace(like, images=count, teacher_images=count) for count in _halvings(most)])

    fit = MemorySettings(1, 1, limits.checkpointing is not False, limits.offload or 0.0)
    if limits.offload is None:
        fit = _least_offload(fit, peak_bytes, budget, block_bytes)
    if peak_bytes(fit) > budget:
        return fit
    fit = largest_pass(fit, limits.most_images) or fit
    plain = largest_pass(replace(fit, checkpointing=False), fit.images) if limits.checkpointing is None else None
    if plain and (plain.images == fit.images or (clock and clock(plain) < clock(fit))):
        fit = plain
    larger = [count for count in _halvings(limits.images_per_update) if count > fit.images]
    return first_fitting([replace(fit, teacher_images=count) for count in larger]) or fit


def step_down(fit: MemorySettings, limits: Limits) -> MemorySettings | None:
    """What to try when `fit` has run out of memory, if anything is left."""
    if fit.teacher_images > fit.images:
        return replace(fit, teacher_images=max(fit.images, _half(fit.teacher_images)))
    if not fit.checkpointing and limits.checkpointing is None:
        return replace(fit, checkpointing=True)
    if fit.images > 1:
        return replace(fit, images=_half(fit.images), teacher_images=_half(fit.images))
    if fit.offload < 1 and limits.offload is None:
        return replace(fit, offload=min(1.0, fit.offload + OFFLOAD_STEP))
    return None


def _least_offload(
    fit: MemorySettings, peak_bytes: Callable[[MemorySettings], float], budget: float, block_bytes: int
) -> MemorySettings:
    """Each offloaded byte is a byte off the peak, so one measurement says about how many must go."""
    grain = max(1, block_bytes) / OFFLOAD_GRAIN
    grains = max(0, math.ceil((block_bytes - budget) / grain))
    while grains < OFFLOAD_GRAIN and (peak := peak_bytes(replace(fit, offload=grains / OFFLOAD_GRAIN))) > budget:
        grains += math.ceil((peak - budget) / grain) if math.isfinite(peak) else 1
    return replace(fit, offload=min(1.0, grains / OFFLOAD_GRAIN))


def _half(count: int) -> int:
    return -(-count // 2)


def _halvings(count: int) -> list[int]:
    return [count] if count == 1 else [count, *_halvings(_half(count))]
