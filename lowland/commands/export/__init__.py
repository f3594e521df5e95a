"""`lowland export`: writes the model in a form that runs without Lowland, after checking that form against the run."""

from contextlib import ExitStack
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from lowland.commands.export import to_onnx, to_timm
from lowland.commands.export.card import card_of
from lowland.commands.export.trial import for_ranges, require_agreement, sample, supported_thresholds, tried
from lowland.commands.inference.classifier import load
from lowland.commands.inference.predictions import require_only_locations
from lowland.run.recipes.keys import Override, parse_overrides
from lowland.utils.files import PARTIAL, expanded, replacing
from lowland.utils.messages import InputError, note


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
    script, card = (out.with_suffix(".py"), out.with_suffix(".md")) if format == "onnx" else (None, out / "README.md")
    if out in (script, card):
        raise InputError(f"The script and the card would take the place of {out}. End --out in .onnx.")
    for path in filter(None, (out, script, card)):
        if path.exists() and (
            format == "onnx" or path.is_file() or any(each.suffix != PARTIAL for each in out.iterdir())
        ):
            raise InputError(f"{path} exists already. Remove it, or choose another --out.")

    images, kind = sample(model, overrides, int8)
    quantize_by = None
    if int8:
        if len(images) < 2:
            raise InputError("--int8 needs more than one image. Name some with data.source=FOLDER.")
        is_for_ranges = for_ranges(model, images)
        images, quantize_by = images[~is_for_ranges], images[is_for_ranges]
    form = to_onnx.Onnx(model, quantize_by) if format == "onnx" else to_timm.Timm(model)
    with TemporaryDirectory() as scratch:
        _write(_below(trial := Path(scratch, "model"), form.files({})), trial)
        seconds, theirs, ours = tried(form.runner(trial), model, images)
    checked_on = f"{len(images):,} {kind}"
    agreement = require_agreement(theirs, ours, model.classes, checked_on, int8)
    thresholds = supported_thresholds(model, theirs, ours)
    files = _below(out, form.files(_as_metadata(thresholds, model.classes)))
    size, check = sum(map(len, files.values())), f"This file agrees with the run on {agreement:.1%} of {checked_on}."
    files[card] = card_of(model, out, check, thresholds, script).encode()
    if script:
        source = Path(__file__).with_name("script.py").read_text("utf-8")
        files[script] = source.replace(
            'Path(__file__).with_suffix(".onnx")', f"Path(__file__).with_name({out.name!r})"
        ).encode()
    _write(files, out)
    if not thresholds:
        note("The export has no threshold for abstaining. For one, train or distill with data.val=LABELED_FOLDER.")
    note(f"Beside it: {script}, which predicts with it, and its card {card}." if script else f"Its card is {card}.")
    return Exported(out, size, seconds, agreement, checked_on)


def _as_metadata(thresholds: dict[str, dict[str, float]], classes: list[str]) -> dict[str, Any]:
    """Adds one threshold for all classes, wherever each class has its own."""
    for_all = {accuracy: max(own.values()) for accuracy, own in thresholds.items() if len(own) == len(classes)}
    return {"thresholds": for_all, "class_thresholds": thresholds}


def _below(out: Path, files: dict[str, bytes]) -> dict[Path, bytes]:
    """Returns the files by their paths. The empty name is `out` itself."""
    return {out / name: content for name, content in files.items()}


def _write(files: dict[Path, bytes], out: Path) -> None:
    new = [path for path in (out, *out.parents) if not path.exists()]
    try:
        with ExitStack() as written:  # no file takes its name before all are whole
            for path, content in files.items():
                path.parent.mkdir(parents=True, exist_ok=True)
                file = written.enter_context(replacing(path))
                file.write(content)
                file.flush()
    except OSError as error:
        for path in filter(Path.is_dir, new):
            path.rmdir()
        raise InputError(f"Cannot write {out}: {error.strerror}. Make room, or choose another --out.") from error
