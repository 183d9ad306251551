"""The checked data as a numbered list of items, and their encodings in the cache."""

import hashlib
import json
import logging
import os
import shutil
import time
from collections.abc import Collection, Iterable
from contextlib import suppress
from itertools import cycle, groupby
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple, Protocol

from PIL import Image
from torch import Tensor
from tqdm import tqdm

from ...errors import FewStepError
from ...events import Bar
from ...files import Tensors, replacing
from ...prompt_text import SLOT, fill_template
from ...tensor_cache import TensorCache
from ..config import Config
from .images import TASK_COMPANIONS, TASKS_THAT_NEED_FILES, open_picture, task_pictures
from .samples import BAD_FILE, Blob, Findings, Sample, Size
from .sizes import bucket_for, nearest_in_shape, other_shapes, size_for
from .sources import Scanner

log = logging.getLogger("fewstep")
ENTRIES_MEASURED = 12
# The graph's own prompt is added once for so many others.
OWN_PROMPT_EVERY = 15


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


class Item(NamedTuple):
    size: Size
    content: str
    """A digest of its pictures' pixels. Empty for a prompt."""
    caption: str
    bucket: Size
    """The nearest of the nine usual shapes, by which `Dataset.digest` sorts."""
    pictures: dict[str, Blob]


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def _pixels(picture: Image.Image) -> tuple[str, int, int]:
    return (hashlib.sha256(picture.tobytes()).hexdigest()[:32], *picture.size)


