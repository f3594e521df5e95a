"""A recipe says everything about a run."""

from dataclasses import dataclass
from typing import Any

from lowland.common.data.catalog import Catalog, read_catalog
from lowland.common.data.split import Split
from lowland.common.part import Method, Part
from lowland.common.run_settings import RunSettings
from lowland.common.training.trainer import Trainer
from lowland.common.utils.errors import InputError, suggest
from lowland.common.utils.stored import FORMAT
from lowland.recipes import files
from lowland.recipes.keys import COMPUTE_KEYS, LOCATION_KEYS, flatten, merge, parse_value, split_overrides
from lowland.recipes.validation import leaves, validate
from lowland.recipes.yaml_text import dump
from lowland.registry import PARTS, TRAINERS, parts_of, spelling


@dataclass(frozen=True)
class Recipe:
    settings: RunSettings
    parts: dict[str, Part]
    """Those that the method uses, by name."""

    @property
    def method(self) -> Method:
        return Method(self.parts)

    def trainer(self, catalog: Catalog | None = None, split: Split | None = None) -> Trainer:
        """`catalog` is the recipe's data, where the caller has read it already. Without a `split`, it draws one."""
        kind = TRAINERS[self.settings.task]
        return kind(self.settings, self.method, catalog or read_catalog(self.settings.data), split)

    def sections(self) -> dict[str, Any]:
        parts = {name: part.model_dump() for name, part in self.parts.items()}
        return self.settings.model_dump() | {name: section for name, section in parts.items() if section}

    def changed(self, changes: dict[str, Any]) -> "Recipe":
        return build_recipe(merge(self.sections(), changes))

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

    def to_yaml(self) -> str:
        return dump({"format": FORMAT} | self.sections())

    def protocol(self) -> dict[str, Any]:
        """The keys that decide a result. Which data it is, a fingerprint says better than a path."""
        keys = flatten(self.sections()) | {"method": spelling({name: type(part) for name, part in self.parts.items()})}
        return {
            key: "a source" if key in LOCATION_KEYS and isinstance(value, str) else value
            for key, value in keys.items()
            if key not in COMPUTE_KEYS
        }


def load_recipe(name: str, *overrides: str) -> Recipe:
    """A bundled recipe or a YAML file, with KEY=VALUE overrides."""
    changes = {key: parse_value(key, text) for key, text in split_overrides(overrides).items()}
    recipe = build_recipe(merge(files.read(files.find(name)), changes))
    require_used(list(changes), [recipe])
    return recipe


def build_recipe(content: dict[str, Any]) -> Recipe:
    task = content.get("task")
    if not isinstance(task, str) or task not in TRAINERS:
        problem = "The recipe names no task, and no base." if task is None else f"Unknown task '{task}'."
        raise InputError(f"{problem} {suggest(str(task), TRAINERS)}")
    kind = TRAINERS[task].Settings
    all_keys = [key for key, _ in leaves(kind)]
    all_keys += [key for name, part in PARTS.items() for key, _ in leaves(part, f"{name}.")]

    settings = validate(kind, {key: value for key, value in content.items() if key not in PARTS}, "", all_keys)
    # A file may hold sections for other methods. They are checked too, so that a slip does not lie in wait.
    parts = {name: validate(part, content.get(name, {}), f"{name}.", all_keys) for name, part in PARTS.items()}
    used = {name: parts[name] for name in parts_of(settings.method)}
    if objection := Method(used).objection(settings):
        raise InputError(objection)
    return Recipe(settings, used)


def require_used(keys: list[str], recipes: list[Recipe]) -> None:
    """Refuses an override of a part that none of the recipes uses."""
    for key in keys:
        part = key.split(".")[0]
        if part in PARTS and not any(part in recipe.parts for recipe in recipes):
            methods = ",".join(dict.fromkeys(recipe.settings.method for recipe in recipes))
            raise InputError(
                f"{key} would do nothing, because method={methods} has no {part}. Add it, or drop the key."
            )
