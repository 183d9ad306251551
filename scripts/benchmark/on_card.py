"""What `--device cuda` measures: agreement with the CPU, a real distillation, and full-size speed and memory."""

import math
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

import comfy.model_management
import psutil
import torch
from fewstep.files import ADAPTER_NAME
from fewstep.host.models import demo
from fewstep.host.sampling.adapters import apply_adapter
from fewstep.host.training import card
from fewstep.host.training.assembly import Training
from fewstep.host.training.fitting import choose
from fewstep.host.training.rehearsal import Rehearsal
from fewstep.host.training.run import train
from fewstep.training.config_file import build_config
from fewstep.training.torch_internals import has_native_bf16

from . import agreement
from .card_report import Part, attempt
from .common import Options
from .counts import PEAK_TARGETS
from .full_size import MODELS, RandomFiles
from .headline import FIRST_GUESS
from .resources import SAMPLING_HEADER, against_ksampler, wall_clock
from .samples import Judge, pipeline_of
from .update_parts import GIB, ITEM, Parts, training_on

CUDA = torch.device("cuda")
TRAINING_SECONDS = 30
SPARE_SYSTEM_MEMORY = 2 * GIB
Rows = Iterator[list[str]]


def seconds_of(work: Callable[[], object]) -> float:
    started = wall_clock()
    work()
    return wall_clock() - started


def half_precision() -> torch.dtype:
    return torch.bfloat16 if has_native_bf16(CUDA) else torch.float16


def flops_per_second(side: int = 4096, repeats: int = 20) -> float:
    matrix = torch.randn(side, side, device=CUDA, dtype=half_precision())
    seconds = min(seconds_of(lambda: [(matrix @ matrix).shape for _ in range(repeats)]) for _ in range(3))
    return repeats * 2 * side**3 / seconds


def tidy() -> None:
    """Takes back what a part left on the card, and its limit on memory."""
    comfy.model_management.unload_all_models()
    card.release(CUDA)
    torch.cuda.set_per_process_memory_fraction(1.0)


def families() -> Rows:
    for name in agreement.FAMILIES:
        cells = [partial(agreement.disagreement, name, CUDA, variant) for variant in agreement.VARIANTS.values()]
        yield [name, *map(attempt, cells)]


def compiled() -> Rows:
    for name in ("sdxl", "flux"):
        started = wall_clock()
        errors = attempt(partial(agreement.disagreement, name, CUDA, agreement.COMPILED))
        yield [name, errors, f"{wall_clock() - started:.0f}"]


def cifar10(options: Options) -> Rows:
    judge = Judge("cifar10", options)
    with tempfile.TemporaryDirectory() as scratch:
        values = {"method": "shortcut", "model": "cifar10", "output": scratch, "hours": TRAINING_SECONDS / 3600}
        config = train(build_config(values | {"report_samples": 0, "preview_every": 0, "compile": False}))
        assert config, "The run was stopped."
        adapters = {
            f"Trained here for about {TRAINING_SECONDS} s: {config.steps} updates": Path(scratch, ADAPTER_NAME),
            "The shipped Shortcut adapter": demo.FOLDER / "cifar10_shortcut.safetensors",
        }
        try:
            for label, path in adapters.items():
                yield [label, *(str(judge.kid(judge.student(path, steps))) for steps in (1, 4))]
            yield [f"No training: {FIRST_GUESS}", "", str(judge.kid(judge.teacher(FIRST_GUESS, 4)))]
        finally:
            pipeline_of.cache_clear()


@contextmanager
def _full_size_training(name: str, fp8: bool, **settings: Any) -> Iterator[Training]:
    needed, free = MODELS[name].parameters * (1 if fp8 else 2) + SPARE_SYSTEM_MEMORY, psutil.virtual_memory().available
    if free < needed:
        raise MemoryError(f"It needs {needed / GIB:.0f} GiB of system memory, and {free / GIB:.0f} are free.")
    settings.setdefault("compile", False)
    with tempfile.TemporaryDirectory() as scratch:
        training = training_on(CUDA, RandomFiles(name), Path(scratch), fp8_base=fp8, **settings)
        with closing(training.dataset):
            yield training


