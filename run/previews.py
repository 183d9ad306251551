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

    def draw(self) -> Image.Image:
        config, prompts, rows = self.run.plan.config, self.run.data.prompts, {}
        captions = list(map(prompts.dataset.caption, prompts.shown))
        if not config.from_scratch:
            steps, name = len(self.run.net.path.levels) - 1, f"preview {list(map(prompts.dataset.keys, prompts.shown))}"
            if (kept := self.run.held_out.get(name)) is None:
                self.run.held_out[name] = kept = {str(n): each for n, each in enumerate(self._row("teacher", steps))}
            rows[steps_label("Teacher", steps)] = list(kept.values())
        counts = self.run.info.shown_steps
        if config.from_scratch:
            counts = (TEACHER_STEPS, *counts)
        rows |= {steps_label("Student", steps): self._row(config.method, steps) for steps in counts}
        return comparison_picture(rows, captions)

    @torch.no_grad()
    def _row(self, who: Any, steps: int) -> list[Tensor]:
        run, pictures = self.run, []
        for index, number in enumerate(run.data.prompts.shown):
            batch = self.collate([number])
            noise = Stream("shown", index).normal(batch.shape, run.net.device)
            net, guidance = run.memory.split_net, run.plan.usual_guidance
            if who == "teacher":
                latents = net.roll_out(noise, batch.conditions, guidance, steps).predictions[-1].to(net.device)
            else:
                corrections = run.trainer.corrections if who == "shortcut" else None
                with run.trainer.ema.applied():
                    latents = generate(net, who, noise, batch.conditions, steps, guidance, index, corrections)
            pictures.append(run.net.decode(latents, batch.conditions[0])[0])
        return pictures
