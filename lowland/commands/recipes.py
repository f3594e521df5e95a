"""What `lowland recipes` prints."""

import ast
import re
from typing import Literal

from rich.table import Table

from lowland.run.catalog import BUILT_IN_PARTS, PACKAGE, bundled, is_class_of
from lowland.utils.messages import stdout
from lowland.utils.yaml_text import flatten, merge

TO_START_FROM = {
    "ssl/photos": "Your own photos, from names and a few labels",
    "domaingen/photos": "Your own photos, from several sites or cameras",
    "ssl/cifar10-fast": "CIFAR-10 from 250 labels, for the least arithmetic",
    "ssl/cifar10-cpu": "Its small size, with 1,000 labels",
    "domaingen/pacs-cpu": "PACS on a ResNet-18, sized for a CPU",
    "ssl/digits": "Few labels on the built-in digits, offline",
    "domaingen/digits": "A new domain on the built-in digits, offline",
}
MORE = {
    "lowland recipes NAME": "One recipe in full",
    "lowland recipes --all": "All recipes, with the papers' protocols",
    "lowland recipes --parts": "The parts that `method` joins, such as fixmatch+iam",
}
FOR_A_CPU = re.compile(r".*/(dinov2.*|images|student|.*-cpu)")


def show(name: str | None, listing: Literal["all", "parts"] | None) -> None:
    if name:
        _print_recipe(name)
    elif listing == "parts":
        _print_parts()
    elif listing == "all":
        _print_groups(_all_groups())
    else:
        _print_groups({"Start here": TO_START_FROM, "More": MORE})


def _all_groups() -> dict[str, dict[str, str]]:
    first_lines = {name: file.read_text("utf-8").splitlines()[0].removeprefix("# ") for name, file in bundled().items()}
    rest = {name: line for name, line in first_lines.items() if name not in TO_START_FROM}
    return {
        "Start here": TO_START_FROM,
        "More for a CPU": {name: line for name, line in rest.items() if FOR_A_CPU.fullmatch(name)},
        "The papers' protocols": {name: line for name, line in rest.items() if not FOR_A_CPU.fullmatch(name)},
    }


def _print_groups(groups: dict[str, dict[str, str]]) -> None:
    table = Table(show_header=False, box=None, pad_edge=False)
    for title, entries in groups.items():
        if table.rows:
            table.add_row()
        table.add_row(title, style="bold")
        for name, summary in entries.items():
            table.add_row(f"  {name}", summary)
    stdout.print(table)


def _print_parts() -> None:
    parts = Table("Part", "Kind", "", box=None, pad_edge=False)
    for name, entry in BUILT_IN_PARTS.items():
        parts.add_row(name, entry.kind, summary_of(name))
    joining = "Join parts with +: method=fixmatch+iam. Auxiliary losses stack, and of other kinds a method has one."
    stdout.print(parts, f"\n{joining}")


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
