"""fewstep export."""

import logging
from argparse import Namespace
from pathlib import Path
from typing import Any

from .comfyui_flags import add_comfyui_flags, start_comfyui_by

log = logging.getLogger("fewstep")


def add_export_command(commands: Any) -> None:
    """The parsed arguments' `run` takes them, and starts ComfyUI itself."""
    parser = commands.add_parser("export", help="write a Flash adapter with the keys that other programs read")
    parser.add_argument("adapter", help="a file, or a name in models/loras")
    parser.add_argument("--format", choices=("kohya", "diffusers"), required=True, help="kohya is for Forge and A1111")
    parser.add_argument("--output", type=Path, required=True, help="a new .safetensors file")
    parser.add_argument("--private", action="store_true", help="leave out the names and words that private: false kept")
    add_comfyui_flags(parser)
    parser.set_defaults(run=export)


def export(arguments: Namespace) -> None:
    start_comfyui_by(arguments, "cpu")
    from ..host.sampling.adapters import adapter_path
    from ..host.sampling.elsewhere import revealed, usage_hint
    from ..host.sampling.export import export_adapter

    given = Path(arguments.adapter).expanduser()
    adapter = given if given.is_file() else adapter_path(arguments.adapter)
    info = export_adapter(adapter, arguments.format, arguments.output.expanduser(), arguments.private)
    log.info("Wrote %s. %s", arguments.output, usage_hint(info))
    if words := revealed(info):
        log.info("Anyone who has the file can read %s. --private leaves that out.", ", ".join(words))
