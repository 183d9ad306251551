"""The command line: fewstep train, sample, eval, export, import and check."""

import argparse
import io
import logging
import re
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..errors import FewStepError
from ..events import Done, Failed, report
from .comfyui_flags import add_comfyui_flags, set_environment, start_comfyui_by
from .export import add_export_command
from .import_paper import add_import_command
from .parent import STOPPED, Parent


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
        teacher.add_argument("--model", help="a checkpoint or diffusion model file, cifar10, or by default demo")
        teacher.add_argument("--workflow", help="a PNG that ComfyUI saved, or a workflow in API format")
        command.add_argument("--sampler", help="the id or title of the workflow's sampler, if it has several")
        command.add_argument("--prompt-input", metavar="NODE.INPUT", help="where the workflow's prompt is typed")
        command.add_argument("--skip", action="append", default=[], help="a node of the workflow to bypass")
        command.add_argument("--lora", type=_lora, action="append", default=[], metavar="FILE[=STRENGTH]")
        command.add_argument("--clip-skip", type=_count(1, 24), help="2 is the last layer but one")
        command.add_argument("--shift", type=float, help="default: the workflow's, the adapter's, or the model's")
        command.add_argument("--text-encoder", action="append", default=[], help="may be given several times")
        command.add_argument("--vae")
        command.add_argument(
            "--adapter",
            action="append",
            default=[],
            required=command is evaluate,
            help="a file, or a name in models/loras; eval takes several",
        )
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
    for command in (train, sample, evaluate, check):
        add_comfyui_flags(command)
    add_export_command(commands)
    add_import_command(commands)
    return parser


def split_overrides(words: Sequence[str]) -> dict[str, Any]:
    """`--key value` and `--key=value`. A value in brackets or braces is YAML, and any other stays as typed."""
    from ..training.config_file import config_key, parse_yaml

    overrides, remaining = {}, iter(words)
    for word in remaining:
        key, equals, value = word.partition("=")
        text = value if equals else next(remaining, None)
        if not key.startswith("--") or text is None:
            raise FewStepError(f"Expected --key value after the config file, but found {word}.")
        is_list = text.startswith(("[", "{")) and "prompt" not in key
        overrides[config_key(key[2:])] = parse_yaml(text, key) if is_list else text
    return overrides


def _check(arguments: argparse.Namespace, settings: dict[str, Any]) -> int:
    from ..host.bootstrap import choose_device
    from ..training.config_file import build_config

    device = build_config({"method": "shortcut"} | settings | {"workflow": "its own", "output": "none"}).device
    if device == "auto" and choose_device(device) == "cpu":
        raise FewStepError("torch sees no GPU. Check the driver, and that this is ComfyUI's own Python.")
    start_comfyui_by(arguments, device)
    from ..run.card_check import check_card

    return 0 if check_card(arguments.only, arguments.seconds, settings) else 1


def _train(arguments: argparse.Namespace, extra: list[str], parent: Parent | None) -> int:
    from ..run.storage.moving import recorded_settings
    from ..training.config_file import build_config, read_settings

    confine_to = parent.inputs if parent else None
    read = recorded_settings if arguments.config.is_dir() else read_settings
    config = build_config(parent.settings if parent else read(arguments.config) | split_overrides(extra))
    start_comfyui_by(arguments, config.device, parent.server if parent else None)
    from ..run import run

    if arguments.dry_run:
        run.dry_run(config, confine_to)
        report(Done("", ""))
        return 0
    return 0 if run.train(config, confine_to) else STOPPED


def _explained(error: BaseException) -> FewStepError:
    if isinstance(error, FewStepError):
        return error
    if isinstance(error, SystemExit):
        source = traceback.extract_tb(error.__traceback__)[-1].filename
        return FewStepError(f"{source} ended the program. Leave its node out with skip.", key="skip")
    traceback.print_exception(error)
    return FewStepError(
        f"This ComfyUI or its Python lacks something that FewStep needs ({error}). Use ComfyUI's own Python, with "
        "ComfyUI's requirements installed. If ComfyUI is new, update FewStep."
    )


def main(argv: Sequence[str] | None = None) -> int:
    parser = build_parser()
    arguments, extra = parser.parse_known_args(argv)
    if extra and arguments.command not in ("train", "check"):
        parser.error(f"unrecognized arguments: {' '.join(extra)}")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # File names may hold what the console cannot show.
    log = logging.getLogger("fewstep")
    log.setLevel(logging.INFO)
    log.handlers, log.propagate = [logging.StreamHandler(sys.stdout)], False
    parent = None
    set_environment()
    try:
        if getattr(arguments, "child_of_node", False):
            log.addHandler(parent := Parent(arguments.config))
            parent.follow()
        if arguments.command == "train":
            return _train(arguments, extra, parent)
        if arguments.command == "check":
            return _check(arguments, split_overrides(extra))
        if arguments.command in ("export", "import"):
            arguments.run(arguments)
            return 0
        start_comfyui_by(arguments)
        from .evaluate import evaluate
        from .sample import sample

        (sample if arguments.command == "sample" else evaluate)(arguments)
        return 0
    except (FewStepError, ImportError, SystemExit) as cause:
        error = _explained(cause)
        if parent:
            parent.send(Failed(error.key, str(error), error.node))
        print(f"Error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return STOPPED
