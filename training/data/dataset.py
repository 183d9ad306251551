"""The checked data and its encodings. Both live in SQLite, so memory hardly grows with the data."""

import hashlib
import json
import logging
import os
import sqlite3
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from statistics import median_low
from typing import NamedTuple, Protocol

from PIL import Image
from safetensors.torch import load, save
from torch import Tensor
from tqdm import tqdm

from ...errors import FewStepError
from ...events import Bar
from ..config import Config
from .cache import Cache
from .images import TASK_COMPANIONS, TASKS_THAT_NEED_FILES, open_picture, task_pictures
from .samples import BAD_FILE, Blob, Findings, Sample, Size
from .sizes import bucket_for, nearest_in_shape, size_for
from .sources import Scanner

log = logging.getLogger("fewstep")
Tensors = dict[str, Tensor]

SCHEMA = """
CREATE TABLE found (width, height, bucket_width, bucket_height, content, caption, pictures);
CREATE TABLE wanted (key PRIMARY KEY, label, item);
"""
# Samples are ordered by content, so names, folders and file formats make no difference to a run.
ORDER = "CREATE TABLE samples AS SELECT * FROM found ORDER BY width, height, content, caption; DROP TABLE found"
KINDS = ("prompts", "images")
ENTRIES_MEASURED = 12


class Encoder(Protocol):
    @property
    def version(self) -> str:
        """Changes whenever the same input would encode differently."""

    def encode_example(self, caption: str, size: Size, pictures: Tensors) -> Tensors:
        """What the teacher's sampler gets for an item."""

    def encode_image(self, image: Tensor) -> Tensors:
        """A real picture's latent."""


class Cost(NamedTuple):
    bytes: int
    seconds: float


