"""Gives a graph the pictures of a training item, in the place of Load Image."""

import zlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ...graph import Graph
from .own_nodes import CALL

Pictures = Mapping[str, Tensor]
"""By kind, each (height, width, 3) in [0, 1]: the image, and any mask, control, face or lowres."""
FUNCTION = "picture"
BLANK_SIDE = 512


def picture_node(kind: str) -> dict[str, Any]:
    return {"class_type": CALL, "inputs": {"function": FUNCTION, "value": kind}}


class PictureSource:
    """Supplies a training item's pictures to the graph, or blank ones before there is an item."""

    def __init__(self) -> None:
        blank = torch.full((BLANK_SIDE, BLANK_SIDE, 3), 0.5)
        self.blank = dict.fromkeys(("image", "control", "face", "mask"), blank) | {"lowres": blank[::4, ::4]}
        self.pictures: Pictures = {}

    def show(self, graph: Graph, loads: list[str], pictures: Pictures) -> int:
        """`loads` are its Load Image nodes. Returns a checksum of the pictures."""
        self.pictures = pictures
        stamp = zlib.crc32(b"".join(picture.numpy().tobytes() for picture in pictures.values()))
        for key, kind in zip(loads, ("image", "face"), strict=False):
            if kind in pictures:
                graph[key] = picture_node(kind)
        for node in graph.values():
            if pictures and node["inputs"].get("function") == FUNCTION:
                node["inputs"]["stamp"] = stamp
        return stamp

    def __call__(self, value: str, stamp: int | None = None) -> tuple[Tensor | None, Tensor]:
        """A picture and the mask, as Load Image gives them."""
        pictures = self.blank if stamp is None else self.pictures
        mask = pictures.get("mask", torch.zeros_like(pictures["image"])).mean(-1).round()
        picture = _pasted(pictures["image"], pictures["face"], mask) if value == "pasted" else pictures.get(value)
        return None if picture is None else picture[None], mask[None]


def _pasted(image: Tensor, face: Tensor, mask: Tensor) -> Tensor:
    """The picture with the face in its mask, scaled to the mask's bounding box."""
    canvas = image.clone()
    if mask.any():
        places = mask.nonzero()
        (top, left), (bottom, right) = places.amin(0).tolist(), (places.amax(0) + 1).tolist()
        scaled = functional.interpolate(face.movedim(-1, 0)[None], (bottom - top, right - left), mode="bilinear")
        canvas[top:bottom, left:right] = scaled[0].movedim(0, -1)
    return torch.lerp(image, canvas, mask[..., None])
