"""How many of ComfyUI's own templates train, with tiny weights in the place of their files."""

import gc
import logging
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

from comfyui_version import __version__ as COMFYUI_VERSION
from fewstep.host.capture.packs import load_nodes, node_class

from .census_loaders import standing_in
from .census_templates import PACKAGE, VERSION, Template, templates
from .census_trial import Outcome, try_template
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


def census(options: Options) -> str:
    if tuple(map(int, COMFYUI_VERSION.split(".")[:2])) < NEEDED_COMFYUI:
        raise SystemExit("The census needs the models of ComfyUI v0.33.0. Name such a ComfyUI with --comfyui.")
    every = templates(OUTPUT / "census")
    # The front end gives no class to a node that its ComfyUI lacks.
    load_nodes({node["class_type"] for each in every for node in each.graph.values() if node.get("class_type")})
    load_nodes({"ComfyMathExpression"})
    known = [each for each in every if all(node_class(node.get("class_type", "")) for node in each.graph.values())]
    heading = f"`{PACKAGE}` {VERSION} has {len(every)} such templates. ComfyUI v{COMFYUI_VERSION} has the nodes of"
    heading += f" {len(known)}."
    known = known[: QUICK_TEMPLATES if options.quick else None]
    outcomes, usage = _outcomes(known), sum(each.usage for each in known)
    shares, rest = [], defaultdict(list)
    for kind, words in KINDS.items():
        own = [each for each in known if outcomes[each.name].kind == kind]
        used = sum(each.usage for each in own)
        shares.append((words, len(own), f"{len(own) / len(known):.1%}", f"{used / usage:.1%}"))
        for each in own if kind != "trains" else ():
            rest[_reason(outcomes[each.name])].append(each.name)
    models = Counter(outcomes[each.name].model for each in known if outcomes[each.name].kind == "trains")
    trained = ", ".join(f"{model} {count}" for model, count in models.most_common())
    parts = (
        heading,
        table(("", "Templates", "By count", "By usage"), shares),
        f"Those that train, by ComfyUI's name for the model: {trained}.",
        table(("The rest", "Why"), ((", ".join(names), reason) for reason, names in rest.items())),
    )
    return "\n\n".join(parts)


SECTIONS = {"census": census}
