"""The train node's `data`: what the input folder offers, and where a typed name leads."""

import os
from pathlib import Path

import folder_paths

from ...errors import FewStepError
from ...training.data.tables import TABLE_SUFFIXES

# What a new node's `data` holds. It stands for the pack's own prompts.
DEFAULT_DATA = "demo"
DATA_SUFFIXES = (".txt", ".tar", *TABLE_SUFFIXES)
CHOICE_PATTERNS = ("[!.]*", "[!.]*/[!.]*", "[!.]*/[!.]*/[!.]*")
MAX_CHOICES = 500


def input_folder() -> Path:
    return Path(folder_paths.get_input_directory()).resolve()


def data_path(data: str) -> Path | None:
    """None for the pack's own prompts."""
    inputs, typed = input_folder(), data.strip().strip('"').replace("\\", "/")
    exists = os.path.exists(inputs / typed)
    if not typed or (typed == DEFAULT_DATA and not exists):
        return None
    if not (exists and _is_inside(inputs / typed)):
        cure = "Put it there, or pick from the list on the node. Only train.py reads any path."
        raise FewStepError(f"data: there is no {typed!r} inside ComfyUI's input folder. {cure}")
    return (inputs / typed).resolve()


def _is_inside(path: Path) -> bool:
    """A link counts as what it leads to."""
    return Path(os.path.realpath(path)).is_relative_to(input_folder())


def data_files(data: Path | None) -> list[str]:
    """The data, and what it may draw on: wildcards, and the pictures that lie beside a table."""
    files = [input_folder() / "wildcards"]
    if data:
        files += [data, data.parent if data.suffix.lower() in TABLE_SUFFIXES else data.parent / "wildcards"]
    return list(map(str, files))


def data_choices() -> list[str]:
    """Folders, prompt files, tables and shards, but no captions. Past the limit, the deepest are left out."""
    inputs = input_folder()
    paths = [path for pattern in CHOICE_PATTERNS for path in inputs.glob(pattern)]
    # A caption is named as its picture is, with or without the picture's suffix.
    others = [path for path in paths if path.suffix.lower() not in DATA_SUFFIXES and not path.is_dir()]
    pictures = {*others, *(path.with_suffix("") for path in others)}
    offered = [path for path in paths if path.is_dir() or not {path, path.with_suffix("")} & pictures]
    inside = list(filter(_is_inside, offered))
    return sorted((path.relative_to(inputs).as_posix() for path in inside[:MAX_CHOICES]), key=str.casefold)
