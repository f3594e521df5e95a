"""Compares runs on one's own photos, each of which has other labels, on the images that all of them held out."""

from statistics import fmean
from typing import NamedTuple

from lowland.commands.report.records import Record
from lowland.commands.report.tables import Cell, Row, Table, group_by
from lowland.run.folder.stored_table import read_stored_table
from lowland.utils.messages import note

FEWEST_SHARED = 10


class Answer(NamedTuple):
    label: str
    right: bool
    origin: int


def on_shared_images(runs: list[Record], baseline: str) -> list[Table]:
    """Returns one table, or none if under two runs held images out. The baseline is a run's name, or the first."""
    scored = [(run, answers) for run in runs if (answers := _answers_of(run))]
    if len(scored) < 2:
        return []
    first = scored[0][1]
    # An image counts only where the runs agree on its label, since one may have been corrected in between.
    shared = [key for key in first if all(key in own and own[key].label == first[key].label for _, own in scored)]
    origins = list(group_by(shared, lambda key: first[key].origin).values())
    if len(origins) < FEWEST_SHARED:
        note(f"The runs held out under {FEWEST_SHARED} images in common, so each figure is about other images.")
        return []
    rows = []
    for run, answers in scored:
        cell = Cell({place: fmean(answers[key].right for key in own) for place, own in enumerate(origins)}, True)
        rows.append(Row(run.name or "", {}, {}, 1, {"accuracy": {None: cell}}))
    compared = next((row for row in rows if row.method == baseline), rows[0])
    for row in rows:
        row.baseline = None if row is compared else compared
    remark = "Images that share an origin count as one." if len(origins) < len(shared) else ""
    return [Table("shared images", "source", rows, remark=remark, unit="images")]


def _answers_of(run: Record) -> dict[int, Answer]:
    """Returns the run's held-out answers, by each image's hash."""
    if not (run.folder and run.folder.table.exists() and (held_out := run.folder.read_held_out())):
        return {}
    table = read_stored_table(run.folder.table)
    return {
        int(table.hashes[row]): Answer(table.classes[table.labels[row]], bool(right), int(table.origins[row]))
        for row, right in zip(held_out.rows, held_out.right, strict=True)
    }
