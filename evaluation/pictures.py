"""The labelled picture that sets samplers side by side on the same seeds."""

from collections.abc import Mapping, Sequence

from PIL import Image, ImageDraw, ImageFont, ImageOps
from torch import Tensor

MAX_CELL = 320
LABEL_WIDTH, HEADER_HEIGHT, GAP = 190, 24, 3


def comparison_picture(rows: Mapping[str, Sequence[Tensor]], captions: Sequence[str]) -> Image.Image:
    """One labelled row of 8-bit (height, width, 3) pictures per sampler, under their captions."""
    cell = min(MAX_CELL, max(max(picture.shape[:2]) for row in rows.values() for picture in row))
    pitch = cell + GAP
    font = ImageFont.load_default(14)
    longest = max(font.getlength(line) for label in rows for line in label.splitlines())
    margin = max(LABEL_WIDTH, round(longest) + 16)
    sheet = Image.new("RGB", (margin + pitch * len(captions), HEADER_HEIGHT + pitch * len(rows)), "white")
    draw = ImageDraw.Draw(sheet)
    for column, caption in enumerate(captions):
        text = " ".join(caption.split())[:80]
        while draw.textlength(text, font) > cell:
            text = text[:-1]
        draw.text((margin + column * pitch + cell / 2, HEADER_HEIGHT / 2), text, "black", font, "mm")
    for line, (label, row) in enumerate(rows.items()):
        top = HEADER_HEIGHT + line * pitch
        draw.text((8, top + cell / 2), label, "black", font, "lm")
        for column, picture in enumerate(row):
            fitted = ImageOps.pad(Image.fromarray(picture.numpy()), (cell, cell), color="white")
            sheet.paste(fitted, (margin + column * pitch, top))
    return sheet


def steps_label(who: str, steps: int) -> str:
    return f"{who}, {steps} step{'s' * (steps != 1)}"
