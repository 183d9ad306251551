"""Applies the teacher's patches for good, so that the trainer can place its weights in ComfyUI's stead."""

import comfy.sampler_helpers
import comfy.utils
import torch

from ..models.example import Example, controls_of
from ..models.loading import unload_from_card
from .rows import other_models


@torch.no_grad()
def take_over(example: Example, device: torch.device) -> None:
    """Writes LoRAs and merges into the weights for good, and keeps no second copy.

    ControlNets and other helpers go to the device and stay there.
    """
    patcher, conds = example.guider.model_patcher, example.guider.original_conds
    unload_from_card()
    for key in list(patcher.patches):
        patcher.patch_weight_to_device(key, device)
        del patcher.patches[key]
        # ComfyUI-GGUF keeps no backup: it adds the patches whenever it expands the weight.
        patcher.backup.pop(key, None)
        comfy.utils.set_attr_param(patcher.model, key, comfy.utils.get_attr(patcher.model, key).to("cpu"))
    patcher.patch_model(load_weights=False)

    helpers = comfy.sampler_helpers.get_additional_models(conds, patcher.model_dtype())[0]
    helpers += other_models(example.guider).values()
    for helper in {*helpers, *patcher.get_nested_additional_models(), *patcher.model_patches_models()}:
        helper.patch_model(device).requires_grad_(False)
    patcher.model_patches_to(device)
    # Now, while the base's weights are as ComfyUI loaded them, since a Control-LoRA reads those.
    for control in {control for own in conds.values() for control in controls_of(own)}:
        control.pre_run(patcher.model, patcher.model.model_sampling.percent_to_sigma)
