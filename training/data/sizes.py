"""The size at which a picture trains."""

import math
from collections.abc import Sequence

from .samples import Size

ASPECTS = (1 / 2, 9 / 16, 2 / 3, 3 / 4, 1, 4 / 3, 3 / 2, 16 / 9, 2)
# These two admit the sizes that SDXL was trained at, from 1024x1024 to 640x1536.
LEAST_AREA = 0.9
LONGEST_ASPECT = 2.4


def _unit(resolution: int) -> int:
    return 64 if resolution >= 512 else 16


def nearest_in_shape(shape: Size, sizes: Sequence[Size]) -> Size:
    """Of two sizes of one shape, the one nearer in area."""
    width, height = shape
    return min(
        sizes,
        key=lambda size: (abs(math.log(size[0] * height / (size[1] * width))), abs(math.prod(size) - width * height)),
    )


def bucket_for(size: Size, resolution: int, by_aspect: bool) -> Size:
    """The nearest of nine shapes, at about `resolution` squared pixels."""
    aspect = min(ASPECTS, key=lambda option: abs(math.log(option * size[1] / size[0]))) if by_aspect else 1
    if aspect == 1:
        return resolution, resolution
    unit = _unit(resolution)
    width, height = (max(1, round(resolution * side**0.5 / unit)) * unit for side in (aspect, 1 / aspect))
    return width, height


def size_for(shape: Size, resolution: int, by_aspect: bool) -> Size:
    """A size of exactly this shape where there is one, as for 832x1216 at 1024, and otherwise its bucket."""
    unit, scale = _unit(resolution), resolution / math.sqrt(math.prod(shape))
    width, height = (int(side * scale / unit) * unit for side in shape)
    fits = width * shape[1] == height * shape[0] and width * height >= LEAST_AREA * resolution**2
    if by_aspect and fits and 1 < max(shape) / min(shape) <= LONGEST_ASPECT:
        return width, height
    return bucket_for(shape, resolution, by_aspect)


def other_shapes(size: Size) -> list[Size]:
    """The two of portrait, square and landscape that `size` is not. Neither has more pixels than it."""
    width, height = size
    side = math.sqrt(width * height)
    unit = _unit(round(side))
    short, square, long = (max(1, int(side * scale / unit)) * unit for scale in ((2 / 3) ** 0.5, 1, 1.5**0.5))
    return [(short, long), (long, short)] if width == height else [(square, square), (height, width)]
