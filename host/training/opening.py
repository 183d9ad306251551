"""What a run and its trial both check and say before any update."""

import logging
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

from accelerate import Accelerator

from ...training.config import Config
from ...training.data.dataset import Dataset
from ...training.data.order import Order
from ..models.model_schedule import prediction_type, shift_label
from .assembly import Training
from .base import Base
from .batches import open_dataset
from .plan import Plan
from .teacher_check import require_denoises
from .validation import Prompts

log = logging.getLogger("fewstep")


def describe(plan: Plan, base: Base, dataset: Dataset, accelerator: Accelerator) -> None:
    config, sampling = plan.config, base.model.model_sampling
    for warning in dataset.findings.warnings():
        log.warning("%s", warning)
    sizes = ", ".join(f"{len(items)} at {width}x{height}" for (width, height), items in dataset.buckets().items())
    log.info("Plan: %s on %s, task %s, guidance %g-%g", config.method, base.family.name, config.task, *config.guidance)
    loras = ", ".join(f"{name} at {strength:g}" for name, strength in plan.files.loras.items())
    teacher = [f"prediction type {prediction_type(sampling)}", shift_label(sampling), f"LoRAs: {loras or 'none'}"]
    teacher += [
        *plan.files.stock_nodes(),
        *[f"negative prompt {config.negative_prompt!r}"] * bool(config.negative_prompt),
    ]
    log.info("  teacher: %s", "; ".join(teacher))
    log.info("  data: %s (%s)", "images" if dataset.has_images else "prompts alone", sizes)
    log.info(
        "  %d steps of %d images on %d %s process(es) in %s",
        *(config.steps, config.images_per_update, accelerator.num_processes),
        *(base.device.type, base.dtype),
    )


def identity_of(base: Base) -> dict[str, Any]:
    """What a resumed run must share with its save. The shift is in the schedule's units, as every release saved it."""
    return base.digests | {"shift": base.shift}


def data_identity(dataset: Dataset) -> dict[str, str]:
    return {"data": dataset.digest(), "contents": dataset.contents_digest()}


def items_read(config: Config, dataset: Dataset, processes: int) -> set[int]:
    order = Order(list(dataset.buckets().values()), config.images_per_update, config.seed, processes=processes)
    return order.items_read(config.steps) | Prompts.choose(config, dataset, processes).items


@contextmanager
def judged_prompts(config: Config, base: Base, dataset: Dataset, processes: int) -> Iterator[Prompts]:
    """Those of `validation`, encoded, or else some of the data's."""
    if config.validation is None:
        yield Prompts.choose(config, dataset, processes)
        return
    with closing(open_dataset(config.model_copy(update={"data": config.validation}), base, dataset.cache.path)) as own:
        prompts = Prompts.choose(config, own, processes, is_held_out=True)
        own.encode(base.encoder, prompts.items)
        yield prompts


def check_teacher(training: Training) -> None:
    config = training.plan.config
    if config.check_teacher and not config.from_scratch:
        require_denoises(training.net, training.batches(0), prediction_type(training.base.model.model_sampling))
