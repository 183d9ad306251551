"""Files that are either whole or absent."""

import json
import os
import shutil
import time
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from .errors import FewStepError

ADAPTER_NAME = "adapter.safetensors"
SNAPSHOTS_NAME = "snapshots"
METADATA = "__metadata__"
# What reading a header of the wrong form can raise.
UNREADABLE = (OSError, SafetensorError, ValueError, LookupError, TypeError, AttributeError, OverflowError, RuntimeError)
# safetensors' own limit.
MAX_HEADER_BYTES = 100_000_000
# On Windows a file cannot be replaced while a virus scanner or an indexer has it open.
SECONDS_BETWEEN_TRIES = (0.1, 0.5, 1, 2, 4)
Tensors = dict[str, Tensor]


def _move(scratch: Path, path: Path) -> None:
    for seconds in SECONDS_BETWEEN_TRIES:
        with suppress(PermissionError):
            scratch.replace(path)
            return
        time.sleep(seconds)
    scratch.replace(path)


@contextmanager
def replacing(path: Path, tag: str = "") -> Iterator[Path]:
    """Yields a scratch path that takes the place of `path` once it is safely on disk."""
    scratch = path.with_name(f"{path.name}.partial{tag}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield scratch
        with scratch.open("rb+") as file:
            os.fsync(file.fileno())
        _move(scratch, path)
    except (OSError, SafetensorError) as error:
        cure = "If the disk is full, free some space"
        if isinstance(error, PermissionError):
            cure = "Close any program that has it open, check the folder's permissions,"
        raise FewStepError(
            f"Could not write {path}: {error}. {cure} and run again. No older file was harmed."
        ) from error
    finally:
        with suppress(OSError):
            scratch.unlink()


def require_new_safetensors(output: Path) -> None:
    if output.suffix.lower() != ".safetensors":
        raise FewStepError(f"The output must end in .safetensors, and {output} does not.")
    if output.exists():
        raise FewStepError(f"{output} already exists. Choose another name, or delete it first.")


def copy_file(source: Path, path: Path) -> None:
    with replacing(path) as scratch:
        shutil.copyfile(source, scratch)


def checksum(tensors: Tensors) -> str:
    value = 0
    for name, tensor in sorted(tensors.items()):
        value = zlib.crc32(f"{name}{tuple(tensor.shape)}{tensor.dtype}".encode(), value)
        value = zlib.crc32(tensor.flatten().view(torch.uint8).numpy().data, value)
    return f"{value:08x}"


def write_tensors(path: Path, tensors: Tensors, metadata: dict[str, str]) -> None:
    """The same contents always give the same bytes."""
    with replacing(path) as scratch:
        # Not save_file, which makes the file unreadable to other users, such as a ComfyUI service.
        tensors = {name: value.detach().cpu().contiguous() for name, value in tensors.items()}
        scratch.write_bytes(save(tensors, metadata))
        # safetensors writes metadata in a random order. The header is JSON, after its length in eight bytes.
        with scratch.open("rb+") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            # Short values come first, so that any checksum lies in the bytes by which a run knows its own files.
            header[METADATA] = dict(sorted(metadata.items(), key=lambda entry: (len(entry[1]), entry[0])))
            file.seek(8)
            file.write(json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode())


@contextmanager
def _opened(path: Path) -> Iterator[tuple[dict[str, Any], BinaryIO]]:
    """The header, and the file just past it.

    Not safetensors' own reader. That maps the whole file, which may not fit in RAM. It also opens the path twice, so
    it mixes two files when a run saves in between.
    """
    try:
        with path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(min(length, MAX_HEADER_BYTES)))
            sizes = (len(range(*entry["data_offsets"])) for name, entry in header.items() if name != METADATA)
            if (wanted := 8 + length + sum(sizes)) != (size := os.fstat(file.fileno()).st_size):
                raise ValueError(f"it has {size:,} bytes, not {wanted:,}")
            if not all(isinstance(text, str) for text in (header.get(METADATA) or {}).values()):
                raise ValueError("its metadata is not text")
            yield header, file
    except UNREADABLE as error:
        raise FewStepError(
            f"{path.name} is truncated or is not a safetensors file ({error}). Download or copy it again."
        ) from error


def read_header(path: Path) -> dict[str, Any]:
    """Each tensor's dtype and shape, and the metadata."""
    with _opened(path) as (header, _):
        return header


def read_metadata(path: Path) -> dict[str, str]:
    return read_header(path).get(METADATA) or {}


def tensor_names(path: Path) -> list[str]:
    return sorted(read_header(path).keys() - {METADATA})


def read_tensors(path: Path, names: Iterable[str] | None = None) -> Tensors:
    with _opened(path) as (header, file):
        tensors: Tensors = {}
        data_start = file.tell()
        for name in sorted(header.keys() - {METADATA}) if names is None else names:
            start, end = header[name]["data_offsets"]
            file.seek(data_start + start)
            # As a file of its own, so that only one tensor is ever held twice.
            alone = json.dumps({name: header[name] | {"data_offsets": [0, end - start]}}).encode()
            tensors |= load(len(alone).to_bytes(8, "little") + alone + file.read(end - start))
        return tensors
