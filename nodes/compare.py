"""The node that ranks adapters against the user's own settings and the best plain sampler."""

from collections import defaultdict
from contextlib import suppress
from os.path import splitext
from typing import Any

import comfy.samplers
import comfy.utils
import numpy as np
import torch
from comfy_api.latest import io

from ..adapter_file import read_adapter_info
from ..errors import FewStepError
from ..evaluation.judge import Comparison, Judge
from ..evaluation.metrics import Dino, pixel_features
from ..evaluation.score import LEAST_FOR_KID
from ..evaluation.verdict import verdict
from ..host.models.families import family_of
from ..host.models.paper import without_step_input
from ..host.sampling.adapters import adapter_names, adapter_path, as_trained, loaded_adapter
from ..host.sampling.prompted import prompted_generator
from ..host.sampling.solvers import Solver
from ..samplers.schedule import FINEST_STEPS
from .common import NONE, Node, adapter_times, guidance_input, seed_input

ADAPTERS = ("adapter", "adapter_2", "adapter_3")
MAX_PROMPTS, MAX_PICTURES = 16, 128
# A model of pictures this small draws so many in no time.
SMALL_SIDE, SMALL_COUNT = 256, 8
DOWNLOAD_SECONDS = 60
NOT_RANKED = "Not ranked: DINOv2, which scores the pictures, could not be downloaded. Connect, and change the seed."


class FewStepCompare(Node):
    description = "Ranks up to three adapters against your own settings and the best plain sampler."
    outputs = (
        io.Image.Output(display_name="comparison", tooltip="Your row, then the others from the best down."),
        io.Image.Output(display_name="images", tooltip="Every picture at full size, row by row."),
    )
    # ComfyUI then sends its text again whenever the graph runs, also from the cache.
    is_output_node = True

    @classmethod
    def inputs(cls) -> list[io.Input]:
        adapter = "One of ours, or an accelerator LoRA such as DMD2, LCM or Lightning, which gets its own sampler."
        side = "In pixels. 0 takes the usual one for the model's family."
        count = "Pictures in a row. A verdict needs 16. 0 is one for each prompt, and 8 or more if they are small."
        stock, own = comfy.samplers.KSampler, "Your usual one, for the top row."
        return [
            io.Model.Input("model", tooltip="The teacher, with your LoRAs and without any few-step adapter."),
            io.Clip.Input("clip", tooltip="Encodes the prompts."),
            io.Vae.Input("vae", tooltip="Decodes the pictures."),
            io.String.Input("prompts", multiline=True, tooltip=f"One a line, up to {MAX_PROMPTS}."),
            *(io.Combo.Input(name, options=[NONE, *adapter_names()], tooltip=adapter) for name in ADAPTERS),
            io.Int.Input("steps", default=4, min=1, max=FINEST_STEPS, tooltip="For all but the top row."),
            io.Int.Input("teacher_steps", default=32, min=1, max=1000, tooltip="Your usual steps."),
            guidance_input("0 is the first adapter's.", "cfg", optional=False),
            io.Int.Input("width", default=0, min=0, max=8192, step=16, tooltip=side),
            io.Int.Input("height", default=0, min=0, max=8192, step=16, tooltip=side),
            seed_input("Of the first prompt.", 2**63),
            io.Int.Input("count", default=0, min=0, max=MAX_PICTURES, optional=True, tooltip=count),
            io.String.Input("negative", default="", multiline=True, optional=True, tooltip="Your usual negative."),
            io.Combo.Input("sampler_name", options=stock.SAMPLERS, default="euler", optional=True, tooltip=own),
            io.Combo.Input("scheduler", options=stock.SCHEDULERS, default="simple", optional=True, tooltip=own),
        ]

    @classmethod
    def fingerprint_inputs(cls, **values: Any) -> list[int]:
        return adapter_times(values)

    @classmethod
    def execute(
        cls, model: Any, clip: Any, vae: Any, prompts: str, steps: int, teacher_steps: int, cfg: float, width: int,
        height: int, seed: int, count: int = 0, negative: str = "", sampler_name: str = "euler",
        scheduler: str = "simple", **chosen: str,
    ) -> io.NodeOutput:  # fmt: skip
        lines = [line.strip() for line in prompts.splitlines() if line.strip()] or [""]
        if len(lines) > MAX_PROMPTS:
            raise FewStepError(f"prompts: there are {len(lines)}, and {MAX_PROMPTS} fit. For more, use fewstep eval.")
        if (loaded := loaded_adapter(model)) and not loaded.is_built_in:
            raise FewStepError(f"model already has {loaded.name}. Wire the model from before that loader.")
        paths = {splitext(name)[0]: adapter_path(name) for key in ADAPTERS if (name := chosen[key]) != NONE}
        family, info = family_of(model), next(map(read_adapter_info, paths.values()), None)
        size = (width or family.resolution, height or family.resolution)
        generator = prompted_generator(
            as_trained(without_step_input(model), info), clip, vae, lines, size=size, steps=teacher_steps, seed=seed,
            guidance=cfg or (info.default_guidance if info else family.usual_guidance),
            negative=negative or (info.negative_prompt if info else ""), solver=Solver(sampler_name, scheduler),
        )  # fmt: skip
        setups = [setup for name, path in paths.items() for setup in generator.adapter(path, [steps], name)]
        count = count or max(len(lines), SMALL_COUNT if max(size) <= SMALL_SIDE else 1)
        dino = None
        with suppress(FewStepError):
            dino = Dino(torch.device("cpu"), DOWNLOAD_SECONDS)
        judge = Judge(count, count, {"scores": dino or pixel_features}, comfy.utils.ProgressBar(1).update_absolute)
        untrained = [setup for path in list(paths.values())[:1] for setup in generator.untrained(path, steps)]
        comparison = judge.compare(generator.own(), generator.plain, setups, plain_steps=[steps], untrained=untrained)
        sheet = comparison.picture(generator.first_captions(min(count, MAX_PROMPTS)), has_scores=bool(dino))
        rows = [comparison.own, *comparison.ranked()] if dino else comparison.rows
        pictures = torch.stack([picture for row in rows for picture in row.shown])
        text = ranking(comparison) if dino else NOT_RANKED
        return io.NodeOutput(torch.from_numpy(np.array(sheet))[None] / 255, pictures / 255, ui={"text": [text]})


def ranking(comparison: Comparison) -> str:
    """What is sure comes first, since the node shows few lines."""
    ranked, leaders = comparison.ranked(), comparison.leaders()
    if len(comparison.own.score.likenesses) < LEAST_FOR_KID:
        lines = ["Too few pictures to rank them surely."]
    elif len(leaders) > 1:
        lines = [f"Too close to call: {' or '.join(f'{row.setup}' for row in leaders)}."]
    else:
        lines = [f"Best: {leaders[0].setup}."]
    for place, row in enumerate(ranked, 1):
        lines.append(f"{place}. {row.setup}: {row}, {comparison.speed(row):.1f}x the speed")
    adapters = [row for row in ranked if row in comparison.judged]
    # Adapters that are level each get a verdict, and share one that is the same for both.
    names = defaultdict(list)
    for row in [row for row in adapters if row in leaders] or adapters[:1]:
        names[verdict(comparison, row, "count")].append(row.setup.name)
    lines += [f"\n{', '.join(level)}: {said}" for said, level in names.items()]
    return "\n".join(lines)
