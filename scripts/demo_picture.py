"""Draws the demo's comparison: python scripts/demo_picture.py SHORTCUT_ADAPTER PICTURE [COMFYUI]"""

import sys
from pathlib import Path

import pack


def draw(adapter: str, path: Path) -> None:
    from built_in import generator_of, pictures, student
    from fewstep.evaluation.pictures import comparison_picture, steps_label
    from fewstep.host.builtin.demo import CLASSES
    from fewstep.host.sampling.solvers import EULER

    generator = generator_of("demo", CLASSES)
    setups = {("Teacher", steps): generator.solver(EULER, steps) for steps in (32, 1, 4)}
    setups |= {("Shortcut", steps): student(generator, Path(adapter).resolve(), steps) for steps in (1, 2, 4)}
    setups |= {("Flash", steps): student(generator, "demo_flash.safetensors", steps) for steps in (1, 4)}
    rows = {steps_label(*label): list(pictures(setup, len(CLASSES))) for label, setup in setups.items()}
    comparison_picture(rows, CLASSES).save(path)


if __name__ == "__main__":
    pack.start(Path(sys.argv[3]) if len(sys.argv) > 3 else None)
    draw(sys.argv[1], Path(sys.argv[2]))
