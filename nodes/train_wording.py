"""Puts the trainer's messages, which speak of keys, commands and full paths, in the node's own terms."""

import os
import re
from pathlib import Path

import folder_paths

PROMPTS_NAME = "prompts box.txt"
REWORDINGS = {
    rf"(?m)^( *|data: .* in )\S.*{re.escape(PROMPTS_NAME)}": r"\1the prompts box",
    r"([Cc]hoose another output)\b": r"\1_name",
    r"\b(resolution: [^\n]*)Remove the key": r"\1Set resolution to 0",
    r"\bset (check_teacher: false|task: text)": r"put \1 in the config box",
    r"Remove the key": "Remove it from the config box",
    r"([Rr]un) the same command": r"\1 again",
    r"Name the (text encoder files|model's VAE file)": r"Choose the \1",
    r"Is it a LoRA or a VAE\?": "Choose a checkpoint or a diffusion model, not a LoRA or a VAE.",
    r"(?m)^(  (gradient_checkpointing|offload|fp8_base|precision|rank): \w+)$": r"\1 in the config box",
    r"^The config has": "The config box has",
}


def reworded(message: str) -> str:
    for name in ("input", "output"):
        folder = Path(folder_paths.get_directory_by_type(name)).resolve()
        message = message.replace(f"{folder}{os.sep}", f"{name}{os.sep}")
    for theirs, ours in REWORDINGS.items():
        message = re.sub(theirs, ours, message)
    return message
