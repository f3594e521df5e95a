"""Tables as plain text."""

from rich.cells import cell_len

Grid = list[list[str]]


def aligned(grid: Grid) -> Grid:
    widths = [max(map(cell_len, column)) for column in zip(*grid, strict=True)]
    return [[text + " " * (width - cell_len(text)) for text, width in zip(row, widths, strict=True)] for row in grid]


def as_lines(grid: Grid) -> str:
    return "\n".join("  ".join(row).rstrip() for row in aligned(grid))
