"""fewstep sample, and the teacher that it shares with eval."""

import json
import logging
from argparse import Namespace
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import count
from pathlib import Path
from typing import Any

from PIL import Image
from PIL.PngImagePlugin import PngInfo

from ..adapter_file import digest, read_adapter_info
from ..errors import FewStepError
from ..files import replacing
from ..host.capture.shorthand import Source
from ..host.capture.teacher import Teacher
from ..host.models.example import Example
from ..host.sampling.adapters import adapter_path, as_trained
from ..host.sampling.drawing import ImageGenerator
from ..host.sampling.prompted import KEPT_PROMPTS
from ..host.sampling.solvers import EULER
from ..host.sampling.teacher_match import missing_loras

log = logging.getLogger("fewstep")
STUDENT_STEPS = 4
FRAME_MILLISECONDS = 62


def adapter_file(name: str) -> Path:
    return path if (path := Path(name).expanduser()).is_file() else adapter_path(name)


def adapter_files(arguments: Namespace) -> list[Path]:
    return list(map(adapter_file, dict.fromkeys(arguments.adapter)))


def open_generator(arguments: Namespace, prompts_for: Callable[[Teacher], Sequence[str]]) -> ImageGenerator:
    """Loads the teacher. Settings that the command and its workflow leave open follow the first adapter's."""
    if len(loras := dict(arguments.lora)) < len(arguments.lora):
        raise FewStepError("--lora names one file twice. Keep one.")
    try:
        arguments.output.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise FewStepError(f"--output must be a folder that can be written: {error}") from error
    info = next(map(read_adapter_info, adapter_files(arguments)), None)
    if arguments.guidance is not None and not 1 <= arguments.guidance <= 30:
        raise FewStepError(f"--guidance must be from 1 to 30, not {arguments.guidance:g}.")
    if arguments.shift is not None and not 0 < arguments.shift <= 100:
        raise FewStepError(f"--shift must be above 0 and at most 100, not {arguments.shift:g}.")
    flags = ("model", "workflow", "vae", "clip_skip", "shift", "sampler", "prompt_input", "text_encoder", "skip")
    keys: dict[str, Any] = {key: getattr(arguments, key) for key in flags} | {"loras": loras}
    trained = None if arguments.workflow else info
    guidance = arguments.guidance or (trained and trained.default_guidance)
    negative = arguments.negative_prompt or (trained and trained.negative_prompt) or None
    keys |= {} if arguments.workflow else {"task": "text", "frames": 1}
    teacher = Teacher(Source(**keys, guidance=(guidance, guidance) if guidance else None, negative_prompt=negative))
    if info and (note := missing_loras(teacher.patcher, info)):
        log.warning("%s Set it with --lora NAME=STRENGTH.", note)
    if info and info.negative_digest != digest(teacher.negative_prompt) and arguments.command == "eval":
        log.warning("The adapter was trained with another negative prompt. Give it as --negative-prompt.")
    captions, model = prompts_for(teacher), as_trained(teacher.patcher, info)

    @lru_cache(KEPT_PROMPTS)
    def example(number: int) -> Example:
        own = teacher.example(captions[number], arguments.size and tuple(arguments.size))
        if model is teacher.patcher:
            return own
        # The graph's sigmas know nothing of the adapter's shift.
        return replace(EULER.applied(own.on(model), len(own.sigmas) - 1), sampler=own.sampler)

    return ImageGenerator(captions, example, teacher.vae, arguments.seed)


def _settings(arguments: Namespace) -> dict[str, Any]:
    """Files by their names alone, since pictures are shared."""
    named = {key: getattr(arguments, key) for key in ("model", "workflow", "vae")}
    named["adapter"] = next(iter(arguments.adapter), None)
    return {key: Path(name).name for key, name in named.items() if name} | {
        "text_encoder": [Path(name).name for name in arguments.text_encoder],
        "loras": {Path(name).name: strength for name, strength in arguments.lora},
        **{key: getattr(arguments, key) for key in ("clip_skip", "shift", "negative_prompt")},
    }


def sample(arguments: Namespace) -> None:
    if len(adapters := adapter_files(arguments)) > 1:
        raise FewStepError("sample takes one --adapter. To compare several, use eval.")
    generator = open_generator(arguments, lambda _: arguments.prompt)
    if adapters:
        info = read_adapter_info(adapters[0])
        has_slider = (info and info.method != "flash") or generator.example(0).embedded_guidance is not None
        if arguments.guidance is not None and not has_slider:
            raise FewStepError("A Flash adapter's guidance is built in. Remove --guidance.")
        steps = arguments.steps or (info.usual_steps if info else STUDENT_STEPS)
        [setup] = generator.adapter(adapters[0], [steps], "Adapter")
    else:
        setup = generator.solver(EULER, arguments.steps) if arguments.steps else generator.own()
    settings = _settings(arguments) | {"guidance": generator.example(0).guidance, "steps": setup.steps}
    free_paths = (path for number in count() if not (path := arguments.output / f"{number:05}.png").exists())
    for batch in setup.draw(arguments.count * len(generator.captions)):
        for number, frames in zip(batch.numbers, batch.pictures, strict=True):
            index, prompt = divmod(number, len(generator.captions))
            first, *rest = (Image.fromarray(frame.numpy()) for frame in frames)
            own = {"size": first.size, "prompt": batch.caption, "seed": generator.seed + prompt, "batch_index": index}
            notes, path = PngInfo(), next(free_paths)
            notes.add_text("fewstep", json.dumps(settings | own))
            with replacing(path) as scratch:
                first.save(
                    scratch, "PNG", pnginfo=notes, save_all=bool(rest), append_images=rest, duration=FRAME_MILLISECONDS
                )
            log.info("%s", path)
