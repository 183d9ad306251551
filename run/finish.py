"""The end of a run: its verdict, report and card. They judge the adapter's file, and never change it."""

import json
import logging
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import comfy.model_management

from ..adapter_file import AdapterInfo, read_adapter_info
from ..errors import FewStepError
from ..evaluation.judge import Comparison, Judge, SamplerSetup
from ..evaluation.metrics import ClipScore, Dino, pixel_features
from ..evaluation.pictures import count_of_steps
from ..evaluation.report import report_page
from ..evaluation.score import LEAST_FOR_KID
from ..evaluation.verdict import Verdict, verdict
from ..events import Bar, Done, Progress, report
from ..host.capture.input_images import Pictures
from ..host.capture.shorthand import Source
from ..host.capture.teacher import Size, Teacher
from ..host.models.loading import find_file
from ..host.models.model_schedule import shift_label
from ..host.sampling.adapters import LOADERS
from ..host.sampling.drawing import ImageGenerator
from ..host.sampling.model_card import model_card
from ..host.sampling.solvers import SAMPLERS
from ..training.config import Config
from .setup.builder import Run
from .storage.folder import RunFolder, free_path
from .storage.saves import History

log = logging.getLogger("fewstep")
CONSOLE_ONLY = {"console_only": True}
SHOWN = 4
SCRATCH_STEPS = 32
# Training draws its noise from streams of its own, so it never meets these seeds.
FIRST_SEED = 1
EARLIER_RESULTS = 3
MOST_SUBJECTS = 64


@dataclass(frozen=True)
class Ending:
    """What the report needs of a run, whose model is gone by then."""

    config: Config
    source: Source
    step: int
    history: History
    subjects: list[tuple[str, Size, Pictures]]
    """What the teacher's graph is given for each picture that is judged."""
    origin: str
    validation: str | None
    """The digest of the prompts in `validation`, whose path may change."""
    teacher: dict[str, str]
    """What it was, in words."""
    files: list[str]
    warnings: list[str]
    remark: str | None
    """On how the training went."""

    @classmethod
    def of(cls, run: Run) -> "Ending":
        config, teacher, prompts = run.plan.config, run.plan.teacher, run.data.prompts
        numbers = dict.fromkeys(number for batch in (*prompts.scored, *prompts.shown) for number in batch)
        count = min(MOST_SUBJECTS, max(SHOWN, config.report_samples))
        return cls(
            config,
            teacher.source,
            run.trainer.step,
            run.history,
            [prompts.dataset.inputs(number) for number in islice(numbers, count)],
            prompts.origin,
            prompts.dataset.digest() if config.validation else None,
            _described(teacher),
            [str(path) for path in teacher.files.values()],
            run.data.dataset.findings.warnings(),
            run.trainer.remark,
        )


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


def report_work(config: Config, info: AdapterInfo, own_steps: int) -> tuple[int, int, int]:
    """About how many steps the teacher and the student take for the report, and how many pictures are decoded."""
    count = max(SHOWN, config.report_samples)
    plain = count + LEAST_FOR_KID * len(SAMPLERS) * (config.report_samples >= LEAST_FOR_KID)
    # The plain sampler draws at the adapter's steps, and at about half as many for equal time.
    teacher = count * own_steps + plain * info.usual_steps * 3 // 2
    return teacher, count * sum(info.shown_steps), count * (1 + len(info.shown_steps)) + 2 * plain


def finish(folder: RunFolder, ending: Ending) -> Verdict | None:
    """Writes the report unless it is there, and returns its verdict. A failure gives None, and never ends the run."""
    said = None
    log.info("Adapter: %s", folder.adapter, extra=CONSOLE_ONLY)
    try:
        if not _is_reported(folder, ending):
            _report(folder, ending)
        record = folder.record()
        said = Verdict(record["verdict"], is_good=record.get("is_good", False))
        log.info("Verdict: %s\nReport: %s", folder.state().verdict, folder.report, extra=CONSOLE_ONLY)
    except Exception as error:
        log.warning("The adapter is saved, but its report failed. Run again to write it. %s", error)
    report(Done(str(folder.adapter), folder.state().verdict or "Not judged: the report failed.", ending.files))
    return said


def _asked(ending: Ending) -> dict[str, Any]:
    return {"clip_model": ending.config.clip_model, "validation_digest": ending.validation}


def _is_reported(folder: RunFolder, ending: Ending) -> bool:
    """Fewer pictures than last time could only say less."""
    record = folder.record()
    is_same = all(record.get(key, value) == value for key, value in _asked(ending).items())
    return folder.state().is_scored and is_same and record["report_samples"] >= ending.config.report_samples


def _open_generator(ending: Ending) -> ImageGenerator:
    teacher = Teacher(ending.source)
    examples = [teacher.example(*subject) for subject in ending.subjects]
    teacher.close()
    return ImageGenerator([caption for caption, *_ in ending.subjects], examples.__getitem__, teacher.vae, FIRST_SEED)


