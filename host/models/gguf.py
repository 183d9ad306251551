"""Opens GGUF files with the nodes of ComfyUI-GGUF, which the user installs."""

import asyncio
from pathlib import Path
from typing import Any

import folder_paths

import nodes as stock

from ...errors import FewStepError

PACK = "ComfyUI-GGUF"
# The server's --base-directory may have moved custom_nodes.
BESIDE_THIS_PACK = Path(__file__).parents[3]
MAGIC = b"GGUF"


def is_gguf(path: Path) -> bool:
    return path.suffix.lower() == ".gguf"


def require_gguf_header(key: str, path: Path) -> None:
    with path.open("rb") as file:
        if file.read(len(MAGIC)) != MAGIC:
            raise FewStepError(f"{key}: {path.name} is not a GGUF file. Download it again.")


def _node(kind: str) -> Any:
    """Outside the server, no custom node is loaded until it is needed, and then only this pack."""
    for root in [*folder_paths.get_folder_paths("custom_nodes"), BESIDE_THIS_PACK]:
        for folder in Path(root).glob("*"):
            if kind not in stock.NODE_CLASS_MAPPINGS and folder.name.lower().removesuffix("-main") == PACK.lower():
                asyncio.run(stock.load_custom_node(str(folder)))
    if kind not in stock.NODE_CLASS_MAPPINGS:
        raise FewStepError(
            f"A GGUF file needs city96's {PACK} in ComfyUI's custom_nodes, with its requirements. "
            "Install it, or use the .safetensors release."
        )
    return stock.NODE_CLASS_MAPPINGS[kind]()


def load_gguf_model(path: Path) -> Any:
    node, folders = _node("UnetLoaderGGUF"), folder_paths.folder_names_and_paths["diffusion_models"][0]
    # The node takes only a name in these folders.
    folders.insert(0, str(path.parent))
    try:
        return node.load_unet(path.name)[0]
    except (ValueError, RuntimeError, KeyError, IndexError) as error:
        raise FewStepError(f"model: {PACK} cannot load {path.name}: {error}. Is it whole, and a model?") from error
    finally:
        del folders[0]


def load_gguf_clip(paths: list[str], clip_type: Any) -> Any:
    node = _node("CLIPLoaderGGUF")
    try:
        return node.load_patcher(paths, clip_type, node.load_data(paths))
    except (ValueError, RuntimeError, KeyError, IndexError) as error:
        raise FewStepError(f"text_encoder: {PACK} cannot load {', '.join(paths)}: {error}") from error
