"""What the sections share."""

import tempfile
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fewstep.run.setup.builder import Run, open_run
from fewstep.training.config_file import build_config
from fewstep.training.trainer import Trainer
from pack import ROOT

OUTPUT = ROOT / "runs/bench"


@dataclass(frozen=True)
class Options:
    quick: bool
    graphs: Path | None = None
    """A folder of further graphs for the census."""

    @property
    def publishes(self) -> bool:
        return not self.quick


_open_run = ExitStack()


def set_up(settings: dict[str, Any], cache_folder: Path = OUTPUT) -> tuple[Run, Trainer]:
    """A new run, which stays open until the next one is set up."""
    _open_run.close()
    output = _open_run.enter_context(tempfile.TemporaryDirectory())
    values = {"output": output, "cache": str(cache_folder), "check_teacher": False} | settings
    run = _open_run.enter_context(open_run(build_config(values)))
    return run, run.trainer


def table(header: Sequence[object], rows: Iterable[Sequence[object]]) -> str:
    return "\n".join("| " + " | ".join(map(str, row)) + " |" for row in (header, ["---"] * len(header), *rows))


def rewrite(section: str, text: str) -> None:
    page = ROOT / "docs/benchmark.md"
    before, marker, rest = page.read_text("utf-8").partition(f"<!-- {section} -->\n")
    if not marker:
        print(f"{page.name} has no place for the table {section}:\n{text}")
        return
    page.write_text(f"{before}{marker}{text}\n{rest[rest.index('<!-- end -->') :]}", encoding="utf-8")
