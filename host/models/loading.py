"""Loads a config's model, text encoder, VAE and control model with ComfyUI's own loaders."""

from dataclasses import dataclass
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
from .families import Family, family_named

QUANTISED = ("scaled_fp8", ".comfy_quant", ".weight_scale", ".scale_weight")


def find_file(key: str, name: str, *kinds: str) -> Path:
    """A path as typed, or a name in one of ComfyUI's model folders."""
    places = [Path(name).expanduser(), *(folder_paths.get_full_path(kind, name) for kind in kinds)]
    path = next((Path(place) for place in places if place and Path(place).is_file()), None)
    if path is None:
        raise FewStepError(f"{key}: {name} is not a file, nor in ComfyUI's models/{' or models/'.join(kinds)}.")
    if path.suffix.lower() == ".gguf":
        raise FewStepError(
            f"{key}: GGUF files are not supported. Use the .safetensors release; fp8_base keeps it small."
        )
    if path.suffix.lower() not in (".safetensors", ".sft"):
        raise FewStepError(f"{key}: {path.name} is not a .safetensors file. Pickled formats are never opened.")
    read_metadata(path)
    return path


@dataclass(frozen=True)
class ModelFiles:
    model: Path | None
    """None for a demo architecture that is trained from scratch."""
    architecture: str | None
    text_encoders: tuple[Path, ...] = ()
    vae: Path | None = None

    @classmethod
    def find(
        cls, model: str, text_encoders: tuple[str, ...] = (), vae: str | None = None, from_scratch: bool = False
    ) -> "ModelFiles":
        if from_scratch and model in demo.ARCHITECTURES:
            return cls(None, model)
        if model == cifar10.NAME:
            return Cifar10Files(cifar10.download(), None)
        path = demo.WEIGHTS if model == "demo" else find_file("model", model, "checkpoints", "diffusion_models")
        return cls(
            path,
            read_metadata(path).get(demo.ARCHITECTURE_KEY),
            tuple(find_file("text_encoder", name, "text_encoders") for name in text_encoders),
            find_file("vae", vae, "vae") if vae else None,
        )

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
        weights, metadata = comfy.utils.load_torch_file(str(self.model), return_metadata=True)
        quantised = "_quantization_metadata" in (metadata or {}) or any(name.endswith(QUANTISED) for name in weights)
        if quantised and for_training:
            raise FewStepError(
                "model: scaled-fp8 and other quantised files cannot be trained on. Use the bf16 or plain fp8 release "
                "with fp8_base: true. The adapter then works on the scaled file too."
            )
        detect = comfy.model_detection
        prefix = detect.unet_prefix_from_state_dict(weights)
        weights = comfy.utils.state_dict_prefix_replace(weights, {prefix: ""}, filter_keys=True) or weights
        config = detect.model_config_from_unet(weights, "", metadata=metadata)
        if config is None and (converted := detect.convert_diffusers_mmdit(weights, "")):
            config = detect.model_config_from_unet(converted, "")
        if config is None and "conv_in.weight" in weights:
            config = detect.model_config_from_diffusers_unet(weights)
        if config is None:
            raise FewStepError(f"model: ComfyUI finds no diffusion model in {self.model}. Is it a LoRA or a VAE?")
        return family_named(type(config).__name__)

    def load_model(self, dtype: torch.dtype | None = None) -> Any:
        if self.architecture:
            dtype = dtype or torch.float32
            return demo.load_demo(self.model, dtype) if self.model else demo.build_demo(self.architecture, dtype)
        return comfy.sd.load_diffusion_model(str(self.model), {"dtype": dtype} if dtype else {})

    def load_clip(self, family: Family) -> Any:
        if self.architecture:
            return demo.DemoClip()
        if self.text_encoders:
            clip_type = comfy.sd.CLIPType[family.clip_type]
            return comfy.sd.load_clip([str(path) for path in self.text_encoders], clip_type=clip_type)
        clip = self._from_checkpoint(output_clip=True, output_vae=False)[1]
        if clip is None:
            raise FewStepError(f"text_encoder: {self.model} holds none. Name the text encoder files of {family.name}.")
        return clip

    def load_vae(self) -> Any:
        if self.architecture:
            return demo.DemoVae()
        if self.vae:
            vae = comfy.sd.VAE(sd=comfy.utils.load_torch_file(str(self.vae)))
        else:
            vae = self._from_checkpoint(output_clip=False, output_vae=True)[2]
        if vae is None or vae.first_stage_model is None:
            raise FewStepError(f"vae: {self.vae or self.model} holds none. Name the model's VAE file.")
        return vae

    def _from_checkpoint(self, **wanted: bool) -> tuple[Any, ...]:
        names = comfy.utils.load_torch_file(str(self.model))
        prefix = comfy.model_detection.unet_prefix_from_state_dict(names)
        if not any(name.startswith(prefix) for name in names):
            return None, None, None
        return comfy.sd.load_state_dict_guess_config(names, output_model=False, **wanted)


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
