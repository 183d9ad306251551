"""Finds adapter files, checks them against the model, and patches a clone of it."""

from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import Any, Literal, NoReturn

import folder_paths
import torch
from torch import Tensor

from ...adapter_file import EMBEDDING_PREFIX, AdapterInfo, read_adapter_info, read_weights
from ...errors import FewStepError
from ...files import SNAPSHOTS_NAME
from ...samplers.embedding import StepEmbedding
from ..builtin.catalog import SHIPPED_ADAPTERS
from ..models.families import family_of
from ..models.fingerprint import LENGTHS, matches
from ..models.loading import SAFETENSORS
from ..models.lora_keys import by_module, lora_patches
from ..models.model_schedule import shifted
from ..models.side_lora import take_unmerged
from ..models.step_hook import usual_embedder
from .already_loaded import AdapterFile, is_merged, require_alone
from .rules import require_trained_guidance
from .student import Student, loaded_adapter
from .teacher_match import file_digest, patched_digests, require_same_prediction

LOADERS = {
    "flash": ("a Flash adapter", "FewStep Flash Loader"),
    "shortcut": ("a Shortcut adapter", "FewStep Shortcut Patch"),
    "flow": ("a plain LoRA", "the stock LoRA loader"),
}
UNMERGED_CANNOT_BE_SAVED = "The adapter is kept apart from these quantised weights: turn on always_merge to save it."
SHORTCUT_CANNOT_BE_SAVED = "No checkpoint holds a step embedding. Save the model from before FewStep Shortcut Patch."


def _snapshots() -> dict[str, Path]:
    """The snapshots of the runs in output/fewstep, by their names in a loader's list."""
    paths = Path(folder_paths.get_output_directory()).glob(f"fewstep/*/{SNAPSHOTS_NAME}/*.safetensors")
    return {f"{SNAPSHOTS_NAME}/{path.parent.parent.name}/{path.name}": path for path in sorted(paths)}


def adapter_names() -> list[str]:
    loras = [name for name in folder_paths.get_filename_list("loras") if name.lower().endswith(SAFETENSORS)]
    return list(dict.fromkeys([*loras, *SHIPPED_ADAPTERS, *_snapshots()]))


def adapter_path(name: str) -> Path:
    # Workflows saved on Windows name subfolders with backslashes.
    if found := folder_paths.get_full_path("loras", name.replace("\\", "/")):
        return Path(found)
    if other := SHIPPED_ADAPTERS.get(name) or _snapshots().get(name):
        return other
    if name.startswith(f"{SNAPSHOTS_NAME}/"):
        raise FewStepError(f"{name} is gone: a run keeps only a few snapshots. Refresh, and choose a newer one.")
    raise FewStepError(f"There is no {name} in ComfyUI's models/loras. Put it there and refresh.")


def as_trained(patcher: Any, info: AdapterInfo | None) -> Any:
    """The model with the shift that the adapter's teacher had, unless the user has set one."""
    if not info or info.shift is None or "model_sampling" in patcher.object_patches:
        return patcher
    clone = patcher.clone()
    clone.add_object_patch("model_sampling", shifted(patcher.get_model_object("model_sampling"), info.shift))
    return clone


