"""Presents the user's teacher, on any of ComfyUI's models, to the trainer as one velocity function."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import comfy.model_patcher
import comfy.nested_tensor
import comfy.utils
import torch
from comfy.ldm.modules.attention import attention_basic
from comfy.patcher_extension import WrappersMP, add_wrapper
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from ...adapter_file import EMBEDDING_PREFIX
from ...errors import FewStepError
from ...samplers.embedding import StepEmbedding
from ...samplers.noise import Stream, to_device
from ...samplers.placement import Placement, lowered_call
from ...samplers.schedule import data_to_velocity, per_row
from ...training.config import Config
from ...training.contract import Role, TeacherPath, Trajectory, pick
from ...training.torch_internals import allow_compiled_forms
from ..capture.teacher import Teacher
from ..models.example import Example, decoded
from ..models.loading import unload_from_card
from ..models.model_schedule import placement_for, schedule_of
from ..models.step_hook import adding_to_timestep
from .blocks import BlockRunner, Kept
from .offload import Offloader
from .quantised import replace_quantised_layers
from .recording import record_sampling, resampled_sigmas
from .roles import LoraRoles, WholeModel
from .rows import Row, Unguided, is_plain
from .survey import Survey, blocks_of, watch

SMALL_LATENT = 32 * 32
COMPILED_FORMS = 128


class ComfyDenoiser:
    """Make it after `take_over`. No sampler may use the model afterwards: its layers are changed."""

    def __init__(
        self, teacher: Teacher, example: Example, config: Config, device: torch.device, dtype: torch.dtype
    ) -> None:
        """`example` is run through the model to find its blocks and its timestep embedding."""
        self.patcher, self.model, self.device, self.dtype = teacher.patcher, teacher.patcher.model, device, dtype
        self.sampler, family = teacher.rollout_sampler, teacher.family
        self.path = TeacherPath(teacher.levels, teacher.is_distilled, self.sampler.adds_noise)
        self.schedule, self._vae = schedule_of(self.model.model_sampling), teacher.vae
        is_fitted, counts = config.objective.fits_placement, config.objective.counts
        self.placement = placement_for(self.model.model_sampling, config.method, counts) if is_fitted else Placement()
        self.before_call: Callable[[], None] = lambda: None
        """Called before each pass through the model, where it may raise to abandon the work in hand."""
        plain, self._reset_patches = is_plain(teacher.own), teacher.reset_patches
        self.uses_guider = not plain and config.method != "flow" and not config.from_scratch
        self.takes_guidance = self.uses_guider or family.embeds_guidance
        self._shares_passes, self._copies = plain and family.batches, family.adds_in_place or not plain
        # A frozen base is stored in `dtype` or casts itself to it, exactly as in sampling.
        self.autocasts = config.from_scratch and dtype != torch.float32
        # Without this internal attribute, ComfyUI computes fp8 weights in a dtype of its own choice.
        self.model.manual_cast_dtype = dtype

        network = self.model.diffusion_model.eval()
        blocks = blocks_of(network)
        replace_quantised_layers(network, blocks if config.fp8_base else [], device)
        if self.autocasts:
            # Autocast would round rotary positions to bf16, which holds only every second integer past 256.
            for module in network.modules():
                if type(module).__name__ == "EmbedND":
                    module.forward = torch.autocast(device.type, enabled=False)(module.forward)
        trained: list[Role] = ["student", "critic"] if config.objective.trains_critic else ["student"]
        self.offloader = Offloader(self.model, [] if config.from_scratch else blocks, device)
        beside = len(trained) * _adapter_bytes(network, config.rank)
        self.offloader.place(self.offloader.least_share(beside) if config.offload == "auto" else config.offload)

        # From scratch the weights are raw memory until this gives them values.
        self.roles: LoraRoles | WholeModel = WholeModel(network) if config.from_scratch else LoraRoles()
        self.blocks = BlockRunner(blocks, self.roles, self.offloader, self._copies)
        self.blocks.before_recomputing = teacher.reset_patches
        outside = watch(network, lambda: self.row(example))
        self.survey = Survey.of(network, partial(self._survey_pass, self.row(example)), family.embedder)
        if config.method == "shortcut" and not self.survey.embedder:
            raise FewStepError(
                f"method: {family.name} has no timestep embedding to add a step to. Use flash.", key="method"
            )
        roles = trained if config.method == "shortcut" else []
        self.embeddings = {role: StepEmbedding(self.survey.width).to(device) for role in roles}
        if isinstance(self.roles, LoraRoles):
            self.roles.add_to(network, outside, trained, config.rank, config.lora_layers, device)
        if config.compile:
            allow_compiled_forms(COMPILED_FORMS)
            self.blocks.compile()

    def trainable(self, role: Role) -> dict[str, nn.Parameter]:
        return self.roles.trainable(role) | self._embedding_weights(role)

    def export(self) -> dict[str, Tensor]:
        return {**self.roles.export(), **self._embedding_weights("student")}

    def row(self, example: Example) -> Row:
        return Row.of(example, self._shares_passes)

    def start(self, noise: Tensor, conditions: Sequence[Row]) -> Tensor:
        """The sampler's first state. An epsilon model expects unit variance at its highest sigma."""
        first, level = conditions[0], self.path.levels[0]
        # ComfyUI's max_denoise says the same, but would synchronise with the card.
        is_top = first.example.sigmas[0] >= (1 - 1e-5) * self.schedule.to_sigma(self.schedule.levels[-1])
        latents = to_device(torch.cat([row.latent for row in conditions]), self.device)
        sigma = to_device(self.schedule.to_sigma(level), self.device)
        x = self.model.model_sampling.noise_scaling(sigma, noise * first.example.adds_noise, latents, is_top)
        return x / float(self.schedule.input_scale(level))

    def kept_by_mask(self, conditions: Sequence[Row]) -> Tensor:
        parts = [row.latent * (0 if row.mask is None else 1 - row.mask) for row in conditions]
        return to_device(torch.cat(parts), self.device)

    def roll_out(
        self, noise: Tensor, conditions: Sequence[Row], guidance: float, steps: int, seed: int = 0
    ) -> Trajectory:
        sigmas = resampled_sigmas(conditions[0].sigmas, steps)
        self.roles.switch_to("teacher")

        def run(rows: Tensor | slice, group: Sequence[Row]) -> list[Tensor]:
            first, latent = group[0], to_device(torch.cat([row.latent for row in group]), self.device)
            self.model.current_patcher, self.model.latent_shapes = self.patcher, first.shapes
            guider, own_noise = first.guided(guidance, group[1:]), noise[rows] * first.example.adds_noise
            self._reset_patches()
            sampler = self.sampler.sampler
            path = record_sampling(first, guider, sampler, sigmas, own_noise, latent, seed, self.before_call)
            return [path.states.transpose(0, 1), path.predictions.transpose(0, 1)]

        states, predictions = _by_signature(run, conditions, [row.guided_signature for row in conditions])
        return Trajectory(self.schedule.path_of(sigmas).float(), states.transpose(0, 1), predictions.transpose(0, 1))

    def samples(self, latents: Tensor, row: Row) -> Any:
        """Finished latents as a sampler returns them, for the VAE."""
        self.model.latent_shapes = row.shapes
        samples = self.model.process_latent_out(latents.float())
        if not row.example.latent.is_nested:
            return samples
        shapes = [part.shape for part in row.example.latent.unbind()]
        return comfy.nested_tensor.NestedTensor(comfy.utils.unpack_latents(samples, shapes))

    def decode(self, latents: Tensor, row: Row) -> Tensor:
        """8-bit pictures as (rows, height, width, 3). Of a video, the middle frame. The VAE leaves the card again."""
        try:
            frames = decoded(self._vae, self.samples(latents, row))
            return frames[:, frames.shape[1] // 2]
        finally:
            unload_from_card()

    def velocity(
        self,
        role: Role,
        x: Tensor,
        level: Tensor,
        conditions: Sequence[Row],
        guidance: Tensor | None = None,
        jump: Tensor | None = None,
    ) -> Tensor:
        jump = torch.zeros_like(level) if jump is None else jump
        call_level = self.placement.call_level(level, jump) if role == "student" else level
        offset = None
        if role in self.embeddings:
            scales = torch.ones_like(level) if guidance is None else guidance
            offset = self.embeddings[role](to_device(jump, self.device), to_device(scales, self.device))

        def run(rows: Tensor | slice, group: Sequence[Row]) -> list[Tensor]:
            scales, offsets = (None if each is None else each[rows] for each in (guidance, offset))
            return [self._predict(role, x[rows], level[rows], group, scales, call_level[rows], offsets)]

        return data_to_velocity(x, _by_signature(run, conditions)[0], level)

    def features(self, x: Tensor, level: Tensor, conditions: Sequence[Row]) -> list[Tensor]:
        def run(rows: Tensor | slice, group: Sequence[Row]) -> list[Tensor]:
            return self.survey.hidden_states(
                x[rows].shape, partial(self._predict, "teacher", x[rows], level[rows], group)
            )

        return _by_signature(run, conditions)

    def _survey_pass(self, row: Row, late: bool, noisy: bool) -> None:
        x = Stream("survey").normal(tuple(row.latent.shape), self.device) * noisy
        level = torch.lerp(self.path.levels[0], self.path.levels[-1], 0.6 if late else 0.3)[None]
        self._predict(self.roles.active, x, level, [replace(row, mask=None)])

    def _predict(
        self,
        role: Role,
        x: Tensor,
        level: Tensor,
        group: Sequence[Row],
        guidance: Tensor | None = None,
        call_level: Tensor | None = None,
        offset: Tensor | None = None,
    ) -> Tensor:
        """The predicted data."""
        self.before_call()
        self.roles.switch_to(role)
        first = group[0]
        self.model.current_patcher, self.model.latent_shapes = self.patcher, first.shapes
        is_guided = role == "teacher" and self.uses_guider and guidance is not None
        self._reset_patches()
        denoise = first.guided(float(guidance)) if is_guided else Unguided(group, guidance)  # type: ignore[arg-type]
        options = comfy.model_patcher.create_model_options_clone(first.options)
        if call_level is not None and not torch.equal(call_level, level):
            add_wrapper(WrappersMP.APPLY_MODEL, partial(self._lowered, level, call_level), options, True)
        if offset is not None:
            add_wrapper(WrappersMP.APPLY_MODEL, partial(self._with_step, offset), options, True)
        # On a CPU the fused attention's bf16 backward pass is slow, and a small latent needs no memory saving.
        if x.is_cpu and self.dtype == torch.bfloat16 and x.shape[2:].numel() <= SMALL_LATENT:
            options["transformer_options"].setdefault("optimized_attention_override", _plain_attention)
        s = per_row(level, x)
        noise = None if first.mask is None else (x - (1 - s) * first.latent) / s
        with ExitStack() as stack:
            if self.autocasts:
                stack.enter_context(torch.autocast(self.device.type, self.dtype))
            if self._copies:
                stack.enter_context(saved_tensors_hooks(Kept, Kept.tensor))
            scaled = x * per_row(self.schedule.input_scale(level), x)
            return first.masked(denoise, scaled, to_device(self.schedule.to_sigma(level), self.device), noise, options)

    def _with_step(self, offset: Tensor, call: Any, *args: Any, **inputs: Any) -> Any:
        """As in sampling, a ControlNet that borrows the model's embedder does not get the step size."""
        with adding_to_timestep(self.model.diffusion_model, str(self.survey.embedder), offset):
            return call(*args, **inputs)

    def _lowered(
        self, level: Tensor, lower: Tensor, call: Any, x: Tensor, sigma: Tensor, *args: Any, **inputs: Any
    ) -> Any:
        """Calls the model at a lower noise level than the true one, which a ControlNet still gets, as in sampling."""
        x, lower_sigma = lowered_call(self.schedule, x, level, lower)
        return call(x, lower_sigma.expand_as(sigma), *args, **inputs)

    def _embedding_weights(self, role: Role) -> dict[str, nn.Parameter]:
        weights = self.embeddings[role].named_parameters() if role in self.embeddings else ()
        return {EMBEDDING_PREFIX + name: weight for name, weight in weights}


def _plain_attention(_usual: Any, *args: Any, **kwargs: Any) -> Tensor:
    return attention_basic(*args, **kwargs)


def _adapter_bytes(network: nn.Module, rank: int) -> int:
    """An upper bound for one LoRA, with its gradients and its optimiser's momentum, all in fp32."""
    shapes = [weight.shape for weight in network.parameters() if len(weight.shape) > 1]
    return 3 * 4 * rank * sum(shape[0] + shape[1:].numel() for shape in shapes)


def _by_signature(
    run: Callable[[Tensor | slice, Sequence[Row]], list[Tensor]],
    conditions: Sequence[Row],
    signatures: Sequence[Hashable] = (),
) -> list[Tensor]:
    """Batches rows of equal signature. One with none runs alone: patches and ControlNets read one sigma a batch."""
    groups = defaultdict(list)
    for index, signature in enumerate(signatures or [row.signature for row in conditions]):
        groups[index if signature is None else signature].append(index)
    if len(groups) == 1:
        return run(slice(None), conditions)
    members = [torch.tensor(indices) for indices in groups.values()]
    results, order = [run(rows, pick(conditions, rows)) for rows in members], torch.cat(members).argsort()
    return [_joined(parts)[order] for parts in zip(*results, strict=True)]


def _joined(parts: Sequence[Tensor]) -> Tensor:
    """Hidden states that include the prompt's tokens differ in length. Those tokens mostly come first."""
    shortest = min(part.shape[-1] for part in parts)
    return torch.cat([part[..., part.shape[-1] - shortest :] for part in parts])
