"""From folders of runs to the tables that papers print."""

from pathlib import Path
from typing import Any

from lowland.commands.report.columns import side_by_side
from lowland.commands.report.formats import FORMATS
from lowland.commands.report.metrics import CROSS_VALIDATED, require_known
from lowland.commands.report.published import with_published
from lowland.commands.report.records import DOMAINBED_LOG, Record, read_domainbed_logs, read_runs
from lowland.commands.report.tables import Baseline, Table, tabulate
from lowland.run.folder.run_folder import folders_below_all
from lowland.utils.messages import InputError, note


def report(folders: list[Path], form: str = "text", **choices: Any) -> str:
    return FORMATS[form](tables_of(folders, **choices))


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
    compared = Baseline.named(baseline, records)
    tables = tabulate(records, rule, compared, names)
    if published:
        tables = [with_published(table) for table in tables]
    if columns:
        tables = side_by_side(tables, tuple(dict.fromkeys(columns.split(","))), compared)
    return tables


def _read(folders: list[Path]) -> list[Record]:
    found = folders_below_all(folders)
    logs = [log for folder in found if (log := folder / DOMAINBED_LOG).is_file()]
    records = read_runs(found) + read_domainbed_logs(logs)
    if not records:
        raise InputError(f"There are no runs in {', '.join(map(str, folders))}. Name the --out of a run or a sweep.")
    return records
