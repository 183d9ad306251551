"""Loads a config's model, text encoder, VAE and control model with ComfyUI's own loaders."""

import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import comfy.controlnet
import comfy.model_detection
import comfy.sd
import comfy.utils
import folder_paths
import torch

from ...errors import FewStepError
from ...files import digest_files, read_metadata
from . import cifar10, demo
from .families import Family, family_named, family_of_file
from .gguf import is_gguf, load_gguf_clip, load_gguf_model, require_gguf_header
from .storage import storage_default

QUANTISED = ("scaled_fp8", ".comfy_quant", ".weight_scale", ".scale_weight")
SHARD = re.compile(r"\d{5}-of-(?!00001)\d{5}")
WHOLE_FILE = "Use the release for ComfyUI, which is one file."


@contextmanager
def captured_warnings(start: str) -> Iterator[list[str]]:
    """Keeps ComfyUI's messages that begin with `start` out of the log. Its loaders have no other way to report."""
    captured: list[str] = []

    def passes(record: logging.LogRecord) -> bool:
        if is_wanted := record.getMessage().startswith(start):
            captured.append(record.getMessage())
        return not is_wanted

    logging.root.addFilter(passes)
    try:
        yield captured
    finally:
        logging.root.removeFilter(passes)


def find_file(key: str, name: str, *kinds: str) -> Path:
    """A path as typed, or a name in one of ComfyUI's model folders."""
    path = Path(name).expanduser()
    return _checked(key, path, kinds) if os.path.isfile(path) else find_in_folders(key, name, *kinds, is_typed=True)


def find_in_folders(key: str, name: str, *kinds: str, is_typed: bool = False) -> Path:
    """ComfyUI resolves `..` and a leading slash within the folder, so no name leads out of it."""
    # On Windows a drive would outrank the folder.
    for kind in () if ":" in name else kinds:
        if found := folder_paths.get_full_path(kind, name.replace("\\", "/") or "."):
            return _checked(key, Path(found), kinds)
    place = f"in ComfyUI's models/{' or models/'.join(kinds)}"
    raise FewStepError(f"{key}: {name} is not {f'a file, nor {place}' if is_typed else place}.")


def _checked(key: str, path: Path, kinds: tuple[str, ...]) -> Path:
    if is_gguf(path) and {"diffusion_models", "text_encoders"} & set(kinds):
        require_gguf_header(key, path)
        return path
    if path.suffix.lower() not in (".safetensors", ".sft"):
        raise FewStepError(f"{key}: {path.name} is not a .safetensors file. Pickled formats are never opened.")
    if SHARD.search(path.name):
        raise FewStepError(f"{key}: {path.name} is incomplete: it is one shard of several. {WHOLE_FILE}")
    read_metadata(path)
    return path


