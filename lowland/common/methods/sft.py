"""Self-feedback training (Li et al., arXiv 2412.13573).

A second network, the refiner, makes the model's labels soft. It learns to make them so that the model's loss is flat,
and equally flat in every domain.
"""

import math
from dataclasses import dataclass
from random import Random
from typing import Annotated, Literal, NamedTuple, Self, cast

import torch
from pydantic import Field, NonNegativeFloat, PositiveInt
from torch import Tensor
from torch.nn.functional import cross_entropy, pad

from lowland.common.context import Context, Counts, Scheduled
from lowland.common.data.batches import Batch
from lowland.common.engine.network import unit
from lowland.common.engine.optimizer import Optimizer, build_optimizer
from lowland.common.engine.passes import Pass
from lowland.common.methods.kinds import MakeNetwork, Refiner, RefinerOutput, Relabeler
from lowland.common.methods.rules.sam import Sam
from lowland.common.objective import AuxiliaryLoss, PseudoLabels
from lowland.common.part import Method
from lowland.common.run_settings import RunSettings
from lowland.common.settings import Power, Uniform
from lowland.models.settings import is_built_in
from lowland.utils.hardware import at_least_fp32


def project_logits(logits: Tensor, labels: Tensor, alpha: float | None) -> Tensor:
    """`project_labels` of softmax(logits), as a constant. Logs keep a tiny probability exact."""
    if alpha is None:
        alpha = 10.0 * max(logits.shape[1] - 1, 1)
    log_p = at_least_fp32(logits.detach()).log_softmax(1)
    true = labels[:, None].long()
    # The classes whose constraint binds are the j likeliest rivals, for the j that lifts the true class most.
    rivals = (log_p + math.log(alpha)).scatter(1, true, -math.inf).sort(1, descending=True).values[:, :-1]
    j = torch.arange(log_p.shape[1], dtype=log_p.dtype, device=log_p.device)
    top = ((alpha * log_p.gather(1, true) + pad(rivals.cumsum(1), (1, 0))) / (alpha + j)).amax(1, keepdim=True)
    return log_p.minimum(top - math.log(alpha)).scatter(1, true, top).softmax(1)


def project_labels(probabilities: Tensor, labels: Tensor, alpha: float | None = None) -> Tensor:
    """For each row p, the q with the least KL(q ‖ p) whose true class is at least `alpha` times any other.

    `probabilities` is [N, C], and `labels` holds N class indices. The result is [N, C], in at least fp32, and carries
    no gradient. By default `alpha` is 10 (C - 1), which leaves the true class at least 10/11.
    """
    _check(probabilities, labels, alpha)
    probabilities = at_least_fp32(probabilities)
    return project_logits(probabilities.clamp(min=torch.finfo(probabilities.dtype).tiny).log(), labels, alpha)


def projection_cross_entropy(logits: Tensor, labels: Tensor, alpha: float | None = None) -> Tensor:
    """The mean cross-entropy of `logits` against the projection of their own softmax, which is held constant."""
    _check(logits, labels, alpha)
    return cross_entropy(at_least_fp32(logits), project_logits(logits, labels, alpha))


def _check(scores: Tensor, labels: Tensor, alpha: float | None) -> None:
    if alpha is not None and not 1 <= alpha < math.inf:
        raise ValueError(f"alpha must be at least 1 and finite, but is {alpha}.")
    if scores.ndim != 2 or labels.shape != scores.shape[:1] or labels.is_floating_point():
        raise ValueError(
            f"Expected scores of shape [N, C] and N class indices, but got shapes {list(scores.shape)} and "
            f"{list(labels.shape)}, with labels of {labels.dtype}."
        )


class Phase(NamedTuple):
    pair: tuple[int, ...]
    """The two domains to compare, by their place in the batch."""
    measures_sharpness: bool


