"""Finds adapter files, checks them against the model, and patches a clone of it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import folder_paths

from ...adapter_file import EMBEDDING_PREFIX, AdapterInfo, read_adapter_info, require_finite
from ...errors import FewStepError
from ...files import read_tensors
from ...samplers.placement import Placement
from ..models import demo
from ..models.families import family_of
from ..models.fingerprint import matches
from ..models.model_schedule import shifted
from .lora_keys import lora_patches
from .reach import limit_reach
from .shortcut_patch import ShortcutPatch
from .teacher_match import require_same_prediction

DEMO_ADAPTERS = ("demo_flash.safetensors", "demo_shortcut.safetensors")
ATTACHMENT = "fewstep"
LOADERS = {
    "flash": ("a Flash adapter", "FewStep Flash Loader"),
    "shortcut": ("a Shortcut adapter", "FewStep Shortcut Patch"),
    "flow": ("a plain LoRA", "the stock LoRA loader"),
}


@dataclass(frozen=True)
class Loaded:
    """Travels with a patched model and its clones."""

    name: str
    method: Literal["flash", "shortcut"]
    info: AdapterInfo | None
    modules: int

    @property
    def placement(self) -> Placement:
        return self.info.placement if self.info else Placement()


def adapter_names() -> list[str]:
    loras = [
        name for name in folder_paths.get_filename_list("loras") if name.lower().endswith((".safetensors", ".sft"))
    ]
    return list(dict.fromkeys([*loras, *DEMO_ADAPTERS]))


def adapter_path(name: str) -> Path:
    # Workflows saved on Windows name subfolders with backslashes.
    if found := folder_paths.get_full_path("loras", name.replace("\\", "/")):
        return Path(found)
    if name in DEMO_ADAPTERS:
        return demo.FOLDER / name
    raise FewStepError(f"There is no {name} in ComfyUI's models/loras. Put it there and refresh.")


def loaded_adapter(patcher: Any) -> Loaded | None:
    return patcher.get_attachment(ATTACHMENT)


def apply_adapter(patcher: Any, path: Path, strength: float, method: Literal["flash", "shortcut"]) -> Any:
    family, info = family_of(patcher), read_adapter_info(path)
    if earlier := loaded_adapter(patcher):
        raise FewStepError(f"This model already has {earlier.name}. Few-step adapters do not stack: remove one.")
    if info is None and method == "shortcut":
        raise FewStepError(
            f"{path.name} has no step-size embedding. If it is a Flash adapter, use FewStep Flash Loader."
        )
    if info is not None:
        _require_fits(patcher, family.name, path.name, info, method)
        if not info.fingerprint and strength != 1:
            raise FewStepError(f"{path.name} was trained from scratch and replaces every weight. Set strength to 1.")
    tensors = read_tensors(path)
    require_finite(tensors, path.name)
    embedding = {
        key.removeprefix(EMBEDDING_PREFIX): tensors.pop(key)
        for key in list(tensors)
        if key.startswith(EMBEDDING_PREFIX)
    }
    if embedding and info is None:
        raise FewStepError(f"{path.name} is a Shortcut adapter that lost its metadata. Use the file as it was trained.")
    patches = lora_patches(patcher, tensors, path)

    patched = patcher.clone()
    patched.add_patches(patches, strength)
    patched.set_attachments(ATTACHMENT, Loaded(path.name, method, info, len(patches)))
    if info is not None and info.shift is not None and "model_sampling" not in patcher.object_patches:
        patched.add_object_patch("model_sampling", shifted(patcher.get_model_object("model_sampling"), info.shift))
    if info is not None and method == "shortcut":
        ShortcutPatch(patched.model, family, info, embedding, strength).attach_to(patched)
    elif info is not None:
        limit_reach(patched, info.placement)
    return patched


def _require_fits(patcher: Any, family: str, name: str, info: AdapterInfo, method: str) -> None:
    if info.method != method:
        kind, loader = LOADERS[info.method]
        raise FewStepError(f"{name} is {kind}. Load it with {loader}.")
    cure = "Load the base model that it was trained on, or train an adapter for this one."
    if info.family != family:
        raise FewStepError(f"{name} was made for another base: {info.family}, and this model is {family}. {cure}")
    if not matches(patcher, info.fingerprint):
        raise FewStepError(f"{name} was made for another base: a {family} model with different weights. {cure}")
    require_same_prediction(patcher, name, info.prediction)
