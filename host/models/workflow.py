"""Finds the pipeline that made a picture: its teacher, and how that was sampled."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from PIL.PngImagePlugin import PngImageFile

from ...errors import FewStepError
from .families import Family
from .graph import Graph, Node, SourceReader
from .loading import ModelFiles
from .prompts import EDIT_NODES, PROMPT_START, system_prefix
from .teacher import Source, Teacher, main_files

MAX_WORKFLOW_BYTES = 16 * 1024 * 1024
TRAIN_NODE = "FewStepTrain"
SOCKETS = ("teacher", "teacher_clip", "teacher_vae")
SAMPLERS = ("KSampler", "KSamplerAdvanced", "SamplerCustom", "SamplerCustomAdvanced")
GUIDERS = ("BasicGuider", "CFGGuider")
# The inputs that hold each text node's prompt.
TEXT_NODES = {
    "CLIPTextEncode": ("text",),
    "CLIPTextEncodeFlux": ("t5xxl", "clip_l"),
    "CLIPTextEncodeLumina2": ("user_prompt",),
    **dict.fromkeys(EDIT_NODES, ("prompt",)),
}
FLUX_GUIDANCE = 3.5


@dataclass(frozen=True)
class Workflow:
    """All but the teacher is unknown where no sampler was read."""

    teacher: Teacher
    sampler: str = ""
    cfg: float | None = None
    embedded_guidance: float = FLUX_GUIDANCE
    negative_prompt: str = ""
    size: tuple[int, int] | None = None
    frames: int | None = None
    system_prompt: str | None = None
    edits: bool = False
    edit_node: str | None = None

    def family(self, for_training: bool) -> Family:
        """The model's family, with this workflow's habits as its defaults."""
        family = self.teacher.peek_family(for_training)
        if self.cfg is None:
            return family
        if family.embeds_guidance and self.cfg != 1:
            raise FewStepError(
                f"{self.sampler} uses cfg {self.cfg:g} on {family.name}, whose teacher is guided by FluxGuidance "
                "alone. Use a picture that was made at cfg 1."
            )
        usual = self.embedded_guidance if family.embeds_guidance else self.cfg
        low, high = family.guidance if usual > 1 and family.usual_guidance > 1 else (usual, usual)
        defaults: dict[str, Any] = {"task": "edit" if self.edits else "text"}
        defaults |= {"frames": self.frames} if self.frames else {}
        return replace(
            family,
            usual_guidance=usual,
            guidance=(min(low, usual), max(high, usual)),
            system_prompt=self.system_prompt if family.system_prompt else None,
            edit_node=self.edit_node,
            defaults=family.defaults | defaults,
        )


def open_workflow(
    model: str | None, workflow: str | None, text_encoders: tuple[str, ...], vae: str | None, from_scratch: bool = False
) -> Workflow:
    """From the keys that a config and the commands share."""
    if workflow is None:
        return Workflow(Teacher.of(ModelFiles.find(model or "demo", text_encoders, vae, from_scratch)))
    return read_workflow(_read_graph(Path(workflow).expanduser()), ModelFiles.beside(text_encoders, vae))


def read_workflow(graph: Graph, beside: ModelFiles) -> Workflow:
    """`beside` holds any text encoder and VAE files that are to take the place of the graph's."""
    nodes, reader = [Node(graph, key) for key in graph], SourceReader()

    def teacher(model: Source, clip: tuple[Node, str] | None, vae: tuple[Node, str] | None) -> Teacher:
        own = main_files(model)
        return Teacher(
            model,
            beside if beside.text_encoders else reader.read(*clip, is_clip=True) if clip else own,
            beside if beside.vae else reader.read(*vae) if vae else own,
        )

    for node in nodes:
        if node.kind == TRAIN_NODE and node.is_linked("teacher"):
            clip, vae = ((node, name) if node.is_linked(name) else None for name in SOCKETS[1:])
            return Workflow(teacher(reader.read(node, "teacher"), clip, vae))

    sampler = _first_pass(nodes)
    guider = _guider(sampler)
    chain = _conditioning(guider, "conditioning" if guider.kind == "BasicGuider" else "positive")
    text, latent = chain[-1], sampler.upstream("latent_image")
    decoder = next((node for node in nodes if node.kind.startswith("VAEDecode")), None)
    cfg = 1.0 if guider.kind == "BasicGuider" else guider.number("cfg")
    if not 1 <= cfg <= 30:
        raise guider.refusal(f"has cfg {cfg:g}, and a teacher's must be from 1 to 30.")
    is_typed = all(name in latent.inputs for name in ("width", "height")) and not _is_measured(latent)
    return Workflow(
        teacher(reader.read(guider, "model"), (text, "clip"), (decoder, "vae") if decoder else None),
        sampler=guider.label,
        cfg=cfg,
        embedded_guidance=next((node.number("guidance") for node in chain if "guidance" in node.inputs), FLUX_GUIDANCE),
        negative_prompt=_negative_prompt(guider, text) if cfg > 1 else "",
        size=(int(latent.number("width")), int(latent.number("height"))) if is_typed else None,
        frames=int(latent.number("length")) if "length" in latent.inputs else None,
        system_prompt=_system_prompt(text),
        edits=any(node.kind == "ReferenceLatent" or node.kind in EDIT_NODES for node in chain),
        edit_node=text.kind if text.kind in EDIT_NODES else None,
    )


