"""fewstep sample."""

import json
import logging
from argparse import Namespace
from dataclasses import replace
from itertools import chain, count, product
from pathlib import Path
from typing import Any

from PIL import Image
from PIL.PngImagePlugin import PngInfo

from ..errors import FewStepError
from ..files import replacing
from ..host.models.step_hook import takes_guidance
from ..host.models.workflow import open_workflow
from ..host.sampling.pipeline import Pipeline

log = logging.getLogger("fewstep")
TEACHER_STEPS = 32


def open_pipeline(arguments: Namespace) -> Pipeline:
    """With the first adapter as its student."""
    if len(loras := dict(arguments.lora)) < len(arguments.lora):
        raise FewStepError("--lora names one file twice. Keep one.")
    workflow = open_workflow(arguments.model, arguments.workflow, tuple(arguments.text_encoder), arguments.vae)
    workflow = replace(workflow, teacher=workflow.teacher.styled(loras, arguments.clip_skip))
    try:
        arguments.output.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise FewStepError(f"--output must be a folder that can be written: {error}") from error
    adapter = next(iter(arguments.adapter), None)
    pipeline = Pipeline(workflow, adapter, arguments.guidance, arguments.size, arguments.shift)
    if missing := sorted((pipeline.info.loras if pipeline.info else {}).items() - workflow.teacher.loras.items()):
        log.warning("The adapter was trained with %s.", " ".join(f"--lora {name}={value:g}" for name, value in missing))
    return pipeline


def _settings(arguments: Namespace, pipeline: Pipeline, steps: int) -> dict[str, Any]:
    """Files by their names alone, since pictures are shared."""
    named = {key: getattr(arguments, key) for key in ("model", "workflow", "vae")}
    named["adapter"] = next(iter(arguments.adapter), None)
    return {key: Path(name).name for key, name in named.items() if name} | {
        "text_encoder": [Path(name).name for name in arguments.text_encoder],
        "loras": pipeline.workflow.teacher.loras,
        "clip_skip": arguments.clip_skip,
        "shift": arguments.shift,
        "negative_prompt": pipeline.negative_prompt,
        "guidance": pipeline.guidance,
        "steps": steps,
        "size": [pipeline.width, pipeline.height],
    }


def sample(arguments: Namespace) -> None:
    if len(arguments.adapter) > 1:
        raise FewStepError("sample takes one --adapter. To compare several, use eval.")
    pipeline = open_pipeline(arguments)
    if pipeline.is_flash and arguments.guidance is not None and not takes_guidance(pipeline.teacher.model):
        raise FewStepError("A Flash adapter's guidance is built in. Remove --guidance.")
    has_student = pipeline.student is not None
    steps = arguments.steps or (4 if has_student else TEACHER_STEPS)
    free_paths = (path for number in count() if not (path := arguments.output / f"{number:05}.png").exists())
    batches = pipeline.generate(has_student, steps, arguments.prompt, arguments.count, arguments.seed)
    places = product(enumerate(arguments.prompt, arguments.seed), range(arguments.count))
    settings = _settings(arguments, pipeline, steps)
    for picture, ((seed, prompt), index) in zip(chain.from_iterable(batches), places, strict=True):
        notes, path = PngInfo(), next(free_paths)
        notes.add_text("fewstep", json.dumps(settings | {"prompt": prompt, "seed": seed, "batch_index": index}))
        with replacing(path) as scratch:
            Image.fromarray(picture.numpy()).save(scratch, "PNG", pnginfo=notes)
        log.info("%s", path)
