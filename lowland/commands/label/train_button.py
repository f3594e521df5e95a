"""The page's button for training. It runs `lowland train` on the manifest, as the user would."""

import json
import shlex
import subprocess
import sys
from collections.abc import Iterator
from itertools import count, takewhile
from pathlib import Path
from threading import Thread

from lowland.commands.label.labels import Labels
from lowland.run.folder.run_folder import RunFolder
from lowland.utils.messages import InputError, counted, some

RECIPE = "ssl/photos"


class TrainButton:
    def __init__(self, folder: Path, labels: Labels, overrides: list[str]) -> None:
        self.folder, self.labels, self.overrides = folder, labels, overrides
        self.status = {"state": "idle", "run": "", "text": ""}
        """The state is `idle`, `running`, `done` or `failed`. The text is the result, or the cause of the failure."""
        self._process: subprocess.Popen[str] | None = None

    @property
    def is_running(self) -> bool:
        return self.status["state"] == "running"

    def command_line(self) -> str:
        return shlex.join(["lowland", *self._arguments()])

    def start(self) -> None:
        if self.is_running:
            raise InputError(f"The run in {self.status['run']} is training already.")
        if not any(self.labels.counts().values()):
            raise InputError("Label some images first.")
        run = self._new_folder()
        self._process = subprocess.Popen(
            [sys.executable, "-m", "lowland", *self._arguments()],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            errors="replace",
            text=True,
        )
        self.status = {"state": "running", "run": str(run), "text": ""}
        Thread(target=self._wait, args=[self._process], daemon=True).start()

    def stop(self) -> None:
        if self._process:
            self._process.terminate()

    def _wait(self, process: subprocess.Popen[str]) -> None:
        result, notes = process.communicate()
        if process.returncode:
            state, text = "failed", notes.strip().rpartition("\n")[2].removeprefix("error: ")
        else:
            use = f"To use it: lowland predict {shlex.quote(self.status['run'])} FOLDER"
            state, text = "done", "\n".join([result.partition("\n")[0], *self._left_out(), use])
        self.status = self.status | {"state": state, "text": text}

    def _left_out(self) -> list[str]:
        skipped = (RunFolder(Path(self.status["run"])).read_split() or {}).get("skipped", [])
        skipped = list(dict.fromkeys(skipped))  # a labeled image is in the folder too
        return (
            [f"It left out {counted(len(skipped), 'image')} that it could not read: {some(skipped, 3)}."]
            if skipped
            else []
        )

    def finished(self) -> list[str]:
        """Returns the folders of the finished runs on this manifest, the latest first."""
        return [folder.name for folder in takewhile(Path.exists, self._folders()) if RunFolder(folder).result.exists()][
            ::-1
        ]

    def keys(self, with_folder: bool = True) -> list[str]:
        """Returns the run's overrides. Without the folder, it reads the manifest's images alone."""
        classes, counts = self.labels.state.classes, self.labels.counts()
        keys = [f"data.source={self.labels.path}", *[f"data.unlabeled={self.folder}"] * with_folder, "data.no_label=[]"]
        if not all(counts[name] for name in classes):
            keys.append(f"data.classes={json.dumps(classes, ensure_ascii=False)}")
        return [*keys, "data.skip_unreadable=true", *self.overrides]  # as the page skips what it cannot read

    def _arguments(self) -> list[str]:
        return ["train", RECIPE, *self.keys(), "--out", str(self._new_folder())]

    def _new_folder(self) -> Path:
        return next(folder for folder in self._folders() if not folder.exists())

    def _folders(self) -> Iterator[Path]:
        return (self.labels.path.with_name(f"{self.labels.path.stem}-run-{number}") for number in count(1))
