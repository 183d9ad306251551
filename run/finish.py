"""The end of a round of training: the verdict, report and card. They judge the adapter's file, and never change it."""

import json
import logging
from dataclasses import dataclass
from typing import Any, NamedTuple

import comfy.model_management

from ..adapter_file import AdapterInfo, read_adapter_info
from ..errors import FewStepError
from ..evaluation.judge import Comparison, Judge, SamplerSetup
from ..evaluation.metrics import ClipScore, Dino, pixel_features
from ..evaluation.pictures import count_of_steps
from ..evaluation.report import report_page, worst_pairs
from ..evaluation.score import LEAST_FOR_KID
from ..evaluation.verdict import LEAST_CLIPS, Verdict, verdict
from ..events import Bar, Progress, report
from ..files import SNAPSHOTS_NAME, checksum
from ..host.capture.input_images import Pictures
from ..host.capture.shorthand import Source
from ..host.capture.teacher import Size, Teacher
from ..host.models.example import picture_part
from ..host.models.loading import find_file, quick_digest
from ..host.models.model_schedule import shift_label
from ..host.sampling.adapters import LOADERS, adapter_names, adapter_path
from ..host.sampling.drawing import ImageGenerator
from ..host.sampling.model_card import model_card
from ..host.sampling.solvers import SAMPLERS
from ..tensor_cache import TensorCache
from ..training.config import Config
from .curve import outlook, read_points
from .setup.builder import Run
from .setup.plan import Plan
from .storage.folder import RunFolder, free_path

log = logging.getLogger("fewstep")
CONSOLE_ONLY = {"console_only": True}
SHOWN = 4
# The worst pairs are chosen among this many pictures, which are kept at full size.
INSPECTED = 32
SCRATCH_STEPS = 32
# Training draws its noise from streams of its own, so it never meets these seeds.
FIRST_SEED = 1
EARLIER_RESULTS = 3
# Raise this when a measure or a way to draw changes, so that no run mixes old pictures with new ones.
STORE_VERSION = 1
TRAIN_LONGER = "To train longer, raise the run's steps or hours, and it goes on from there."


class Work(NamedTuple):
    teacher_steps: float
    student_steps: float
    decodings: float = 0


@dataclass(frozen=True)
class Ending:
    """What the report needs of a run, whose model is gone by then."""

    config: Config
    source: Source
    step: int
    count: int
    """Of the pictures or clips in each row."""
    is_video: bool
    subjects: list[tuple[str, Size, Pictures]]
    """What the teacher's graph is given for each picture that is judged."""
    validation: str | None
    """The digest of the prompts in `validation`, whose path may change."""
    files: list[str]
    """Those that the teacher was read from."""
    page: dict[str, Any]
    """The parts of the report that need no pictures."""
    remark: str | None
    """On how the training went."""
    is_finished: bool

    @classmethod
    def of(cls, run: Run) -> "Ending":
        config, teacher, prompts = run.plan.config, run.plan.teacher, run.data.prompts
        count = _sample_count(run.plan)
        # Two seeds of each prompt show whether the variety between seeds is lost.
        subjects = count // 2 if teacher.own.adds_noise else count
        origin = "prompts that training never saw" if prompts.are_held_out else "prompts that were trained on"
        page = {"history": run.trainer.history, "origin": origin, "warnings": run.data.dataset.findings.warnings()}
        return cls(
            config,
            teacher.source,
            run.trainer.step,
            count,
            _is_video(teacher),
            [prompts.dataset.inputs(number) for number in prompts.judged[: max(SHOWN, subjects)]],
            prompts.dataset.digest() if config.validation else None,
            [str(path) for path in teacher.files.values()],
            page | {"teacher": _described(teacher)},
            run.trainer.remark,
            run.trainer.is_finished,
        )


def _is_video(teacher: Teacher) -> bool:
    shape = picture_part(teacher.own.latent).shape
    return len(shape) == 5 and shape[2] > 1


def _sample_count(plan: Plan) -> int:
    """A clip costs as much as dozens of pictures, so a video model draws few unless the user asks for more."""
    if _is_video(plan.teacher) and "report_samples" not in plan.user_set_keys:
        return LEAST_CLIPS
    return plan.config.report_samples


def _described(teacher: Teacher) -> dict[str, str]:
    parts = {
        "Model": teacher.family.name,
        "Files": ", ".join(path.name for path in teacher.files.values()),
        "LoRAs": ", ".join(f"{name} at {strength:g}" for name, strength in teacher.loras.items()),
        "Schedule": shift_label(teacher.own.sampling),
        "Guidance": f"{teacher.own.guidance:g}",
        "Negative prompt": teacher.negative_prompt,
        "Notes": " ".join(teacher.notes),
    }
    return {name: text for name, text in parts.items() if text}


