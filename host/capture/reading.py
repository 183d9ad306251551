"""From a saved graph or from keys to a graph that is safe and ready to run. Loads no weights."""

import copy
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...errors import FewStepError
from ...graph import (
    Graph,
    Link,
    add,
    feeding,
    in_order,
    is_link,
    label,
    links,
    output,
    settle_switches,
    title,
    upstream,
)
from ...graph_file import read_graph_and_workflow
from ..builtin import catalog
from . import pruning
from .choice import LATENTS, choose_sampler, guider_of, later_passes, narrowed, wired_teacher
from .input_images import picture_node
from .own_nodes import CALL
from .packs import forget_kept_models, output_types, packs_in
from .prompt_inputs import Place, typed_place
from .runner import Runner
from .shorthand import Builder, Source

MODEL_FILE = re.compile(r"\.(safetensors|sft|gguf|ckpt|pth?|bin)$", re.IGNORECASE)


@dataclass
class PreparedGraph:
    """A graph that is cut down to the teacher and validated, with what was found on the way."""

    build: Builder
    ends: dict[str, Link]
    """The model, the VAE and, where there is no sampler yet, the CLIP, as far as the graph has them."""
    sampler: str | None = None
    as_drawn: Graph = field(default_factory=dict)
    prompt_input: Place | None = None
    pictures: list[str] = field(default_factory=list)
    """Its Load Image nodes, first the one that a training picture goes into."""
    skipped: list[str] = field(default_factory=list)
    """The texts and file names of the nodes that `skip` took out."""
    notes: list[str] = field(default_factory=list)


def read_source(source: Source) -> PreparedGraph:
    forget_kept_models()
    runner = Runner(source.precision)
    if source.workflow is None:
        build = Builder({}, runner, source)
        reading = PreparedGraph(build, {"model": build.model(source.model or catalog.DEFAULT_MODEL)})
    else:
        reading = _read_workflow(Path(source.workflow).expanduser(), runner, source)
    build, graph, ends = reading.build, reading.build.graph, reading.ends
    # Given as keys, these take the place of the graph's whole branch.
    for kind, link in (("CLIP", source.text_encoder and build.clip()), ("VAE", source.vae and build.vae())):
        if link:
            ends[kind.lower()] = link
            build.rewire(kind, lambda _, link=link: link, set(graph))  # type: ignore[misc]
    for name, number in (("clip", 1), ("vae", 2)):
        loaders = (key for key in in_order(graph) if key in upstream(graph, [ends["model"][0]]))
        if loader := next((key for key in loaders if len(output_types(graph[key]["class_type"])) > 2), None):
            own = output_types(graph[loader]["class_type"])
            ends.setdefault(name, [loader, own.index(name.upper()) if name.upper() in list(map(str, own)) else number])
    wanted = [*ends.values(), *([[reading.sampler, 0]] if reading.sampler else [])]
    pruning.keep_only(graph, [link[0] for link in wanted])
    _require_sound(graph, runner, reading, wanted)
    return reading


def _read_workflow(path: Path, runner: Runner, source: Source) -> PreparedGraph:
    as_drawn, workflow = read_graph_and_workflow(path)
    runner.workflow = workflow or _outline(as_drawn)
    sampler = choose_sampler(as_drawn, source.sampler, path.name)
    graph, wired = copy.deepcopy(as_drawn), wired_teacher(as_drawn)
    notes = [
        f"{label(graph, key)} is a later pass. For an adapter of its own, train again with sampler: {key}."
        for key in (later_passes(graph, sampler) if sampler else ())
    ]
    place = typed_place(graph, source.prompt_input) if source.prompt_input else None
    if wired and sampler and source.sampler is None and "model" in graph[guider_of(graph, sampler)]["inputs"]:
        graph[guider_of(graph, sampler)]["inputs"]["model"] = wired["teacher"]
    # A temporary node reads these outputs, so that its wires are rerouted as other nodes are bypassed.
    given = {"model": wired.get("teacher"), "clip": wired.get("teacher_clip"), "vae": wired.get("teacher_vae")}
    if sampler:
        given = {"sampler": [sampler, 0], "vae": given["vae"] or _decoding_vae(graph, sampler)}
    holder = add(graph, CALL, **{name: link for name, link in given.items() if link})[0]
    ends = [holder, *filter(None, [sampler])]
    skipped = pruning.skip(graph, source.skip, ends)
    settle_switches(graph)
    pruning.keep_only(graph, ends)
    build = Builder(graph, runner, source)
    for key in list(graph):
        _adapt_node(build, key)
    notes += pruning.pass_over(graph, ends)
    found = graph.pop(holder)["inputs"]
    if sampler:
        guiding = links(graph, guider_of(graph, sampler))
        found["model"] = guiding.get("model") or next(iter(guiding.values()), found["sampler"])
        del found["sampler"]
    loads = [key for key in graph if graph[key]["class_type"] == "LoadImage"]
    first = narrowed(loads, lambda key: sampler and key in feeding(graph, sampler, LATENTS))[:1]
    if packs := packs_in(graph):
        notes.append(f"Custom nodes that run: {', '.join(packs)}.")
    place = place if place and place.node in graph else None
    return PreparedGraph(build, found, sampler, as_drawn, place, list(dict.fromkeys(first + loads)), skipped, notes)


