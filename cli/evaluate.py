"""fewstep eval."""

import json
import logging
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

import comfy.model_management
import numpy as np
import torch
from torch import Tensor

from ..errors import FewStepError
from ..evaluation.metrics import Dino, frechet_distance, judged_size, recall
from ..evaluation.pictures import comparison_picture, steps_label
from ..files import replacing
from ..host.models import demo
from ..host.sampling.pipeline import Pipeline
from ..training.data.images import open_picture
from ..training.data.sources import DEFAULT_PROMPTS, Findings, Scanner
from .sample import TEACHER_STEPS, open_pipeline

log = logging.getLogger("fewstep")
SHOWN = 10


def reference_pictures(path: Path) -> Iterator[Tensor]:
    """Each image of a folder or shard, as a batch of one."""
    findings = Findings()
    for found in Scanner(findings).scan(path):
        if blob := found.pictures.get("image"):
            try:
                yield torch.from_numpy(np.array(open_picture(blob)))[None]
            except (OSError, ValueError) as error:
                findings.problems.append(f"{blob.name}: {error}")
    findings.stop_on_problems()


def _prompts(path: Path | None, pipeline: Pipeline) -> list[str]:
    if path is None and not pipeline.family.takes_prompts:
        return [""]
    if path is None and isinstance(pipeline.clip, demo.DemoClip):
        return list(demo.CLASSES)
    findings = Findings()
    prompts = [found.caption for found in Scanner(findings).scan_for_text(path or DEFAULT_PROMPTS) if found.caption]
    findings.stop_on_problems()
    if not prompts:
        raise FewStepError(f"--prompts: {path} holds no prompt.")
    return prompts


def evaluate(arguments: Namespace) -> None:
    pipeline = open_pipeline(arguments)
    prompts = _prompts(arguments.prompts, pipeline)[: arguments.count]
    adapters = list(dict.fromkeys(arguments.adapter))
    students = {"Student" if len(adapters) == 1 else f"Student {n}": name for n, name in enumerate(adapters, 1)}
    # Last first: a wrong one fails before any sampling, and the first is left to set the teacher's guidance.
    for adapter in reversed(adapters):
        pipeline.use(adapter)
    log.info("%s", "\n".join(map(": ".join, students.items())))
    each = -(-arguments.count // len(prompts))
    dino = Dino(judged_size(max(pipeline.width, pipeline.height)), comfy.model_management.get_torch_device())
    if arguments.reference:
        reference = dino.of_all(reference_pictures(arguments.reference))
        if len(reference) < 4:
            raise FewStepError(f"--reference: {arguments.reference} holds {len(reference)} images, too few to compare.")
    else:
        # Other seeds, or a student that copies the teacher image for image would score below the teacher itself.
        reference = dino.of_all(pipeline.generate(False, TEACHER_STEPS, prompts, each, arguments.seed + len(prompts)))

    scores, rows, guidance = {}, {}, pipeline.guidance

    def score(name: str, student: bool, steps: int) -> None:
        label = steps_label(name, steps)
        features = dino.of_all(pipeline.generate(student, steps, prompts, each, arguments.seed))
        scores[label] = {"fd_dinov2": frechet_distance(features, reference), "recall": recall(features, reference)}
        rows[label] = [batch[0] for batch in pipeline.generate(student, steps, prompts[:SHOWN], 1, arguments.seed)]
        log.info("%-20s %10.1f %7.2f", label, *scores[label].values())

    log.info("%-20s %10s %7s", "", "FD-DINOv2", "recall")
    for steps in dict.fromkeys([TEACHER_STEPS, *arguments.steps]):
        score("Teacher", False, steps)
    for name, adapter in students.items():
        pipeline.use(adapter)
        for steps in dict.fromkeys(arguments.steps):
            score(name, True, steps)
    with replacing(arguments.output / "comparison.png") as scratch:
        comparison_picture(rows, prompts[:SHOWN]).save(scratch, "PNG")
    summary = {
        "samples": each * len(prompts),
        "reference": len(reference),
        "guidance": guidance,
        "students": students,
        "scores": scores,
    }
    with replacing(arguments.output / "scores.json") as scratch:
        scratch.write_text(json.dumps(summary, indent=2))
    log.info("Wrote comparison.png and scores.json to %s", arguments.output)
