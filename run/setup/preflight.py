"""Says all that this machine lacks for a run, before any weights load: files, nodes, RAM and disk."""

import logging
import math
import os
import shutil
from contextlib import suppress
from pathlib import Path

import folder_paths
import psutil

from ...errors import FewStepError
from ...files import METADATA, read_header
from ...host.builtin import catalog
from ...host.capture.pruning import texts_of
from ...host.capture.reading import MODEL_FILE, read_source
from ...host.capture.shorthand import Source
from ...host.models.loading import find_file
from ...training.config import Config
from ..storage.folder import RunFolder

log = logging.getLogger("fewstep")
KINDS = {"model": ("checkpoints", "diffusion_models"), "text_encoder": ("text_encoders",), "vae": ("vae",)}
KINDS |= {"control": ("controlnet",), "loras": ("loras",), "init": ("loras",)}
# For each value of a LoRA: three saves of the student and the critic with their momenta, and seven adapters.
DISK_BYTES, ONE_SAVE_BYTES = 3 * 16 + 7 * 2, 8
CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def check_machine(config: Config) -> None:
    is_new, problems, files = not RunFolder(config.folder).has_save, [], set()
    for key, kinds in KINDS.items():
        value = getattr(config, key) if is_new or key != "init" else None
        for name in [value] if isinstance(value, str) else value or ():
            if key != "model" or name not in catalog.NAMES:
                try:
                    files.add(find_file(key, name, *kinds))
                except FewStepError as error:
                    problems.append(error)
    for key in ("data", "validation"):
        if (name := getattr(config, key)) and not os.path.exists(path := os.path.expanduser(name)):
            problems.append(FewStepError(f"{key}: there is no file or folder at {os.path.abspath(path)}.", key=key))
    try:
        files |= _graph_files(config) if config.workflow else set()
    except FewStepError as error:
        problems.append(error)
    if problems:
        raise FewStepError("\n".join(dict.fromkeys(map(str, problems))), key=problems[0].key, node=problems[0].node)
    if files:
        largest = max(files, key=os.path.getsize)
        _check_memory(largest, sum(map(os.path.getsize, files)) * int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
        if is_new and largest.suffix == ".safetensors":
            _check_disk(config, largest)


def _graph_files(config: Config) -> set[Path]:
    keys = config.model_dump(include={"workflow", "sampler", "prompt_input", "skip", "text_encoder", "vae"})
    nodes = read_source(Source(**keys)).build.graph.values()
    names = [text for node in nodes for text in texts_of(node["inputs"]) if MODEL_FILE.search(text)]
    found = (folder_paths.get_full_path(kind, name) for name in names for kind in folder_paths.folder_names_and_paths)
    return set(map(Path, filter(None, found)))


def _check_memory(largest: Path, needed: int) -> None:
    ram, swap, size = psutil.virtual_memory(), psutil.swap_memory(), largest.stat().st_size
    cure = "Use a smaller release, such as its fp8 or GGUF file, or add swap space."
    # Windows enlarges its page file by itself. Elsewhere the file cannot even be opened.
    if size > ram.total + swap.total and os.name != "nt":
        raise FewStepError(
            f"{largest.name} is {size / 1e9:.0f} GB, and this machine has {(ram.total + swap.total) / 1e9:.0f} GB of "
            f"RAM and swap. {cure}"
        )
    free = ram.available + swap.free
    with suppress(OSError, ValueError):
        free = min(free, int(CONTAINER_LIMIT.read_text()))
    if needed > free:
        warning = "Loading takes up to %.0f GB of RAM, and %.0f GB are free. If it fails, close other programs. %s"
        log.warning(warning, needed / 1e9, free / 1e9, cure)


def _check_disk(config: Config, model: Path) -> None:
    shapes = {name: entry["shape"] for name, entry in read_header(model).items() if name != METADATA}
    own = [shape for name, shape in shapes.items() if "diffusion_model." in name] or shapes.values()
    values = config.rank * sum(shape[0] + math.prod(shape[1:]) for shape in own if len(shape) > 1)
    folder = config.folder.absolute()
    free = shutil.disk_usage(next(filter(os.path.exists, [folder, *folder.parents]))).free
    problem = (
        f"Saves and adapters take about {values * DISK_BYTES / 1e9:.1f} GB, and the disk of {folder} has "
        f"{free / 1e9:.1f} GB free. Free some space, or choose an output on another disk."
    )
    if values * ONE_SAVE_BYTES > free:
        raise FewStepError(problem, key="output")
    if values * DISK_BYTES > free:
        log.warning("%s", problem)
