"""Finds recipes, and follows their `base` keys."""

from pathlib import Path
from typing import Any

from lowland.catalog import bundled
from lowland.common.runs import migrate
from lowland.common.utils.errors import InputError, suggest
from lowland.common.utils.paths import expanded
from lowland.common.utils.sections import merge
from lowland.common.utils.yaml_text import MAX_NESTING, parse

MAX_BYTES = 8_000_000


def find(name: str, beside: Path = Path()) -> Path:
    path = bundled().get(name) or beside / expanded(name)
    if path.is_dir():
        raise InputError(f"'{name}' is a folder, not a recipe. For images, write: ssl/images data.source={name}")
    if not path.is_file():
        raise InputError(f"'{name}' is neither a YAML file nor a bundled recipe. {suggest(name, bundled())}")
    return path.resolve()


def read(path: Path, heirs: tuple[Path, ...] = ()) -> dict[str, Any]:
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
    return merge({} if base is None else read(find(str(base), path.parent), (*heirs, path)), content)