def _within(rehearsal: Rehearsal, capacity: int) -> str:
    """Torch's allocator is held to `capacity`, less what the driver and other programs hold."""
    training, (whole, taken) = rehearsal.training, card.capacity_and_taken(CUDA)
    torch.cuda.set_per_process_memory_fraction(card.ALLOWED_SHARE * (capacity - taken) / whole)
    limits, block_bytes = training.pace.limits, training.net.block_bytes
    fit = choose(capacity, rehearsal.peak_bytes, limits, block_bytes, taken, rehearsal.seconds_per_image)
    if math.isinf(peak := rehearsal.peak_bytes(fit)):
        raise MemoryError(f"It does not fit, even with {fit}.")
    training.pace.apply(fit)
    if training.plan.config.compile:
        Parts.of(training, seconds_of)  # Compiles each form of call.
    card.reset_peak(CUDA)
    parts = Parts.of(training, seconds_of)
    update = parts.per_update(training, float)
    passes = (f"{seconds / fit.images:.2f}" for seconds in (parts.pass_without_dmd, parts.pass_with_dmd))
    cells = [
        "fp8, " * training.plan.config.fp8_base + str(fit),
        f"{peak / GIB:.1f} / {torch.cuda.max_memory_reserved() / GIB:.1f}",
        " / ".join([f"{parts.teacher_step / fit.teacher_images:.3f}", *passes]),
        f"{update:.2f}",
        f"{update * training.plan.config.steps / 3600:.1f}",
    ]
    return " | ".join(cells)


def _on_each(name: str, fp8: bool, capacities: Iterable[int], **settings: Any) -> Rows:
    """From large to small, since what does not fit one is not tried again on the next."""
    with _full_size_training(name, fp8, **settings) as training:
        rehearsal = Rehearsal(training, ITEM)
        for capacity in capacities:
            is_capped = capacity < card.capacity_and_taken(CUDA)[0]
            yield [f"{capacity / GIB:.0f} GB" + ", capped" * is_capped, attempt(partial(_within, rehearsal, capacity))]


def full_size(name: str, **settings: Any) -> Rows:
    """On the whole card, and capped to the card that the model is meant to fit."""
    whole, _ = card.capacity_and_taken(CUDA)
    caps = [PEAK_TARGETS[name][0] * GIB] if name in PEAK_TARGETS and not settings else []
    for fp8, capacities in groupby([whole, *(cap for cap in caps if cap < whole)], MODELS[name].stored_in_fp8):
        yield from _on_each(name, fp8, capacities, **settings)
        tidy()


def _untrained_adapter(name: str, folder: Path) -> Path:
    with _full_size_training(name, fp8=False, dmd=0) as training:
        return training.export(folder)


def sampling(name: str = "SDXL", side: int = 128) -> Rows:
    files = RandomFiles(name)
    with tempfile.TemporaryDirectory() as scratch:
        adapter = _untrained_adapter(name, Path(scratch))
        tidy()
        base = files.load_model(half_precision())
        student = apply_adapter(base, adapter, 1.0, "shortcut")
        positive, latent = files.encode_from_tokens_scheduled(1), {"samples": torch.zeros(1, 4, side, side)}
        yield [f"{name}, shortcut", *against_ksampler(base, student, positive, latent, 4, wall_clock)]


def parts_of_report(options: Options) -> dict[str, Part]:
    """In the order in which they matter, but for the compiler, whose faults can spoil the process."""
    errors = "relative error of the output / of the gradient, against fp32 on the CPU"
    speed = ["Card", "The trainer's choice", "Peak GiB, allocated / reserved"]
    speed += ["Seconds an image: teacher step / pass / pass with DMD", "Seconds an update", "Hours a run"]

    def sized(name: str, seconds: float, teraflop: float, **settings: Any) -> Part:
        title = f"{name} at full size, with random weights" + (", compiled" if settings else "")
        return Part(title, speed, partial(full_size, name, **settings), seconds, teraflop)

    return {
        "families": Part(f"Tiny models: {errors}", ("Family", *agreement.VARIANTS), families, 60, 0),
        "cifar10": Part(
            "The CIFAR-10 teacher, distilled: KID", ("", "1 step", "4 steps"), partial(cifar10, options), 80, 300
        ),
        "sdxl": sized("SDXL", 40, 1_200),
        "flux": sized("Flux", 30, 4_000),
        "qwen": sized("Qwen-Image", 40, 6_500),
        "sd15": sized("SD1.5", 15, 200),
        "sampling": Part("Sampling beside KSampler", SAMPLING_HEADER, sampling, 30, 400),
        "compiled": Part(f"Compiled tiny models: {errors}", ("Family", "Error", "Seconds"), compiled, 120, 0),
        "sdxl-compiled": sized("SDXL", 300, 1_000, compile=True),
    }
