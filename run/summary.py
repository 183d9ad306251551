"""What a run records of its teacher, and tells the user before it starts."""

import logging
from typing import Any

from accelerate import Accelerator

from ..adapter_file import AdapterInfo
from ..errors import FewStepError
from ..files import digest_files
from ..host.models.fingerprint import take_fingerprint
from ..host.models.model_schedule import prediction_type, shift_between, shift_label
from ..host.models.storage import storage_format
from ..host.sampling.teacher_match import describe_loras
from ..training.data.dataset import Dataset
from .plan import Plan
from .saves import require_same

log = logging.getLogger("fewstep")

# An adapter's shift is above 0, and the logarithm of no shift is 0.
LEAST_SHIFT = 1e-9


def teacher_identity(plan: Plan) -> dict[str, Any]:
    """Refuses a saved run of another teacher. The shift is in the schedule's units, as every release saved it."""
    config, teacher = plan.config, plan.teacher
    shift = shift_between(teacher.patcher.model.model_sampling, teacher.own.sampling)
    if shift is not None and not 0 <= shift <= 100:
        raise FewStepError(f"shift: an adapter for {teacher.family.name} cannot hold this one. Use one from 1 to 100.")
    identity = {"teacher": teacher.digest(), "shift": shift if shift is None else max(shift, LEAST_SHIFT)}
    # Formats 1 and 2 hold the digest of a model's whole file, if nothing changed that model.
    is_one_file = "model" in plan.saved.identity and teacher.files and not (config.workflow or config.loras)
    earlier = {"model": digest_files(next(iter(teacher.files.values())))} if is_one_file else {}
    require_same(plan.saved, config, plan.typed, identity | earlier)
    return identity


def adapter_info(plan: Plan, shift: float | None) -> AdapterInfo:
    """Ask before the teacher's LoRAs are merged: the loaders take the fingerprint without them."""
    config, teacher, patcher = plan.config, plan.teacher, plan.teacher.patcher
    first, last = teacher.levels[[0, -1]].tolist()
    return AdapterInfo(
        method=config.method,
        family=teacher.family.name,
        fingerprint={} if config.from_scratch else take_fingerprint(patcher),
        shift=shift,
        guidance=config.guidance,
        default_guidance=min(max(plan.usual_guidance, config.guidance[0]), config.guidance[1]),
        negative_prompt=config.negative_prompt,
        task=config.task,
        prediction=prediction_type(teacher.own.sampling),
        loras=describe_loras(teacher.loras),
        distilled=teacher.distilled,
        span=(1.0 if first > 0.999 * teacher.own.schedule.levels[-1] else first, last),
        base_format="scaled fp8" if config.fp8_base else storage_format(patcher.model.diffusion_model),
        for_steps=config.objective.counts,
        private=config.private,
    )


def announce(plan: Plan, dataset: Dataset, accelerator: Accelerator) -> None:
    config, teacher, sampling = plan.config, plan.teacher, plan.teacher.own.sampling
    for warning in dataset.findings.warnings():
        log.warning("%s", warning)
    if teacher.has_own_picture and not dataset.has_images:
        log.warning("Every example starts from the graph's own picture. To learn others, set data to a folder of them.")
    log.info(
        "Plan: %s on %s, task %s, guidance %g-%g", config.method, teacher.family.name, config.task, *config.guidance
    )
    loras = ", ".join(f"{name} at {strength:g}" for name, strength in teacher.loras.items())
    parts = [f"prediction type {prediction_type(sampling)}", shift_label(sampling), f"LoRAs: {loras or 'none'}"]
    parts += [f"negative prompt {config.negative_prompt!r}"] * bool(config.negative_prompt)
    parts += [f"learnt with it, so take out when you sample: {nodes}" for nodes in teacher.distilled.values()]
    log.info("  teacher: %s", "; ".join(parts))
    for note in teacher.notes:
        log.info("  %s", note)
    unread = "the captions alone: with these settings the teacher draws its own pictures"
    kind = "prompts alone" if not dataset.has_images else "images" if dataset.reads_pictures else unread
    sizes = ", ".join(f"{len(items)} at {width}x{height}" for (width, height), items in dataset.buckets().items())
    log.info("  data: %s (%s)", kind, sizes)
    place = f"{accelerator.num_processes} {accelerator.device.type} process(es)"
    log.info("  %d steps of %d images on %s in %s", config.steps, config.images_per_update, place, plan.dtype)
