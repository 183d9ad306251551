"""A run's model card, in the form that Hugging Face shows."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from ...adapter_file import AdapterInfo, read_adapter_info
from ...errors import FewStepError
from .adapters import LOADERS
from .elsewhere import revealed, usage_hint
from .rules import STOCK_SAMPLERS

# A text value may hold the user's folders or prompts, so the card shows text only for these keys.
CHOICE_KEYS = {"method", "task", "optimizer", "lora_layers", "precision"}
FILE_KEYS = {"model", "text_encoder", "vae", "loras", "init"}


def _fenced(text: str, language: str = "") -> str:
    """A Markdown code block, whose fence is longer than any run of backticks in the text."""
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
    steps = " or ".join(map(str, info.shown_steps))
    parts = [
        f"In ComfyUI, load it with {loader}. Sample with FewStep {info.method.title()} Sampler, or with any stock "
        f"sampler at cfg 1, `{STOCK_SAMPLERS[info.method]}` and `simple`, in {steps} steps."
    ]
    if info.method == "shortcut":
        return [*parts, "Guidance goes from {:g} to {:g}. It works only with the FewStep nodes.".format(*info.guidance)]
    elsewhere = "For other programs, `fewstep export` gives it kohya's or diffusers' keys."
    if info.is_plain_lora:
        elsewhere = f"It is a plain LoRA, which Load LoRA takes too. {elsewhere}"
    return [*parts, f"{elsewhere} {usage_hint(info)}"]


def model_card(adapter: Path, settings: Mapping[str, Any], picture: str) -> str:
    """`settings` is the run's config as plain values, and `picture` the name of its comparison beside the card."""
    info = read_adapter_info(adapter)
    if info is None:
        raise FewStepError(f"{adapter} was not written by FewStep, so it has no settings to describe.")
    text_keys = CHOICE_KEYS if info.private else CHOICE_KEYS | FILE_KEYS
    shown = {
        key: _without_folders(value)
        for key, value in settings.items()
        if (value and key in text_keys) or (_is_numeric(value) and value not in ((), []))
    }
    header = {"tags": ["lora", "comfyui", "fewstep", info.method], "pipeline_tag": "text-to-image"}
    parts = [f"---\n{yaml.safe_dump(header)}---", f"# FewStep {info.method.title()} adapter for {info.family}"]
    # The picture is labelled with prompts.
    if not info.private:
        parts.append(f"![The teacher and the student on the same noise]({picture})")
    parts += ["## Use", *_usage(info), "## Training", _fenced(yaml.safe_dump(shown, allow_unicode=True), "yaml")]
    if words := revealed(info.as_written()):
        parts += ["The adapter file also records:", _fenced("\n".join(words))]
    return "\n\n".join(parts) + "\n"
