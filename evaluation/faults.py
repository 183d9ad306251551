"""Names the faults that people see at once, and that DINOv2 misses in a picture that was shrunk for it."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import functional

from .metrics import is_clearly_above, mean_of

# Each fault's measure, and the least mean change in it that counts. A measure is a logarithm, so 0.1 is about 10%.
FAULTS = {
    "blur": ("sharpness", -0.15),
    "grain": ("noise", 0.2),
    "a grid": ("grid", 0.15),
    "burnt colour": ("saturation", 0.07),
    "faded colour": ("saturation", -0.1),
    "harsh contrast": ("contrast", 0.1),
    "weak contrast": ("contrast", -0.1),
    "lost variety between seeds": ("variety", -0.3),
    "an ignored prompt": ("adherence", -0.4),
    "lost motion": ("motion", -0.2),
    "flicker": ("flicker", 0.25),
}
# How often chance may name one fault. It is low because all of them are tried.
FALSE_ALARMS = 0.004
# Latent cells and patches are 8 or 16 pixels wide, so the grids that they leave repeat within this.
GRID_PERIOD = 16
MOTION_SIDE = 48


def _detail(grey: Tensor) -> Tensor:
    """How each pixel differs from its neighbours."""
    return grey - functional.avg_pool2d(grey, 3, 1, 1, count_include_pad=False)


def picture_measures(picture: Tensor) -> dict[str, Tensor]:
    """Of an 8-bit (height, width, 3) picture at its own size. The constants keep invisible amounts from counting."""
    grey = picture.float().mean(-1)[None]
    fine, coarse = _detail(grey), _detail(functional.avg_pool2d(grey, 4, ceil_mode=True))
    # Grain shows in the flattest parts, where the picture has no detail of its own.
    flattest = functional.avg_pool2d(fine.abs(), 8, ceil_mode=True).quantile(0.1)
    # Averaging over all tiles keeps only what repeats. Strong edges are clipped, or they look like grid lines.
    padded = functional.pad(fine.clamp(-4, 4), (0, -fine.shape[2] % GRID_PERIOD, 0, -fine.shape[1] % GRID_PERIOD))
    tiles = functional.pixel_unshuffle(padded, GRID_PERIOD).flatten(1)
    amounts = {
        "sharpness": (fine.std() + 0.1) / (coarse.std() + 0.1),
        "noise": flattest + 0.3,
        "grid": tiles.mean(1).std() + tiles.abs().mean(1).std() + 0.2,
        "saturation": (picture.amax(-1) - picture.amin(-1)).float().mean() + 2,
        "contrast": grey.std() + 2,
    }
    return {name: amount.log() for name, amount in amounts.items()}


def clip_measures(clip: Tensor) -> dict[str, Tensor]:
    """Of all the frames of an 8-bit (frames, height, width, 3) clip. A still picture has none."""
    if len(clip) < 3:
        return {}
    small = torch.cat([functional.adaptive_avg_pool2d(frame.float().mean(-1)[None], MOTION_SIDE) for frame in clip])
    steps, net = small.diff(dim=0).abs(), (small[2:] - small[:-2]).abs()
    # Motion changes a pixel steadily. Flicker is the part of a change that the next frame takes back.
    undone = steps[1:] + steps[:-1] - net
    return {"motion": (steps.mean() + 0.1).log(), "flicker": (undone.mean() + 0.3).log()}


def seed_pairs(features: Tensor, prompts: int) -> tuple[Tensor, Tensor]:
    """Unit features of pairs of pictures that share a prompt. Picture i has prompt i % `prompts`."""
    unit, firsts = functional.normalize(features), torch.arange(max(0, len(features) - prompts))
    firsts = firsts[firsts // prompts % 2 == 0]
    return unit[firsts], unit[firsts + prompts]


def changes_between_seeds(features: Tensor, own: Tensor, prompts: int) -> dict[str, Tensor]:
    """For each pair of seeds, how the variety and the adherence to the prompt differ from those of `own`."""
    (first, second), (own_first, own_second) = seed_pairs(features, prompts), seed_pairs(own, prompts)
    average = functional.normalize(own).mean(0)

    def variety(one: Tensor, other: Tensor) -> Tensor:
        return (1.02 - (one * other).sum(1)).log()

    def adherence(one: Tensor, other: Tensor) -> Tensor:
        """A picture that follows its prompt is nearer to the user's on another seed than to their average one."""
        return (one * (own_second - average) + other * (own_first - average)).sum(1) / 2

    usual = adherence(own_first, own_second)
    return {
        "variety": variety(first, second) - variety(own_first, own_second),
        "adherence": (adherence(first, second) - usual) / usual.mean().clamp(min=0.1),
    }


def named_faults(changes: Mapping[str, Tensor]) -> tuple[str, ...]:
    """`changes` holds each measure's differences from the user's own pictures."""
    found = []
    for fault, (measure, least) in FAULTS.items():
        if measure in changes:
            shares = changes[measure] / least
            # Clipped, or a few pictures with a very large change would widen the error and hide the fault.
            if shares.mean() > 1 and is_clearly_above(mean_of(shares.clamp(-2, 2)), len(shares), FALSE_ALARMS):
                found.append(fault)
    return tuple(found)
