"""Turns the studies' results into the tables and the picture of docs/benchmark.md."""

from typing import Any

import torch
from fewstep.evaluation.pictures import comparison_picture, steps_label
from pack import ROOT

from .common import rewrite, table
from .scoring import Score
from .studies import RIVALS

Results = dict[str, Any]
MEASURES = ["KID", "Grey levels", "Contrast"]


def _cells(*seeds: Score, keeps_picture: bool = True) -> list[str]:
    kids = " / ".join("{:.2f} ± {:.2f}".format(*score["kid"]) for score in seeds)
    greys = " / ".join(f"{score['grey']:.1f}" for score in seeds) if keeps_picture else ""
    return [kids, greys, " / ".join(f"{score['contrast']:+.1%}" for score in seeds)]


def _rows(name: str, *seeds: Results | None, keeps_picture: bool = True) -> list[list[str]]:
    runs = [run["scores"] for run in seeds if run]
    return [
        [name, steps, *_cells(*filter(None, (run.get(steps) for run in runs)), keeps_picture=keeps_picture)]
        for steps in (runs[0] if runs else ())
    ]


def headline(results: Results) -> str:
    teacher = results["teacher"]["scores"]
    rows = [["Teacher: ipndm, beta", "24", *_cells(teacher["24"])]]
    rows += [[f"Rival: {solver}", str(calls), *_cells(teacher[str(calls)])] for calls, solver in RIVALS.items()]
    rows += _rows("Shortcut", results["cifar10_shortcut"], results.get("shortcut_seed_1"))
    rows += _rows("Shortcut, `for_steps: 1`", results.get("one_step"))
    rows += _rows("Shortcut, `for_steps: [2, 4]`", results.get("two_steps"))
    rows += _rows("Flash", results["cifar10_flash"], results.get("flash_seed_1"), keeps_picture=False)
    rows.append(["Flash in the stock nodes", "4", *_cells(results["cifar10_flash"]["stock"], keeps_picture=False)])
    return table(["Sampler", "Calls", *MEASURES], rows)


def rates(results: Results) -> str:
    starts = {"0.0001": ["rate_low"], "0.0003, the default": ["short_seed_0", "short_seed_1"], "0.01": ["rate_high"]}
    runs = {first: [results[name] for name in names] for first, names in starts.items()}
    rows = [
        [first, " / ".join(f"{run['rate']:.2g}" for run in own), *_cells(*(run["scores"]["4"] for run in own))]
        for first, own in runs.items()
    ]
    return table(["First rate", "Rate found", *MEASURES], rows)


def fashion(results: Results) -> str:
    slider = results["slider"]
    setups = {"Teacher, Euler with CFG": slider["euler"]}
    setups |= {f"Shortcut, guidance {scale}": scores for scale, scores in slider["slider"].items()}
    setups |= {f"`{name}`": results[name]["scores"] for name in ("demo_shortcut", "demo_flash")}

    def cell(name: str, score: Score | None) -> str:
        if not score:
            return ""
        return f"{score['kid'][0]:.1f}" + ("" if "flash" in name.lower() else f" ({score['grey']:.1f})")

    counts = list(slider["euler"])
    return table(
        ["Steps", *counts], [[name, *(cell(name, setup.get(n)) for n in counts)] for name, setup in setups.items()]
    )


def repair(results: Results) -> str:
    names = {"lcm": "The base model's LCM-LoRA"}
    for method in ("shortcut", "flash"):
        names |= {f"{method} fresh": method.title(), f"{method} repaired": f"{method.title()}, with it as `init`"}
    rows = [[name, *_cells(results["repair"][key], keeps_picture="shortcut" in key)] for key, name in names.items()]
    return table(["At 4 steps", *MEASURES], rows)


def fewer_steps(results: Results) -> str:
    rows = [[*key.capitalize().split(), *_cells(score)] for key, score in results["fewer_steps"].items()]
    return table(["Sampler", "Steps", *MEASURES], rows)


def picture(results: Results) -> None:
    teacher = results["teacher"]["scores"]
    shown = {steps_label("Teacher", 24): teacher["24"], steps_label("Best solver", 4): teacher["4"]}
    for method in ("Shortcut", "Flash"):
        shown |= {steps_label(method, n): results[f"cifar10_{method.lower()}"]["scores"][str(n)] for n in (4, 8)}
    small = {label: torch.tensor(score["shown"], dtype=torch.uint8) for label, score in shown.items()}
    rows = {label: list(row.repeat_interleave(4, 1).repeat_interleave(4, 2)) for label, row in small.items()}
    comparison_picture(rows, [""] * len(teacher["24"]["shown"])).save(
        ROOT / "docs/images/comparison.png", optimize=True
    )


def publish(results: Results) -> None:
    for section in (headline, rates, fashion, repair, fewer_steps):
        try:
            rewrite(section.__name__, section(results))
        except KeyError as missing:
            print(f"The table {section.__name__} waits for the study {missing}.")
    if results.keys() >= {"teacher", "cifar10_shortcut", "cifar10_flash"}:
        picture(results)
