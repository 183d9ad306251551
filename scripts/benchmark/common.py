"""What the sections share."""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import comfy.model_management
from fewstep.evaluation.metrics import Dino, judged_size
from fewstep.files import read_tensors, write_tensors
from fewstep.host.training.assembly import Training, assemble
from fewstep.host.training.base import load_base
from fewstep.host.training.batches import open_dataset
from fewstep.host.training.plan import plan_run
from fewstep.host.training.rehearsal import fit_to_card
from fewstep.host.training.run import make_accelerator
from fewstep.training.config_file import build_config
from fewstep.training.trainer import Trainer
from pack import ROOT
from torch import Tensor

OUTPUT = ROOT / "runs/bench"
GUIDANCE = 2.0


@dataclass(frozen=True)
class Options:
    quick: bool
    on_gpu: bool
    resume: bool

    @property
    def publishes(self) -> bool:
        return not (self.quick or self.on_gpu)

    @property
    def samples(self) -> int:
        return 16 if self.quick else 500

    @property
    def search_samples(self) -> int:
        return 8 if self.quick else 50

    def kept(self, name: object, make: Callable[[], dict[str, Tensor]]) -> dict[str, Tensor]:
        """The result of `make`, which is saved under `name` for --resume."""
        digest = hashlib.sha256(repr((name, self.quick, self.on_gpu)).encode()).hexdigest()[:16]
        path = OUTPUT / "results" / f"{digest}.safetensors"
        if not (path.exists() and (self.resume or path in _made)):
            path.parent.mkdir(parents=True, exist_ok=True)
            write_tensors(path, make(), {"name": repr(name)})
            _made.add(path)
        return read_tensors(path)


_made: set[Path] = set()


@cache
def dino(picture_side: int) -> Dino:
    return Dino(judged_size(picture_side), comfy.model_management.get_torch_device())


def set_up(settings: dict[str, Any], cache_folder: Path = OUTPUT, files: Any = None) -> tuple[Training, Trainer]:
    accelerator, plan = make_accelerator(), plan_run(build_config({"output": str(OUTPUT)} | settings), files)
    base = load_base(plan, accelerator.device)
    dataset = open_dataset(plan.config, base, cache_folder / "cache.sqlite")
    dataset.encode(base.encoder)
    training = assemble(plan, base, dataset, accelerator)
    if base.device.type != "cpu":
        fit_to_card(training, dataset.heaviest(range(1, len(dataset) + 1)), decodes=False)
    return training, training.trainer


def table(header: Sequence[object], rows: Iterable[Sequence[object]]) -> str:
    return "\n".join("| " + " | ".join(map(str, row)) + " |" for row in (header, ["---"] * len(header), *rows))
