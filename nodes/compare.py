"""The node that sets the teacher, an untrained solver and adapters side by side."""

from typing import Any

import comfy.utils
import numpy as np
import torch
from comfy_api.latest import io
from torch import Tensor

from ..errors import FewStepError
from ..evaluation.pictures import comparison_picture, steps_label
from ..host.models.families import family_of
from ..host.sampling.adapters import adapter_names, adapter_path, loaded_adapter
from ..host.sampling.pipeline import LoadedPipeline
from ..host.sampling.solvers import Solver, untrained_solvers
from ..samplers.schedule import FINEST_STEPS
from .common import CATEGORY, show_text

NONE = "none"
ADAPTERS = ("adapter", "adapter_2", "adapter_3")
MAX_PROMPTS = 16


def _adapter_input(name: str) -> io.Input:
    tooltip = "One of ours, or an accelerator LoRA such as DMD2, LCM or Lightning, which gets its own sampler."
    return io.Combo.Input(name, options=[NONE, *adapter_names()], default=NONE, tooltip=tooltip)


class FewStepCompare(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        usual = "0 takes the usual one for the model's family."
        return io.Schema(
            node_id="FewStepCompare",
            display_name="FewStep Compare",
            category=CATEGORY,
            description="The teacher, its closest untrained solver and up to three adapters, on the same noise.",
            inputs=[
                io.Model.Input("model", tooltip="The teacher, with your LoRAs and without any few-step adapter."),
                io.Clip.Input("clip", tooltip="Encodes the prompts."),
                io.Vae.Input("vae", tooltip="Decodes the pictures."),
                io.String.Input("prompts", multiline=True, tooltip=f"One a line, up to {MAX_PROMPTS}."),
                *map(_adapter_input, ADAPTERS),
                io.Int.Input("steps", default=4, min=1, max=FINEST_STEPS, tooltip="For all but the teacher."),
                io.Int.Input("teacher_steps", default=32, min=1, max=1000, tooltip="Euler steps of the top row."),
                io.Float.Input("cfg", default=0.0, min=0.0, max=30.0, step=0.1, tooltip="0 is the first adapter's."),
                io.Int.Input("width", default=0, min=0, max=8192, step=16, tooltip=f"In pixels. {usual}"),
                io.Int.Input("height", default=0, min=0, max=8192, step=16, tooltip=f"In pixels. {usual}"),
                io.Int.Input(
                    "seed", default=0, min=0, max=2**63, control_after_generate=True, tooltip="Of the first prompt."
                ),
            ],
            outputs=[
                io.Image.Output(display_name="comparison", tooltip="A labelled row for each, with seconds per image."),
                io.Image.Output(display_name="images", tooltip="Every picture at full size, row by row."),
            ],
        )

    @classmethod
    def fingerprint_inputs(cls, **values: Any) -> list[int]:
        """A file that is replaced under the same name is compared again."""
        show_text(None)
        known = set(adapter_names()) & {values.get(name) for name in ADAPTERS}
        return sorted(adapter_path(name).stat().st_mtime_ns for name in known)

    @classmethod
    def execute(
        cls, model: Any, clip: Any, vae: Any, prompts: str, steps: int, teacher_steps: int, cfg: float, width: int,
        height: int, seed: int, **chosen: str,
    ) -> io.NodeOutput:  # fmt: skip
        lines = [line.strip() for line in prompts.splitlines() if line.strip()] or [""]
        if len(lines) > MAX_PROMPTS:
            raise FewStepError(f"prompts: there are {len(lines)}, and {MAX_PROMPTS} fit. For more, use fewstep eval.")
        if loaded := loaded_adapter(model):
            raise FewStepError(f"model already has {loaded.name}. Wire the model from before that loader.")
        names = dict.fromkeys(chosen[name] for name in ADAPTERS if chosen[name] != NONE)
        paths, family = [adapter_path(name) for name in names], family_of(model)
        size = (width or family.resolution, height or family.resolution)
        pipeline = LoadedPipeline(model, clip, vae, family, size, cfg or None)
        # Last first: a wrong one fails before any sampling, and the first is left to set the teacher's guidance.
        for path in reversed(paths):
            pipeline.use(str(path))
        solvers = untrained_solvers(model)
        bar, rows = comfy.utils.ProgressBar(1 + len(solvers) + len(paths)), {}

        def draw(student: bool, count: int, solver: Solver | None = None) -> tuple[Tensor, str]:
            # The first call of a model also loads and patches it, which is no part of its time.
            next(pipeline.generate(student, 1, lines[:1], 1, seed, solver))
            pictures = torch.stack([batch[0] for batch in pipeline.generate(student, count, lines, 1, seed, solver)])
            bar.update(1)
            return pictures, steps_label(f"{pipeline.seconds:.2f} s an image", count)

        teacher, time = draw(False, teacher_steps)
        rows[f"Teacher\n{time}"] = teacher
        tried = {solver: draw(False, steps, solver) for solver in solvers}
        closest = min(tried, key=lambda solver: float((tried[solver][0].float() - teacher).abs().mean()))
        rows[f"No adapter: {closest}\n{tried[closest][1]}"] = tried[closest][0]
        for name, path in zip(names, paths, strict=True):
            pipeline.use(str(path))
            pictures, time = draw(True, steps)
            rows[f"{name.removesuffix(path.suffix)}\n{time}"] = pictures
        show_text(None, "\n".join(label.replace("\n", ": ") for label in rows))
        sheet = comparison_picture({label: list(row) for label, row in rows.items()}, lines)
        return io.NodeOutput(torch.from_numpy(np.array(sheet))[None] / 255, torch.cat(list(rows.values())) / 255)
