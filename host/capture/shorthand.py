"""The keys that name files and settings, as nodes of a stock graph or as edits to the user's."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from ...errors import FewStepError
from ...files import tensor_names
from ...graph import Graph, Link, add, links, output
from ..models.families import Family, family_of
from ..models.loading import built_in, find_file, is_checkpoint, is_gguf
from ..models.model_schedule import own_shift, shifted
from .choice import is_sampler
from .packs import input_type, load_nodes, node_class, output_types
from .runner import TEXT_KEYS, Runner

CLIP_LOADERS = ("CLIPLoader", "DualCLIPLoader", "TripleCLIPLoader", "QuadrupleCLIPLoader")


@dataclass(frozen=True, kw_only=True)
class Source:
    """The config keys that describe the teacher. None leaves a value to the graph or the model's family."""

    method: str = "shortcut"
    model: str | None = None
    workflow: str | None = None
    sampler: str | None = None
    prompt_input: str | None = None
    skip: tuple[str, ...] = ()
    text_encoder: tuple[str, ...] = ()
    vae: str | None = None
    loras: dict[str, float] = field(default_factory=dict)
    clip_skip: int | None = None
    shift: float | None = None
    guidance: tuple[float, float] | None = None
    negative_prompt: str | None = None
    task: str | None = None
    control: str | None = None
    frames: int | None = None
    init: str | None = None
    distilled: bool | None = None
    from_scratch: bool = False
    precision: str | None = None


