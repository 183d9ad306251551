"""A run's quality against its training time, and what another hour is likely to bring."""

import json
import math
import time
from contextlib import suppress
from typing import TypedDict

from ..errors import FewStepError
from ..training.controller import LEAST_GAIN
from .storage.folder import RunFolder

HOUR = 3600


class Point(TypedDict):
    step: int
    seconds: float
    distance: float
    error: float
    ends_round: bool


def outlook(points: list[Point]) -> str:
    """Each doubling of the time is taken to gain the share that the last one did."""
    ends = [point for point in points if point["ends_round"]]
    if len(ends) < 2:
        return "After its second round, the run can tell what more training will bring."
    before, now = ends[-2:]
    ratio = now["distance"] / before["distance"]
    if ratio > 1 - LEAST_GAIN / 2:
        return "The last round gained nothing, so another hour is unlikely to help."
    # Learning slows down, so at most three doublings are foreseen.
    doublings = min(3, math.log2(1 + HOUR / now["seconds"])) / max(1, math.log2(now["step"] / before["step"]))
    return f"Another hour is likely to bring the pictures about {1 - ratio**doublings:.0%} nearer to the teacher's."


def read_points(folder: RunFolder) -> list[Point]:
    try:
        return json.loads(folder.rounds.read_bytes())["points"]
    except (OSError, ValueError, LookupError, TypeError):
        return []


class Curve:
    """The held-out distance against training time. It is not in the save, which must not depend on the clock."""

    def __init__(self, folder: RunFolder, step: int) -> None:
        self.folder, self.points = folder, [point for point in read_points(folder) if point["step"] <= step]
        self._origin = time.monotonic() - (self.points[-1]["seconds"] if self.points else 0)

    def add(self, step: int, distance: float, error: float, ends_round: bool) -> None:
        seconds = time.monotonic() - self._origin
        self.points.append(Point(step=step, seconds=seconds, distance=distance, error=error, ends_round=ends_round))
        with suppress(FewStepError), self.folder.writing(self.folder.rounds) as scratch:
            scratch.write_text(json.dumps({"points": self.points, "outlook": outlook(self.points)}))
