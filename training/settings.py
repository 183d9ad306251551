"""What the run's config and each objective's settings are made of."""

from collections.abc import Hashable
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from .contract import TeacherPath

PHASES = 4
S = TypeVar("S", bound="ObjectiveSettings")


def phase_of(progress: float) -> int:
    return min(int(progress * PHASES), PHASES - 1)


def repeated(count: int) -> BeforeValidator:
    return BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value] * count)


def lowered(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


Word = BeforeValidator(lowered)
Weight = Annotated[float, Field(ge=0, le=100)]
Share = Annotated[float, Field(ge=0, le=1)]
Scale = Annotated[float, Field(ge=1, le=30)]
PerPhase = Annotated[tuple[Weight, Weight, Weight, Weight], repeated(PHASES)]
Targets = Annotated[Literal["rollouts", "paper"], Word]


class ObjectiveSettings(BaseModel):
    """Each field of a subclass is a config key, accepted only for the objectives that inherit it."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    @property
    def counts(self) -> tuple[int, ...]:
        """The step counts that it trains for. Empty for the papers' recipes, which take any."""
        return ()

    def on(self: S, path: TeacherPath) -> S:
        """The settings as they apply to this teacher."""
        return self

    @property
    def trains_critic(self) -> bool:
        return False

    @property
    def fits_placement(self) -> bool:
        return False

    def work_in(self, phase: int) -> Hashable:
        """Equal for phases whose updates take equally long."""
        return None
