"""What the page shows and does. Embedding, fitting and scoring go on in threads, so that no key press waits."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from threading import Event, RLock, Thread
from typing import Any

from lowland.commands.label.fitting import Guesser, Guesses, Verdict, verdict_of
from lowland.commands.label.heap import Heap
from lowland.commands.label.history import Decision
from lowland.commands.label.labels import Labels, State
from lowland.commands.label.train_button import RECIPE, TrainButton
from lowland.data.sources.names import AT_RANDOM, BY_THE_MODEL
from lowland.run.recipes import load_recipe
from lowland.utils.messages import InputError, counted, some

RANDOM_EVERY = 3  # one image in this many is picked at random
REFIT_EVERY = 3  # the head is fitted again after this many decisions, or after a pause
PAUSE = 1.0  # seconds
GRID, DOUBTS = 24, 12  # the most guesses in the grid, and the most doubted labels on the page


class Session:
    def __init__(self, heap: Heap, labels: Labels, trainer: TrainButton) -> None:
        self.heap, self.labels, self.trainer = heap, labels, trainer
        self.guesser = Guesser(heap)
        self.guesses, self.verdict = Guesses({}, []), Verdict(None, {})
        self.faults = dict[str, str]()
        self._fitted_to: State | None = None
        self._scored: Guesses | None = None  # those of the fit that the verdict is about
        self._shown: tuple[str, str] | None = None  # the image that waits for a decision, and how it was picked
        self._changed_at = time.monotonic()
        self._lock, self._ending = RLock(), Event()

    def view(self, tab: str = "") -> dict[str, Any]:
        with self._lock:
            state, shown, heap = self.labels.refreshed(), self._next(), self.heap
            doubted = [
                self._card(path) | {"guess": guess}
                for path, (label, guess) in self.verdict.doubts.items()
                if path in state.decisions and state.decisions[path].label == label
            ]
            return {
                "image": shown and self._card(shown[0]) | {"picked": shown[1]},
                "classes": [{"name": name, "count": count} for name, count in self.labels.counts().items()],
                "skipped": sum(not each.label for each in state.decisions.values()),
                "images": len(heap.paths),
                "embedded": heap.embedded,
                "unreadable": len(heap.unreadable),
                "fitting": bool(heap.embedded) and (self._is_stale() or self._scored is not self.guesses),
                "accuracy": self.verdict.accuracy,
                "doubted": doubted[:DOUBTS],
                "can_undo": self.labels.can_undo(tab),
                "training": self.trainer.status,
                "runs": self.trainer.finished(),
                "manifest": str(self.labels.path),
                "fault": " ".join([*self.faults.values(), self.labels.notice]).strip(),
            }

    def grid(self, name: str, labeled: bool) -> dict[str, Any]:
        """Returns the model's surest guesses of the class `name` or, if `labeled`, the images that have that label.

        Skipped images have the empty label.
        """
        decisions = self.labels.state.decisions
        if labeled:
            paths = [
                path for path in reversed(decisions) if decisions[path].label == name and path in self.heap.numbers
            ]
        else:
            paths = [path for path, (guess, _) in self.guesses.by_path.items() if guess == name and self._is_open(path)]
        return {"images": list(map(self._card, paths if labeled else paths[:GRID])), "count": len(paths)}

    def scored(self) -> Verdict:
        """Returns what the button's run would state. Until all images are embedded, it leaves the unlabeled out."""
        return verdict_of(load_recipe(RECIPE, *self.trainer.keys(with_folder=self.heap.is_embedded)), self.heap)

    def picture(self, number: int, side: int) -> bytes | None:
        if number >= len(self.heap.paths):
            return None
        try:
            return self.heap.picture(number, side)
        except Exception as error:  # a decoder may raise anything at a damaged file
            self.heap.unreadable = self.heap.unreadable | {self.heap.paths[number]: str(error)}
            return None

    def decide(self, numbers: list[int], label: str, seen: Mapping[int, str] | None = None, tab: str = "") -> str:
        """Gives images a label, or skips them with the empty one. Returns what to tell the user.

        `seen` has the labels that the page showed. An image that has another by now keeps it.
        """
        if not numbers or max(numbers) >= len(self.heap.paths):
            raise InputError("There is no such image. Reload the page.")
        with self._changing():
            before, decisions, taken = self.labels.refreshed().decisions, {}, []
            for number in numbers:
                earlier = before.get(path := self.heap.paths[number])
                if earlier and earlier.label not in (label, (seen or {}).get(number)):
                    taken.append(f"{Path(path).name} as {earlier.label or 'skipped'}")
                else:
                    decisions[path] = Decision(label, earlier.picked if earlier else BY_THE_MODEL)
            # Up to the first open image, the random order is a fair sample of the heap, whoever picked its images.
            for path in self.heap.paths:
                decision = decisions.get(path) or before.get(path)
                if not decision and path not in self.heap.unreadable:
                    break
                if decision and decision.picked != AT_RANDOM:
                    decisions[path] = decision._replace(picked=AT_RANDOM)
            if decisions:
                self.labels.decide(decisions, tab)
        return (
            f"Left {some(taken)}, as it was decided elsewhere meanwhile. To change that, use the grid." if taken else ""
        )

    def name_class(self, name: str, old: str | None, tab: str = "") -> None:
        with self._changing():
            if old is None:
                self.labels.add_class(name, tab)
            else:
                self.labels.rename_class(old, name, tab)

    def undo(self, tab: str = "") -> str:
        """Takes back the tab's last change, and returns what to tell the user."""
        with self._changing():
            undone = {path: each for path, each in self.labels.undo(tab).items() if each}
            if len(undone) != 1:
                return f"Took back {counted(len(undone), 'label')}." if undone else "No label was taken back."
            ((path, decision),) = undone.items()
            if self._is_open(path) and path in self.heap.numbers:
                self._shown = path, decision.picked
            return f"Took back {decision.label or 'the skip'} for {Path(path).name}."

    def train(self) -> None:
        with self._lock:
            self.labels.refreshed()
            self.trainer.start()

    @contextmanager
    def working(self) -> Iterator[None]:
        threads = [Thread(target=job, daemon=True) for job in (self._embed, self._fit, self._score)]
        for thread in threads:
            thread.start()
        try:
            yield
        finally:
            self._ending.set()
            self.trainer.stop()
            for thread in threads:  # torch aborts the process if it ends in the midst of an operation
                thread.join()

    @contextmanager
    def _changing(self) -> Iterator[None]:
        with self._lock:
            yield
            self._changed_at = time.monotonic()

    def _next(self) -> tuple[str, str] | None:
        """Returns the image to show, and how it was picked. The image stays the same until the user decides on it."""
        if not (self._shown and self._is_open(self._shown[0])):
            useful = self.guesses.useful if len(self.labels.state.decisions) % RANDOM_EVERY else []
            picks = chain(((path, BY_THE_MODEL) for path in useful), ((path, AT_RANDOM) for path in self.heap.paths))
            self._shown = next(((path, picked) for path, picked in picks if self._is_open(path)), None)
        return self._shown

    def _is_open(self, path: str) -> bool:
        return path not in self.labels.state.decisions and path not in self.heap.unreadable

    def _card(self, path: str) -> dict[str, Any]:
        guess, confidence = self.guesses.by_path.get(path, (None, None))
        decision = self.labels.state.decisions.get(path)
        about = {"number": self.heap.numbers[path], "name": Path(path).name, "label": decision and decision.label}
        return about | {"guess": guess, "confidence": confidence}

    def _is_stale(self) -> bool:
        return self._fitted_to is not self.labels.state or self.guesser.is_behind

    def _is_due(self) -> bool:
        """Whether to fit now: after a few labels, or after any once the user pauses."""
        new = len(self.labels.state.decisions) - len(self._fitted_to.decisions if self._fitted_to else ())
        is_time = new >= REFIT_EVERY or time.monotonic() - self._changed_at > PAUSE
        return bool(self.heap.embedded) and self._is_stale() and is_time

    @contextmanager
    def _reporting_faults(self, job: str) -> Iterator[None]:
        try:
            yield
            self.faults.pop(job, None)
        except Exception as error:  # the page says so, and labeling goes on
            self.faults[job] = f"{job} failed, but labels are still saved. {type(error).__name__}: {error}"

    def _embed(self) -> None:
        with self._reporting_faults("Embedding"):
            for _ in self.heap.embed(first=self.labels.state.decisions):
                while self.trainer.is_running and not self._ending.wait(0.5):  # the run embeds the same images
                    pass
                if self._ending.is_set():
                    return

    def _fit(self) -> None:
        while not self._ending.wait(0.05):
            if self._is_due():
                state = self.labels.state
                with self._reporting_faults("Fitting"):
                    self.guesses = self.guesser.guesses(state)
                self._fitted_to = state

    def _score(self) -> None:
        while not self._ending.wait(0.05):
            if (guesses := self.guesses) is not self._scored:
                with self._reporting_faults("Scoring"):
                    self.verdict = self.scored() if guesses.by_path else Verdict(None, {})
                self._scored = guesses
