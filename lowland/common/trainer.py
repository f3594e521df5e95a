"""What the two trainers have in common. Each says which images a step draws, and which evaluation is selected."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, cast

import numpy as np
import torch

from lowland.common.context import Counts
from lowland.common.data.batches import Batches, FullBatchSampler, InfiniteSampler, ViewLoader, oversample
from lowland.common.engine.network import Network
from lowland.common.flops import CountedStep
from lowland.common.methods.kinds import MakeNetwork, Refiner
from lowland.common.objective import Objective
from lowland.common.part import Method
from lowland.common.run_settings import RunSettings
from lowland.common.step import PseudoLabelMonitor
from lowland.data.images import UNKNOWN, Rows
from lowland.data.preprocessing import Preprocessing
from lowland.data.split import Split, with_labels, without
from lowland.data.table import ImageTable
from lowland.models.scoring import Answers, largest_class
from lowland.utils.distributed import DistributedContext
from lowland.utils.randomness import seed_for


@dataclass(frozen=True)
class Trainer(ABC):
    settings_class: ClassVar[type[RunSettings]]
    selection: ClassVar[str]
    """The name of the rule that `validation_accuracy` stands for."""

    settings: RunSettings
    method: Method
    table: ImageTable
    split: Split

    @staticmethod
    @abstractmethod
    def draw_split(table: ImageTable, settings: RunSettings, method: Method) -> Split:
        """Gives the images their roles."""

    @abstractmethod
    def by_domain(self, rows: Rows) -> dict[str, Rows]:
        """Sorts rows into the domains that are batched and scored apart, by name."""

    @abstractmethod
    def labeled_samplers(self) -> list[InfiniteSampler]:
        """Returns a sampler for each tensor of `batch.labeled`."""

    @abstractmethod
    def unlabeled_samplers(self) -> list[InfiniteSampler]:
        """Returns a sampler for each tensor of `batch.weak`."""

    @abstractmethod
    def view_loader(self, preprocessing: Preprocessing, distributed: DistributedContext, gpu: bool) -> ViewLoader:
        """Returns what augments the sampled images."""

    @abstractmethod
    def scored_sets(self) -> dict[str, Rows]:
        """Returns the rows to evaluate on, by their names in the log."""

    @abstractmethod
    def validation_accuracy(self, answers: Answers) -> float | None:
        """Returns the figure by which a step is selected, or None where there are no validation images."""

    @property
    def dataset(self) -> str:
        """The data's name in reports."""
        return self.table.name

    @property
    def objective(self) -> Objective:
        return cast(Objective, self.method.objective)

    @property
    def unlabeled(self) -> Rows:
        """What unlabeled batches are drawn from. Labeled images would bend a long tail, and dilute a target."""
        data, hidden = self.settings.data, without(self.split.pool, self.split.labeled)
        return hidden if len(hidden) and (data.imbalance or data.adapt) else self.split.pool

    @property
    def loads_unlabeled(self) -> bool:
        method, has_unlabeled = self.method, len(self.split.pool) > len(self.split.labeled)
        adapts = self.settings.data.adapt and method.declaring("adapts")
        return method.needs_unlabeled_views or bool(has_unlabeled and (method.declaring("uses_unlabeled") or adapts))

    @property
    def targets(self) -> list[str]:
        """The domains that it adapts to. Unlabeled images of no labeled domain are one, whose name is empty."""
        return (self.settings.data.test_domains or [""]) if self.settings.data.adapt else []

    def labeled_sampler(self, rows: Rows, domain: str = "") -> InfiniteSampler:
        seed = seed_for(self.settings.seed, "labeled", domain)
        if self.settings.data.balanced:
            rows = oversample(rows, self.table.labels)
        if self.method.declaring("takes_all_labeled"):
            return FullBatchSampler(rows, seed)
        return InfiniteSampler(rows, self.settings.batch_size, seed)

    def unlabeled_sampler(self, rows: Rows, domain: str = "") -> InfiniteSampler:
        size = self.settings.batch_size * self.settings.data.unlabeled_ratio
        return InfiniteSampler(rows, size, seed_for(self.settings.seed, "unlabeled", domain))

    def batches(self, loader: ViewLoader) -> Batches:
        """Returns the labeled/unlabeled loader pair, with the views that the method's parts need."""
        data, table = self.settings.data, self.table
        strong, twice = (bool(self.method.declaring(need)) for need in ("needs_strong_views", "needs_second_views"))
        # A refiner softens a teacher's likeliest class itself.
        labels = table.labels if table.taught is None or self.method.refiner else table.taught
        samplers = self.labeled_samplers(), self.unlabeled_samplers()
        batches = Batches(loader, labels, *samplers, strong, twice, data.strong_labeled)
        if data.augment is not None:
            batches[0]  # a pipeline that cannot work says so before anything is written
        return batches

    def step(self, network: Network, refiner_network: MakeNetwork) -> CountedStep:
        """Returns the step that trains `network` on those batches."""
        settings, table, rows = self.settings, self.table, np.sort(self.split.labeled)
        domains, refiner = list(self.by_domain(rows)), self.method.one(Refiner)
        relabeler = refiner.start(refiner_network, self.method, settings, domains) if refiner else None
        counts = Counts(
            classes=len(table.classes),
            labeled=len(rows),
            unlabeled=len(self.unlabeled),
            rows=len(table.labels),
            domains=len(domains),
            steps=settings.steps,
            by_class=tuple(np.bincount(table.labels[rows], minlength=len(table.classes)).tolist()),
            logs_after=settings.logs_after,
            labeled_rows=torch.from_numpy(rows).to(network.device),
            labels=torch.from_numpy(table.labels[rows]).to(network.device),
            targets=tuple(index for index, name in enumerate(self.by_domain(self.unlabeled)) if name in self.targets),
        )
        return CountedStep(settings, self.method, counts, network, relabeler, self._monitor(network.device))

    def _monitor(self, device: torch.device) -> PseudoLabelMonitor:
        table, split, known = self.table, self.split, with_labels(self.table, self.unlabeled)
        held_out = (with_labels(table, rows) for rows in (split.val, split.test))
        shares = [largest_class(table.labels[rows]) for rows in (split.labeled, known, *held_out) if len(rows)]
        # The labeled images in the pool say nothing of the pseudo-labels of images that never had a label.
        blind = len(known) < len(self.unlabeled) and np.isin(known, split.labeled).all()
        labels = np.full_like(table.labels, UNKNOWN) if blind else table.labels
        return PseudoLabelMonitor(torch.from_numpy(labels).to(device), table.classes, max(shares))
