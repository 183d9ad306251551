"""Finds where a graph's prompt is typed: it is a text whose change alters what the sampler gets as positive."""

import copy
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import nodes as stock

from ...errors import FewStepError
from ...graph import Graph, feeding, label, links, named, title
from ...prompt_text import is_only_tags
from ..models.example import Example
from .choice import narrowed
from .packs import input_type
from .storing import differs

NEVER_PROMPTS = re.compile("delimiter|expression|sigmas|regex|find|function")
BESIDE_THE_PROMPT = re.compile("system|negative|prefix|suffix|style|trigger|template", re.IGNORECASE)
CARRIERS = "switch|primitive|preview|show"


class Place(NamedTuple):
    """One text input of one node."""

    node: str
    input: str

    def __str__(self) -> str:
        return f"{self.node}.{self.input}"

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
    """For each text in the graph, the sampler's conditionings that change when one of `others` replaces it.

    "unreadable" stands for a text on which the graph then fails, such as a list of numbers.
    """
    effects, encoded, theirs = {}, set(), own.guider.original_conds
    for place in _text_inputs(graph):
        if isinstance(text := place.read(graph), str):
            changed = copy.deepcopy(graph)
            place.write(changed, next(other for other in others if other != text))
            try:
                conds = run(changed).guider.original_conds
            except FewStepError:
                effects[place] = {"unreadable"}
                continue
            effects[place] = {side for side in conds if differs(conds[side], theirs.get(side))}
            if any(differs(_embeddings(conds, side), _embeddings(theirs, side)) for side in effects[place]):
                encoded.add(place)
    # A text may also act through a picture, as a segmenter's does through its mask.
    kept = narrowed(effects, encoded.__contains__)
    return {place: sides for place, sides in effects.items() if place in kept or "unreadable" in sides}


def _text_inputs(graph: Graph) -> list[Place]:
    """The inputs that could hold a prompt, typed or wired."""
    places = (Place(key, name) for key, node in graph.items() for name in node["inputs"])
    texts = (place for place in places if str(input_type(graph[place.node]["class_type"], place.input)) == "STRING")
    return [place for place in texts if not NEVER_PROMPTS.search(place.input)]


def require_steady_prompt(graph: Graph, own: Example, run: Callable[[Graph], Example]) -> None:
    """Refuses a node that gives another prompt each time, since `probe` would take every text for the prompt."""
    wired = [place for place in _encoder_inputs(graph) if place.input in links(graph, place.node)]
    if wired and differs(*(_embeddings(each.guider.original_conds, "positive") for each in (run(graph), own))):
        raise _not_variable(graph, wired, "gives another prompt each time it runs")


def require_readable_prompt(graph: Graph, effects: dict[Place, set[str]]) -> None:
    """Refuses a graph whose subject comes from a node that failed on other words."""
    if any("positive" in sides and not is_only_tags(place.read(graph)) for place, sides in effects.items()):
        return
    failed = [place for place, sides in effects.items() if "unreadable" in sides]
    blocked = [
        place
        for place in _encoder_inputs(graph)
        if any(each == place or each.node in feeding(graph, place.node, [place.input]) for each in failed)
    ]
    if blocked:
        raise _not_variable(graph, blocked, "fails on other words than its own")


def _encoder_inputs(graph: Graph) -> list[Place]:
    return [place for place in _text_inputs(graph) if "clip" in links(graph, place.node)]


def _not_variable(graph: Graph, wired: list[Place], reason: str) -> FewStepError:
    writers = [links(graph, place.node).get(place.input, [place.node])[0] for place in wired]
    listed = "".join(f"\n  {place}: from {label(graph, key)}" for place, key in zip(wired, writers, strict=True))
    return FewStepError(
        f"prompt_input: the node that writes the prompt {reason}. To train without it, name the input that it "
        f"feeds:{listed}",
        key="prompt_input",
        node=writers[0],
    )


def _embeddings(conds: dict[str, Any], side: str) -> list[Any]:
    return [(cond.get("cross_attn"), cond.get("pooled_output")) for cond in conds.get(side, ())]


def choose_prompt(graph: Graph, as_drawn: Graph, places: list[Place]) -> list[Place]:
    """The places that all get the prompt. `as_drawn` still has its switches, which show what a text is for."""

    def words(place: Place) -> str:
        """Only a title that the user typed tells anything: the stock encoder's own has "Prompt" in it."""
        name = title(graph, place.node)
        is_stock = name == stock.NODE_DISPLAY_NAME_MAPPINGS.get(graph[place.node]["class_type"])
        return place.input if is_stock else f"{name} {place.input}"

    best = narrowed(
        places,
        lambda place: place.read(graph).strip(),
        lambda place: not is_only_tags(place.read(graph)),
        lambda place: not BESIDE_THE_PROMPT.search(words(place)),
        lambda place: _reaches_encoder(as_drawn, place.node, f"{CARRIERS}|concat"),
        lambda place: _reaches_encoder(as_drawn, place.node, CARRIERS),
    )
    # An encoder node may have a box for each of its models, and several boxes may hold the same text.
    is_one_encoder = len({place.node for place in best}) == 1 and "clip" in links(graph, best[0].node)
    if not is_one_encoder and len({place.read(graph) for place in best}) > 1:
        titled = narrowed(best, lambda place: re.search("prompt|caption|subject", words(place), re.IGNORECASE))
        if len(titled) > 1:
            listed = "".join(f"\n  {place}: {label(graph, place.node)}, {place.read(graph)[:60]!r}" for place in best)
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
