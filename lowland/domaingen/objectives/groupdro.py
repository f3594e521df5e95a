"""Group distributionally robust optimization (Sagawa et al., arXiv 1911.08731).

Each step multiplies each domain's weight by exp(η loss), at the unperturbed weights, and normalizes.
"""

from typing import Annotated

from pydantic import NonNegativeFloat

from lowland.common.context import Context
from lowland.common.data.batches import Batch
from lowland.common.engine.passes import Pass
from lowland.common.objective import Goal
from lowland.common.settings import Power
from lowland.domaingen.objectives import DomainObjective, domain_losses


class GroupDro(DomainObjective):
    """Gives more and more weight to the domains whose loss is high."""

    static = True

    eta: Annotated[NonNegativeFloat, Power(10, -3, -1)] = 0.01
    """Each step multiplies a domain's weight by exp(η loss)."""

    def goal(self, batch: Batch, clean: Pass, context: Context) -> Goal:
        # With its graph, which the loss then shares.
        losses = domain_losses(clean.logits[: len(batch.labels)].detach(), batch)
        context.memory["log weights"] = (context.memory.get("log weights", 0) + self.eta * losses).log_softmax(0)
        weights = context.memory["log weights"].exp()
        return Goal(batch.labeled, lambda logits: {"labeled": weights @ domain_losses(logits, batch)})
