"""Reads the graph that ComfyUI ran from a picture or video that it saved, or from its Export (API)."""

import json
import os
import struct
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

import av
from PIL.WebPImagePlugin import WebPImageFile

from .errors import FewStepError
from .graph import Graph

MAX_GRAPH_BYTES = 16 << 20
PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
MATROSKA_SIGNATURE = b"\x1a\x45\xdf\xa3"
READ_ERRORS = (OSError, SyntaxError, ValueError, EOFError, struct.error, zlib.error, av.FFmpegError)
CURE = "Use a picture or video as ComfyUI saved it, or the file from its menu's Export (API)."

Saved = dict[str, str | bytes]


class NoGraph(FewStepError):
    """The file is whole, but ComfyUI left no runnable graph in it."""


def read_graph(path: Path) -> Graph:
    return read_graph_and_workflow(path)[0]


def read_graph_and_workflow(path: Path) -> tuple[Graph, dict[str, Any]]:
    """The graph in API format, and in the editor's if the file has that too. No pixels are decoded."""
    if not path.is_file():
        raise FewStepError(f"There is no file at {os.path.abspath(path)}.")
    try:
        with path.open("rb") as file:
            saved = _saved_texts(file)
        graph, workflow = _parse(saved.get("prompt", "")), _parse(saved.get("workflow", ""))
    except READ_ERRORS as error:
        raise FewStepError(f"{path.name} cannot be read ({error}). {CURE}") from error
    if isinstance(graph.get("prompt"), dict) and not _is_node(graph["prompt"]):  # The body of a request to /prompt.
        with suppress(LookupError, TypeError):
            workflow = graph["extra_data"]["extra_pnginfo"]["workflow"]
        graph = graph["prompt"]
    if any(map(_is_node, graph.values())):
        # Export (API) leaves out the class of a node that is not installed.
        unnamed = {"class_type": "which the export left out"}
        graph = {key: unnamed | node if isinstance(node, dict) else node for key, node in graph.items()}
    if graph and all(map(_is_node, graph.values())):
        return graph, workflow
    if workflow or isinstance(graph.get("nodes"), list):
        raise NoGraph(
            f"{path.name} holds the editor's workflow, but not the graph that ComfyUI runs. Open it in ComfyUI, then "
            "use a picture that it makes, or the file from the menu's Export (API), or add FewStep Train to it."
        )
    raise NoGraph(f"{path.name} holds no graph that ComfyUI ran. {CURE}")


def _is_node(entry: Any) -> bool:
    return (
        isinstance(entry, dict) and isinstance(entry.get("class_type"), str) and isinstance(entry.get("inputs"), dict)
    )


def _require_small(size: int) -> None:
    if size > MAX_GRAPH_BYTES:
        raise ValueError(f"it is over the limit of {MAX_GRAPH_BYTES >> 20} MB")


def _parse(text: str | bytes) -> dict[str, Any]:
    """Empty for what is no JSON object: other programs save a "prompt" too."""
    _require_small(len(text))
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}


def _saved_texts(file: BinaryIO) -> Saved:
    """The file's kind is told by its contents, since pictures get renamed."""
    start = file.read(12)
    file.seek(0)
    if start.startswith(PNG_SIGNATURE):
        return _png_texts(file)
    if start[8:] == b"WEBP":
        tags = (tag.partition(":") for tag in WebPImageFile(file).getexif().values() if isinstance(tag, str))
        return {name.lower(): text for name, _, text in tags}
    if start[4:8] == b"ftyp" or start.startswith(MATROSKA_SIGNATURE):
        return _video_texts(file, "mp4" if start[4:8] == b"ftyp" else "matroska")
    if b"{" not in start and start.strip():
        return {}
    _require_small(len(text := file.read(MAX_GRAPH_BYTES + 1)))
    try:
        json.loads(text)  # Its error names the line of a mistake in an edited file.
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    return {"prompt": text}


def _png_texts(file: BinaryIO) -> Saved:
    """Pillow decodes every pixel to reach the text behind them, refuses long text, and skips an APNG's `comf`."""
    found: Saved = {}
    file.seek(len(PNG_SIGNATURE))
    while len(head := file.read(8)) == 8:
        length, kind = struct.unpack(">I4s", head)
        next_chunk = file.tell() + length + 4  # After its data and checksum.
        if kind in (b"tEXt", b"comf", b"zTXt", b"iTXt"):
            name, _, data = file.read(min(length, 2 * MAX_GRAPH_BYTES)).partition(b"\0")
            if name == b"prompt" or (name == b"workflow" and length <= MAX_GRAPH_BYTES):
                found.setdefault(name.decode(), _png_text(kind, data))
        if kind == b"IEND" or len(found) == 2:
            return found
        file.seek(next_chunk)
    if not found:
        raise EOFError("it is cut short")
    return found


def _png_text(kind: bytes, data: bytes) -> str:
    is_compressed = kind == b"zTXt" or (kind == b"iTXt" and data.startswith(b"\1"))
    if kind == b"iTXt":
        _language, _translated_name, data = data[2:].split(b"\0", 2)
    elif kind == b"zTXt":
        data = data[1:]
    if is_compressed:
        data = zlib.decompressobj().decompress(data, MAX_GRAPH_BYTES + 1)
    return data.decode("utf-8" if kind == b"iTXt" else "latin-1")


def _video_texts(file: BinaryIO, container: str) -> Saved:
    # The container is named, so that FFmpeg takes no file for a playlist and follows it.
    with av.open(file, "r", format=container) as video:
        found: Saved = {name.lower(): text for name, text in video.metadata.items()}
    # Video Helper Suite puts both graphs in the comment.
    inside = _parse(found.get("comment", ""))
    return {name: text if isinstance(text, str) else json.dumps(text) for name, text in inside.items()} | found