@dataclass(frozen=True)
class ModelFiles:
    model: Path | None
    """None for a demo architecture that is trained from scratch, and where only the other files are meant."""
    architecture: str | None
    text_encoders: tuple[Path, ...] = ()
    vae: Path | None = None
    clip_type: str | None = None
    """As chosen on a Load CLIP node. Otherwise the family's."""
    model_only: bool = False
    """Read as Load Diffusion Model does, which overlooks a checkpoint's marks of its prediction type."""

    @classmethod
    def find(
        cls, model: str, text_encoders: tuple[str, ...] = (), vae: str | None = None, from_scratch: bool = False
    ) -> "ModelFiles":
        if from_scratch and model in demo.ARCHITECTURES:
            return cls(None, model)
        if model == cifar10.NAME:
            return Cifar10Files(cifar10.download(), None)
        path = demo.WEIGHTS if model == "demo" else find_file("model", model, "checkpoints", "diffusion_models")
        beside = cls.beside(text_encoders, vae)
        return replace(cls.at(path), text_encoders=beside.text_encoders, vae=beside.vae)

    @classmethod
    def at(cls, path: Path) -> "ModelFiles":
        return cls(path, None if is_gguf(path) else read_metadata(path).get(demo.ARCHITECTURE_KEY))

    @classmethod
    def beside(cls, text_encoders: tuple[str, ...], vae: str | None) -> "ModelFiles":
        encoders = tuple(find_file("text_encoder", name, "text_encoders") for name in text_encoders)
        return cls(None, None, encoders, find_file("vae", vae, "vae") if vae else None)

    def digests(self) -> dict[str, str]:
        """Contents, not names, so a moved file is the same and a replaced one is not."""
        model = digest_files(self.model) if self.model else str(self.architecture)
        return {
            "model": model,
            "text_encoder": digest_files(*self.text_encoders) if self.text_encoders else model,
            "vae": digest_files(self.vae) if self.vae else model,
        }

    def peek_family(self, for_training: bool) -> Family:
        """The family, from the file's names and shapes alone: it decides the precision to load the weights in."""
        if self.architecture:
            return family_named(demo.ARCHITECTURES[self.architecture].__name__)
        if self.model is None:
            raise FewStepError("workflow: a text encoder or a VAE is wired where its model belongs.")
        if is_gguf(self.model):
            return _as_quantised(family_of_file(load_gguf_model(self.model).model.model_config, self.model.name))
        weights, metadata = comfy.utils.load_torch_file(str(self.model), return_metadata=True)
        detect = comfy.model_detection
        prefix = detect.unet_prefix_from_state_dict(weights)
        weights = comfy.utils.state_dict_prefix_replace(weights, {prefix: ""}, filter_keys=True) or weights
        quantised = "_quantization_metadata" in (metadata or {}) or any(name.endswith(QUANTISED) for name in weights)
        parameters = comfy.utils.calculate_parameters(weights)
        try:
            config = detect.model_config_from_unet(weights, "", metadata=metadata)
            if config is None and (converted := detect.convert_diffusers_mmdit(weights, "")):
                config = detect.model_config_from_unet(converted, "")
            if config is None and "conv_in.weight" in weights:
                config = detect.model_config_from_diffusers_unet(weights)
        except KeyError as error:
            raise FewStepError(f"model: {self.model.name} is incomplete: it lacks {error}. {WHOLE_FILE}") from error
        if config is None:
            raise FewStepError(f"model: ComfyUI finds no diffusion model in {self.model}. Is it a LoRA or a VAE?")
        family = family_of_file(config, self.model.name)
        if quantised:
            return _as_quantised(family)
        return replace(family, defaults=family.defaults | storage_default(parameters)) if for_training else family

    def load_model(self, dtype: torch.dtype | None = None) -> Any:
        if self.architecture:
            dtype = dtype or torch.float32
            return demo.load_demo(self.model, dtype) if self.model else demo.build_demo(self.architecture, dtype)
        if self.model and is_gguf(self.model):
            return load_gguf_model(self.model)
        options = {"dtype": dtype} if dtype else {}
        with captured_warnings("unet missing") as reports:
            patcher = None if self.model_only else self._from_checkpoint(output_model=True, model_options=options)[0]
            patcher = patcher or comfy.sd.load_diffusion_model(str(self.model), options)
        if patcher is None:
            raise FewStepError(f"model: ComfyUI finds no diffusion model in {self.model}. Is it a LoRA or a VAE?")
        # Sound files lack a few buffers and unused norms. A matrix that is not loaded stays raw memory.
        reported, weights = set(re.findall(r"'(.+?)'", "".join(reports))), patcher.model.diffusion_model
        if missing := [name for name, weight in weights.named_parameters() if name in reported and weight.ndim > 1]:
            raise FewStepError(
                f"model: {self.model} is incomplete: it lacks {len(missing)} weights, such as {missing[0]}. "
                + WHOLE_FILE
            )
        return patcher

    def load_clip(self, family: Family) -> Any:
        if self.architecture:
            return demo.DemoClip()
        if self.text_encoders:
            # Load CLIP takes any type without a name of its own, such as sdxl, for this one.
            clip_type = getattr(
                comfy.sd.CLIPType, self.clip_type or family.clip_type, comfy.sd.CLIPType.STABLE_DIFFUSION
            )
            paths = list(map(str, self.text_encoders))
            if any(map(is_gguf, self.text_encoders)):
                return load_gguf_clip(paths, clip_type)
            return comfy.sd.load_clip(paths, embedding_folders(), clip_type)
        clip = self._from_checkpoint(output_clip=True, embedding_directory=embedding_folders())[1]
        if clip is None:
            raise FewStepError(f"text_encoder: {self.model} holds none. Name the text encoder files of {family.name}.")
        return clip

    def load_vae(self) -> Any:
        if self.architecture:
            return demo.DemoVae()
        if self.vae:
            weights, metadata = comfy.utils.load_torch_file(str(self.vae), return_metadata=True)
            vae = comfy.sd.VAE(sd=weights, metadata=metadata)
        else:
            vae = self._from_checkpoint(output_vae=True)[2]
        if vae is None or vae.first_stage_model is None:
            raise FewStepError(f"vae: {self.vae or self.model} holds none. Name the model's VAE file.")
        return vae

    def _from_checkpoint(self, **wanted: Any) -> tuple[Any, ...]:
        """What Load Checkpoint gives, but only the part that is wanted."""
        if self.model and is_gguf(self.model):
            return None, None, None
        weights, metadata = comfy.utils.load_torch_file(str(self.model), return_metadata=True)
        prefix = comfy.model_detection.unet_prefix_from_state_dict(weights)
        if not any(name.startswith(prefix) for name in weights):
            return None, None, None
        nothing = {"output_model": False, "output_clip": False, "output_vae": False}
        return comfy.sd.load_state_dict_guess_config(weights, metadata=metadata, **nothing | wanted) or (None,) * 3


def _as_quantised(family: Family) -> Family:
    return replace(family, is_quantised=True, defaults=family.defaults | {"fp8_base": False})


def embedding_folders() -> list[str]:
    return folder_paths.get_folder_paths("embeddings")


class Cifar10Files(ModelFiles):
    def peek_family(self, for_training: bool) -> Family:
        return family_named(cifar10.Cifar10.__name__)

    def load_model(self, dtype: torch.dtype | None = None) -> Any:
        assert self.model is not None
        return cifar10.load_cifar10(self.model, dtype or torch.float32)

    def load_clip(self, family: Family) -> Any:
        return cifar10.Cifar10Clip()

    def load_vae(self) -> Any:
        return cifar10.Cifar10Vae()


def load_control(path: Path, patcher: Any) -> Any:
    control = comfy.controlnet.load_controlnet(str(path), patcher)
    if control is None:
        raise FewStepError(f"control: ComfyUI finds no ControlNet or T2I-Adapter in {path.name}.")
    if control.latent_format is not None:
        raise FewStepError(f"control: {path.name} reads its hint through the VAE, which training does not support.")
    return control
