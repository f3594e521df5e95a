"""A recipe says everything about a run, and an experiment is a recipe with its images and their roles."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from lowland.common.methods.sft import Sft
from lowland.common.objective import Objective
from lowland.common.part import Method, Part
from lowland.common.run_settings import RunSettings
from lowland.common.trainer import Trainer
from lowland.data.images import Rows
from lowland.data.reading import read_table
from lowland.data.split import (
    MOST_UNLABELED,
    MOST_UNLABELED_OF_A_CLASS,
    Split,
    fair_sample,
    require_every_class,
    without,
    without_shared_origins,
)
from lowland.data.table import SPLITS, ImageTable, other_in
from lowland.utils.messages import InputError
from lowland.utils.user_code import Passed, code_digest


@dataclass(frozen=True)
class Recipe:
    task: type[Trainer]
    settings: RunSettings
    parts: dict[str, Part]
    """Those that the method uses, by name."""
    passed: Passed = field(default_factory=dict)

    @property
    def method(self) -> Method:
        return Method(self.parts)

    def sections(self) -> dict[str, Any]:
        """Returns every key with its value, nested as in a recipe's file."""
        own = self.settings.model_dump(exclude=None if self.settings.parts else {"parts"})
        parts = {name: part.model_dump(mode="json") for name, part in self.parts.items()}
        return own | {name: section for name, section in parts.items() if section}

    def code(self) -> dict[str, str]:
        """Returns a hash of the user's code for each model or part that has some."""
        names = [self.settings.model.name, *self.settings.parts.values()]
        if (sft := self.method.one(Sft)) and sft.model:
            names.append(sft.model)
        return {name: digest for name in names if (digest := code_digest(name))}

    def uses(self, key: str) -> bool:
        """Whether a valid key means anything to this method."""
        section = key.split(".")[0]
        return section in self.parts or section in type(self.settings).model_fields

    def require_no_objection(self) -> None:
        """Refuses a new run to which a part objects."""
        for part in self.parts.values():
            if objection := part.objection(self.method, self.settings):
                raise InputError(objection)

    def require_divisible(self, processes: int) -> None:
        """Refuses a batch that cannot be shared evenly."""
        size = self.settings.batch_size
        if size % processes:
            lower = size // processes * processes
            nearest = " or ".join(str(near) for near in (lower, lower + processes) if near)
            raise InputError(f"batch_size={size} does not divide among {processes} processes. Use {nearest}.")
        share, pieces = size // processes, self.settings.micro_batches(processes, size)
        for name, part in self.parts.items():
            if part.image_stride > 1 and (share % part.image_stride or part.image_stride > share // pieces):
                most = max(each for each in range(1, min(part.image_stride, share // pieces) + 1) if not share % each)
                raise InputError(
                    f"{name}.subsample={part.image_stride} must divide a process's {share} labeled images, and leave "
                    f"one for each micro-batch. Set {name}.subsample={most}."
                )


@dataclass(frozen=True)
class Experiment:
    recipe: Recipe
    table: ImageTable
    split: Split

    @property
    def settings(self) -> RunSettings:
        return self.recipe.settings

    @property
    def method(self) -> Method:
        return self.recipe.method

    @property
    def objective(self) -> Objective:
        return self.trainer.objective

    @property
    def trainer(self) -> Trainer:
        return self.recipe.task(self.settings, self.method, self.table, self.split)

    @property
    def fits_head(self) -> bool:
        """Whether the head is fitted before the first step. A self-supervised model trains without its head."""
        return bool(self.settings.model.fit_head) and self.objective.uses_labels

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
        named = len(self.table.classes) - (other_in(self.table.classes) is not None)
        pool, most = self.split.pool, max(MOST_UNLABELED, MOST_UNLABELED_OF_A_CLASS * named)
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

    def by_domain(self, rows: Rows) -> dict[str, Rows]:
        return self.trainer.by_domain(rows)

    def place_of(self, rows: Rows) -> list[str]:
        """Says what scored images are, where "accuracy" alone would promise more."""
        trained, own = (set(self.table.domains[each].tolist()) for each in (self.split.labeled, rows))
        places = ["the training domains"] if len(trained) > 1 and own and own <= trained else []
        if self.table.are_suggested(rows):
            places.append("images that a model picked")
        return places

    def describe_data(self) -> dict[str, Any]:
        return {
            "dataset": self.trainer.dataset,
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
