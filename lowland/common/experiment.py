"""A recipe together with its images and their roles. Every stage after the split works from one."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self, cast

import numpy as np
from torch import nn

from lowland.common.data.images import Rows
from lowland.common.data.reading import read_table
from lowland.common.data.split import (
    MOST_UNLABELED,
    MOST_UNLABELED_OF_A_CLASS,
    Split,
    fair_sample,
    require_every_class,
    without,
    without_shared_origins,
)
from lowland.common.data.table import SPLITS, ImageTable, other_in
from lowland.common.features.validation import Mask
from lowland.common.objective import Objective
from lowland.common.part import Method
from lowland.common.recipe import Recipe
from lowland.common.run_settings import RunSettings
from lowland.common.runs.result import ChosenHead


@dataclass(frozen=True)
class Experiment:
    recipe: Recipe
    table: ImageTable
    split: Split
    head: ChosenHead | None = None
    """What `fit_head=auto` chose, once it has."""
    head_without: Callable[[Mask, int], nn.Linear] | None = None
    """Chooses that head again for a fold, and reuses what the first choice has fitted."""

    @property
    def settings(self) -> RunSettings:
        return self.recipe.settings

    @property
    def method(self) -> Method:
        return self.recipe.method

    @property
    def objective(self) -> Objective:
        return cast(Objective, self.method.objective)

    @property
    def fits_head(self) -> bool:
        """Whether the head is fitted before the first step. A self-supervised model trains without its head."""
        return bool(self.settings.model.fit_head) and self.objective.uses_labels

    @property
    def chooses_head(self) -> bool:
        """Whether `fit_head=auto` has anything to choose. With labels and one backbone alone, it is the probe."""
        model, has_unlabeled = self.settings.model, len(self.split.pool) > len(self.split.labeled)
        return model.fit_head == "auto" and (has_unlabeled or model.reads_names or bool(model.second))

    @property
    def classes_without_label(self) -> list[str]:
        """The classes that have no labeled image, not counting `other`."""
        told = {*self.table.labels[self.split.labeled].tolist(), other_in(self.table.classes)}
        return [name for label, name in enumerate(self.table.classes) if label not in told]

    @property
    def is_zero_shot(self) -> bool:
        """Whether no image shapes the model."""
        return self.settings.model.fit_head == "text" and not self.settings.steps

    @property
    def head_pool(self) -> Rows:
        """What a head learns from. Of very many unlabeled images, that is only a sample."""
        trains_on_pool = self.settings.model.frozen and self.settings.steps
        if not self.settings.model.head_uses_pool and not trains_on_pool:
            return self.split.labeled
        pool, most = self.split.pool, max(MOST_UNLABELED, MOST_UNLABELED_OF_A_CLASS * len(self.table.classes))
        hidden = without(pool, self.split.labeled)
        return without(pool, without(hidden, fair_sample(self.table, hidden, most)))

    @property
    def has_several_sources(self) -> bool:
        """Whether it trains on several domains, and so is meant for one that it has never seen."""
        return len(self.by_domain(self.split.labeled)) > 1

    @property
    def cross_validates(self) -> bool:
        """Whether folds stand in for missing test images, validation images or held-out domains, for a frozen model."""
        lacks_domain = self.has_several_sources and not self.settings.data.test_domains
        # A zero-shot head is calibrated by its test images, and need not embed the others.
        lacks_images = not len(self.split.test) or not (len(self.split.val) or self.is_zero_shot)
        has_labels = bool(len(self.split.labeled)) and not self.settings.data.teacher
        return self.settings.model.frozen and has_labels and (lacks_domain or lacks_images)

    @property
    def unlabeled(self) -> Rows:
        """What unlabeled batches are drawn from. Labeled images would bend a long tail, and dilute a target."""
        data, hidden = self.settings.data, without(self.split.pool, self.split.labeled)
        return hidden if len(hidden) and (data.imbalance or data.adapt) else self.split.pool

    @property
    def targets(self) -> list[str]:
        """The domains that it adapts to. Unlabeled images of no labeled domain are one, whose name is empty."""
        return (self.settings.data.test_domains or [""]) if self.settings.data.adapt else []

    @property
    def loads_unlabeled(self) -> bool:
        method, has_unlabeled = self.method, len(self.split.pool) > len(self.split.labeled)
        adapts = self.settings.data.adapt and method.declaring("adapts")
        return method.needs_unlabeled_views or bool(has_unlabeled and (method.declaring("uses_unlabeled") or adapts))

    def by_domain(self, rows: Rows) -> dict[str, Rows]:
        return self.recipe.task.by_domain(self.table, rows)

    def place_of(self, rows: Rows) -> list[str]:
        """Says what scored images are, where "accuracy" alone would promise more."""
        trained, own = (set(self.table.domains[each].tolist()) for each in (self.split.labeled, rows))
        places = ["the training domains"] if len(trained) > 1 and own and own <= trained else []
        if self.table.are_suggested(rows):
            places.append("images that a model picked")
        return places

    def scored_sets(self) -> dict[str, Rows]:
        """Returns the rows to evaluate on, named as in the log: by role, with a domain's name after a slash."""
        return {
            f"{role}/{name}" if name else role: rows
            for role in ("val", "test", "oracle")
            for name, rows in self.by_domain(getattr(self.split, role)).items()
            if len(rows)
        }

    def describe_data(self) -> dict[str, Any]:
        return {
            "dataset": self.recipe.task.dataset(self.table),
            "fingerprint": self.table.fingerprint,
            "classes": self.table.classes,
            "domains": self.table.domain_names,
            "skipped": self.table.unreadable(),
            "code": self.recipe.code(),
            "origins_kept_apart": not self.table.is_benchmark and bool(np.bincount(self.table.origins).max() > 1),
        }

    def with_settings(self, **changes: Any) -> Self:
        return replace(self, recipe=replace(self.recipe, settings=self.settings.model_copy(update=changes)))


def draw_experiment(recipe: Recipe, table: ImageTable | None = None) -> Experiment:
    """Gives each image its role, by the protocol of the recipe's task. Without a `table`, it reads the data."""
    table = table or read_table(recipe.settings.data, recipe.passed)
    # Drawn as if every image were readable, so that a damaged file moves no other.
    drawn = recipe.task.draw_split(replace(table, faults={}), recipe.settings, recipe.method)
    split = Split(**{role: table.readable(rows) for role, rows in vars(drawn).items()})
    if table.faults and not recipe.settings.model.reads_names:
        require_every_class(table, split.labeled, " that can be read")
    split = without_shared_origins(table, split)

    pool = [split.pool]
    for name in recipe.settings.data.target_domains:
        rows = table.by_domain(table.rows(*SPLITS))[name]
        # In the order of their hashes, since a source's own order often gives the classes away.
        pool.append(rows[table.hashes[rows].argsort(kind="stable")])
    return Experiment(recipe, table, replace(split, pool=np.concatenate(pool)))
