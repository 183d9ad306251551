"""Reads pictures as a viewer shows them, fits them to a size, and makes the companions that a task lacks."""

import io
import struct
import warnings
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from PIL import ExifTags, Image, ImageChops, ImageCms, ImageOps, PngImagePlugin
from torch import Tensor

from ...errors import FewStepError
from ...samplers.noise import Stream
from .samples import BAD_FILE, Blob, Size

MAX_PIXELS = 160_000_000
MAX_IMAGE_BYTES = 1 << 30
# Photoshop's edit history can exceed Pillow's limit of 1 MB for one text. The limit for all texts still holds.
PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY
# Resizing makes a float picture overshoot a little.
FLOAT_SLACK = 0.1
FORMATS = ("PNG", "JPEG", "WEBP", "BMP", "TIFF", "GIF", "AVIF")
TASK_COMPANIONS = {
    "text": (),
    "inpaint": ("mask",),
    "upscale": ("lowres",),
    "canny": ("control",),
    "depth": ("control",),
    "face_swap": ("mask", "face"),
    "edit": ("face",),
}
TASKS_THAT_NEED_FILES = ("depth", "face_swap")


def open_undecoded(blob: Blob) -> Image.Image:
    Image.init()
    too_large = FewStepError(f"over the limit of {MAX_PIXELS // 10**6} megapixels")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)
            stream = io.BytesIO(blob.read(MAX_IMAGE_BYTES))
            picture = Image.open(stream, formats=[name for name in FORMATS if name in Image.OPEN])
    except Image.DecompressionBombError:
        raise too_large from None
    except Image.UnidentifiedImageError:
        raise FewStepError("not a readable image") from None
    if picture.width * picture.height > MAX_PIXELS:
        raise too_large
    return picture


def open_picture(blob: Blob) -> Image.Image:
    """Upright 8-bit sRGB, with any transparency laid over white."""
    picture = _upright(open_undecoded(blob))
    profile = picture.info.get("icc_profile")
    if picture.mode == "F":
        picture = Image.fromarray(_float_greys(np.asarray(picture)))
    if picture.mode.startswith("I"):
        # Pillow clips 16-bit greys, the usual format of depth maps, to white.
        picture = Image.fromarray((np.asarray(picture).clip(0, 65535) >> 8).astype(np.uint8))
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return _in_srgb(picture, profile) if profile else picture.convert("RGB")


def _in_srgb(picture: Image.Image, profile: bytes) -> Image.Image:
    plain, srgb = picture.convert("RGB"), ImageCms.createProfile("sRGB")
    try:
        source = picture if picture.mode == "CMYK" else plain
        shown: Any = ImageCms.profileToProfile(source, io.BytesIO(profile), srgb, outputMode="RGB")
    except ImageCms.PyCMSError:
        return plain  # A damaged profile, or that of a grey mask or depth map, whose values are meant as they are.
    # Most profiles are variants of sRGB, for which converting would only add rounding errors.
    return shown if np.asarray(ImageChops.difference(shown, plain)).max() > 1 else plain


def _upright(picture: Image.Image) -> Image.Image:
    picture.load()
    # Viewers ignore EXIF data that they cannot read.
    with suppress(*BAD_FILE, TypeError, struct.error):
        # Pillow writes the EXIF data again after turning a picture, and would fail on any odd tag.
        for tag in picture.getexif().keys() - {ExifTags.Base.Orientation}:
            del picture.getexif()[tag]
        ImageOps.exif_transpose(picture, in_place=True)
    return picture


def _float_greys(values: np.ndarray) -> np.ndarray:
    if values.min() >= -FLOAT_SLACK and values.max() <= 1 + FLOAT_SLACK:
        return (values.astype(np.float64).clip(0, 1) * 255).round().astype(np.uint8)
    if np.array_equal(values, values.round().clip(0, 255)):
        return values.astype(np.uint8)
    raise FewStepError(f"its values run from {values.min():g} to {values.max():g}. Scale them to between 0 and 1")


def fit(picture: Image.Image, size: Size) -> Tensor:
    """Scaled and centre-cropped, as (height, width, 3) in [0, 1]."""
    return torch.from_numpy(np.array(ImageOps.fit(picture, size, Image.Resampling.LANCZOS))) / 255


def random_mask(size: Size, stream: Stream) -> Tensor:
    mask = torch.zeros(size[1], size[0], 3)
    for _ in range(1 + stream.below(3)):
        width, height = (round(side * float(stream.uniform(1, 0.2, 0.7))) for side in size)
        left, top = stream.below(size[0] - width + 1), stream.below(size[1] - height + 1)
        mask[top : top + height, left : left + width] = 1
    return mask


def canny_edges(image: Tensor) -> Tensor:
    from kornia.filters import canny

    # The defaults of ComfyUI's Canny node.
    return canny(image.movedim(-1, 0)[None], 0.4, 0.8)[1][0].movedim(0, -1).expand(-1, -1, 3)


def task_pictures(opened: dict[str, Image.Image], size: Size, task: str, name: str) -> dict[str, Tensor]:
    """The image and the companions of `task`, all at their training size. `name` seeds a random mask."""
    quarter = (size[0] // 4, size[1] // 4)
    image = opened["image"]
    pictures = {"image": fit(image, size)}
    for kind in TASK_COMPANIONS[task]:
        if kind in opened:
            pictures[kind] = fit(opened[kind], quarter if kind == "lowres" else size)
        elif kind == "lowres":
            pictures[kind] = fit(image, quarter)
        elif kind == "mask":
            pictures[kind] = random_mask(size, Stream("mask", name))
        elif kind == "control":
            pictures[kind] = canny_edges(pictures["image"])
    return pictures