class Sft(Refiner):
    """Trains on soft labels from a refiner that seeks an equally flat loss in every domain."""

    static = True
    compares_domains = True
    implies = "sam"

    alpha: Annotated[Literal["auto"] | Annotated[float, Field(ge=1)], Power(10, 0.5, 3)] = "auto"
    """How many times likelier than any other class the projection makes the true one. With C classes, `auto` is
    10 (C - 1), which leaves the true class at least 10/11."""
    lambda1: Annotated[NonNegativeFloat, Uniform(0, 1)] = 0.5
    """The weight of a domain's sharpness."""
    lambda2: Annotated[NonNegativeFloat, Uniform(0, 1)] = 0.5
    """The weight of the sharpness gap between two domains."""
    rho: NonNegativeFloat | None = None
    """The radius at which sharpness is measured. `null` follows `sam.rho`, which is 0.05 under any other rule."""
    targets: Literal["projected", "refiner"] = "projected"
    """Which soft labels the model trains on. `projected` makes the true class the likeliest. `refiner` takes the
    refiner's labels as they are, as the paper does."""
    train_on: Literal["all", "one"] = "all"
    """The model's step takes `all` source domains or, as in the paper, `one`."""
    every: PositiveInt = 1
    """Sharpness is measured only once in this many steps. Its weight is multiplied by the same number."""
    model: str | None = None
    """Another network for the refiner, named as in `model.name`. `null` is the model's own architecture."""
    frozen: bool | Literal["auto"] = False
    """Whether the refiner is only a head on its network's pretrained features, which are cached. The head starts
    fitted, by `model.fit_head` or else as a probe. `auto` is true if that network starts from published weights,
    and the model is not frozen."""

    def resolve_auto(self, settings: RunSettings) -> Self:
        if self.frozen != "auto":
            return self
        network = settings.model.named(self.model)
        # A user's code may give random weights, and an earlier run may be gone by the time of a resume.
        is_published = network.pretrained and not (network.is_user_code or network.start_from)
        return self.model_copy(update={"frozen": is_published and not settings.model.frozen})

    def objection(self, method: Method, settings: RunSettings) -> str | None:
        if (self.model or self.frozen) and settings.model.frozen:
            keys = " and ".join(f"sft.{key}" for key in ("model", "frozen") if getattr(self, key))
            return f"Under model.frozen, the refiner is a second head on the same features. Drop {keys}."
        if self.frozen and (is_built_in(self.model) if self.model else settings.model.starts_random):
            return "sft.frozen needs a pretrained network. Name one in sft.model, or set sft.frozen=false."
        losses = [method.objective, *method.of(AuxiliaryLoss).values()]
        if self.train_on == "one" and any(loss.uses_unlabeled or loss.compares_domains for loss in losses):
            return (
                "A loss that compares domains or uses unlabeled images needs every domain's batch. "
                "Set sft.train_on=all."
            )
        return None

    def start(
        self, make_network: MakeNetwork, method: Method, settings: RunSettings, domains: list[str]
    ) -> "SftRelabeler":
        rho = cast(Sam, method.parts.get("sam", Sam())).rho if self.rho is None else self.rho
        optimizer = build_optimizer(make_network(self.model, bool(self.frozen)), settings.optimizer, settings.steps)
        sees_weak = len(domains) == 1 and (method.objective.needs_strong_views or method.objective.needs_weak_views)
        return SftRelabeler(self, rho, optimizer, domains, sees_weak)

    def schedule(self, step: int, seed: int, counts: Counts) -> Scheduled:
        pair = Random(seed).sample(range(counts.domains), 2) if counts.domains > 1 else [0, 1]
        measures = step % self.every == 0
        # Only as much of the pair as the step reads, so that there are few phases.
        if not measures:
            pair = pair[:1] if self.train_on == "one" else []
        return {}, Phase(tuple(pair), measures)

    def project(self, logits: Tensor, labels: Tensor) -> Tensor:
        return project_logits(logits, labels, None if self.alpha == "auto" else self.alpha)

    def soften(self, logits: Tensor, labels: Tensor) -> Tensor:
        """The model's targets, from the refiner's logits."""
        return self.project(logits, labels) if self.targets == "projected" else logits.softmax(1)


def sharpness(forward: Pass, mass: Tensor, rho: float) -> Tensor:
    """L(θ + ε) - L(θ) under soft labels that sum to 1 over the batch. Only they carry a gradient."""
    perturbation = rho * unit(forward.ascent_grad(lambda logits: -(mass.detach() * logits.log_softmax(1)).sum()))
    with torch.no_grad():
        rise = forward.constant.log_softmax(1) - forward.at(perturbation).log_softmax(1)
    return (mass * rise).sum()


def distance_from_smoothing(soft: Tensor, labels: Tensor) -> Tensor:
    """The mean total variation from the smoothed label that gives the true class as much."""
    evenly = (1 - soft.gather(1, labels[:, None])) / (soft.shape[1] - 1)
    return (soft - evenly).abs().scatter(1, labels[:, None], 0).sum(1).mean() / 2


