"""Files that are either whole or absent."""

import hashlib
import json
import os
import shutil
import time
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from .errors import FewStepError

ADAPTER_NAME = "adapter.safetensors"
SNAPSHOTS_NAME = "snapshots"
# safetensors' own limit.
MAX_HEADER_BYTES = 100_000_000
# On Windows a file cannot be replaced while a virus scanner or an indexer has it open.
SECONDS_BETWEEN_TRIES = (0.1, 0.5, 1, 2, 4)


def _move(scratch: Path, path: Path) -> None:
    for seconds in SECONDS_BETWEEN_TRIES:
        with suppress(PermissionError):
            scratch.replace(path)
            return
        time.sleep(seconds)
    scratch.replace(path)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a scratch path that takes the place of `path` once it is safely on disk."""
    scratch = path.with_name(path.name + ".partial")
    try:
        path.parent.mkdir(exist_ok=True)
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


def copy_file(source: Path, path: Path) -> None:
    with replacing(path) as scratch:
        shutil.copyfile(source, scratch)


def checksum(tensors: dict[str, Tensor]) -> str:
    value = 0
    for name, tensor in sorted(tensors.items()):
        value = zlib.crc32(f"{name}{tuple(tensor.shape)}{tensor.dtype}".encode(), value)
        value = zlib.crc32(tensor.flatten().view(torch.uint8).numpy().data, value)
    return f"{value:08x}"


def write_tensors(path: Path, tensors: dict[str, Tensor], metadata: dict[str, str]) -> None:
    """The same contents always give the same bytes."""
    with replacing(path) as scratch:
        # Not save_file, which makes the file unreadable to other users, such as a ComfyUI service.
        scratch.write_bytes(
            save({name: value.detach().cpu().contiguous() for name, value in tensors.items()}, metadata)
        )
        # safetensors writes metadata in a random order. The header is JSON, after its length in eight bytes.
        with scratch.open("rb+") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            header["__metadata__"] = dict(sorted(metadata.items()))
            file.seek(8)
            file.write(json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode())


def _damaged(path: Path, error: object) -> FewStepError:
    return FewStepError(f"{path.name} is truncated or is not a safetensors file ({error}). Download or copy it again.")


def read_header(path: Path) -> dict[str, Any]:
    """Each tensor's dtype and shape, and `__metadata__`. safetensors maps the whole file, which may not fit in RAM."""
    try:
        with path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(min(length, MAX_HEADER_BYTES)))
        ends = (entry["data_offsets"][1] for name, entry in header.items() if name != "__metadata__")
        if (size := 8 + length + max(ends, default=0)) != path.stat().st_size:
            raise ValueError(f"it has {path.stat().st_size:,} bytes, not {size:,}")
        if not all(isinstance(text, str) for text in (header.get("__metadata__") or {}).values()):
            raise ValueError("its metadata is not text")
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise _damaged(path, error) from error
    return header


def read_metadata(path: Path) -> dict[str, str]:
    return read_header(path).get("__metadata__") or {}


def tensor_names(path: Path) -> list[str]:
    return sorted(read_header(path).keys() - {"__metadata__"})


def read_tensors(path: Path, names: Iterable[str] | None = None) -> dict[str, Tensor]:
    try:
        with safe_open(path, "pt") as file:
            # Copied out of the memory map, which on Windows would keep the file from being replaced.
            return {name: file.get_tensor(name).clone() for name in (file.keys() if names is None else names)}
    except (OSError, SafetensorError) as error:
        raise _damaged(path, error) from error


def digest_files(*paths: Path) -> str:
    digest = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            while chunk := file.read(1 << 24):
                digest.update(chunk)
    return digest.hexdigest()[:16]
