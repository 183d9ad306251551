"""What `init` saves: runs of a quarter of the updates that start from an adapter, against a fresh run."""

from pathlib import Path

from fewstep.files import ADAPTER_NAME
from fewstep.host.models import demo
from torch import Tensor

from .common import OUTPUT, Options, set_up, table
from .recipes import STEP_COUNTS
from .samples import Judge

UPDATES, QUICK_UPDATES = 120, 8


def train(name: str, updates: int, init: Path | None, options: Options) -> Path:
    folder = OUTPUT / "adapters" / f"init_{name}_{updates}"

    def make() -> dict[str, Tensor]:
        settings = {"method": "shortcut", "model": "demo", "steps": updates}
        training, trainer = set_up(settings | ({"init": str(init)} if init else {}))
        while trainer.step < updates:
            trainer.update()
        folder.mkdir(parents=True, exist_ok=True)
        training.export(folder)
        return {}

    options.kept(folder.name, make)
    return folder / ADAPTER_NAME


def init(options: Options) -> str:
    judge, whole = Judge("demo", options), QUICK_UPDATES if options.quick else UPDATES
    quarter, shipped = whole // 4, demo.FOLDER / "demo_shortcut.safetensors"
    fresh = train("fresh", whole, None, options)
    runs = [
        ("None", quarter, train("fresh", quarter, None, options)),
        ("None", whole, fresh),
        ("The row above", quarter, train("own", quarter, fresh, options)),
        (f"`{shipped.stem}`", 0, shipped),
        (f"`{shipped.stem}`", quarter, train("shipped", quarter, shipped, options)),
    ]
    rows = [
        [start, updates, *(judge.kid(judge.student(adapter, steps)) for steps in STEP_COUNTS)]
        for start, updates, adapter in runs
    ]
    return table(["`init`", "Updates", "1 step", "2 steps", "4 steps"], rows)


SECTIONS = {"init": init}
