"""Encodes captions and pictures, and turns them into model inputs by ComfyUI's own conditioning path."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import comfy.model_management
import torch
from einops import rearrange
from torch import Tensor
from torch.nn import functional

from ...errors import FewStepError
from ...training.config import Config
from ..models.families import Family
from ..models.prompts import encode_instruction, encode_prompt
from .plan import Plan

Tensors = dict[str, Tensor]
# Prefixes among an edit's encodings.
REFERENCE, POSITIVE, NEGATIVE = "reference/", "positive/", "negative/"
ALL_BYTES = 1e30


def unload_from_card() -> None:
    """This process's card only. ComfyUI's `unload_all_models` would open a context on every other one."""
    comfy.model_management.free_memory(ALL_BYTES, comfy.model_management.get_torch_device())


def extra_channels(model: Any) -> int:
    """How many channels of concatenated conditioning a UNet takes beside the latent."""
    config = model.model_config.unet_config
    return config["in_channels"] - config["out_channels"] if "model_channels" in config else 0


def require_task_fits(model: Any, family: Family, config: Config) -> None:
    kinds = {0: "an ordinary model", 3: "the x4 upscaler", 4: "an image-conditioned model", 5: "an inpainting model"}
    allowed = {
        0: ("text", "inpaint", "canny", "depth", "edit"),
        3: ("upscale",),
        4: ("face_swap",),
        5: ("inpaint", "face_swap"),
    }
    channels, taken = extra_channels(model), model.model_config.unet_config.get(family.input_channels, 0)
    if taken > model.latent_format.latent_channels:
        raise FewStepError(
            f"model: it takes {taken} channels, so it is an image-to-video or control model, which cannot be trained. "
            "Use the family's text-to-image or text-to-video model."
        )
    if config.task not in allowed[channels]:
        raise FewStepError(
            f"task: this is {kinds[channels]}, which can learn {' or '.join(allowed[channels])}, not {config.task}."
        )


class ComfyEncoder:
    """Loads the text encoder and the VAE only if the cache lacks something."""

    def __init__(self, plan: Plan, model: Any, version: str, dtype: torch.dtype) -> None:
        self.plan, self.model, self.dtype = plan, model, dtype
        family, negative = plan.family, plan.config.negative_prompt
        reading = plan.files.clip_type, family.edit_node, family.system_prompt and (family.system_prompt, negative)
        self.version = f"{version} {dtype} {extra_channels(model)} {reading}"

    @cached_property
    def clip(self) -> Any:
        return self.plan.files.load_clip(self.plan.family)

    @cached_property
    def vae(self) -> Any:
        return self.plan.files.load_vae()

    def require_vae(self) -> None:
        """Previews need it hours from now, even with prompts alone, so a missing or wrong one must fail early."""
        self._latent(torch.zeros(64, 64, 3))

    def unload(self) -> None:
        self.__dict__.pop("clip", None)
        self.__dict__.pop("vae", None)
        unload_from_card()
        comfy.model_management.soft_empty_cache()

    def check_text(self, caption: str) -> None:
        self.clip.tokenize(caption)

    @torch.no_grad()
    def encode_text(self, caption: str) -> Tensors:
        is_negative = caption == self.plan.config.negative_prompt
        return self._tensors(encode_prompt(self.clip, self.plan.family, caption, is_negative))

    @torch.no_grad()
    def encode_edit(self, pictures: Tensors, instruction: str) -> Tensors:
        """The references, and where the text encoder sees them too, both prompts as it reads them beside these."""
        references = list(pictures.values())
        encoded = {f"{REFERENCE}{number}": self._latent(picture) for number, picture in enumerate(references)}
        if node := self.plan.family.edit_node:
            for prefix, text in ((POSITIVE, instruction), (NEGATIVE, self.plan.config.negative_prompt)):
                conditioning = encode_instruction(self.clip, node, text, [picture[None] for picture in references])
                encoded |= {prefix + name: value for name, value in self._tensors(conditioning).items()}
        return encoded

    def _tensors(self, conditioning: Any) -> Tensors:
        [(embedding, extras)] = conditioning
        tensors = {name: value for name, value in extras.items() if isinstance(value, Tensor)}
        return {"cross_attn": embedding.to(self.dtype), **tensors}

    def encode_pictures(self, pictures: Tensors) -> Tensors:
        """The keys beside `latent`, `hint` and `mask` are those that ComfyUI's conditioning nodes set."""
        image = pictures["image"]
        encoded = {"latent": self._latent(image)}
        if "lowres" in pictures:
            encoded["concat_image"] = _as_batch(pictures["lowres"]) * 2 - 1
        if "control" in pictures:
            encoded["hint"] = (_as_batch(pictures["control"]) * 255).round().byte()
        if "mask" in pictures:
            mask = pictures["mask"].mean(-1, keepdim=True).round()
            encoded["mask"] = _as_batch(mask).byte()
            if extra_channels(self.model) == 4:
                encoded["concat_latent_image"] = self._latent(pictures["face"])
            elif extra_channels(self.model) == 5:
                filling = _fit_into_mask(pictures["face"], mask) if "face" in pictures else 0.5
                encoded["concat_latent_image"] = self._latent(image * (1 - mask) + filling * mask)
        return encoded

    @torch.no_grad()
    def _latent(self, image: Tensor) -> Tensor:
        latent = self.vae.encode(image[None]).float()
        if latent.shape[1] != self.model.latent_format.latent_channels:
            raise FewStepError(f"vae: it makes {latent.shape[1]}-channel latents, which are not this model's.")
        return latent


