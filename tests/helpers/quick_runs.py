"""A run of a few updates on the demo model."""

import json

from fewstep.files import read_tensors
from fewstep.host.builtin import demo

QUICK = {
    "method": "shortcut", "model": "demo", "data": str(demo.FOLDER / "prompts.txt"), "steps": 4, "batch_size": 4,
    "rank": 4, "teacher_steps": 3, "rollout_reuse": 3, "save_every": 1, "report_samples": 0, "device": "cpu",
    "adversarial": 1, "dmd": 1,
}  # fmt: skip
LIGHT = QUICK | {"adversarial": 0, "dmd": 0, "perceptual": 0, "batch_size": 2, "check_teacher": False}
LIGHT |= {"preview_every": 0, "for_steps": 4}


def write_config(output, **settings):
    path = output.with_suffix(".yaml")
    path.write_text(json.dumps(QUICK | {"output": str(output)} | settings))
    return path


def saved_step(output):
    path = output / "state.safetensors"
    return int(read_tensors(path)["step"]) if path.exists() else 0
