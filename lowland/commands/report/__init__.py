"""From folders of runs to the tables that papers print."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from lowland.commands.report import latex
from lowland.commands.report.columns import side_by_side
from lowland.commands.report.formats import (
    as_csv,
    as_json,
    as_markdown,
    as_text,
    caption_of,
    grid_of,
    grid_of_runs,
    notes_of,
    records_of,
    runs_of,
)
from lowland.commands.report.metrics import CROSS_VALIDATED, require_known
from lowland.commands.report.published import with_published
from lowland.commands.report.records import DOMAINBED_LOG, Record, read_domainbed_logs, read_runs
from lowland.commands.report.shared import on_shared_images
from lowland.commands.report.tables import Baseline, Table, tabulate
from lowland.run.folder.search import folders_below_all
from lowland.utils.files import expanded
from lowland.utils.formatting import Grid, for_latex, for_markdown
from lowland.utils.messages import InputError, note

STYLES: dict[str, tuple[Callable[[str], str], str, Callable[[str], str], Callable[[str, Grid, list[str]], str]]] = {
    "text": (str, "{}", str, as_text),
    "markdown": (for_markdown, "**{}**", str, as_markdown),
    **dict.fromkeys(["latex", "latex-document"], (for_latex, r"\textbf{{{}}}", latex.heading_of, latex.table_of)),
}
"""For each form, how it escapes text, marks the best, spells a heading, and writes a table."""


def report(
    folders: list[Path], form: str = "text", runs: bool = False, curves: Path | None = None, **choices: Any
) -> str:
    """Returns the tables. With `runs`, their selected runs follow, which in CSV and JSON take their place."""
    tables = of_runs = tables_of(folders, **choices)
    if (runs or curves) and any(table.keys and table.by_domain for table in tables):  # whose cells are means of runs
        del choices["columns"]
        of_runs = tables_of(folders, **choices)
    if curves:
        from lowland.commands.report.curves import draw_curves  # matplotlib takes a second to import

        draw_curves(of_runs, expanded(curves))
    if form in ("csv", "json"):
        records = [run for table in of_runs for run in runs_of(table)] if runs else records_of(tables)
        return (as_csv if form == "csv" else as_json)(records)

    escape, bold, spell, write = STYLES[form]
    blocks = [write(caption_of(table), grid_of(table, escape, bold, spell), notes_of(table)) for table in tables]
    for table in filter(runs_of, of_runs if runs else []):
        blocks.append(write(f"{table.dataset}: each selected run.", grid_of_runs(table, escape, spell), []))
    if curves and form.startswith("latex"):
        blocks.append(latex.figure_of(curves))
    return latex.document_of(blocks) if form == "latex-document" else "\n\n".join(blocks)


def tables_of(
    folders: list[Path],
    rule: str = "source",
    baseline: str = "erm",
    metrics: str = "accuracy",
    columns: str | None = None,
    published: bool = False,
) -> list[Table]:
    records, names = _read(folders), list(dict.fromkeys(metrics.split(",")))
    scored = [evaluation for run in records for evaluation in run.evaluations.values()]
    if names == ["accuracy"] and scored and not any(evaluation.test for evaluation in scored):
        if any(run.cross_validated is not None for run in records):
            names = [CROSS_VALIDATED]
        else:
            note("No run has test images. Add --metric val_accuracy, or make the runs with `sweep --folds`.")
    for name in names:
        require_known(name, records)
    if rule == "cross-domain" and not any(len(record.held_out) == 2 for record in records):
        raise InputError(
            "--select cross-domain needs runs that hold out two domains, and there are none. "
            "Make them with: lowland sweep ... --cross-domain"
        )
    named = [run for run in records if run.name and run.finished]
    compared = Baseline.named("erm" if any(run.name == baseline for run in named) else baseline, records)
    tables = tabulate(records, rule, compared, names)
    if published:
        tables = [with_published(table) for table in tables]
    if columns:
        tables = side_by_side(tables, tuple(dict.fromkeys(columns.split(","))), compared)
    return tables + on_shared_images(named, baseline)


def _read(folders: list[Path]) -> list[Record]:
    found = folders_below_all(folders)
    logs = [log for folder in found if (log := folder / DOMAINBED_LOG).is_file()]
    records = read_runs(found) + read_domainbed_logs(logs)
    if not records:
        raise InputError(f"There are no runs in {', '.join(map(str, folders))}. Name the --out of a run or a sweep.")
    return records
