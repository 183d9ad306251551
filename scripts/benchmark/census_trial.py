"""One template: run whole by ComfyUI, then trained for one update, and the two compared."""

import copy
import json
import re
import tempfile
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import comfy.samplers
import execution
import torch
from comfy_execution.utils import get_executing_context
from comfy_server import Graph
from fewstep.errors import FewStepError
from fewstep.graph import is_link
from fewstep.host.capture.packs import idle_server, node_class, output_types, wait_for
from fewstep.host.capture.sampler import OTHER_PICTURES, RolloutSampler
from fewstep.run.setup import checks
from fewstep.run.setup.builder import Run, open_run
from fewstep.training.config_file import build_config

from .census_loaders import FRAMES, HEIGHT, WIDTH, write_files

LIMITS = {
    "width": WIDTH,
    "height": HEIGHT,
    "length": FRAMES,
    "frames_number": FRAMES,
    "amount": FRAMES,
    "frame_idx": FRAMES - 1,
    "batch_size": 1,
}
LIMITS |= dict.fromkeys(("longer_size", "largest_size"), WIDTH) | {"shorter_size": HEIGHT}
# All else is at its default. The data is the pack's own prompts, beside the graph's own picture.
SMALL_RUN = {"steps": 2, "batch_size": 1, "accumulation": 1, "rank": 4, "report_samples": 0, "precision": "fp32"}
SMALL_RUN |= {"vary_aspect": False}
# Of the finished latent's length. Both sides compute in fp32.
TOLERANCE = 1e-3


class Sampling(NamedTuple):
    """What a sampler node really got when the whole graph ran."""

    guider: Any
    latent: Any
    sampler: Any
    sigmas: torch.Tensor
    noise: Any
    result: Any
    matrix: torch.Tensor
    """One of the weights that it sampled with, LoRAs included."""


class Outcome(NamedTuple):
    kind: str
    """trains, cured, refused, misread or not run."""
    detail: str
    model: str = ""
    keeps_seeds: bool = True


def shrunk(graph: Graph) -> Graph:
    """Sizes and lengths are capped. One that is computed still is, and goes through a further node."""
    graph = copy.deepcopy(graph)
    for key, node in list(graph.items()):
        if not (kind := node_class(node.get("class_type", ""))):
            continue
        inputs, declared = node["inputs"], kind.INPUT_TYPES()["required"]
        for name, value in inputs.items():
            least = (declared.get(name, [None, {}])[1:] or [{}])[0].get("min", 0)
            limit = LIMITS.get(name.rpartition(".")[2])
            if name.endswith("megapixels"):
                inputs[name] = max(least, 0.01)
            elif name == "bit_depth" and value == "auto":
                # A later ComfyUI's word, on a node after the sampler.
                inputs[name] = 8
            elif limit and isinstance(value, list):
                cap = {"expression": f"min(a, {max(limit, least)})", "values.a": value}
                graph[f"{key}-{name}"] = {"class_type": "ComfyMathExpression", "inputs": cap}
                inputs[name] = [f"{key}-{name}", 1]
            elif limit and type(value) is int:
                inputs[name] = min(value, max(limit, least))
    return graph


def _first_matrix(guider: Any) -> torch.Tensor:
    weights = guider.model_patcher.model.diffusion_model.named_parameters()
    return next(weight for name, weight in weights if weight.ndim == 2 and name.endswith("weight")).clone()


def installed_part(graph: Graph) -> Graph:
    """Without the nodes that ComfyUI lacks, and those after them. Any picture that they took is saved instead."""
    lacking = {key for key, node in graph.items() if not node_class(node.get("class_type", ""))}
    part = {key: node for key, node in graph.items() if not lacking & {key, *_ancestors(graph, key)}}
    wires = [value for key in sorted(graph.keys() - part.keys()) for value in graph[key]["inputs"].values()]
    for number, wire in enumerate(filter(is_link, wires)):
        if wire[0] in part and output_types(part[wire[0]]["class_type"])[wire[1] : wire[1] + 1] == ["IMAGE"]:
            part[f"saved-{number}"] = {"class_type": "SaveImage", "inputs": {"images": wire, "filename_prefix": "a"}}
    return part


