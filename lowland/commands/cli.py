"""The `lowland` command. It names each command's function and imports it only to run it, so `--help` is instant."""

import errno
import io
import os
import sys
from argparse import Action, ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import lowland
from lowland.utils.launcher import launched_ranks
from lowland.utils.messages import InputError, Stopped, TrainingError
from lowland.utils.process import tune_process


def main(argv: Sequence[str] | None = None) -> int:
    arguments = vars(_parse(argv))
    if isinstance(sys.stdout, io.TextIOWrapper):  # no name is worth a crash, whatever the terminal's encoding
        sys.stdout.reconfigure(errors="surrogateescape" if sys.stdout.encoding == "utf-8" else "backslashreplace")
    try:
        tune_process()
        result = resolve_name(arguments.pop("function"))(**arguments)
        if result is not None and _speaks():
            print(result, flush=True)
    except (InputError, TrainingError) as error:
        if _speaks() or not isinstance(error, InputError | Stopped):
            print(error if isinstance(error, Stopped) else f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except BrokenPipeError:  # as under `| head`; without this, Python would complain again on its way out
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except OSError as error:  # a place that cannot even be looked up, or a disk that is full
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        if not (error.filename or is_full):
            raise
        if not error.filename:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        place, advice = error.filename or "the output", "Make room on the disk" if is_full else "Choose another place"
        print(f"error: Cannot {'write' if is_full else 'use'} {place}: {error.strerror}. {advice}.", file=sys.stderr)
        return 1 if is_full or error.errno == errno.EIO else 2
    except KeyboardInterrupt:
        print("Interrupted. The same command goes on from the last checkpoint.", file=sys.stderr)
        return 1
    return 0


def _speaks() -> bool:
    """Under a launcher, one process of each node reports what all of them know."""
    with suppress(InputError):
        return not ((ranks := launched_ranks()) and ranks.local_rank)
    return True


def _parse(argv: Sequence[str] | None) -> Namespace:
    """Returns the command's `function`, and its arguments by their names there."""
    parser = ArgumentParser(
        prog="lowland", description="Train image classifiers from few labels, or for domains they have never seen."
    )
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def command(name: str, function: str, summary: str) -> ArgumentParser:
        sub = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        sub.set_defaults(function=f"lowland.commands.{function}")
        return sub

    def trust_argument(sub: ArgumentParser) -> None:
        sub.add_argument("--trust-code", action="store_true", help="allow the module:name code that a run names")

    def device_argument(sub: ArgumentParser) -> None:
        sub.add_argument("--device", default="auto", help="cpu, cuda or cuda:N; default: a GPU where there is one")

    def recipe_arguments(sub: ArgumentParser, form: str, example: str) -> None:
        sub.add_argument("recipe", metavar="RECIPE", help="a bundled name, such as ssl/digits, or a YAML file")
        sub.add_argument("overrides", nargs="*", default=[], metavar=form, help=example)

    demo = command("demo", "demo:demo", "compare IAM and SFT with their baselines on the built-in digits, offline")
    demo.add_argument("--out", type=Path, default=Path("runs/demo"), metavar="DIR", help="default: %(default)s")

    recipes = command("recipes", "recipes:show", "list the recipes to start from, or print one recipe")
    recipes.add_argument("name", nargs="?", metavar="NAME")
    lists = recipes.add_mutually_exclusive_group()
    lists.add_argument("--all", dest="listing", action="store_const", const="all", help="list all bundled recipes")
    lists.add_argument("--parts", dest="listing", action="store_const", const="parts", help="list the methods' parts")

    check = command("check", "check:check", "inspect a recipe's data and settings without training")
    recipe_arguments(check, "KEY=VALUE", "such as data.source=photos")

    train = command("train", "cli:_train", "train a model; the same command again resumes it")
    recipe_arguments(train, "KEY=VALUE", "such as data.labels=250")
    train.add_argument("--out", type=Path, metavar="DIR", help="default: under runs/, named after the arguments")
    train.add_argument("--nproc", type=_count, default=1, metavar="N", help="processes for the run, one a GPU")

    label = command("label", "label:label", "label a folder's images in the browser, the most useful ones first")
    label.add_argument("folder", type=Path, metavar="FOLDER")
    label.add_argument("overrides", nargs="*", default=[], metavar="KEY=VALUE", help="keys of ssl/photos")
    label.add_argument("--classes", default="", metavar="A,B,C", help="the classes' names, or a text file of them")
    label.add_argument("--out", type=Path, required=True, metavar="CSV", help="the manifest that keeps the labels")
    label.add_argument("--port", type=int, default=0, metavar="N", help="default: any that is free")

    suggest = command("suggest", "suggest:show", "choose images to label, as a manifest on stdout")
    suggest.add_argument("recipe", metavar="RUN|RECIPE", help="the folder of a finished run, or a recipe")
    suggest.add_argument("overrides", nargs="*", default=[], metavar="KEY=VALUE", help="such as data.source=photos")
    suggest.add_argument("--count", type=_count, required=True, metavar="N", help="how many")
    trust_argument(suggest)

    sweep = command("sweep", "cli:_sweep", "train for each listed value, seed and held-out domain, and print the table")
    recipe_arguments(sweep, "KEY=A,B", "such as method=erm,sam,sft")
    sweep.add_argument("--seeds", type=_count, default=1, metavar="N", help="how many, from the recipe's seed up")
    sweep.add_argument("--folds", type=_count, metavar="K", help="cross-validate, in place of a test cut")
    sweep.add_argument("--search", type=_count, default=1, metavar="N", help="random draws; the first is the recipe")
    sweep.add_argument("--cross-domain", action="store_true", help="add the runs that `--select cross-domain` needs")
    sweep.add_argument("--dry-run", action="store_true", help="only count the runs and estimate their time")
    sweep.add_argument("--out", type=Path, metavar="DIR", help="default: under runs/, named after the recipe")
    sweep.add_argument("--jobs", type=_count, metavar="N", help="runs at once")
    sweep.add_argument("--nproc", type=_count, default=1, metavar="N", help="processes for each run")
    sweep.add_argument("--slurm", nargs="*", metavar="KEY=VALUE", help="submit to Slurm, with these sbatch options")

    soup = command("soup", "soup:soup", "average the weights of finished runs into a new run")
    soup.add_argument("folders", nargs="+", type=Path, metavar="DIR", help="a run, or a folder with runs below it")
    soup.add_argument("--out", type=Path, required=True, metavar="RUN", help="a new folder")
    soup.add_argument("--greedy", action="store_true", help="keep only the runs that do not lower validation accuracy")
    device_argument(soup)
    trust_argument(soup)

    report = command("report", "report:report", "print tables of Lowland's runs and DomainBed's logs")
    report.add_argument("folders", nargs="+", type=Path, metavar="DIR")
    rules, forms = ["source", "cross-domain", "oracle"], ["text", "markdown", "latex", "latex-document", "csv", "json"]
    report.add_argument("--select", dest="rule", choices=rules, default="source", help="how a step is picked")
    report.add_argument("--format", dest="form", choices=forms, default="text")
    report.add_argument("--baseline", default="erm", metavar="ROW", help="a method or 'METHOD KEY=VALUE'; default: erm")
    metrics = "accuracy (default), error, balanced_accuracy, worst_domain, val_accuracy, minutes, pflops, or a measure"
    report.add_argument("--metric", dest="metrics", default="accuracy", metavar="A,B", help=metrics)
    report.add_argument("--columns", metavar="A,B", help="recipe keys, or `dataset`, whose values become the columns")
    report.add_argument("--published", action="store_true", help="add the papers' rows, marked as theirs")
    report.add_argument("--runs", action="store_true", help="list each seed's figure, and what its search picked")
    report.add_argument("--curves", type=Path, metavar="FILE.pdf", help="draw learning curves; by any --metric pflops")

    def run_command(name: str, function: str, summary: str) -> ArgumentParser:
        sub = command(name, function, summary)
        sub.add_argument("run", type=Path, metavar="RUN", help="the folder of a finished run")
        trust_argument(sub)
        return sub

    evaluate = run_command("evaluate", "evaluate:show", "score a run's model on its test images or others")
    evaluate.add_argument("overrides", nargs="*", default=[], metavar="KEY=VALUE", help="such as data.test=photos/new")
    evaluate.add_argument("--html", dest="page", type=Path, metavar="PATH", help="also write a page with the mistakes")

    predict = run_command("predict", "predict:predict", "classify images, as CSV on stdout")
    predict.add_argument("places", nargs="+", type=Path, metavar="PATH", help="image files, or folders of them")
    predict.add_argument("--top", type=_count, default=1, metavar="K", help="rows for each image, likeliest first")
    aims = predict.add_mutually_exclusive_group()
    aims.add_argument(
        "--recall", type=_recall, action=_Once, metavar="CLASS=R", help="find at least the share R of that class"
    )
    aims.add_argument("--accuracy", type=_share, metavar="A", help="abstain where unsure, to reach accuracy A")
    predict.add_argument("--sort", type=Path, metavar="DIR", help="also copy each image into DIR/LABEL, or DIR/unsure")
    predict.add_argument("--heatmaps", type=Path, metavar="DIR", help="also draw where each label's evidence lies")
    device_argument(predict)

    distill = run_command("distill", "distill:distill", "teach a small model what a run knows")
    distill.add_argument("overrides", nargs="*", default=[], metavar="KEY=VALUE", help="such as data.image_size=160")
    distill.add_argument("--out", type=Path, required=True, metavar="RUN2", help="the small model's folder")

    export = run_command("export", "cli:_export", "write a run's model in a form that runs without Lowland")
    export.add_argument(
        "overrides", nargs="*", default=[], metavar="KEY=VALUE", help="data.source=FOLDER, to try it on"
    )
    export.add_argument("--format", choices=["onnx", "timm"], default="onnx", help="default: %(default)s")
    export.add_argument("--int8", action="store_true", help="quantize the ONNX file to a quarter of its size")
    export.add_argument("--out", type=Path, required=True, metavar="PATH", help="a file for onnx, a folder for timm")

    measure = command("measure", "measure:measure", "measure how flat the models of finished runs are")
    measure.add_argument("words", nargs="+", metavar="RUN", help="a finished run, or a folder with runs below it")
    measure.add_argument("--format", dest="form", choices=["text", "json"], default="text")
    measure.add_argument("--only", metavar="A,B", help="these measures alone, such as local_inconsistency")
    measure.add_argument("--images", type=_count, default=128, metavar="N", help="of each domain; default: %(default)s")
    measure.add_argument("--probes", type=_count, default=16, metavar="N", help="random draws; default: %(default)s")
    measure.add_argument("--pictures", type=Path, metavar="DIR", help="draw loss surfaces and scatter plots")
    trust_argument(measure)

    # The command's own parser goes over the arguments again, because only it allows KEY=VALUE after an option.
    argv = sys.argv[1:] if argv is None else argv
    if not argv:
        parser.print_help()
        parser.exit()
    parser.parse_known_args(argv)
    own_parser = commands.choices[argv[0]]
    arguments, unknown = own_parser.parse_known_intermixed_args(argv[1:])
    if unknown:
        hint = " A recipe's keys take no dashes, as in steps=1000." if "overrides" in arguments else ""
        own_parser.error(f"unrecognized arguments: {' '.join(unknown)}.{hint}")
    return arguments


class _Once(Action):
    def __call__(self, parser: ArgumentParser, namespace: Namespace, value: Any, flag: str | None = None) -> None:
        if getattr(namespace, self.dest) is not None:
            parser.error(f"{flag} takes one class, since finding more of one finds less of the others.")
        setattr(namespace, self.dest, value)


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"must be a whole number of at least 1, but is '{text}'")
    return int(text)


