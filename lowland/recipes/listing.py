"""What `lowland recipes` prints."""

from rich.table import Table

from lowland.common.runs.run_folder import recipe_text
from lowland.common.utils.console import stdout
from lowland.common.utils.sections import flatten, merge
from lowland.recipes import build_recipe, files
from lowland.registry import PARTS


def show(name: str | None) -> None:
    if name:
        _print_recipe(name)
        return
    recipes = Table("Recipe", "", box=None, pad_edge=False)
    for name, path in files.bundled().items():
        recipes.add_row(name, path.read_text("utf-8").splitlines()[0].removeprefix("# "))
    parts = Table("Part", "Kind", "", box=None, pad_edge=False)
    for name, part in PARTS.items():
        parts.add_row(name, part.kind, part.__doc__)
    joining = "Join parts with +: method=fixmatch+iam. Auxiliary losses stack, and of other kinds a method has one."
    stdout.print(recipes, "", parts, f"\n{joining}")


def _print_recipe(name: str) -> None:
    content = files.read(files.find(name))
    # The `images` recipes leave the source to the user.
    placeholder = {} if flatten(content).get("data.source") else {"data.source": "hf:OWNER/NAME"}
    print(recipe_text(build_recipe(merge(content, placeholder)).sections()), end="")
