"""A recipe says everything about a run."""

from dataclasses import dataclass
from typing import Any

from lowland.common.data.split import Split
from lowland.common.data.table import ImageTable, read_table
from lowland.common.part import Method, Part
from lowland.common.run_settings import RunSettings
from lowland.common.runs.run_folder import RunFolder
from lowland.common.training.trainer import Trainer
from lowland.common.utils.console import warn
from lowland.common.utils.errors import InputError, suggest
from lowland.common.utils.stored import RECIPE_FORMAT
from lowland.recipes import files
from lowland.recipes.keys import COMPUTE_KEYS, LOCATION_KEYS, flatten, merge, parse_value, split_overrides
from lowland.recipes.user_parts import UnimportedPart, user_parts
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

    def trainer(self, table: ImageTable | None = None, split: Split | None = None) -> Trainer:
        """`table` is the recipe's data, where the caller has read it already. Without a `split`, it draws one."""
        kind = TRAINERS[self.settings.task]
        return kind(self.settings, self.method, table or read_table(self.settings.data), split)

    def sections(self) -> dict[str, Any]:
        own = self.settings.model_dump(exclude=None if self.settings.parts else {"parts"})
        parts = {name: part.model_dump(mode="json") for name, part in self.parts.items()}
        return own | {name: section for name, section in parts.items() if section}

    def changed(self, changes: dict[str, Any]) -> "Recipe":
        return build_recipe(merge(self.sections(), changes), UnimportedPart not in map(type, self.parts.values()))

    def uses(self, key: str) -> bool:
        """Whether a valid key means anything to this method."""
        section = key.split(".")[0]
        return section in self.parts or section in type(self.settings).model_fields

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
        return dump({"format": RECIPE_FORMAT} | self.sections())

    def protocol(self) -> dict[str, Any]:
        """The keys that decide a result. Which data it is, a fingerprint says better than a path."""
        # A report does not know the kinds of a user's parts, and must spell the method as training does.
        classes = {name: UnimportedPart if name in self.settings.parts else PARTS[name] for name in self.parts}
        keys = flatten(self.sections()) | {"method": spelling(classes)}
        return {
            key: "a source" if key in LOCATION_KEYS and isinstance(value, str) else value
            for key, value in keys.items()
            if key not in COMPUTE_KEYS
        }


def load_recipe(name: str, *overrides: str, import_parts: bool = True) -> Recipe:
    """A bundled recipe or a YAML file, with KEY=VALUE overrides. Without `import_parts`, it cannot train."""
    changes = {key: parse_value(key, text) for key, text in split_overrides(overrides).items()}
    recipe = build_recipe(merge(files.read(files.find(name)), changes), import_parts)
    require_used(list(changes), [recipe])
    return recipe


def stored_recipe(folder: RunFolder) -> Recipe:
    """A run's recipe, for reading. It runs none of the user's code."""
    return load_recipe(str(folder.config), import_parts=False)


def trusted_recipe(folder: RunFolder, *overrides: str, trust_code: bool) -> Recipe:
    """A run's recipe, with its parts imported."""
    if (parts := stored_recipe(folder).settings.parts) and not trust_code:
        raise InputError(
            f"{folder.path} would run the code in '{min(parts.values())}'. If you trust it, add --trust-code."
        )
    return load_recipe(str(folder.config), *overrides)


def build_recipe(content: dict[str, Any], import_parts: bool = True) -> Recipe:
    task = content.get("task")
    if not isinstance(task, str) or task not in TRAINERS:
        problem = "The recipe names no task, and no base." if task is None else f"Unknown task '{task}'."
        raise InputError(f"{problem} {suggest(str(task), TRAINERS)}")
    kind = TRAINERS[task].Settings
    own = user_parts(content.get("parts", {}), kind.model_fields, import_parts)
    classes = {name: part for name, part in PARTS.items() if name not in own} | own
    all_keys = [key for key, _ in leaves(kind)]
    all_keys += [key for name, part in classes.items() for key, _ in leaves(part, f"{name}.")]

    other_tasks = {key: name for name, each in TRAINERS.items() for key, _ in leaves(each.Settings)}
    if foreign := [key for key in flatten(content) if key in other_tasks and key not in all_keys]:
        raise InputError(
            f"Unknown key '{foreign[0]}' for task={task}. It belongs to {other_tasks[foreign[0]]} recipes."
        )

    method = content.get("method")
    names = parts_of(method if isinstance(method, str) else "erm", classes)
    settings = validate(kind, {key: value for key, value in content.items() if key not in classes}, "", all_keys)
    # A file may hold sections for other methods. They are checked too, so that a slip does not lie in wait.
    parts = {
        name: validate(part, content.get(name, {}), f"{name}.", all_keys)
        for name, part in classes.items()
        if name in content or name in names
    }
    settings = settings.model_copy(update={"parts": {name: settings.parts[name] for name in own if name in names}})
    if settings.parts and not import_parts:  # one of them may take the place of an implied part, which has no section
        meant = {"erm", *content, *map(str.strip, settings.method.split("+"))}
        return Recipe(settings, {name: parts[name] for name in names if name in meant})
    recipe = Recipe(settings, {name: parts[name].fitted_to(settings) for name in names})
    if objection := recipe.method.objection(settings):
        raise InputError(objection)
    return recipe


def require_used(keys: list[str], recipes: list[Recipe]) -> None:
    """Refuses an override of a part that none of the recipes uses."""
    methods = ",".join(dict.fromkeys(recipe.settings.method for recipe in recipes))
    for key in keys:
        section = key.split(".")[0]
        if not any(recipe.uses(key) for recipe in recipes):
            raise InputError(
                f"{key} would do nothing, because method={methods} has no {section}. Add it, or drop the key."
            )
        if section == "parts" and not any(recipe.settings.parts for recipe in recipes):
            warn(f"{key} does nothing, because method={methods} names no part of yours.")
