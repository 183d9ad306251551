"""The one builder of a run: for training, the dry run, the timing of `hours`, the benchmark and the tests."""

import logging
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator, InitProcessGroupKwargs
from comfy.cli_args import args as comfy_args
from torch import Tensor

from ..adapter_file import AdapterInfo, write_adapter
from ..files import write_tensors
from ..host.capture.storing import restored
from ..host.models import demo
from ..host.models.loading import unload_from_card
from ..host.models.storage import is_quantised
from ..host.network.backprop import differentiable_kernels
from ..host.network.denoiser import ComfyDenoiser
from ..host.network.takeover import take_over
from ..progress import begin
from ..samplers.corrections import Corrections
from ..samplers.noise import Streams
from ..training.config import Config
from ..training.contract import Batch, Batches
from ..training.data.cache import CACHE_NAME, cache_file
from ..training.data.dataset import Cost, Dataset
from ..training.data.order import Order
from ..training.data.read_ahead import ReadAhead
from ..training.gauge import build_gauge
from ..training.objectives import build_objective
from ..training.optimizers import Ema
from ..training.passes import SplitDenoiser
from ..training.trainer import Trainer
from .checks import require_sound, samplers_answers
from .examples import Collator, GraphEncoder, Prompts
from .failures import explaining_failures, explaining_the_model
from .pace import Pace
from .plan import Plan, plan_run
from .preflight import check_machine
from .rehearsal import fit_to_card
from .saves import History, require_same, resume
from .summary import adapter_info, announce, teacher_identity
from .warm_start import WarmStart

log = logging.getLogger("fewstep")


@dataclass(frozen=True)
class Run:
    plan: Plan
    identity: dict[str, Any]
    """What a resumed run must share with its save, beside the config."""
    info: AdapterInfo
    dataset: Dataset
    prompts: Prompts
    collate: Collator
    batches: Batches
    net: ComfyDenoiser
    split_net: SplitDenoiser
    trainer: Trainer
    pace: Pace
    history: History
    encoding: Cost
    """In a trial, what encoding all of the data would take."""

    def write_adapter(self, path: Path) -> None:
        with self.trainer.result():
            write_adapter(
                path, self.net.export(), self.info.model_copy(update={"corrections": self.trainer.corrections})
            )

    def write_model(self, path: Path) -> None:
        model = self.net.model
        name = next((name for name, kind in demo.ARCHITECTURES.items() if kind is type(model.model_config)), None)
        with self.trainer.result():
            weights = {key: weight.half() for key, weight in model.diffusion_model.state_dict().items()}
            write_tensors(path, weights, {demo.ARCHITECTURE_KEY: name} if name else {})

    def decode(self, latents: Tensor, batch: Batch) -> Tensor:
        """8-bit pictures. The VAE leaves the card again."""
        try:
            return self.plan.teacher.decode(self.net.samples(latents, batch.conditions[0]))
        finally:
            unload_from_card()


def make_accelerator() -> Accelerator:
    # The other processes wait while the first one encodes the data, which can take hours.
    return Accelerator(cpu=comfy_args.cpu, kwargs_handlers=[InitProcessGroupKwargs(timeout=timedelta(days=1))])


