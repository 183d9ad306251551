"""The train node's view of a run's folder in output/fewstep."""

import json
import re
import shutil
from itertools import count
from pathlib import Path
from typing import Any

import folder_paths
from PIL import Image
from safetensors import SafetensorError, safe_open

from ..errors import FewStepError
from ..files import ADAPTER_NAME, PICTURE_NAME, REPORT_NAME, SCORES_NAME, copy_file, read_metadata
from ..host.models import demo

MAX_NAME = 64
NAME_RULES = {
    r"^$": "may not be empty",
    r"[^\w -]": "may hold letters, digits, spaces, - and _ only",
    rf".{{{MAX_NAME + 1}}}": f"may be {MAX_NAME} characters long at most",
    r"^ | $": "may not start or end with a space",
    r"^-": "may not start with -",
    r"(?i)^(con|prn|aux|nul|(com|lpt)[0-9¹²³])$": "may not be a name that Windows keeps for a device",
}
# A failed start leaves a log, a lock and a bare cache. Anything larger holds encodings that are worth keeping.
BARE_BYTES = 256 * 1024


class RunFolder:
    def __init__(self, name: str) -> None:
        for breach, rule in NAME_RULES.items():
            if re.search(breach, name):
                raise FewStepError(f"output_name {rule}, not {name!r}.")
        self.name = name
        self.path = Path(folder_paths.get_output_directory()).resolve() / "fewstep" / name
        self.log, self.state = self.path / "train.log", self.path / "state.safetensors"
        self.adapter, self.report = self.path / ADAPTER_NAME, self.path / REPORT_NAME
        self.comparison = self.path / PICTURE_NAME

    def preview(self, step: int) -> Image.Image | None:
        """Found from a number and never from a path, so that no other picture can reach the client."""
        try:
            return Image.open(self.path / "previews" / f"{step:07d}.png").convert("RGB")
        except OSError:
            return None

    def saved_run(self) -> dict[str, Any]:
        """The last save's settings and its `step`. Empty without a sound save: the trainer explains a damaged one."""
        try:
            with safe_open(self.state, "pt") as file:
                return json.loads(file.metadata()["fewstep_run"])["identity"] | {"step": int(file.get_tensor("step"))}
        except (OSError, SafetensorError, ValueError, KeyError, TypeError):
            return {}

    def is_scored(self) -> bool:
        """False if the scores or the report failed, so that running again has work to do."""
        try:
            return json.loads((self.path / SCORES_NAME).read_bytes())["complete"]
        except (OSError, ValueError, KeyError):
            return False

    def remove_if_bare(self) -> None:
        files = [path for path in self.path.rglob("*") if path.is_file() and path != self.log]
        if not self.state.exists() and sum(path.stat().st_size for path in files) < BARE_BYTES:
            shutil.rmtree(self.path, ignore_errors=True)


def _is_same(other: Path, adapter: Path) -> bool:
    """By their metadata, which holds a checksum of the weights."""
    try:
        return read_metadata(other) == read_metadata(adapter)
    except FewStepError:
        return False


def install_adapter(adapter: Path, name: str) -> Path:
    """Copies it into loras/ under the first name that is free, or that already holds the same file."""
    folder = Path(folder_paths.get_folder_paths("loras")[0])
    folder.mkdir(parents=True, exist_ok=True)
    for number in count(1):
        candidate = f"{name}.safetensors" if number == 1 else f"{name}_{number}.safetensors"
        existing = folder_paths.get_full_path("loras", candidate)
        if existing is None and not (demo.FOLDER / candidate).exists():
            copy_file(adapter, folder / candidate)
            return folder / candidate
        if existing and _is_same(Path(existing), adapter):
            return Path(existing)
    raise AssertionError
