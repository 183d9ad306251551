"""The teacher as a graph: files at the leaves, and above them the LoRAs, merges and settings that change them."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import comfy.sd
import comfy.utils
import torch
from comfy_extras import nodes_model_advanced, nodes_model_merging, nodes_model_merging_model_specific
from comfy_extras.nodes_cond import T5TokenizerOptions

import nodes as stock

from ...errors import FewStepError
from ...files import digest_files, read_metadata
from .families import Family
from .loading import ModelFiles, captured_warnings, find_file

Part = Literal["model", "text_encoder", "vae"]

# Nodes that change only weights, the noise schedule or how a prompt is read. None of them takes a path.
STOCK_NODES: dict[str, Any] = {
    name: node
    for module in (nodes_model_advanced, nodes_model_merging, nodes_model_merging_model_specific)
    for name, node in module.NODE_CLASS_MAPPINGS.items()
    if name.startswith(("ModelSampling", "ModelMerge", "CLIPMerge"))
} | {"CLIPSetLastLayer": stock.CLIPSetLastLayer, "T5TokenizerOptions": T5TokenizerOptions}


@dataclass(frozen=True)
class Lora:
    """One half of Load LoRA, which patches the model and the text encoder independently."""

    source: "Source"
    path: Path
    strength: float

    @property
    def sources(self) -> Sequence["Source"]:
        return [self.source]

    def identity(self) -> object:
        return digest_files(self.path), self.strength

    def apply(self, part: Part, target: Any) -> Any:
        if "fewstep" in read_metadata(self.path):
            raise FewStepError(f"{self.path.name} is a FewStep adapter. Take it out of the teacher's LoRAs.")
        weights = comfy.utils.load_torch_file(str(self.path))
        with captured_warnings("lora key not loaded"):  # Those of the other half.
            if part == "model":
                return comfy.sd.load_lora_for_models(target, None, weights, self.strength, 0)[0]
            return comfy.sd.load_lora_for_models(None, target, weights, 0, self.strength)[1]


@dataclass(frozen=True)
class StockNode:
    kind: str
    label: str
    settings: dict[str, Any]
    sockets: dict[str, "Source"]

    @property
    def sources(self) -> Sequence["Source"]:
        return list(self.sockets.values())

    def identity(self) -> object:
        return self.kind, sorted(self.settings.items())

    def apply(self, _: Part, *targets: Any) -> Any:
        node, sockets = STOCK_NODES[self.kind](), dict(zip(self.sockets, targets, strict=True))
        try:
            return getattr(node, node.FUNCTION)(**self.settings, **sockets)[0]
        except (TypeError, ValueError, AttributeError, NameError) as error:
            raise FewStepError(f"{self.label} cannot run on this model with these settings: {error}") from error


Source = ModelFiles | Lora | StockNode


def _main_line(source: Source) -> Iterator[Source]:
    """From `source` down to the file that the rest is laid over, which in a merge is the first model."""
    yield source
    if isinstance(source, Lora | StockNode):
        yield from _main_line(source.sources[0])


def files_under(source: Source) -> list[Path]:
    if not isinstance(source, Lora | StockNode):
        return [path for path in (source.model, *source.text_encoders, source.vae) if path]
    own = [source.path] if isinstance(source, Lora) else []
    return own + [path for below in source.sources for path in files_under(below)]


def main_files(source: Source) -> ModelFiles:
    *_, files = _main_line(source)
    assert not isinstance(files, Lora | StockNode)
    return files


@dataclass(frozen=True)
class Teacher:
    """Loads nothing until asked, and each of its three parts alone, so they need never share the memory."""

    model: Source
    clip: Source
    vae: Source
    _digests: dict[int, dict[str, str]] = field(default_factory=dict, init=False, repr=False, compare=False)

    @classmethod
    def of(cls, files: ModelFiles) -> "Teacher":
        return cls(files, files, files)

    def styled(self, loras: Mapping[str, float], clip_skip: int | None) -> "Teacher":
        """What a Load LoRA node for each, and CLIP Set Last Layer, make of it."""
        model, clip = self.model, self.clip
        for name, strength in loras.items():
            path = find_file("loras", name, "loras")
            if strength:
                model, clip = Lora(model, path, strength), Lora(clip, path, strength)
        if clip_skip:
            clip = StockNode("CLIPSetLastLayer", "clip_skip", {"stop_at_clip_layer": -abs(clip_skip)}, {"clip": clip})
        return Teacher(model, clip, self.vae)

    @cached_property
    def files(self) -> ModelFiles:
        return main_files(self.model)

    @property
    def architecture(self) -> str | None:
        return self.files.architecture

    @property
    def clip_type(self) -> str | None:
        return getattr(main_files(self.clip), "clip_type", None)

    @property
    def loras(self) -> dict[str, float]:
        found: dict[str, float] = {}
        for lora in reversed([source for source in _main_line(self.model) if isinstance(source, Lora)]):
            found[lora.path.name] = found.get(lora.path.name, 0) + lora.strength
        return found

    def stock_nodes(self) -> list[str]:
        sources = [*_main_line(self.clip), *_main_line(self.model)]
        return [source.label for source in reversed(sources) if isinstance(source, StockNode)]

    def digests(self) -> dict[str, str]:
        """For a part that nothing changes, its file's own digest, which saved runs hold."""
        parts: dict[Part, Source] = {"model": self.model, "text_encoder": self.clip, "vae": self.vae}
        return {part: self._digest(part, source) for part, source in parts.items()}

    def peek_family(self, for_training: bool) -> Family:
        return self.files.peek_family(for_training)

    def load_model(self, dtype: torch.dtype | None = None) -> Any:
        return self._load("model", self.model, lambda files: files.load_model(dtype) if dtype else files.load_model())

    def load_clip(self, family: Family) -> Any:
        return self._load("text_encoder", self.clip, lambda files: files.load_clip(family))

    def load_vae(self) -> Any:
        return main_files(self.vae).load_vae()

    def _load(self, part: Part, source: Source, load: Any) -> Any:
        if not isinstance(source, Lora | StockNode):
            return load(source)
        targets = [self._load(part, below, load) for below in source.sources]
        patched = source.apply(part, *targets)
        if part == "model" and isinstance(source, Lora):
            _require_fits(source, targets[0], patched)
        return patched

    def _digest(self, part: Part, source: Source) -> str:
        if isinstance(source, Lora | StockNode):
            recipe = source.identity(), [self._digest(part, below) for below in source.sources]
            return hashlib.sha256(repr(recipe).encode()).hexdigest()[:16]
        if id(source) not in self._digests:
            self._digests[id(source)] = source.digests()
        return self._digests[id(source)][part]


def _require_fits(lora: Lora, before: Any, after: Any) -> None:
    """ComfyUI would only log it, and the user would distil a model without their look."""
    added = sum(map(len, after.patches.values())) - sum(map(len, before.patches.values()))
    names = comfy.utils.load_torch_file(str(lora.path))
    if not added and not all(name.startswith(("lora_te", "text_encoder")) for name in names):
        raise FewStepError(f"The LoRA {lora.path.name} fits no layer of this model. Take it out of the teacher.")
