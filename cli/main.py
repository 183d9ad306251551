"""The command line: fewstep train, sample, eval, export, import and check."""

import argparse
import io
import logging
import os
import re
import sys
import traceback
from collections.abc import Sequence
from typing import Any

from ..errors import FewStepError
from ..events import Done, Failed, report
from .arguments import build_parser
from .parent import STOPPED, Parent

log = logging.getLogger("fewstep")


def set_environment() -> None:
    """Call before torch is imported, so that a command and the train node's child use the card alike."""
    # As ComfyUI's main.py does. Without it, many Radeons have no fused attention.
    os.environ.setdefault("TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL", "1")
    # The server passes its allocator on, but a run is fitted to the card by the limits and peaks of torch's own.
    if allocator := os.environ.get("PYTORCH_CUDA_ALLOC_CONF"):
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = re.sub(",?backend:cudaMallocAsync", "", allocator).strip(",")


def _start_comfyui(flags: argparse.Namespace, device: str = "auto", server: dict[str, Any] | None = None) -> None:
    """ComfyUI's modules can be imported only after this, which is why each command does its own imports."""
    from ..host.bootstrap import start_comfyui

    start_comfyui(flags.comfyui, device, server, flags.base_directory, flags.extra_model_paths_config or ())
    from ..host.patches import require_known_comfyui

    require_known_comfyui()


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
    _start_comfyui(arguments, device)
    from ..run.card_check import check_card

    return 0 if check_card(arguments.only, arguments.seconds, settings) else 1


def _train(arguments: argparse.Namespace, extra: list[str], parent: Parent | None) -> int:
    from ..run.storage.moving import recorded_settings
    from ..training.config_file import build_config, read_settings

    confine_to = parent.inputs if parent else None
    read = recorded_settings if arguments.config.is_dir() else read_settings
    config = build_config(parent.settings if parent else read(arguments.config) | split_overrides(extra))
    _start_comfyui(arguments, config.device, parent.server if parent else None)
    from ..run import run

    if arguments.dry_run:
        run.dry_run(config, confine_to)
        report(Done("", ""))
        return 0
    return 0 if run.train(config, confine_to) else STOPPED


def _export(arguments: argparse.Namespace) -> None:
    _start_comfyui(arguments, "cpu")
    from ..host.sampling.elsewhere import revealed, usage_hint
    from ..host.sampling.export import export_adapter
    from .sample import adapter_file

    output = arguments.output.expanduser()
    info = export_adapter(adapter_file(arguments.adapter), arguments.format, output, arguments.private)
    log.info("Wrote %s. %s", output, usage_hint(info))
    if words := revealed(info):
        log.info("Anyone who has the file can read %s. --private leaves that out.", ", ".join(words))


def _import(arguments: argparse.Namespace) -> None:
    from ..host.models.paper_import import import_checkpoint

    output = arguments.output.expanduser()
    import_checkpoint(arguments.checkpoint.expanduser(), output, arguments.heads, not arguments.no_ema)
    log.info("Wrote %s. FewStep Paper Loader reads it from models/diffusion_models.", output)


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
            (_export if arguments.command == "export" else _import)(arguments)
            return 0
        _start_comfyui(arguments)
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
