"""What the user has decided: the classes, and a label or a skip for some images. Each change is on disk at once."""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Container, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, Self

import filelock

from lowland.commands.label.history import Changes, Decision, Decisions, History, Photo, changes_between, with_changes
from lowland.data.images import content_hash, stamp_of
from lowland.data.sources.columns import ReaderOptions
from lowland.data.sources.manifest import path_from, plain_name
from lowland.data.sources.names import PICKED, require_one_spelling
from lowland.data.sources.sheets import read_sheet
from lowland.data.table import OTHER
from lowland.utils.files import read_json, replacing, write_json
from lowland.utils.formatting import csv_row, for_csv, path_for_csv
from lowland.utils.messages import InputError, counted, some

COLUMNS = "path", "label", PICKED
LONGEST_NAME = 100
MOST_UNDONE = 100


class State(NamedTuple):
    classes: list[str]
    """Without `other`."""
    decisions: dict[str, Decision]
    """By absolute path, the latest last. The dict is replaced and never changed, so another thread may read it."""


class Undoable(NamedTuple):
    tab: str
    classes: list[str] | None
    """As they were, if the change was to the classes."""
    before: Changes
    after: Changes


class Labels:
    """Reads and writes the manifest. A second file keeps the classes, since a class may have no label yet."""

    def __init__(self, path: Path, given: list[str]) -> None:
        self.path, self.classes_file, self.given = path, path.with_suffix(".classes.json"), given
        self.history, self.undoable, self.notice = History(path), list[Undoable](), ""
        self._stamp, self._logged = stamp_of(str(path)), self.history.after()
        self._saved: Decisions | None = None
        """The rows that the user has saved last, until the history has them. The next save may be of the same sheet."""
        self.state = self._merged()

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

    def follow(self, files: list[str]) -> list[str]:
        """Moves each decision to the file that holds its photo now. Returns the labeled photos that are not found."""
        decisions, known = self.state.decisions, self.history.photos
        hashes = {path: _hash_of(path) for path in decisions}
        lost = {path for path, own in hashes.items() if own is None or (path in known and own != known[path].hash)}
        free = [file for file in files if file not in decisions or file in lost] if lost else []
        by_content = {_hash_of(file): file for file in free} if lost & known.keys() else {}
        names = Counter(Path(file).name for file in free)
        by_name = {Path(file).name: file for file in free if names[Path(file).name] == 1}
        targets = {path: by_content.pop(known[path].hash, None) for path in lost & known.keys()}
        for path in sorted(path for path in lost if not targets.get(path)):  # edited, or listed by hand
            file = path if hashes[path] else by_name.get(Path(path).name)
            photo = Photo.at(file) if file and file not in targets.values() else None
            targets[path] = (
                file if photo and (path not in known or photo.is_like(known[path], known.values())) else None
            )
        # A label must not stay with a file that holds another photo now.
        changes: Changes = dict.fromkeys(path for path in lost if targets[path] or hashes[path])
        changes |= {file: decisions[path] for path, file in targets.items() if file}
        if self.path.exists():
            self._write(State(self.state.classes, with_changes(decisions, changes)), changed=changes.keys())
        return sorted(path for path in lost if decisions[path].label and not targets[path])

    def decide(self, decisions: Mapping[str, Decision], tab: str = "") -> None:
        classes, before = self.refreshed()
        if unknown := {each.label for each in decisions.values()} - {*classes, OTHER, ""}:
            raise InputError(f"There is no class '{min(unknown)}'. Reload the page.")
        self._change(State(classes, with_changes(before, dict(decisions))), tab)

    def add_class(self, name: str, tab: str = "") -> None:
        classes, decisions = self.refreshed()
        self._change(State(_distinct([*classes, class_name(name)]), decisions), tab)

    def rename_class(self, old: str, new: str, tab: str = "") -> None:
        """Renames a class. The name of another class merges the two, and no name removes a class that has no label."""
        (classes, decisions), new = self.refreshed(), new and class_name(new)
        if old not in classes:
            raise InputError(f"There is no class '{old}'. Reload the page.")
        renamed = {path: each._replace(label=new) for path, each in decisions.items() if each.label == old}
        if renamed and not new:
            raise InputError(
                f"'{old}' has {counted(len(renamed), 'label')}. Merge it into another class, or relabel those."
            )
        names = dict.fromkeys(new if name == old else name for name in classes)
        self._change(State(_distinct([name for name in names if name not in ("", OTHER)]), decisions | renamed), tab)

    def can_undo(self, tab: str) -> bool:
        return any(each.tab == tab for each in self.undoable)

    def undo(self, tab: str = "") -> Changes:
        """Takes back a tab's last change, except where another came later. Returns the decisions that it removes."""
        classes, now = self.refreshed()
        if not (last := next((each for each in reversed(self.undoable) if each.tab == tab), None)):
            return {}
        undone = {path: each for path, each in last.after.items() if _label_of(now.get(path)) == _label_of(each)}
        decisions = with_changes(now, {path: last.before[path] for path in undone})
        self._write(State(_with_labels(classes if last.classes is None else last.classes, decisions), decisions))
        self.undoable = [each for each in self.undoable if each is not last]
        return {path: each for path, each in undone.items() if _label_of(each) != _label_of(last.before[path])}

    def refreshed(self) -> State:
        """Returns the state, with any edit that the user has made to the manifest meanwhile."""
        if stamp_of(str(self.path)) != self._stamp:
            self._write(self._merged() if self.path.exists() else self.state)
        return self.state

    def _merged(self) -> State:
        """Returns the decisions so far, with the rows that the user has edited in the manifest.

        A spreadsheet saves the version that it opened. So a row counts only where it differs from that version.
        """
        classes, rows = self._read()
        spelled = {_as_a_number(name): name for name in classes}
        for path, row in rows.items():  # a spreadsheet writes 007 as 7
            if row.label not in classes:
                rows[path] = row._replace(label=spelled.get(_as_a_number(row.label), row.label))
        opened = self.history.version_behind(rows)
        edits: Changes = {path: row for path, row in rows.items() if row.label != _label_of(opened.get(path))}
        gone = (path for path, each in opened.items() if each.label not in (*classes, OTHER, ""))
        renamed = {opened[path].label: label for path in gone if (label := _label_of(self._logged.get(path)))}
        edits = {path: row and row._replace(label=renamed.get(row.label, row.label)) for path, row in edits.items()}
        decisions, self._saved = with_changes(self._logged, edits), rows
        if stale := sum(_label_of(rows.get(path)) != each.label for path, each in decisions.items()):
            self.notice = (
                f"{self.path.name} was saved without {counted(stale, 'decision')} of this page. They are back."
            )
        return State(_with_labels(classes, decisions), decisions)

    def _change(self, state: State, tab: str) -> None:
        classes, decisions = self.state
        after = changes_between(decisions, state.decisions)
        self._write(state)
        before = {path: decisions.get(path) for path in after}
        change = Undoable(tab, None if classes == state.classes else classes, before, after)
        self.undoable, self.notice = [*self.undoable, change][-MOST_UNDONE:], ""

    def _write(self, state: State, changed: Container[str] = ()) -> None:
        rows = [(self._written(path), for_csv(each.label), each.picked) for path, each in state.decisions.items()]
        known = self.history.photos
        new = (path for path in state.decisions if path in changed or path not in self._logged or path not in known)
        photos = {path: photo for path in new if (photo := Photo.at(path))}
        try:
            with replacing(self.path) as file:  # with a byte order mark, by which Excel knows UTF-8
                file.write("".join(f"{csv_row(row)}\n" for row in [COLUMNS, *rows]).encode("utf-8-sig"))
            if state.classes != self.state.classes or not self.undoable:
                write_json(self.classes_file, {"classes": state.classes, "given": self.given})
            if self._saved is not None and any(self._logged.get(path) != row for path, row in self._saved.items()):
                self.history.add(changes_between(self._logged, self._saved), {})
                self._logged = self._saved
            self.history.add(changes_between(self._logged, state.decisions), photos)
            self._saved = None
        except OSError as error:
            raise InputError(f"Not saved, since {self.path} cannot be written: {error.strerror}.") from error
        self.state, self._logged, self._stamp = state, state.decisions, stamp_of(str(self.path))

    def _written(self, path: str) -> str:
        return path_for_csv(path.removeprefix(f"{self.path.parent}{os.sep}").replace(os.sep, "/"))

    def _read(self) -> tuple[list[str], Decisions]:
        """Returns the known classes, and the manifest's rows."""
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
        return classes, decisions


def _label_of(decision: Decision | None) -> str | None:
    return decision.label if decision else None


def _as_a_number(name: str) -> float | str:
    """Returns what a spreadsheet keeps of a name: its value if it is a number, and otherwise its letters."""
    return float(name) if re.fullmatch(r"[-+]?\d*\.?\d+(e[-+]?\d+)?", name, re.IGNORECASE) else name.casefold()


def _hash_of(path: str) -> int | None:
    try:
        return content_hash(Path(path).read_bytes())
    except OSError:
        return None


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
