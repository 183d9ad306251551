"""Finds adapter files, checks them against the model, and patches a clone of it."""

from pathlib import Path
from typing import Any, Literal

import folder_paths

from ...adapter_file import EMBEDDING_PREFIX, AdapterInfo, read_adapter_info, read_weights
from ...errors import FewStepError
from ...files import SNAPSHOTS_NAME
from ..models import demo
from ..models.families import family_of
from ..models.fingerprint import VALUES, matches
from ..models.lora_keys import by_module, lora_patches
from ..models.model_schedule import shifted
from .already_loaded import Probes, is_merged
from .any_sampler import KEY, Loaded, flash_jump
from .reach import limit_reach
from .shortcut_patch import ShortcutPatch
from .teacher_match import require_same_prediction

SHIPPED_ADAPTERS = [
    f"{model}_{method}.safetensors" for model in ("demo", "cifar10") for method in ("flash", "shortcut")
]
LOADERS = {
    "flash": ("a Flash adapter", "FewStep Flash Loader"),
    "shortcut": ("a Shortcut adapter", "FewStep Shortcut Patch"),
    "flow": ("a plain LoRA", "the stock LoRA loader"),
}


def _shipped() -> list[str]:
    return [name for name in SHIPPED_ADAPTERS if (demo.FOLDER / name).is_file()]


def _snapshots() -> dict[str, Path]:
    """Those of the runs in output/fewstep, also while they train."""
    paths = Path(folder_paths.get_output_directory()).glob(f"fewstep/*/{SNAPSHOTS_NAME}/*.safetensors")
    return {f"{SNAPSHOTS_NAME}/{path.parent.parent.name}/{path.name}": path for path in sorted(paths)}


def adapter_names() -> list[str]:
    loras = [
        name for name in folder_paths.get_filename_list("loras") if name.lower().endswith((".safetensors", ".sft"))
    ]
    return list(dict.fromkeys([*loras, *_shipped(), *_snapshots()]))


def adapter_path(name: str) -> Path:
    # Workflows saved on Windows name subfolders with backslashes.
    if found := folder_paths.get_full_path("loras", name.replace("\\", "/")):
        return Path(found)
    if name in _shipped():
        return demo.FOLDER / name
    if snapshot := _snapshots().get(name):
        return snapshot
    if name.startswith(f"{SNAPSHOTS_NAME}/"):
        raise FewStepError(f"{name} is gone: a run keeps only a few snapshots. Refresh, and choose a newer one.")
    raise FewStepError(f"There is no {name} in ComfyUI's models/loras. Put it there and refresh.")


def lora_files() -> list[Path]:
    """ComfyUI's list is cached, so it may name a file that is gone."""
    return [Path(path) for name in adapter_names() if (path := folder_paths.get_full_path("loras", name))]


def loaded_adapter(patcher: Any) -> Loaded | None:
    return patcher.get_attachment(KEY)


def apply_adapter(
    patcher: Any, path: Path, strength: float, method: Literal["flash", "shortcut"], guidance: float | None = None,
    check_base: bool = True,
) -> Any:  # fmt: skip
    family, info = family_of(patcher), read_adapter_info(path)
    if earlier := loaded_adapter(patcher):
        raise FewStepError(f"This model already has {earlier.name}. Few-step adapters do not stack: remove one.")
    if info is None and method == "shortcut":
        raise FewStepError(
            f"{path.name} has no step-size embedding. If it is a Flash adapter, use FewStep Flash Loader."
        )
    if info is not None:
        _require_fits(patcher, family.name, path.name, info, method, check_base)
        if not info.fingerprint and strength != 1:
            raise FewStepError(f"{path.name} was trained from scratch and replaces every weight. Set strength to 1.")
    tensors = read_weights(path)
    embedding = {
        key.removeprefix(EMBEDDING_PREFIX): tensors.pop(key)
        for key in list(tensors)
        if key.startswith(EMBEDDING_PREFIX)
    }
    if embedding and info is None:
        raise FewStepError(f"{path.name} is a Shortcut adapter that lost its metadata. Use the file as it was trained.")
    patches = lora_patches(patcher, tensors, path)
    probes = Probes.of(patcher, patches)
    if probes.strength_in(patcher) > 0:
        raise FewStepError(f"{path.name} is already in this model. Remove the Load LoRA or merge node that adds it.")
    was_merged = info is not None and is_merged(patcher, patches, info.fingerprint)

    patched = patcher.clone()
    if not was_merged:
        patched.add_patches(patches, strength)
    Loaded(path.name, method, info, len(by_module(tensors)), strength, was_merged, probes).attach_to(patched)
    if info is not None and info.shift is not None and "model_sampling" not in patcher.object_patches:
        patched.add_object_patch("model_sampling", shifted(patcher.get_model_object("model_sampling"), info.shift))
    if info is not None and method == "shortcut":
        ShortcutPatch(patched.model, family, info, embedding, strength, guidance).attach_to(patched)
    elif info is not None:
        limit_reach(patched, info.placement, flash_jump)
    return patched


def _require_fits(patcher: Any, family: str, name: str, info: AdapterInfo, method: str, check_base: bool) -> None:
    if info.method != method:
        kind, loader = LOADERS[info.method]
        raise FewStepError(f"{name} is {kind}. Load it with {loader}.")
    cure = "Load the base model that it was trained on, or train an adapter for this one."
    if info.family != family:
        raise FewStepError(f"{name} was made for another base: {info.family}, and this model is {family}. {cure}")
    if any(len(values) != VALUES for values in info.fingerprint.values()):
        raise FewStepError(f"{name} has damaged metadata (fingerprint). Download or export it again.")
    if check_base and not matches(patcher, info.fingerprint):
        raise FewStepError(
            f"{name} was made for another base: a {family} model with different weights. {cure} "
            "If this is a distant fine-tune of that base, turn off check_base on the loader to try it."
        )
    require_same_prediction(patcher, name, info.prediction)
