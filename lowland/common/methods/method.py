"""The parts that make up a method."""

from dataclasses import dataclass

from lowland.common.methods.iam import Iam
from lowland.common.methods.inconsistency import PerturbationSettings
from lowland.common.methods.kinds import Rule
from lowland.common.methods.sft import Sft
from lowland.common.methods.swad import Swad
from lowland.common.objective import Objective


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
    def search(self) -> PerturbationSettings | None:
        """How it looks for IAM's δ, if it does."""
        return next((part for part in vars(self).values() if isinstance(part, PerturbationSettings)), None)
