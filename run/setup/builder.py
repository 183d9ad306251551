"""The one builder of a run: for training, the dry run, the timing of `hours`, the benchmark and the tests."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import torch
from comfy.model_management import get_torch_device

from ...adapter_file import AdapterInfo, write_adapter
from ...events import Progress, report
from ...files import write_tensors
from ...host.builtin import catalog
from ...host.capture.storing import restored
from ...host.network.denoiser import ComfyDenoiser
from ...host.network.takeover import take_over
from ...host.patches import differentiable_kernels
from ...samplers.corrections import Corrections
from ...samplers.noise import Streams
from ...training.config import Config
from ...training.contract import Batches
from ...training.data.cache import CACHE_NAME, cache_file
from ...training.data.dataset import Cost
from ...training.objectives import build_objective
from ...training.optimizers import Ema
from ...training.trainer import Trainer
from ...training.validation import Validation, build_validation
from ..memory.manager import MemoryManager
from ..memory.probe import MemoryProbe
from ..storage.folder import RunFolder
from ..storage.rollout_files import RolloutFiles
from ..storage.saves import resume
from .blame import naming_the_node
from .checks import require_sound, stock_picture
from .examples import Collator, Data, check_data
from .failures import explaining_failures, explaining_the_model
from .launch import join_processes, main_process_first
from .plan import Plan, plan_run
from .preflight import check_machine
from .summary import adapter_info, announce
from .warm_start import WarmStart


@dataclass(frozen=True)
class Run:
    plan: Plan
    info: AdapterInfo
    data: Data
    collate: Collator
    batches: Batches
    net: ComfyDenoiser
    memory: MemoryManager
    trainer: Trainer
    probe: MemoryProbe
    encoding: Cost
    """In a trial, what encoding all of the data would take."""

    def write_adapter(self, path: Path) -> None:
        with self.trainer.result():
            write_adapter(
                path, self.net.export(), self.info.model_copy(update={"corrections": self.trainer.corrections})
            )

    def write_model(self, path: Path) -> None:
        model = self.net.model
        with self.trainer.result():
            weights = {key: weight.half() for key, weight in model.diffusion_model.state_dict().items()}
            write_tensors(path, weights, catalog.file_metadata(model.model_config))


@naming_the_node
@contextmanager
def open_run(
    config: Config,
    confine_to: Path | None = None,
    steps: int | None = None,
    is_trial: bool = False,
    check: Callable[..., None] = require_sound,
    is_announced: bool = True,
) -> Iterator[Run]:
    """Ready for its next update. `steps` is how many fit in `hours`, and data must lie in `confine_to`.

    A trial trains on one batch and one rollout, starts from step 0, and writes nothing that stays. `check` judges the
    teacher and its gradient.
    """
    device, is_main = get_torch_device(), join_processes()
    with ExitStack() as stack:
        report(Progress("Loading the teacher"))
        with explaining_failures(config):
            check_machine(config)
            plan = plan_run(config, steps)
        config, teacher = plan.config, plan.teacher
        stack.enter_context(explaining_failures(config, plan))

        if is_trial:
            rollouts = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            cache = rollouts / CACHE_NAME
        else:
            cache, rollouts = cache_file(config), RunFolder(config.folder).rollouts
        with main_process_first(is_main):
            data = check_data(plan, cache, confine_to, stack, quiet=not is_main)
            if is_main and is_announced:
                announce(plan, data.dataset, device)
            encoding = data.encode(is_trial)
        is_checked = config.check_teacher and not config.from_scratch and not plan.saved.step
        checked = teacher.example(*data.dataset.inputs(data.heaviest)) if is_checked else None
        store = RolloutFiles(rollouts, data.dataset.version, data.digests, *_rollout_settings(config))
        teacher.close()

        report(Progress("Checking the teacher"))
        start = WarmStart.read(plan.init, teacher.patcher, teacher.family.name, config) if plan.init else None
        info = adapter_info(plan)
        with explaining_the_model(teacher):
            picture = stock_picture(teacher, checked) if checked else None
            take_over(teacher.own, device)
            stack.enter_context(differentiable_kernels())
            # Every process starts from the same weights.
            torch.manual_seed(config.seed)
            example = restored(data.dataset.read(data.dataset.keys(data.heaviest)[0]), teacher.own)
            net = ComfyDenoiser(teacher, example, config, device, plan.dtype)

            collate, memory = Collator(plan, net, data.dataset), MemoryManager(net, config, plan.user_set_keys)
            batches = lru_cache(2)(lambda step: collate(data.order.items(0 if is_trial else step)))
            held_out = lru_cache(1)(lambda number: collate(data.validation[number]))
            validation = build_validation(memory.split_net, config, held_out, plan.usual_guidance, store)
            trainer = _make_trainer(plan, memory, batches, validation, store, start, is_trial)
            if not is_trial:
                resume(plan.saved, trainer)

            probe = MemoryProbe(memory, trainer, lambda count: collate([data.heaviest] * count))
            probe.fit_to_card(decodes=is_main)
            if checked:
                check(teacher, net, probe.copies(1), picture)
        info = info.model_copy(update={"placement": net.placement, "embedder": net.survey.embedder})
        yield Run(plan, info, data, collate, batches, net, memory, trainer, probe, encoding)


def _rollout_settings(config: Config) -> list[object]:
    keys = ("method", "seed", "guidance", "sizes", "resolution", "frames", "fp8_base", "teacher_steps", "validation")
    return [config.images_per_update, *map(config.flat().get, keys)]


def _make_trainer(
    plan: Plan,
    memory: MemoryManager,
    batches: Batches,
    validation: Validation,
    store: RolloutFiles,
    start: WarmStart | None,
    is_trial: bool,
) -> Trainer:
    config, net = plan.config, memory.split_net
    student = net.trainable("student")
    if start:
        start.load_into(student, net.placement)
    ema = Ema(student, config.ema)
    # A trial replays one rollout.
    streams, steps = Streams(config.seed), 1 if is_trial else config.steps
    objective = build_objective(net, config.objective, batches, streams, config.guidance, ema.applied, store, steps)
    trainer = Trainer(objective, student, ema, config, memory, plan.dtype, validation, plan.may_stop)
    if start and trainer.learnt:
        trainer.learnt.load(start.info.corrections if start.info else Corrections())
    return trainer
