"""The cells of a CSV, text, JSON or Excel file, all as text."""

import csv
import io
import json
import re
import warnings
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from lowland.data.decoding import image_suffixes
from lowland.data.sources.columns import Columns, ReaderOptions
from lowland.data.sources.exports import flat_record, records_of_export
from lowland.data.sources.names import RARER_COLUMNS, tidy
from lowland.utils.messages import InputError, some

SUFFIXES = (".csv", ".tsv", ".txt", ".jsonl", ".ndjson", ".json", ".xlsx", ".manifest")
TITLE_ROWS = 20
INDEX = "(no header)"
"""What pandas' index is called."""
Lines = list[tuple[int, list[str]]]
"""The rows that are not blank, each with its number."""
Sheet = tuple[list[str], list[tuple[int, dict[str, str]]]]
"""The headers, and each row with its number."""


class _Header(NamedTuple):
    line: int
    names_images: bool
    known_columns: int

    def rank(self) -> tuple[bool, int, int]:
        return self.names_images, self.known_columns, -self.line


def read_sheet(path: Path, reading: ReaderOptions) -> Sheet:
    try:
        content, suffix = path.read_bytes(), path.suffix.lower()
        if suffix == ".parquet":
            import pandas as pd  # few need it

            return sheet_of_frame(pd.read_parquet(io.BytesIO(content)))
        if suffix == ".xlsx":
            return _workbook(content, path, reading.columns)
        text = io.StringIO(content.decode(json.detect_encoding(content)), newline=None).read()
    except UnicodeDecodeError:
        raise InputError(f"{path} is not text in UTF-8. Save it as that (in Excel, 'CSV UTF-8').") from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    return _json(text, path) if "json" in suffix or suffix == ".manifest" else _csv(text, path, reading.columns)


def holds_files(kind: Any) -> bool:
    """Whether a column of this Arrow type holds the bytes of files, bare or beside their paths."""
    return "binary" in str(kind) and not str(kind).startswith(("list", "large_list"))


def sheet_of_frame(frame: Any) -> Sheet:
    """Reads a pandas DataFrame. A column of whole numbers with a gap has become floats there, and is put back."""
    if frame.index.names != [None] or frame.index.dtype.kind not in "iu":
        frame = frame.reset_index(allow_duplicates=True)
    cells = frame.convert_dtypes().astype(object).where(frame.notna(), None).to_numpy().tolist()
    headers = [str(header) for header in frame.columns]
    return headers, [(line, dict(zip(headers, map(_as_text, row), strict=True))) for line, row in enumerate(cells, 1)]


def _csv(text: str, path: Path, columns: Columns) -> Sheet:
    """Reads the text with the delimiter that gives the best header."""
    # csv.Sniffer gives up on a title row, on one column and on short rows, and takes decimal commas for the delimiter.
    tried = {each: _find_header(_cells(text, each, path, strict=False), columns) for each in ",;\t|"}
    headers = {delimiter: header for delimiter, header in tried.items() if header}
    if not any(header.names_images for header in headers.values()) and (listed := _list(text, path)):
        return listed
    if not headers:
        raise _no_header(path, columns)
    delimiter = max(headers, key=lambda each: headers[each].rank())
    return _below_header(list(_cells(text, delimiter, path, strict=True)), headers[delimiter].line, path)


def _cells(text: str, delimiter: str, path: Path, strict: bool) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=strict)
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield reader.line_num, [cell.strip() for cell in cells]
    except csv.Error as error:
        raise InputError(f"{path}, line {reader.line_num}: {error}. Check the quotes up to there.") from error


def _find_header(lines: Iterable[tuple[int, list[str]]], columns: Columns) -> _Header | None:
    """Finds the first row that names the images' column and most others."""
    found = []
    for line, cells in islice(lines, TITLE_ROWS):
        names = [tidy(cell) for cell in cells]
        names_images = any(name in columns.names_for("image") for name in names)
        known = sum(name in columns.names_for(role) for name in names for role in ("image", "label", "domain"))
        if not names_images:
            known += sum(any(name in rarer for name in names) for rarer in RARER_COLUMNS.values())
        if names_images or (known and not columns.image):
            found.append(_Header(line, names_images, known))
    return max(found, key=_Header.rank, default=None)


def _below_header(lines: Lines, header_line: int, path: Path) -> Sheet:
    (_, first), *body = (row for row in lines if row[0] >= header_line)
    body = [(line, cells) for line, cells in body if cells != first]  # files that were joined repeat the header
    headers, width = [first[0] or INDEX, *first[1:]], max(index for index, header in enumerate(first, 1) if header)
    for line, cells in body:
        if any(cells[width:]):
            raise InputError(f"{path}, line {line} has more cells than the header. Quote any that holds the delimiter.")
    rows = [(line, {h: cell for h, cell in zip(headers, cells, strict=False) if h}) for line, cells in body]
    return [header for header in headers if header], rows


