"""The adapters that a run leaves on its way: the newest, one at each quarter, and its result before it went on."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from ..errors import FewStepError
from ..files import ADAPTER_NAME, SNAPSHOTS_NAME, copy_file
from .config import Config
from .settings import PHASES

log = logging.getLogger("fewstep")
EARLIER_NAME = "earlier_result.safetensors"


def kept_steps(step: int, steps: int, save_every: int) -> set[int]:
    """`step`, and the last save of each earlier quarter."""
    return {step, *(steps * quarter // PHASES // save_every * save_every for quarter in range(1, PHASES))} - {0}


@dataclass(frozen=True)
class Snapshots:
    config: Config
    write_adapter: Callable[[Path], None]

    @property
    def folder(self) -> Path:
        return self.config.folder / SNAPSHOTS_NAME

    def path(self, step: int) -> Path:
        return self.folder / f"step_{step:07}.safetensors"

    def paths(self) -> list[Path]:
        """Oldest first."""
        return sorted([*self.folder.glob(EARLIER_NAME), *self.folder.glob("step_*.safetensors")])

    def keep_result(self) -> None:
        if (adapter := self.config.folder / ADAPTER_NAME).exists():
            copy_file(adapter, self.folder / EARLIER_NAME)

    def take(self, step: int) -> None:
        """Which ones stay does not depend on where the run was stopped."""
        steps = kept_steps(step, self.config.steps, self.config.save_every)
        kept = {self.folder / EARLIER_NAME, *map(self.path, steps)}
        try:
            self.write_adapter(self.path(step))
            for path in set(self.paths()) - kept:
                path.unlink()
        except (FewStepError, OSError) as error:
            log.warning("The snapshot of step %d failed, and the run goes on. %s", step, error)

    def drop_from(self, step: int) -> None:
        for path in self.paths():
            if path >= self.path(step):
                path.unlink()
