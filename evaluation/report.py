"""The self-contained HTML report of a finished run."""

import base64
import io
from collections.abc import Sequence
from pathlib import Path, PurePath
from statistics import fmean
from typing import Any

from jinja2 import Environment
from PIL import Image
from torch.nn import functional

from .judge import ScoredSetup

CURVE_POINTS = 150
WORST_PAIRS, CROP_SIDE, PAIR_SIDE = 3, 256, 384
TEMPLATE = Path(__file__).with_name("report.html")
PATH_KEYS = ("output", "workflow", "data", "validation")
COLUMNS = {
    "likeness": ("Likeness", "{:.0f}"),
    "look": ("Look", "{:.0f}"),
    "faults": ("Faults", None),
    "speed": ("Speed", "{:.1f}x"),
    "seconds": ("Seconds", "{:.3g}"),
    "kid": ("KID", "{:.2f}"),
    "clip_score": ("CLIP score", "{:.2f}"),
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


def _progress(points: Sequence[Any]) -> dict[str, Any]:
    """The held-out distance against the training time. Both axes start at zero."""
    seconds = max(point["seconds"] for point in points) or 1
    top = max(point["distance"] + point["error"] for point in points) or 1
    marks = [
        (300 * point["seconds"] / seconds, 100 - 100 * point["distance"] / top, 100 * point["error"] / top)
        for point in points
    ]
    return {"marks": marks, "minutes": seconds / 60, "top": top}


def _embedded(picture: Image.Image) -> str:
    png = io.BytesIO()
    picture.save(png, "PNG")
    return f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"


def worst_pairs(own: ScoredSetup, row: ScoredSetup, captions: Sequence[str]) -> list[dict[str, Any]]:
    """The pictures that are least like the user's, each with a full-size crop of where the two differ most."""
    pairs = []
    for number in row.score.likenesses[: len(row.shown)].argsort()[:WORST_PAIRS].tolist():
        both = own.shown[number], row.shown[number]
        pictures, crops = [Image.fromarray(each.numpy()) for each in both], []
        if min(pictures[0].size) > CROP_SIDE:
            difference, stride = (both[0].float() - both[1]).abs().mean(-1), CROP_SIDE // 4
            by_place = functional.avg_pool2d(difference[None], CROP_SIDE, stride)[0]
            top, left = (stride * place for place in divmod(int(by_place.argmax()), by_place.shape[1]))
            crops = [picture.crop((left, top, left + CROP_SIDE, top + CROP_SIDE)) for picture in pictures]
            for picture in pictures:
                picture.thumbnail((PAIR_SIDE, PAIR_SIDE))
        pairs.append({"caption": captions[number % len(captions)], "pictures": pictures, "crops": crops})
    return pairs


def _order(curve: tuple[str, Any]) -> tuple[bool, bool, str]:
    """The held-out distance comes first, and the gradients last."""
    return curve[0] != "held_out", "gradient" in curve[0], curve[0]


def _shown(settings: dict[str, Any]) -> dict[str, Any]:
    """Those that are set. A file keeps only its name, since the train node's are in a folder that is gone."""
    named = {key: PurePath(value).name for key in PATH_KEYS if (value := settings.get(key))}
    return {key: value for key, value in (settings | named).items() if value not in (None, "", [], {})}


def report_page(
    history: dict[str, list[tuple[int, float]]], settings: dict[str, Any], points: Sequence[Any], **parts: Any
) -> str:
    """`points` are those of the quality against time. `parts` go to the template as they are."""
    template = Environment(autoescape=True).from_string(TEMPLATE.read_text(encoding="utf-8"))
    return template.render(
        curves={name: _curve(points) for name, points in sorted(history.items(), key=_order)},
        meanings={name: MEANINGS.get(name, GRADIENT_MEANING if "gradient" in name else "") for name in history},
        progress=_progress(points) if points else None,
        embedded=_embedded,
        settings=_shown(settings),
        columns=COLUMNS,
        **parts,
    )