def apply_adapter(
    patcher: Any, path: Path, strength: float, method: Literal["flash", "shortcut"], guidance: float | None = None,
    check_base: bool = True, always_merge: bool = False,
) -> Any:  # fmt: skip
    family, info = family_of(patcher), read_adapter_info(path)
    if (earlier := loaded_adapter(patcher)) and not earlier.is_built_in:
        raise FewStepError(f"{earlier.name} and {path.name} do not stack: remove one.")
    if info is None and method == "shortcut":
        raise FewStepError(f"{path.name} has no step-size embedding: load it with FewStep Flash Loader.")
    if info is not None:
        _require_fits(patcher, family.name, path.name, info, method, check_base)
        if not info.fingerprint and strength != 1:
            raise FewStepError(f"{path.name} was trained from scratch and replaces every weight. Set strength to 1.")
    tensors = read_weights(path)
    keys = [key for key in tensors if key.startswith(EMBEDDING_PREFIX)]
    embedding = {key.removeprefix(EMBEDDING_PREFIX): tensors.pop(key).float() for key in keys}
    if embedding and info is None:
        raise FewStepError(f"{path.name} is a Shortcut adapter that lost its metadata. Use the file as it was trained.")
    patches = lora_patches(patcher, tensors, path)
    was_merged = info is not None and is_merged(patcher, patches, info.fingerprint)
    file = AdapterFile(path, info, file_digest(path))
    require_alone(patcher, file, own=0)

    patched, pairs = as_trained(patcher, info).clone(), {}
    if info is not None and strength and not (was_merged or always_merge):
        pairs = take_unmerged(patcher, patches, strength)
    if pairs:
        refuse_to_save(patched, UNMERGED_CANNOT_BE_SAVED)
    if not was_merged:
        patched.add_patches(patches, strength)
    step_embedding = None
    if info is not None and method == "shortcut":
        embedder = info.embedder or family.embedder or usual_embedder(patcher.model.diffusion_model)
        info = info.model_copy(update={"embedder": embedder})
        step_embedding = _step_embedding(patched, embedder, embedding)
        refuse_to_save(patched, SHORTCUT_CANNOT_BE_SAVED)
        if guidance is not None:
            require_trained_guidance(info, guidance)
    Student(
        name=path.name,
        method=method,
        info=info,
        strength=strength,
        modules=len(by_module(tensors)),
        was_merged=was_merged,
        embedding=step_embedding,
        guidance=guidance,
        pairs=pairs,
        require_alone=partial(require_alone, this=file, own=sum(patched_digests(patched).get(file.weights_digest, ()))),
    ).attach_to(patched)
    return patched


def _step_embedding(patcher: Any, embedder: str, weights: dict[str, Tensor]) -> StepEmbedding:
    try:
        with torch.device("meta"):
            embedding = StepEmbedding(len(weights["jump.out.weight"]))
        embedding.load_state_dict(weights, assign=True)
        attrgetter(*embedder.split())(patcher.model.diffusion_model)
    except (KeyError, TypeError, RuntimeError, AttributeError) as error:
        raise FewStepError("The adapter's step embedding is damaged, or does not fit this model.") from error
    return embedding


def refuse_to_save(clone: Any, reason: str) -> None:
    """Hooks the config's naming of the weights, which every node that saves a model calls."""

    def refuse(*_: Any) -> NoReturn:
        raise FewStepError(reason)

    # copy.copy fails on a config, since newer versions answer None for any missing attribute.
    original = clone.get_model_object("model_config")
    config = object.__new__(type(original))
    vars(config).update(vars(original), process_unet_state_dict_for_saving=refuse)
    clone.add_object_patch("model_config", config)


def _require_fits(patcher: Any, family: str, name: str, info: AdapterInfo, method: str, check_base: bool) -> None:
    if info.method != method:
        kind, loader = LOADERS[info.method]
        raise FewStepError(f"{name} is {kind}. Load it with {loader}.")
    cure = "Load the base model that it was trained on, or train an adapter for this one."
    if (own := f"{family}_{method}.safetensors") in SHIPPED_ADAPTERS and name != own:
        cure = f"The adapter for this model is {own}."
    if info.family != family:
        raise FewStepError(f"{name} was made for another base: {info.family}, and this model is {family}. {cure}")
    if any(len(values) not in LENGTHS for values in info.fingerprint.values()):
        raise FewStepError(f"{name} has damaged metadata (fingerprint). Download or export it again.")
    if check_base and not matches(patcher, info.fingerprint):
        raise FewStepError(
            f"{name} was made for another base: a {family} model with different weights. {cure} "
            "If this is a distant fine-tune of that base, turn off check_base on the loader to try it."
        )
    require_same_prediction(patcher, name, info.prediction)
