"""The types of the parts' settings, and the ranges that a random search draws from."""

from dataclasses import dataclass
from random import Random
from typing import Annotated, Any

from pydantic import Field

Share = Annotated[float, Field(ge=0, le=1)]
Fraction = Annotated[float, Field(gt=0, lt=1)]
Decay = Annotated[float, Field(ge=0, lt=1)]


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
class Between(Range):
    """A recipe's own range, which is logarithmic where it can be."""

    low: float
    high: float

    def draw(self, random: Random, value: Any) -> float:
        share = random.random()
        drawn = (
            self.low * (self.high / self.low) ** share if self.low > 0 else self.low + share * (self.high - self.low)
        )
        is_whole = not isinstance(value, float) and isinstance(self.low + self.high, int) and value != "auto"
        return round(drawn) if is_whole or type(value) is int else drawn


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
    choices: tuple[Any, ...]

    def draw(self, random: Random, value: Any) -> Any:
        return random.choice(self.choices)

    def __str__(self) -> str:
        return ", ".join(f"{choice:g}" for choice in self.choices)
