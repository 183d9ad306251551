"""A run's model card, in the form that Hugging Face shows."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from ...adapter_file import AdapterInfo, read_adapter_info
from ...errors import FewStepError
from ...files import ADAPTER_NAME, CARD_NAME, PICTURE_NAME, replacing
from .adapters import LOADERS
from .any_sampler import STOCK_SAMPLERS
from .elsewhere import revealed, settings_table

# Text may name the user's folders or prompts, so only these keys' is shown, and files keep only their names.
TEXT_KEYS = {"method", "model", "text_encoder", "vae", "loras", "init", "task", "optimizer", "lora_layers", "precision"}


def _fenced(text: str, language: str = "") -> str:
    """Longer than any run of backticks in the text, which therefore stays text."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text.rstrip()}\n{fence}"


def _is_numeric(value: Any) -> bool:
    return all(map(_is_numeric, value)) if isinstance(value, list | tuple) else isinstance(value, int | float)


def _without_folders(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {_without_folders(key): _without_folders(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_without_folders(item) for item in value]
    return re.split(r"[/\\]", str(value))[-1] if isinstance(value, str | Path) else value


def _usage(info: AdapterInfo) -> list[str]:
    loader = LOADERS[info.method][1]
    if info.method == "flow":
        return [f"Load it with {loader}, and sample as usual."]
    parts = [
        f"In ComfyUI, load it with {loader}. Sample with FewStep {info.method.title()} Sampler, or with any stock "
        f"sampler at cfg 1, `{STOCK_SAMPLERS[info.method]}` and `simple`, in 1 to 4 steps."
    ]
    if info.method == "shortcut":
        return [*parts, "Guidance goes from {:g} to {:g}. It works only with the FewStep nodes.".format(*info.guidance)]
    parts.append(
        "Elsewhere it is a plain LoRA, once `fewstep export` has given it kohya's or diffusers' keys. Use strength 1, "
        "CFG 1 and the LCM sampler."
    )
    if table := settings_table(info):
        parts += ["Start from pure noise at the first sigma:", table]
    return parts


def write_model_card(folder: Path, settings: Mapping[str, Any]) -> Path:
    """For a run's folder with its adapter in it. `settings` is the run's config as plain values."""
    info = read_adapter_info(folder / ADAPTER_NAME)
    if info is None:
        raise FewStepError(f"{folder / ADAPTER_NAME} was not written by FewStep, so it has no settings to describe.")
    shown = {
        key: _without_folders(value)
        for key, value in settings.items()
        if (value and key in TEXT_KEYS) or (_is_numeric(value) and value not in ((), []))
    }
    header = {"tags": ["lora", "comfyui", "fewstep", info.method], "pipeline_tag": "text-to-image"}
    parts = [f"---\n{yaml.safe_dump(header)}---", f"# FewStep {info.method.title()} adapter for {info.family}"]
    if (folder / PICTURE_NAME).is_file():
        parts.append(f"![The teacher and the student on the same noise]({PICTURE_NAME})")
    parts += ["## Use", *_usage(info), "## Training", _fenced(yaml.safe_dump(shown, allow_unicode=True), "yaml")]
    if words := revealed(info):
        parts += ["The adapter file also records:", _fenced("\n".join(words))]
    with replacing(folder / CARD_NAME) as scratch:
        scratch.write_text("\n\n".join(parts) + "\n", encoding="utf-8")
    return folder / CARD_NAME
