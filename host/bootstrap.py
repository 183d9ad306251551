"""Makes ComfyUI importable in a process that is not its server, with the server's folders and memory flags."""

import json
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import yaml

from ..errors import FewStepError

PACK = Path(__file__).resolve().parent.parent
# Not resolved: a pack that is linked into custom_nodes belongs to that ComfyUI.
CUSTOM_NODES = Path(os.path.abspath(__file__)).parent.parent.parent
LAST_SERVER = CUSTOM_NODES / ".fewstep_server.json"
FOLDERS = ("base_path", "models_dir", "input_directory", "output_directory", "user_directory")
# Not --highvram or --gpu-only, which would leave nowhere to offload to, nor the model's precision, which is the run's.
INHERITED_FLAGS = (
    *("reserve_vram", "lowvram", "novram", "disable_smart_memory", "async_offload", "disable_async_offload"),
    *("disable_pinned_memory", "disable_mmap", "mmap_torch_files", "cpu_vae", "fp32_vae", "fp16_vae", "bf16_vae"),
    *("fp32_text_enc", "fp16_text_enc", "bf16_text_enc", "fp8_e4m3fn_text_enc", "fp8_e5m2_text_enc"),
    *("force_upcast_attention", "dont_upcast_attention", "disable_all_custom_nodes", "whitelist_custom_nodes"),
)

Server = dict[str, Any]


def describe_server() -> Server:
    """This ComfyUI, as JSON from which `start_comfyui` sets up another process alike."""
    import folder_paths
    from comfy.cli_args import args

    return {
        "root": os.path.dirname(os.path.abspath(folder_paths.__file__)),
        "flags": {flag: value for flag, value in vars(args).items() if flag in INHERITED_FLAGS},
        "folders": {name: str(getattr(folder_paths, name)) for name in FOLDERS},
        "kinds": {
            kind: [list(map(str, paths)), sorted(suffixes)]
            for kind, (paths, suffixes, *_) in folder_paths.folder_names_and_paths.items()
        },
    }


def remember_server() -> None:
    """Leaves the commands a description. Desktop and launchers move ComfyUI's folders by flags that they hide."""
    server = describe_server()
    if _holds_pack(server):
        with suppress(OSError):  # A read-only install needs the commands' flags.
            LAST_SERVER.write_text(json.dumps(server))


def _holds_pack(server: Server) -> bool:
    return CUSTOM_NODES.resolve() in (Path(folder).resolve() for folder in server["kinds"]["custom_nodes"][0])


def _is_comfyui(folder: Path) -> bool:
    return (folder / "comfy" / "model_base.py").is_file()


def _last_server(root: Path | None) -> Server | None:
    """None if the install has since been moved or copied, or if `root` is another ComfyUI."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        server = json.loads(LAST_SERVER.read_text())
        if _holds_pack(server) and _is_comfyui(Path(server["root"])) and (not root or root.samefile(server["root"])):
            return server
    return None


def find_comfyui(given: Path | None) -> Path:
    """The given folder, or else the ComfyUI that holds the pack, or else the one that scripts/dev.py set up."""
    for folder in [given, given / "ComfyUI"] if given else [CUSTOM_NODES.parent, PACK.parent.parent, PACK / ".comfyui"]:
        if _is_comfyui(folder):
            return folder.resolve()
    if given:
        raise FewStepError(f"There is no ComfyUI in {given}. Pass --comfyui with the folder that holds its main.py.")
    raise FewStepError(
        "There is no ComfyUI around this pack. Pass --comfyui with the folder that holds its main.py, "
        "or start ComfyUI once with this pack in its custom_nodes."
    )


def choose_device(wanted: str) -> str:
    """In ComfyUI's own order."""
    present: dict[str, Any] = {
        "mps": torch.backends.mps.is_available,
        "xpu": torch.xpu.is_available,
        "cuda": torch.cuda.is_available,
    }
    if wanted == "auto":
        return next((kind for kind, is_available in present.items() if is_available()), "cpu")
    if wanted != "cpu" and not present[wanted]():
        raise FewStepError(
            f"device: {wanted} was asked for, but torch sees no GPU. Check the driver, or use device: cpu."
        )
    return wanted


def start_comfyui(
    given: Path | None,
    device: str = "auto",
    server: Server | None = None,
    base_directory: Path | None = None,
    extra_model_paths: Sequence[Path] = (),
) -> None:
    """Call before any other host module is imported: ComfyUI reads its flags and picks its device on import.

    Without a `server` or a `base_directory`, the folders are those of the server that last loaded this pack.
    """
    if base_directory and not base_directory.is_dir():
        raise FewStepError(f"--base-directory: there is no folder at {os.path.abspath(base_directory)}.")
    server = server or (None if base_directory else _last_server(given))
    known = server or (None if given else _last_server(None))
    root = find_comfyui(Path(known["root"]) if known else given)
    chosen = choose_device(device)
    if chosen in ("cuda", "xpu"):
        torch.get_device_module(chosen).set_device(int(os.environ.get("LOCAL_RANK", 0)))
    sys.path.insert(0, str(root))
    from comfy.cli_args import args

    vars(args).update(server["flags"] if server else {})
    args.cpu, args.base_directory = chosen == "cpu", base_directory
    # PyTorch's fused attention has a backward pass on every device; ComfyUI's other kinds may not.
    args.use_pytorch_cross_attention = args.disable_xformers = True
    args.disable_assets = True  # Their database is the server's.
    import folder_paths

    # Now, because importing ComfyUI's nodes puts another `utils` first on the path.
    import utils  # noqa: F401

    if server:
        vars(folder_paths).update(server["folders"])
        kinds = {kind: (paths, set(suffixes)) for kind, (paths, suffixes) in server["kinds"].items()}
        folder_paths.folder_names_and_paths.update(kinds)
    for path in [*root.glob("extra_model_paths.yaml"), *extra_model_paths]:
        _add_model_paths(path)
    # Where ComfyUI's own nodes save models.
    for kind in ("checkpoints", "clip", "vae", "diffusion_models", "loras"):
        folder_paths.add_model_folder_path(kind, os.path.join(folder_paths.get_output_directory(), kind))


def _add_model_paths(path: Path) -> None:
    from utils.extra_config import load_extra_path_config

    try:
        load_extra_path_config(str(path))
    except (OSError, ValueError, TypeError, AttributeError, yaml.YAMLError) as error:
        raise FewStepError(
            f"{path} cannot be read as a list of model folders ({error}). See ComfyUI's extra_model_paths.yaml.example."
        ) from error
