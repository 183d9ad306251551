"""Runs part of a graph with ComfyUI's own executor, and stops it where a sampler would begin.

ComfyUI is patched while a graph runs here, so this is never used in the user's server.
"""

import copy
import json
import logging
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from weakref import WeakSet

import execution
import torch
from comfy.model_patcher import ModelPatcher
from comfy_execution.utils import get_executing_context

from ...errors import FewStepError
from ...files import read_metadata, tensor_names
from ...graph import Graph, Link, add, label
from .. import patches
from ..models.example import Example, picture_part
from ..models.loading import WHOLE_FILE, compute_dtype
from .own_nodes import CALL, TAKE, Call
from .packs import idle_server, models_in_use, pack_of, wait_for

log = logging.getLogger("fewstep")
TEXT_KEYS = ("lora_te", "text_encoder")
KEY_NOT_LOADED = "lora key not loaded: "
MODEL_KEY = re.compile(r"lora_unet|lora_transformer|diffusion_model|unet\.|transformer\.")
Problem = tuple[str, str]
"""A node's id, and what is wrong with it."""


class _Stop(BaseException):
    """Carries a result or an error past the executor, which would log any Exception and go on."""


class Runner:
    """Its cache holds the loaded files, so that running again with another prompt costs only the encoding."""

    def __init__(self, precision: str | None) -> None:
        self.precision = precision
        self.executor = execution.PromptExecutor(idle_server(), cache_args={"ram": 0, "ram_inactive": 0})
        self.functions: dict[str, Callable[..., tuple[Any, ...]]] = {"text": _as_text, "take": _take}
        self.workflow: dict[str, Any] = {"nodes": [], "links": []}
        """The editor's form of the graph, which some nodes read."""
        self.typed_files: dict[str, list[str]] = {}
        """By folder: the paths that the user gave as keys, which alone may lie outside ComfyUI's folders."""
        self.files: dict[str, Path] = {}
        """The model files that the nodes have read, by their names in the graph."""
        self.loras: dict[str, dict[str, float]] = {}
        """By node: the LoRAs that it added to a model, with their strengths."""
        self.patches: dict[str, list[str]] = {}
        """By node: the model options that it set."""
        self.text_encoders: WeakSet[torch.nn.Module] = WeakSet()
        """The text encoders that custom nodes have loaded, and may never free."""
        self._just_read: dict[str, Path] = {}
        self._warned: set[str] = set()

    def call(self, graph: Graph, name: str, function: Callable[..., tuple[Any, ...]], **inputs: Any) -> Link:
        """Adds a node whose outputs are a function's results."""
        self.functions[name] = function
        return add(graph, CALL, function=name, **inputs)

    def problems(self, graph: Graph, wanted: list[Link]) -> list[Problem]:
        """As the server validates a prompt, which also converts the typed values to their types."""
        takes = [add(graph, TAKE, function="take", value=link)[0] for link in wanted]
        with self._patched(), _quietly("", logging.ERROR):
            is_valid, error, _, by_node = wait_for(execution.validate_prompt("fewstep", graph, takes))
        for key in takes:
            del graph[key]
        found = [(key, _explain(graph, key, each)) for key, node in by_node.items() for each in node["errors"]]
        return found or ([] if is_valid else [(wanted[0][0], f"{error['message']}. {error['details']}")])

    def value(self, graph: Graph, link: Link) -> Any:
        graph = copy.deepcopy(graph)
        return self._run(graph, add(graph, TAKE, function="take", value=link)[0])

    def example(self, graph: Graph, sampler: str) -> Example:
        """Runs the graph until the node `sampler` calls `CFGGuider.sample`. Earlier samplers really sample."""

        def sample(really_sample: Any, guider: Any, noise: Any, latent_image: Any, *args: Any, **kwargs: Any) -> Any:
            if not f"{get_executing_context().node_id}.".startswith(f"{sampler}."):
                return really_sample(guider, noise, latent_image, *args, **kwargs)
            given = dict(zip(("sampler", "sigmas", "denoise_mask"), args, strict=False)) | kwargs
            adds_noise = bool(picture_part(noise).any())
            mask, sigmas = given.get("denoise_mask"), given["sigmas"].cpu()
            raise _Stop(Example(guider, latent_image, mask, given["sampler"], sigmas, adds_noise))

        with patches.wrapped(patches.SAMPLE, sample):
            return self._run(copy.deepcopy(graph), sampler)

    def _run(self, graph: Graph, key: str) -> Any:
        async def watched(run_node: Any, prompt_id: str, node_id: str, node: Any, inputs: Any, **options: Any) -> Any:
            # A node may expand into others, whose ids start with its own.
            owner, self._just_read = node_id if node_id in graph else node_id.partition(".")[0], {}
            try:
                with _quietly(f"unet missing|{KEY_NOT_LOADED}") as reports, torch.random.fork_rng([]):
                    # A node that draws without a seed would give another example each time.
                    torch.default_generator.manual_seed(0)
                    result = await run_node(prompt_id, node_id, node, inputs, **options)
                self._inspect(owner, inputs, result[0], reports)
                if pack_of(graph[owner]["class_type"]):
                    made = [output[0] for output in result[0] if output]
                    models_in_use.update(each.model for each in made if _is_model(each))
                    clips = [each for each in made if hasattr(each, "cond_stage_model")]
                    self.text_encoders.update(clip.cond_stage_model for clip in clips)
            except (Exception, SystemExit) as error:
                raise _Stop(_blamed(graph, owner, error)) from error
            return result

        extra_data = {"extra_pnginfo": {"workflow": self.workflow}}
        try:
            with self._patched(), patches.wrapped(patches.RUN_NODE, watched):
                wait_for(self.executor.execute_async(graph, "fewstep", extra_data, [key]))
        except _Stop as stop:
            if isinstance(stop.args[0], Exception):
                raise stop.args[0] from stop.__cause__
            return stop.args[0]
        failures = [data["exception_message"] for event, data in self.executor.status_messages if "error" in event]
        reason = failures[0] if failures else "It samples in its own way, or not at all. Use KSampler in its place."
        raise FewStepError(f"{label(graph, key)} never reached ComfyUI's sampler. {reason}", node=key)

    @contextmanager
    def _patched(self) -> Iterator[None]:
        def find_file(find: Any, kind: str, name: str) -> str | None:
            path = name if name in self.typed_files.get(kind, ()) else find(kind, name)
            if path and get_executing_context():
                self.files[name] = Path(path)
                if kind == "loras":
                    self._just_read[name] = Path(path)
            return path

        def choose_dtype(choose: Any, *args: Any, **kwargs: Any) -> torch.dtype | None:
            """The run's precision, unless ComfyUI stores fp8 or casts nothing. A patch's own weights get it too."""
            usual = choose(*args, **kwargs)
            return usual if usual is None or usual.itemsize == 1 else compute_dtype(self.precision, usual)

        Call.functions = self.functions
        with (
            patches.wrapped(patches.FIND_FILE, find_file),
            patches.wrapped(patches.LIST_FILES, lambda usual, kind: usual(kind) + self.typed_files.get(kind, [])),
            patches.wrapped(patches.STORED_DTYPE, choose_dtype),
            patches.wrapped(patches.COMPUTED_DTYPE, choose_dtype),
            patches.trainable_loading(),
        ):
            yield

    def _inspect(self, key: str, inputs: Any, outputs: Any, reports: list[str]) -> None:
        """Notes what a node did to the model, and stops where ComfyUI would only log and go on."""
        before, after = (
            next((part[0] for part in parts if isinstance(part, list) and part and _is_model(part[0])), None)
            for parts in (inputs.values(), outputs)
        )
        if after is None:
            return
        # Sound files lack a few buffers and unused norms. A matrix that is not loaded stays raw memory.
        reported = {name for text in reports if "missing" in text for name in re.findall(r"'(.+?)'", text)}
        weights = after.model.diffusion_model.named_parameters() if reported else ()
        if missing := [name for name, weight in weights if name in reported and weight.ndim > 1]:
            raise FewStepError(f"its file lacks {len(missing)} weights, such as {missing[0]}. {WHOLE_FILE}")
        if before is not None:
            self.patches[key] = [name for name, value in _options(after).items() if _options(before).get(name) != value]
        if self._just_read:
            self.loras[key] = _added_loras(before.patches if before else {}, after, self._just_read, inputs)
        unplaced = [text.removeprefix(KEY_NOT_LOADED) for text in reports if text.startswith(KEY_NOT_LOADED)]
        # A loader that has no CLIP leaves a file's text half out on purpose.
        unplaced = [name for name in unplaced if "clip" in inputs or not name.startswith(TEXT_KEYS)]
        names = ", ".join(path.name for path in self._just_read.values())
        if unplaced and names not in self._warned:
            self._warned.add(names)
            warning = "%s: ComfyUI cannot place %d keys, such as %s. The teacher lacks them, as your pictures do."
            log.warning(warning, names, len(unplaced), unplaced[0][:200])


