"""Puts a loaded base, its encoded data and an objective together, ready to train."""

import gc
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from accelerate import Accelerator

from ...adapter_file import AdapterInfo, write_adapter
from ...files import ADAPTER_NAME, MODEL_NAME, write_tensors
from ...samplers.noise import Streams
from ...training.contract import Batches
from ...training.data.dataset import Dataset
from ...training.data.order import Order
from ...training.data.read_ahead import ReadAhead
from ...training.objectives import build_objective
from ...training.optimizers import Ema
from ...training.passes import SplitDenoiser
from ...training.trainer import Trainer
from ..models import demo
from ..models.model_schedule import prediction_type
from .base import Base
from .batches import Collator
from .denoiser import ComfyDenoiser
from .pace import Pace
from .plan import Plan


@dataclass(frozen=True)
class Training:
    plan: Plan
    base: Base
    dataset: Dataset
    collate: Collator
    batches: Batches
    net: ComfyDenoiser
    split_net: SplitDenoiser
    trainer: Trainer
    pace: Pace

    def write_adapter(self, path: Path) -> None:
        config = self.plan.config
        info = AdapterInfo(
            method=config.method,
            family=self.base.family.name,
            fingerprint=self.base.fingerprint,
            placement=self.net.placement,
            shift=self.base.shift,
            guidance=config.guidance,
            default_guidance=self.plan.usual_guidance,
            negative_prompt=config.negative_prompt,
            task=config.task,
            prediction=prediction_type(self.base.model.model_sampling),
            loras=self.plan.files.loras,
        )
        with self.trainer.ema.applied():
            write_adapter(path, self.net.export(), info)

    def export(self, folder: Path) -> Path:
        self.write_adapter(folder / ADAPTER_NAME)
        if self.plan.config.from_scratch:
            with self.trainer.ema.applied():
                network = self.base.model.diffusion_model
                weights = {name: weight.half() for name, weight in network.state_dict().items()}
                architecture = self.plan.files.architecture
                write_tensors(
                    folder / MODEL_NAME, weights, {demo.ARCHITECTURE_KEY: architecture} if architecture else {}
                )
        return folder / ADAPTER_NAME


def assemble(
    plan: Plan, base: Base, dataset: Dataset, accelerator: Accelerator, buckets: Sequence[range] | None = None
) -> Training:
    """Takes over the base's model and frees its encoders. Trains on all of `dataset`, or on the given `buckets`."""
    base.encoder.unload()
    gc.collect()
    config, collate = plan.config, Collator(plan.config, base, dataset)
    buckets = buckets or list(dataset.buckets().values())
    order = Order(buckets, config.images_per_update, config.seed, accelerator.process_index, accelerator.num_processes)
    batches = ReadAhead(lambda step: collate(order.items(step)), config.steps)
    # Every process starts from the same weights.
    torch.manual_seed(config.seed)
    net = ComfyDenoiser(base.model, base.family, config, base.device, base.dtype, base.control)
    student = net.trainable("student")
    if base.start:
        base.start.load_into(student, net.placement)
    ema = Ema(student, config.ema)
    streams = Streams(config.seed, accelerator.process_index)
    split_net = SplitDenoiser(net)
    objective = build_objective(split_net, config.objective, batches, streams, config.guidance, ema.applied)
    trainer = Trainer(objective, student, ema, config, accelerator, net.dtype, batches.advance)
    pace = Pace(net, split_net, trainer, config, plan.typed)
    return Training(plan, base, dataset, collate, batches, net, split_net, trainer, pace)
