"""The sampler's time beside KSampler's, and the trainer's system memory on large data."""

import ctypes
import io
import platform
import tarfile
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch
from fewstep.host.builtin import demo
from fewstep.host.sampling.adapters import apply_adapter
from fewstep.host.sampling.own_samplers import plan_for_adapter, run_sampler
from PIL import Image

import nodes as stock

from .common import Options, table
from .memory import trainer_memory

STEPS = 4
SLOWEST_RATIO = 1.03
SAMPLING_HEADER = (f"At {STEPS} steps", "Seconds", "KSampler's", "Ours ÷ KSampler", f"Within {SLOWEST_RATIO}")


@torch.inference_mode()
def against_ksampler(
    base: Any, student: Any, positive: Any, latent: dict[str, Any], rounds: int, clock: Callable[[], float]
) -> list[str]:
    """The median of each round's own ratio, so a slow spell of the machine hits both sides or counts once."""

    def ours() -> object:
        return run_sampler(student, plan_for_adapter(student, STEPS), positive, latent, 0)

    def seconds(run: Callable[[], object]) -> float:
        run()  # Clones share their weights, which the first run patches or restores.
        started = clock()
        run()
        return clock() - started

    theirs = partial(stock.common_ksampler, base, 0, STEPS, 1.0, "euler", "simple", positive, positive, latent)
    pairs = []
    for number in range(rounds):
        order = -1 if number % 2 else 1
        pairs.append([seconds(run) for run in (ours, theirs)[::order]][::order])
    ratio = median(mine / other for mine, other in pairs)
    medians = (f"{median(times):.3f}" for times in zip(*pairs, strict=True))
    return [*medians, f"{ratio:.3f}", "yes" if ratio <= SLOWEST_RATIO else "**no**"]


def _keep_freed_memory() -> None:
    """By the luck of its heap, glibc returns memory after each model call, and faulting it in again adds a third."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        ctypes.CDLL(None).mallopt(trim_threshold, 1 << 30)
        ctypes.CDLL(None).mallopt(mmap_threshold, 1 << 25)


def sampling(options: Options) -> str:
    """In process time, which leaves out whatever else the machine does."""
    _keep_freed_memory()
    positive, latent = demo.DemoClip().encode_from_tokens_scheduled(0), {"samples": torch.zeros(32, 4, 14, 14)}
    base, rounds, rows = demo.load_demo(), 6 if options.quick else 30, []
    for method in ("shortcut", "flash"):
        student = apply_adapter(base, demo.FOLDER / f"demo_{method}.safetensors", 1.0, method)
        times = against_ksampler(base, student, positive, latent, rounds, time.process_time)
        rows.append([f"Demo, 32 images, {method}", *times])
    base = demo.load_demo(dtype=torch.float8_e4m3fn)
    for label, always_merge in (("`always_merge`", True), ("kept apart", False)):
        student = apply_adapter(base, demo.FOLDER / "demo_flash.safetensors", 1.0, "flash", always_merge=always_merge)
        times = against_ksampler(base, student, positive, latent, rounds, time.process_time)
        rows.append([f"Flash on fp8, {label}", *times])
    return table(SAMPLING_HEADER, rows)


def _write_shards(folder: Path, count: int) -> None:
    for first in range(0, count, 5000):
        with tarfile.open(folder / f"{first}.tar", "w") as shard:
            for number in range(first, first + 5000):
                png = io.BytesIO()
                Image.new("RGB", (112, 112), tuple(number.to_bytes(3, "big"))).save(png, "PNG", compress_level=1)
                for suffix, content in (("png", png.getvalue()), ("txt", demo.CLASSES[number % 10].encode())):
                    member = tarfile.TarInfo(f"{number}.{suffix}")
                    member.size = len(content)
                    shard.addfile(member, io.BytesIO(content))


def data(options: Options) -> str:
    rows = []
    for count in (10_000,) if options.quick else (10_000, 100_000):
        with tempfile.TemporaryDirectory() as folder:
            (shards := Path(folder, "shards")).mkdir()
            _write_shards(shards, count)
            settings = {"method": "flow", "model": "demo", "steps": 5, "report_samples": 0, "data": str(shards)}
            peak, _ = max(trainer_memory(Path(folder), settings))
            rows.append([f"{count:,}", f"{peak / 1e6:.0f}"])
    return table(["Items", "Peak memory of the trainer, MB"], rows)


SECTIONS = {"sampling": sampling, "data": data}