@dataclass(frozen=True)
class Builder:
    """Adds the nodes that a config's keys stand for to a graph."""

    graph: Graph
    runner: Runner
    source: Source

    def node(self, kind: str, **inputs: Any) -> Link:
        load_nodes([kind])
        if node_class(kind) is None:
            pack = "city96's ComfyUI-GGUF in custom_nodes" if "GGUF" in kind else "a newer ComfyUI"
            raise FewStepError(f"These files need the node {kind}. Install {pack}.")
        return add(self.graph, kind, **inputs)

    def file(self, key: str, name: str, *kinds: str) -> str:
        path = str(find_file(key, name, *kinds))
        # ComfyUI-GGUF lists its files under folders of its own, and opens them by ComfyUI's older names.
        for kind in (*kinds, "unet", "unet_gguf", "clip", "clip_gguf"):
            self.runner.typed_files.setdefault(kind, []).append(path)
        return path

    def model(self, name: str) -> Link:
        """A loader. If the file also holds a text encoder and a VAE, they are its next two outputs."""
        if found := built_in(name, self.source.from_scratch, self.source.precision):
            self.runner.files |= {found.name: found.path} if found.path else {}
            return self.runner.call(self.graph, "built-in model", lambda value: found.load(), value=found.name)
        path = self.file("model", name, "checkpoints", "diffusion_models")
        if is_gguf(Path(path)):
            return self.node("UnetLoaderGGUF", unet_name=path)
        if is_checkpoint(Path(path)):
            return self.node("CheckpointLoaderSimple", ckpt_name=path)
        return self.node("UNETLoader", unet_name=path, weight_dtype="default")

    def clip(self) -> Link:
        paths = [self.file("text_encoder", name, "text_encoders") for name in self.source.text_encoder]
        if len(paths) > len(CLIP_LOADERS):
            raise FewStepError(f"text_encoder: ComfyUI loads {len(CLIP_LOADERS)} files at most.", key="text_encoder")
        loader = CLIP_LOADERS[len(paths) - 1]
        if any(is_gguf(Path(path)) for path in paths):
            loader += "GGUF"
        names = {f"clip_name{number if len(paths) > 1 else ''}": path for number, path in enumerate(paths, 1)}
        link = self.node(loader, **names)
        if types := input_type(loader, "type"):
            self.graph[link[0]]["inputs"]["type"] = types[0]
        return link

    def set_clip_type(self, clip: Link, family: Family, as_drawn: Graph) -> None:
        """Sets the CLIP loader's type to that of the loader that it replaces, or else to the family's."""
        node = self.graph[clip[0]]
        replaced = [each["inputs"].get("type") for each in as_drawn.values() if "CLIPLoader" in each["class_type"]]
        for kind in (family.clip_type, *replaced):
            if kind in (input_type(node["class_type"], "type") or ()):
                node["inputs"]["type"] = kind

    def require_encoders(self, ends: dict[str, Link], family: Family, channels: int) -> None:
        """Previews need the VAE hours from now, so a missing or wrong one must fail early."""
        if "clip" not in ends or self.runner.value(self.graph, ends["clip"]) is None:
            raise FewStepError(
                f"text_encoder: the model's file holds none. Name the text encoder files of {family.name}.",
                key="text_encoder",
            )
        vae = self.runner.value(self.graph, ends["vae"])
        if vae is None or getattr(vae, "first_stage_model", True) is None:
            raise FewStepError("vae: the file holds none. Name the model's VAE file.", key="vae")
        if getattr(vae, "latent_channels", channels) != channels:
            raise FewStepError(f"vae: it makes {vae.latent_channels}-channel latents, not this model's.", key="vae")

    def vae(self) -> Link:
        return self.node("VAELoader", vae_name=self.file("vae", str(self.source.vae), "vae"))

    def empty_latent(self, model: Link, vae: Link, width: int | Link, height: int | Link, length: int) -> Link:
        size = {"width": width, "height": height, "length": length}
        return self.runner.call(self.graph, "empty latent", _empty_latent, model=model, vae=vae, **size)

    def rewire(self, kind: str, change: Callable[[Link], Link], among: set[str]) -> bool:
        """Applies `change` to each wire of this type after its last patch. Returns whether there was one."""
        changed: dict[tuple[Any, ...], Link] = {}
        for key in sorted(among):
            node = self.graph[key]
            for name, link in links(self.graph, key).items():
                is_used = kind not in output_types(node["class_type"]) or is_sampler(self.graph, key)
                if is_used and input_type(node["class_type"], name) == kind:
                    node["inputs"][name] = changed[tuple(link)] = changed.get(tuple(link)) or change(link)
        return bool(changed)

    def styled_model(self, model: Link) -> Link:
        for name, strength in self._loras().items():
            model = self.node("LoraLoaderModelOnly", model=model, lora_name=name, strength_model=strength)
        if self.source.shift is None:
            return model

        def shift(model: Any, value: float) -> tuple[Any]:
            own, clone = model.model.model_sampling, model.clone()
            clone.add_object_patch("model_sampling", shifted(own, own_shift(own, family_of(model), value)))
            return (clone,)

        return self.runner.call(self.graph, "shift", shift, model=model, value=self.source.shift)

    def styled_clip(self, clip: Link, model: Link) -> Link:
        for name, strength in self._loras().items():
            strengths = {"strength_model": 0.0, "strength_clip": strength}
            clip = output(self.node("LoraLoader", model=model, clip=clip, lora_name=name, **strengths), 1)
        if skipped := self.source.clip_skip:
            clip = self.node("CLIPSetLastLayer", clip=clip, stop_at_clip_layer=-abs(skipped))
        return clip

    def styles_text(self) -> bool:
        """Whether one of `loras` also changes a text encoder."""
        paths = (path for path in map(Path, self._loras()) if path.suffix == ".safetensors")
        return any(name.startswith(TEXT_KEYS) for path in paths for name in tensor_names(path))

    def _loras(self) -> dict[str, float]:
        paths = {self.file("loras", name, "loras"): strength for name, strength in self.source.loras.items()}
        return {path: strength for path, strength in paths.items() if strength}


def _empty_latent(model: Any, vae: Any, width: int, height: int, length: int) -> tuple[dict[str, torch.Tensor]]:
    layout, scale = model.get_model_object("latent_format"), vae.spacial_compression_encode()
    step = vae.temporal_compression_decode() or 1
    if width % scale or height % scale:
        raise FewStepError(f"sizes: this model needs multiples of {scale}, not {width}x{height}.", key="sizes")
    if length > 1 and step == 1:
        raise FewStepError("frames: this is not a video model. Remove the key.", key="frames")
    if (length - 1) % step:
        raise FewStepError(f"frames: must be 1, {step + 1}, {2 * step + 1}, ... ({step}n + 1), not {length}.")
    frames = ((length - 1) // step + 1,) if layout.latent_dimensions == 3 else ()
    return ({"samples": torch.zeros(1, layout.latent_channels, *frames, height // scale, width // scale)},)
