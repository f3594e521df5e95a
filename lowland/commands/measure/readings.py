"""All the measures of one run, and what only several runs can tell."""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import combinations, permutations
from pathlib import Path
from statistics import fmean
from typing import NamedTuple, Self

import numpy as np
import torch
from scipy.stats import kendalltau
from torch import Tensor

from lowland.common.engine.network import norm
from lowland.common.methods.inconsistency import mean_kl
from lowland.curvature.landscape import Estimate, Landscape, Unmeasurable, measuring, sample
from lowland.curvature.measures import Measures, end_bound
from lowland.data.images import Rows
from lowland.models.backbone import Backbone
from lowland.models.embedding import embed, head_model
from lowland.models.scoring import EvalLoader, Inputs, outputs
from lowland.run.experiment import Experiment
from lowland.run.folder.run_folder import RunFolder
from lowland.run.recipes import protocol_of
from lowland.run.recipes.keys import keys_with
from lowland.run.stages.backbone import first_backbone
from lowland.utils.messages import InputError, progress, suggest
from lowland.utils.settings import Role

# By their names in JSON, with their names in tables and pictures.
OF_A_DOMAIN = {
    "local_inconsistency": "local inconsistency S",
    "hessian_top": "Hessian, top eigenvalue",
    "hessian_trace": "Hessian, trace",
    "fisher_top": "Fisher, top eigenvalue",
    "fisher_trace": "Fisher, trace",
    "sam_sharpness": "SAM sharpness",
    "adaptive_sharpness": "adaptive sharpness",
    "riemannian_sharpness": "Riemannian sharpness",
    "noise_trace": "gradient noise, trace",
    "noise_alignment": "noise-Fisher alignment",
    "pac_bayes_kl": "Fisher PAC-Bayes term",
}
BOUND, SHARPNESS_GAP = "information_bound", "sharpness_gap"
ACROSS_SEEDS = {"seed_inconsistency": "seed inconsistency", "seed_disagreement": "seed disagreement"}
TITLES = OF_A_DOMAIN | {SHARPNESS_GAP: "sharpness gap", BOUND: "information bound"} | ACROSS_SEEDS
SCORED_IMAGES = 1024

Reading = Estimate | str
"""Or why there is none."""
FEWEST_RUNS = 3


class Request(NamedTuple):
    names: list[str]
    images: int
    probes: int

    @classmethod
    def of(cls, only: str | None, images: int, probes: int) -> Self:
        if min(images, probes) < 2:
            raise InputError("--images and --probes must be at least 2.")
        names = list(TITLES) if only is None else only.split(",")
        if unknown := [name for name in names if name not in TITLES]:
            raise InputError(f"--only: there is no measure '{unknown[0]}'. {suggest(unknown[0], TITLES)}")
        if SHARPNESS_GAP in names:
            names.append("sam_sharpness")
        return cls(names, images, probes)


class Subject:
    """A finished run, with its model as training left it."""

    def __init__(self, folder: RunFolder, experiment: Experiment, backbone: Backbone) -> None:
        if not len(experiment.split.labeled):
            raise InputError(f"{folder.path} was trained on no label, so it has no loss to measure.")
        self.folder = folder
        self.experiment = experiment
        self.backbone = backbone
        self.device = backbone.device
        # Of a frozen model, only the head has trained.
        self.model = head_model(backbone.linear).eval() if backbone.settings.frozen else backbone.model
        val, test, self.trained = (
            experiment.by_domain(getattr(experiment.split, role)) for role in ("val", "test", "labeled")
        )
        self.held_out = {name: rows for name, rows in [*test.items(), *val.items()] if len(rows)}

    @property
    def domains(self) -> dict[str, Rows]:
        """Each domain's labeled training images or, where it was held out, its test images."""
        return dict(sorted((self.held_out | self.trained).items()))

    def landscape(self, rows: Rows, images: int) -> Landscape:
        rows = sample(rows, images, self.experiment.table)
        return Landscape.of(self.model, self.experiment.table, self._inputs(rows), rows)

    def logits(self, rows: Rows) -> Tensor:
        return outputs(self.model, self._inputs(rows), rows, self.device, workers=0)

    def _inputs(self, rows: Rows) -> Inputs:
        if self.backbone.settings.frozen:
            return embed(self.backbone, self.experiment.table, rows, workers=0)
        return EvalLoader(self.experiment.table.images, self.backbone.preprocessing)


@dataclass
class RunMeasures:
    path: Path
    method: str
    gap: float | None
    """Accuracy on the labeled training images, less that on the test images."""
    domains: dict[str, dict[str, Reading]]
    sources: list[str]
    experiment: str
    """Equal for runs that differ only in their seed."""
    seed: int
    predictions: dict[int, Tensor]
    """Log probabilities for some test images, by row."""
    whole: dict[str, Reading]

    def overall(self, name: str) -> float | None:
        """A measure of the whole run, or its mean over the source domains."""
        holders = [self.domains[domain] for domain in self.sources] if name in OF_A_DOMAIN else [self.whole]
        found = [readings.get(name) for readings in holders]
        values = [each.value for each in found if isinstance(each, Estimate)]
        return fmean(values) if len(values) == len(found) else None