def run_whole(graph: Graph) -> dict[str, Sampling]:
    """By ComfyUI's executor alone, up to the files that it saves. So each of these samplers feeds one."""
    samplings: dict[str, Sampling] = {}
    graph = copy.deepcopy(installed_part(graph))
    sample, run_node = comfy.samplers.CFGGuider.sample, execution.get_output_data

    def noted(
        guider: Any, noise: Any, latent: Any, sampler: Any, sigmas: Any, denoise_mask: Any = None, *_: Any, **__: Any
    ) -> Any:
        """The noise is the graph's. The seed of any later noise is 0, as that of a rollout is."""
        own, result = copy.copy(guider), sample(guider, noise, latent, sampler, sigmas.clone(), denoise_mask, seed=0)
        found = Sampling(own, latent, sampler, sigmas, noise, checks.packed(result).clone(), _first_matrix(guider))
        samplings.setdefault(get_executing_context().node_id, found)
        return result

    async def seeded(*args: Any, **kwargs: Any) -> Any:
        """So that a node which draws without a seed draws what it does in the trainer."""
        torch.manual_seed(0)
        return await run_node(*args, **kwargs)

    kinds = ("Save",) if any(node["class_type"].startswith("Save") for node in graph.values()) else ("PreviewImage",)
    savers = [key for key, node in graph.items() if node["class_type"].startswith(kinds)]
    _, error, outputs, by_node = wait_for(execution.validate_prompt("census", graph, savers))
    if not outputs:
        raise RuntimeError(next((each["errors"][0]["details"] for each in by_node.values()), error["message"]))
    executor = execution.PromptExecutor(idle_server(), cache_args={"ram": 0, "ram_inactive": 0})
    with patch.object(comfy.samplers.CFGGuider, "sample", noted), patch.object(execution, "get_output_data", seeded):
        wait_for(executor.execute_async(graph, "census", {}, outputs))
    for event, data in executor.status_messages:
        if event == "execution_error":
            raise RuntimeError(f"{data['exception_type'].rpartition('.')[2]}: {data['exception_message']}")
    return samplings


def _words(guider: Any, side: str) -> str:
    return " ".join(cond.get("words", "") for cond in guider.original_conds.get(side, ()))


def _parts(latent: Any) -> list[torch.Tensor]:
    return list(latent.unbind()) if latent.is_nested else [latent]


def _ancestors(graph: Graph, key: str) -> set[str]:
    found = [key]
    for each in found:
        wires = [value[0] for value in graph[each]["inputs"].values() if isinstance(value, list) and len(value) == 2]
        found += [other for other in dict.fromkeys(wires) if other in graph and other not in found]
    return set(found[1:])


def _settings(sampler: Any) -> str:
    parts = (getattr(sampler, name, None) for name in ("sampler_function", "extra_options", "inpaint_options"))
    return re.sub("0x[0-9a-f]+", "", repr((type(sampler), *parts)))


def _end_differs(run: Run, real: Sampling) -> bool:
    """Rolls out the graph's own prompt and noise. A sampler that training replaces is put back for this."""
    net, own = run.net, run.plan.teacher.own
    row, noise = net.row(own), checks.packed(real.noise).float()
    with patch.object(net, "sampler", net.sampler if net.sampler.keeps_seeds else RolloutSampler(own.sampler)):
        levels, states, _ = net.roll_out(noise, [row], own.guidance, len(own.sigmas) - 1)
    end = checks.packed(net.samples(states[-1] / (1 - levels[-1]), row))
    return end.shape != real.result.shape or not (end - real.result).norm() <= TOLERANCE * real.result.norm()


