"""The labelled picture that sets samplers side by side on the same seeds."""

import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any

from PIL import Image, ImageDraw, ImageFont, ImageOps
from torch import Tensor

MAX_CELL = 320
GAP, LEAST_TEXT_SIZE = 3, 14
# In text sizes.
MOST_LABEL_WIDTH = 30


def _fitted(line: str, width: float, font: Any) -> str:
    """Pillow's own font has no accents, so letters lose them. The report has each prompt in full."""
    letters = unicodedata.normalize("NFKD", " ".join(line.split())[:80])
    line = "".join(letter for letter in letters if not unicodedata.combining(letter))
    while font.getlength(line) > width and line != "...":
        line = line.removesuffix("...")[:-1] + "..."
    return line


def comparison_picture(rows: Mapping[str, Sequence[Tensor]], captions: Sequence[str]) -> Image.Image:
    """One labelled row of 8-bit (height, width, 3) pictures per sampler, under their captions."""
    cell = min(MAX_CELL, max(max(picture.shape[:2]) for row in rows.values() for picture in row))
    size = max(LEAST_TEXT_SIZE, cell // 11)
    font = ImageFont.load_default(size)
    labels = [[_fitted(line, MOST_LABEL_WIDTH * size, font) for line in label.splitlines()] for label in rows]
    margin = max(round(font.getlength(line)) + 16 for label in labels for line in label)
    pitch, header = cell + GAP, size + 10
    sheet = Image.new("RGB", (margin + pitch * len(captions), header + pitch * len(rows)), "white")
    draw = ImageDraw.Draw(sheet)
    for column, caption in enumerate(captions):
        draw.text((margin + column * pitch + cell / 2, header / 2), _fitted(caption, cell, font), "black", font, "mm")
    for number, (label, row) in enumerate(zip(labels, rows.values(), strict=True)):
        top = header + number * pitch
        draw.multiline_text((8, top + cell / 2), "\n".join(label), "black", font, "lm")
        for column, picture in enumerate(row):
            fitted = ImageOps.pad(Image.fromarray(picture.numpy()), (cell, cell), color="white")
            sheet.paste(fitted, (margin + column * pitch, top))
    return sheet


def count_of_steps(steps: int) -> str:
    return "1 step" if steps == 1 else f"{steps} steps"


def steps_label(who: str, steps: int) -> str:
    return f"{who}, {count_of_steps(steps)}"