def report_work(plan: Plan, info: AdapterInfo, own_steps: int) -> tuple[Work, Work]:
    """About what a run's reports draw once, and what each of them draws again: the new adapter's rows."""
    count, is_video = max(SHOWN, _sample_count(plan)), _is_video(plan.teacher)
    searched = LEAST_FOR_KID * len(SAMPLERS) if count >= LEAST_FOR_KID and not is_video else 0
    # The plain sampler draws at the adapter's steps, and at about half as many for equal time.
    teacher = count * own_steps + (count + searched) * info.usual_steps * 3 // 2
    once, rows = Work(teacher, count * info.usual_steps, 4 * count + 2 * searched), _student_steps(info, is_video)
    return once, Work(0, count * sum(rows), count * len(rows))


def _student_steps(info: AdapterInfo, is_video: bool) -> tuple[int, ...]:
    return (info.usual_steps,) if is_video else info.shown_steps


def finish(folder: RunFolder, ending: Ending) -> None:
    """Writes the report unless it is there. A failure never ends the run.

    An interrupt stops it at once. Whatever it has drawn is kept in the run's folder for the next call.
    """
    log.info("Adapter: %s", folder.adapter, extra=CONSOLE_ONLY)
    try:
        if not _is_reported(folder, ending):
            _report(folder, ending)
        log.info("Verdict: %s\nReport: %s", folder.record()["verdict"], folder.report, extra=CONSOLE_ONLY)
    except Exception as error:
        log.warning("The adapter is saved, but its report failed. Run again to write it. %s", error)


def _asked(ending: Ending) -> dict[str, Any]:
    return {"clip_model": ending.config.clip_model, "validation_digest": ending.validation}


def _is_reported(folder: RunFolder, ending: Ending) -> bool:
    """Fewer pictures than last time could only say less."""
    record = folder.record()
    is_same = all(record.get(key, value) == value for key, value in _asked(ending).items())
    return folder.state().is_scored and is_same and record["report_samples"] >= ending.count


def _open_generator(folder: RunFolder, ending: Ending) -> tuple[ImageGenerator, TensorCache]:
    teacher = Teacher(ending.source)
    examples = [teacher.example(*subject) for subject in ending.subjects]
    subjects = [(caption, size, checksum(dict(pictures))) for caption, size, pictures in ending.subjects]
    scope = repr((STORE_VERSION, teacher.digest(of_examples=True), subjects, ending.config.clip_model))
    teacher.close()
    generator = ImageGenerator([caption for caption, *_ in subjects], examples.__getitem__, teacher.vae, FIRST_SEED)
    return generator, TensorCache(folder.report_cache, scope)


def _rivals(folder: RunFolder, ending: Ending, generator: ImageGenerator, steps: int) -> list[SamplerSetup]:
    """The results of earlier rounds, and the accelerator that the run started from."""
    current = quick_digest(folder.adapter)
    earlier = [str(path) for path in folder.results() if quick_digest(path) != current][-EARLIER_RESULTS:]
    setups = []
    for name in filter(None, (*earlier, ending.config.init)):
        try:
            path = find_file("init", name, "loras")
            label = f"{path.parent.name}/{path.name}" if name in earlier else path.name
            setups += generator.adapter(path, [steps], label)
        except FewStepError as error:
            log.warning("The report leaves out %s. %s", name, error)
    return setups


def _compare(
    folder: RunFolder, ending: Ending, info: AdapterInfo, generator: ImageGenerator, judge: Judge, is_scored: bool
) -> Comparison:
    students = generator.adapter(folder.adapter, _student_steps(info, ending.is_video), "Adapter")
    own, judged = generator.own(), [setup for setup in students if setup.steps == info.usual_steps]
    if ending.config.from_scratch:
        [own], judged = generator.adapter(folder.adapter, [SCRATCH_STEPS], "Adapter"), []

    def plain(steps: int) -> list[SamplerSetup]:
        setups = generator.plain(steps)
        return setups if is_scored and not ending.is_video else setups[:1]

    rivals, untrained = [], []
    if is_scored:
        rivals = _rivals(folder, ending, generator, info.usual_steps)
        untrained = generator.untrained(folder.adapter, info.usual_steps)
    others = [setup for setup in students if setup not in judged]
    return judge.compare(own, plain, judged, rivals, others, untrained=untrained)


