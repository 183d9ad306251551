"""Finds model files, opens the built-in models, and chooses the precision to load in."""

import hashlib
import os
import re
from pathlib import Path

import comfy.model_management
import folder_paths
import torch

from ...errors import FewStepError
from ...files import read_metadata, tensor_names
from ..builtin import catalog

SHARD = re.compile(r"\d{5}-of-(?!00001)\d{5}")
SAFETENSORS = (".safetensors", ".sft")
WHOLE_FILE = "Use the release for ComfyUI, which is one file."
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
ALL_BYTES = 1e30
DIGEST_PARTS, DIGEST_BYTES = 64, 1 << 16


def is_gguf(path: Path) -> bool:
    return path.suffix.lower() == ".gguf"


def is_checkpoint(path: Path) -> bool:
    """Load Diffusion Model would overlook a checkpoint's marks of its prediction type."""
    names = tensor_names(path)
    if sum(bool(re.search("lora[._]|lokr_|hada_", name)) for name in names) > len(names) / 2:
        raise FewStepError(f"model: {path.name} is a LoRA. Choose the checkpoint that it was made for.", key="model")
    return any(name.startswith("model.diffusion_model.") for name in names)


def find_file(key: str, name: str, *kinds: str) -> Path:
    """A path as typed, or a name in one of ComfyUI's model folders."""
    found = [Path(name).expanduser()]
    # On Windows, joining a name that has a drive letter would leave the folder.
    for kind in () if ":" in name else kinds:
        found.append(Path(folder_paths.get_full_path(kind, name.replace("\\", "/")) or ""))
    if not (path := next(filter(os.path.isfile, found), None)):
        raise FewStepError(
            f"{key}: {name} is not a file, nor in ComfyUI's models/{' or models/'.join(kinds)}.", key=key
        )
    if not (is_gguf(path) and key in ("model", "text_encoder")):
        if path.suffix.lower() not in SAFETENSORS:
            raise FewStepError(f"{key}: {path.name} is not a .safetensors file. Pickled formats are never opened.")
        if SHARD.search(path.name):
            raise FewStepError(f"{key}: {path.name} is incomplete: it is one shard of several. {WHOLE_FILE}")
        read_metadata(path)
    return path.absolute()


def quick_digest(path: Path) -> str:
    """Hashes parts from all over a file, since a model is gigabytes. A fine-tune differs in nearly every part."""
    size = path.stat().st_size
    digest = hashlib.sha256(str(size).encode())
    with path.open("rb") as file:
        for start in range(0, size, max(DIGEST_BYTES, size // DIGEST_PARTS)):
            file.seek(start)
            digest.update(file.read(DIGEST_BYTES))
    return digest.hexdigest()[:16]


def compute_dtype(precision: str | None, usual: torch.dtype = torch.float32) -> torch.dtype:
    """`auto` is bf16 where the hardware has it, since emulated it is slower than fp32. `usual` is ComfyUI's choice."""
    if precision != "auto":
        return DTYPES[precision] if precision else usual
    device = comfy.model_management.get_torch_device()
    # A private name: the public get_cpu_capability() reports AVX512 with or without its bf16 instructions.
    on_cpu = torch.cpu._is_avx512_bf16_supported()
    has_bf16 = on_cpu if device.type == "cpu" else comfy.model_management.should_use_bf16(device)
    return torch.bfloat16 if has_bf16 else usual


def free_servers_card() -> None:
    """Makes room for the trainer. ComfyUI loads each model again when a node next needs it."""
    patchers = comfy.model_management.loaded_models()
    comfy.model_management.unload_all_models()
    for patcher in filter(None, patchers):
        # With --highvram or --gpu-only, unloading leaves a model on the card.
        if patcher.offload_device.type != "cpu":
            patcher.unpatch_model(torch.device("cpu"))
    comfy.model_management.soft_empty_cache()


def unload_from_card() -> None:
    """This process's card only. ComfyUI's `unload_all_models` would open a context on every other one."""
    comfy.model_management.free_memory(ALL_BYTES, comfy.model_management.get_torch_device())


def built_in(name: str, from_scratch: bool = False, precision: str | None = None) -> catalog.BuiltIn | None:
    """The model of this name or file, if it is one that no stock loader opens."""
    dtype = compute_dtype(precision)
    if found := catalog.by_name(name, dtype, from_scratch):
        return found
    path = find_file("model", name, "checkpoints", "diffusion_models")
    return None if is_gguf(path) else catalog.by_file(path, dtype)
