"""The benchmark. A full run on the CPU rewrites the tables and the picture of docs/benchmark.md."""

import argparse
from pathlib import Path

import pack
import torch

SECTIONS = ("headline", "recipes", "rollouts", "fashion", "guidance", "sampling", "training", "data")
GPU_SECTIONS = ("sampling", "training")
QUICK_SECTIONS = ("headline", "rollouts", "guidance", "sampling")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SECTIONS)
    parser.add_argument("--quick", action="store_true", help="the main sections, on too few samples to read")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="cuda times full-size models")
    parser.add_argument("--resume", action="store_true", help="keep the adapters and samples of an earlier run")
    parser.add_argument("--comfyui", type=Path)
    arguments = parser.parse_args()
    pack.start(arguments.comfyui, arguments.device)
    from benchmark import headline, paths, recipes, resources
    from benchmark.common import OUTPUT, Options

    on_gpu = arguments.device == "cuda"
    options = Options(arguments.quick, on_gpu, arguments.resume)
    names = arguments.only or (GPU_SECTIONS if on_gpu else QUICK_SECTIONS if arguments.quick else SECTIONS)
    if not arguments.quick:
        torch.set_num_threads(1)
    OUTPUT.mkdir(parents=True, exist_ok=True)
    sections = headline.SECTIONS | paths.SECTIONS | recipes.SECTIONS | resources.SECTIONS
    for name in names:
        table = sections[name](options)
        print(f"\n## {name}\n\n{table}\n", flush=True)
        (OUTPUT / f"{name}.md").write_text(table + "\n", encoding="utf-8")
        if options.publishes:
            page = pack.ROOT / "docs/benchmark.md"
            before, marker, rest = page.read_text("utf-8").partition(f"<!-- {name} -->\n")
            after = rest[rest.index("<!-- end -->") :]
            page.write_text(f"{before}{marker}{table}\n{after}", encoding="utf-8")


if __name__ == "__main__":
    main()