def _no_header(path: Path, columns: Columns) -> InputError:
    return InputError(
        f"{path} has no header row with a column `{columns.image or 'path'}`. Add one, such as path,label,domain, "
        "or name your columns in data.columns.image and data.columns.label."
    )


def _list(text: str, path: Path) -> Sheet | None:
    """With no header: on each line an image's path, its label, and perhaps a box. None for any other text."""
    suffixes = "|".join(map(re.escape, image_suffixes()))
    pattern = re.compile(rf'"?([^,;\t|]*?(?:{suffixes}))"?(?: *([,;\t|]| +(?=[^ ,;\t|]))(.*))?', re.IGNORECASE)
    numbered = [(line, each.strip()) for line, each in enumerate(text.split("\n"), 1) if each.strip()]
    if not numbered or not (first := pattern.fullmatch(numbered[0][1])):
        return None
    if (first[2] or " ").strip(" "):
        lines = list(_cells(text, first[2], path, strict=True))
    else:
        found = [(line, pattern.fullmatch(each), each) for line, each in numbered]
        lines = [(line, [match[1], match[3] or ""] if match else [each]) for line, match, each in found]
    for line, (_, *rest) in lines:
        label, *further = rest or [""]
        is_box = len(further) == 4 and not label.isdecimal() and all(re.fullmatch(r"[-\d.]+", cell) for cell in further)
        words = label.split()
        if (any(further) and not is_box) or (words[1:] and (words[0].isdecimal() or words[-1] in ("train", "test"))):
            raise InputError(
                f"{path} has no header row, and line {line} has more than a path and a label. "
                "Add one, such as path,label,domain."
            )
    return ["path", "label"], [(line, dict(zip(("path", "label"), cells, strict=False))) for line, cells in lines]


def _workbook(content: bytes, path: Path, columns: Columns) -> Sheet:
    import openpyxl  # few need it

    try:
        with warnings.catch_warnings(action="ignore"):  # of styles that it does not know
            book = openpyxl.load_workbook(io.BytesIO(content), data_only=True)
    except Exception as error:  # a damaged archive can raise almost anything
        raise InputError(f"Cannot read {path} as a workbook ({error}). Save it again, or as CSV.") from error
    sheets = {}
    for sheet in book.worksheets:
        texts = (["" if value is None else str(value).strip() for value in row] for row in sheet.values)
        lines = [(line, cells) for line, cells in enumerate(texts, 1) if any(cells)]
        if header := _find_header(lines, columns):
            sheets[sheet.title] = _below_header(lines, header.line, path)
    if len(sheets) > 1:
        raise InputError(f"Several sheets of {path} list images: {some(sheets)}. Join them, with a `split` column.")
    if not sheets:
        raise _no_header(path, columns)
    return next(iter(sheets.values()))


def _json(text: str, path: Path) -> Sheet:
    """An object on each line or, in a .json file, a list of them or one object of paths and labels."""

    def parsed(content: str, where: str) -> Any:
        try:  # Numbers stay as written, so 1.10 is not 1.1. A bare NaN is how Python writes a missing value.
            return json.loads(content, parse_int=str, parse_float=str, parse_constant=lambda _: None)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{where} is not one JSON object ({error}). Repair it.") from None

    if path.suffix.lower() != ".json":
        lines = ((line, each) for line, each in enumerate(text.split("\n"), 1) if each.strip())
        records = [(line, parsed(each, f"{path}, line {line}")) for line, each in lines]
    elif exported := records_of_export(whole := parsed(text, str(path))):
        records = list(enumerate(exported, 1))
    elif isinstance(whole, dict):
        if nested := [key for key, value in whole.items() if _as_text(value).startswith(("{", "["))]:
            raise InputError(
                f"{path} has several things inside '{nested[0]}'. Save it as a list of objects, one for each image."
            )
        records = list(enumerate(({"path": key, "label": value} for key, value in whole.items()), 1))
    else:
        records = list(enumerate(whole if isinstance(whole, list) else [whole], 1))
    rows = []
    for line, record in records:
        if not isinstance(record, dict):
            raise InputError(f"{path}, line {line} is not one JSON object. Repair or remove it.")
        rows.append((line, {tidy(key): _as_text(value) for key, value in flat_record(record).items()}))
    return list(dict.fromkeys(key for _, row in rows for key in row)), rows


def _as_text(value: object) -> str:
    if isinstance(value, list) and len(value) < 2:
        return _as_text(value[0]) if value else ""
    if isinstance(value, list | dict | bool):
        return json.dumps(value)
    return "" if value is None else str(value).strip()