def _read_graph(path: Path) -> Graph:
    if not path.is_file():
        raise FewStepError(f"workflow: there is no file at {path.resolve()}.")
    cure = "Use a PNG as ComfyUI saved it, or the file from its menu's Export (API)."
    try:
        if path.suffix.lower() == ".png":
            with PngImageFile(path) as picture:
                saved = picture.info.get("prompt", "{}")
        elif path.stat().st_size > MAX_WORKFLOW_BYTES:
            raise FewStepError(f"workflow: {path.name} is over the limit of {MAX_WORKFLOW_BYTES >> 20} MB.")
        else:
            saved = path.read_bytes()
        graph = json.loads(saved)
    except (OSError, SyntaxError, ValueError, RecursionError) as error:
        raise FewStepError(f"workflow: {path.name} cannot be read ({error}). {cure}") from error
    if not (isinstance(graph, dict) and graph and all(map(_is_node, graph.values()))):
        raise FewStepError(f"workflow: {path.name} holds no graph that ComfyUI ran. {cure}")
    return graph


def _is_node(entry: Any) -> bool:
    return (
        isinstance(entry, dict) and isinstance(entry.get("class_type"), str) and isinstance(entry.get("inputs"), dict)
    )


def _guider(sampler: Node) -> Node:
    """The node that holds a sampler's model, prompts and cfg."""
    if "guider" not in sampler.inputs:
        return sampler
    if (guider := sampler.upstream("guider")).kind not in GUIDERS:
        raise guider.refusal(f"guides in a way that a teacher cannot. Use {' or '.join(GUIDERS)}.")
    return guider


def _first_pass(nodes: list[Node]) -> Node:
    """Later passes, such as a high-resolution fix, must use the same model, and add nothing to the teacher."""
    samplers = [node for node in nodes if node.kind in SAMPLERS]
    if not samplers:
        others = [node.label for node in nodes if "sampler" in node.kind.lower() and "model" in node.inputs]
        found = f"samples with {others[0]}" if others else "has no sampler"
        raise FewStepError(f"workflow: it {found}. Use one that was made with {', '.join(SAMPLERS)}.")
    for other in samplers[1:]:
        if _guider(other).upstream("model").key != _guider(samplers[0]).upstream("model").key:
            raise other.refusal(f"samples another model than {samplers[0].label}. An adapter has one teacher.")
    return min(samplers, key=lambda node: "width" not in node.upstream("latent_image").inputs or _is_resized(node))


def _is_resized(sampler: Node) -> bool:
    return "samples" in sampler.upstream("latent_image").inputs


def _is_measured(latent: Node) -> bool:
    """Whether its size is computed, as from a picture that is being edited."""
    return latent.is_linked("width") and not latent.upstream("width").kind.startswith("Primitive")


def _conditioning(node: Node, socket: str) -> list[Node]:
    """The nodes from an input back to its text node."""
    node = node.upstream(socket)
    if node.kind in TEXT_NODES:
        return [node]
    if node.kind in ("FluxGuidance", "ReferenceLatent"):
        return [node, *_conditioning(node, "conditioning")]
    raise node.refusal(
        "changes the prompt in a way that `workflow` cannot follow. Use a picture that was made without it, "
        "or name the files with `model`, and any ControlNet with `task` and `control`."
    )


def _negative_prompt(guider: Node, positive: Node) -> str:
    node = _conditioning(guider, "negative")[-1]
    if node.upstream("clip").key != positive.upstream("clip").key:
        raise node.refusal(f"reads another CLIP than {positive.label}. Wire both to the same one.")
    text, *others = (node.value(name, str) for name in TEXT_NODES[node.kind])
    if set(others) - {text}:
        raise node.refusal("gives each encoder its own negative prompt. Give them the same one.")
    return system_prefix(_system_prompt(node)) + text if node.kind == "CLIPTextEncodeLumina2" else text


def _system_prompt(text: Node) -> str | None:
    if text.kind == "CLIPTextEncodeLumina2":
        return text.value("system_prompt", str)
    typed = text.inputs.get("text")
    return "superior" if isinstance(typed, str) and PROMPT_START in typed else None
