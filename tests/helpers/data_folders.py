"""Small data sets on disk."""

import numpy as np
import torch
from PIL import Image

CAPTIONS = ["a “quoted” café", "two, words; more", "it’s 5 €"]


def picture(seed, size=(48, 32)):
    pixels = np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), dtype=np.uint8)
    pixels[:8] = 255
    return Image.fromarray(pixels)


def write_clean(folder, captions=CAPTIONS):
    folder.mkdir(parents=True)
    for number, caption in enumerate(captions):
        picture(number).save(folder / f"{number}.png")
        (folder / f"{number}.txt").write_text(caption, encoding="utf-8")
    return folder


def write_pair(folder, with_companions):
    folder.mkdir()
    rng = np.random.default_rng(0)
    blocks = {name: rng.integers(0, 2, (4, 4, 3), np.uint8) * 255 for name in ("", ".control", ".face")}
    files = {name: block.repeat(16, 0).repeat(16, 1) for name, block in blocks.items()}
    files[".lowres"] = blocks[""].repeat(4, 0).repeat(4, 1)
    files[".mask"] = np.zeros((64, 64, 3), np.uint8)
    files[".mask"][16:48, 8:40] = 255
    for name in ("", *with_companions):
        Image.fromarray(files[name]).save(folder / f"a{name}.png")
    (folder / "a.txt").write_text("bag")
    return {name.lstrip(".") or "image": torch.from_numpy(pixels)[None] / 255 for name, pixels in files.items()}
