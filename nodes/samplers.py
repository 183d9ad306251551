"""The sampler nodes."""

from typing import Any, get_args

from comfy_api.latest import io
from torch import Tensor

from ..errors import FewStepError
from ..host.sampling.own_samplers import Latent, Spacing, plan_for, plan_for_adapter, run_sampler
from ..host.sampling.rules import READS_NEGATIVE, leave_out_distilled
from ..host.sampling.student import loaded_adapter
from ..samplers.schedule import FINEST_STEPS
from .common import CATEGORY


def _step_inputs() -> list[io.Input]:
    return [
        io.Int.Input(
            "steps", default=4, min=1, max=FINEST_STEPS, tooltip="Model calls. The loader shows the trained counts."
        ),
        io.Float.Input(
            "denoise",
            default=1.0,
            min=0.0,
            max=1.0,
            step=0.01,
            tooltip="1 starts from pure noise. Less keeps more of the input latent, and 0 returns it unchanged.",
        ),
    ]


def _schedule_input() -> io.Input:
    return io.Combo.Input(
        "schedule",
        options=list(get_args(Spacing)),
        default="adapter",
        optional=True,
        tooltip="For Flash: the adapter's trained points, diffusers' LCMScheduler, or the authors' for SD3.",
    )


def _guidance_input(optional: bool) -> io.Input:
    tooltip = "A Shortcut adapter's CFG, within the range that the patch node shows. 0 leaves it to that node."
    return io.Float.Input("guidance", default=0.0, min=0.0, max=30.0, step=0.1, optional=optional, tooltip=tooltip)


def _negative_input(also: str = "") -> io.Input:
    tooltip = f"For a model patch that reads it, such as Normalized Attention Guidance{also}."
    return io.Conditioning.Input("negative", optional=True, tooltip=tooltip)


def _schema(node_id: str, title: str, description: str, loader: str, *more: io.Input) -> io.Schema:
    return io.Schema(
        node_id=node_id,
        display_name=title,
        category=CATEGORY,
        description=description,
        inputs=[
            io.Model.Input("model", tooltip=f"From {loader}."),
            io.Conditioning.Input("positive", tooltip="The prompt, with any ControlNet or inpainting conditioning."),
            io.Latent.Input("latent_image", tooltip="An empty latent, or an encoded image with or without a mask."),
            io.Int.Input(
                "seed", default=0, min=0, max=2**64 - 1, control_after_generate=True, tooltip="The seed of the noise."
            ),
            *_step_inputs(),
            *more,
        ],
        outputs=[io.Latent.Output(tooltip="The finished latent.")],
    )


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


def _run(
    model: Any, plan: tuple[Any, Tensor], positive: Any, latent: Latent, seed: int, negative: Any, cfg: float = 1.0
) -> io.NodeOutput:
    _require_negative_to_act(model, negative, cfg)
    if len(plan[1]) and plan[1][-1] > 0:
        raise FewStepError("This adapter stops before the picture is done: sample it with KSampler (Advanced).")
    return io.NodeOutput(run_sampler(model, plan, positive, latent, seed, negative, cfg))


class FewStepFlashSampler(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return _schema(
            "FewStepFlashSampler",
            "FewStep Flash Sampler",
            "Samples a Flash adapter: one model call per step, and no CFG.",
            "FewStep Flash Loader",
            _schedule_input(),
            _negative_input(),
        )

    @classmethod
    def execute(
        cls, model: Any, positive: Any, latent_image: Latent, seed: int, steps: int, denoise: float,
        schedule: Spacing = "adapter", negative: Any = None,
    ) -> io.NodeOutput:  # fmt: skip
        plan = plan_for("flash", model, steps, denoise, spacing=schedule)
        return _run(model, plan, positive, latent_image, seed, negative)


class FewStepShortcutSampler(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return _schema(
            "FewStepShortcutSampler",
            "FewStep Shortcut Sampler",
            "Samples a Shortcut adapter at the guidance that the patch node sets.",
            "FewStep Shortcut Patch",
            _negative_input(f", or for cfg at {FINEST_STEPS} steps"),
            io.Float.Input(
                "cfg",
                default=1.0,
                min=1.0,
                max=30.0,
                step=0.1,
                optional=True,
                tooltip=f"Leave at 1. At {FINEST_STEPS} steps, ordinary CFG against the negative prompt.",
            ),
        )

    @classmethod
    def execute(
        cls, model: Any, positive: Any, latent_image: Latent, seed: int, steps: int, denoise: float,
        negative: Any = None, cfg: float = 1.0,
    ) -> io.NodeOutput:  # fmt: skip
        return _run(model, plan_for("shortcut", model, steps, denoise), positive, latent_image, seed, negative, cfg)


class FewStepGuidedShortcutSampler(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return _schema(
            "FewStepGuidedShortcutSampler",
            "FewStep Guided Shortcut Sampler",
            "Samples a Shortcut adapter with a guidance slider, at one model call per step.",
            "FewStep Shortcut Patch",
            _guidance_input(optional=False),
            _negative_input(),
        )

    @classmethod
    def execute(
        cls, model: Any, positive: Any, latent_image: Latent, seed: int, steps: int, denoise: float, guidance: float,
        negative: Any = None,
    ) -> io.NodeOutput:  # fmt: skip
        plan = plan_for("shortcut", model, steps, denoise, guidance or None)
        return _run(model, plan, positive, latent_image, seed, negative)


class FewStepCustomSampler(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="FewStepCustomSampler",
            display_name="FewStep Custom Sampler",
            category=CATEGORY,
            description="The sampler and sigmas of the model's adapter, for SamplerCustomAdvanced with a BasicGuider.",
            inputs=[
                io.Model.Input("model", tooltip="From a FewStep patch or loader. Give the guider the same."),
                *_step_inputs(),
                _guidance_input(optional=True),
                _schedule_input(),
            ],
            outputs=[
                io.Sampler.Output(tooltip="Flash or Shortcut, as the adapter needs."),
                io.Sigmas.Output(tooltip="The noise levels of the steps."),
            ],
        )

    @classmethod
    def execute(
        cls, model: Any, steps: int, denoise: float, guidance: float = 0.0, schedule: Spacing = "adapter"
    ) -> io.NodeOutput:
        return io.NodeOutput(*plan_for_adapter(model, steps, denoise, guidance or None, schedule))
