"""Puts a config's model, data and objective together, ready to train."""

import gc
from functools import lru_cache
from pathlib import Path
from typing import Any

import comfy.model_management
import torch
from accelerate import Accelerator
from torch import Tensor

from ...adapter_file import AdapterInfo, write_adapter
from ...errors import FewStepError
from ...files import ADAPTER_NAME, MODEL_NAME, digest_files, write_tensors
from ...training.config import Config
from ...training.contract import Batch
from ...training.data.dataset import Dataset
from ...training.data.images import Size
from ...training.data.order import Order
from ...training.objectives import build_objective
from ...training.optimizers import Average
from ...training.teacher import Examples
from ...training.trainer import Trainer
from ..models import demo
from ..models.families import Family
from ..models.fingerprint import take_fingerprint
from ..models.loading import ModelFiles, find_file, load_control
from ..models.model_schedule import shifted
from .conditioning import ComfyEncoder, make_row, require_task_fits
from .denoiser import ComfyDenoiser


def compute_dtype(config: Config, device: torch.device) -> torch.dtype:
    """bf16 where the hardware has it: emulated, it is slower than fp32."""
    if config.precision != "auto":
        return torch.bfloat16 if config.precision == "bf16" else torch.float32
    native = torch.cuda.is_bf16_supported(False) if device.type == "cuda" else torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if native else torch.float32


def family_defaults(family: Family, config: Config) -> dict[str, Any]:
    defaults = dict(family.defaults)
    if config.from_scratch:
        defaults |= {"guidance": 1, "fp8_base": False}
    elif config.method == "shortcut":
        defaults["guidance"] = family.guidance
    elif config.method == "flash" and family.usual_guidance > 1:
        # A Flash student is not told the scale, so a wide range would only blur its target.
        defaults["guidance"] = (0.75 * family.usual_guidance, 1.25 * family.usual_guidance)
    return defaults


class Workbench:
    """The steps, in order: construct, `open_data`, encode the data, `make_trainer`."""

    def __init__(self, config: Config, accelerator: Accelerator, files: ModelFiles | None = None) -> None:
        self.accelerator, self.device = accelerator, accelerator.device
        self.dtype = compute_dtype(config, self.device)
        self.files = files or ModelFiles.find(config.model, config.text_encoder, config.vae, config.from_scratch)
        control_path = find_file("control", config.control, "controlnet") if config.control else None
        self.family = self.files.peek_family(for_training=True)
        self.config = config = config.with_defaults(family_defaults(self.family, config))
        if config.frames > 1 and not self.family.is_video:
            raise FewStepError(f"frames: {self.family.name} is not a video model. Remove the key.")
        if self.files.architecture and config.resolution != demo.PIXELS:
            raise FewStepError(f"resolution: the demo model works at {demo.PIXELS} only. Remove the key.")

        storage = torch.float32 if config.from_scratch else torch.float8_e4m3fn if config.fp8_base else self.dtype
        patcher = self.files.load_model(storage)
        self.model = patcher.model
        require_task_fits(self.model, config)
        if config.shift is not None:
            self.model.model_sampling = shifted(self.model.model_sampling, config.shift)
        self.fingerprint = {} if config.from_scratch else take_fingerprint(patcher)
        self.control = load_control(control_path, patcher) if control_path else None
        self.digests = self.files.digests() | ({"control": digest_files(control_path)} if control_path else {})
        version = "demo" if self.files.architecture else f"{self.digests['text_encoder']} {self.digests['vae']}"
        self.encoder = ComfyEncoder(
            lambda: self.files.load_clip(self.family), self.files.load_vae, self.model, version, self.dtype
        )

    def open_data(self, cache: Path, confine_to: Path | None = None) -> Dataset:
        self.dataset = Dataset(self.config, cache, self.encoder.version)
        self.dataset.check(confine_to, quiet=not self.accelerator.is_main_process)
        self._text = lru_cache(maxsize=64)(self.dataset.text)
        self.order = Order(
            list(self.dataset.buckets().values()),
            self.config.batch_size,
            self.config.seed,
            self.accelerator.process_index,
            self.accelerator.num_processes,
        )
        return self.dataset

    def make_trainer(self) -> Trainer:
        self.encoder.unload()
        gc.collect()
        config = self.config
        # Every process starts from the same weights.
        torch.manual_seed(config.seed)
        self.net = ComfyDenoiser(self.model, self.family, config, self.device, self.dtype, self.control)
        student = self.net.trainable("student")
        self.average = Average(student, config.ema)
        self.examples = Examples(
            self.net, lambda draw: self.batch(self.order.items(draw)), config, self.accelerator.process_index
        )
        objective = build_objective(self.examples, self.average)
        return Trainer(objective, student, self.average, config, self.accelerator, self.dtype)

    def batch(self, numbers: list[int]) -> Batch:
        rows, latents, negative = [], [], self._text(self.config.negative_prompt)
        for caption, size, pictures in map(self.dataset.item, numbers):
            shape = tuple(pictures["latent"].shape) if pictures else self._empty_shape(size)
            rows.append(make_row(self.model, self._text(caption), negative, pictures, shape))
            latents += [pictures["latent"]] if pictures else []
        data = self.model.process_latent_in(torch.cat(latents)).to(self.device, non_blocking=True) if latents else None
        return Batch(rows, (len(rows), *shape[1:]), data)

    @torch.no_grad()
    def decode(self, latents: Tensor) -> Tensor:
        """8-bit pictures as (rows, height, width, 3). Of a video, the middle frame."""
        pictures = self.encoder.vae.decode(self.model.process_latent_out(latents.float()))
        if pictures.ndim == 5:
            pictures = pictures[:, pictures.shape[1] // 2]
        comfy.model_management.unload_all_models()
        return (pictures.float().cpu().clamp(0, 1) * 255).round().byte()

    @property
    def usual_guidance(self) -> float:
        low, high = self.config.guidance
        return self.family.usual_guidance if low <= self.family.usual_guidance <= high else (low + high) / 2

    def export(self, folder: Path) -> Path:
        config = self.config
        info = AdapterInfo(
            method=config.method,
            family=self.family.name,
            fingerprint=self.fingerprint,
            shift=config.shift,
            guidance=config.guidance,
            default_guidance=self.usual_guidance,
            negative_prompt=config.negative_prompt,
            task=config.task,
        )
        with self.average.applied():
            write_adapter(folder / ADAPTER_NAME, self.net.export(), info)
            if config.from_scratch:
                weights = {name: weight.half() for name, weight in self.model.diffusion_model.state_dict().items()}
                architecture = self.files.architecture
                write_tensors(
                    folder / MODEL_NAME, weights, {demo.ARCHITECTURE_KEY: architecture} if architecture else {}
                )
        return folder / ADAPTER_NAME

    def _empty_shape(self, size: Size) -> tuple[int, ...]:
        latent_format = self.model.latent_format
        frames = ((self.config.frames - 1) // 4 + 1,) if latent_format.latent_dimensions == 3 else ()
        return (1, latent_format.latent_channels, *frames, size[1] // 8, size[0] // 8)
