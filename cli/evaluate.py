"""fewstep eval."""

import json
import logging
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import comfy.model_management
import numpy as np
import torch
from torch import Tensor

from ..adapter_file import read_adapter_info
from ..errors import FewStepError
from ..evaluation.judge import Judge
from ..evaluation.metrics import ClipScore, Dino, Inception, frechet_distance, recall
from ..evaluation.verdict import verdict
from ..events import Bar
from ..files import replacing
from ..host.capture.teacher import Teacher
from ..host.sampling.solvers import EULER
from ..run.storage.folder import RunFolder, free_path
from ..samplers.placement import main_count
from ..training.data.images import open_picture
from ..training.data.sources import DEFAULT_PROMPTS, Findings, Scanner
from .sample import adapter_files, open_generator

log = logging.getLogger("fewstep")
SHOWN = 10
LEAST_REFERENCE = 4
SCORES, PICTURE = "scores.json", "comparison.png"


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


def _prompts(arguments: Namespace, teacher: Teacher) -> list[str]:
    if arguments.coco:
        return coco_captions(arguments.coco)
    if not (arguments.prompts or teacher.prompt_inputs):
        return [""]
    path = arguments.prompts or teacher.family.prompts or DEFAULT_PROMPTS
    findings = Findings()
    prompts = [found.caption for found in Scanner(findings).scan_for_text(path) if found.caption]
    findings.stop_on_problems()
    if not prompts:
        raise FewStepError(f"--prompts: {path} holds no prompt.")
    return prompts


def coco_captions(path: Path) -> list[str]:
    captions: dict[int, str] = {}
    try:
        for entry in json.loads(path.read_bytes())["annotations"]:
            captions.setdefault(entry["image_id"], entry["caption"].strip())
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise FewStepError(f"--coco: {path} is not a file like COCO's captions_val2017.json ({error!r}).") from error
    if not captions:
        raise FewStepError(f"--coco: {path} holds no caption.")
    return list(captions.values())


def _features(networks: dict[str, Callable[[Tensor], Tensor]], batches: Iterable[Tensor]) -> dict[str, Tensor]:
    parts = [[network(batch) for network in networks.values()] for batch in Bar(batches, "Reference")]
    if (count := sum(len(part[0]) for part in parts)) < LEAST_REFERENCE:
        raise FewStepError(f"--reference holds {count} images, too few to compare.")
    return dict(zip(networks, map(torch.cat, zip(*parts, strict=True)), strict=True))


def _results_folder(output: Path) -> Path:
    """`output`, or a new folder inside it if it holds a run or earlier scores."""
    is_taken = RunFolder(output).has_save or any((output / name).exists() for name in (SCORES, PICTURE))
    return free_path(output / "eval") if is_taken else output


def evaluate(arguments: Namespace) -> None:
    generator = open_generator(arguments, lambda teacher: _prompts(arguments, teacher)[: arguments.count])
    paths = adapter_files(arguments)
    # Of several adapters, the counts of the one that needs the most.
    trained = max((info.shown_steps for info in map(read_adapter_info, paths) if info), default=(1, 2, 4))
    counts = sorted(set(arguments.steps or trained))
    students = {"Student" if len(paths) == 1 else f"Student {n}": path for n, path in enumerate(paths, 1)}
    setups = [setup for name, path in students.items() for setup in generator.adapter(path, counts, name)]
    device = comfy.model_management.get_torch_device()
    # By the name of the Frechet distance that each gives.
    networks: dict[str, Any] = {"fd_dinov2": Dino(device)}
    networks |= {"fid": Inception(device)} if arguments.inception else {}
    # The teacher's pictures set the size at which all are judged.
    networks["fd_dinov2"](next(generator.solver(EULER, 1).draw(1)).pictures[:, 0])
    if arguments.reference:
        reference = _features(networks, reference_pictures(arguments.reference))
    else:
        # Other seeds, or a student that copies the teacher image for image would score below the teacher itself.
        drawn = replace(generator, seed=generator.seed + len(generator.captions)).own().draw(arguments.count)
        reference = _features(networks, (batch.pictures[:, batch.pictures.shape[1] // 2] for batch in drawn))
    clip_score = ClipScore(arguments.clip_model) if arguments.clip_model else None
    own = generator.own("Teacher")
    judged = [setup for setup in setups if setup.steps == main_count(counts)]
    others = [setup for setup in setups if setup not in judged]
    others += [generator.solver(EULER, steps, "Teacher") for steps in counts if steps != own.steps]
    untrained = generator.untrained(paths[0], main_count(counts))
    with Bar(desc="Sampling", unit="step") as bar:
        comparison = Judge(arguments.count, SHOWN, networks, bar.advance_to, clip_score).compare(
            own, partial(generator.plain, name="Best solver"), judged, [], others, counts, untrained
        )
    scores = comparison.table()
    for row in (comparison.own, *comparison.ranked()):
        figures = scores[str(row.setup)]
        figures |= {name: frechet_distance(found, reference[name]) for name, found in row.features.items()}
        figures["recall"] = recall(row.features["fd_dinov2"], reference["fd_dinov2"])
        listed = [f"{name} {value:.2f}" for name, value in figures.items() if name != "faults"]
        log.info("%-22s %s", row.setup, ", ".join([*listed, *row.score.faults]))
    verdicts = {row.setup.name: str(verdict(comparison, row, "--count")) for row in comparison.judged}
    log.info("%s", "\n".join(f"{name} ({students[name].name}): {said}" for name, said in verdicts.items()))
    summary = {
        "samples": arguments.count,
        "reference": len(reference["fd_dinov2"]),
        "guidance": generator.example(0).guidance,
        "students": dict(zip(students, dict.fromkeys(arguments.adapter), strict=True)),
        "best_solver": comparison.same_steps[comparison.judged[0]].setup.settings,
        "verdicts": verdicts,
        "scores": scores,
    }
    folder = _results_folder(arguments.output)
    with replacing(folder / SCORES) as scratch:
        scratch.write_text(json.dumps(summary, indent=2))
    with replacing(folder / PICTURE) as scratch:
        comparison.picture(generator.first_captions(min(SHOWN, arguments.count))).save(scratch, "PNG")
    log.info("Wrote %s and %s to %s", PICTURE, SCORES, folder)
