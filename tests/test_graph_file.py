"""The graph comes back from every kind of file that ComfyUI's own nodes write."""

import json
import struct
import zlib
from pathlib import Path
from types import SimpleNamespace

import av
import folder_paths
import pytest
import torch
from comfy_api.latest import InputImpl, io, ui
from comfy_api.util import VideoComponents
from fewstep.errors import FewStepError
from fewstep.graph_file import MAX_GRAPH_BYTES, NoGraph, read_graph
from PIL import Image
from PIL.PngImagePlugin import PngInfo

GRAPH = {"6": {"class_type": "CLIPTextEncode", "inputs": {"text": "žlutá taška 👜", "clip": ["4", 1]}}}
EDITOR = {"nodes": [], "links": []}
FRAMES = torch.rand(3, 32, 32, 3)
NODE = SimpleNamespace(hidden=SimpleNamespace(prompt=GRAPH, extra_pnginfo={"workflow": EDITOR}))


@pytest.mark.parametrize(
    ("save", "options"),
    [
        ("save_images", {}),
        ("save_animated_png", {"fps": 6, "compress_level": 4}),
        ("save_animated_webp", {"fps": 6, "lossless": False, "quality": 80, "method": 0}),
    ],
)
def test_pictures_that_comfyui_saves(tmp_path, monkeypatch, save, options):
    monkeypatch.setattr(folder_paths, "output_directory", str(tmp_path))
    getattr(ui.ImageSaveHelper, save)(FRAMES, "saved", io.FolderType.output, NODE, **options)
    assert read_graph(next(tmp_path.iterdir())) == GRAPH


def test_the_video_that_comfyui_saves(tmp_path):
    video = InputImpl.VideoFromComponents(VideoComponents(images=FRAMES, frame_rate=8))
    video.save_to(str(tmp_path / "a.mp4"), metadata={"workflow": EDITOR, "prompt": GRAPH})
    assert read_graph(tmp_path / "a.mp4") == GRAPH


@pytest.mark.parametrize(
    ("name", "tags"),
    [
        ("a.webm", {"prompt": json.dumps(GRAPH)}),
        ("a.mkv", {"prompt": json.dumps(GRAPH)}),
        ("helper_suite.mp4", {"comment": json.dumps({"prompt": json.dumps(GRAPH), "workflow": EDITOR})}),
    ],
)
def test_other_videos(tmp_path, name, tags):
    with av.open(str(tmp_path / name), "w") as video:
        video.metadata.update(tags)
        stream = video.add_stream("libvpx-vp9", rate=8, width=32, height=32)
        video.mux(stream.encode(av.VideoFrame.from_image(Image.new("RGB", (32, 32)))) + stream.encode())
    assert read_graph(tmp_path / name) == GRAPH


def png_with(path: Path, kind: bytes, data: bytes) -> Path:
    """The chunk goes after the pixels, where optimisers and editors move it."""
    Image.new("RGB", (8, 8)).save(path, "PNG")
    whole = path.read_bytes()
    chunk = struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
    path.write_bytes(whole[:-12] + chunk + whole[-12:])
    return path


def test_long_text_behind_the_pixels_in_each_kind_of_chunk(tmp_path):
    graph = GRAPH | {"9": {"class_type": "Note", "inputs": {"text": "x" * 3_000_000}}}
    escaped, plain = json.dumps(graph).encode(), json.dumps(graph, ensure_ascii=False).encode()
    for kind, data in (
        (b"tEXt", escaped),
        (b"zTXt", b"\0" + zlib.compress(escaped)),
        (b"iTXt", b"\0\0\0\0" + plain),
        (b"iTXt", b"\1\0cs\0zadani\0" + zlib.compress(plain)),
    ):
        assert read_graph(png_with(tmp_path / "renamed.jpg", kind, b"prompt\0" + data)) == graph


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("saved", [GRAPH, {"prompt": GRAPH, "client_id": "a"}])
def test_exported_json(tmp_path, encoding, saved):
    (tmp_path / "a.json").write_text("\n " + json.dumps(saved, ensure_ascii=False), encoding)
    assert read_graph(tmp_path / "a.json") == GRAPH


def test_an_editors_workflow_gets_the_cure(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps(EDITOR))
    info = PngInfo()
    info.add_text("workflow", json.dumps(EDITOR))
    Image.new("RGB", (8, 8)).save(tmp_path / "a.png", pnginfo=info)
    for name in ("a.json", "a.png"):
        with pytest.raises(NoGraph, match=r"editor's workflow.*Export \(API\)"):
            read_graph(tmp_path / name)


def test_what_holds_no_graph_is_told_from_what_is_damaged_or_too_large(tmp_path):
    for name in ("a.jpg", "a.webp", "a.png"):
        Image.new("RGB", (8, 8)).save(tmp_path / name)
    for path in (*tmp_path.iterdir(), png_with(tmp_path / "other.png", b"tEXt", b"prompt\0a red bag")):
        with pytest.raises(NoGraph, match="holds no graph"):
            read_graph(path)
    png_with(tmp_path / "bomb.png", b"zTXt", b"prompt\0\0" + zlib.compress(b" " * 2 * MAX_GRAPH_BYTES))
    contents = {
        "cut.png": ((tmp_path / "a.png").read_bytes()[:40], "cut short"),
        "cut.webp": ((tmp_path / "a.webp").read_bytes()[:20], "cannot be read"),
        "cut.mp4": (b"\0\0\0\x20ftypisom", "cannot be read"),
        "edited.json": (b'{\n"1": {},\n}', "line [23]"),
        "deep.json": (b'{"a":' * 200_000, "nested too deeply"),
        "large.json": (b"{" + b" " * MAX_GRAPH_BYTES, "limit of 16 MB"),
        "bomb.png": ((tmp_path / "bomb.png").read_bytes(), "limit of 16 MB"),
    }
    for name, (data, message) in contents.items():
        (tmp_path / name).write_bytes(data)
        with pytest.raises(FewStepError, match=message) as caught:
            read_graph(tmp_path / name)
        assert not isinstance(caught.value, NoGraph)
    with pytest.raises(FewStepError, match="no file at"):
        read_graph(tmp_path)