def _as_batch(picture: Tensor) -> Tensor:
    return rearrange(picture, "h w c -> 1 c h w")


def _fit_into_mask(face: Tensor, mask: Tensor) -> Tensor:
    """The reference face, scaled to the mask's bounding box."""
    canvas = torch.zeros_like(face)
    if mask.any():
        places = mask[..., 0].nonzero()
        (top, left), (bottom, right) = places.amin(0).tolist(), (places.amax(0) + 1).tolist()
        scaled = functional.interpolate(_as_batch(face), (bottom - top, right - left), mode="bilinear")
        canvas[top:bottom, left:right] = rearrange(scaled, "1 c h w -> h w c")
    return canvas


@dataclass
class Row:
    """One image's keyword arguments for `apply_model`, each tensor with a batch of one. References are a list."""

    inputs: dict[str, Any]
    make_negative: Callable[[], dict[str, Any]]
    hint: Tensor | None = None
    kept: tuple[Tensor, Tensor] | None = None
    """For a model that inpaints by blending: the mask, and the source latent that stays outside it."""
    signature: tuple = field(init=False)

    def __post_init__(self) -> None:
        self.signature = tuple((name, _shape_of(value)) for name, value in self.inputs.items())

    @cached_property
    def negative(self) -> "Row":
        row = copy.copy(self)
        row.inputs = self.make_negative()
        row.__post_init__()
        return row


def _shape_of(value: Any) -> Any:
    return tuple(map(_shape_of, value)) if isinstance(value, list) else getattr(value, "shape", value)


def _under(prefix: str, tensors: Tensors) -> Tensors:
    return {name.removeprefix(prefix): tensors[name] for name in sorted(tensors) if name.startswith(prefix)}


def make_row(
    model: Any, family: Family, text: Tensors, negative: Tensors, pictures: Tensors, shape: tuple[int, ...]
) -> Row:
    """`shape` is the latent's, with a batch of one."""
    task: dict[str, Any] = {name: value for name, value in pictures.items() if name.startswith("concat_")}
    if references := _under(REFERENCE, pictures):
        task["reference_latents"] = list(references.values())
        text, negative = _under(POSITIVE, pictures) or text, _under(NEGATIVE, pictures) or negative
    mask = pictures["mask"].float() if "mask" in pictures else None
    kept = None
    if mask is not None and extra_channels(model) == 5:
        task["concat_mask"] = mask
    elif mask is not None:
        small = functional.interpolate(mask, shape[-2:], mode="bilinear")
        kept = (small.reshape(1, *[1] * (len(shape) - 3), *shape[-2:]), model.process_latent_in(pictures["latent"]))

    def inputs_for(prompt: Tensors) -> dict[str, Any]:
        size = {"width": family.latent_scale * shape[-1], "height": family.latent_scale * shape[-2]}
        noise = torch.zeros(()).expand(shape)
        conds = model.extra_conds(**prompt, **task, **size, noise=noise, device=torch.device("cpu"), seed=0)
        return {name: cond.cond for name, cond in conds.items()}

    return Row(inputs_for(text), lambda: inputs_for(negative), pictures.get("hint"), kept)
