"""Prints docs/recipe-keys.md from the settings classes: `python scripts/recipe_keys.py > docs/recipe-keys.md`."""

import json
import re
import sys

from pydantic.fields import FieldInfo

from lowland.common.part import KINDS, Part
from lowland.common.settings import Range, Settings
from lowland.recipes.validation import leaves
from lowland.registry import PARTS, TASKS

HEAD = """# Recipe keys

Made from the settings by `scripts/recipe_keys.py`. The defaults are those of a recipe with no `base`, and
`lowland recipes NAME` prints a bundled recipe's own values. "Search" is what `lowland sweep --search` draws."""
SHARED = dict(leaves(TASKS["ssl"].settings))


def rows(section: type[Settings], prefix: str = "") -> list[str]:
    return [row(key, field) for key, field in leaves(section, prefix)]


def row(key: str, field: FieldInfo) -> str:
    meaning = field.description or SHARED[key].description or ""
    default = "" if field.is_required() else "`" + json.dumps(field.default).strip('"') + "`"
    search = next((str(rule) for rule in field.metadata if isinstance(rule, Range)), "")
    return f"| `{key}` | {default} | {search} | {' '.join(meaning.split())} |"


def table(lines: list[str]) -> str:
    return "\n".join(["| Key | Default | Search | Meaning |", "|---|---|---|---|", *lines])


def paper(part: type[Part]) -> str:
    """As the part's file cites it, in the brackets of its first line."""
    cited = re.search(r"\(([^()]*\d{4}[^()]*)\)", str(sys.modules[part.__module__].__doc__).splitlines()[0])
    return re.sub(r"arXiv (\d+\.\d+)", r"[arXiv \1](https://arxiv.org/abs/\1)", cited[1]) if cited else ""


def parts() -> str:
    lines = ["| Part | Kind | Paper | Keys |", "|---|---|---|---|"]
    for name, part in sorted(PARTS.items(), key=lambda item: KINDS.index(item[1].kind)):
        keys = ", ".join(f"`{key}`" for key, _ in leaves(part))
        lines.append(f"| [`{name}`](#{name}-{part.kind}) | {part.kind} | {paper(part)} | {keys} |")
    return "\n".join(lines)


def page() -> str:
    ssl, domaingen = (rows(TASKS[task].settings) for task in ("ssl", "domaingen"))
    blocks = [HEAD, "## All parts", parts(), "## Both tasks", table(ssl), "## Where `domaingen` differs"]
    blocks.append(table([line for line in domaingen if line not in ssl]))
    for name, part in PARTS.items():
        blocks += [f"## `{name}` ({part.kind})", str(part.__doc__)]
        blocks += [table(rows(part, f"{name}."))] if part.model_fields else []
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    print(page(), end="")
