"""fewstep sample."""

import logging
from argparse import Namespace
from itertools import count

from PIL import Image

from ..errors import FewStepError
from ..host.models.loading import ModelFiles
from ..host.models.step_hook import takes_guidance
from ..host.sampling.pipeline import Pipeline

log = logging.getLogger("fewstep")
TEACHER_STEPS = 32


def open_pipeline(arguments: Namespace) -> Pipeline:
    files = ModelFiles.find(arguments.model, tuple(arguments.text_encoder), arguments.vae)
    try:
        arguments.output.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise FewStepError(f"--output must be a folder that can be written: {error}") from error
    return Pipeline(files, arguments.adapter, arguments.guidance, arguments.size)


def sample(arguments: Namespace) -> None:
    pipeline = open_pipeline(arguments)
    if pipeline.is_flash and arguments.guidance is not None and not takes_guidance(pipeline.teacher.model):
        raise FewStepError("A Flash adapter's guidance is built in. Remove --guidance.")
    has_student = pipeline.student is not None
    steps = arguments.steps or (4 if has_student else TEACHER_STEPS)
    free_paths = (path for number in count() if not (path := arguments.output / f"{number:05}.png").exists())
    for pictures in pipeline.generate(has_student, steps, arguments.prompt, arguments.count, arguments.seed):
        for picture in pictures:
            Image.fromarray(picture.numpy()).save(path := next(free_paths))
            log.info("%s", path)
