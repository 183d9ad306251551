"""The one builder of a run: for training, the dry run, the timing of `hours`, the benchmark and the tests."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from comfy.model_management import get_torch_device

from ...adapter_file import AdapterInfo, digest, write_adapter
from ...errors import FewStepError
from ...events import Progress, report
from ...files import write_tensors
from ...host.builtin import catalog
from ...host.capture.storing import restored
from ...host.network.denoiser import ComfyDenoiser
from ...host.network.takeover import take_over
from ...host.patches import differentiable_kernels
from ...samplers.corrections import Corrections
from ...samplers.noise import Streams
from ...tensor_cache import TensorCache
from ...training.config import LENGTH_KEYS, Config
from ...training.contract import Batches
from ...training.data.dataset import Cost
from ...training.data.names import CACHE_NAME
from ...training.objectives import build_objective
from ...training.optimizers import Ema
from ...training.processes import process_count, process_rank, wait_for_all
from ...training.rollouts import MIXED_ROLLOUTS, POOL_BYTES
from ...training.trainer import Trainer
from ...training.validation import build_validation
from ..memory.manager import MemoryManager
from ..memory.probe import MemoryProbe
from ..storage.folder import RunFolder
from ..storage.saves import identity_of, require_same, resume
from .blame import naming_the_node
from .checks import require_sound, stock_picture
from .examples import Collator, Data, read_dataset, split_data
from .failures import explaining_failures, explaining_the_model
from .plan import Plan, plan_run
from .preflight import check_machine
from .summary import adapter_info, announce
from .warm_start import WarmStart


@dataclass(frozen=True)
class Run:
    plan: Plan
    info: AdapterInfo
    identity: dict[str, Any]
    data: Data
    collate: Collator
    batches: Batches
    net: ComfyDenoiser
    memory: MemoryManager
    trainer: Trainer
    probe: MemoryProbe
    held_out: TensorCache
    """What the teacher drew for validation and previews."""
    encoding: Cost
    """In a trial, what encoding all of the data would take."""

    def write_adapter(self, path: Path) -> None:
        with self.trainer.result():
            info = self.info.model_copy(update={"corrections": self.trainer.corrections})
            write_adapter(path, self.net.export(), info)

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
    device, is_main = get_torch_device(), process_rank() == 0
    with ExitStack() as stack:
        report(Progress("Loading the teacher"))
        with explaining_failures(config):
            check_machine(config)
            plan = plan_run(config, steps)
        config, teacher = plan.config, plan.teacher
        stack.enter_context(explaining_failures(config, plan))

        folder = Path(stack.enter_context(tempfile.TemporaryDirectory())) if is_trial else config.folder
        cache = (Path(config.cache).expanduser() if config.cache and not is_trial else folder) / CACHE_NAME
        if cache.parent.is_file():
            raise FewStepError(f"cache: {cache.parent} is a file. Name a folder.", key="cache")
        # The first process encodes the data, and the others then find it in the cache.
        if not is_main:
            wait_for_all()
        dataset = read_dataset(plan, config.data, cache, confine_to, quiet=not is_main)
        digests = plan.identity | {"data": dataset.digest(), "contents": dataset.contents_digest()}
        require_same(plan.saved, config, plan.user_set_keys, digests)
        shown = read_dataset(plan, config.validation, cache, confine_to, not is_main) if config.validation else None
        data, identity = split_data(plan, dataset, shown), identity_of(config, digests)
        if is_main and is_announced:
            announce(plan, dataset, device)
        encoding = data.encode(is_trial)
        if is_main:
            wait_for_all()
        is_checked = config.check_teacher and not config.from_scratch and not plan.saved.step
        checked = teacher.example(*dataset.inputs(data.heaviest)) if is_checked else None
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
            example = restored(dataset.read(dataset.keys(data.heaviest)[0]), teacher.own)
            net = ComfyDenoiser(teacher, example, config, device, plan.dtype)

            collate, memory = Collator(plan, net, dataset), MemoryManager(net, config, plan.user_set_keys)
            batches = lru_cache(MIXED_ROLLOUTS + 1)(lambda step: collate(data.order.items(0 if is_trial else step)))
            held_out, rollouts = _rollout_caches(RunFolder(folder).rollouts, identity, data)
            steering = lru_cache(1)(lambda number: collate(data.validation[number]))
            validation = build_validation(memory.split_net, config, steering, plan.usual_guidance, held_out)
            student = net.trainable("student")
            if start:
                start.load_into(student, net.placement)
            ema, streams = Ema(student, config.ema), Streams(config.seed)
            # A trial replays one rollout.
            length = 1 if is_trial else config.steps
            objective = build_objective(
                memory.split_net, config.objective, batches, streams, config.guidance, ema.applied, rollouts, length
            )
            trainer = Trainer(objective, student, ema, config, memory, plan.dtype, validation, plan.may_stop)
            if start and trainer.learnt:
                trainer.learnt.load(start.info.corrections if start.info else Corrections())
            if not is_trial:
                resume(plan.saved, trainer)

            probe = MemoryProbe(memory, trainer, lambda count: collate([data.heaviest] * count))
            probe.fit_to_card(decodes=is_main)
            if checked:
                check(teacher, net, probe.copies(1), picture)
        info = info.model_copy(update={"placement": net.placement, "embedder": net.survey.embedder})
        yield Run(plan, info, identity, data, collate, batches, net, memory, trainer, probe, held_out, encoding)


def _rollout_caches(folder: Path, identity: dict[str, Any], data: Data) -> tuple[TensorCache, TensorCache]:
    """For the held-out rollouts and for those that are trained on. Each process keeps its own rows."""
    settings = {key: value for key, value in identity.items() if key not in {*LENGTH_KEYS, "lr", "rank", "init"}}
    scope = digest(repr((settings, data.dataset.cache.scope, data.order.buckets, data.validation, process_count())))
    # The pool replays only the newest that fit in POOL_BYTES. As much again is for those that replace them.
    trained = TensorCache(folder / f"process_{process_rank()}", scope, 2 * POOL_BYTES)
    return TensorCache(folder / "held_out", scope), trained
