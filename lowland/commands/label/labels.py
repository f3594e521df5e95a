"""What the user has decided: the classes, and a label or a skip for some images. Each change is on disk at once."""

import os
import unicodedata
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, Self

import filelock

from lowland.data.images import stamp_of
from lowland.data.sources.columns import ReaderOptions
from lowland.data.sources.manifest import path_from, plain_name
from lowland.data.sources.names import PICKED, require_one_spelling
from lowland.data.sources.sheets import read_sheet
from lowland.data.table import OTHER
from lowland.utils.files import read_json, replacing, write_json
from lowland.utils.formatting import csv_row, for_csv, path_for_csv
from lowland.utils.messages import InputError, some

COLUMNS = "path", "label", PICKED
LONGEST_NAME = 100
MOST_UNDONE = 100


class Decision(NamedTuple):
    label: str
    """Empty for an image that was skipped."""
    picked: str


class State(NamedTuple):
    classes: list[str]
    """Without `other`."""
    decisions: dict[str, Decision]
    """By absolute path, the latest last. The dict is replaced and never changed, so another thread may read it."""


class Labels:
    """Reads and writes the manifest. A second file keeps the classes, since a class may have no label yet."""

    def __init__(self, path: Path, given: list[str]) -> None:
        self.path, self.classes_file, self.given = path, path.with_suffix(".classes.json"), given
        self.history = list[State]()
        self._stamp = stamp_of(str(path))
        self.state = self._read()

    @classmethod
    @contextmanager
    def opened(cls, path: Path, given: list[str]) -> Iterator[Self]:
        """Opens the manifest, with the `given` classes added, and keeps other writers out."""
        if path.suffix.lower() != ".csv" or path.is_dir():
            raise InputError(f"--out names the manifest to write, such as labels.csv, and {path} is no CSV file.")
        labels = cls(path, given)
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with filelock.FileLock(path.with_name(f".{path.name}.lock"), blocking=False):
                yield labels
        except filelock.Timeout:
            raise InputError(f"Another `lowland label` is writing {path}. End it, or use its page.") from None

    def counts(self) -> dict[str, int]:
        found = Counter(each.label for each in self.state.decisions.values())
        return {name: found[name] for name in (*self.state.classes, OTHER)}

    def can_name(self, path: str) -> bool:
        """Whether the manifest's reader would find this image by the path that the manifest holds."""
        written = self._written(path)
        return written.isprintable() and path_from(self.path.parent, written.strip()) == path

    def decide(self, decisions: Mapping[str, Decision]) -> None:
        classes, before = self.refreshed()
        if unknown := {each.label for each in decisions.values()} - {*classes, OTHER, ""}:
            raise InputError(f"There is no class '{min(unknown)}'. Reload the page.")
        kept = {path: each for path, each in before.items() if path not in decisions}
        self._change(State(classes, kept | dict(decisions)))

    def add_class(self, name: str) -> None:
        classes, decisions = self.refreshed()
        self._change(State(_distinct([*classes, class_name(name)]), decisions))

    def rename_class(self, old: str, new: str) -> None:
        (classes, decisions), new = self.refreshed(), class_name(new)
        if old not in classes:
            raise InputError(f"There is no class '{old}'. Reload the page.")
        renamed = {path: each._replace(label=new) for path, each in decisions.items() if each.label == old}
        self._change(State(_distinct([new if name == old else name for name in classes]), decisions | renamed))

    def undo(self) -> list[str]:
        """Takes back the last change, and returns the images that are left with no decision."""
        now = self.refreshed()
        if self.history:
            self._write(self.history[-1])
            self.history.pop()
        return [path for path in now.decisions if path not in self.state.decisions]

    def refreshed(self) -> State:
        """Returns the state, with any edit that the user has made to the manifest meanwhile.

        Rows that are gone come back, since a spreadsheet that was open saves the file without the latest labels.
        """
        if stamp_of(str(self.path)) != self._stamp and self.path.exists():
            classes, edited = self._read()
            decisions = self.state.decisions | edited
            merged = State(_with_labels(classes, decisions), decisions)
            if len(edited) < len(decisions):
                self._write(merged)
            self.state, self.history, self._stamp = merged, [], stamp_of(str(self.path))
        return self.state

    def _change(self, state: State) -> None:
        before = self.state
        self._write(state)
        self.history = [*self.history, before][-MOST_UNDONE:]

    def _write(self, state: State) -> None:
        rows = [(self._written(path), for_csv(each.label), each.picked) for path, each in state.decisions.items()]
        try:
            with replacing(self.path) as file:  # with a byte order mark, by which Excel knows UTF-8
                file.write("".join(f"{csv_row(row)}\n" for row in [COLUMNS, *rows]).encode("utf-8-sig"))
            if state.classes != self.state.classes or not self.history:
                write_json(self.classes_file, {"classes": state.classes, "given": self.given})
        except OSError as error:
            raise InputError(f"Not saved, since {self.path} cannot be written: {error.strerror}.") from error
        self.state, self._stamp = state, stamp_of(str(self.path))

    def _written(self, path: str) -> str:
        return path_for_csv(path.removeprefix(f"{self.path.parent}{os.sep}").replace(os.sep, "/"))

    def _read(self) -> State:
        decisions = dict[str, Decision]()
        stored = read_json(self.classes_file) if self.classes_file.exists() and self.path.exists() else {}
        given_before = stored.get("given", [])  # which may have been renamed since
        classes = [*stored.get("classes", []), *(name for name in self.given if name not in given_before)]
        self.given = list(dict.fromkeys([*given_before, *self.given]))
        if self.path.exists():
            headers, rows = read_sheet(self.path, ReaderOptions())
            if not {"path", "label"} <= set(headers) <= set(COLUMNS):
                raise InputError(
                    f"{self.path} has the columns {some(headers)}, and `label` would keep only {some(COLUMNS)}. "
                    "Name a new file in --out."
                )
            for line, row in rows:
                if not row.get("path"):
                    raise InputError(f"{self.path}, line {line} has no path. Give it one, or remove the line.")
                label = plain_name(row.get("label", ""))
                decision = Decision(label and class_name(label), row.get(PICKED, ""))
                if decisions.setdefault(path_from(self.path.parent, row["path"]), decision) != decision:
                    raise InputError(f"{self.path}, line {line} lists {row['path']} again. Keep one of the lines.")
        return State(_with_labels(classes, decisions), decisions)


def _with_labels(classes: list[str], decisions: dict[str, Decision]) -> list[str]:
    """Returns the `classes`, followed by any further class that a label names."""
    named = dict.fromkeys([*classes, *(each.label for each in decisions.values())])
    return _distinct([name for name in named if name not in ("", OTHER)])


def class_name(typed: str) -> str:
    """Returns a class's name as the manifest's reader will spell it."""
    name = unicodedata.normalize("NFC", " ".join(typed.split()))
    if not name.isprintable() or plain_name(for_csv(name)) != name or name in ("", "-1") or len(name) > LONGEST_NAME:
        raise InputError(f"{typed[:LONGEST_NAME]!r} cannot be a class's name. Choose another.")
    return OTHER if name.casefold() == OTHER else name


def _distinct(classes: list[str]) -> list[str]:
    if twice := [name for name, count in Counter([*classes, OTHER]).items() if count > 1]:
        raise InputError(f"There is a class '{twice[0]}' already.")
    require_one_spelling([*classes, OTHER], "class")
    return classes
