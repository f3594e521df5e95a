"""Makes recipes from files, overrides and the folders of runs."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from lowland.common.methods.kinds import Averaging
from lowland.common.part import Method
from lowland.run.catalog import bundled
from lowland.run.experiment import Recipe
from lowland.run.folder import migrate
from lowland.run.folder.run_folder import RunFolder
from lowland.run.recipes.keys import Override, keys_with, leaves, parse_overrides, validate
from lowland.run.registry import PARTS, TASKS, UnimportedPart, parts_of, spelling, user_parts
from lowland.utils.files import expanded
from lowland.utils.messages import InputError, suggest, warn
from lowland.utils.settings import Role
from lowland.utils.yaml_text import MAX_NESTING, flatten, merge, parse

MAX_BYTES = 8_000_000


def find_recipe(name: str, beside: Path = Path()) -> Path:
    path = bundled().get(name) or beside / expanded(name)
    if path.is_dir():
        raise InputError(f"'{name}' is a folder, not a recipe. For images, write: ssl/images data.source={name}")
    if not path.is_file():
        raise InputError(f"'{name}' is neither a YAML file nor a bundled recipe. {suggest(name, bundled())}")
    return path.resolve()


def read_keys(path: Path, heirs: tuple[Path, ...] = ()) -> dict[str, Any]:
    """The recipe's keys, over those of its base."""
    if path in heirs:
        raise InputError(f"{path} is its own base. Remove a `base` key from: {', '.join(map(str, heirs))}.")
    if len(heirs) >= MAX_NESTING:
        raise InputError(f"{heirs[0]} has a chain of over {MAX_NESTING} bases. Merge some of them.")
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is over the limit of {MAX_BYTES:,} bytes for a recipe. Is it the right file?")
    content = parse(path.read_bytes(), str(path))
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold keys and values, such as `base: ssl/digits`.")
    content = migrate.recipe(content, path)
    base = content.pop("base", None)
    return merge({} if base is None else read_keys(find_recipe(str(base), path.parent), (*heirs, path)), content)


def load_recipe(name: str, *overrides: Override, import_parts: bool = True) -> Recipe:
    """Loads a bundled recipe or a YAML file, with overrides. Without `import_parts`, the recipe cannot train."""
    changes = parse_overrides(overrides)
    recipe = build_recipe(merge(read_keys(find_recipe(name)), changes), import_parts)
    require_used(list(changes), [recipe])
    if changes.get("optimizer.schedule", schedule := recipe.settings.optimizer.schedule) != schedule:
        (part,) = recipe.method.of(Averaging)
        raise InputError(f"{part} sets optimizer.schedule={schedule}. To keep yours, add {part}.constant_rate=false.")
    return recipe


def stored_recipe(folder: RunFolder, *overrides: Override) -> Recipe:
    """Loads a run's recipe for reading. It runs none of the user's code."""
    return load_recipe(str(folder.config), *overrides, import_parts=False)


def trusted_recipe(folder: RunFolder, *overrides: Override, trust_code: bool) -> Recipe:
    """Loads a run's recipe with its parts imported."""
    if (parts := stored_recipe(folder).settings.parts) and not trust_code:
        raise InputError(
            f"{folder.path} would run the code in '{min(parts.values())}'. If you trust it, add --trust-code."
        )
    return load_recipe(str(folder.config), *overrides)


def changed(recipe: Recipe, changes: dict[str, Any]) -> Recipe:
    if not changes:
        return recipe
    imported = not any(isinstance(part, UnimportedPart) for part in recipe.parts.values())
    return replace(build_recipe(merge(recipe.sections(), changes), imported), passed=recipe.passed)


def protocol_of(recipe: Recipe) -> dict[str, Any]:
    """Returns the keys that decide a result. Which data it is, a fingerprint says better than a path."""
    # A report does not know the kinds of a user's parts, and must spell the method as training does.
    classes = {name: UnimportedPart if name in recipe.settings.parts else PARTS[name] for name in recipe.parts}
    keys = flatten(recipe.sections()) | {"method": spelling(classes)}
    keys |= {key: "a source" for key in keys_with(Role.LOCATION) if isinstance(keys[key], str | list)}
    for key in keys_with(Role.COMPUTE):
        del keys[key]
    return keys


def build_recipe(content: dict[str, Any], import_parts: bool = True) -> Recipe:
    name = content.get("task")
    if not isinstance(name, str) or name not in TASKS:
        problem = "The recipe names no task, and no base." if name is None else f"Unknown task '{name}'."
        raise InputError(f"{problem} {suggest(str(name), TASKS)}")
    task = TASKS[name]
    _require_no_other_tasks_keys(content, name)
    own = user_parts(content.get("parts", {}), task.settings_class.model_fields, import_parts)
    classes = {name: part for name, part in PARTS.items() if name not in own} | own
    all_keys = [key for key, _ in leaves(task.settings_class)]
    all_keys += [key for name, part in classes.items() for key, _ in leaves(part, f"{name}.")]

    content = _with_seed_in_labels(content)
    method = content.get("method")
    names = parts_of(method if isinstance(method, str) else "erm", classes)
    settings = validate(task.settings_class, {key: content[key] for key in content if key not in classes}, "", all_keys)
    # A file may hold sections for other methods. They are checked too, so that a slip does not lie in wait.
    parts = {
        name: validate(part, content.get(name, {}), f"{name}.", all_keys)
        for name, part in classes.items()
        if name in content or name in names
    }
    settings = settings.model_copy(update={"parts": {name: settings.parts[name] for name in own if name in names}})
    if settings.parts and not import_parts:  # one of them may take the place of an implied part, which has no section
        meant = {"erm", *content, *map(str.strip, settings.method.split("+"))}
        return Recipe(task, settings, {name: parts[name] for name in names if name in meant})
    if (averaging := Method({name: parts[name] for name in names}).one(Averaging)) and averaging.needs_constant_rate:
        settings = settings.model_copy(
            update={"optimizer": settings.optimizer.model_copy(update={"schedule": "constant"})}
        )
    recipe = Recipe(task, settings, {name: parts[name].resolve_auto(settings) for name in names})
    if objection := settings.objection() or recipe.method.unmet_need(settings):
        raise InputError(objection)
    return recipe


def _with_seed_in_labels(content: dict[str, Any]) -> dict[str, Any]:
    """Puts the run's seed in the place of `{seed}`, in the name of a file of indices."""
    if not isinstance(file := flatten(content).get("data.labels"), str) or "{seed}" not in file:
        return content
    own = file.replace("{seed}", str(content.get("seed", 0)))
    return merge(content, {"data.labels": own, "data.labels_pattern": file})


def _require_no_other_tasks_keys(content: dict[str, Any], task: str) -> None:
    keys = {name: dict(leaves(each.settings_class)) for name, each in TASKS.items()}
    for key in flatten(content):
        if key not in keys[task] and (owners := [name for name in keys if key in keys[name]]):
            raise InputError(f"Unknown key '{key}' for task={task}. It belongs to {owners[0]} recipes.")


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
