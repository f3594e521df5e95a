"""Self-feedback training (Li et al., arXiv 2412.13573).

A second network, the refiner, makes the model's labels soft. It learns to make them so that the model's loss is flat,
and equally flat in every domain.
"""

from random import Random
from typing import TYPE_CHECKING, Annotated, Literal, NamedTuple

import torch
from pydantic import Field, NonNegativeFloat, PositiveInt
from torch import Tensor
from torch.nn.functional import cross_entropy

from lowland.common.data.batches import Batch
from lowland.common.engine.network import Network, unit
from lowland.common.engine.optimizer import Optimizer
from lowland.common.engine.passes import Pass
from lowland.common.methods.projection import project_logits
from lowland.common.objective import PseudoLabels, SelfSupervised
from lowland.common.settings import Part, Power, Uniform
from lowland.common.utils.meter import Meter
from lowland.common.utils.randomness import seed_for

if TYPE_CHECKING:
    from lowland.common.methods.method import Method
    from lowland.common.run_settings import RunSettings


class Sft(Part):
    """Trains on soft labels from a refiner that seeks an equally flat loss in every domain."""

    alpha: Annotated[float, Field(ge=1), Power(10, 0.5, 3)] = 10.0
    """How many times likelier than any other class the projection makes the true one."""
    lambda1: Annotated[NonNegativeFloat, Uniform(0, 1)] = 0.5
    """The weight of a domain's sharpness."""
    lambda2: Annotated[NonNegativeFloat, Uniform(0, 1)] = 0.5
    """The weight of the sharpness gap between two domains."""
    rho: NonNegativeFloat | None = None
    """The radius at which sharpness is measured. `null` follows `sam.rho`, which is 0.05 under any other rule."""
    targets: Literal["projected", "refiner"] = "projected"
    """The model trains on the `projected` soft labels, or, as in the paper, on the `refiner`'s own."""
    train_on: Literal["all", "one"] = "all"
    """The model's step takes `all` source domains or, as in the paper, `one`."""
    every: PositiveInt = 1
    """Sharpness is measured once in this many steps, and then weighs as many times more."""
    model: str | None = None
    """A smaller network for the refiner, named as in `model.name`. `null` is the model's own architecture."""

    def objection(self, method: "Method", settings: "RunSettings") -> str | None:
        objective = method.objective
        if isinstance(objective, SelfSupervised):
            return "sft refines labels, and a self-supervised objective has none. Drop one of the two."
        if self.train_on == "one" and (objective.uses_unlabeled or objective.compares_domains):
            return (
                "An objective that compares domains or uses unlabeled images needs every domain's batch. "
                "Set sft.train_on=all."
            )
        return None

    def soften(self, logits: Tensor, labels: Tensor) -> Tensor:
        """The model's targets, from the refiner's logits."""
        return project_logits(logits, labels, self.alpha) if self.targets == "projected" else logits.softmax(1)


def sharpness(forward: Pass, mass: Tensor, rho: float) -> Tensor:
    """L(θ + ε) - L(θ) under soft labels that sum to 1 over the batch. Only they carry a gradient."""
    perturbation = rho * unit(forward.ascent_grad(lambda logits: -(mass.detach() * logits.log_softmax(1)).sum()))
    with torch.no_grad():
        rise = forward.constant.log_softmax(1) - forward.at(perturbation).log_softmax(1)
    return (mass * rise).sum()


class RefinerOutput(NamedTuple):
    """What the refiner made of a batch before the model's step, kept for its own step after it."""

    batch: Batch
    logits: Tensor
    pair: list[int]
    """The two domains to compare, by their place in the batch."""
    seed: int


class Refiner:
    def __init__(self, settings: Sft, rho: float, optimizer: Optimizer, domains: list[str]) -> None:
        """With a single domain, as in the ssl trainer, the pseudo-labeled images stand in for a second."""
        self.settings = settings
        self.rho = rho
        self.optimizer = optimizer
        self.domains = domains

    def draft(self, batch: Batch, seed: int) -> RefinerOutput:
        if len(self.domains) > 1:
            views, pair = batch.labeled, Random(seed).sample(range(len(self.domains)), 2)
        else:
            views, pair = batch.labeled + (batch.weak if batch.strong else []), [0, 1]
        return RefinerOutput(batch, Pass(self.optimizer.network, views, seed).logits, pair, seed)

    def relabel(self, draft: RefinerOutput) -> Batch:
        """The batch that the model trains on."""
        batch = draft.batch
        soft = self.settings.soften(draft.logits[: len(batch.labels)].detach(), batch.labels)
        if self.settings.train_on == "all":
            return batch._replace(labels=soft)
        domain = draft.pair[0]
        return batch._replace(labeled=[batch.labeled[domain]], labels=soft.split(self._sizes(batch))[domain])

    def learn(
        self, draft: RefinerOutput, pseudo_labels: PseudoLabels | None, model: Network, meter: Meter, step: int
    ) -> None:
        loss = self.loss(draft, pseudo_labels, model, meter, step)
        self.optimizer.step(self.optimizer.network.gradient(loss), loss, step)

    def loss(
        self, draft: RefinerOutput, pseudo_labels: PseudoLabels | None, model: Network, meter: Meter, step: int
    ) -> Tensor:
        """PCE + λ1 S_d + λ2 |S_d - S_d'|, at the model's weights as they are now."""
        batch, logits = draft.batch, draft.logits
        names, views, labels = self.domains, batch.labeled, batch.labels
        sizes = self._sizes(batch)
        weights = torch.ones_like(labels, dtype=logits.dtype)
        if len(names) == 1:
            names = ["labeled", "pseudo_labeled"]
            if pseudo_labels:
                views, sizes = views + batch.weak, [*sizes, len(pseudo_labels.classes)]
                labels, weights = (
                    torch.cat([labels, pseudo_labels.classes]),
                    torch.cat([weights, pseudo_labels.weights]),
                )

        errors = cross_entropy(logits, project_logits(logits, labels, self.settings.alpha), reduction="none")
        pce = (weights * errors).sum() / weights.sum()

        soft = logits.softmax(1)
        measured = []
        for domain in draft.pair[: len(views)] if step % self.settings.every == 0 else ():
            counted = weights.split(sizes)[domain]
            mass = soft.split(sizes)[domain] * (counted / counted.sum().clamp(min=1))[:, None]
            forward = Pass(model, [views[domain]], seed_for(draft.seed, domain), update_statistics=False)
            measured.append(sharpness(forward, mass, self.rho))
            present = counted.any().long()
            meter.add(f"sharpness/{names[domain]}", measured[-1], present)
        flatness = self.settings.lambda1 * measured[0] if measured else 0
        if len(measured) == 2:
            gap = present * (measured[0] - measured[1]).abs()
            meter.add("refiner/sharpness_gap", gap, present)
            flatness = flatness + self.settings.lambda2 * gap
        loss = pce + self.settings.every * flatness

        labeled = soft[: len(batch.labels)].detach()
        meter.add("refiner/pce", pce)
        meter.add("refiner/soft_label_entropy", torch.special.entr(labeled).sum(1).mean())
        meter.add("refiner/soft_label_accuracy", (labeled.argmax(1) == batch.labels).float().mean())
        meter.add("loss/refiner", loss)
        return loss

    def _sizes(self, batch: Batch) -> list[int]:
        """Each domain's labeled images, over all processes."""
        return [len(view) * self.optimizer.network.parallel.distributed.world_size for view in batch.labeled]
