"""Speed and memory. A full run rewrites those tables of docs/benchmark.md, and quality.py the others."""

import argparse
import subprocess
import sys
from pathlib import Path

import pack
import torch

USUAL_SECTIONS = ("sampling", "merging", "counts", "data", "memory")
# These run only when named. The census needs Chromium and a newer ComfyUI, and the faults need photographs.
SECTIONS = (*USUAL_SECTIONS, "census", "faults", "ranking")
QUICK_SECTIONS = ("sampling", "merging")


def on_the_cpu(arguments: argparse.Namespace) -> None:
    from benchmark import census, counts, memory, merging, resources, verdicts
    from benchmark.common import OUTPUT, Options, rewrite

    options = Options(arguments.quick, arguments.graphs)
    if not arguments.quick:
        torch.set_num_threads(1)
    sections = resources.SECTIONS | counts.SECTIONS | merging.SECTIONS | memory.SECTIONS | census.SECTIONS
    sections |= verdicts.SECTIONS
    for name in arguments.only or (QUICK_SECTIONS if arguments.quick else USUAL_SECTIONS):
        table = sections[name](options)
        print(f"\n## {name}\n\n{table}\n", flush=True)
        (OUTPUT / f"{name}.md").write_text(table + "\n", encoding="utf-8")
        if options.publishes:
            rewrite(name, table)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="cuda runs `fewstep check`")
    parser.add_argument("--only", nargs="+", metavar="PART", choices=SECTIONS, help=f"of {SECTIONS}")
    parser.add_argument("--quick", action="store_true", help="the main sections, on too few samples to read")
    parser.add_argument("--graphs", type=Path, metavar="FOLDER", help="further graphs for the census, in .jsonl files")
    parser.add_argument("--comfyui", type=Path)
    arguments = parser.parse_args()
    if arguments.device == "cuda":
        place = ["--comfyui", arguments.comfyui] if arguments.comfyui else []
        sys.exit(subprocess.call([sys.executable, pack.ROOT, "check", *place]))
    pack.start(arguments.comfyui, "cpu")
    from benchmark.common import OUTPUT

    OUTPUT.mkdir(parents=True, exist_ok=True)
    on_the_cpu(arguments)


if __name__ == "__main__":
    main()
