"""Trains FixMatch with and without IAM on CIFAR-10, side by side, and prints their curves beside other people's.

Without a GPU, the runs have toy sizes, which checks only this script.
"""

import json
import subprocess
import sys
import time
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

from lowland.run.folder.result import METRICS, read_metrics
from lowland.run.recipes import load_recipe
from lowland.utils import hardware
from lowland.utils.messages import note
from scripts.logged_curves import CURVES

METHODS = "fixmatch", "fixmatch+iam"
RUN = ["steps=6000", "evaluate_every=2000", "log_every=250", "workers=4", "compile=true"]
TOY = ["steps=6", "evaluate_every=2", "batch_size=8", "model.name=cnn-2", "workers=0", "compile=false"]
STOP_AFTER = 460  # seconds
SHARES = {"accuracy/test": "", "pseudo_labels/accepted": ", accepted", "pseudo_labels/largest_class": ", largest class"}


def check_accuracy(source: str, overrides: list[str]) -> int:
    """Prints the report, and returns 1 if a run failed, collapsed or ran out of time."""
    started, folder, device = time.monotonic(), Path(mkdtemp(prefix="lowland-")), hardware.best_device()
    keys = [f"data.source={source}", *RUN, *(TOY if device.type == "cpu" else []), *overrides]
    labels = load_recipe("ssl/cifar10", *keys).settings.data.labels
    command = [sys.executable, "-m", "lowland", "train", "ssl/cifar10", *keys]
    note(f"Training into {folder}, which takes up to 8 minutes.")
    runs = {
        method: subprocess.Popen([*command, f"method={method}", "--out", folder / method], stdout=subprocess.DEVNULL)
        for method in METHODS
    }
    for run in runs.values():
        try:
            run.wait(max(0, started + STOP_AFTER - time.monotonic()))
        except subprocess.TimeoutExpired:
            run.terminate()  # it saves a checkpoint first
            run.wait()

    print(f"# FixMatch and IAM on {hardware.describe(device)}\n\n{_table(folder, labels)}\n")
    faults = {method: _fault(folder / method) for method in METHODS}
    for method, fault in faults.items():
        print(f"- {method}: {f'FAILED, since it {fault}' if fault else 'ok'}")
    print(f"\nAll in %, from ssl/cifar10 {' '.join(keys)}, in {time.monotonic() - started:.0f} s.")
    print("Our rate falls within the run. The logged runs are the starts of long schedules.")
    return int(any(faults.values()))


def _table(folder: Path, labels: object) -> str:
    rows: dict[str, dict[int, Any]] = {}
    for method in METHODS:
        evaluations = [line for line in read_metrics(folder / method / METRICS) if "accuracy/test" in line]
        for key, words in SHARES.items():
            rows[method + words] = {line["step"]: f"{100 * line[key]:.1f}" for line in evaluations}
    steps = sorted({step for row in rows.values() for step in row})
    rows |= {f"FixMatch, as logged in {curve.source}": curve.accuracy for curve in CURVES if curve.labels == labels}
    lines = [["Test accuracy at step", *(f"{step:,}" for step in steps)], ["---"] * (len(steps) + 1)]
    lines += [[name, *(str(row.get(step, "")) for step in steps)] for name, row in rows.items() if row.keys() & steps]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _fault(run: Path) -> str | None:
    if not (result := run / "result.json").exists():
        return "did not finish"
    return "collapsed" if json.loads(result.read_text())["collapsed"] else None
