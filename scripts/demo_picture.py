"""Draws the demo's comparison: python scripts/demo_picture.py SHORTCUT_ADAPTER PICTURE [COMFYUI]"""

import sys
from pathlib import Path

import pack


def draw(adapter: str, path: Path) -> None:
    from fewstep.evaluation.pictures import comparison_picture, steps_label
    from fewstep.host.models.demo import CLASSES
    from fewstep.host.models.loading import ModelFiles
    from fewstep.host.sampling.pipeline import Pipeline

    shortcut, flash = (Pipeline(ModelFiles.find("demo"), name) for name in (adapter, "demo_flash.safetensors"))
    samplers = [("Teacher", shortcut, (32, 1, 4)), ("Shortcut", shortcut, (1, 2, 4)), ("Flash", flash, (1, 4))]
    rows = {
        steps_label(who, steps): [batch[0] for batch in pipeline.generate(who != "Teacher", steps, CLASSES, 1, 0)]
        for who, pipeline, counts in samplers
        for steps in counts
    }
    comparison_picture(rows, CLASSES).save(path)


if __name__ == "__main__":
    pack.start(Path(sys.argv[3]) if len(sys.argv) > 3 else None)
    draw(sys.argv[1], Path(sys.argv[2]))