def _outline(graph: Graph) -> dict[str, Any]:
    """Stands in for the editor's workflow, which an Export (API) lacks, so that a node can find itself in it."""
    nodes: list[dict[str, Any]] = []
    for key, node in graph.items():
        typed = [value for value in node["inputs"].values() if not is_link(value)]
        entry = {"id": int(key) if key.isdecimal() else key, "type": node["class_type"], "title": title(graph, key)}
        nodes.append(entry | {"inputs": [], "outputs": [], "properties": {}, "widgets_values": typed})
    return {"nodes": nodes, "links": []}


def _decoding_vae(graph: Graph, sampler: str) -> Link | None:
    """The VAE of the nearest decoder after the sampler, or else any that the sampler or its ancestors use."""
    before = upstream(graph, [sampler])
    after = [key for key in in_order(graph) if key not in before and sampler in upstream(graph, [key])]
    for key in [*(key for key in after if "decode" in graph[key]["class_type"].lower()), *sorted(before)]:
        for name, link in links(graph, key).items():
            is_audio = "audio" in graph[key]["class_type"].lower()
            if name in ("vae", "optional_vae") and not is_audio and sampler not in upstream(graph, [link[0]]):
                return link
    return None


def _adapt_node(build: Builder, key: str) -> None:
    """Sets a batch of one and this system's slashes, and opens a built-in model in the run's precision."""
    node = build.graph[key]
    # A node may hold its files in rows, as a list of LoRAs does.
    for inputs in [node["inputs"], *(row for row in node["inputs"].values() if isinstance(row, dict))]:
        for name, value in inputs.items():
            if isinstance(value, str) and MODEL_FILE.search(value):
                inputs[name] = value.replace("\\", "/").replace("/", os.sep)
            elif name == "batch_size":
                inputs[name] = 1
            elif name == "sage_attention":
                inputs[name] = "disabled"  # It has no gradient.
    if model := catalog.opened_by(node):
        build.graph[key] = build.graph.pop(build.model(model)[0])


def _require_sound(graph: Graph, runner: Runner, reading: PreparedGraph, wanted: list[Link]) -> None:
    """Everything that is wrong, in one message. The nodes that may not run are bypassed to validate the rest."""
    problems = pruning.forbidden(graph, reading.sampler)
    rest = copy.deepcopy(graph) if problems else graph
    for key, _ in problems:
        pruning.bypass(rest, key)
    roots = [output(link, 0) for link in wanted if link[0] in rest]
    found = runner.problems(rest, roots) if roots else []
    found = [each for each in found if not (problems and re.match("Required input|Return type mismatch", each[1]))]
    # The data can supply the first picture, so its file need not be here.
    first = next(iter(reading.pictures), "")
    if first in dict(found) and not is_link(graph[first]["inputs"].get("image")):
        graph[first] = picture_node("image")
        return _require_sound(graph, runner, reading, wanted)
    pruning.refuse(graph, problems + found + pruning.absent_loras(graph))
    if "vae" not in reading.ends:
        raise FewStepError("vae: the teacher has none, and its pictures need one. Name its VAE file.", key="vae")
