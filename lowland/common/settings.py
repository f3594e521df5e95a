"""The base of every recipe section, and the ranges that a random search draws from."""

from dataclasses import dataclass
from enum import Enum
from random import Random
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field


class Settings(BaseModel):
    """A typed section of a recipe. The docstring under each field is its entry in the manual."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False, defer_build=True)


def _number_as_text(value: Any) -> Any:
    return str(value) if isinstance(value, int | float) and not isinstance(value, bool) else value


Name = Annotated[str, BeforeValidator(_number_as_text), Field(min_length=1)]
Share = Annotated[float, Field(ge=0, le=1)]
Fraction = Annotated[float, Field(gt=0, lt=1)]
Decay = Annotated[float, Field(ge=0, lt=1)]


class Role(Enum):
    """Annotates a field with how runs, sweeps and reports treat it."""

    COMPUTE = "says how to compute and not what, so it may change when a run resumes"
    LOGGING = "changes what is logged, and no result"
    SETTLED = "its `auto` is settled when a run begins, and holds on whatever hardware the run goes on"
    LOCATION = "may change when a run resumes, if it names the same data in another place"
    LABELS = "says which images have labels"
    SPLIT = "says which images are held out"
    SOUP = "must be equal in the runs of a soup"


class Range:
    """Annotates a field with what `sweep --search` draws for it."""

    def draw(self, random: Random, value: Any) -> Any:
        """A random value for a field that the recipe sets to `value`."""
        raise NotImplementedError


@dataclass(frozen=True)
class Uniform(Range):
    low: float
    high: float

    def draw(self, random: Random, value: Any) -> float:
        drawn = random.uniform(self.low, self.high)
        return int(drawn) if type(value) is int else drawn

    def __str__(self) -> str:
        return f"U({self.low:g}, {self.high:g})"


@dataclass(frozen=True)
class Power(Range):
    """`base` to a uniform power, rounded down for a field of whole numbers."""

    base: int
    low: float
    high: float

    def draw(self, random: Random, value: Any) -> float:
        drawn = self.base ** random.uniform(self.low, self.high)
        return int(drawn) if type(value) is int else drawn

    def __str__(self) -> str:
        return f"{self.base}^U({self.low:g}, {self.high:g})"


@dataclass(frozen=True)
class Around(Range):
    """Within a factor of the recipe's value, for a field whose scale depends on other choices."""

    factor: float
    auto: float | None = None
    """The value to draw around where the recipe has `auto`. With None, `auto` stays."""

    def draw(self, random: Random, value: Any) -> Any:
        if value == "auto" and self.auto:
            value = self.auto
        return value if value == "auto" else value * self.factor ** random.uniform(-1, 1)

    def __str__(self) -> str:
        return f"value × {self.factor:g}^U(-1, 1)"


@dataclass(frozen=True)
class OneOf(Range):
    choices: tuple[float, ...]

    def draw(self, random: Random, value: Any) -> float:
        return random.choice(self.choices)

    def __str__(self) -> str:
        return ", ".join(f"{choice:g}" for choice in self.choices)
