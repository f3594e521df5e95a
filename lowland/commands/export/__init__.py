"""`lowland export`: writes the model in a form that runs without Lowland, after checking that form against the run."""

import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from os import PathLike
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate

from lowland.commands.export import to_onnx, to_timm
from lowland.commands.inference.classifier import Classifier, load
from lowland.commands.inference.predictions import experiment_of, require_only_locations, with_images
from lowland.commands.inference.summary import thresholds
from lowland.data.images import Rows
from lowland.data.reading import read_table
from lowland.data.table import SPLITS, ImageTable
from lowland.run.recipes import stored_recipe
from lowland.run.recipes.keys import Override, parse_overrides
from lowland.utils.files import PARTIAL, expanded, replacing
from lowland.utils.messages import InputError, TrainingError, note, progress

LEAST_AGREEMENT = 0.95
# A fault in an exact export shows on any image, but quantizing changes only a few answers.
TO_CHECK_EXACT, TO_CHECK_INT8, TO_QUANTIZE_BY = 20, 200, 64


class Exported(NamedTuple):
    path: Path
    size: int
    """In bytes."""
    seconds: float
    """For one image at a time, on this machine's CPU."""
    agreement: float
    """The share of the checked images on which it gives the run's answer."""
    checked_on: str

    def __str__(self) -> str:
        return (
            f"{self.path}: {self.size / 1e6:.3g} MB, and {1000 * self.seconds:.3g} ms an image on this CPU. "
            f"It agrees with the run on {self.agreement:.1%} of {self.checked_on}."
        )


def export(
    run: str | PathLike[str],
    out: str | PathLike[str],
    *overrides: Override,
    format: str = "onnx",
    int8: bool = False,
    trust_code: bool = False,
) -> Exported:
    """Writes the run's model to `out`, as `lowland export` does. `format` is "onnx" for a file or "timm" for a folder.

    The export is first tried on some of the run's images. To try it on others, name those in "data.source=FOLDER".
    """
    if format not in ("onnx", "timm"):
        raise InputError(f"The format is onnx or timm, and not '{format}'.")
    if int8 and format != "onnx":
        raise InputError("--int8 is for ONNX files. Use --format onnx.")
    if overrides and "data.source" not in parse_overrides(overrides):
        raise InputError("To try the export on other images, name them in data.source.")
    require_only_locations(parse_overrides(overrides), "export")
    model, out = load(run, trust_code=trust_code), expanded(out)
    if out.exists() and (format == "onnx" or out.is_file() or any(each.suffix != PARTIAL for each in out.iterdir())):
        raise InputError(f"{out} exists already. Remove it, or choose another --out.")

    images, kind = _sample(model, overrides, int8)
    quantize_by = None
    if int8:
        count = min(TO_QUANTIZE_BY, len(images) // 2)
        if not count:
            raise InputError("--int8 needs more than one image. Name some with data.source=FOLDER.")
        images, quantize_by = images[:-count], images[-count:]
    files = {"": to_onnx.file_of(model, quantize_by)} if format == "onnx" else to_timm.files_of(model)
    with TemporaryDirectory() as scratch:
        _write(trial := Path(scratch, "model"), files)
        runner = to_onnx.runner(trial) if format == "onnx" else to_timm.runner(trial, model)
        seconds, agreement = _tried(runner, model, images, exact=not int8)
    checked_on = f"{len(images):,} {kind}"
    if agreement < LEAST_AGREEMENT:
        advice = " Export it without --int8. A well-trained student of `lowland distill` suits int8." if int8 else ""
        raise TrainingError(
            f"The export agrees with the run on only {agreement:.0%} of {checked_on}, so it is not written.{advice}"
        )
    _write(out, files)
    if not thresholds(model.run):
        note("The export has no threshold for abstaining. For one, train with enough labeled images in data.val.")
    return Exported(out, sum(map(len, files.values())), seconds, agreement, checked_on)


def _sample(model: Classifier, overrides: Sequence[Override], int8: bool) -> tuple[Tensor, str]:
    """Returns images to try the export on, and the words that describe them.

    If the run's images are gone, made-up ones serve for an exact export.
    """
    recipe = stored_recipe(model.run, *overrides)
    count = TO_CHECK_INT8 + TO_QUANTIZE_BY if int8 else TO_CHECK_EXACT
    if overrides:
        source_alone = recipe.settings.data.model_copy(update={"unlabeled": None, "val": None, "test": None})
        table = read_table(source_alone, labeled=False)
        return _prepared(model, table, _mixed(table, table.rows(*SPLITS))[:count]), "of the given images"
    try:
        experiment = experiment_of(recipe, model.run)
        table, split = experiment.table, experiment.split
        test = split.test[:0] if table.is_benchmark else split.test
        # Held-out images come first, since a model is surer of those that it has trained on.
        by_role = table.compared, split.val, test, split.training
        rows = np.concatenate([_mixed(table, rows) for rows in by_role])[:count]
        return _prepared(model, with_images(experiment, rows).table, rows), "of its images"
    except InputError as error:
        if int8:
            raise InputError(
                f"--int8 needs images like those of {model.run.path}, whose own cannot be found. "
                "Name some with data.source=FOLDER."
            ) from error
    channels, *size = model.backbone.preprocessing.shape
    patches = torch.rand(TO_CHECK_EXACT, channels, 5, 5, generator=torch.Generator().manual_seed(0))
    return interpolate(patches, size, mode="bilinear"), "made-up images"


def _mixed(table: ImageTable, rows: Rows) -> Rows:
    """Returns the rows in the order of their hashes, since a source lists its images by class."""
    return rows[table.hashes[rows].argsort(kind="stable")]


def _prepared(model: Classifier, table: ImageTable, rows: Rows) -> Tensor:
    return model.prepare(map(table.images.open, rows))


@torch.no_grad()
def _tried(runner: Callable[[Tensor], Tensor], model: Classifier, images: Tensor, exact: bool) -> tuple[float, float]:
    """Returns the export's seconds for an image, and the share of the images on which it agrees with the model.

    An `exact` export must give the model's probabilities. Any other export must give the model's class.
    """
    times, agrees = [], []
    with progress("checking the export", len(images), "images") as bar:
        for some in images.split(20):
            logits = []
            for image in some.split(1):
                started = time.perf_counter()
                logits.append(runner(image))
                times.append(time.perf_counter() - started)
            theirs, ours = torch.cat(logits).softmax(1), model(some).softmax(1)
            agrees.append((theirs - ours).abs().amax(1) < 0.01 if exact else theirs.argmax(1) == ours.argmax(1))
            bar.advance(len(some))
    return median(times), torch.cat(agrees).double().mean().item()


def _write(out: Path, files: dict[str, bytes]) -> None:
    """Writes the files by their names below `out`. The empty name is `out` itself."""
    new = [path for path in (out, *out.parents) if not path.exists()]
    try:
        with ExitStack() as written:  # no file takes its name before all are whole
            for name, content in files.items():
                (out / name).parent.mkdir(parents=True, exist_ok=True)
                file = written.enter_context(replacing(out / name))
                file.write(content)
                file.flush()
    except OSError as error:
        for path in filter(Path.is_dir, new):
            path.rmdir()
        raise InputError(f"Cannot write {out}: {error.strerror}. Make room, or choose another --out.") from error
