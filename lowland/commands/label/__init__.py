"""`lowland label`: a local page on which the user labels a folder, while a head learns from each label."""

import secrets
import signal
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from lowland.commands.label.heap import Heap
from lowland.commands.label.labels import Labels, class_name
from lowland.commands.label.session import Session
from lowland.commands.label.train_button import RECIPE, TrainButton
from lowland.data.sources.listing import images_in
from lowland.run.recipes import load_recipe
from lowland.run.recipes.keys import split_overrides
from lowland.utils.files import expanded
from lowland.utils.messages import InputError, counted, needs_extra, note, quietly, some, warn

OWN_KEYS = ("data.source", "data.unlabeled", "data.classes", "data.labels", "data.no_label", "data.columns", "task")
"""The recipe's keys that the page sets, and the user may not."""


def label(folder: Path, overrides: list[str], classes: str, out: Path, port: int) -> str:
    """Serves the page until the user interrupts the command, and returns a line on how to train on the labels."""
    if not find_spec("flask"):
        raise InputError(needs_extra("The labeling page", "label"))
    from lowland.commands.label.server import LOOPBACK, listening, page_of

    folder, out = expanded(folder).resolve(), expanded(out).resolve()
    if not folder.is_dir():
        raise InputError(f"There is no folder {folder}.")
    if own := [key for key in split_overrides(overrides) if ".".join(key.split(".")[:2]) in OWN_KEYS]:
        raise InputError(f"`label` sets {own[0]} itself, from FOLDER, --classes and --out. Drop that key.")
    recipe = load_recipe(RECIPE, {"data.source": str(folder)}, *overrides)
    if not recipe.settings.model.frozen or recipe.settings.steps:
        raise InputError("`label` fits a frozen model's head. Drop model.frozen and steps, and give them to `train`.")

    with Labels.opened(out, _names(classes)) as labels, listening(port) as server:
        paths = _listed(folder, labels)
        missing = labels.follow(paths)
        session = Session(Heap(paths, recipe), labels, TrainButton(folder, labels, overrides))
        if missing:
            names = some(Path(path).name for path in missing)
            session.faults["missing"] = f"{counted(len(missing), 'labeled image')} cannot be found: {names}."
            warn(f"{session.faults['missing']} A run leaves them out.")
        token = secrets.token_urlsafe()
        server.app = page_of(session, token)
        print(f"http://{LOOPBACK}:{server.port}/?token={token}", flush=True)
        note(f"Open that address. Each label goes to {out} at once. Ctrl-C ends this.")
        before = signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that a run under way is stopped too
        with suppress(KeyboardInterrupt), quietly(), session.working():
            server.serve_forever()
        signal.signal(signal.SIGTERM, before)
    count = counted(sum(labels.counts().values()), "label")
    return f"{out} has {count}. To train on them: {session.trainer.command_line()}"


def _names(classes: str) -> list[str]:
    """Returns the names in --classes, which is a list with commas, or a text file with a name on each line."""
    names = classes.split(",")
    if classes.lower().endswith(".txt"):
        try:
            names = expanded(classes).read_text("utf-8-sig").splitlines()
        except (OSError, UnicodeDecodeError):
            raise InputError(f"--classes names {classes}, which is no text file in UTF-8.") from None
    return [class_name(name) for name in names if name.strip()]


def _listed(folder: Path, labels: Labels) -> list[str]:
    """Returns the paths of the folder's images. It leaves out any path that a manifest cannot hold."""
    paths = images_in(folder)
    if odd := {path for path in paths if not labels.can_name(path)}:
        warn(f"Leaving out {some(map(ascii, sorted(odd)))}, since a manifest cannot hold such names. Rename them.")
    if len(odd) == len(paths):
        raise InputError(f"No image in {folder} has a name that a manifest can hold.")
    return [path for path in paths if path not in odd]