def read(subject: Subject, request: Request) -> RunMeasures:
    table, split, result = subject.experiment.table, subject.experiment.split, subject.folder.read_result()
    names, images, probes = request
    of_a_domain = [name for name in OF_A_DOMAIN if name in names]
    domains: dict[str, dict[str, Reading]] = {}
    with progress(subject.folder.path.name, len(subject.domains) * len(of_a_domain), "measures") as bar:
        for domain, rows in subject.domains.items():
            measures, domains[domain] = Measures(subject.landscape(rows, images), probes), {}
            works = {name: getattr(measures, name) for name in OF_A_DOMAIN}
            works["local_inconsistency"] = partial(_held_out_inconsistency, subject, domain, images, probes)
            for name in of_a_domain:
                domains[domain][name] = _attempt(works[name])
                bar.advance()

    whole = {}
    if SHARPNESS_GAP in names and len(subject.trained) > 1:
        whole[SHARPNESS_GAP] = _sharpness_gap([domains[domain]["sam_sharpness"] for domain in subject.trained])
    if BOUND in names:
        whole[BOUND] = _attempt(partial(_end_bound, subject, result.step))
    tested = sample(split.test, SCORED_IMAGES, table)
    compared = len(tested) and ACROSS_SEEDS.keys() & names
    protocol = protocol_of(subject.experiment.recipe) | {"data": table.fingerprint}
    protocol |= dict.fromkeys(("seed", *keys_with(Role.LOGGING)))
    return RunMeasures(
        subject.folder.path,
        result.method,
        None if result.test_accuracy is None else _training_accuracy(subject) - result.test_accuracy,
        domains,
        list(subject.trained),
        json.dumps(protocol, sort_keys=True),
        subject.experiment.settings.seed,
        dict(zip(tested.tolist(), subject.logits(tested).log_softmax(1), strict=True)) if compared else {},
        whole,
    )


def _attempt(work: Callable[[], Estimate]) -> Reading:
    try:
        with measuring():
            estimate = work()
    except Unmeasurable as error:
        return str(error)
    return estimate if math.isfinite(estimate.value + (estimate.stderr or 0)) else "it is not finite"


def _held_out_inconsistency(subject: Subject, domain: str, images: int, probes: int) -> Estimate:
    if domain not in subject.held_out:
        raise Unmeasurable("the run has no validation or test images")
    return Measures(subject.landscape(subject.held_out[domain], images), probes).local_inconsistency()


def _sharpness_gap(readings: list[Reading]) -> Reading:
    """The mean over pairs of source domains, which is what SFT's λ2 term acts on."""
    values = [each.value for each in readings if isinstance(each, Estimate)]
    if len(values) < len(readings):
        return next(each for each in readings if isinstance(each, str))
    return Estimate(fmean(abs(first - second) for first, second in combinations(values, 2)))


def _training_accuracy(subject: Subject) -> float:
    table = subject.experiment.table
    samples = [sample(rows, SCORED_IMAGES // len(subject.trained) + 1, table) for rows in subject.trained.values()]
    return fmean(np.mean(subject.logits(rows).argmax(1).numpy() == table.labels[rows]) for rows in samples)


def _end_bound(subject: Subject, step: int) -> Estimate:
    experiment, settings = subject.experiment, subject.experiment.settings
    if experiment.fits_head or not experiment.objective.uses_labels:
        raise Unmeasurable("its head was fitted, not descended to")
    if settings.model.lora or settings.model.frozen:
        raise Unmeasurable("the saved model is not the network that was trained")
    try:
        start = first_backbone(experiment, torch.device("cpu")).model
    except InputError as error:
        raise Unmeasurable(f"the first weights cannot be made again. {str(error).rstrip('.')}") from error
    pairs = zip(subject.model.parameters(), start.parameters(), strict=True)
    moved = torch.cat([(now.detach().cpu() - then.detach()).flatten() for now, then in pairs if now.requires_grad])
    batch_size, rate = settings.batch_size * len(subject.trained), settings.optimizer.lr_at(step - 1, settings.steps)
    rate *= experiment.objective.lr_factor_at(step - 1)
    return Estimate(end_bound(norm(moved).item(), len(moved), len(experiment.split.labeled), batch_size, rate))


class Correlation(NamedTuple):
    tau: float
    p_value: float
    runs: int


def compare_seeds(runs: list[RunMeasures], names: list[str]) -> None:
    """Gives each run its mean KL to, and disagreement with, its other seeds, on the test images that both have."""
    found: dict[int, list[tuple[float, float]]] = {}
    for (index, run), (_, other) in permutations(enumerate(runs), 2):
        peers = run.experiment == other.experiment and run.seed != other.seed
        if peers and (rows := run.predictions.keys() & other.predictions.keys()):
            ours, theirs = (torch.stack([each.predictions[row] for row in sorted(rows)]) for each in (run, other))
            differ = (ours.argmax(1) != theirs.argmax(1)).float().mean()
            found.setdefault(index, []).append((mean_kl(ours, theirs).item(), differ.item()))
    for index, pairs in found.items():
        for name, values in zip(ACROSS_SEEDS, zip(*pairs, strict=True), strict=True):
            if name in names:
                runs[index].whole[name] = Estimate.mean_of(list(values)) if len(values) > 1 else Estimate(values[0])


def against_gap(runs: list[RunMeasures], name: str) -> list[tuple[RunMeasures, float, float]]:
    """The runs that have this measure and a gap, with both."""
    return [(run, value, run.gap) for run in runs if (value := run.overall(name)) is not None and run.gap is not None]


def rank_correlations(runs: list[RunMeasures]) -> dict[str, Correlation]:
    """Kendall's τ of each measure against the gap, the highest first."""
    correlations = {}
    for name in TITLES:
        points = against_gap(runs, name)
        values, gaps = [value for _, value, _ in points], [gap for _, _, gap in points]
        if len(points) >= FEWEST_RUNS and len(set(values)) > 1 and len(set(gaps)) > 1:
            tau, p_value = kendalltau(values, gaps)
            correlations[name] = Correlation(float(tau), float(p_value), len(points))
    return dict(sorted(correlations.items(), key=lambda item: -item[1].tau))