def misreadings(run: Run, graph: Graph, samplings: dict[str, Sampling]) -> list[str]:
    """Compares what training reads, from its cache, with what the whole graph gave the same sampler."""
    key = run.plan.teacher.sampler
    if key not in samplings:
        return ["its sampler feeds no saved file"]
    real, item = samplings[key], run.data.prompts.shown[0]
    row: Any = run.collate([item]).conditions[0]
    example, prompt = row.example, run.data.dataset.caption(item)
    ours, theirs = example.guider, real.guider
    # One that reads no text prepares a picture, such as a depth map, and is no pass of this one.
    earlier = [
        other for other in _ancestors(graph, key) & samplings.keys() if _words(samplings[other].guider, "positive")
    ]
    reads_text = any(_words(each.guider, "positive") for each in samplings.values())
    follows_prompt = _words(theirs, "negative") == _words(theirs, "positive")
    wrong = {
        "it is a later pass": earlier,
        "the model": not torch.equal(_first_matrix(ours), real.matrix),
        "the guider": type(ours) is not type(theirs),
        "cfg": ours.cfg != theirs.cfg,
        "the sampler": _settings(example.sampler) != _settings(real.sampler),
        "another sampler with no word": _settings(run.net.sampler.sampler) != _settings(real.sampler)
        and OTHER_PICTURES not in run.plan.teacher.notes,
        "the sigmas": not torch.equal(example.sigmas, real.sigmas.cpu()),
        "the latent's shape": [part.shape[1:] for part in _parts(example.latent)]
        != [part.shape[1:] for part in _parts(real.latent)],
        "the prompt does not reach the encoder": reads_text and not (prompt and prompt in _words(ours, "positive")),
        "the negative": not follows_prompt and _words(ours, "negative") != _words(theirs, "negative"),
        "the conditioning's entries": [cond.keys() for cond in ours.original_conds["positive"]]
        != [cond.keys() for cond in theirs.original_conds["positive"]],
        "the finished latent": _end_differs(run, real),
    }
    return [text for text, applies in wrong.items() if applies]


def cure_in(error: FewStepError) -> dict[str, Any]:
    """The keys that a user types who follows the message, and takes the first of any choice."""
    if skipped := re.search(r"skip: \[(.+?)\]", str(error)):
        return {"skip": skipped[1].split(", ")}
    if error.key == "method" and "flash" in str(error):
        return {"method": "flash"}
    pattern = {"sampler": r"\(node (\S+)\)", "prompt_input": r"\n  (\S+): "}.get(str(error.key))
    return {str(error.key): first[1]} if pattern and (first := re.search(pattern, str(error))) else {}


def _first_update(graph: Graph, samplings: dict[str, Sampling], keys: dict[str, Any]) -> Outcome:
    # Random weights denoise nothing, so that check alone is left out.
    with tempfile.TemporaryDirectory() as folder, patch.object(checks, "denoising_problem", lambda *_: None):
        (path := Path(folder, "graph.json")).write_text(json.dumps(graph), encoding="utf-8")
        settings = SMALL_RUN | {"method": "shortcut", "workflow": str(path), "output": str(Path(folder, "run"))}
        with open_run(build_config(settings | keys)) as run:
            teacher = run.plan.teacher
            model = type(teacher.patcher.model.model_config).__name__
            if wrong := misreadings(run, graph, samplings):
                return Outcome("misread", ", ".join(wrong), model)
            if not run.trainer.update().get("student_gradient_norm", 0) > 0:
                return Outcome("refused", "Its first update has no gradient.", model)
            typed = ", ".join(f"`{key}: {value}`" for key, value in keys.items())
            return Outcome("cured" if keys else "trains", typed, model, run.net.sampler.keeps_seeds)


def try_template(graph: Graph, root: Path) -> Outcome:
    """Inside `standing_in(root)`."""
    write_files(graph, root)
    graph, keys = shrunk(graph), dict[str, Any]()
    try:
        samplings = run_whole(graph)
    except RuntimeError as error:
        return Outcome("not run", str(error))
    while True:
        try:
            return _first_update(graph, samplings, keys)
        except FewStepError as error:
            if not (cure := cure_in(error)).keys() - keys.keys():
                return Outcome("refused", str(error))
            keys |= cure