class Missing(NamedTuple):
    """The examples or the images that the cache lacks: an item for each, and what encodes it and returns its bytes."""

    label: str
    items: list[int]
    encode: Callable[[int], int]

    def measure(self) -> tuple[Cost, list[int]]:
        """Encodes a few from all over. Returns what all will take, and the items that are left."""
        few, size, seconds = self.items[:: len(self.items) // ENTRIES_MEASURED + 1], 0, []
        for number in few:
            started = time.perf_counter()
            size += self.encode(number)
            seconds.append(time.perf_counter() - started)
        # The median, because the first also loads the encoder.
        cost = Cost(size * len(self.items) // len(few), median_low(seconds) * len(self.items))
        return cost, [n for n in self.items if n not in few]


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def _pixels(picture: Image.Image) -> tuple[str, int, int]:
    return (hashlib.sha256(picture.tobytes()).hexdigest()[:32], *picture.size)


def _amount(count: int) -> str:
    return tqdm.format_sizeof(count, "B")


class Dataset:
    """With `sizes`, each prompt is an item at every size, and each image takes the size nearest in shape."""

    def __init__(self, config: Config, cache: Path, encoder: Encoder, has_own_picture: bool = False) -> None:
        """With `has_own_picture`, the teacher's graph has a picture and a prompt for an item that lacks either."""
        self.config, self.encoder, self.version = config, encoder, encoder.version
        self.sizes, self.has_own_picture = sorted(set(config.sizes)), has_own_picture
        settings = config.flat()
        is_real = config.method == "flow" or settings.get("targets") == "paper" or any(settings.get("adversarial", ()))
        self.learns_images = is_real and config.task != "edit"
        self.reads_pictures = self.learns_images or config.task != "text"
        self.findings = Findings()
        self.cache = Cache(cache)
        self.db = self.cache.db
        # A private, temporary file. A query on the shared one would lock other runs out while it is read.
        self._samples = sqlite3.connect("")
        self._samples.executescript(SCHEMA)

    def close(self) -> None:
        self._samples.close()
        self.db.close()

    def check(self, confine_to: Path | None = None, quiet: bool = False) -> None:
        """Reads every file, then stops with all the problems at once."""
        if self.config.data is None:
            return self._check([Sample("")], "the empty prompt", needs_text=False, quiet=True)
        config, data = self.config, Path(self.config.data).expanduser()
        scanner, needs_text = Scanner(self.findings, confine_to, config.folder), config.task != "upscale"
        samples = scanner.scan_for_text(data) if needs_text else scanner.scan(data)
        self._check(samples, str(data), needs_text and not self.has_own_picture, quiet)

    def _check(self, samples: Iterable[Sample], data: str, needs_text: bool, quiet: bool) -> None:
        config = self.config
        with self._keeping_work():
            for sample in Bar(samples, "Checking data", unit=" items", disable=quiet):
                self._add(sample)
        self._samples.executescript(ORDER)
        self.findings.stop_on_problems()
        if not len(self):
            skipped = ", ".join(self.findings.skipped[:5]) or "nothing"
            raise FewStepError(
                f"data: found no images or prompts in {data} (skipped: {skipped}). "
                "For a .json file of prompts, name the file itself. A PNG holds a prompt only as ComfyUI saved it."
            )
        if self._one("SELECT count(DISTINCT content = '') FROM samples") > 1:
            raise FewStepError(f"data: {data} holds both images and a table of prompts. Name one of them as data.")
        if not (self.has_images or self.has_own_picture) and config.task == "edit":
            raise FewStepError(
                "data: task edit needs a folder of pictures to edit, each with its instruction in a .txt file of the "
                "same name. To train this model on prompts alone, set task: text."
            )
        lacks_picture = config.task != "text" and not self.has_own_picture
        if not self.has_images and (config.method == "flow" or config.from_scratch or lacks_picture):
            raise FewStepError(
                "data: method flow, from_scratch and every task but text need images, not prompts alone. "
                "Name a folder of images, each with its caption in a .txt file of the same name."
            )
        if needs_text and not self._one("SELECT count(*) FROM samples WHERE caption != ''"):
            raise FewStepError(f"data: no image in {data} has a caption. {self.findings.caption_advice}")

    def __len__(self) -> int:
        return self._one("SELECT count(*) FROM samples")

    @property
    def has_images(self) -> bool:
        return bool(self._one("SELECT content != '' FROM samples LIMIT 1"))

    def digest(self) -> str:
        """Saved runs hold this, so its order and its form must never change."""
        digest = hashlib.sha256(repr(self.sizes).encode() if self.sizes else b"")
        query = "SELECT content, caption FROM samples ORDER BY bucket_width, bucket_height, content, caption"
        for row in self._samples.execute(query):
            digest.update(repr(row).encode())
        return f"{len(self)} items, {digest.hexdigest()[:16]}"

    def contents_digest(self) -> str:
        """Unlike `digest`, the same at any size."""
        digest = hashlib.sha256()
        for row in self._samples.execute("SELECT DISTINCT content, caption FROM samples ORDER BY 1, 2"):
            digest.update(repr(row).encode())
        return digest.hexdigest()[:16]

    def buckets(self) -> dict[Size, range]:
        query = "SELECT width, height, min(rowid), max(rowid) FROM samples GROUP BY 1, 2 ORDER BY 1, 2"
        return {(width, height): range(first, last + 1) for width, height, first, last in self._samples.execute(query)}

    def hold_out(self, other: "Dataset") -> None:
        """Leaves out the items that share a caption with `other`, unless none would be left."""
        held = list(other._samples.execute("SELECT DISTINCT caption FROM samples"))
        self._samples.execute("CREATE TABLE held (caption PRIMARY KEY)")
        self._samples.executemany("INSERT INTO held VALUES (?)", held)
        rest = "FROM samples WHERE caption NOT IN held"
        if self._one(f"SELECT count(*) {rest}"):
            self._samples.executescript(f"CREATE TABLE found AS SELECT * {rest}; DROP TABLE samples; {ORDER}")

    def encode(self, items: Iterable[int] | None = None) -> None:
        """Encodes what the cache lacks, of all items or of some."""
        with self._keeping_work():
            for missing in self._missing(items):
                free = self.cache.free_bytes()
                (needed, _), rest = missing.measure()
                plan = f"Encoding {len(missing.items):,} {missing.label} takes about {_amount(needed)}"
                if needed > free:
                    raise FewStepError(
                        f"{plan}, and the disk of {self.cache.path} has {_amount(free)} free. "
                        "Free some space, set cache to a folder on another disk, or use less data."
                    )
                log.info("%s in %s.", plan, self.cache.path)
                for number in Bar(rest, f"Encoding {missing.label}", delay=1):
                    missing.encode(number)

    def encoding_cost(self, items: Iterable[int] | None = None) -> Cost:
        """About what `encode` would add to the cache and how long it would take, from encoding a few."""
        with self._keeping_work():
            costs = [missing.measure()[0] for missing in self._missing(items)]
        return Cost(sum(cost.bytes for cost in costs), sum(cost.seconds for cost in costs))

    def heaviest(self, items: Iterable[int]) -> int:
        """The largest of these items, and of equals the one with the longest caption."""

        def weight(number: int) -> tuple[int, int]:
            caption, (width, height), *_ = self._row(number)
            return width * height, len(caption)

        return max(items, key=weight)

    def caption(self, number: int) -> str:
        return self._row(number)[0]

    def keys(self, number: int) -> tuple[str, str | None]:
        """For `read`: those of an item's example, and of its real latent if the run learns from one."""
        caption, size, content, _ = self._row(number)
        example = _digest(self.version, caption, size, content * (self.config.task != "text"))
        return example, _digest(self.version, size, content) if content and self.learns_images else None

    def read(self, key: str) -> Tensors:
        if (entry := self.cache.get(key)) is None:
            raise FewStepError(f"{self.cache.path} has a damaged entry. Run again, and it is encoded anew.")
        return load(entry)

    def inputs(self, number: int) -> tuple[str, Size, Tensors]:
        """What the teacher's graph is given for an item: its caption, its size and any pictures."""
        caption, size, content, _ = self._row(number)
        return caption, size, self._pictures(number) if content and self.config.task != "text" else {}

    def _add(self, sample: Sample) -> None:
        config = self.config
        shape, content, pictures = sample.shape or (1, 1), "", {}
        if sample.pictures:
            name, companions = sample.pictures["image"].name, TASK_COMPANIONS[config.task]
            pictures = {kind: sample.pictures[kind] for kind in ("image", *companions) if kind in sample.pictures}
            if config.task in TASKS_THAT_NEED_FILES:
                self.findings.problems += [
                    f"{name}: task {config.task} needs a .{kind}.png beside it"
                    for kind in companions
                    if kind not in pictures
                ]
            seen = {kind: self._inspect(blob) for kind, blob in pictures.items()}
            shape, content = seen["image"][1:], _digest(seen)
            if not sample.caption:
                self.findings.uncaptioned.append(name)
        bucket = bucket_for(shape, config.resolution, config.aspect_buckets)
        sizes: Sequence[Size] = self.sizes or [size_for(shape, config.resolution, config.aspect_buckets)]
        for size in [nearest_in_shape(shape, sizes)] if pictures else sizes:
            row = (*size, *bucket, content, sample.caption, json.dumps(pictures))
            self._samples.executemany("INSERT INTO found VALUES (?, ?, ?, ?, ?, ?, ?)", [row] * sample.repeats)

    def _inspect(self, blob: Blob) -> tuple[str, int, int]:
        """A digest of a picture's pixels, and its size. An unchanged file is decoded only once."""
        with self.findings.blaming(blob.name):
            status = os.stat(blob.path)
            times = status.st_mtime_ns, status.st_ctime_ns
            stamp = _digest("sRGB", os.path.abspath(blob.path), blob.offset, status.st_size, times)
            if not (known := self.cache.get(stamp)):
                self.cache.put(stamp, known := json.dumps(_pixels(open_picture(blob))).encode())
            return tuple(json.loads(known))
        return "", 1, 1

    def _one(self, query: str) -> int:
        return self._samples.execute(query).fetchone()[0]

    def _row(self, number: int) -> tuple[str, Size, str, dict[str, Blob]]:
        query = "SELECT caption, width, height, content, pictures FROM samples WHERE rowid = ?"
        caption, width, height, content, pictures = self._samples.execute(query, (number,)).fetchone()
        return caption, (width, height), content, {kind: Blob(*blob) for kind, blob in json.loads(pictures).items()}

    @contextmanager
    def _keeping_work(self) -> Iterator[None]:
        try:
            yield
        finally:
            self.cache.write()

    def _missing(self, items: Iterable[int] | None) -> Iterator[Missing]:
        self._samples.execute("DELETE FROM wanted")
        for number in range(1, len(self) + 1) if items is None else sorted(items):
            entries = [(key, kind, number) for key, kind in zip(self.keys(number), KINDS, strict=True) if key]
            self._samples.executemany("INSERT OR IGNORE INTO wanted VALUES (?, ?, ?)", entries)
        for label, encode in zip(KINDS, (self._encode_example, self._encode_image), strict=True):
            wanted = self._samples.execute("SELECT key, item FROM wanted WHERE label = ? ORDER BY item", (label,))
            checked = Bar(wanted, f"Checking cached {label}", delay=1)
            if lacking := [number for key, number in checked if self.cache.get(key) is None]:
                yield Missing(label, lacking, encode)

    def _encode_example(self, number: int) -> int:
        caption, _, _, blobs = self._row(number)
        item = " and ".join([repr(caption[:200]), *(blob.name for blob in blobs.values())])
        fault = f"The text encoder or the VAE gave NaN or infinite values for {item}. Use another file of theirs."
        return self._store(self.keys(number)[0], self.encoder.encode_example(*self.inputs(number)), fault)

    def _encode_image(self, number: int) -> int:
        name = self._row(number)[3]["image"].name
        fault = f"The VAE gave NaN or infinite values for {name}. Use another VAE, or remove the image."
        return self._store(str(self.keys(number)[1]), self.encoder.encode_image(self._pictures(number)["image"]), fault)

    def _pictures(self, number: int) -> Tensors:
        _, size, content, blobs = self._row(number)
        changed = f"{' or '.join(blob.name for blob in blobs.values())} changed or vanished after it was checked."
        try:
            opened = {kind: open_picture(blob) for kind, blob in blobs.items()}
        except BAD_FILE as error:
            raise FewStepError(f"{changed} Run again. ({error})") from error
        if _digest({kind: _pixels(picture) for kind, picture in opened.items()}) != content:
            raise FewStepError(f"{changed} Run again.")
        return task_pictures(opened, size, self.config.task, content)

    def _store(self, key: str, tensors: Tensors, fault: str) -> int:
        tensors = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}
        if not all(tensor.isfinite().all() for tensor in tensors.values()):
            raise FewStepError(fault)
        self.cache.put(key, entry := save(tensors))
        return len(entry)
