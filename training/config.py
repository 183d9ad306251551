"""The training settings, their limits, and the errors that name a wrong one."""

import difflib
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from ..adapter_file import Method
from ..errors import FewStepError

PHASES = 4
USUAL_MIXTURE = (0.4, 0.2, 0.2, 0.2)


def _repeated(count: int) -> BeforeValidator:
    return BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value] * count)


def _lowered(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


Word = BeforeValidator(_lowered)
Weight = Annotated[float, Field(ge=0, le=100)]
Share = Annotated[float, Field(ge=0, le=1)]
Scale = Annotated[float, Field(ge=1, le=30)]
PerPhase = Annotated[tuple[Weight, Weight, Weight, Weight], _repeated(PHASES)]
Mixture = tuple[Share, Share, Share, Share]
Name = Annotated[str, Field(min_length=1)]
Task = Literal["text", "inpaint", "upscale", "canny", "depth", "face_swap"]


class Config(BaseModel):
    """docs/config.md explains each key. A model's family and the method replace some of these defaults."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)

    method: Annotated[Method, Word]
    model: Name
    data: Name
    output: Name

    text_encoder: Annotated[tuple[Name, ...], _repeated(1)] = ()
    vae: Name | None = None
    task: Annotated[Task, Word] = "text"
    control: Name | None = None
    shift: float | None = Field(None, gt=0, le=100)
    from_scratch: bool = False

    resolution: int = Field(1024, ge=16, le=4096, multiple_of=16)
    aspect_buckets: bool = True
    frames: int = Field(1, ge=1, le=257)
    negative_prompt: str = ""
    caption_dropout: Share = 0.1
    cache: Name | None = None

    steps: int = Field(4000, ge=1, le=10_000_000)
    batch_size: int = Field(1, ge=1, le=4096)
    accumulation: int = Field(4, ge=1, le=1024)
    seed: int = Field(0, ge=0, lt=2**64)
    lr: float = Field(1e-4, gt=0, le=1)
    lr_decay: bool = True
    weight_decay: Share = 0.0
    optimizer: Annotated[Literal["muon", "adamw", "adamw8bit"], Word] = "muon"
    momentum: float = Field(0.8, ge=0, lt=1)
    ema: float = Field(0.0, ge=0, lt=1)
    rank: int = Field(32, ge=1, le=1024)
    lora_layers: Annotated[Literal["all", "attention"], Word] = "all"

    guidance: Annotated[tuple[Scale, Scale], _repeated(2)] = (1.0, 1.0)
    targets: Annotated[Literal["rollouts", "paper"], Word] = "rollouts"
    teacher_steps: int = Field(12, ge=2, le=128)
    rollout_reuse: int = Field(4, ge=1, le=1024)
    huber: float = Field(0.05, ge=0, le=10)
    saturation: float = Field(0.0, ge=0, le=100)
    consistency_share: float = Field(0.25, gt=0, lt=1)
    mixture: tuple[Mixture, Mixture, Mixture, Mixture] = (USUAL_MIXTURE, USUAL_MIXTURE, USUAL_MIXTURE, USUAL_MIXTURE)
    adversarial: PerPhase = (0.0, 0.0, 2.0, 2.0)
    dmd: PerPhase = (0.0, 0.0, 2.0, 2.0)
    dmd_power: float = Field(2.0, ge=0.1, le=10)
    balance: bool = True
    critic: Annotated[Literal["lora", "student"], Word] = "lora"
    discriminator_positions: tuple[Annotated[float, Field(gt=0, le=1)], ...] = Field((0.01, 0.1, 0.25), min_length=1)

    device: Annotated[Literal["auto", "cpu", "cuda"], Word] = "auto"
    precision: Annotated[Literal["auto", "bf16", "fp32"], Word] = "auto"
    fp8_base: bool = False
    gradient_checkpointing: bool = True

    save_every: int = Field(100, ge=1)
    preview_every: int = Field(250, ge=0)
    report_samples: int = Field(32, ge=0, le=50_000)
    clip_model: Name | None = None

    @model_validator(mode="after")
    def _check_combinations(self) -> "Config":
        if self.guidance[0] > self.guidance[1]:
            raise ValueError(f"guidance: give the lower scale first, not {list(self.guidance)}")
        if self.from_scratch and self.method == "flash":
            raise ValueError("from_scratch: Flash needs a trained teacher. Use method shortcut or flow")
        if self.from_scratch and self.fp8_base:
            raise ValueError("fp8_base: weights that are trained cannot be stored in fp8. Remove it or from_scratch")
        if (self.task in ("canny", "depth")) != (self.control is not None):
            raise ValueError("control: the tasks canny and depth, and no others, need a ControlNet or T2I-Adapter file")
        if not all(map(any, self.mixture)):
            raise ValueError("mixture: each phase needs a share above zero")
        if self.frames % 4 != 1:
            raise ValueError(f"frames: must be 1, 5, 9, ... (4n + 1), not {self.frames}")
        return self

    @property
    def folder(self) -> Path:
        return Path(self.output).expanduser()

    @property
    def trains_critic(self) -> bool:
        return any(self.dmd) and self.critic == "lora"

    @property
    def judges_realism(self) -> bool:
        return self.method == "flash" or (self.method == "shortcut" and self.targets == "rollouts")

    def with_defaults(self, family_defaults: dict[str, Any]) -> "Config":
        """Fills the keys that the user left out with what suits the family and the method."""
        defaults = dict(family_defaults)
        if self.from_scratch:
            defaults |= {"targets": "paper", "consistency_share": 0.6}
        chosen = self.model_dump(exclude_unset=True)
        if not parse_config(defaults | chosen).judges_realism:
            defaults |= {"adversarial": 0, "dmd": 0}
        config = parse_config(defaults | chosen)
        if config.from_scratch and config.method == "shortcut" and config.targets == "rollouts":
            raise FewStepError("targets: from scratch there is no teacher to roll out. Use targets: paper.")
        if not config.judges_realism and any(config.adversarial + config.dmd):
            raise FewStepError("adversarial and dmd apply to method flash, and to shortcut with targets: rollouts.")
        return config


# Keys that may change when a run resumes. Files are compared by content, so their paths are free too.
FREE_ON_RESUME = frozenset(
    {"output", "cache", "device", "gradient_checkpointing", "save_every", "preview_every", "report_samples"}
    | {"clip_model", "model", "text_encoder", "vae", "control", "data"}
)


def phase_of(progress: float) -> int:
    return min(int(progress * PHASES), PHASES - 1)


def _explain(problem: Any) -> str:
    key = str(problem["loc"][0]) if problem["loc"] else ""
    if problem["type"] in ("extra_forbidden", "invalid_key"):
        known = [*Config.model_fields, "preset"]
        other_trainers = {"learning_rate": "lr", "network_dim": "rank", "max_train_steps": "steps", "cfg": "guidance"}
        nearest = other_trainers.get(key) or next(iter(difflib.get_close_matches(key.lower(), known, 1, 0.5)), None)
        return f"{key}: unknown key. " + (f"Did you mean {nearest}?" if nearest else f"Keys: {', '.join(known)}.")
    if problem["type"] == "missing" and len(problem["loc"]) == 1:
        return f"{key}: missing. A config needs method, model, data and output."
    if not key:
        return f"{problem['ctx']['error']}."
    return f"{key}: {problem['msg']}, not {problem['input']!r}."


def parse_config(values: dict[str, Any]) -> Config:
    try:
        return Config.model_validate(values)
    except ValidationError as error:
        problems = dict.fromkeys(map(_explain, error.errors()))
        raise FewStepError("The config has problems:\n  " + "\n  ".join(problems)) from None
