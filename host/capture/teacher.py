"""The teacher: what reaches the user's sampler, for the graph's own prompt and for any other."""

import copy
import gc
import math
import zlib
from collections import Counter
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import comfy.model_management
import comfy.samplers
import folder_paths
from torch import Tensor

from ...errors import FewStepError
from ...graph import Graph, digest, feeding, is_link, label, upstream
from ...prompt_text import LORA_TAG
from ..models.example import GUIDER_PATCHES, Example, picture_part, state_resetter
from ..models.families import Family, family_of
from ..models.loading import find_file, quick_digest, unload_from_card
from ..models.model_schedule import shift_between
from ..models.paper import PaperModel, at_finest_steps
from .accelerators import choices, is_few_step, unaccelerated, was_skipped
from .choice import guider_of
from .completing import complete, is_sized
from .input_images import FUNCTION, Pictures, PictureSource
from .own_nodes import CALL
from .prompt_inputs import Place, choose_prompt, probe, require_readable_prompt, require_steady_prompt
from .reading import PreparedGraph, read_source
from .sampler import RolloutSampler, choose_rollout_sampler
from .shorthand import Source

Size = tuple[int, int]
# The parts of a conditioning that are laid out for one size of picture.
SIZED_CONDITIONS = {"area", "mask", "gligen", "control", "concat_latent_image", "reference_latents"}
SEEDS, SIZES = ("seed", "noise_seed"), ("width", "height", "length")
# The inputs of a sampler node that may change without making it another teacher.
SAMPLING = {"steps", "sampler", "sampler_name", "scheduler", "sigmas", "noise", "latent_image"}


