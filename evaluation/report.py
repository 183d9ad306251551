"""The self-contained HTML report of a finished run."""

import base64
import io
from pathlib import Path, PurePath
from statistics import fmean
from typing import Any

from jinja2 import Environment
from PIL import Image

CURVE_POINTS = 150
TEMPLATE = Path(__file__).with_name("report.html")
PATH_KEYS = ("output", "workflow", "data", "validation")
COLUMNS = {
    "look": ("Look", "{:.0f}"),
    "likeness": ("Likeness", "{0.value:.0f}"),
    "speed": ("Speed", "{:.1f}x"),
    "seconds": ("Seconds", "{:.3g}"),
    "kid": ("KID", "{!s}"),
    "clip_score": ("CLIP score", "{!s}"),
}
MEANINGS = {
    "held_out": "How far the adapter is from the teacher on pictures that it never trains on. It should fall.",
    "distil": "The error against the teacher's jump. It falls fast, and may rise a little when DMD starts.",
    "colour": "The error in each picture's overall colour and brightness. It should fall.",
    "perceptual": "The same error, as the teacher's hidden layers see it. It should fall.",
    "dmd": "How hard samples are pushed towards the teacher's. It need not fall.",
    "critic": "How well the critic denoises the student's samples. It should level out.",
    "adversarial": "How easily the discriminator spots the student. It should swing around a level.",
    "discriminator": "The discriminator's own error. Near zero, it has won and teaches little.",
    "flow": "The plain denoising error. It falls to a floor well above zero.",
}
GRADIENT_MEANING = "The size of the gradient before clipping. A lasting rise means that lr is too high."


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


def _order(curve: tuple[str, Any]) -> tuple[bool, bool, str]:
    return curve[0] != "held_out", "gradient" in curve[0], curve[0]


def _shown(settings: dict[str, Any]) -> dict[str, Any]:
    """Those that are set. A file keeps only its name, since the train node's are in a folder that is gone."""
    named = {key: PurePath(value).name for key in PATH_KEYS if (value := settings.get(key))}
    return {key: value for key, value in (settings | named).items() if value not in (None, "", [], {})}


def report_page(
    picture: Image.Image, history: dict[str, list[tuple[int, float]]], settings: dict[str, Any], **parts: Any
) -> str:
    """`parts` are the template's title, verdict, usage, captions, scores, samples, teacher and warnings."""
    png = io.BytesIO()
    picture.save(png, "PNG")
    template = Environment(autoescape=True).from_string(TEMPLATE.read_text(encoding="utf-8"))
    return template.render(
        curves={name: _curve(points) for name, points in sorted(history.items(), key=_order)},
        meanings={name: MEANINGS.get(name, GRADIENT_MEANING if "gradient" in name else "") for name in history},
        picture=base64.b64encode(png.getvalue()).decode(),
        settings=_shown(settings),
        columns=COLUMNS,
        **parts,
    )
