"""The main job on the built-in digits, offline."""

from pathlib import Path

from rich import box
from rich.table import Table

from lowland.common.console import duration, note, stdout
from lowland.training import train

METHODS = {"erm": "labels only", "fixmatch": "FixMatch", "fixmatch+iam": "FixMatch + IAM"}


def demo(out: Path) -> None:
    results = [train("ssl/digits", f"method={method}", out=out / "ssl" / method) for method in METHODS]
    table = Table("", *METHODS.values(), title="Few labels: 40 of 4,000 digits", box=box.SIMPLE)
    table.add_row("test accuracy", *(f"{result.accuracy:.1%}" for result in results))
    table.add_row("time", *(duration(result.seconds) for result in results))
    stdout.print(table)
    note(f"See the curves with: tensorboard --logdir {out}")
