"""The training settings, their limits, and the errors that name a wrong one."""

import difflib
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PrivateAttr, ValidationError, model_validator

from ..adapter_file import Method
from ..errors import FewStepError
from ..prompt_text import SLOT
from .objectives import OBJECTIVE_KEYS, settings_class
from .settings import ObjectiveSettings, Scale, Share, Word, repeated

REQUIRED = "A config needs method, output, and model or workflow"
Name = Annotated[str, Field(min_length=1)]
Task = Literal["text", "inpaint", "upscale", "canny", "depth", "face_swap", "edit"]
Side = Annotated[int, Field(ge=16, le=4096, multiple_of=8)]
Strength = Annotated[float, Field(ge=-100, le=100)]


def _as_size(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return value
    if not (match := re.fullmatch(r"\s*(\d+)\s*[xX*\u00d7]\s*(\d+)\s*", str(value))):
        raise ValueError(f"sizes: write each as width x height, as in [832x1216, 1024x1024], not {value!r}")
    return match.groups()


def _as_strengths(value: Any) -> Any:
    """From a mapping, a name, or a list of either. A name alone has strength 1."""
    strengths = {}
    for entry in value if isinstance(value, list) else [value]:
        for name, strength in (entry if isinstance(entry, dict) else {str(entry): None}).items():
            if name in strengths:
                raise ValueError(f"loras: {name} is named twice. Keep one")
            strengths[name] = 1 if strength is None else strength
    return strengths


def _as_template(value: Any) -> Any:
    # Without quotes, YAML reads {prompt} as a mapping.
    template = SLOT if value == {"prompt": None} else value
    if isinstance(template, str) and SLOT not in template:
        raise ValueError(f"prompt_template: write {SLOT} where each training prompt goes, as in 'mychar, {SLOT}'")
    return template


class Config(BaseModel):
    """The keys of every run, which docs/config.md explains. A model's family replaces some of these defaults.

    The file is flat, so it also holds the objective's keys. They stay here as typed: read them from `objective`.
    """

    model_config = ConfigDict(extra="allow", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)

    method: Annotated[Method, Word]
    model: Name | None = None
    workflow: Name | None = None
    sampler: Name | None = None
    prompt_input: Name | None = None
    skip: Annotated[tuple[Name, ...], repeated(1)] = Field((), max_length=64)
    data: Name | None = None
    """Left out, it is the family's own prompts, or the empty prompt for a model that takes none."""
    prompt_template: Annotated[str | None, BeforeValidator(_as_template)] = SLOT
    """None for a run that began in formats 1 to 3, which reads its lists of prompts as those did."""
    own_prompt: str = ""
    output: Name

    text_encoder: Annotated[tuple[Name, ...], repeated(1)] = ()
    vae: Name | None = None
    loras: Annotated[dict[Name, Strength], BeforeValidator(_as_strengths)] = {}
    clip_skip: int | None = Field(None, ge=-24, le=24)
    check_teacher: bool = True
    task: Annotated[Task, Word] = "text"
    control: Name | None = None
    shift: float | None = Field(None, gt=0, le=100)
    distilled: bool | None = None
    """Whether the teacher is already a few-step model. Left out, its steps and its cfg tell."""
    from_scratch: bool = False
    init: Name | None = None

    resolution: int = Field(1024, ge=16, le=4096, multiple_of=16)
    sizes: Annotated[tuple[Annotated[tuple[Side, Side], BeforeValidator(_as_size)], ...], repeated(1)] = Field(
        (), max_length=64
    )
    aspect_buckets: bool = True
    vary_aspect: bool = False
    frames: int = Field(1, ge=1, le=257)
    negative_prompt: str = ""
    cache: Name | None = None

    steps: int = Field(1280, ge=1, le=10_000_000)
    hours: float | None = Field(None, gt=0, le=10_000)
    batch_size: int = Field(1, ge=1, le=4096)
    accumulation: int = Field(4, ge=1, le=1024)
    seed: int = Field(0, ge=0, lt=2**64)
    lr: float | None = Field(None, gt=0, le=1)
    """Left out, the default recipes find their own."""
    lr_decay: bool = True
    weight_decay: Share = 0.0
    optimizer: Annotated[Literal["muon", "adamw", "adamw8bit"], Word] = "muon"
    ema: float = Field(0.0, ge=0, lt=1)
    rank: int = Field(32, ge=1, le=1024)
    lora_layers: Annotated[Literal["all", "attention"], Word] = "all"

    guidance: Annotated[tuple[Scale, Scale], repeated(2)] = (1.0, 1.0)

    device: Annotated[Literal["auto", "cpu", "cuda", "mps", "xpu"], Word] = "auto"
    precision: Annotated[Literal["auto", "bf16", "fp16", "fp32"], Word] = "auto"
    fp8_base: bool = False
    offload: Annotated[Literal["auto"] | Share, Word] = "auto"
    compile: bool = False
    gradient_checkpointing: bool = True

    save_every: int = Field(100, ge=1)
    preview_every: int = Field(250, ge=0)
    report_samples: int = Field(32, ge=0, le=50_000)
    clip_model: Name | None = None
    validation: Name | None = None
    private: bool = True

    _preset_keys: frozenset[str] = PrivateAttr(frozenset())
    """The keys that came from a preset, and not from the user."""

    @model_validator(mode="after")
    def _check_combinations(self) -> "Config":
        if self.model is None and self.workflow is None:
            raise ValueError(f"model: missing. {REQUIRED}")
        if self.model and self.workflow:
            raise ValueError("model: the workflow names the model. Keep one of the two keys")
        if not self.workflow and (self.sampler or self.prompt_input or self.skip):
            raise ValueError("workflow: sampler, prompt_input and skip name its nodes. Give one, or remove them")
        if self.clip_skip == 0:
            raise ValueError("clip_skip: 1 is the last layer and 2 the one before it, so 0 names none")
        if self.from_scratch and (self.workflow or self.loras):
            raise ValueError("from_scratch: it has no teacher, so workflow and loras have no effect. Remove them")
        if self.from_scratch and self.init:
            raise ValueError("init: from_scratch starts from random weights. Remove one of the two keys")
        if self.task == "edit" and (self.from_scratch or self.method == "flow"):
            raise ValueError("task: edit learns from the teacher's edits, so it needs method shortcut or flash")
        if self.guidance[0] > self.guidance[1]:
            raise ValueError(f"guidance: give the lower scale first, not {list(self.guidance)}")
        if self.from_scratch and self.method == "flash":
            raise ValueError("from_scratch: Flash needs a trained teacher. Use method shortcut or flow")
        if self.from_scratch and self.fp8_base:
            raise ValueError("fp8_base: weights that are trained cannot be stored in fp8. Remove it or from_scratch")
        if (self.task in ("canny", "depth")) != (self.control is not None):
            raise ValueError("control: the tasks canny and depth, and no others, need a ControlNet or T2I-Adapter file")
        return self

    @property
    def folder(self) -> Path:
        return Path(self.output).expanduser()

    @property
    def images_per_update(self) -> int:
        """Shared out between processes. Only this product decides what is learnt."""
        return self.batch_size * self.accumulation

    @property
    def objective(self) -> ObjectiveSettings:
        keys = self.model_extra or {}
        return settings_class(self.method, keys.get("targets"), self.from_scratch).model_validate(keys)

    def flat(self) -> dict[str, Any]:
        """Every key that applies to this run, with its value as JSON holds it."""
        return self.model_dump(mode="json", include=set(Config.model_fields)) | self.objective.model_dump(mode="json")

    def given(self, saved: dict[str, Any]) -> dict[str, Any]:
        """The values of the user and their preset. A run keeps the preset's as they are in its `saved` settings."""
        earlier = {key: saved[key] for key in self._preset_keys & saved.keys() - {"method"}}
        return self.model_dump(exclude_unset=True) | earlier

    def resolved(self, values: dict[str, Any]) -> "Config":
        """The config of all `values` that this recipe takes. A key that the user set in vain is refused."""
        applying = self.flat()
        if unused := [key for key in self.model_extra or () if key not in applying]:
            recipe = ", ".join(f"{key}: {applying[key]}" for key in ("method", "targets") if key in applying)
            recipe += ", from_scratch: true" if self.from_scratch else ""
            raise _refusal(f"{key}: has no effect with {recipe}. Remove it." for key in unused)
        return parse_config({key: value for key, value in values.items() if key in applying})


KEYS = (*Config.model_fields, *OBJECTIVE_KEYS)
# Keys that may change when a run resumes. Files are compared by content, so their paths are free too.
FREE_ON_RESUME = frozenset(
    {"output", "cache", "device", "gradient_checkpointing", "save_every", "preview_every", "report_samples"}
    | {"private", "clip_model", "validation", "check_teacher", "offload", "compile", "sampler", "prompt_input", "skip"}
    | {"model", "text_encoder", "vae", "control", "data", "workflow", "loras", "clip_skip"}
)
# Keys that a run remembers, and that may change too: its length, and all that decides an update's memory and time.
LENGTH_KEYS = frozenset({"steps", "hours"})
MEMORY_KEYS = frozenset(
    {"batch_size", "accumulation", "fp8_base", "precision", "rank", "frames", "resolution", "sizes", "vary_aspect"}
)


def _explain_unknown(key: str) -> str:
    known = [*KEYS, "preset"]
    other_trainers = {"learning_rate": "lr", "network_dim": "rank", "max_train_steps": "steps", "cfg": "guidance"}
    other_trainers |= dict.fromkeys(("width", "height", "size"), "sizes") | {"lora": "loras", "checkpoint": "model"}
    other_trainers |= dict.fromkeys(("sample_prompts", "prompts", "prompt"), "data")
    other_trainers["trigger_word"] = "prompt_template"
    nearest = next(iter(difflib.get_close_matches(key.lower(), [*known, *other_trainers], 1, 0.5)), "")
    nearest = other_trainers.get(nearest, nearest)
    return f"{key}: unknown key. " + (f"Did you mean {nearest}?" if nearest else f"Keys: {', '.join(known)}.")


def _explain(problem: Any) -> str:
    if problem["type"] == "value_error":
        return f"{problem['ctx']['error']}."
    key = problem["loc"][0]
    if problem["type"] == "missing" and len(problem["loc"]) == 1:
        return f"{key}: missing. {REQUIRED}."
    example = " Write a range as [3, 7]." if key == "guidance" else ""
    return f"{key}: {problem['msg']}, not {problem['input']!r}.{example}"


def _refusal(problems: Iterable[str]) -> FewStepError:
    return FewStepError("The config has problems:\n  " + "\n  ".join(dict.fromkeys(problems)))


def parse_config(values: dict[str, Any], preset_keys: Iterable[str] = ()) -> Config:
    problems = [_explain_unknown(key) for key in values if key not in KEYS]
    try:
        config = Config.model_validate(values)
        config.flat()  # Reads the objective's keys, which checks them.
    except ValidationError as error:
        problems += map(_explain, error.errors())
    if problems:
        raise _refusal(problems)
    config._preset_keys = frozenset(preset_keys)
    return config
