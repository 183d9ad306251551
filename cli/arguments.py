"""The arguments of every command. It imports no torch, so that --help is quick."""

import argparse
import re
from pathlib import Path
from typing import Any


def _count(low: int, high: int) -> Any:
    def whole_number(text: str) -> int:
        if not low <= int(text) <= high:
            raise argparse.ArgumentTypeError(f"must be from {low} to {high}, not {text}")
        return int(text)

    return whole_number


def _lora(text: str) -> tuple[str, float]:
    match = re.fullmatch(r"(.+)=(-?\d{0,2}\.?\d+)", text)
    return (match[1], float(match[2])) if match else (text, 1.0)


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("fewstep", description="Distil a diffusion model to 1-4 steps, and sample it.")
    commands = parser.add_subparsers(dest="command", required=True)
    train = commands.add_parser(
        "train", help="train an adapter", epilog="Any config key may follow as --key value.", allow_abbrev=False
    )
    train.add_argument("config", type=Path, help="a YAML config, or the folder of a run to go on with")
    train.add_argument("--dry-run", action="store_true", help="check everything and estimate time and memory")
    train.add_argument("--child-of-node", action="store_true", help=argparse.SUPPRESS)
    sample = commands.add_parser("sample", help="write images without the server")
    sample.add_argument("--prompt", action="append", required=True, help="may be given several times")
    sample.add_argument("--steps", type=_count(1, 128), help="default: 4 with an adapter, 32 without")
    sample.add_argument("--count", type=_count(1, 100_000), default=1, help="images per prompt")
    evaluate = commands.add_parser("eval", help="score adapters against the teacher and its best untrained solver")
    prompts = evaluate.add_mutually_exclusive_group()
    prompts.add_argument("--coco", type=Path, help="COCO's captions file, for the first caption of each image")
    prompts.add_argument("--prompts", type=Path, help="prompts in any form that data takes; default: the pack's own")
    evaluate.add_argument("--reference", type=Path, help="a folder or tar shard of images; default: the teacher's")
    evaluate.add_argument("--inception", action="store_true", help="also Inception FID; needs torch-fidelity")
    evaluate.add_argument("--clip-model", help="a Hugging Face name or folder, for the CLIP score")
    evaluate.add_argument("--steps", type=_count(1, 128), nargs="+", help="left out, the trained counts")
    evaluate.add_argument("--count", type=_count(4, 100_000), default=2000, help="images per figure")
    for command in (sample, evaluate):
        teacher = command.add_mutually_exclusive_group()
        teacher.add_argument("--model", help="a checkpoint, a diffusion model or a built-in model (default: demo)")
        teacher.add_argument("--workflow", help="a PNG that ComfyUI saved, or a workflow in API format")
        command.add_argument("--sampler", help="the id or title of the workflow's sampler, if it has several")
        command.add_argument("--prompt-input", metavar="NODE.INPUT", help="where the workflow's prompt is typed")
        command.add_argument("--skip", action="append", default=[], help="a node of the workflow to bypass")
        command.add_argument("--lora", type=_lora, action="append", default=[], metavar="FILE[=STRENGTH]")
        command.add_argument("--clip-skip", type=_count(1, 24), help="2 is the last layer but one")
        command.add_argument("--shift", type=float, help="default: the workflow's, the adapter's, or the model's")
        command.add_argument("--text-encoder", action="append", default=[], help="may be given several times")
        command.add_argument("--vae")
        adapters = "a file, or a name in models/loras; eval takes several"
        command.add_argument("--adapter", action="append", default=[], required=command is evaluate, help=adapters)
        command.add_argument("--negative-prompt", default="", help="the teacher's; default: the workflow's")
        command.add_argument("--guidance", type=float, help="default: the adapter's, or the family's usual CFG")
        command.add_argument("--size", type=_count(16, 8192), nargs=2, metavar=("WIDTH", "HEIGHT"))
        command.add_argument("--seed", type=_count(0, 2**63), default=0)
        command.add_argument("--output", type=Path, required=True, help="a folder")
    check = commands.add_parser(
        "check", help="time full-size random models on your card", epilog=train.epilog, allow_abbrev=False
    )
    check.add_argument("--only", nargs="+", choices=("sdxl", "flux"), default=["sdxl", "flux"])
    check.add_argument("--seconds", type=_count(1, 600), default=10, help="how long to time updates for")
    export = commands.add_parser("export", help="write a Flash adapter with the keys that other programs read")
    export.add_argument("adapter", help="a file, or a name in models/loras")
    export.add_argument("--format", choices=("kohya", "diffusers"), required=True, help="kohya is for Forge and A1111")
    export.add_argument("--output", type=Path, required=True, help="a new .safetensors file")
    export.add_argument("--private", action="store_true", help="leave out the names and words that private: false kept")
    paper = commands.add_parser("import", help="turn a checkpoint of the Shortcut paper into safetensors")
    paper.add_argument("checkpoint", type=Path, help="a pickle, of which only the arrays are read")
    paper.add_argument("--output", type=Path, required=True, help="a new .safetensors file in models/diffusion_models")
    paper.add_argument("--no-ema", action="store_true", help="take the last weights, and not their running average")
    paper.add_argument("--heads", type=int, help="attention heads, for a model that is neither DiT-B nor DiT-XL")
    for command in (train, sample, evaluate, check, export):
        _add_comfyui_flags(command)
    return parser


def _add_comfyui_flags(command: argparse.ArgumentParser) -> None:
    group = command.add_argument_group("ComfyUI", "By default, as the ComfyUI that holds this pack was last started.")
    group.add_argument("--comfyui", type=Path, metavar="FOLDER", help="the folder that holds ComfyUI's main.py")
    group.add_argument("--base-directory", type=Path, metavar="FOLDER", help="holds models, custom_nodes and input")
    group.add_argument(
        "--extra-model-paths-config", type=Path, nargs="+", action="extend", metavar="YAML", help="more models"
    )
