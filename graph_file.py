"""Reads the graph that ComfyUI ran from a picture or video that it saved, or from its Export (API)."""

import json
import os
import struct
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

import av
from PIL.WebPImagePlugin import WebPImageFile

from .errors import FewStepError

MAX_GRAPH_BYTES = 16 << 20
MAX_WEBP_BYTES = 512 << 20
MAX_PNG_CHUNKS = 1_000_000
PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
MATROSKA_SIGNATURE = b"\x1a\x45\xdf\xa3"
READ_ERRORS = (OSError, SyntaxError, ValueError, EOFError, struct.error, zlib.error, av.FFmpegError)
CURE = "Use a picture or video as ComfyUI saved it, or the file from its menu's Export (API)."

Graph = dict[str, dict[str, Any]]
Saved = dict[str, str | bytes]


class NoGraph(FewStepError):
    """The file is whole, but ComfyUI left no runnable graph in it."""


def read_graph(path: Path) -> Graph:
    """The graph in API format. The file's kind is told by its contents, and no pixels are decoded."""
    if not path.is_file():
        raise FewStepError(f"There is no file at {os.path.abspath(path)}.")
    try:
        with path.open("rb") as file:
            saved = _saved_texts(file)
        graph = _parse(saved.get("prompt", "{}"))
    except READ_ERRORS as error:
        raise FewStepError(f"{path.name} cannot be read ({error}). {CURE}") from error
    if isinstance(graph.get("prompt"), dict) and not _is_node(graph["prompt"]):  # The body of a request to /prompt.
        graph = graph["prompt"]
    if any(map(_is_node, graph.values())):
        for entry in graph.values():
            if isinstance(entry, dict):
                # Export (API) leaves out the class of a node that is not installed.
                entry.setdefault("class_type", "which the export left out")
    if graph and all(map(_is_node, graph.values())):
        return graph
    if "workflow" in saved or isinstance(graph.get("nodes"), list):
        raise NoGraph(
            f"{path.name} holds the editor's workflow, but not the graph that ComfyUI runs. Open it in ComfyUI, then "
            "use a picture that it makes, or the file from the menu's Export (API), or add FewStep Train to it."
        )
    raise NoGraph(f"{path.name} holds no graph that ComfyUI ran. {CURE}")


def read_workflow(path: Path) -> dict[str, Any]:
    """The editor's form of the graph, which some nodes read. Empty if the file has none that can be read."""
    with suppress(*READ_ERRORS, LookupError, TypeError), path.open("rb") as file:
        saved = _saved_texts(file, b"workflow")
        if "workflow" in saved:
            return _parse(saved["workflow"])
        return _parse(saved["prompt"])["extra_data"]["extra_pnginfo"]["workflow"]  # The body of a request to /prompt.
    return {}


def _is_node(entry: Any) -> bool:
    return (
        isinstance(entry, dict) and isinstance(entry.get("class_type"), str) and isinstance(entry.get("inputs"), dict)
    )


def _within(limit: int, size: int) -> int:
    if size > limit:
        raise ValueError(f"it is over the limit of {limit >> 20} MB")
    return size


def _parse(text: str | bytes) -> dict[str, Any]:
    """Empty for what is no JSON object: other programs save a "prompt" too."""
    _within(MAX_GRAPH_BYTES, len(text))
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}


def _saved_texts(file: BinaryIO, wanted: bytes = b"prompt") -> Saved:
    start, size = file.read(12), os.fstat(file.fileno()).st_size
    file.seek(0)
    if start.startswith(PNG_SIGNATURE):
        return _png_texts(file, wanted)
    if start[8:] == b"WEBP":
        _within(MAX_WEBP_BYTES, size)
        tags = (tag.partition(":") for tag in WebPImageFile(file).getexif().values() if isinstance(tag, str))
        return {name.lower(): text for name, _, text in tags}
    if start[4:8] == b"ftyp" or start.startswith(MATROSKA_SIGNATURE):
        return _video_texts(file, "mp4" if start[4:8] == b"ftyp" else "matroska")
    if b"{" not in start and start.strip():
        return {}
    text = file.read(_within(MAX_GRAPH_BYTES, size))
    try:
        json.loads(text)  # For the line of a mistake in an edited file.
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    return {"prompt": text}


def png_chunks(file: BinaryIO) -> Iterator[tuple[bytes, int]]:
    """Each chunk's kind and length, with `file` at its data."""
    place = len(PNG_SIGNATURE)
    for _ in range(MAX_PNG_CHUNKS):
        file.seek(place)
        if len(head := file.read(8)) < 8:
            raise EOFError("it is cut short")
        length, kind = struct.unpack(">I4s", head)
        yield kind, length
        if kind == b"IEND":
            return
        place += length + 12  # Its head, data and checksum.
    raise ValueError(f"it is over the limit of {MAX_PNG_CHUNKS:,} chunks")


def _png_texts(file: BinaryIO, wanted: bytes) -> Saved:
    """Pillow decodes every pixel to reach the text behind them, refuses long text, and skips an APNG's `comf`."""
    found: Saved = {}
    for kind, length in png_chunks(file):
        if kind not in (b"tEXt", b"comf", b"zTXt", b"iTXt"):
            continue
        start = file.tell()
        name = file.read(min(length, 80)).partition(b"\0")[0]
        if name == wanted:
            file.seek(start)
            return {name.decode(): _png_text(kind, file.read(_within(MAX_GRAPH_BYTES, length))[len(name) + 1 :])}
        if name == b"workflow":
            found["workflow"] = ""
    return found


def _png_text(kind: bytes, data: bytes) -> str:
    is_compressed = kind == b"zTXt" or (kind == b"iTXt" and data.startswith(b"\1"))
    if kind == b"iTXt":
        _language, _translated_name, data = data[2:].split(b"\0", 2)
    elif kind == b"zTXt":
        data = data[1:]
    if is_compressed:
        data = zlib.decompressobj().decompress(data, MAX_GRAPH_BYTES + 1)
        _within(MAX_GRAPH_BYTES, len(data))
    return data.decode("utf-8" if kind == b"iTXt" else "latin-1")


def _video_texts(file: BinaryIO, container: str) -> Saved:
    # The container is named, so that FFmpeg takes no file for a playlist and follows it.
    with av.open(file, "r", format=container) as video:
        found: Saved = {name.lower(): text for name, text in video.metadata.items()}
    # Video Helper Suite puts both graphs in the comment.
    inside = _parse(found.get("comment", ""))
    return {name: text if isinstance(text, str) else json.dumps(text) for name, text in inside.items()} | found