@contextmanager
def open_run(
    config: Config, confine_to: Path | None = None, steps: int | None = None, is_trial: bool = False
) -> Iterator[Run]:
    """Ready for its next update. `steps` is how many fit in `hours`, and data must lie in `confine_to`.

    A trial encodes only the few items that it trains on, starts from step 0, and writes nothing that stays.
    """
    accelerator = make_accelerator()
    with ExitStack() as stack:
        begin("Loading the teacher")
        with explaining_failures(config):
            check_machine(config)
            plan = plan_run(config, steps)
        config, teacher, device = plan.config, plan.teacher, accelerator.device
        stack.enter_context(explaining_failures(config, plan))
        identity = teacher_identity(plan)
        cache = Path(stack.enter_context(tempfile.TemporaryDirectory()), CACHE_NAME) if is_trial else cache_file(config)
        with accelerator.main_process_first():
            dataset, prompts = _open_data(stack, plan, cache, confine_to, identity, accelerator.is_main_process)
            order = Order(list(dataset.buckets().values()), config.images_per_update, config.seed)
            items, encoding = order.items_read(config.steps), Cost(0, 0)
            heaviest = dataset.heaviest(items)
            if accelerator.is_main_process:
                announce(plan, dataset, accelerator)
            if is_trial:
                encoding, items = dataset.encoding_cost(items), {heaviest, *order.items(0)}
            dataset.encode(items)
            prompts.dataset.encode(set().union(*prompts.shown))

        is_checked = config.check_teacher and not config.from_scratch and not plan.saved.step
        checked = teacher.example(*dataset.inputs(heaviest)) if is_checked else None
        teacher.close()
        begin("Checking the teacher")
        is_rounded = config.fp8_base or is_quantised(teacher.patcher.model.diffusion_model)
        start = WarmStart.read(plan.init, teacher.patcher, teacher.family.name, config) if plan.init else None
        info = adapter_info(plan, identity["shift"])
        with explaining_the_model(teacher):
            answers = samplers_answers(checked) if checked else []
            take_over(teacher.own, device)
            stack.enter_context(differentiable_kernels())
            # Every process starts from the same weights.
            torch.manual_seed(config.seed)
            example = restored(dataset.read(dataset.keys(heaviest)[0]), teacher.own)
            net = ComfyDenoiser(teacher, example, config, device, plan.dtype)
            collate, split_net = Collator(plan, net, dataset), SplitDenoiser(net)
            batches = ReadAhead(lambda step: collate(order.items(0 if is_trial else step)), config.steps)
            trainer = _make_trainer(plan, split_net, batches, start, accelerator)
            history = {} if is_trial else resume(plan.saved, trainer)
            info = info.model_copy(update={"placement": net.placement, "embedder": net.survey.embedder})
            pace = Pace(net, split_net, trainer, config, plan.typed)
            parts = (dataset, prompts, collate, batches, net, split_net, trainer, pace, history, encoding)
            run = Run(plan, identity, info, *parts)
            fit_to_card(run, heaviest, decodes=accelerator.is_main_process)
            if answers:
                require_sound(teacher, net, collate([heaviest]), answers, is_rounded)
        yield run


def _make_trainer(
    plan: Plan, net: SplitDenoiser, batches: ReadAhead, start: WarmStart | None, accelerator: Accelerator
) -> Trainer:
    config, student = plan.config, net.trainable("student")
    if start:
        start.load_into(student, net.placement)
    ema = Ema(student, config.ema)
    objective = build_objective(net, config.objective, batches, Streams(config.seed), config.guidance, ema.applied)
    gauge, may_stop = build_gauge(net, config, batches(0)), not plan.typed & {"steps", "hours"}
    trainer = Trainer(objective, student, ema, config, accelerator, plan.dtype, batches.advance, gauge, may_stop)
    if start and trainer.learnt:
        trainer.learnt.load(start.info.corrections if start.info else Corrections())
    return trainer


def _open_data(
    stack: ExitStack, plan: Plan, cache: Path, confine_to: Path | None, identity: dict[str, Any], is_main: bool
) -> tuple[Dataset, Prompts]:
    """Checked, and not yet encoded. Adds the data to `identity`."""
    config, encoder = plan.config, GraphEncoder(plan)

    def checked(data: str | None) -> Dataset:
        dataset = Dataset(config.model_copy(update={"data": data}), cache, encoder, plan.teacher.has_own_picture)
        stack.enter_context(closing(dataset)).check(confine_to, quiet=not is_main)
        return dataset

    dataset = shown = checked(config.data)
    identity |= {"data": dataset.digest(), "contents": dataset.contents_digest()}
    require_same(plan.saved, config, plan.typed, identity)
    if config.validation is not None:
        shown = checked(config.validation)
        dataset.hold_out(shown)
    return dataset, Prompts.choose(config, shown, dataset)
