"""Every patch of ComfyUI and torch. Only the trainer's own process applies them, never the user's server."""

import inspect
import os
import pkgutil
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import comfy.model_management
import comfy.ops
import torch
from comfyui_version import __version__ as comfyui_version
from torch.nn.attention import SDPBackend
from torch.nn.modules.module import register_module_parameter_registration_hook

from ..errors import FewStepError

SAMPLE, RUN_NODE = "comfy.samplers:CFGGuider.sample", "execution:get_output_data"
FIND_FILE, LIST_FILES = "folder_paths:get_full_path", "folder_paths:get_filename_list"
STORED_DTYPE, COMPUTED_DTYPE = "comfy.model_management:unet_dtype", "comfy.model_management:unet_manual_cast"
# What the trainer patches or calls inside ComfyUI, and the leading parameters that it passes by position.
INTERNALS = {
    SAMPLE: "self noise latent_image sampler sigmas denoise_mask",
    RUN_NODE: "prompt_id unique_id obj input_data_all",
    FIND_FILE: "folder_name filename",
    LIST_FILES: "folder_name",
    STORED_DTYPE: "",
    COMPUTED_DTYPE: "",
    "comfy.model_management:free_memory": "memory_required device",
    "comfy.model_management:pin_memory": "tensor",
    "comfy.model_patcher:ModelPatcher.patch_weight_to_device": "self key device_to",
    "comfy.model_patcher:ModelPatcher.patch_model": "self device_to",
    "comfy.ops:fp8_ops.Linear": "",
    "comfy.sampler_helpers:get_additional_models": "conds dtype",
    "comfy.samplers:KSamplerX0Inpaint.__call__": "self x sigma denoise_mask model_options seed",
    "comfy.samplers:calc_cond_batch": "model conds x_in timestep model_options",
    "execution:PromptExecutor.execute_async": "self prompt prompt_id extra_data execute_outputs",
    "execution:validate_prompt": "prompt_id prompt partial_execution_list",
    "nodes:load_custom_node": "module_path ignore module_parent",
    "server:PromptServer": "loop",
}


def require_known_comfyui() -> None:
    """Names what a newer ComfyUI has moved, which would otherwise end in a traceback or a patch with no effect."""
    moved = []
    for name, expected in INTERNALS.items():
        try:
            parameters = list(inspect.signature(pkgutil.resolve_name(name)).parameters)
        except AttributeError:
            moved.append(f"{name} is gone")
            continue
        if parameters[: len(expected.split())] != expected.split():
            moved.append(f"{name} takes other arguments")
    if moved:
        raise FewStepError(
            f"ComfyUI {comfyui_version} has changed what FewStep relies on: {'; '.join(moved)}. "
            "Update FewStep, or train with an older ComfyUI."
        )


def wrapped(name: str, wrapper: Callable[..., Any]) -> AbstractContextManager[Any]:
    """Sends calls of one of INTERNALS to `wrapper`, which gets the original as its first argument."""
    original = pkgutil.resolve_name(name)
    return patch(name.replace(":", "."), lambda *args, **kwargs: wrapper(original, *args, **kwargs))


@contextmanager
def trainable_loading() -> Iterator[None]:
    """While nodes run: what they load can be trained through, has no gradient of its own, and runs no pickled code."""

    def enter(context: Any) -> None:
        context.in_its_place = torch.set_grad_enabled(not context.mode)

    def freeze(_module: torch.nn.Module, _name: str, weight: torch.nn.Parameter | None) -> None:
        if weight is not None:
            weight.requires_grad = False

    with (
        # Tensors from inference mode cannot be trained through. The class is patched, as packs hold it in decorators.
        patch.object(torch.inference_mode, "__enter__", enter),
        patch.object(torch.inference_mode, "__exit__", lambda context, *error: context.in_its_place.__exit__(*error)),
        register_module_parameter_registration_hook(freeze),
        patch.dict(os.environ, TORCH_FORCE_WEIGHTS_ONLY_LOAD="1"),
    ):
        yield


@contextmanager
def differentiable_kernels() -> Iterator[None]:
    """While training: ComfyUI's models call only kernels that have a backward pass."""
    add = torch.add

    def add_anew(*terms: Any, out: torch.Tensor | None = None, **options: Any) -> torch.Tensor:
        """Language-model blocks add into their own input and return the sum, but autograd takes no `out`."""
        needs_gradient = torch.is_grad_enabled() and any(getattr(term, "requires_grad", False) for term in terms)
        return add(*terms, out=None if needs_gradient else out, **options)

    with ExitStack() as patches:
        # With this internal flag, newer ComfyUI versions avoid most kernels that have no backward pass.
        patches.enter_context(patch.object(comfy.model_management, "in_training", True, create=True))
        # The others have equivalents in plain torch.
        if eager := sys.modules.get("comfy_kitchen.backends.eager"):
            kitchen = sys.modules["comfy_kitchen"]
            for name in dir(eager):
                if ("rope" in name or "adaln" in name) and callable(getattr(kitchen, name, None)):
                    patches.enter_context(patch.object(kitchen, name, getattr(eager, name)))
        patches.enter_context(patch.object(torch, "add", add_anew))
        # ComfyUI turns these kernels on again for each call. cuDNN's backward pass can give NaN (cudnn-frontend 160).
        kernels = getattr(comfy.ops, "SDPA_BACKEND_PRIORITY", [])
        kernels = [kernel for kernel in kernels if kernel != SDPBackend.CUDNN_ATTENTION]
        patches.enter_context(patch.object(comfy.ops, "SDPA_BACKEND_PRIORITY", kernels, create=True))
        torch.backends.cuda.enable_cudnn_sdp(False)
        yield