@dataclass
class SftRelabeler(Relabeler):
    settings: Sft
    rho: float
    optimizer: Optimizer
    domains: list[str]
    sees_weak: bool
    """Whether the pseudo-labeled images stand in for a second domain, where there is only one."""

    def relabel(self, batch: Batch, context: Context) -> RefinerOutput:
        logits = self._logits(batch, context)
        soft = self.settings.soften(logits[: len(batch.labels)].detach(), batch.labels)
        context.meter.add("refiner/distance_from_smoothing", distance_from_smoothing(soft, batch.labels))
        if self.settings.train_on == "all":
            return RefinerOutput(batch._replace(labels=soft), batch, logits)
        domain, sizes = cast(Phase, context.phase).pair[0], self._sizes(batch)
        rows = None if batch.labeled_rows is None else batch.labeled_rows.split(sizes)[domain]
        one = batch._replace(labeled=[batch.labeled[domain]], labels=soft.split(sizes)[domain], labeled_rows=rows)
        return RefinerOutput(one, batch, logits)

    def learn(self, output: RefinerOutput, pseudo_labels: PseudoLabels | None, context: Context) -> None:
        loss = self.loss(output, pseudo_labels, context)
        self.optimizer.step(self.optimizer.network.gradient(loss), loss, context.lr)

    def loss(self, output: RefinerOutput, pseudo_labels: PseudoLabels | None, context: Context) -> Tensor:
        """Returns the sum of the source domains' PCE, plus λ1 S_d + λ2 |S_d - S_d'| at the model's new weights."""
        batch, meter, phase = output.batch, context.meter, cast(Phase, context.phase)
        names, views, labels = self.domains, batch.labeled, batch.labels
        sizes = self._sizes(batch)
        weights = torch.ones_like(labels, dtype=output.logits.dtype)
        if len(names) == 1:
            names = ["labeled", "pseudo_labeled"]
        if pseudo_labels and self.sees_weak:
            views, sizes = views + batch.weak, [*sizes, len(pseudo_labels.classes)]
            labels, weights = torch.cat([labels, pseudo_labels.classes]), torch.cat([weights, pseudo_labels.weights])

        logits = output.logits[: len(labels)]
        errors = cross_entropy(logits, self.settings.project(logits, labels), reduction="none")
        pce = (weights * errors).sum() / weights.sum()

        soft = logits.softmax(1)
        measured = []
        for domain in phase.pair[: len(views)] if phase.measures_sharpness else ():
            counted = weights.split(sizes)[domain]
            mass = soft.split(sizes)[domain] * (counted / counted.sum().clamp(min=1))[:, None]
            forward = Pass(context.network, [views[domain]], context.seed_for(domain), update_statistics=False)
            measured.append(sharpness(forward, mass, self.rho))
            present = counted.any().long()
            meter.add(f"sharpness/{names[domain]}", measured[-1], present)
        flatness = self.settings.lambda1 * measured[0] if measured else 0
        if len(measured) == 2:
            gap = present * (measured[0] - measured[1]).abs()
            meter.add("refiner/sharpness_gap", gap, present)
            flatness = flatness + self.settings.lambda2 * gap
        loss = len(self.domains) * pce + self.settings.every * flatness

        labeled = soft[: len(batch.labels)].detach()
        meter.add("refiner/pce", pce)
        meter.add("refiner/soft_label_entropy", torch.special.entr(labeled).sum(1).mean())
        meter.add("refiner/soft_label_accuracy", (labeled.argmax(1) == batch.labels).float().mean())
        meter.add("loss/refiner", loss)
        return loss

    def _logits(self, batch: Batch, context: Context) -> Tensor:
        network = self.optimizer.network
        if self.settings.frozen:  # each process has the whole batch's rows, and runs the head on all of them
            rows = [cast(Tensor, batch.labeled_rows), *([batch.unlabeled_rows] if self.sees_weak else [])]
            return network.model(torch.cat(rows))
        return Pass(network, batch.labeled + (batch.weak if self.sees_weak else []), context.seed_for()).logits

    def _sizes(self, batch: Batch) -> list[int]:
        """Counts each domain's labeled images, over all processes."""
        return [len(view) * self.optimizer.network.parallel.distributed.world_size for view in batch.labeled]
