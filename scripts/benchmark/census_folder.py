"""Graphs from a folder of .jsonl files. Each line has a `name`, a `graph` in API format, and any `architecture`."""

import json
from pathlib import Path

from .census_templates import Template

# Shared graphs have private file names. These words before them choose an architecture's small model and its VAE.
FILE_NAMES = {
    "SD15": ("v1-5", "sd"),
    "SDXL": ("sd_xl", "sd"),
    "SD3": ("sd3", "sd3"),
    "Flux": ("flux1", "ae"),
    "FluxSchnell": ("flux1-schnell", "ae"),
    "Flux2": ("flux2", "flux2"),
    "QwenImage": ("qwen_image", "qwen"),
    "ZImage": ("z_image", "ae"),
    "Lumina2": ("netayume", "ae"),
    "HiDream": ("hidream", "ae"),
    "LongCatImage": ("longcat", "ae"),
    "Boogu": ("boogu", "ae"),
    "Lens": ("lens", "flux2"),
    "Ideogram4": ("ideogram4", "flux2"),
    "Krea2": ("krea2", "qwen"),
    "LTX": ("ltx-2", "ltx"),
    "WAN21_T2V": ("wan_t2v", "wan"),
    "WAN21_I2V": ("wan_i2v", "wan"),
    "HunyuanVideo": ("hunyuan_video", "hunyuan"),
    "Kandinsky5": ("kandinsky5", "hunyuan"),
}


def graphs_in(folder: Path) -> list[Template]:
    found = []
    for path in sorted(folder.glob("*.jsonl")):
        for entry in map(json.loads, path.read_text("utf-8").splitlines()):
            model, vae = FILE_NAMES.get(entry.get("architecture"), ("", ""))
            for node in entry["graph"].values():
                for name, words in (("ckpt_name", model), ("unet_name", model), ("vae_name", vae)):
                    if words and isinstance(file := node["inputs"].get(name), str) and "." in file:
                        node["inputs"][name] = f"{words}_{file}"
            found.append(Template(entry["name"], 1, entry["graph"]))
    if not found:
        raise SystemExit(f"--graphs: {folder} holds no .jsonl file with graphs.")
    return found
