"""Puts a built-in model's pictures before the pack's judge, beside the teacher's converged ones."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

import comfy.model_management
import torch
from built_in import parts_of
from fewstep.adapter_file import digest
from fewstep.evaluation import score
from fewstep.evaluation.judge import ImageBatch, Judge, SamplerSetup, ScoredSetup
from fewstep.evaluation.metrics import Dino
from fewstep.files import read_tensors, write_tensors
from fewstep.host.models.families import family_of
from fewstep.host.models.loading import compute_dtype
from fewstep.host.sampling.drawing import ImageGenerator
from fewstep.host.sampling.prompted import prompted_generator
from fewstep.host.sampling.solvers import Solver
from garments import Garments
from torch import Tensor

from .common import OUTPUT
from .obedience import share_obeyed

# No training uses this seed.
SEED, SHOWN = 1_000_000, 10
# The high orders that suit the unguided teacher leave speckle on the guided one.
CONVERGED = {
    "cifar10": (Solver("ipndm", "beta"), 24),
    "cifar10_text": (Solver("dpmpp_2m", "karras"), 20),
    "demo": (Solver("euler", "simple"), 64),
}
# None of them is among the prompts that cifar10_text's runs train on.
TEST_PROMPTS = tuple(Path(__file__).with_name("cifar10_text_test_prompts.txt").read_text("utf-8").splitlines())

Score = dict[str, Any]


@cache
def _network(model: str) -> Callable[[Tensor], Tensor]:
    if model == "demo":
        garments = Garments.trained()
        return lambda pictures: garments.features(pictures).double()
    return Dino(comfy.model_management.get_torch_device())


def _in_bf16(setup: SamplerSetup, count: int) -> Iterator[ImageBatch]:
    """All at once, so that the judge's network stays outside the autocast."""
    device, has_bf16 = comfy.model_management.get_torch_device(), compute_dtype("auto") == torch.bfloat16
    with torch.autocast(device.type, torch.bfloat16, enabled=has_bf16):
        return iter(list(setup.draw(count)))


@dataclass(frozen=True)
class Scorer:
    model: str
    count: int
    guidance: float
    prompts: tuple[str, ...]
    patcher: Any = None
    """In place of the built-in model."""
    teacher: tuple[Solver, int] | None = None
    """Given, its pictures are drawn each time, and not kept."""
    is_inverted: bool = False
    """The garments are dark on white, which the judge is shown the other way round."""
    seed: int = SEED

    @property
    def generator(self) -> ImageGenerator:
        model, clip, vae = parts_of(self.model)
        side = family_of(model).resolution
        settings: dict[str, Any] = {"guidance": self.guidance, "size": (side, side), "steps": 32, "seed": self.seed}
        return prompted_generator(self.patcher or model, clip, vae, self.prompts, **settings)

    @cached_property
    def judge(self) -> Judge:
        def features(pictures: Tensor) -> Tensor:
            return _network(self.model)(255 - pictures if self.is_inverted else pictures)

        return Judge(self.count, self.count, {"scores": features}, lambda *_: None)

    @cached_property
    def converged(self) -> ScoredSetup:
        setup = self.generator.solver(*self.teacher or CONVERGED[self.model])
        name = f"{self.model}_{self.guidance:g}_{self.count}_{digest(repr(self.prompts))}_{self.seed}"
        path = OUTPUT / "converged" / f"{name}.safetensors"
        if path.exists() and not self.teacher:
            zoom = self.generator.vae.zoom
            kept = read_tensors(path)["pictures"].repeat_interleave(zoom, 1).repeat_interleave(zoom, 2)
            return self.judge.measure(
                replace(setup, draw=lambda count: iter([ImageBatch(range(count), kept[:, None], "", 0)]))
            )
        row = self._measure(setup)
        if not self.teacher:
            path.parent.mkdir(parents=True, exist_ok=True)
            write_tensors(path, {"pictures": self._unzoomed(row)}, {})
        return row

    def score(self, setup: SamplerSetup) -> Score:
        return self.score_of(self._measure(setup))

    def score_of(self, row: ScoredSetup) -> Score:
        ours, theirs = (self._unzoomed(each).float() for each in (row, self.converged))
        kid = score.Score.of(row.features["scores"], self.converged.features["scores"]).kid
        return {
            "kid": [part * (1000 if self.model == "demo" else 1) for part in kid or ()],
            "grey": float((ours - theirs).abs().mean()),
            "grey_error": float((ours - theirs).abs().mean((1, 2, 3)).std() / len(ours) ** 0.5),
            "obeyed": share_obeyed(ours, self.prompts) if self.model == "cifar10_text" else None,
            "contrast": float(ours.std((1, 2)).mean() / theirs.std((1, 2)).mean() - 1),
            "shown": ours[:SHOWN].byte().tolist(),
        }

    def adapter(self, path: Any, counts: tuple[int, ...]) -> dict[str, Score]:
        return {str(setup.steps): self.score(setup) for setup in self.generator.adapter(path, counts, "Adapter")}

    def _measure(self, setup: SamplerSetup) -> ScoredSetup:
        return self.judge.measure(replace(setup, draw=partial(_in_bf16, setup)))

    def _unzoomed(self, row: ScoredSetup) -> Tensor:
        zoom = parts_of(self.model)[2].zoom
        return torch.stack([picture[::zoom, ::zoom] for picture in row.shown])