class Teacher:
    """Holds the text encoder until `close`. The model, the VAE and the graph's own Example stay."""

    def __init__(self, source: Source) -> None:
        reading = read_source(source)
        self.source, self.graph, self.notes = source, reading.build.graph, reading.notes
        self._runner, self._loads, self._pictures = reading.build.runner, reading.pictures, PictureSource()
        self._runner.functions[FUNCTION] = self._pictures
        self.is_users_graph, self._is_unaccelerated = reading.sampler is not None, False
        self.has_own_picture = bool(self._loads) and self.graph[self._loads[0]]["class_type"] != CALL
        self.sampler, self.task, family = complete(reading)
        self._in_model = feeding(self.graph, guider_of(self.graph, self.sampler), {"model"})
        self.vae = self._runner.value(self.graph, reading.ends["vae"])
        self.own = self._capture(self.graph)
        self.family: Family = family or family_of(self.patcher)
        self._find_prompts(reading)
        self._settle_accelerators(reading.skipped)
        self.size, self.reset_patches = self._own_size(), state_resetter(self.own.guider)
        self.files = dict(self._runner.files)
        self.patch_nodes = {key: names for key, names in self._runner.patches.items() if names and key in self.graph}

    @property
    def patcher(self) -> Any:
        return self.own.guider.model_patcher

    @property
    def levels(self) -> Tensor:
        return self.own.levels.float()

    @property
    def shift(self) -> float | None:
        """The shift that the graph or the key sets, as adapters record it. None if the model keeps its own."""
        return shift_between(self.patcher.model.model_sampling, self.own.sampling)

    @property
    def is_distilled(self) -> bool:
        return is_few_step(self.own) if self.source.distilled is None else self.source.distilled

    @cached_property
    def rollout_sampler(self) -> RolloutSampler:
        return choose_rollout_sampler(self.own, self.is_distilled, can_learn_noise=self.source.method == "flash")

    @property
    def distilled(self) -> dict[str, str]:
        """The guider patches that a student learns, and the classes of the nodes that set each."""
        nodes, options = self.patch_nodes.items(), self.own.guider.model_options
        names = [name for name in GUIDER_PATCHES if options.get(name)]
        return {name: ", ".join(self.graph[key]["class_type"] for key, own in nodes if name in own) for name in names}

    @property
    def own_prompt(self) -> str:
        """The graph's prompt. Where a node has a text for each of several encoders, the longest."""
        texts = (" ".join(place.read(self.graph).split()) for place in self.prompt_inputs)
        return max(texts, key=len, default="")

    @property
    def takes_other_shapes(self) -> bool:
        """Whether it draws from an empty latent, and nothing else in the graph depends on that latent's shape."""
        latent, conds = self.own.latent, self.own.guider.original_conds["positive"]
        if self.family.fixed_resolution or self.task != "text" or latent.is_nested or latent.any():
            return False
        is_laid_out = self.own.mask is not None or any(cond.keys() & SIZED_CONDITIONS for cond in conds)
        return not is_laid_out and any(is_sized(self.graph, key) for key in self.graph)

    def example(self, prompt: str, size: Size | None = None, pictures: Pictures | None = None) -> Example:
        """What the sampler gets for this prompt. With pictures, an empty prompt leaves the graph's own in place."""
        if prompt.strip() and not self.family.takes_prompts:
            raise FewStepError(f"The {self.family.name} model takes no prompt, but was given {prompt[:80]!r}.")
        if prompt.strip() and not (self.prompt_inputs or pictures):
            raise FewStepError(
                "prompt_input: no text in this graph changes its prompt. Name the input that the prompts go into, "
                "as in 6.text, or give no prompts.",
                key="prompt_input",
            )
        graph = copy.deepcopy(self.graph)
        if prompt or not pictures:
            for place in self.prompt_inputs:
                # A text that leads to the model loads its LoRA tags, which are then a part of the teacher.
                tags = LORA_TAG.findall(place.read(graph)) if place.node in self._in_model else []
                place.write(graph, " ".join([prompt, *(tag for tag in tags if tag not in prompt)]))
        seed = zlib.crc32(prompt.encode(errors="replace"), self._pictures.show(graph, self._loads, pictures or {}))
        for key in graph.keys() - self._in_model:
            inputs = graph[key]["inputs"]
            # A pass before this one would otherwise start every example from the same noise.
            inputs.update(dict.fromkeys(inputs.keys() & SEEDS, seed))
            if size and size != self.size and is_sized(graph, key):
                inputs.update(width=size[0], height=size[1])
        example = self._capture(graph)
        if size and size != self.size and not pictures and example.latent.shape == self.own.latent.shape:
            example = self._resized(example, size)
        return example

    def digest(self, of_examples: bool = False) -> str:
        """Identifies the graph, whatever its seed, prompt and file names. `of_examples` adds its size and steps."""
        holders = {self.sampler, guider_of(self.graph, self.sampler)}

        def ignored(key: str, name: str) -> bool:
            is_default = name in ("cfg", "guidance") and not self.is_users_graph
            is_free = is_default or name in SIZES or (key in holders and name in SAMPLING)
            return name.endswith("seed") or (key, name) in self.prompt_inputs or (is_free and not of_examples)

        contents = {name: quick_digest(path) for name, path in self.files.items()}
        teacher = digest(self.graph, self.sampler, ignored, contents)
        if not of_examples:
            return teacher
        # Examples are stored as differences from the graph's own, and any prompt may name an embedding's file.
        folders = folder_paths.get_folder_paths("embeddings")
        files = [path for folder in folders for path in sorted(Path(folder).rglob("*")) if path.is_file()]
        pictures = (self.graph[key]["inputs"].get("image") for key in self._loads)
        files += [Path(folder_paths.get_annotated_filepath(name)) for name in pictures if isinstance(name, str)]
        stamps = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in files]
        return repr((teacher, stamps, [place.read(self.graph) for place in self.prompt_inputs], self.own.guidance))

    def close(self) -> None:
        unload_from_card()
        encoders = vars(self).pop("_runner").text_encoders
        gc.collect()
        for kept_by_a_pack in encoders:
            kept_by_a_pack.to("meta")
        comfy.model_management.soft_empty_cache()

    def _capture(self, graph: Graph) -> Example:
        example = self._runner.example(graph, self.sampler)
        if problem := self._problem_with(example):
            raise FewStepError(f"{label(graph, self.sampler)}: {problem}.", node=self.sampler)
        if isinstance(example.guider.model_patcher.model, PaperModel):
            example = at_finest_steps(example)
        elif self._is_unaccelerated:
            example = unaccelerated(example, self.family)
        low, high = self.source.guidance or (0, math.inf)
        return example if low <= example.guidance <= high else example.at_guidance((low + high) / 2)

    def _problem_with(self, example: Example) -> str | None:
        if len(example.sigmas) < 2:
            return "it takes no step. Raise its denoise or steps"
        if "positive" not in example.guider.original_conds:
            return "it has no positive prompt"
        if not 1 <= example.cfg <= 30:
            return "its cfg is not from 1 to 30"
        if not self.source.guidance and not 1 <= (example.embedded_guidance or 1) <= 30:
            return "the guidance in its prompt is not from 1 to 30. Change it there, or set guidance"
        if (count := len(picture_part(example.latent))) > 1:
            return f"it gets {count} latents at once. Set skip to the node that makes the batch"
        if "ar_video" in str(getattr(example.sampler, "sampler_function", "")):
            return "it draws a video piece by piece, which no adapter can shorten"
        return None

    def _resized(self, example: Example, size: Size) -> Example:
        """For a graph whose size could not be set, because no input is named width or the model reads it too."""
        if example.latent.is_nested or example.latent.any() or example.mask is not None:
            return example
        width, height = (side // self.vae.spacial_compression_encode() for side in size)
        return replace(example, latent=example.latent.new_zeros(*example.latent.shape[:-2], height, width))

    def _find_prompts(self, reading: PreparedGraph) -> None:
        negative = self.source.negative_prompt if reading.sampler else None
        self.prompt_inputs: list[Place] = []
        self.negative_prompt = self.source.negative_prompt or ""
        if not self.family.takes_prompts:
            return
        # Sorted, because the first negative is part of what identifies a run.
        before = {key: self.graph[key] for key in sorted(upstream(self.graph, [self.sampler]))}

        def run(changed: Graph) -> Example:
            return self._capture(self.graph | changed)

        effects = probe(before, self.own, run, self.family.two_prompts)
        if not reading.prompt_input:
            require_readable_prompt(before, effects)
            # A node that steps through a short list could come round to the same line once.
            for _ in range(2):
                require_steady_prompt(before, self.own, run)
        negatives = [place for place, sides in effects.items() if sides == {"negative"}]
        positives = [place for place, sides in effects.items() if "positive" in sides]
        if reading.prompt_input:
            self.prompt_inputs = [reading.prompt_input]
        elif positives:
            self.prompt_inputs = choose_prompt(self.graph, reading.as_drawn, positives)
        else:
            self.notes.append("The graph has no prompt to vary. If it has one after all, name it in prompt_input.")
        if len(positives) > len(self.prompt_inputs):
            self.notes.append(f"Prompts go into {label(self.graph, self.prompt_inputs[0].node)}; other texts stay.")
        if negative and not negatives:
            raise FewStepError("negative_prompt: this graph reads none. Remove the key.", key="negative_prompt")
        if negative is not None:
            for place in negatives:
                place.write(self.graph, negative)
            self.own = self._capture(self.graph)
        if negatives and self.own.cfg > 1:
            self.negative_prompt = negatives[0].read(self.graph)

    def _settle_accelerators(self, skipped: list[str]) -> None:
        runner, start = self._runner, find_file("init", self.source.init, "loras") if self.source.init else None
        loras: Counter[str] = Counter()
        for key in filter(self._in_model.__contains__, runner.loras):
            loras.update(runner.loras[key])
        self.loras = {runner.files[name].name: strength for name, strength in loras.items()}
        is_typed = {runner.files[name]: name in runner.typed_files.get("loras", ()) for name in loras}
        self.notes += choices(is_typed, start, self.is_distilled)
        if self.is_distilled and was_skipped(skipped, start):
            self._is_unaccelerated = True
            self.own = self._capture(self.graph)
            self.notes.append(
                f"Without its accelerator the teacher takes {Family.steps} steps, at guidance {self.own.guidance:g}."
            )

    def _own_size(self) -> Size:
        """The size of the pictures that the graph takes, or else of those that it makes."""
        if self.has_own_picture:
            height, width = self._runner.value(self.graph, [self._loads[0], 0]).shape[1:3]
            return max(16, min(4096, width // 8 * 8)), max(16, min(4096, height // 8 * 8))
        sized = [node["inputs"] for key, node in self.graph.items() if is_sized(self.graph, key)]
        if self.task != "text" and sized and not any(is_link(sized[0][side]) for side in SIZES[:2]):
            # A task has put a blank picture in the place of this latent.
            return sized[0]["width"], sized[0]["height"]
        latent = picture_part(self.own.latent)
        height, width = (side * self.vae.spacial_compression_encode() for side in latent.shape[-2:])
        return width, height
