"""What a run records of its teacher, and tells the user before it starts."""

import logging

import torch

from ...adapter_file import AdapterInfo
from ...host.models.fingerprint import take_fingerprint
from ...host.models.model_schedule import prediction_type, shift_label
from ...host.models.storage import storage_format
from ...host.sampling.teacher_match import describe_loras
from ...training.data.dataset import Dataset
from ...training.processes import process_count
from ...training.rounds import round_end
from .plan import Plan

log = logging.getLogger("fewstep")


def adapter_info(plan: Plan) -> AdapterInfo:
    """Ask before the teacher's LoRAs are merged: the loaders take the fingerprint without them."""
    config, teacher, patcher = plan.config, plan.teacher, plan.teacher.patcher
    first, last = teacher.levels[[0, -1]].tolist()
    return AdapterInfo(
        method=config.method,
        family=teacher.family.name,
        fingerprint={} if config.from_scratch else take_fingerprint(patcher),
        shift=plan.identity["shift"],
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


def announce(plan: Plan, dataset: Dataset, device: torch.device) -> None:
    config, teacher, sampling = plan.config, plan.teacher, plan.teacher.own.sampling
    for warning in dataset.findings.warnings():
        log.warning("%s", warning)
    if teacher.has_own_picture and not dataset.has_images:
        log.warning("Every example starts from the graph's own picture. To learn others, set data to a folder of them.")
    log.info(
        "Plan: %s on %s, task %s, guidance %g-%g", config.method, teacher.family.name, config.task, *config.guidance
    )
    is_open = plan.may_stop and config.objective.counts
    sooner = " The run ends sooner if the adapter is good, or if a round gains nothing." if is_open else ""
    log.info("  limit: %d steps.%s", config.steps, sooner)
    if config.objective.counts and (first := round_end(plan.saved.step, config.steps)) < config.steps:
        log.info("  An adapter and its verdict come at step %d, and again whenever the steps have doubled.", first)
    loras = ", ".join(f"{name} at {strength:g}" for name, strength in teacher.loras.items())
    parts = [f"prediction type {prediction_type(sampling)}", shift_label(sampling), f"LoRAs: {loras or 'none'}"]
    if config.negative_prompt:
        parts.append(f"negative prompt {config.negative_prompt!r}")
    parts += [f"learnt with it, so take out when you sample: {nodes}" for nodes in teacher.distilled.values()]
    log.info("  teacher: %s", "; ".join(parts))
    for note in teacher.notes:
        log.info("  %s", note)
    unread = "the captions alone: with these settings the teacher draws its own pictures"
    kind = "prompts alone" if not dataset.has_images else "images" if dataset.reads_pictures else unread
    sizes = ", ".join(f"{len(items)} at {width}x{height}" for (width, height), items in dataset.buckets().items())
    log.info("  data: %s (%s)", kind, sizes)
    for prompt in dataset.sample_captions():
        log.info("  such as: %s", prompt[:300])
    place = f"{process_count()} {device.type} process(es)"
    log.info("  %d images an update, on %s in %s", config.images_per_update, place, plan.dtype)
