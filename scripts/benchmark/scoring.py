"""Draws a built-in model's pictures through ComfyUI, and scores them against the teacher's converged ones."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import comfy.model_management
import torch
from built_in import parts_of, pictures
from fewstep.evaluation import score
from fewstep.evaluation.judge import Way
from fewstep.evaluation.metrics import Dino, kernel_distance
from fewstep.files import read_tensors, write_tensors
from fewstep.host.models import demo
from fewstep.host.models.loading import compute_dtype
from fewstep.host.sampling.drawing import Easel
from fewstep.host.sampling.prompted import prompted_easel
from fewstep.host.sampling.solvers import Solver
from garments import Garments
from torch import Tensor

from .common import OUTPUT

# What is reported and what it is measured against share no seed with each other, or with training.
SEED, REFERENCE_SEED = 1_000_000, 2_000_000
SIDES, SHOWN = {"cifar10": 32, "demo": 28}, 10
# The high orders that suit the unguided teacher leave speckle on the guided one.
CONVERGED = {"cifar10": (Solver("ipndm", "beta"), 24), "demo": (Solver("euler", "simple"), 64)}

Score = dict[str, Any]


@cache
def _network(model: str) -> Callable[[Tensor], Tensor]:
    if model == "demo":
        judge = Garments.trained()
        return lambda small: judge.features(small).double()
    dino = Dino(112, comfy.model_management.get_torch_device())
    # As they are shown.
    return lambda small: dino.of_all(part.repeat_interleave(8, 1).repeat_interleave(8, 2) for part in small.split(50))


@dataclass(frozen=True)
class Scorer:
    model: str
    count: int
    guidance: float = 1.0
    patcher: Any = None
    """In place of the built-in model."""
    teacher: tuple[Solver, int] | None = None
    """Given, its pictures are drawn each time, and not kept."""
    is_inverted: bool = False
    """The garments are dark on white, which the judge is shown the other way round."""

    @property
    def easel(self) -> Easel:
        model, clip, vae = parts_of(self.model)
        prompts, side = (demo.CLASSES, demo.PIXELS) if self.model == "demo" else (("",), 256)
        settings: dict[str, Any] = {"guidance": self.guidance, "size": (side, side), "steps": 32, "seed": SEED}
        return prompted_easel(self.patcher or model, clip, vae, prompts, **settings)

    def drawn(self, way: Way) -> dict[str, Tensor]:
        device, has_bf16 = comfy.model_management.get_torch_device(), compute_dtype("auto") == torch.bfloat16
        with torch.autocast(device.type, torch.bfloat16, enabled=has_bf16):
            large = pictures(way, self.count)
        zoom = large.shape[1] // SIDES[self.model]
        small = large[:, ::zoom, ::zoom].contiguous()
        return {"pictures": small, "features": _network(self.model)(255 - small if self.is_inverted else small)}

    @cache  # noqa: B019  A process makes only a few.
    def converged(self, seed: int = SEED) -> dict[str, Tensor]:
        path = OUTPUT / "teachers" / f"{self.model}_{self.guidance:g}_{seed}_{self.count}.safetensors"
        if path.exists() and not self.teacher:
            return read_tensors(path)
        found = self.drawn(replace(self.easel, seed=seed).solver(*self.teacher or CONVERGED[self.model]))
        if not self.teacher:
            path.parent.mkdir(parents=True, exist_ok=True)
            write_tensors(path, found, {})
        return found

    def score(self, way: Way) -> Score:
        return self.score_of(self.drawn(way))

    def score_of(self, found: dict[str, Tensor]) -> Score:
        teacher = self.converged()
        ours, theirs = found["pictures"].float(), teacher["pictures"].float()
        if self.model == "demo":
            kid = [1000 * part for part in score.Score.of(found["features"], teacher["features"]).kid or ()]
        else:
            kid = list(kernel_distance(found["features"], self.converged(REFERENCE_SEED)["features"]))
        return {
            "kid": kid,
            "grey": float((ours - theirs).abs().mean()),
            "contrast": float(ours.std((1, 2)).mean() / theirs.std((1, 2)).mean() - 1),
            "shown": found["pictures"][:: max(1, self.count // SHOWN)][:SHOWN].tolist(),
        }

    def adapter(self, path: Any, counts: tuple[int, ...]) -> dict[str, Score]:
        return {str(way.steps): self.score(way) for way in self.easel.adapter(path, counts, "Adapter")}
