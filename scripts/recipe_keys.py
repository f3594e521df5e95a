"""Prints docs/recipe-keys.md from the settings classes: `python scripts/recipe_keys.py > docs/recipe-keys.md`."""

import ast
import inspect
import json
import re
import sys
from functools import cache
from itertools import pairwise
from typing import NamedTuple, cast

from pydantic.fields import FieldInfo

from lowland.common.part import KINDS, Part
from lowland.common.settings import Range
from lowland.run.registry import PARTS, TASKS
from lowland.utils.settings import Settings

HEAD = """# Recipe keys

Made from the settings by `scripts/recipe_keys.py`. The defaults are those of a recipe with no `base`, and
`lowland recipes NAME` prints a bundled recipe's own values. "Search" is what `lowland sweep --search` draws."""


class Row(NamedTuple):
    key: str
    default: str
    search: str
    meaning: str


def rows(section: type[Settings], prefix: str = "") -> list[Row]:
    lines = []
    for name, field in section.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, Settings):
            lines += rows(field.annotation, f"{prefix}{name}.")
        else:
            lines.append(row(prefix + name, field, meaning_of(section, name)))
    return lines


def meaning_of(section: type[Settings], name: str) -> str:
    """Returns the docstring under a field, in its class or else in one above. pydantic would read all at each start."""
    for owner in (each for each in section.__mro__ if issubclass(each, Settings)):
        for field, below in pairwise(statements_of(owner)):
            if isinstance(field, ast.AnnAssign) and ast.unparse(field.target) == name and isinstance(below, ast.Expr):
                return ast.literal_eval(below.value)
    return ""


@cache
def statements_of(owner: type[Settings]) -> list[ast.stmt]:
    return cast(ast.ClassDef, ast.parse(inspect.getsource(owner)).body[0]).body


def row(key: str, field: FieldInfo, meaning: str) -> Row:
    default = "" if field.is_required() else "`" + json.dumps(field.default).strip('"') + "`"
    search = next((str(rule) for rule in field.metadata if isinstance(rule, Range)), "")
    return Row(f"`{key}`", default, search, " ".join(meaning.split()))


def table(lines: list[Row]) -> str:
    cells = [f"| {' | '.join(line)} |" for line in lines]
    return "\n".join(["| Key | Default | Search | Meaning |", "|---|---|---|---|", *cells])


def differences(own: list[Row], usual: list[Row]) -> list[Row]:
    """Returns the rows that differ from the usual ones, and repeats no meaning."""
    said = {(line.key, line.meaning) for line in usual}
    differing = [line for line in own if line not in usual]
    return [line._replace(meaning="") if (line.key, line.meaning) in said else line for line in differing]


def paper(part: type[Part]) -> str:
    """As the part's file cites it, in the brackets of its first line."""
    cited = re.search(r"\(([^()]*\d{4}[^()]*)\)", str(sys.modules[part.__module__].__doc__).splitlines()[0])
    return re.sub(r"arXiv (\d+\.\d+)", r"[arXiv \1](https://arxiv.org/abs/\1)", f"{cited[1]}.") if cited else ""


def parts() -> str:
    lines = ["| Kind | Parts |", "|---|---|"]
    for kind in KINDS:
        links = [f"[`{name}`](#{name}-{kind})" for name, part in PARTS.items() if part.kind == kind]
        lines.append(f"| {kind} | {', '.join(links)} |")
    return "\n".join(lines)


def page() -> str:
    ssl, domaingen = (rows(TASKS[task].settings_class) for task in ("ssl", "domaingen"))
    blocks = [HEAD, "## All parts", parts(), "## Both tasks", table(ssl), "## Where `domaingen` differs"]
    blocks.append(table(differences(domaingen, ssl)))
    for name, part in PARTS.items():
        blocks += [f"## `{name}` ({part.kind})", f"{part.__doc__} {paper(part)}".strip()]
        blocks += [table(rows(part, f"{name}."))] if part.model_fields else []
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    print(page(), end="")
