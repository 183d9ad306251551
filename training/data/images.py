"""Reads pictures as a viewer shows them, fits them to buckets, and makes the companions that a task lacks."""

import io
import math
import warnings

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from ...errors import FewStepError
from ...samplers.noise import Stream
from .sources import Blob

MAX_PIXELS = 160_000_000
MAX_IMAGE_BYTES = 1 << 30
ASPECTS = (1 / 2, 9 / 16, 2 / 3, 3 / 4, 1, 4 / 3, 3 / 2, 16 / 9, 2)
FORMATS = ("PNG", "JPEG", "WEBP", "BMP", "TIFF", "GIF", "AVIF")
TASK_COMPANIONS = {
    "text": (),
    "inpaint": ("mask",),
    "upscale": ("lowres",),
    "canny": ("control",),
    "depth": ("control",),
    "face_swap": ("mask", "face"),
}
TASKS_THAT_NEED_FILES = ("depth", "face_swap")

Size = tuple[int, int]


def open_picture(blob: Blob) -> Image.Image:
    """Upright 8-bit RGB, with any transparency laid over white."""
    Image.init()
    too_large = FewStepError(f"over the limit of {MAX_PIXELS // 10**6} megapixels")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)
            stream = io.BytesIO(blob.read(MAX_IMAGE_BYTES))
            picture: Image.Image = Image.open(stream, formats=[name for name in FORMATS if name in Image.OPEN])
    except Image.DecompressionBombError:
        raise too_large from None
    except Image.UnidentifiedImageError:
        raise FewStepError("not a readable image") from None
    if picture.width * picture.height > MAX_PIXELS:
        raise too_large
    picture = ImageOps.exif_transpose(picture)
    if picture.mode.startswith("I"):
        # Pillow clips 16-bit greys, the usual format of depth maps, to white.
        picture = Image.fromarray((np.asarray(picture).clip(0, 65535) >> 8).astype(np.uint8))
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture.convert("RGB")


def bucket_for(size: Size, resolution: int, by_aspect: bool) -> Size:
    """The training size nearest in shape, of about `resolution` squared pixels."""
    aspect = min(ASPECTS, key=lambda option: abs(math.log(option * size[1] / size[0]))) if by_aspect else 1
    if aspect == 1:
        return resolution, resolution
    unit = 64 if resolution >= 512 else 16
    width, height = (max(1, round(resolution * side**0.5 / unit)) * unit for side in (aspect, 1 / aspect))
    return width, height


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


def task_pictures(blobs: dict[str, Blob], size: Size, task: str, name: str) -> dict[str, Tensor]:
    """The image and the companions of `task`, all at their training size. `name` seeds a random mask."""
    quarter = (size[0] // 4, size[1] // 4)
    image = open_picture(blobs["image"])
    pictures = {"image": fit(image, size)}
    for kind in TASK_COMPANIONS[task]:
        if kind in blobs:
            pictures[kind] = fit(open_picture(blobs[kind]), quarter if kind == "lowres" else size)
        elif kind == "lowres":
            pictures[kind] = fit(image, quarter)
        elif kind == "mask":
            pictures[kind] = random_mask(size, Stream("mask", name))
        else:
            pictures[kind] = canny_edges(pictures["image"])
    return pictures
