"""The train node's `data`: what the input folder offers, and where a typed name leads."""

import os
from pathlib import Path

import folder_paths

from ...errors import FewStepError
from ...training.data.tables import TABLE_SUFFIXES

DATA_SUFFIXES = (".txt", ".tar", *TABLE_SUFFIXES)
CHOICE_PATTERNS = ("[!.]*", "[!.]*/[!.]*", "[!.]*/[!.]*/[!.]*")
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
    inputs = input_folder()
    paths = [path for pattern in CHOICE_PATTERNS for path in inputs.glob(pattern)]
    # A caption is named as its picture is, with or without the picture's suffix.
    others = [path for path in paths if path.suffix.lower() not in DATA_SUFFIXES and not path.is_dir()]
    pictures = {*others, *(path.with_suffix("") for path in others)}
    offered = [path for path in paths if path.is_dir() or not {path, path.with_suffix("")} & pictures]
    inside = [path for path in offered if Path(os.path.realpath(path)).is_relative_to(inputs)]
    return sorted((path.relative_to(inputs).as_posix() for path in inside[:MAX_CHOICES]), key=str.casefold)
