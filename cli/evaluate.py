"""fewstep eval."""

import json
import logging
from argparse import Namespace
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import comfy.model_management
import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from ..errors import FewStepError
from ..evaluation.metrics import ClipScore, Dino, Inception, frechet_distance, judged_size, recall
from ..evaluation.pictures import comparison_picture, steps_label
from ..evaluation.verdict import Score, mean_of, verdict
from ..files import replacing
from ..host.models import demo
from ..host.sampling.pipeline import Pipeline
from ..host.sampling.solvers import Solver, untrained_solvers
from ..training.data.images import open_picture
from ..training.data.sources import DEFAULT_PROMPTS, Findings, Scanner
from .sample import TEACHER_STEPS, open_pipeline

log = logging.getLogger("fewstep")
SHOWN = 10
SEARCH_SAMPLES = 32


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


@dataclass(frozen=True)
class Measured:
    features: dict[str, Tensor]
    """By the name of the Frechet distance that they give."""
    agreement: list[float]
    shown: list[Tensor]

    @property
    def dino(self) -> Tensor:
        return self.features["fd_dinov2"]


class Meter:
    """Keeps what the scores need of each picture, and moves the progress bar."""

    def __init__(self, arguments: Namespace, side: int) -> None:
        device = comfy.model_management.get_torch_device()
        self.networks: dict[str, Any] = {"fid": Inception(device)} if arguments.inception else {}
        self.networks["fd_dinov2"] = Dino(judged_size(side), device)
        self.clip_score = ClipScore(arguments.clip_model) if arguments.clip_model else None

    def measure(
        self, batches: Iterable[Tensor], bar: tqdm, prompts: list[str] | None = None, each: int = 1
    ) -> Measured:
        parts: dict[str, list[Tensor]] = {name: [] for name in self.networks}
        shown: list[Tensor] = []
        agreement, count = [], 0
        for batch in batches:
            for name, network in self.networks.items():
                parts[name].append(network(batch))
            if self.clip_score and prompts:
                agreement += self.clip_score(batch, [prompts[count // each % len(prompts)]] * len(batch))
            if count % each == 0 and len(shown) < SHOWN:
                shown.append(batch[0].clone())
            count += len(batch)
            bar.update(len(batch))
        if count < 4:
            raise FewStepError(f"--reference holds {count} images, too few to compare.")
        return Measured({name: torch.cat(features) for name, features in parts.items()}, agreement, shown)


class Evaluation:
    def __init__(self, arguments: Namespace, pipeline: Pipeline, prompts: list[str], drawn_rows: int) -> None:
        self.pipeline, self.prompts, self.seed = pipeline, prompts, arguments.seed
        self.meter = Meter(arguments, max(pipeline.width, pipeline.height))
        self.each, self.search_prompts = -(-arguments.count // len(prompts)), prompts[:SEARCH_SAMPLES]
        self.search_each = min(self.each, SEARCH_SAMPLES // len(self.search_prompts))
        self.solvers = untrained_solvers(pipeline.teacher)
        self.scores: dict[str, dict[str, Any]] = {}
        self.rows: dict[str, list[Tensor]] = {}
        if arguments.reference:
            with tqdm(desc="Reference", unit=" images") as bar:
                self.reference = self.meter.measure(reference_pictures(arguments.reference), bar)
        images = self.each * len(prompts) * (1 + drawn_rows + (not arguments.reference))
        images += self.search_each * len(self.search_prompts) * (1 + len(self.solvers))
        self.bar = tqdm(desc="Sampling", total=images, unit=" images")
        if not arguments.reference:
            # Other seeds, or a student that copies the teacher image for image would score below the teacher itself.
            self.reference = self._draw(False, TEACHER_STEPS, self.seed + len(prompts))
        self.teacher = self._draw(False, TEACHER_STEPS, self.seed)
        self.teacher_score = self._record(steps_label("Teacher", TEACHER_STEPS), self.teacher)

    def score(self, name: str, student: bool, steps: int, solver: Solver | None = None) -> Score:
        return self._record(steps_label(name, steps), self._draw(student, steps, self.seed, solver))

    def best_solver(self, steps: int) -> Solver:
        """The lowest KID, on seeds that no reported score uses."""
        prompts, seed = self.search_prompts, self.seed + 2 * len(self.prompts)

        def features(count: int, solver: Solver | None = None) -> Tensor:
            batches = self.pipeline.generate(False, count, prompts, self.search_each, seed, solver)
            return self.meter.measure(batches, self.bar).dino

        teacher = features(TEACHER_STEPS)
        return min(self.solvers, key=lambda solver: Score.of(features(steps, solver), teacher, 0).kid)

    def _draw(self, student: bool, steps: int, seed: int, solver: Solver | None = None) -> Measured:
        batches = self.pipeline.generate(student, steps, self.prompts, self.each, seed, solver)
        return self.meter.measure(batches, self.bar, self.prompts, self.each)

    def _record(self, label: str, measured: Measured) -> Score:
        score = Score.of(measured.dino, self.teacher.dino, self.pipeline.seconds)
        row: dict[str, Any] = {"kid": score.kid, "likeness": score.likeness}
        row |= {name: frechet_distance(own, self.reference.features[name]) for name, own in measured.features.items()}
        row |= {"clip_score": mean_of(torch.tensor(measured.agreement))} if measured.agreement else {}
        self.scores[label] = row | {"recall": recall(measured.dino, self.reference.dino), "seconds": score.seconds}
        self.rows[f"{label}\n{score.seconds:.2f} s an image"] = measured.shown
        figures = (
            f"{name} {f'{value:.3g}' if isinstance(value, float) else value}"
            for name, value in self.scores[label].items()
        )
        with tqdm.external_write_mode():
            log.info("%-22s %s", label, ", ".join(figures))
        return score


def evaluate(arguments: Namespace) -> None:
    pipeline = open_pipeline(arguments)
    prompts = coco_captions(arguments.coco) if arguments.coco else _prompts(arguments.prompts, pipeline)
    prompts, adapters = prompts[: arguments.count], list(dict.fromkeys(arguments.adapter))
    students = {"Student" if len(adapters) == 1 else f"Student {n}": name for n, name in enumerate(adapters, 1)}
    # Last first: a wrong one fails before any sampling, and the first is left to set the teacher's guidance.
    for adapter in reversed(adapters):
        pipeline.use(adapter)
    log.info("%s", "\n".join(map(": ".join, students.items())))
    counts, guidance, verdicts = sorted(set(arguments.steps)), pipeline.guidance, {}
    evaluation = Evaluation(arguments, pipeline, prompts, len(counts) * (2 + len(students)))
    with evaluation.bar:
        solver = evaluation.best_solver(counts[-1])
        for steps in counts:
            evaluation.score("Teacher", False, steps)
        solvers = {steps: evaluation.score("Best solver", False, steps, solver) for steps in counts}
        for name, adapter in students.items():
            pipeline.use(adapter)
            scores = [evaluation.score(name, True, steps) for steps in counts]
            verdicts[name] = verdict(counts[-1], scores[-1], solvers, evaluation.teacher_score, TEACHER_STEPS)
    log.info("Best solver: %s\n%s", solver, "\n".join(map(": ".join, verdicts.items())))
    summary = {
        "samples": len(evaluation.teacher.dino),
        "reference": len(evaluation.reference.dino),
        "guidance": guidance,
        "students": students,
        "best_solver": str(solver),
        "verdicts": verdicts,
        "scores": evaluation.scores,
    }
    with replacing(arguments.output / "scores.json") as scratch:
        scratch.write_text(json.dumps(summary, indent=2))
    with replacing(arguments.output / "comparison.png") as scratch:
        comparison_picture(evaluation.rows, prompts[:SHOWN]).save(scratch, "PNG")
    log.info("Wrote comparison.png and scores.json to %s", arguments.output)