def _take(value: Any) -> tuple[()]:
    raise _Stop(value)


def _as_text(value: Any) -> tuple[str]:
    return (json.dumps(value, indent=4, ensure_ascii=False) if isinstance(value, dict | list) else str(value),)


def _is_model(value: Any) -> bool:
    return isinstance(value, ModelPatcher) and hasattr(value.model, "diffusion_model")


def _options(patcher: Any) -> dict[str, Any]:
    """A model's patches as text, without memory addresses, so that those of a clone compare equal."""
    options = patcher.model_options | patcher.model_options["transformer_options"] | patcher.wrappers
    options |= dict.fromkeys(patcher.object_patches.keys() - {"model_sampling"}, "replaced")
    return {name: re.sub("0x[0-9a-fA-F]+", "", str(value)) for name, value in options.items()}


def _added_loras(before: dict[str, Any], after: Any, files: dict[str, Path], inputs: Any) -> dict[str, float]:
    shapes = {name: weight.shape for name, weight in after.model.named_parameters()}
    added = [(key, each) for key, own in after.patches.items() for each in own[len(before.get(key, ())) :]]
    names, path = ", ".join(path.name for path in files.values()), next(iter(files.values()))
    is_readable = path.suffix == ".safetensors"
    if is_readable and '"shortcut"' in read_metadata(path).get("fewstep", ""):
        raise FewStepError(f"{names} is a Shortcut adapter, which is no plain LoRA. Take it out of the teacher.")
    for key, (_, change, _, window, _) in added:
        if getattr(change, "name", None) == "lora" and key in shapes and not window:
            up, down, _alpha, *extras = change.weights
            if all(extra is None for extra in extras) and len(up) * down[0].numel() != shapes[key].numel():
                raise FewStepError(f"{names} was made for a model of another size. Take it out of the teacher.")
    is_for_model = "model" in inputs and "clip" not in inputs
    is_for_model = is_for_model or (is_readable and any(map(MODEL_KEY.match, tensor_names(path))))
    if is_for_model and not added and inputs.get("strength_model") != [0] and not after.injections:
        raise FewStepError(f"{names} fits no layer of this model. Take it out of the teacher.")
    strengths = list(dict.fromkeys(each[0] for _, each in added))
    return {name: strengths[min(number, len(strengths) - 1)] for number, name in enumerate(files) if strengths}


def _blamed(graph: Graph, key: str, error: BaseException) -> Exception:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return error
    if isinstance(error, FewStepError) and key.startswith("fewstep"):  # The user's graph has no such node.
        return error
    cause = str(error) if isinstance(error, FewStepError) else f"it failed ({type(error).__name__}: {error})."
    return FewStepError(f"{label(graph, key)}: {cause}", node=key)


def _explain(graph: Graph, key: str, error: dict[str, Any]) -> str:
    name = error.get("extra_info", {}).get("input_name")
    if error["type"] == "value_not_in_list":
        return f"this ComfyUI has no {str(graph[key]['inputs'].get(name))[:200]!r} for its {name}."
    return f"{error['message']}: {error['details'][:200]}."


@contextmanager
def _quietly(start: str, level: int = logging.WARNING) -> Iterator[list[str]]:
    """Keeps ComfyUI's messages that begin so out of the log. Its loaders have no other way to report."""
    captured: list[str] = []

    def passes(record: logging.LogRecord) -> bool:
        if is_wanted := record.levelno == level and re.match(start, record.getMessage()):
            captured.append(record.getMessage())
        return not is_wanted

    logging.root.addFilter(passes)
    try:
        yield captured
    finally:
        logging.root.removeFilter(passes)
