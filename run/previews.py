"""Draws teacher and student while they train, on fixed prompts and on seeds that training never uses."""

from typing import Any

import torch
from PIL import Image
from torch import Tensor

from ..evaluation.pictures import comparison_picture, steps_label
from ..samplers.noise import Stream
from ..training.generate import generate
from .setup.builder import Run
from .setup.examples import Collator

TEACHER_STEPS = 32


class Previews:
    def __init__(self, run: Run) -> None:
        self.run, self.collate = run, Collator(run.plan, run.net, run.data.prompts.dataset)
        self._teacher_rows: dict[str, list[Tensor]] = {}

    def draw(self) -> Image.Image:
        config, prompts = self.run.plan.config, self.run.data.prompts
        if not (self._teacher_rows or config.from_scratch):
            counts = [len(self.run.net.path.levels) - 1, self.run.info.usual_steps]
            self._teacher_rows = {steps_label("Teacher", steps): self._row("teacher", steps) for steps in counts}
        counts = [TEACHER_STEPS] * config.from_scratch + list(self.run.info.shown_steps)
        rows = {steps_label("Student", steps): self._row(config.method, steps) for steps in counts}
        return comparison_picture(self._teacher_rows | rows, prompts.captions(prompts.shown))

    @torch.no_grad()
    def _row(self, who: Any, steps: int) -> list[Tensor]:
        run, pictures = self.run, []
        for index, batch in enumerate(map(self.collate, run.data.prompts.shown)):
            noise = Stream("shown", index).normal(batch.shape, run.net.device)
            settings = steps, run.plan.usual_guidance, index, run.trainer.corrections if who == "shortcut" else None
            with run.trainer.ema.applied():
                latents = generate(run.memory.split_net, who, noise, batch.conditions, *settings)
            pictures.append(run.net.decode(latents, batch.conditions[0])[0])
        return pictures
