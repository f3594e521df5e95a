"""Tracks the curvature of a run as it trains, without changing it."""

import math
from copy import deepcopy
from dataclasses import dataclass, field

import torch
from torch import nn

from lowland.common.context import Counts, Memory
from lowland.common.engine.optimizer import Optimizer
from lowland.common.methods.kinds import Rule
from lowland.curvature.landscape import Landscape, Unmeasurable, measuring, sample
from lowland.curvature.measures import information_bound, stability_threshold, step_information
from lowland.curvature.operators import Curvature, gradient_variance
from lowland.data.images import Rows
from lowland.models.scoring import Inputs
from lowland.run.experiment import Experiment
from lowland.utils.messages import warn_once
from lowland.utils.meter import Metrics

IMAGES = 128


@dataclass
class CurvatureMonitor:
    experiment: Experiment
    inputs: Inputs
    optimizer: Optimizer
    counts: Counts
    memory: Memory
    """The rule's."""
    information: float = 0.0
    """The sum in the trajectory bound. Each measurement stands for the steps since the one before."""
    _warned: set[str] = field(default_factory=set)

    def measure(self, done: int) -> Metrics:
        metrics: Metrics = {}
        trained = self._landscape(deepcopy(self.optimizer.network.model).eval(), self.experiment.split.labeled)
        for reading in (self._edge, self._bound):
            try:
                with measuring():
                    metrics |= reading(trained, done)
            except Unmeasurable as error:
                warn_once(self._warned, str(error), f"track_curvature left a measure out: {error}.")
        return metrics

    def _edge(self, trained: Landscape, done: int) -> Metrics:
        rate, preconditioner = self.optimizer.stability(done - 1)
        scale = torch.ones_like(trained.gradient) if preconditioner is None else preconditioner.rsqrt()
        (top,), (direction,) = Curvature(trained, "hessian", scale).top()
        rule = self.experiment.method.one(Rule)
        of_weights = rule.noise_variance(self.counts, self.memory) if rule else 0
        variance = float(((direction / scale).square() * of_weights).sum())  # along it, in the scaled coordinates
        threshold = stability_threshold(rate, float(direction @ (scale * trained.gradient)), variance)
        return {"curvature/top_eigenvalue": top.item(), "curvature/threshold": threshold}

    def _bound(self, trained: Landscape, done: int) -> Metrics:
        settings, split = self.experiment.settings, self.experiment.split
        if not len(held_out := split.val if len(split.val) else split.test):
            raise Unmeasurable("the trajectory bound needs held-out images")
        variances = [gradient_variance(each) for each in (self._landscape(trained.model, held_out), trained)]
        batch_size = settings.batch_size * len(self.experiment.by_domain(split.labeled))
        if math.isinf(each_step := step_information(variances[0], variances[1], len(split.labeled), batch_size)):
            raise Unmeasurable("the trajectory bound needs batches smaller than the labeled set")
        self.information += each_step * ((done - 1) % (settings.evaluate_every or settings.steps) + 1)
        return {"curvature/trajectory_bound": information_bound(self.information, len(split.labeled))}

    def _landscape(self, model: nn.Module, rows: Rows) -> Landscape:
        table = self.experiment.table
        return Landscape.of(model, table, self.inputs, sample(rows, IMAGES, table))