def _rivals(folder: RunFolder, ending: Ending, generator: ImageGenerator, steps: int) -> list[SamplerSetup]:
    """What the run finished with before it was trained further, and the accelerator that it started from."""
    earlier = [str(path) for path in folder.results() if path != folder.result(ending.step)][-EARLIER_RESULTS:]
    setups = []
    for name in filter(None, (*earlier, ending.config.init)):
        try:
            path = find_file("init", name, "loras")
            setups += generator.adapter(
                path, [steps], f"{path.parent.name}/{path.name}" if name in earlier else path.name
            )
        except FewStepError as error:
            log.warning("The report leaves out %s. %s", name, error)
    return setups


def _compare(
    folder: RunFolder, ending: Ending, info: AdapterInfo, generator: ImageGenerator, dino: Dino | None
) -> Comparison:
    """Without `dino` it draws only what the report shows."""
    config, students = ending.config, generator.adapter(folder.adapter, info.shown_steps, "Adapter")
    own, judged = generator.own(), [setup for setup in students if setup.steps == info.usual_steps]
    if config.from_scratch:
        [own], judged = generator.adapter(folder.adapter, [SCRATCH_STEPS], "Adapter"), []
    others = [setup for setup in students if setup not in judged]
    rivals = _rivals(folder, ending, generator, info.usual_steps) if dino else []
    clip_score = ClipScore(config.clip_model) if dino and config.clip_model else None
    count = config.report_samples if dino else SHOWN
    if not generator.example(0).adds_noise:
        # Another seed would give the same picture again.
        count = min(count, len(generator.captions))
    with Bar(desc="Judging the adapter", unit="step") as bar:
        judge = Judge(count, SHOWN, {"scores": dino or pixel_features}, bar.advance_to, clip_score)
        return judge.compare(own, lambda steps: generator.plain(steps)[: None if dino else 1], judged, rivals, others)


def _verdict(ending: Ending, comparison: Comparison, failure: FewStepError | None) -> Verdict:
    if failure:
        said = Verdict("Not judged.", f"{failure} Then run again.")
    elif ending.config.from_scratch or ending.config.method == "flow":
        said = Verdict("Trained.", "This kind of run has no teacher to match, so it gets no verdict.")
    else:
        said = verdict(comparison, comparison.judged[0], "report_samples")
    return said._replace(advice=" ".join(filter(None, (ending.remark, said.advice))))


def _usage(adapter: Path, info: AdapterInfo) -> dict[str, str]:
    usage = {"File": str(adapter.resolve()), "Loader": f"{LOADERS[info.method][1]}, at strength 1"}
    if info.method != "flow":
        guidance = f", guidance {info.default_guidance:g}" * (info.method == "shortcut")
        usage["Sampler"] = f"FewStep {info.method.title()} Sampler, {count_of_steps(info.usual_steps)}{guidance}"
    return usage | ({"Take out": ", ".join(info.distilled.values())} if info.distilled else {})


def _report(folder: RunFolder, ending: Ending) -> None:
    report(Progress("Opening the model for the report"))
    config, info = ending.config, read_adapter_info(folder.adapter)
    assert info
    dino = failure = None
    try:
        if config.report_samples >= LEAST_FOR_KID:
            dino = Dino(comfy.model_management.get_torch_device())
    except FewStepError as error:
        if folder.state().is_scored:
            raise
        log.warning("The adapter is saved, but not judged. %s", failure := error)
    generator = _open_generator(ending)
    comparison = _compare(folder, ending, info, generator, dino)
    said, captions = _verdict(ending, comparison, failure), generator.first_captions(len(comparison.own.shown))
    picture, scores = comparison.picture(captions, has_scores=bool(dino)), comparison.table() if dino else {}
    page = report_page(
        picture,
        ending.history,
        title=f"{config.method.title()} adapter, after {ending.step} updates",
        verdict=said,
        usage=_usage(folder.adapter, info),
        captions=captions,
        scores=scores,
        samples=f"{len(comparison.own.score.cosines)} pictures of {ending.origin}, on seeds that training never used.",
        teacher=ending.teacher,
        warnings=ending.warnings,
        settings=config.flat(),
    )
    with folder.writing(folder.picture) as scratch:
        picture.save(scratch, "PNG")
    texts = {folder.report: page, folder.card: model_card(folder.adapter, config.flat(), folder.picture.name)}
    if not failure:
        texts[free_path(folder.result(ending.step, ".html"))] = page
    record = {"steps": ending.step, "report_samples": config.report_samples, **_asked(ending)}
    record |= {"complete": not failure, "verdict": str(said), "is_good": said.is_good, "scores": scores}
    # The scores come last, as they say that the rest is there.
    for path, text in (texts | {folder.scores: json.dumps(record, indent=2)}).items():
        with folder.writing(path) as scratch:
            scratch.write_text(text, encoding="utf-8", errors="replace")
