"""The self-contained HTML report of a finished run."""

import base64
import io
from pathlib import Path
from statistics import fmean
from typing import Any

from jinja2 import Environment
from PIL import Image

from ..files import replacing

CURVE_POINTS = 150
TEMPLATE = Path(__file__).with_name("report.html")


def _curve(points: list[tuple[int, float]]) -> dict[str, Any]:
    stride = -(-len(points) // CURVE_POINTS)
    values = [fmean(value for _, value in points[first : first + stride]) for first in range(0, len(points), stride)]
    low, high = min(values), max(values)
    # A constant stays a flat line, whatever its rounding noise.
    span = max(high - low, 0.01 * abs(high)) or 1
    line = " ".join(
        f"{300 * index / max(1, len(values) - 1):.1f},{100 - 100 * (value - low) / span:.1f}"
        for index, value in enumerate(values)
    )
    return {"line": line, "low": low, "high": high, "first": points[0][0], "last": points[-1][0]}


def write_report(
    path: Path,
    settings: dict[str, Any],
    history: dict[str, list[tuple[int, float]]],
    picture: Image.Image,
    captions: list[str],
    scores: dict[str, dict[str, float]],
    note: str,
) -> None:
    png = io.BytesIO()
    picture.save(png, "PNG")
    template = Environment(autoescape=True).from_string(TEMPLATE.read_text(encoding="utf-8"))
    page = template.render(
        config=settings,
        curves={name: _curve(points) for name, points in sorted(history.items())},
        picture=base64.b64encode(png.getvalue()).decode(),
        captions=captions,
        scores=scores,
        measures=list(dict.fromkeys(measure for row in scores.values() for measure in row)),
        note=note,
    )
    with replacing(path) as scratch:
        scratch.write_text(page, encoding="utf-8")
