"""The quality benchmark. It trains and scores every study, then rewrites those tables of docs/benchmark.md."""

import argparse
import json
import os
import time
import traceback
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import pack
import torch

RESULTS = pack.ROOT / "runs/bench/results"


def run_study(name: str, quick: bool, resumes: bool) -> bool:
    from benchmark.studies import STUDIES, Study

    started = time.monotonic()
    try:
        result = STUDIES[name](Study(name, quick, resumes))
    except Exception:
        print(f"{name} failed.\n{traceback.format_exc()}", flush=True)
        return False
    if not quick:
        (RESULTS / f"{name}.json").write_text(json.dumps(result))
    print(f"{name} took {time.monotonic() - started:.0f} s.", flush=True)
    return True


def start(comfyui: Path | None, device: str) -> None:
    os.environ["TQDM_DISABLE"] = "1"
    torch.set_num_threads(1)
    pack.start(comfyui, device)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda", help="one CPU core takes about five hours")
    parser.add_argument("--jobs", type=int, default=8, help="studies at a time; these small models leave a card idle")
    parser.add_argument("--only", nargs="+", metavar="STUDY")
    parser.add_argument("--quick", action="store_true", help="checks that the studies run, and keeps no result")
    parser.add_argument(
        "--resume", action="store_true", help="skips the studies that have a result, and goes on with the others"
    )
    parser.add_argument("--comfyui", type=Path)
    arguments = parser.parse_args()
    start(arguments.comfyui, arguments.device)
    from benchmark.studies import STUDIES
    from benchmark.tables import publish

    if unknown := set(arguments.only or ()) - STUDIES.keys():
        parser.error(f"There is no study {min(unknown)}. There are: {', '.join(STUDIES)}.")
    RESULTS.mkdir(parents=True, exist_ok=True)
    done = {path.stem for path in RESULTS.glob("*.json")} if arguments.resume else set()
    names = [name for name in arguments.only or STUDIES if name not in done]
    with ProcessPoolExecutor(
        arguments.jobs, get_context("spawn"), start, (arguments.comfyui, arguments.device)
    ) as pool:
        if not all(list(pool.map(partial(run_study, quick=arguments.quick, resumes=arguments.resume), names))):
            raise SystemExit(1)
    results = {path.stem: json.loads(path.read_text()) for path in RESULTS.glob("*.json")}
    if not arguments.quick:
        publish(results)


if __name__ == "__main__":
    main()
