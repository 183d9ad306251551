"""Tells a run that has blown up from one whose loss only swings, as it does tenfold between healthy updates."""

from collections.abc import Sequence
from statistics import median, quantiles

Curve = Sequence[tuple[int, float]]
# Latents have about unit variance, so a student that gave only zeros would stay under this loss.
ABSURD_LOSS, ABSURD_RISE, ABSURD_UPDATES = 3.0, 10, 3
# A slower ruin: most of a window is several times worse than the start was, and not merely near zero.
WINDOW, LASTING_RISE, LEAST_LASTING_LOSS = 20, 5, 0.2


def is_absurd(curve: Curve, back: int = 1) -> bool:
    return len(curve) > back and curve[-back][1] > max(ABSURD_LOSS, ABSURD_RISE * curve[0][1])


def diverged_at(curve: Curve, is_over: bool) -> int | None:
    """The first step of the stretch that shows the run to have diverged, if it has."""
    count = min(ABSURD_UPDATES, len(curve) - 1) if is_over else ABSURD_UPDATES
    if count > 0 and all(is_absurd(curve, back) for back in range(1, count + 1)):
        return curve[-count][0]
    if len(curve) >= 2 * WINDOW:
        start = quantiles(loss for _, loss in curve[:WINDOW])[-1]
        if median(loss for _, loss in curve[-WINDOW:]) > max(LEAST_LASTING_LOSS, LASTING_RISE * start):
            return curve[-WINDOW][0]
    return None
