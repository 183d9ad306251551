"""The adapters that a run leaves: a few from along the way, and every result that it ever finished with."""

import filecmp
import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from ...adapter_file import read_weights
from ...errors import FewStepError
from ...training.config import Config
from .folder import RunFolder, free_path
from .saves import SavedRun

log = logging.getLogger("fewstep")
MOST_KEPT = 4


@dataclass(frozen=True)
class Snapshots:
    folder: RunFolder
    config: Config
    write_adapter: Callable[[Path], None]

    def take(self, step: int, is_result: bool = False) -> None:
        """Those that stay are the newest and the last save of each quarter, wherever the run was stopped."""
        folder, every = self.folder, self.config.save_every
        path = folder.result(step) if is_result else folder.snapshot(step)
        if not (is_result and self._is_sound(path)):
            with folder.writing(path) as scratch:
                self.write_adapter(scratch)
        quarters = [self.config.steps * quarter // MOST_KEPT // every * every for quarter in range(1, MOST_KEPT)]
        for other in set(folder.snapshots()) - {path, *map(folder.snapshot, quarters)}:
            folder.remove(other)

    def keep_adapter(self, saved: SavedRun) -> None:
        """Makes it one of the results, if it is not: in a run of format 1 or 2, or after that copy was lost."""
        folder = self.folder
        if not self._is_sound(folder.adapter) or self._is_a_result(folder.adapter):
            return
        step = folder.record().get("steps", saved.step if saved.is_finished else 0)
        if not self._is_sound(folder.result(step)):
            if folder.report.exists():
                folder.copy(folder.report, folder.result(step, ".html"))
            folder.copy(folder.adapter, folder.result(step))

    def publish(self, step: int) -> None:
        """Makes this step's result the run's adapter. What described another goes first."""
        folder = self.folder
        if not self._is_sound(folder.result(step)):
            self.take(step, is_result=True)
        if _is_copy(folder.adapter, folder.result(step)):
            return
        if folder.record().get("steps") != step:
            for path in (folder.report, folder.picture, folder.card, folder.model, folder.scores):
                folder.remove(path)
        elif folder.adapter.exists():
            log.warning("%s was damaged or replaced, so it is written again.", folder.adapter.name)
        if folder.adapter.exists() and not self._is_a_result(folder.adapter):
            aside = folder.adapter.rename(free_path(folder.adapter.with_stem("adapter_found")))
            log.warning("The file that was in the adapter's place is now %s.", aside.name)
        folder.copy(folder.result(step), folder.adapter)

    def _is_a_result(self, path: Path) -> bool:
        return any(_is_copy(path, result) for result in self.folder.results())

    def _is_sound(self, path: Path) -> bool:
        try:
            return self.folder.is_own(path) and bool(read_weights(path))
        except FewStepError:
            return False


def _is_copy(first: Path, second: Path) -> bool:
    filecmp.clear_cache()
    return first.exists() and filecmp.cmp(first, second, shallow=False)
