"""What a task decides for itself: its split, its batches and how its model is selected."""

from abc import ABC, abstractmethod
from dataclasses import replace
from importlib.util import find_spec
from typing import Any, ClassVar

import numpy as np

from lowland.common.data.batches import Batches
from lowland.common.data.images import Rows
from lowland.common.data.leaks import warn_of_leaks
from lowland.common.data.preprocessing import Preprocessing
from lowland.common.data.samplers import FullBatchSampler, InfiniteSampler, oversample
from lowland.common.data.split import Split, require_every_class, without_held_out_copies, without_shared_groups
from lowland.common.data.table import SPLITS, ImageTable
from lowland.common.data.views.choice import view_loader
from lowland.common.data.views.loader import ViewLoader
from lowland.common.objective import Objective
from lowland.common.part import Method
from lowland.common.run_settings import RunSettings
from lowland.common.utils.console import warn
from lowland.common.utils.distributed import SINGLE_PROCESS, DistributedContext
from lowland.common.utils.errors import InputError, needs_extra
from lowland.common.utils.randomness import seed_for

MOST_IN_A_STEP = 10_000
FEW_TEST_IMAGES = 100


class Trainer(ABC):
    Settings: ClassVar[type[RunSettings]]
    selection: ClassVar[str]
    """The name of its rule that picks the step with the best validation accuracy."""
    crops: ClassVar[bool]
    """Whether its weak view is DomainBed's crop and color jitter, and not FixMatch's shift."""

    def __init__(self, settings: RunSettings, method: Method, table: ImageTable, split: Split | None = None) -> None:
        """A resumed run passes the `split` that it stored."""
        self.settings = settings
        self.method = method
        (self.objective,) = method.of(Objective).values()
        self.table = table
        self.split = split or self._new_split()

    @property
    def dataset(self) -> str:
        """The name that reports use."""
        return self.table.name

    @property
    def fits_head(self) -> bool:
        """A self-supervised model trains without its head."""
        return bool(self.settings.model.fit_head) and self.objective.uses_labels

    @property
    def cross_validates(self) -> bool:
        """A frozen model does where it has no test images, or none to calibrate on."""
        lacks = not len(self.split.test) or (self.settings.calibrate and not len(self.split.val))
        return self.settings.model.frozen and lacks

    @property
    def targets(self) -> list[str]:
        """The held-out domains whose images it trains on, without their labels."""
        return []

    @property
    def pool(self) -> Rows:
        """What unlabeled batches are drawn from. Labeled images would bend a long tail, and dilute a target."""
        split = self.split
        hidden = split.unlabeled[~np.isin(split.unlabeled, split.labeled)]
        return hidden if len(hidden) and (self.settings.data.imbalance or self.targets) else split.unlabeled

    @abstractmethod
    def draw_split(self) -> Split:
        """Raises InputError where the data does not allow what the settings ask."""

    @abstractmethod
    def groups(self, rows: Rows) -> dict[str, Rows]:
        """The rows in the groups that are batched and scored apart, by name."""

    def batches(
        self, preprocessing: Preprocessing, distributed: DistributedContext = SINGLE_PROCESS, gpu: bool = False
    ) -> Batches:
        data, augmentation = self.settings.data, self.objective.augmentation
        return self.batches_from(
            view_loader(self.table, preprocessing, data, distributed, gpu, self.crops, augmentation)
        )

    def batches_from(self, view_loader: ViewLoader) -> Batches:
        settings, split = self.settings, self.split
        self.require_workable(view_loader.distributed.world_size)
        method, has_unlabeled = self.method, len(split.unlabeled) > len(split.labeled)
        if method.needs_unlabeled_views and not has_unlabeled and self.objective.uses_labels:
            warn("Every training image has its label. Hide some with data.labels, or add data.unlabeled.")
        labeled = self._samplers("labeled", split.labeled, settings.batch_size)
        if self.method.declaring("takes_all_labeled"):
            labeled = [FullBatchSampler(sampler.rows, sampler.seed) for sampler in labeled]
        unlabeled = []
        if self._loads_unlabeled:
            unlabeled = self._samplers("unlabeled", self.pool, settings.batch_size * settings.data.unlabeled_ratio)
        strong, twice = (bool(method.declaring(need)) for need in ("needs_strong_views", "needs_second_views"))
        batches = Batches(view_loader, labeled, unlabeled, strong, twice)
        if settings.data.augment is not None:
            batches[0]  # a pipeline that cannot work says so before anything is written
        return batches

    def require_workable(self, processes: int) -> None:
        """Refuses what this split, or this installation, cannot serve."""
        if self.settings.track_curvature and find_spec("curvlinops") is None:
            raise InputError(needs_extra("track_curvature", "measure"))
        if (needing := self.method.declaring("needs_validation")) and not len(self.split.val):
            raise InputError(f"{needing[0]} needs validation images. Set data.val.")
        if self.settings.calibrate and not (len(self.split.val) or self.settings.model.frozen):
            raise InputError("calibrate needs validation images. Set data.val, or calibrate=false.")
        if self.method.declaring("takes_all_labeled"):
            sizes = [len(sampler.rows) for sampler in self._samplers("labeled", self.split.labeled, 1)]
            whole = f"method={self.settings.method} takes all labeled images in every step"
            if sum(sizes) > MOST_IN_A_STEP:
                raise InputError(
                    f"{whole}, and there are {sum(sizes):,}. Keep at most {MOST_IN_A_STEP:,} with data.labels."
                )
            if uneven := [size for size in sizes if size % processes]:
                raise InputError(
                    f"{whole}, but {uneven[0]} do not divide among {processes} processes. Set data.labels."
                )

    def warn_of_doubts(self) -> None:
        """Of what can run, but is seldom meant."""
        settings, model = self.settings, self.settings.model
        if settings.optimizer.warmup >= settings.steps > 0:
            warn(f"optimizer.warmup={settings.optimizer.warmup} outlasts the run, so the rate never reaches its peak.")
        freezing = [key for key in ("freeze_share", "frozen", "lora") if getattr(model, key)]
        if freezing and model.starts_random:
            warn(f"The layers that model.{freezing[0]} freezes are untrained. Turn it off, or use a pretrained model.")
        for part in self.method.parts.values():
            if caution := type(part).caution(part, self.method, settings):
                warn(caution)
        if self.targets and not (self._loads_unlabeled or model.fit_head == "propagate"):
            warn(
                f"method={settings.method} uses no unlabeled images, so data.adapt changes nothing. "
                "Add a part that does, such as fixmatch, dann or iam."
            )
        if settings.data.imbalance and self._loads_unlabeled and len(self.pool) < len(self.split.labeled) / 10:
            warn(f"The long tail leaves only {len(self.pool):,} images for the unlabeled batches. Lower data.labels.")
        warn_of_leaks(self.table, self.split, self.cross_validates)
        if 0 < (count := len(self.split.test)) < FEW_TEST_IMAGES:
            warn(f"With {count} test images, the accuracy may be off by {100 / count**0.5:.0f} points.")

    def describe_data(self) -> dict[str, Any]:
        table = self.table
        return {
            "dataset": self.dataset,
            "fingerprint": table.fingerprint,
            "classes": table.classes,
            "domains": table.domain_names,
            "skipped": table.unreadable(),
        }

    def scored_sets(self) -> dict[str, Rows]:
        """The rows to evaluate on, named as in the log: by role, with a group's name after a slash."""
        return {
            f"{role}/{name}" if name else role: rows
            for role in ("val", "test", "oracle")
            for name, rows in self.groups(getattr(self.split, role)).items()
            if len(rows)
        }

    def _new_split(self) -> Split:
        table = self.table
        if table.faults and self.settings.data.rules != 1:  # drawn as from whole data, so that no other image moves
            self.table = replace(table, splits=table.listed_splits)
        drawn, self.table = self.draw_split(), table
        drawn = Split(**{role: rows[~np.isin(rows, list(table.faults))] for role, rows in vars(drawn).items()})
        if table.faults:
            require_every_class(table, drawn.labeled, " that can be read")
        split = without_held_out_copies(table, without_shared_groups(table, drawn))
        of_targets = self.groups(table.rows(*SPLITS)) if self.targets else {}
        # By their content, since a source's own order often gives the classes away.
        added = [of_targets[name][table.hashes[of_targets[name]].argsort(kind="stable")] for name in self.targets]
        return replace(split, unlabeled=np.concatenate([split.unlabeled, *added]))

    @property
    def _loads_unlabeled(self) -> bool:
        method, has_unlabeled = self.method, len(self.split.unlabeled) > len(self.split.labeled)
        uses_unlabeled = method.declaring("uses_unlabeled") or (self.targets and method.declaring("adapts"))
        return method.needs_unlabeled_views or bool(has_unlabeled and uses_unlabeled)

    def _samplers(self, role: str, rows: Rows, size: int) -> list[InfiniteSampler]:
        groups = self.groups(rows).items()
        if role == "labeled" and self.settings.data.balanced:
            groups = {name: oversample(members, self.table.labels) for name, members in groups}.items()
        return [InfiniteSampler(members, size, seed_for(self.settings.seed, role, name)) for name, members in groups]
