"""The labelled picture that sets samplers side by side on the same seeds."""

import unicodedata
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

from PIL import Image, ImageDraw, ImageFont, ImageOps
from torch import Tensor

MAX_CELL = 320
GAP, LEAST_TEXT_SIZE = 3, 14
# In text sizes.
MOST_LABEL_WIDTH, LINE_HEIGHT = 30, 1.3
# Pillow's own font has little but ASCII. These come with Windows, macOS and most of Linux, the last ones for CJK.
SYSTEM_FONTS = ["segoeui.ttf", "Arial Unicode.ttf", "DejaVuSans.ttf", "LiberationSans-Regular.ttf"]
SYSTEM_FONTS += ["msyh.ttc", "malgun.ttf", "NotoSansCJK-Regular.ttc", "wqy-zenhei.ttc"]


@cache
def _fonts(size: int) -> list[Any]:
    fonts = [ImageFont.load_default(size)]
    for name in SYSTEM_FONTS:
        with suppress(OSError):
            fonts.append(ImageFont.truetype(name, size))
    return fonts


def _lacks(font: Any, letter: str) -> bool:
    """A font draws all that it lacks as the same box."""
    return not letter.isascii() and bytes(font.getmask(letter)) == bytes(font.getmask("\U0010fffd"))


def _fitted(line: str, width: float, size: int) -> tuple[str, Any]:
    """In the font that has most of its letters. Those that it lacks lose their accents, or become question marks."""
    line = unicodedata.normalize("NFC", " ".join(line.split())[:80])
    font = min(_fonts(size), key=lambda font: sum(_lacks(font, letter) for letter in line))
    for letter in {letter for letter in line if _lacks(font, letter)}:
        line = line.replace(letter, unicodedata.normalize("NFKD", letter).encode("ascii", "ignore").decode() or "?")
    while font.getlength(line) > width:
        line = line.removesuffix("...")[:-1] + "..." * (len(line) > 4)
    return line, font


def comparison_picture(rows: Mapping[str, Sequence[Tensor]], captions: Sequence[str]) -> Image.Image:
    """One labelled row of 8-bit (height, width, 3) pictures per sampler, under their captions."""
    cell = min(MAX_CELL, max(max(picture.shape[:2]) for row in rows.values() for picture in row))
    size = max(LEAST_TEXT_SIZE, cell // 11)
    labels = [[_fitted(line, MOST_LABEL_WIDTH * size, size) for line in label.splitlines()] for label in rows]
    margin = max(round(font.getlength(line)) + 16 for label in labels for line, font in label)
    pitch, header = cell + GAP, size + 10
    sheet = Image.new("RGB", (margin + pitch * len(captions), header + pitch * len(rows)), "white")
    draw = ImageDraw.Draw(sheet)
    for column, caption in enumerate(captions):
        text, font = _fitted(caption, cell, size)
        draw.text((margin + column * pitch + cell / 2, header / 2), text, "black", font, "mm")
    for number, (label, row) in enumerate(zip(labels, rows.values(), strict=True)):
        top = header + number * pitch
        for place, (text, font) in enumerate(label):
            draw.text(
                (8, top + cell / 2 + (place - (len(label) - 1) / 2) * LINE_HEIGHT * size), text, "black", font, "lm"
            )
        for column, picture in enumerate(row):
            fitted = ImageOps.pad(Image.fromarray(picture.numpy()), (cell, cell), color="white")
            sheet.paste(fitted, (margin + column * pitch, top))
    return sheet


def count_of_steps(steps: int) -> str:
    return f"{steps} step{'s' * (steps != 1)}"


def steps_label(who: str, steps: int) -> str:
    return f"{who}, {count_of_steps(steps)}"
