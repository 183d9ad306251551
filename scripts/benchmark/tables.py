"""Turns the studies' results into the tables and the picture of docs/benchmark.md."""

import re
from typing import Any

import torch
from fewstep.evaluation.pictures import comparison_picture
from pack import ROOT

from .common import rewrite, table
from .scoring import TEST_PROMPTS, Score
from .studies import SCORERS, SWEPT_RATES

Results = dict[str, Any]
MEASURES = ["KID", "Grey levels", "Contrast"]
PICTURE_COLUMNS, ZOOM = 7, 6


def _cells(*seeds: Score, keeps_picture: bool = True) -> list[str]:
    kids = " / ".join("{:.2f} ± {:.2f}".format(*score["kid"]) for score in seeds)
    greys = " / ".join(f"{score['grey']:.1f}" for score in seeds) if keeps_picture else ""
    cells = [kids, greys, " / ".join(f"{score['contrast']:+.1%}" for score in seeds)]
    if seeds[0]["obeyed"] is not None:
        cells.append(" / ".join(f"{score['obeyed']:.0%}" for score in seeds))
    return cells


def _cost(run: Results) -> list[str]:
    return [f"{run['end']['step']:,}", f"{run['end']['seconds'] / 60:.0f}"]


def _adapter_rows(prefix: str, results: Results) -> list[list[str]]:
    rows = []
    for method in ("shortcut", "flash"):
        names = (f"{prefix}_{method}", f"{prefix}_{method}_seed_1")
        runs = [results[name]["scores"] for name in names if name in results]
        for steps in runs[0] if runs else ():
            scores = [run[steps] for run in runs]
            rows.append([method.title(), steps, *_cells(*scores, keeps_picture=method != "flash")])
    return rows


def _rival_rows(teacher: Results) -> list[list[str]]:
    return [[f"Rival: {score['name']}", calls, *_cells(score)] for calls, score in teacher["rivals"].items()]


def headline(results: Results) -> str:
    rows = [["Teacher, at cfg 5", "40", *_cells(results["text_teacher"]["own"])]]
    rows.append(["Teacher, at cfg 1", "20", *_cells(results["text_unguided"])])
    rows += _rival_rows(results["text_teacher"]) + _adapter_rows("text", results)
    for steps, score in results.get("text_flash", {}).get("plain", {}).items():
        rows.append(["Flash, as a plain LoRA under `lcm`", steps, *_cells(score, keeps_picture=False)])
    return table(["Sampler", "Calls", *MEASURES, "Subject obeyed"], rows)


def baselines(results: Results) -> str:
    names = {"text_shortcut": "Shortcut", "text_flash": "Flash", "text_lcm": "LCM-LoRA", "text_dmd2": "DMD2"}
    rows = []
    for key in filter(results.__contains__, names):
        run, name = results[key], names[key]
        cost = [f"{run['rate']:g}" if "rate" in run else "Its own", *_cost(run)]
        rows.append([name, *cost, *_cells(run["scores"]["4"], keeps_picture=name == "Shortcut")])
    return table(["At 4 steps", "Rate", "Updates", "Minutes", *MEASURES, "Subject obeyed"], rows)


def rounds(results: Results) -> str:
    run = results["text_shortcut"]
    scores = {f"After {step} updates": score for step, score in run["rounds"].items()}
    scores[f"After {run['end']['step']} updates"] = run["scores"]["4"]
    scores["The same, on trained prompts"] = run["seen"]
    rows = [[name, *_cells(score)[:-1]] for name, score in scores.items()]
    return table(["Shortcut at 4 steps", *MEASURES], rows)


def slider(results: Results) -> str:
    scales = results["text_shortcut"]["slider"]
    rows = [[f"Guidance {scale}", *(f"{each['grey']:.1f}" for each in row.values())] for scale, row in scales.items()]
    return table(["Grey levels, by steps", *scales["3"]], rows)


def unguided(results: Results) -> str:
    return table(
        ["Sampler", "Calls", *MEASURES], _rival_rows(results["plain_teacher"]) + _adapter_rows("plain", results)
    )


def one_step(results: Results) -> str:
    run = results["plain_one_step"]
    rows = [[steps, *_cost(run), *_cells(score)] for steps, score in run["scores"].items()]
    return table(["Steps", "Updates", "Minutes", *MEASURES], rows)


def rates(results: Results) -> str:
    rows = [
        [
            f"`{model}`",
            *(f"{each['grey']:.1f} ± {each['grey_error']:.1f}" for each in results[f"rates_{model}"].values()),
        ]
        for model in SCORERS
        if f"rates_{model}" in results
    ]
    return table(["Teacher", "Its own rate", "With rounding noise", *(f"`lr: {rate:g}`" for rate in SWEPT_RATES)], rows)


def trigger(results: Results) -> str:
    return table(
        ["Pictures", "Show a car or truck"], [[name, f"{share:.0%}"] for name, share in results["trigger"].items()]
    )


def fashion(results: Results) -> str:
    def cell(name: str, score: Score | None) -> str:
        if not score:
            return ""
        aside = f"contrast {score['contrast']:+.1%}" if name.startswith("Flash") else f"{score['grey']:.1f}"
        return f"{score['kid'][0]:.1f} ({aside})"

    setups = results["fashion"]
    counts = list(next(iter(setups.values())))
    rows = [[name, *(cell(name, setup.get(count)) for count in counts)] for name, setup in setups.items()]
    return table(["Steps", *counts], rows)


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
    teacher, adapter = results["text_teacher"], results["text_shortcut"]["scores"]
    shown = {"Teacher\n40 calls": teacher["own"], "Best plain sampler\n8 calls": teacher["rivals"]["8"]}
    shown |= {f"Shortcut\n{calls} calls": adapter[calls] for calls in ("2", "4", "8")}
    small = {label: torch.tensor(score["shown"][:PICTURE_COLUMNS], dtype=torch.uint8) for label, score in shown.items()}
    rows = {label: list(row.repeat_interleave(ZOOM, 1).repeat_interleave(ZOOM, 2)) for label, row in small.items()}
    # Without their openings, the prompts fit their columns.
    prompts = [re.sub("^a (photo|picture) of ", "", prompt) for prompt in TEST_PROMPTS[:PICTURE_COLUMNS]]
    comparison_picture(rows, prompts).save(ROOT / "docs/images/comparison.png", optimize=True)


def publish(results: Results) -> None:
    for section in (
        headline,
        baselines,
        rounds,
        slider,
        unguided,
        one_step,
        rates,
        trigger,
        fashion,
        repair,
        fewer_steps,
    ):
        try:
            rewrite(section.__name__, section(results))
        except KeyError as missing:
            print(f"The table {section.__name__} waits for the study {missing}.")
    if results.keys() >= {"text_teacher", "text_shortcut"}:
        picture(results)
