"""Fishr (Rame et al., arXiv 2109.02934)."""

from typing import Annotated, Literal

from pydantic import NonNegativeFloat, NonNegativeInt
from torch import Tensor
from torch.nn.functional import pad

from lowland.common.context import Context, Counts, Scheduled
from lowland.common.data.batches import Batch
from lowland.common.engine.passes import Pass
from lowland.common.objective import AuxiliaryLoss, Goal, Terms, distributions
from lowland.common.part import LatePart
from lowland.common.settings import Decay, Power, Uniform
from lowland.domaingen.objectives import ByLength, DomainPart, by_domain


class Fishr(DomainPart, LatePart, AuxiliaryLoss):
    """Matches, between domains, the variance of the images' gradients for the head."""

    static = True
    published_step = 1500
    share_of_run = 0.3
    by_length = ByLength("weight", short=10, published=1000)
    needs_features = True
    needs_clean_features = True
    fewest_images = 2

    weight: Annotated[Literal["auto"] | NonNegativeFloat, Power(10, 1, 4)] = "auto"
    """The weight of the penalty. `auto` grows with the run's length, from 10 to the published 1,000."""
    momentum: Annotated[Decay, Uniform(0.9, 0.99)] = 0.95
    """The momentum of each domain's running variance."""
    from_step: Annotated[Literal["auto"] | NonNegativeInt, Uniform(0, 5000)] = "auto"
    """The step at which the penalty sets in, and the optimizer starts afresh.
    `auto` is 1,500, or 30% of the run if that is sooner."""

    def schedule(self, step: int, seed: int, counts: Counts) -> Scheduled:
        return {"weight": float(self.weight) if step >= self.first_step else 0.0}, step == self.first_step

    def goal(self, batch: Batch, clean: Pass, context: Context) -> Goal:
        labels = distributions(batch.labels, context)

        def variances(logits: Tensor, features: Tensor) -> Tensor:
            errors = logits[: len(labels)].softmax(1) - labels
            inputs = pad(features[: len(labels)], (0, 1), value=1)  # the 1 stands for the bias
            return gradient_variances(by_domain(errors, batch), by_domain(inputs, batch))

        # The old mean's share, over that of the new variance, whose gradient thus keeps its size.
        old = self.momentum / (1 - self.momentum) * context.memory.get("variances", 0)
        context.memory.running_mean("variances", variances(*clean.logits_and_features(for_loss=True)), 0, self.momentum)

        def terms(outputs: Tensor) -> Terms:
            running = old + variances(*outputs.tensor_split([context.counts.classes], dim=1))
            return {"penalty": context.scalars["weight"] * (running - running.mean(0)).square().mean()}

        return Goal(batch.labeled, terms, restarts_optimizer=bool(context.phase))


def gradient_variances(errors: Tensor, inputs: Tensor) -> Tensor:
    """Returns the variances [domain, C, F + 1] of the images' gradients, each the outer product of its two rows."""
    count = errors.shape[1]
    return errors.square().mT @ inputs.square() / count - (errors.mT @ inputs / count).square()
