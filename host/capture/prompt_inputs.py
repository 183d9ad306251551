"""Finds where a graph's prompt is typed: it is a text whose change alters what the sampler gets as positive."""

import copy
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from ...errors import FewStepError
from ...graph_file import Graph
from ..models.example import Example
from .choice import narrowed
from .graph import label, links, named, title
from .packs import input_type
from .storing import differs

NEVER_PROMPTS = re.compile("delimiter|expression|sigmas|regex|find|function")
BESIDE_THE_PROMPT = re.compile("system|negative|prefix|suffix|style|trigger|template", re.IGNORECASE)
CARRIERS = "switch|primitive|preview|show"


class Place(NamedTuple):
    node: str
    input: str

    def read(self, graph: Graph) -> str:
        return graph[self.node]["inputs"][self.input]

    def write(self, graph: Graph, text: str) -> None:
        graph[self.node]["inputs"][self.input] = text


def typed_place(graph: Graph, name: str) -> Place:
    """From `node.input`. A wire into that input is cut, so whatever wrote the prompt no longer runs."""
    node, _, socket = name.partition(".")
    keys = [key for key in named(graph, node) if socket in graph[key]["inputs"]]
    if len(keys) != 1:
        raise FewStepError(
            f"prompt_input: {name!r} is not one input of this graph. Give a node's id and its input, as in 6.text.",
            key="prompt_input",
        )
    if not isinstance(graph[keys[0]]["inputs"][socket], str):
        graph[keys[0]]["inputs"][socket] = ""
    return Place(keys[0], socket)


def probe(graph: Graph, own: Example, run: Callable[[Graph], Example], others: list[str]) -> dict[Place, set[str]]:
    """For each text in the graph, the sampler's conditionings that change when one of `others` replaces it."""
    effects, encoded, theirs = {}, set(), own.guider.original_conds
    for key, node in graph.items():
        for name, text in node["inputs"].items():
            is_text = isinstance(text, str) and str(input_type(node["class_type"], name)) == "STRING"
            if is_text and not NEVER_PROMPTS.search(name):
                changed = copy.deepcopy(graph)
                Place(key, name).write(changed, next(other for other in others if other != text))
                try:
                    conds = run(changed).guider.original_conds
                    found = {side for side in conds if differs(conds[side], theirs.get(side))}
                except FewStepError:
                    continue  # It is some other kind of text, such as a list of numbers.
                effects[Place(key, name)] = found
                if any(differs(*(_embeddings(each, side) for each in (conds, theirs))) for side in found):
                    encoded.add(Place(key, name))
    # A text may also act through a picture, as a segmenter's does through its mask.
    return {place: effects[place] for place in narrowed(effects, encoded.__contains__)}


def _embeddings(conds: dict[str, Any], side: str) -> list[Any]:
    return [(cond.get("cross_attn"), cond.get("pooled_output")) for cond in conds.get(side, ())]


def choose_prompt(graph: Graph, as_drawn: Graph, places: list[Place]) -> list[Place]:
    """The places that all get the prompt. `as_drawn` still has its switches, which show what a text is for."""

    def words(place: Place) -> str:
        return f"{title(graph, place.node)} {place.input}"

    best = narrowed(
        places,
        lambda place: place.read(graph).strip(),
        lambda place: not BESIDE_THE_PROMPT.search(words(place)),
        lambda place: _reaches_encoder(as_drawn, place.node, f"{CARRIERS}|concat"),
        lambda place: _reaches_encoder(as_drawn, place.node, CARRIERS),
    )
    # One node's several texts are for its several encoders, and a text that stands twice is one prompt.
    is_one_encoder = len({place.node for place in best}) == 1 and "clip" in links(graph, best[0].node)
    if not is_one_encoder and len({place.read(graph) for place in best}) > 1:
        titled = narrowed(best, lambda place: re.search("prompt|caption", words(place), re.IGNORECASE))
        if len(titled) > 1:
            listed = "".join(
                f"\n  {place.node}.{place.input}: {label(graph, place.node)}, {place.read(graph)[:60]!r}"
                for place in best
            )
            raise FewStepError(
                f"prompt_input: several texts make up the prompt. Name the one that training should vary:{listed}",
                key="prompt_input",
            )
        return titled
    return best


def _reaches_encoder(graph: Graph, key: str, through: str) -> bool:
    reached = [key]
    for each in reached:
        if each not in graph or "clip" in links(graph, each):
            return True
        if re.search(through, graph[each]["class_type"], re.IGNORECASE):
            readers = [other for other in graph if any(link[0] == each for link in links(graph, other).values())]
            reached += [other for other in readers if other not in reached]
    return False
