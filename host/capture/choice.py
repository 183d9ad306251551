"""Chooses a graph's sampler from its wiring alone, so that no node need be loaded."""

import copy
import re
from collections.abc import Callable, Iterable
from pathlib import PureWindowsPath
from typing import TypeVar

from ...errors import FewStepError
from ...graph import Graph, Link, digest, feeding, label, links, named, settle_switches, upstream

T = TypeVar("T")
TRAIN_NODE = "FewStepTrain"
LOADER_NODES = {"shortcut": "FewStepShortcutPatch", "flash": "FewStepFlashLoader"}
LATENTS = {"latent_image", "latent", "samples", "latent_video", "image_embeds"}
BUNDLES = {"pipe", "basic_pipe", "context", "sdxl_tuple"}
# Two samplers are one teacher if these inputs are equal.
TEACHER_INPUTS = ("guider", "model", "positive", "negative", "cfg", *BUNDLES)


def narrowed(items: Iterable[T], *filters: Callable[[T], object]) -> list[T]:
    """Applies each filter in turn, but skips one that would leave nothing."""
    left = list(items)
    for keeps in filters:
        left = [item for item in left if keeps(item)] or left
    return left


def is_sampler(graph: Graph, key: str) -> bool:
    wired, is_named_so = links(graph, key).keys(), re.search("(?i)sampler(?!.*provider)", graph[key]["class_type"])
    has_model = bool(wired & {"model", "guider"})
    if is_named_so:
        return bool(wired & BUNDLES or (has_model and wired & LATENTS))
    return has_model and "latent_image" in wired


def guider_of(graph: Graph, sampler: str) -> str:
    """The node that takes the sampler's model and prompts."""
    return links(graph, sampler).get("guider", [sampler])[0]


def wired_teacher(graph: Graph) -> dict[str, Link]:
    """The wired inputs of the graph's FewStep Train node, if its `teacher` is one of them."""
    sockets = (links(graph, key) for key in graph if graph[key]["class_type"] == TRAIN_NODE)
    return next((wired for wired in sockets if "teacher" in wired), {})


def choose_sampler(graph: Graph, wanted: str | None = None, file_name: str = "") -> str | None:
    """The first pass of what the graph saves. None if a train node is wired, and no sampler takes its teacher."""
    graph = copy.deepcopy(graph)
    settle_switches(graph)
    samplers = [key for key in graph if is_sampler(graph, key)]
    if wanted is not None:
        if len(found := narrowed(named(graph, wanted), samplers.__contains__)) == 1:
            return found[0]
        raise _choose_among(graph, samplers, f"{wanted!r} names {len(found) or 'no'} nodes of the graph")
    if wired := wired_teacher(graph):
        samplers = [key for key in samplers if _takes(graph, key, wired["teacher"][0])]
        if not samplers:
            return None
    if not samplers:
        raise FewStepError("workflow: it has no sampler. If one of its nodes samples, name that with sampler.")
    savers = [key for key in graph if re.search("save|combine", graph[key]["class_type"], re.IGNORECASE)]
    saved = upstream(graph, narrowed(savers, lambda key: _wrote(graph, key, file_name)))
    read = {link[0] for key in graph for link in links(graph, key).values()}
    samplers = narrowed(samplers, saved.__contains__, read.__contains__, lambda key: _reads_text(graph, key))
    firsts = [key for key in samplers if not any(_goes_on_from(graph, key, other) for other in samplers)]
    if len({_teacher_digest(graph, key) for key in firsts}) > 1:
        raise _choose_among(graph, firsts, "the graph has several samplers, and an adapter has one teacher")
    return firsts[0]


def later_passes(graph: Graph, sampler: str) -> list[str]:
    return [key for key in graph if is_sampler(graph, key) and sampler in feeding(graph, key, LATENTS)]


def _goes_on_from(graph: Graph, sampler: str, earlier: str) -> bool:
    """Whether `sampler` is a later pass of `earlier`. Another model's edit or video of its picture is not."""
    before = upstream(graph, [sampler]) - {sampler}
    if earlier not in before:
        return False
    is_decoded = earlier in upstream(graph, [key for key in before if "decode" in graph[key]["class_type"].lower()])
    models = (feeding(graph, guider_of(graph, key), {"model", *BUNDLES}) for key in (sampler, earlier))
    own, theirs = ({repr(graph[key]["inputs"]) for key in keys if not links(graph, key)} for keys in models)
    settings = [graph[key]["inputs"] for key in (sampler, *links(graph, sampler).get("sigmas", [])[:1])]
    is_partial = any(inputs.get("denoise", 1) != 1 or inputs.get("start_at_step") for inputs in settings)
    return bool(own & theirs) or is_partial or not is_decoded


def _teacher_digest(graph: Graph, sampler: str) -> str:
    """Equal for samplers that differ only in what training varies: the prompt, the pictures and the seed."""
    negatives = (link[0] for key in graph for name, link in links(graph, key).items() if name == "negative")
    fixed = upstream(graph, [key for key in negatives if "clip" in links(graph, key)])

    def ignored(key: str, name: str) -> bool:
        is_prompt = name in ("text", "prompt") and key not in fixed and "model" not in graph[key]["inputs"]
        return name not in TEACHER_INPUTS if key == sampler else is_prompt or graph[key]["class_type"] == "LoadImage"

    return digest(graph, sampler, ignored, {})


def _takes(graph: Graph, sampler: str, teacher: str) -> bool:
    """Whether it samples that model, and not with a FewStep adapter."""
    models = feeding(graph, guider_of(graph, sampler), {"model", *BUNDLES})
    adapters = (*LOADER_NODES.values(), TRAIN_NODE)
    return teacher in models and not any(graph[key]["class_type"] in adapters for key in upstream(graph, [sampler]))


def _wrote(graph: Graph, saver: str, file_name: str) -> bool:
    prefix = graph[saver]["inputs"].get("filename_prefix")
    return isinstance(prefix, str) and bool(re.match(rf"{re.escape(PureWindowsPath(prefix).name)}_\d+", file_name))


def _reads_text(graph: Graph, sampler: str) -> bool:
    """A sampler that reads no prompt usually prepares a picture, such as a depth map, for one that does."""
    return any("clip" in links(graph, key) for key in upstream(graph, [sampler]))


def _choose_among(graph: Graph, samplers: list[str], reason: str) -> FewStepError:
    listed = "".join(f"\n  {label(graph, key)}" for key in samplers[:20])
    return FewStepError(f"sampler: {reason}. Set sampler to the id of one of these:{listed}", key="sampler")
