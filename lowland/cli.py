"""The `lowland` command. Each command imports what it needs when it runs, so that `--help` is instant."""

import ctypes
import platform
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Sequence
from pathlib import Path

from lowland.common.errors import InputError, TrainingError


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parse(argv)
    _keep_freed_memory()
    try:
        arguments.run(arguments)
    except (InputError, TrainingError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        print("Interrupted. The same command goes on from the last checkpoint.", file=sys.stderr)
        return 1
    return 0


def _parse(argv: Sequence[str] | None) -> Namespace:
    parser = ArgumentParser(
        prog="lowland", description="Train image classifiers from few labels, or for domains they have never seen."
    )
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def command(run: Callable[[Namespace], None], summary: str) -> ArgumentParser:
        sub = commands.add_parser(run.__name__.lstrip("_"), help=summary, description=summary, allow_abbrev=False)
        sub.set_defaults(run=run, parser=sub)
        return sub

    demo = command(_demo, "compare the methods on the built-in digits, offline")
    demo.add_argument("--out", type=Path, default=Path("runs/demo"), metavar="DIR", help="default: %(default)s")

    recipes = command(_recipes, "list the bundled recipes and method parts, or print one recipe")
    recipes.add_argument("name", nargs="?", metavar="NAME")

    train = command(_train, "train a model; the same command again resumes it")
    train.add_argument("recipe", metavar="RECIPE", help="a bundled name, such as ssl/digits, or a YAML file")
    train.add_argument("overrides", nargs="*", default=[], metavar="KEY=VALUE", help="such as data.labels=250")
    train.add_argument("--out", type=Path, metavar="DIR", help="default: under runs/, named after the arguments")

    # The command's own parser goes over the arguments again, because only it allows KEY=VALUE after an option.
    argv = sys.argv[1:] if argv is None else argv
    if not argv:
        parser.print_help()
        parser.exit()
    return parser.parse_known_args(argv)[0].parser.parse_intermixed_args(argv[1:])


def _demo(arguments: Namespace) -> None:
    from lowland.demo import demo

    demo(arguments.out)


def _recipes(arguments: Namespace) -> None:
    from lowland.recipes.listing import print_index, print_recipe

    print_recipe(arguments.name) if arguments.name else print_index()


def _train(arguments: Namespace) -> None:
    from lowland.training import train

    print(train(arguments.recipe, *arguments.overrides, out=arguments.out))


def _keep_freed_memory() -> None:
    """glibc hands large blocks back at once, so each step on a CPU would fault all its activations in again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4
        libc = ctypes.CDLL(None)
        libc.mallopt(trim_threshold, 2**31 - 1)
        libc.mallopt(mmap_max, 0)
