"""Answers the labeling page with each image's true label, which is the name of its folder.

python -m scripts.benchmark.labeling accuracy FOLDER [KEY=VALUE ...]    of the run that 60 answers train
python -m scripts.benchmark.labeling waits FOLDER [KEY=VALUE ...]       for the next image, and for a refit
"""

import sys
import time
from pathlib import Path
from statistics import mean, median
from tempfile import TemporaryDirectory

from scipy.stats import sem

import lowland
from lowland.commands.inference.classifier import load_on
from lowland.commands.inference.files import classified
from lowland.commands.label.heap import Heap
from lowland.commands.label.labels import Labels
from lowland.commands.label.server import page_of
from lowland.commands.label.session import REFIT_EVERY, Session
from lowland.commands.label.train_button import RECIPE, TrainButton
from lowland.data.sources.listing import images_in
from lowland.data.table import OTHER
from lowland.run.folder.run_folder import RunFolder
from lowland.run.recipes import load_recipe
from lowland.utils import hardware
from lowland.utils.messages import quietly
from lowland.utils.process import tune_process

ANSWERS, SEEDS = 60, 5


def session_on(folder: Path, scratch: Path, *overrides: str) -> Session:
    classes = sorted(set(map(truth, images_in(folder))) - {OTHER})
    labels = Labels(scratch / "labels.csv", classes)
    heap = Heap(images_in(folder), load_recipe(RECIPE, f"data.source={folder}", *overrides))
    return Session(heap, labels, TrainButton(folder, labels, []))


def truth(path: str) -> str:
    return Path(path).parent.name


def accuracy_after_answers(folder: Path, scratch: Path, all_at_random: bool, *overrides: str) -> float:
    """Returns the trained run's accuracy on the images that got no answer."""
    session = session_on(folder, scratch, *overrides)
    list(session.heap.embed(first=()))
    for count in range(ANSWERS):
        if not (all_at_random or count % REFIT_EVERY):
            session.guesses = session.guesser.guesses(session.labels.state)
        number = session.view()["image"]["number"]
        session.decide([number], truth(session.heap.paths[number]))
    classes = {"data.classes": session.labels.state.classes}
    run = lowland.train(RECIPE, classes, *overrides, labeled=session.labels.path, unlabeled=folder, out=scratch / "run")
    model = load_on(hardware.best_device(), RunFolder(run.path), trust_code=False)
    rest = [path for path in session.heap.paths if path not in session.labels.state.decisions]
    return mean(
        model.classes[label] == truth(path)
        for chunk in classified(model.backbone, model.pixel_range, rest)
        for path, label in zip(chunk.paths, chunk.logits.argmax(1).tolist(), strict=True)
    )


def accuracy(folder: Path, *overrides: str) -> None:
    first = load_recipe(RECIPE, f"data.source={folder}", *overrides).settings.seed
    for name, all_at_random in (("the page's picks", False), ("random picks", True)):
        scores = []
        for seed in range(first, first + SEEDS):
            with TemporaryDirectory() as scratch, quietly():
                scores.append(
                    100 * accuracy_after_answers(folder, Path(scratch), all_at_random, *overrides, f"seed={seed}")
                )
        print(f"{name}: {mean(scores):.1f} ± {sem(scores):.1f}, from {min(scores):.1f}")


def waits(folder: Path, *overrides: str) -> None:
    """Answers as fast as a person can, while the head is fitted, and waits for the fit after each few."""
    waited: dict[str, list[float]] = {"the next image": [], "new guesses": [], "a new accuracy": []}
    with TemporaryDirectory() as scratch, quietly():
        session = session_on(folder, Path(scratch), *overrides)
        client = page_of(session, "").test_client()
        with session.working():
            while not session.heap.is_embedded or session.view()["fitting"]:
                time.sleep(0.1)
            view = session.view()
            for count in range(1, ANSWERS + 1):
                number, guesses, started = view["image"]["number"], session.guesses, time.perf_counter()
                body = {"images": [number], "label": truth(session.heap.paths[number])}
                view = client.post("/label", json=body).get_json()
                client.get(f"/image/large/{view['image']['number']}")
                waited["the next image"].append(time.perf_counter() - started)
                if count % (2 * REFIT_EVERY) == REFIT_EVERY:  # the next answers come while the accuracy is worked out
                    while session.guesses is guesses:
                        time.sleep(0.01)
                    waited["new guesses"].append(time.perf_counter() - (refit_at := started))
                elif count % (2 * REFIT_EVERY) == REFIT_EVERY + 2:
                    verdict = session.verdict
                    while session.verdict is verdict and session.view()["fitting"]:
                        time.sleep(0.05)
                    waited["a new accuracy"].append(time.perf_counter() - refit_at)
                    while session.view()["fitting"]:
                        time.sleep(0.05)
    print(f"{len(session.heap.paths):,} images on {hardware.describe(hardware.best_device())}")
    for name, seconds in waited.items():
        print(f"{name}: {median(seconds):.2f} s, and at most {max(seconds):.2f}")


if __name__ == "__main__":
    tune_process()  # as the command does
    {"accuracy": accuracy, "waits": waits}[sys.argv[1]](Path(sys.argv[2]).resolve(), *sys.argv[3:])
