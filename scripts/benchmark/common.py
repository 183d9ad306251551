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
from fewstep.host.training.run import make_accelerator
from fewstep.host.training.workbench import Workbench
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


def set_up(settings: dict[str, Any], cache_folder: Path = FASHION) -> tuple[Workbench, Trainer]:
    usual = {"model": "demo", "data": str(FASHION / "train/0.tar"), "output": str(OUTPUT)}
    bench = Workbench(build_config(usual | settings), make_accelerator())
    bench.open_data(cache_folder / "cache.sqlite").encode(bench.encoder)
    return bench, bench.make_trainer()


def table(header: Sequence[object], rows: Iterable[Sequence[object]]) -> str:
    return "\n".join("| " + " | ".join(map(str, row)) + " |" for row in (header, ["---"] * len(header), *rows))
