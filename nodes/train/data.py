"""The train node's `data`: what the input folder offers, and where a typed name leads."""

import os
from collections import deque
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import folder_paths

from ...errors import FewStepError
from ...training.data.tables import TABLE_SUFFIXES

DATA_SUFFIXES = (".txt", ".tar", *TABLE_SUFFIXES)
CHOICE_DEPTH = 3
MAX_CHOICES = 500


def input_folder() -> Path:
    return Path(folder_paths.get_input_directory()).resolve()


def data_path(data: str) -> Path | None:
    """None for the built-in prompts of the model's family."""
    inputs, typed = input_folder(), data.strip().strip('"').replace("\\", "/")
    if "\0" in typed:
        raise FewStepError("data names nothing. Pick a folder or a file of prompts from the list on the node.")
    if not typed or (typed == "demo" and not (inputs / typed).exists()):
        return None
    path = Path(os.path.realpath(inputs / typed))
    if not path.is_relative_to(inputs):
        raise FewStepError(
            f"data must name a folder or file inside ComfyUI's input folder, not {data!r}. "
            "Move it there, or use train.py, which reads any path."
        )
    if not os.path.exists(path):
        raise FewStepError(
            f"data: there is no {typed!r} in ComfyUI's input folder. Put it there, or pick from the list on the node."
        )
    return path


def files_around(data: Path) -> list[Path]:
    """What the data may draw on: wildcards, and the pictures that lie beside a table."""
    beside = data.parent if data.suffix.lower() in TABLE_SUFFIXES else data.parent / "wildcards"
    return [beside, input_folder() / "wildcards"]


def data_choices() -> list[str]:
    """Folders, prompt files, tables and shards, but no captions. Past the limit, the deepest are left out."""
    return sorted(islice(_choices(input_folder()), MAX_CHOICES), key=str.casefold)


def _choices(inputs: Path) -> Iterator[str]:
    waiting = deque([Path()])
    while waiting:
        place = waiting.popleft()
        _, folders, files = next(os.walk(inputs / place), ("", [], []))
        captioned = {Path(name).stem for name in files if not name.lower().endswith(DATA_SUFFIXES)}.union(files)
        offered = [name for name in files if name.lower().endswith(DATA_SUFFIXES) and Path(name).stem not in captioned]
        for name in sorted(folders) + sorted(offered):
            if not name.startswith(".") and Path(os.path.realpath(inputs / place / name)).is_relative_to(inputs):
                yield (place / name).as_posix()
                if name in folders and len(place.parts) + 1 < CHOICE_DEPTH:
                    waiting.append(place / name)
