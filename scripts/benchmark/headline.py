"""The shipped CIFAR-10 adapters against the best that ComfyUI's own solvers do with no training."""

import torch
from fewstep.evaluation.metrics import recall
from fewstep.evaluation.pictures import comparison_picture, steps_label
from fewstep.host.models import demo
from fewstep.host.sampling.solvers import Solver
from pack import ROOT

from .common import OUTPUT, Options, table
from .samples import CONVERGED, Judge, Samples

# Each makes one call a step. The search changes one part of the solver at a time, in this order.
CHOICES = (
    ("scheduler", ("sgm_uniform", "beta")),
    ("sampler", ("ipndm", "dpmpp_2m", "deis", "uni_pc", "gradient_estimation")),
    ("first_sigma", (8.0, 14.0, 30.0, None)),
    ("scheduler", ("sgm_uniform", "beta", "karras")),
)
FIRST_GUESS = Solver("ipndm", "sgm_uniform", 8.0)
RIVAL_CALLS = (4, 5, 8)
STEP_COUNTS = {"Shortcut": (1, 2, 4, 8, 32), "Flash": (1, 2, 4, 8)}


def best_solver(judge: Judge, calls: int) -> Solver:
    best = FIRST_GUESS
    for part, values in CHOICES:
        tried = [best._replace(**{part: value}) for value in values]  # type: ignore[arg-type]
        best = min(tried, key=lambda solver: judge.kid(judge.teacher(solver, calls, "search")).value)
    return best


def headline(options: Options) -> str:
    judge = Judge("cifar10", options)
    reference, teacher = judge.converged("reference"), judge.converged("test")

    def row(name: str, calls: int, samples: Samples) -> list[object]:
        colour = (samples.colour / teacher.colour - 1).tolist()
        changes = (samples.contrast / teacher.contrast - 1, max(colour, key=abs))
        covered = recall(samples.features, reference.features)
        return [name, calls, judge.kid(samples), f"{covered:.2f}", *(f"{change:+.1%}" for change in changes)]

    solver, calls = CONVERGED[judge.model]
    rows, shown = [row(f"Teacher: {solver}", calls, teacher)], {steps_label("Teacher", calls): teacher}
    for calls in RIVAL_CALLS:
        solver = best_solver(judge, calls)
        rows.append(row(f"Rival: {solver}", calls, samples := judge.teacher(solver, calls)))
        shown |= {steps_label("Best solver", calls): samples} if calls == 4 else {}
    for method, counts in STEP_COUNTS.items():
        for steps in counts:
            samples = judge.student(demo.FOLDER / f"cifar10_{method.lower()}.safetensors", steps)
            rows.append(row(method, steps, samples))
            shown |= {steps_label(method, steps): samples} if steps <= 4 else {}
    pictures = {label: list(torch.unbind(samples.shown[:, ::2, ::2])) for label, samples in shown.items()}
    folder = ROOT / "docs/images" if options.publishes else OUTPUT
    comparison_picture(pictures, [""] * len(teacher.shown)).save(folder / "comparison.png", optimize=True)
    return table(["Sampler", "Calls", "KID", "Recall", "Contrast", "Colour"], rows)


SECTIONS = {"headline": headline}
