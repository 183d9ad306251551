"""The shipped demo adapters, sampled through ComfyUI as the nodes sample them."""

from pathlib import Path

import torch
from fewstep.evaluation.metrics import frechet_distance, recall
from fewstep.host.models.demo import CLASSES
from fewstep.host.models.loading import ModelFiles
from fewstep.host.sampling.pipeline import Pipeline
from matplotlib.figure import Figure
from pack import ROOT

from .common import FASHION, GUIDANCE, OUTPUT, Options, dino, real_features, table, test_features

TEACHER = "Teacher, Euler with CFG"


def _pipeline(method: str, guidance: float = GUIDANCE) -> Pipeline:
    return Pipeline(ModelFiles.find("demo"), f"demo_{method}.safetensors", guidance)


def shipped(options: Options) -> str:
    each = 20 if options.quick else 200
    samplers = {
        TEACHER: (_pipeline("shortcut"), (32, 1, 2, 4)),
        "Shortcut": (_pipeline("shortcut"), (1, 2, 3, 4, 6, 16)),
        "Flash": (_pipeline("flash"), (1, 2, 4)),
    }
    scores = {}
    for name, (pipeline, counts) in samplers.items():
        for steps in counts:
            features = dino().of_all(pipeline.generate(name != TEACHER, steps, CLASSES, each, 0))
            scores[name, steps] = frechet_distance(features, test_features()), recall(features, test_features())
            print(name, steps, *scores[name, steps], flush=True)
    _plot(scores, (ROOT / "docs/images" if options.publishes else OUTPUT) / "quality.png")

    real = real_features(FASHION / "train/0.tar", each * len(CLASSES))
    best, best_recall = scores[TEACHER, 32]
    rows = [["Real training images", "", "", f"{frechet_distance(real, test_features()):.1f}", "", "", "", ""]]
    for (name, steps), (fd, covered) in scores.items():
        against_euler = (
            f"{fd / scores[TEACHER, steps][0]:.2f}" if (TEACHER, steps) in scores and name != TEACHER else ""
        )
        figures = [f"{fd:.1f}", f"{fd / best:.2f}", against_euler, f"{covered:.3f}", f"{covered / best_recall:.2f}"]
        rows.append([name, str(steps), str(_calls(name, steps)), *figures])
    return table(["Sampler", "Steps", "Calls", "FD-DINOv2", "× teacher", "× plain Euler", "Recall", "× teacher"], rows)


def _calls(name: str, steps: int) -> int:
    return 2 * steps if name == TEACHER else steps


def _plot(scores: dict[tuple[str, int], tuple[float, float]], path: Path) -> None:
    figure = Figure(figsize=(6.4, 3.8), layout="constrained")
    axes = figure.subplots()
    for name in dict.fromkeys(name for name, _ in scores):
        points = sorted((_calls(name, steps), fd) for (who, steps), (fd, _) in scores.items() if who == name)
        axes.loglog(*zip(*points, strict=True), "o-", label=name)
    axes.axhline(scores[TEACHER, 32][0], color="grey", linestyle=":", linewidth=1)
    axes.set(xlabel="Model calls per image", ylabel="FD-DINOv2 (lower is better)")
    for axis, ticks in ((axes.xaxis, [1, 2, 4, 8, 16, 32, 64]), (axes.yaxis, [40, 60, 100, 200, 400, 800])):
        axis.set_ticks(ticks, map(str, ticks))
    axes.minorticks_off()
    axes.legend(frameon=False)
    figure.savefig(path, dpi=110)


def guidance(options: Options) -> str:
    scales, each = (1.0, 2.0, 3.0, 4.0), 2 if options.quick else 8
    teachers, students = (
        [
            torch.cat(list(_pipeline("shortcut", scale).generate(student, steps, CLASSES, each, 0))).float()
            for scale in scales
        ]
        for student, steps in ((False, 32), (True, 4))
    )
    rows = []
    for scale, student in zip(scales, students, strict=True):
        gaps = [float((student - teacher).abs().mean()) for teacher in teachers]
        rows.append([f"Slider at {scale:g}", *(f"**{gap:.1f}**" if gap == min(gaps) else f"{gap:.1f}" for gap in gaps)])
    return table(["", *(f"Teacher at CFG {scale:g}" for scale in scales)], rows)


SECTIONS = {"shipped": shipped, "guidance": guidance}
