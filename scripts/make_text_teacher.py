"""Makes demo/cifar10_text.safetensors, in about 30 minutes on one core with bf16 instructions."""

import argparse
from pathlib import Path

import pack


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--comfyui", type=Path)
    pack.start(parser.parse_args().comfyui, "cpu")
    from fewstep.files import write_tensors
    from fewstep.host.builtin.cifar10_text import WEIGHTS
    from text_teacher.captions import label_pictures
    from text_teacher.prompt_path import train_prompt_path
    from text_teacher.samples import all_samples

    pictures = all_samples(pack.ROOT / "runs/cifar10_text")
    write_tensors(WEIGHTS, train_prompt_path(pictures, label_pictures(pictures)), {})


if __name__ == "__main__":
    main()
