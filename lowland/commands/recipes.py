"""What `lowland recipes` prints."""

import ast
import re

from rich.table import Table

from lowland.run.catalog import BUILT_IN_PARTS, PACKAGE, bundled, is_class_of
from lowland.utils.messages import stdout
from lowland.utils.yaml_text import flatten, merge

TO_START_FROM = [
    "ssl/photos",
    "domaingen/photos",
    "ssl/cifar10-cpu",
    "ssl/cifar10-fast",
    "domaingen/pacs-cpu",
    "ssl/digits",
    "domaingen/digits",
]
FOR_A_CPU = re.compile(r".*/(dinov2.*|images|student|.*-cpu)")


def show(name: str | None) -> None:
    if name:
        _print_recipe(name)
        return
    recipes = Table(show_header=False, box=None, pad_edge=False)
    for title, names in _groups().items():
        recipes.add_row(title, style="bold")
        for name in names:
            recipes.add_row(f"  {name}", bundled()[name].read_text("utf-8").splitlines()[0].removeprefix("# "))
        recipes.add_row()
    parts = Table("Part", "Kind", "", box=None, pad_edge=False)
    for name, entry in BUILT_IN_PARTS.items():
        parts.add_row(name, entry.kind, summary_of(name))
    joining = "Join parts with +: method=fixmatch+iam. Auxiliary losses stack, and of other kinds a method has one."
    stdout.print(recipes, parts, f"\n{joining}")


def _groups() -> dict[str, list[str]]:
    rest = [name for name in bundled() if name not in TO_START_FROM]
    return {
        "Start here": TO_START_FROM,
        "More for a CPU": [name for name in rest if FOR_A_CPU.fullmatch(name)],
        "The papers' protocols": [name for name in rest if not FOR_A_CPU.fullmatch(name)],
    }


def summary_of(part: str) -> str | None:
    """Reads a built-in part's docstring from its file. Importing it would take seconds, for torch."""
    file = PACKAGE.joinpath(*BUILT_IN_PARTS[part].module.split(".")).with_suffix(".py")
    classes = (node for node in ast.parse(file.read_bytes()).body if isinstance(node, ast.ClassDef))
    return next(ast.get_docstring(each) for each in classes if is_class_of(part, each.name))


def _print_recipe(name: str) -> None:
    from lowland.run.folder.run_folder import recipe_text
    from lowland.run.recipes import build_recipe, find_recipe, read_keys

    content = read_keys(find_recipe(name))
    # The `images` recipes leave the source to the user.
    placeholder = {} if flatten(content).get("data.source") else {"data.source": "hf:OWNER/NAME"}
    print(recipe_text(build_recipe(merge(content, placeholder)).sections()), end="")
