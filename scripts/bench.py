"""The benchmark. A full run on the CPU rewrites the tables and the picture of docs/benchmark.md."""

import argparse
import gc
import math
import platform
import sys
import time
from pathlib import Path

import pack
import torch

SECTIONS = ("headline", "recipes", "rollouts", "fashion", "init", "guidance", "sampling", "counts", "data")
QUICK_SECTIONS = ("headline", "rollouts", "guidance", "sampling")
CARD_PARTS = ("families", "cifar10", "sdxl", "flux", "qwen", "sd15", "sampling", "compiled")
SLOW_CARD_PARTS = ("sdxl-compiled",)
CARD_SECONDS = 540


def on_the_cpu(arguments: argparse.Namespace) -> None:
    from benchmark import counts, headline, paths, recipes, resources, warm_start
    from benchmark.common import OUTPUT, Options

    options = Options(arguments.quick, False, arguments.resume)
    if not arguments.quick:
        torch.set_num_threads(1)
    sections = headline.SECTIONS | paths.SECTIONS | recipes.SECTIONS | resources.SECTIONS | counts.SECTIONS
    sections |= warm_start.SECTIONS
    for name in arguments.only or (QUICK_SECTIONS if arguments.quick else SECTIONS):
        table = sections[name](options)
        print(f"\n## {name}\n\n{table}\n", flush=True)
        (OUTPUT / f"{name}.md").write_text(table + "\n", encoding="utf-8")
        if options.publishes:
            page = pack.ROOT / "docs/benchmark.md"
            before, marker, rest = page.read_text("utf-8").partition(f"<!-- {name} -->\n")
            after = rest[rest.index("<!-- end -->") :]
            page.write_text(f"{before}{marker}{table}\n{after}", encoding="utf-8")


def on_a_card(arguments: argparse.Namespace) -> None:
    from benchmark import on_card
    from benchmark.card_report import FAILED, Report
    from benchmark.common import OUTPUT, Options
    from comfyui_version import __version__ as comfyui

    # Every run that is set up collects garbage, which would otherwise walk through all that was imported.
    gc.freeze()
    report = Report(OUTPUT / f"{'_'.join(['card', *(arguments.only or ())])}.md", on_card.tidy)
    speed = on_card.flops_per_second()
    report.write(f"## FewStep, measured on {torch.cuda.get_device_name()}\n")
    report.write(f"{platform.system()}, torch {torch.__version__}, ComfyUI {comfyui}. Large matrix products run at")
    report.write(f"{speed / 1e12:.0f} TFLOP/s in {on_card.half_precision()}.")
    parts = on_card.parts_of_report(Options(arguments.quick, True, arguments.resume))
    chosen = {name: parts[name] for name in arguments.only or CARD_PARTS}
    report.run(chosen, speed, math.inf if arguments.only else CARD_SECONDS)
    print(f"\nDone in {time.monotonic() - report.started:.0f} s. Please paste {report.path} into an issue.")
    sys.exit(FAILED in report.text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="cuda checks and measures your card")
    parser.add_argument("--only", nargs="+", metavar="PART", help=f"of {SECTIONS}, or with cuda of {CARD_PARTS}")
    parser.add_argument("--quick", action="store_true", help="the main sections, on too few samples to read")
    parser.add_argument("--resume", action="store_true", help="keep the adapters and samples of an earlier run")
    parser.add_argument("--comfyui", type=Path)
    arguments = parser.parse_args()
    on_gpu = arguments.device == "cuda"
    known = (*CARD_PARTS, *SLOW_CARD_PARTS) if on_gpu else SECTIONS
    if unknown := [name for name in arguments.only or () if name not in known]:
        parser.error(f"--device {arguments.device} has no part {unknown[0]}. It has: {', '.join(known)}.")
    if on_gpu and not torch.cuda.is_available():
        parser.error(f"torch {torch.__version__} sees no GPU. Check the driver, and that torch is a CUDA build.")
    pack.start(arguments.comfyui, arguments.device)
    from benchmark.common import OUTPUT

    OUTPUT.mkdir(parents=True, exist_ok=True)
    (on_a_card if on_gpu else on_the_cpu)(arguments)


if __name__ == "__main__":
    main()
