"""Both main jobs on the built-in digits, offline."""

from pathlib import Path

from rich import box
from rich.table import Table

from lowland.common.utils.console import duration, note, stdout
from lowland.training import train

JOBS = {
    "ssl": (
        "Few labels: 40 of 4,000 digits",
        {"erm": "labels only", "fixmatch": "FixMatch", "fixmatch+iam": "FixMatch + IAM"},
        [],
    ),
    "domaingen": (
        "An unseen domain: digits turned by 75°, after training on 0° to 60°",
        {"erm": "ERM", "sam": "SAM", "sft": "SFT"},
        ["data.test_domain=75"],
    ),
}


def demo(out: Path) -> None:
    tables = []
    for task, (title, methods, overrides) in JOBS.items():
        results = [train(f"{task}/digits", f"method={name}", *overrides, out=out / task / name) for name in methods]
        table = Table("", *methods.values(), box=box.SIMPLE)
        table.add_row("test accuracy", *(f"{result.accuracy:.1%}" for result in results))
        table.add_row("time", *(duration(result.seconds) for result in results))
        tables += [title, table]
    note("")
    stdout.print(*tables)
    note(f"That is one seed, so a point or two is noise. See the curves with: tensorboard --logdir {out}")
