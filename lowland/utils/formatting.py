"""Tables as plain text, and escaping that keeps users' names as text in the formats that we write."""

import csv
import io
import os
import re
from collections.abc import Iterable

from rich.cells import cell_len

Grid = list[list[str]]
LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "[": "{[}", "]": "{]}"}
LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"} | {c: f"\\{c}" for c in "&%$#_{}"}


def for_csv(text: str) -> str:
    """A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first."""
    is_number = re.fullmatch(r"[-+]?\d+(\.\d+)?%?", text)
    return f"'{text}" if text.startswith(("=", "+", "-", "@", "\t", "\r")) and not is_number else text


def path_for_csv(path: str) -> str:
    """`./` keeps a spreadsheet from running the name, and unlike an apostrophe it keeps the path usable."""
    return path if for_csv(path) == path else f".{os.sep}{path}"


def csv_row(cells: Iterable[object]) -> str:
    """Returns a row without its line end. A cell with either kind of line break is quoted."""
    text = io.StringIO()
    csv.writer(text, lineterminator="\r\n").writerow(cells)
    return text.getvalue().removesuffix("\r\n")


def for_latex(text: str) -> str:
    return "".join(LATEX.get(letter, letter) for letter in " ".join(text.split()))


def for_markdown(text: str) -> str:
    """An underscore inside a word needs no escape."""
    return re.sub(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))


def aligned(grid: Grid) -> Grid:
    widths = [max(map(cell_len, column)) for column in zip(*grid, strict=True)]
    return [[text + " " * (width - cell_len(text)) for text, width in zip(row, widths, strict=True)] for row in grid]


def as_lines(grid: Grid) -> str:
    return "\n".join("  ".join(row).rstrip() for row in aligned(grid))
