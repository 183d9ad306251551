"""Adds to a graph what the keys ask for. That depends on the family, so the model may be loaded here."""

import re
from pathlib import Path

from ...errors import FewStepError
from ...graph import Graph, links, upstream
from ..models.families import Family, family_of
from .packs import load_nodes, output_types
from .reading import PreparedGraph
from .tasks import add_task, require_task_fits


def complete(reading: PreparedGraph) -> tuple[str, str, Family | None]:
    """Returns the sampler, the task, which says what pictures an item brings, and the family if it was needed."""
    build, ends, sampler = reading.build, reading.ends, reading.sampler
    graph, source, family = build.graph, build.source, None
    task = source.task or "text"
    if reading.pictures:
        task = "inpaint" if any([reading.pictures[0], 1] in links(graph, key).values() for key in graph) else "edit"
    if sampler is None or (task != "text" and not reading.pictures) or source.text_encoder:
        patcher = build.runner.value(graph, ends["model"])
        name = "" if sampler else Path(next(iter(build.runner.files), "")).name
        if re.search("(high|low).?noise", name, re.IGNORECASE):
            raise FewStepError(f"model: {name} is one expert of two, and only a graph has its steps. Give workflow.")
        family = family_of(patcher, name)
        if source.text_encoder:
            build.set_clip_type(ends["clip"], family, reading.as_drawn)
        if not reading.pictures:
            task = source.task or family.task
            require_task_fits(patcher.model, family, task)
        if sampler is None:
            build.require_encoders(ends, family, patcher.model.latent_format.latent_channels)
            latent = build.empty_latent(ends["model"], ends["vae"], family.resolution, family.resolution, family.frames)
            sampler = family.add_text_to_image(graph, ends["model"], ends["clip"], latent, source.negative_prompt or "")
            load_nodes({node["class_type"] for node in graph.values()})
        if task != "text" and not reading.pictures:
            add_task(build, sampler, patcher.model, family, task, ends["vae"])
    users = upstream(graph, [sampler])
    has_clip = build.rewire("CLIP", lambda clip: build.styled_clip(clip, ends["model"]), users)
    has_model = build.rewire("MODEL", build.styled_model, users)
    reached = {"clip_skip": has_clip, "text_encoder": has_clip, "loras": has_model, "shift": has_model}
    reached["loras"] &= has_clip or not build.styles_text()
    reached["control"] = not reading.pictures
    if key := next((key for key in reached if getattr(source, key) and not reached[key]), None):
        raise FewStepError(f"{key}: this graph has no wire for it to change. Set it in the graph instead.", key=key)
    if source.frames is not None:
        sized = [graph[key]["inputs"] for key in sorted(users) if is_sized(graph, key)]
        for inputs in (timed := [inputs for inputs in sized if "length" in inputs]):
            inputs["length"] = source.frames
        if source.frames > 1 and not timed:
            if not sized:
                raise FewStepError("frames: this graph's latent has no length to set. Remove the key.", key="frames")
            size = (sized[0]["width"], sized[0]["height"], source.frames)
            graph[sampler]["inputs"]["latent_image"] = build.empty_latent(ends["model"], ends["vae"], *size)
    return sampler, task, family


def is_sized(graph: Graph, key: str) -> bool:
    """Whether a node makes a latent, or sigmas, for a width and a height."""
    made = set(map(str, output_types(graph[key]["class_type"])))
    return {"width", "height"} <= graph[key]["inputs"].keys() and bool(made & {"LATENT", "SIGMAS", "*"})
