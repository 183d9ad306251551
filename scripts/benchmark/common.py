"""What the sections share."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from fewstep.cli.evaluate import reference_pictures
from fewstep.evaluation.metrics import Dino
from fewstep.files import read_tensors, write_tensors
from fewstep.host.training.assembly import Training, assemble
from fewstep.host.training.base import load_base
from fewstep.host.training.batches import open_dataset
from fewstep.host.training.plan import plan_run
from fewstep.host.training.run import make_accelerator
from fewstep.training.config_file import build_config
from fewstep.training.trainer import Trainer
from pack import ROOT
from torch import Tensor

FASHION, OUTPUT = ROOT / "runs/fashion", ROOT / "runs/bench"
GUIDANCE = 2.0


@dataclass(frozen=True)
class Options:
    quick: bool
    on_gpu: bool
    resume: bool

    @property
    def publishes(self) -> bool:
        return not (self.quick or self.on_gpu)


@cache
def dino() -> Dino:
    return Dino(56, torch.device("cpu"))


def real_features(shard: Path, count: int) -> Tensor:
    return dino().of_all(islice(reference_pictures(shard), count))


@cache
def test_features() -> Tensor:
    """Of the first 5,000 test images, which no run trains on."""
    path = FASHION / "test_features.safetensors"
    if not path.exists():
        write_tensors(path, {"features": real_features(FASHION / "test.tar", 5000)}, {})
    return read_tensors(path)["features"]


def set_up(settings: dict[str, Any], cache_folder: Path = FASHION, files: Any = None) -> tuple[Training, Trainer]:
    usual = {"model": "demo", "data": str(FASHION / "train/0.tar"), "output": str(OUTPUT)}
    accelerator, plan = make_accelerator(), plan_run(build_config(usual | settings), files)
    base = load_base(plan, accelerator.device)
    dataset = open_dataset(plan.config, base, cache_folder / "cache.sqlite")
    dataset.encode(base.encoder)
    training = assemble(plan, base, dataset, accelerator)
    return training, training.trainer


def table(header: Sequence[object], rows: Iterable[Sequence[object]]) -> str:
    return "\n".join("| " + " | ".join(map(str, row)) + " |" for row in (header, ["---"] * len(header), *rows))
