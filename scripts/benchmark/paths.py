"""How closely the rollouts, and a student's guidance slider, follow the teacher on the same seeds."""

import torch
from fewstep.host.models import demo
from fewstep.host.models.loading import ModelFiles
from fewstep.host.sampling.pipeline import Pipeline
from fewstep.samplers.noise import Stream
from fewstep.training.generate import generate
from fewstep.training.teacher import RolloutSettings, roll_out

from .common import Options, set_up, table

EXACT_STEPS = 64
USUAL_STEPS = 25


def rollouts(options: Options) -> str:
    rows, steps = [], RolloutSettings.model_fields["teacher_steps"].default
    for model, scale, count in (("cifar10", 1.0, 20), ("demo", 2.0, 100), ("demo", 4.0, 100)):
        training, _ = set_up({"method": "shortcut", "model": model, "batch_size": 2 if options.quick else count})
        net, batch = training.net, training.batches(0)
        noise, guidance = Stream("rollouts").normal(batch.shape, net.device), torch.full(batch.shape[:1], scale)
        exact, ours = (roll_out(net, noise, n, batch.conditions, guidance).end for n in (EXACT_STEPS, steps))
        usual = generate(net, "teacher", noise, batch.conditions, USUAL_STEPS, scale)
        gaps = [(training.base.decode(end).float() - training.base.decode(exact)).abs().mean() for end in (ours, usual)]
        rows.append([model, f"{scale:g}", len(noise), *(f"{gap:.1f}" for gap in gaps)])
    return table(["Teacher", "CFG", "Images", f"Rollout, {steps} steps", f"Euler, {USUAL_STEPS} steps"], rows)


def guidance(options: Options) -> str:
    scales, each = (1.0, 2.0, 3.0, 4.0), 2 if options.quick else 8
    pipelines = [Pipeline(ModelFiles.find("demo"), "demo_shortcut.safetensors", scale) for scale in scales]
    teachers, students = (
        [torch.cat(list(pipeline.generate(student, steps, demo.CLASSES, each, 0))).float() for pipeline in pipelines]
        for student, steps in ((False, 32), (True, 4))
    )
    rows = []
    for scale, student in zip(scales, students, strict=True):
        gaps = [float((student - teacher).abs().mean()) for teacher in teachers]
        rows.append([f"Slider at {scale:g}", *(f"**{gap:.1f}**" if gap == min(gaps) else f"{gap:.1f}" for gap in gaps)])
    return table(["", *(f"Teacher at CFG {scale:g}" for scale in scales)], rows)


SECTIONS = {"rollouts": rollouts, "guidance": guidance}
