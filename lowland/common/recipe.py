"""A recipe says everything about a run."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from lowland.common.data.images import Rows
from lowland.common.data.split import Split
from lowland.common.data.table import ImageTable
from lowland.common.part import Method, Part
from lowland.common.run_settings import RunSettings
from lowland.common.utils.errors import InputError
from lowland.common.utils.passed import Passed
from lowland.common.utils.user_code import code_digest


class Task(NamedTuple):
    """What `ssl` and `domaingen` each decide for themselves."""

    settings: type[RunSettings]
    draw_split: Callable[[ImageTable, Any, Method], Split]
    """Gives the images their roles, by those settings. It raises InputError where the data does not allow that."""
    by_domain: Callable[[ImageTable, Rows], dict[str, Rows]]
    """Sorts rows into the domains that are batched and scored apart, by name."""
    dataset: Callable[[ImageTable], str]
    """Gives the data's name in reports."""
    selection: str
    """The name of its rule that picks the step with the best validation accuracy."""
    crops: bool
    """Whether its weak view is DomainBed's crop and color jitter, and not FixMatch's shift."""


@dataclass(frozen=True)
class Recipe:
    task: Task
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
        names = self.settings.model.name, *self.settings.parts.values()
        return {name: digest for name in names if (digest := code_digest(name))}

    def uses(self, key: str) -> bool:
        """Whether a valid key means anything to this method."""
        section = key.split(".")[0]
        return section in self.parts or section in self.task.settings.model_fields

    def require_divisible(self, processes: int) -> None:
        """Refuses a batch that cannot be shared evenly."""
        size = self.settings.batch_size
        if size % processes:
            lower = size // processes * processes
            nearest = " or ".join(str(near) for near in (lower, lower + processes) if near)
            raise InputError(f"batch_size={size} does not divide among {processes} processes. Use {nearest}.")
        share, pieces = size // processes, self.settings.micro_batches(processes, size)
        for name, part in self.parts.items():
            if objection := part.shard_objection(name, share, pieces):
                raise InputError(objection)
