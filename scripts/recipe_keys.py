"""Prints docs/recipe-keys.md from the settings classes: `python scripts/recipe_keys.py > docs/recipe-keys.md`."""

import json

from pydantic.fields import FieldInfo

from lowland.common.settings import Range, Settings
from lowland.recipes.validation import leaves
from lowland.registry import PARTS, TRAINERS

HEAD = """# Recipe keys

Made from the settings by `scripts/recipe_keys.py`. The defaults are those of a recipe with no `base`, and
`lowland recipes NAME` prints a bundled recipe's own values. "Search" is what `lowland sweep --search` draws."""


def rows(section: type[Settings], prefix: str = "") -> list[str]:
    return [row(key, field) for key, field in leaves(section, prefix)]


def row(key: str, field: FieldInfo) -> str:
    default = "" if field.is_required() else "`" + json.dumps(field.default).strip('"') + "`"
    search = next((str(rule) for rule in field.metadata if isinstance(rule, Range)), "")
    return f"| `{key}` | {default} | {search} | {' '.join((field.description or '').split())} |"


def table(lines: list[str]) -> str:
    return "\n".join(["| Key | Default | Search | Meaning |", "|---|---|---|---|", *lines])


def page() -> str:
    ssl, domaingen = (rows(TRAINERS[task].Settings) for task in ("ssl", "domaingen"))
    blocks = [HEAD, "## Both tasks", table(ssl), "## Where `domaingen` differs"]
    blocks.append(table([line for line in domaingen if line not in ssl]))
    for name, part in PARTS.items():
        blocks += [f"## `{name}` ({part.kind})", str(part.__doc__)]
        blocks += [table(rows(part, f"{name}."))] if part.model_fields else []
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    print(page(), end="")
