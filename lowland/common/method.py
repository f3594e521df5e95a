"""The parts that make up a method."""

from dataclasses import dataclass

from lowland.common.inconsistency import WorstOffset
from lowland.common.objective import Objective
from lowland.common.refiner import Sft
from lowland.common.regularizer import Iam
from lowland.common.rules import Rule
from lowland.common.swad import Swad


@dataclass(frozen=True)
class Method:
    objective: Objective
    rule: Rule | None = None
    regularizer: Iam | None = None
    refiner: Sft | None = None
    averaging: Swad | None = None

    @property
    def uses_unlabeled(self) -> bool:
        return any(part.uses_unlabeled for part in vars(self).values() if part)

    @property
    def search(self) -> WorstOffset | None:
        """How it looks for IAM's δ, if it does."""
        return next((part for part in vars(self).values() if isinstance(part, WorstOffset)), None)
