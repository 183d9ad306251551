"""fewstep import."""

import logging
from argparse import Namespace
from pathlib import Path
from typing import Any


def add_import_command(commands: Any) -> None:
    parser = commands.add_parser("import", help="turn a checkpoint of the Shortcut paper into safetensors")
    parser.add_argument("checkpoint", type=Path, help="a pickle, of which only the arrays are read")
    parser.add_argument("--output", type=Path, required=True, help="a new .safetensors file in models/diffusion_models")
    parser.add_argument("--no-ema", action="store_true", help="take the last weights, and not their running average")
    parser.add_argument("--heads", type=int, help="attention heads, for a model that is neither DiT-B nor DiT-XL")
    parser.set_defaults(run=import_paper)


def import_paper(arguments: Namespace) -> None:
    from ..host.models.paper_import import import_checkpoint

    checkpoint, output = arguments.checkpoint.expanduser(), arguments.output.expanduser()
    import_checkpoint(checkpoint, output, arguments.heads, not arguments.no_ema)
    logging.getLogger("fewstep").info("Wrote %s. FewStep Paper Loader reads it from models/diffusion_models.", output)
