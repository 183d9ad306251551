"""The sampler nodes."""

from typing import Any, get_args

from comfy_api.latest import io

from ..errors import FewStepError
from ..host.sampling.own_samplers import Latent, Spacing, plan_for, plan_for_adapter, run_sampler
from ..host.sampling.rules import READS_NEGATIVE, leave_out_distilled
from ..host.sampling.student import loaded_adapter
from ..samplers.schedule import FINEST_STEPS
from .common import Node, guidance_input, seed_input

TOOLTIPS = {
    "steps": "Model calls. The loader shows the trained counts.",
    "denoise": "1 starts from pure noise. Less keeps more of the input latent, and 0 returns it unchanged.",
    "schedule": "For Flash: the adapter's trained points, diffusers' LCMScheduler, or the authors' for SD3.",
    "guidance": "A Shortcut adapter's CFG, within the range that the patch node shows. 0 leaves it to that node.",
    "negative": "For a model patch that reads it, such as Normalized Attention Guidance.",
    "cfg": f"Leave at 1. At {FINEST_STEPS} steps, ordinary CFG against the negative prompt.",
}
STEPS = io.Int.Input("steps", default=4, min=1, max=FINEST_STEPS, tooltip=TOOLTIPS["steps"])
DENOISE = io.Float.Input("denoise", default=1.0, min=0.0, max=1.0, step=0.01, tooltip=TOOLTIPS["denoise"])
SCHEDULE = io.Combo.Input("schedule", options=list(get_args(Spacing)), optional=True, tooltip=TOOLTIPS["schedule"])
NEGATIVE = io.Conditioning.Input("negative", optional=True, tooltip=TOOLTIPS["negative"])
CFG = io.Float.Input("cfg", default=1.0, min=1.0, max=30.0, step=0.1, optional=True, tooltip=TOOLTIPS["cfg"])


def _require_negative_to_act(model: Any, negative: Any, cfg: float) -> None:
    options, adapter = dict(model.model_options), loaded_adapter(model)
    if adapter and adapter.info:
        leave_out_distilled(options, adapter.info)
    patch_reads_it = options.get(READS_NEGATIVE, False)
    if negative is None and cfg != 1:
        raise FewStepError("cfg above 1 needs a negative prompt. Connect one, or set cfg to 1.")
    if negative is None and patch_reads_it:
        raise FewStepError("A patch on this model reads the negative prompt. Connect one; its text may be empty.")
    if negative is not None and cfg == 1 and not patch_reads_it:
        raise FewStepError("A negative prompt does nothing at cfg 1: disconnect it, or train it into the adapter.")


class Sampler(Node):
    """The sampler nodes differ only in their method, and in which of the optional inputs they offer."""

    method: str
    own_inputs: tuple[io.Input, ...]
    outputs = (io.Latent.Output(tooltip="The finished latent."),)

    @classmethod
    def inputs(cls) -> list[io.Input]:
        return [
            io.Model.Input("model", tooltip=f"From the FewStep node that loads a {cls.method.title()} adapter."),
            io.Conditioning.Input("positive", tooltip="The prompt, with any ControlNet or inpainting conditioning."),
            io.Latent.Input("latent_image", tooltip="An empty latent, or an encoded image with or without a mask."),
            seed_input("The seed of the noise.", 2**64 - 1),
            STEPS,
            DENOISE,
            *cls.own_inputs,
        ]

    @classmethod
    def execute(
        cls, model: Any, positive: Any, latent_image: Latent, seed: int, steps: int, denoise: float,
        guidance: float = 0.0, schedule: Spacing = "adapter", negative: Any = None, cfg: float = 1.0,
    ) -> io.NodeOutput:  # fmt: skip
        sampler, sigmas = plan_for(cls.method, model, steps, denoise, guidance or None, schedule)
        _require_negative_to_act(model, negative, cfg)
        if len(sigmas) and sigmas[-1] > 0:
            raise FewStepError("This adapter stops before the picture is done: sample it with KSampler (Advanced).")
        return io.NodeOutput(run_sampler(model, (sampler, sigmas), positive, latent_image, seed, negative, cfg))


class FewStepFlashSampler(Sampler):
    description = "Samples a Flash adapter: one model call per step, and no CFG."
    method = "flash"
    own_inputs = (SCHEDULE, NEGATIVE)


class FewStepShortcutSampler(Sampler):
    description = "Samples a Shortcut adapter at the guidance that the patch node sets."
    method = "shortcut"
    own_inputs = (NEGATIVE, CFG)


class FewStepGuidedShortcutSampler(Sampler):
    description = "Samples a Shortcut adapter with a guidance slider, at one model call per step."
    method = "shortcut"
    own_inputs = (guidance_input(TOOLTIPS["guidance"], optional=False), NEGATIVE)


class FewStepCustomSampler(Node):
    description = "The sampler and sigmas of the model's adapter, for SamplerCustomAdvanced with a BasicGuider."
    outputs = (
        io.Sampler.Output(tooltip="Flash or Shortcut, as the adapter needs."),
        io.Sigmas.Output(tooltip="The noise levels of the steps."),
    )

    @classmethod
    def inputs(cls) -> list[io.Input]:
        model = io.Model.Input("model", tooltip="From a FewStep patch or loader. Give the guider the same.")
        return [model, STEPS, DENOISE, guidance_input(TOOLTIPS["guidance"]), SCHEDULE]

    @classmethod
    def execute(
        cls, model: Any, steps: int, denoise: float, guidance: float = 0.0, schedule: Spacing = "adapter"
    ) -> io.NodeOutput:
        return io.NodeOutput(*plan_for_adapter(model, steps, denoise, guidance or None, schedule))