def _share(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) < 1:
            return float(text)
    raise ArgumentTypeError(f"must lie between 0 and 1, as 0.95 does, but is '{text}'")


def _recall(text: str) -> tuple[str, float]:
    name, _, share = text.rpartition("=")
    if not name:
        raise ArgumentTypeError(f"must name a class and a share, as defect=0.95 does, but is '{text}'")
    return name, _share(share)


def _train(recipe: str, overrides: list[str], out: Path | None, nproc: int) -> object:
    return lowland.train(recipe, *overrides, out=out, nproc=nproc)


def _export(run: Path, out: Path, overrides: list[str], **options: Any) -> object:
    return lowland.export(run, out, *overrides, **options)


def _sweep(recipe: str, overrides: list[str], out: Path | None, dry_run: bool, **options: Any) -> str | None:
    from lowland.commands.report import report
    from lowland.commands.sweep import Resources, sweep
    from lowland.commands.sweep.plan import plan
    from lowland.run.recipes.naming import home_of

    out = out or home_of(recipe)
    jobs = plan(recipe, overrides, out, options["seeds"], options["search"], options["cross_domain"], options["folds"])
    sweep(jobs, out, Resources(options["nproc"], options["jobs"], options["slurm"]), dry_run)
    return None if dry_run else report([out])
