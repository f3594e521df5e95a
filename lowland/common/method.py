"""The parts that make up a method."""

from dataclasses import dataclass

from lowland.common.inconsistency import Iam, WorstOffset
from lowland.common.objective import Objective
from lowland.common.refiner import Sft
from lowland.common.rules import Rule


@dataclass(frozen=True)
class Method:
    objective: Objective
    rule: Rule | None = None
    regularizer: Iam | None = None
    refiner: Sft | None = None

    @property
    def uses_unlabeled(self) -> bool:
        return any(part.uses_unlabeled for part in vars(self).values() if part)

    @property
    def probes(self) -> bool:
        """Whether it looks for IAM's δ."""
        return any(isinstance(part, WorstOffset) for part in vars(self).values())