def _verdict(ending: Ending, comparison: Comparison, failure: FewStepError | None, advice: list[str]) -> Verdict:
    if failure:
        said = Verdict("Not judged.", (f"{failure} Then run again.",))
    elif ending.config.from_scratch or ending.config.method == "flow":
        said = Verdict("Trained.", ("This kind of run has no teacher to match, so it gets no verdict.",))
    else:
        lacks_prompts = len(comparison.own.score.likenesses) < ending.count
        count_key = "the number of prompts in validation" if lacks_prompts else "report_samples"
        said = verdict(comparison, comparison.judged[0], count_key, advice)
    return said._replace(lines=(*said.lines, ending.remark)) if ending.remark else said


def _usage(folder: RunFolder, info: AdapterInfo) -> dict[str, str]:
    """In the words of ComfyUI's screen, where the loaders list a run's results but not its adapter.safetensors."""
    current, where = quick_digest(folder.adapter), "Copy it into ComfyUI's models/loras, and refresh"
    for result in folder.results():
        name = f"{SNAPSHOTS_NAME}/{folder.path.resolve().name}/{result.name}"
        if info.method != "flow" and name in adapter_names() and quick_digest(adapter_path(name)) == current:
            where = f"Refresh, and choose {name}"
    usage = {"File": str(folder.adapter.resolve()), "To load it": where}
    usage["Loader"] = f"{LOADERS[info.method][1]}, at strength 1"
    if info.method != "flow":
        usage["Sampler"] = f"FewStep {info.method.title()} Sampler, {count_of_steps(info.usual_steps)}"
    if info.distilled:
        usage["Take out"] = ", ".join(info.distilled.values())
    return usage


def _report(folder: RunFolder, ending: Ending) -> None:
    report(Progress("Opening the model for the report"))
    config, info = ending.config, read_adapter_info(folder.adapter)
    assert info
    dino = failure = None
    try:
        if ending.count >= LEAST_FOR_KID:
            dino = Dino(comfy.model_management.get_torch_device())
    except FewStepError as error:
        if folder.state().is_scored:
            raise
        log.warning("The adapter is saved, but not judged. %s", failure := error)
    generator, store = _open_generator(folder, ending)
    # Without DINOv2 it draws only what the report shows.
    count = ending.count if dino else SHOWN
    if not generator.example(0).adds_noise:
        # Another seed would give the same picture again.
        count = min(count, len(generator.captions))
    with Bar(desc="Judging the adapter", unit="step") as bar:
        clip_score = ClipScore(config.clip_model) if dino and config.clip_model else None
        networks = {"scores": dino or pixel_features}
        judge = Judge(count, SHOWN, networks, bar.advance_to, clip_score, store if dino else None, INSPECTED)
        comparison = _compare(folder, ending, info, generator, judge, is_scored=bool(dino))
    points = read_points(folder)
    advice = [outlook(points)]
    if ending.is_finished:
        # A run that ended before its limit has gained nothing lately, which its remark says.
        advice = [*advice, TRAIN_LONGER] if ending.step >= config.steps else []
    said = _verdict(ending, comparison, failure, advice)
    captions = generator.first_captions(min(SHOWN, count))
    picture, scores = comparison.picture(captions, has_scores=bool(dino)), comparison.table() if dino else {}
    worst = worst_pairs(comparison.own, comparison.judged[0], generator.captions) if dino and comparison.judged else []
    page = report_page(
        settings=config.flat(),
        points=points,
        outlook=" ".join(advice),
        picture=picture,
        worst=worst,
        title=f"{config.method.title()} adapter, after {ending.step} updates",
        verdict=said,
        usage=_usage(folder, info),
        captions=captions,
        scores=scores,
        count=count,
        **ending.page,
    )
    with folder.writing(folder.picture) as scratch:
        picture.save(scratch, "PNG")
    texts = {folder.report: page, folder.card: model_card(folder.adapter, config.flat(), folder.picture.name)}
    if not failure:
        texts[free_path(folder.result(ending.step, ".html"))] = page
    record = {"steps": ending.step, "report_samples": ending.count, **_asked(ending)}
    record |= {"complete": not failure, "verdict": str(said), "is_good": said.is_good, "scores": scores}
    # The scores come last, as they say that the rest is there.
    for path, text in (texts | {folder.scores: json.dumps(record, indent=2)}).items():
        with folder.writing(path) as scratch:
            scratch.write_text(text, encoding="utf-8", errors="replace")
