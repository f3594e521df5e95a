"""What a task decides for itself: its split, its batches and how its model is selected."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, ClassVar

from lowland.common.console import warn
from lowland.common.data.batches import Batches
from lowland.common.data.catalog import Catalog
from lowland.common.data.images import Rows
from lowland.common.data.preprocessing import Preprocessing
from lowland.common.data.split import Split, without_held_out_copies
from lowland.common.data.streams import Stream, Viewer, evened_out
from lowland.common.method import Method
from lowland.common.randomness import seed_for
from lowland.common.run_settings import RunSettings
from lowland.common.team import ALONE, Team

if TYPE_CHECKING:
    from lowland.common.data.augment import Views


class Trainer(ABC):
    Settings: ClassVar[type[RunSettings]]
    selection: ClassVar[str]
    """The name of its rule that picks the step with the best validation accuracy."""

    def __init__(self, settings: RunSettings, method: Method, catalog: Catalog, split: Split | None = None) -> None:
        """A resumed run passes the `split` that it stored."""
        self.settings = settings
        self.method = method
        self.catalog = catalog
        self.split = split or without_held_out_copies(catalog, self.draw_split())

    @property
    def dataset(self) -> str:
        """The name that reports use."""
        return self.catalog.name

    @abstractmethod
    def draw_split(self) -> Split:
        """Raises InputError where the data does not allow what the settings ask."""

    @abstractmethod
    def usual_views(self, channels: int) -> "Views":
        """The augmentation of the task's protocol."""

    @abstractmethod
    def groups(self, rows: Rows) -> dict[str, Rows]:
        """The rows in the groups that are batched and scored apart, by name."""

    def pipelines(self, channels: int) -> "Views":
        from lowland.common.data.augment import custom_views  # albumentations takes seconds to import

        data = self.settings.data
        if data.augment is None:
            return self.usual_views(channels)
        return custom_views(data.augment, data.image_size, data.strong_ops)

    def viewer(self, preprocessing: Preprocessing, team: Team) -> Viewer:
        from lowland.common.data.augment import WorkerViewer

        return WorkerViewer(self.catalog, preprocessing, self.pipelines(preprocessing.channels), team)

    def batches(self, preprocessing: Preprocessing, team: Team = ALONE) -> Batches:
        settings, split = self.settings, self.split
        strong = self.method.objective.needs_strong_views
        has_unlabeled = len(split.unlabeled) > len(split.labeled)
        if strong and not has_unlabeled:
            warn("Every training image has its label. Hide some with data.labels, or add data.unlabeled.")
        labeled = self._streams("labeled", split.labeled, settings.batch_size)
        unlabeled = []
        if strong or (has_unlabeled and self.method.uses_unlabeled):
            unlabeled = self._streams("unlabeled", split.unlabeled, settings.batch_size * settings.data.unlabeled_ratio)
        batches = Batches(self.viewer(preprocessing, team), labeled, unlabeled, strong)
        if settings.data.augment is not None:
            batches[0]  # a pipeline that cannot work says so before anything is written
        return batches

    def describe_data(self) -> dict[str, Any]:
        catalog = self.catalog
        return {
            "dataset": self.dataset,
            "fingerprint": catalog.fingerprint,
            "classes": catalog.classes,
            "domains": catalog.domain_names,
            "skipped": catalog.unreadable(),
        }

    def scored_sets(self) -> dict[str, Rows]:
        """The rows to evaluate on, named as in the log: by role, with a group's name after a slash."""
        return {
            f"{role}/{name}" if name else role: rows
            for role in ("val", "test", "oracle")
            for name, rows in self.groups(getattr(self.split, role)).items()
            if len(rows)
        }

    def _streams(self, role: str, rows: Rows, size: int) -> list[Stream]:
        groups = self.groups(rows).items()
        if role == "labeled" and self.settings.data.balanced:
            groups = {name: evened_out(members, self.catalog.labels) for name, members in groups}.items()
        return [Stream(members, size, seed_for(self.settings.seed, role, name)) for name, members in groups]
