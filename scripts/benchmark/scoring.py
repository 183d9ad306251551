"""Puts a built-in model's pictures before the pack's judge, with the teacher's converged ones as its own row."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import Any

import comfy.model_management
import torch
from built_in import parts_of
from fewstep.evaluation.judge import Drawn, Judge, Row, Way
from fewstep.evaluation.metrics import Dino
from fewstep.files import read_tensors, write_tensors
from fewstep.host.models import demo
from fewstep.host.models.loading import compute_dtype
from fewstep.host.sampling.drawing import Easel
from fewstep.host.sampling.prompted import prompted_easel
from fewstep.host.sampling.solvers import Solver
from garments import Garments
from torch import Tensor

from .common import OUTPUT

# No training uses it.
SEED, SHOWN = 1_000_000, 10
# The high orders that suit the unguided teacher leave speckle on the guided one.
CONVERGED = {"cifar10": (Solver("ipndm", "beta"), 24), "demo": (Solver("euler", "simple"), 64)}

Score = dict[str, Any]


@cache
def _network(model: str) -> Callable[[Tensor], Tensor]:
    if model == "demo":
        garments = Garments.trained()
        return lambda pictures: garments.features(pictures).double()
    return Dino(comfy.model_management.get_torch_device())


def _in_bf16(way: Way, count: int) -> Iterator[Drawn]:
    """All at once, so that the judge's network stays outside the autocast."""
    device, has_bf16 = comfy.model_management.get_torch_device(), compute_dtype("auto") == torch.bfloat16
    with torch.autocast(device.type, torch.bfloat16, enabled=has_bf16):
        return iter(list(way.draw(count)))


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

    @cached_property
    def judge(self) -> Judge:
        def features(pictures: Tensor) -> Tensor:
            return _network(self.model)(255 - pictures if self.is_inverted else pictures)

        return Judge(self.count, self.count, {"scores": features}, lambda *_: None)

    @cached_property
    def converged(self) -> Row:
        way = self.easel.solver(*self.teacher or CONVERGED[self.model])
        path = OUTPUT / "converged" / f"{self.model}_{self.guidance:g}_{self.count}.safetensors"
        if path.exists() and not self.teacher:
            zoom = self.easel.vae.zoom
            kept = read_tensors(path)["pictures"].repeat_interleave(zoom, 1).repeat_interleave(zoom, 2)
            return self.judge.measure(
                replace(way, draw=lambda count: iter([Drawn(range(count), kept[:, None], "", 0)]))
            )
        row = self._measure(way, None)
        if not self.teacher:
            path.parent.mkdir(parents=True, exist_ok=True)
            write_tensors(path, {"pictures": self._unzoomed(row)}, {})
        return row

    def score(self, way: Way) -> Score:
        return self.score_of(self._measure(way, self.converged))

    def score_of(self, row: Row) -> Score:
        ours, theirs = (self._unzoomed(each).float() for each in (row, self.converged))
        return {
            "kid": [part * (1000 if self.model == "demo" else 1) for part in row.score.kid or ()],
            "grey": float((ours - theirs).abs().mean()),
            "contrast": float(ours.std((1, 2)).mean() / theirs.std((1, 2)).mean() - 1),
            "shown": ours[:: max(1, self.count // SHOWN)][:SHOWN].byte().tolist(),
        }

    def adapter(self, path: Any, counts: tuple[int, ...]) -> dict[str, Score]:
        return {str(way.steps): self.score(way) for way in self.easel.adapter(path, counts, "Adapter")}

    def _measure(self, way: Way, own: Row | None) -> Row:
        return self.judge.measure(replace(way, draw=partial(_in_bf16, way)), own)

    def _unzoomed(self, row: Row) -> Tensor:
        zoom = parts_of(self.model)[2].zoom
        return torch.stack([picture[::zoom, ::zoom] for picture in row.shown])
