"""How many of ComfyUI's own templates train, with tiny weights in the place of their files."""

import gc
import logging
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

from comfy_server import Graph
from comfyui_version import __version__ as COMFYUI_VERSION
from fewstep.host.capture.choice import is_sampler
from fewstep.host.capture.packs import load_nodes, node_class

from .census_folder import graphs_in
from .census_loaders import standing_in
from .census_templates import PACKAGE, VERSION, Template, templates
from .census_trial import Outcome, installed_part, try_template
from .common import OUTPUT, Options, table

NEEDED_COMFYUI = (0, 33)
QUICK_TEMPLATES = 8
KINDS = {
    "trains": "Make a first update as they are",
    "cured": "Make one after following the message",
    "refused": "Refused",
    "not run": "Could not be run whole with stand-ins",
    "misread": "Misread",
}


def _outcomes(known: list[Template]) -> dict[str, Outcome]:
    outcomes = {}
    # Each run collects garbage, which would otherwise walk through all that was imported.
    gc.freeze()
    logging.disable(logging.CRITICAL)
    try:
        with tempfile.TemporaryDirectory() as root, standing_in(Path(root)):
            for name, _, graph in known:
                outcomes[name] = try_template(graph, Path(root))
                print(name, *outcomes[name], flush=True)
    finally:
        logging.disable(logging.NOTSET)
    return outcomes


def _reason(outcome: Outcome) -> str:
    if outcome.kind == "cured":
        return f"Trains with {outcome.detail}"
    return f"{KINDS[outcome.kind]}: `{outcome.detail.splitlines()[0].split('. ')[0][:200]}`"


def _summary(known: list[Template], has_usage: bool) -> list[str]:
    outcomes, usage = _outcomes(known), sum(each.usage for each in known)
    shares, rest = [], defaultdict(list)
    for kind, words in KINDS.items():
        own = [each for each in known if outcomes[each.name].kind == kind]
        used = sum(each.usage for each in own)
        shares.append((words, len(own), f"{len(own) / len(known):.1%}", f"{used / usage:.1%}"))
        for each in own if kind != "trains" else ():
            rest[_reason(outcomes[each.name])].append(each.name)
    trained = [outcome for outcome in outcomes.values() if outcome.kind == "trains"]
    models = ", ".join(f"{model} {count}" for model, count in Counter(each.model for each in trained).most_common())
    noisy, columns = sum(not each.keeps_seeds for each in trained), 4 if has_usage else 3
    return [
        table(("", "Graphs", "By count", "By usage")[:columns], [row[:columns] for row in shares]),
        f"Those that train, by ComfyUI's name for the model: {models}. {noisy} of them have a sampler that adds "
        "noise, and the plan says that a seed will draw another picture.",
        table(("The rest", "Why"), ((", ".join(names), reason) for reason, names in rest.items())),
    ]


def _has_its_samplers(graph: Graph) -> bool:
    """Whether all that ComfyUI lacks comes after them, as a pack's save node does."""
    samplers = {key for key in graph if graph[key].get("class_type") and is_sampler(graph, key)}
    return bool(samplers) and samplers <= installed_part(graph).keys()


def census(options: Options) -> str:
    if tuple(map(int, COMFYUI_VERSION.split(".")[:2])) < NEEDED_COMFYUI:
        raise SystemExit("The census needs the models of ComfyUI v0.33.0. Name such a ComfyUI with --comfyui.")
    every, count = templates(OUTPUT / "census"), QUICK_TEMPLATES if options.quick else None
    names = {each.name for each in every}
    others = [each for each in graphs_in(options.graphs) if each.name not in names] if options.graphs else []
    # The front end gives no class to a node that its ComfyUI lacks.
    kinds = {node.get("class_type") for each in every + others for node in each.graph.values()}
    load_nodes({*filter(None, kinds), "ComfyMathExpression"})
    known = [each for each in every if all(node_class(node.get("class_type", "")) for node in each.graph.values())]
    parts = [
        f"`{PACKAGE}` {VERSION} has {len(every)} such templates. ComfyUI v{COMFYUI_VERSION} has the nodes of "
        f"{len(known)}.",
        *_summary(known[:count], has_usage=True),
    ]
    if runnable := [each for each in others if _has_its_samplers(each.graph)]:
        parts.append(f"Of {len(others)} further graphs, {len(runnable)} need no other node before their samplers.")
        parts += _summary(runnable[:count], has_usage=False)
    return "\n\n".join(parts)


SECTIONS = {"census": census}