class Dataset:
    """Items are numbered from 1. With `sizes`, a prompt is an item at each, and an image takes the nearest in shape."""

    def __init__(self, config: Config, cache: Path, encoder: Encoder, has_own_picture: bool = False) -> None:
        """With `has_own_picture`, the teacher's graph has a picture and a prompt for an item that lacks either."""
        self.config, self.encoder, self.cache = config, encoder, TensorCache(cache, encoder.version)
        self.sizes, self.has_own_picture = sorted(set(config.sizes)), has_own_picture
        settings = config.flat()
        is_real = config.method == "flow" or settings.get("targets") == "paper" or any(settings.get("adversarial", ()))
        self.learns_images = is_real and config.task != "edit"
        self.reads_pictures = self.learns_images or config.task != "text"
        self.findings = Findings()
        self.items: list[Item] = []

    def check(self, confine_to: Path | None = None, quiet: bool = False) -> None:
        """Reads every file, then stops with all the problems at once."""
        config = self.config
        samples: Iterable[Sample] = [Sample("")]
        if config.data is not None:
            scanner = Scanner(self.findings, confine_to, config.folder, as_format_3=config.prompt_template is None)
            scan = scanner.scan if config.task == "upscale" else scanner.scan_for_text
            samples = Bar(scan(Path(config.data).expanduser()), "Checking data", unit=" items", disable=quiet)
        # The list of inspected pictures only saves time, so a failure to read or write it is ignored.
        inspected, path = {}, self.cache.folder / "pictures.json"
        with suppress(OSError, ValueError):
            inspected = json.loads(path.read_bytes())
        known = len(inspected)
        self.items = [item for sample in samples for item in self._items_of(sample, inspected)]
        if len(inspected) > known:
            with suppress(FewStepError), replacing(path) as scratch:
                scratch.write_text(json.dumps(inspected))
        self.findings.stop_on_problems()
        self._require_usable()

        if config.own_prompt and not self.has_images and config.data != config.validation:
            count = max(1, len(self) // OWN_PROMPT_EVERY)
            self.items += [self.items[0]._replace(caption=config.own_prompt)] * count
        self._sort()
        if config.vary_aspect and not self.has_images and len(self.buckets()) == 1:
            # Each prompt gets one shape, so more shapes cost no more encoding. Half keep the graph's own.
            own = self.items[0].size
            sizes = cycle([own, own, *other_shapes(own)])
            self.items = [item._replace(size=next(sizes)) for item in self.items]
            self._sort()

    def __len__(self) -> int:
        return len(self.items)

    @property
    def has_images(self) -> bool:
        return bool(self.items[0].content)

    def digest(self) -> str:
        """Saved runs hold this, so its order and its form must never change."""
        rows = sorted((item.bucket, item.content, item.caption) for item in self.items)
        text = (repr(self.sizes) if self.sizes else "") + "".join(repr(row[1:]) for row in rows)
        return f"{len(self)} items, {hashlib.sha256(text.encode()).hexdigest()[:16]}"

    def contents_digest(self) -> str:
        """Unlike `digest`, the same at any size."""
        rows = sorted({(item.content, item.caption) for item in self.items})
        return hashlib.sha256("".join(map(repr, rows)).encode()).hexdigest()[:16]

    def buckets(self) -> dict[Size, range]:
        """The numbers of the items of each size."""
        buckets, start = {}, 1
        for size, items in groupby(self.items, lambda item: item.size):
            buckets[size] = range(start, start + len(list(items)))
            start = buckets[size].stop
        return buckets

    def encode(self, items: Collection[int]) -> None:
        """Encodes what the cache lacks of these items."""
        if not (needed := self.encoding_cost(items).bytes):
            return
        folder, free = self.cache.folder, shutil.disk_usage(self.cache.folder).free
        plan = f"Encoding the data takes about {tqdm.format_sizeof(needed, 'B')}"
        if needed > free:
            raise FewStepError(
                f"{plan}, and the disk of {folder} has {tqdm.format_sizeof(free, 'B')} free. "
                "Free some space, set cache to a folder on another disk, or use less data."
            )
        log.info("%s in %s.", plan, folder)
        for key, number in Bar(self._missing(items), "Encoding the data", delay=1):
            self._encode(key, number)

    def encoding_cost(self, items: Collection[int]) -> Cost:
        """About what `encode` would add to the cache and how long it would take, from encoding a few entries."""
        if not (missing := self._missing(items)):
            return Cost(0, 0)
        sizes, seconds = [], []
        for key, number in missing[:: len(missing) // ENTRIES_MEASURED + 1]:
            started = time.perf_counter()
            sizes.append(self._encode(key, number))
            seconds.append(time.perf_counter() - started)
        # The two slowest also loaded the text encoder and the VAE.
        return Cost(round(fmean(sizes) * len(missing)), fmean(sorted(seconds)[:-2] or seconds) * len(missing))

    def heaviest(self, items: Collection[int]) -> int:
        """The largest of these items, and of equals the one with the longest caption."""

        def weight(number: int) -> tuple[int, int]:
            width, height = self.items[number - 1].size
            return width * height, len(self.caption(number))

        return max(items, key=weight)

    def caption(self, number: int) -> str:
        return self.items[number - 1].caption

    def sample_captions(self) -> list[str]:
        """A few from all over the data, for the user to see what is trained on."""
        captions = [item.caption for item in self.items[len(self) // 6 :: len(self) // 3 + 1]]
        return list(dict.fromkeys(filter(None, [self.config.own_prompt, *captions])))

    def keys(self, number: int) -> tuple[str, str | None]:
        """For `read`: those of an item's example, and of its real latent if the run learns from one."""
        size, content, caption, *_ = self.items[number - 1]
        example = _digest(caption, size, "" if self.config.task == "text" else content)
        return example, _digest(size, content) if content and self.learns_images else None

    def read(self, key: str) -> Tensors:
        if (tensors := self.cache.get(key)) is None:
            raise FewStepError(f"An entry of {self.cache.folder} was removed or damaged. Run again to encode it.")
        return tensors

    def inputs(self, number: int) -> tuple[str, Size, Tensors]:
        """What the teacher's graph is given for an item: its caption, its size and any pictures."""
        item = self.items[number - 1]
        return item.caption, item.size, self._pictures(item) if item.content and self.config.task != "text" else {}

    def _sort(self) -> None:
        """By content, so that names, folders and file formats make no difference to a run."""
        self.items.sort(key=lambda item: (item.size, item.content, item.caption))

    def _require_usable(self) -> None:
        config, data = self.config, self.config.data
        if not self.items:
            skipped = ", ".join(self.findings.skipped[:5]) or "nothing"
            raise FewStepError(
                f"data: found no images or prompts in {data} (skipped: {skipped}). "
                "For a .json file of prompts, name the file itself. A PNG holds a prompt only as ComfyUI saved it."
            )
        if any(bool(item.content) != self.has_images for item in self.items):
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
        needs_text = data and config.task != "upscale" and not self.has_own_picture
        if needs_text and not any(item.caption for item in self.items):
            raise FewStepError(f"data: no image in {data} has a caption. {self.findings.caption_advice}")

    def _items_of(self, sample: Sample, inspected: dict[str, Any]) -> list[Item]:
        config = self.config
        shape, content, pictures = sample.shape or (1, 1), "", {}
        if sample.pictures:
            name, companions = sample.pictures["image"].name, TASK_COMPANIONS[config.task]
            pictures = {kind: sample.pictures[kind] for kind in ("image", *companions) if kind in sample.pictures}
            for kind in companions:
                if config.task in TASKS_THAT_NEED_FILES and kind not in pictures:
                    self.findings.problems.append(f"{name}: task {config.task} needs a .{kind}.png beside it")
            seen = {kind: self._inspect(blob, inspected) for kind, blob in pictures.items()}
            shape, content = seen["image"][1:], _digest(seen)
            if not sample.caption:
                self.findings.uncaptioned.append(name)
        caption = sample.caption and fill_template(config.prompt_template or SLOT, sample.caption)
        bucket = bucket_for(shape, config.resolution, config.aspect_buckets)
        sizes = self.sizes or [size_for(shape, config.resolution, config.aspect_buckets)]
        if pictures:
            sizes = [nearest_in_shape(shape, sizes)]
        return [Item(size, content, caption, bucket, pictures) for size in sizes] * sample.repeats

    def _inspect(self, blob: Blob, inspected: dict[str, Any]) -> tuple[str, int, int]:
        """A digest of a picture's pixels, and its size. `inspected` keeps both, so a file is decoded only once."""
        with self.findings.blaming(blob.name):
            status = os.stat(blob.path)
            key = _digest(os.path.abspath(blob.path), blob.offset, status.st_size, status.st_mtime_ns, status.st_ctime)
            if key not in inspected:
                inspected[key] = _pixels(open_picture(blob))
            return tuple(inspected[key])
        return "", 1, 1

    def _missing(self, items: Collection[int]) -> list[tuple[str, int]]:
        """Each key that the cache lacks, with an item that has it. Examples come first, so each encoder loads once."""
        numbers = {self.keys(number)[place]: number for place in (0, 1) for number in sorted(items)}
        return [(key, number) for key, number in numbers.items() if key and key not in self.cache]

    def _encode(self, key: str, number: int) -> int:
        """Returns the entry's size in bytes."""
        item = self.items[number - 1]
        if key == self.keys(number)[0]:
            tensors = self.encoder.encode_example(*self.inputs(number))
        else:
            tensors = self.encoder.encode_image(self._pictures(item)["image"])
        if not all(tensor.isfinite().all() for tensor in tensors.values()):
            names = " and ".join([repr(item.caption[:200]), *(blob.name for blob in item.pictures.values())])
            raise FewStepError(
                f"The text encoder or the VAE gave NaN or infinite values for {names}. "
                "Use another file of theirs, or remove that item."
            )
        return self.cache.write(key, tensors)

    def _pictures(self, item: Item) -> Tensors:
        with suppress(*BAD_FILE):
            opened = {kind: open_picture(blob) for kind, blob in item.pictures.items()}
            if _digest({kind: _pixels(picture) for kind, picture in opened.items()}) == item.content:
                return task_pictures(opened, item.size, self.config.task, item.content)
        names = " or ".join(blob.name for blob in item.pictures.values())
        raise FewStepError(f"{names} changed or vanished after it was checked. Run again.")
