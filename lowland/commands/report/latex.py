"""A report's tables and curves in LaTeX, with names as papers print them."""

import re
from pathlib import Path

from lowland.commands.report.metrics import PERCENTAGES
from lowland.run.catalog import BUILT_IN_PARTS
from lowland.utils.formatting import Grid, aligned, for_latex

MIXED_CASE = """FixMatch FlexMatch FreeMatch SoftMatch Pseudo-Label Mean-Teacher MixMatch ReMixMatch AdaMatch SimMatch
FineSSL SimCLR GroupDRO VREx Mixup AND-mask Fishr SelfReg LogitAdjust DebiasPL FisherSAM LookSAM FlatMatch WiSE-FT"""
HEADINGS = {name: name.upper() for name in BUILT_IN_PARTS} | {"pflops": "PFLOPs"}
HEADINGS |= {name.replace("-", "").lower(): name for name in MIXED_CASE.split()}
HEADINGS |= {name: name.replace("_", " ") for name in (*PERCENTAGES, "art_painting")}
SYMBOLS = {"±": r"$\pm$", "†": r"$^\dagger$", "‡": r"$^\ddagger$", "p \\textless{} ": "$p <$ "}
WRAPPED, LONGEST_UNWRAPPED = ("settings", "drawn"), 40
PARAGRAPH = r"\parbox[t]{7cm}{\raggedright %s\strut}"
MOST_ROWS = 40  # that fit on a page


def heading_of(name: str) -> str:
    return "+".join(HEADINGS.get(part, part) for part in name.split("+"))


def table_of(caption: str, grid: Grid, notes: list[str]) -> str:
    """Writes a table for the booktabs package, or several if it is long. The grid's cells are escaped already.

    Where graphicx is loaded, a table that is too wide shrinks to the line.
    """
    kinds = "".join("l" if heading in ("method", *WRAPPED) else "c" for heading in grid[0])
    wraps = [each[0] in WRAPPED and max(map(len, each)) > LONGEST_UNWRAPPED for each in zip(*grid, strict=True)]
    grid = [[PARAGRAPH % text if wrap else text for text, wrap in zip(row, wraps, strict=True)] for row in grid]
    head, *body = (" & ".join(row) + r" \\" for row in aligned([list(map(_with_symbols, row)) for row in grid]))
    if theirs := sum(row[0].endswith("(published)") for row in grid):
        body[-theirs] = "\\midrule\n" + body[-theirs]
    caption, rows = _with_symbols(for_latex(" ".join([caption, *notes]))), MOST_ROWS // (3 if any(wraps) else 1)
    tables = []
    for start in range(0, len(body), rows):
        lines = [r"\begin{table}", r"\centering", rf"\caption{{{'Continued.' if start else caption}}}\smallskip"]
        lines += [
            r"\providecommand{\resizebox}[3]{#3}",
            r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        ]
        lines += [rf"\begin{{tabular}}{{{kinds}}}", r"\toprule", head, r"\midrule", *body[start : start + rows]]
        tables.append("\n".join([*lines, r"\bottomrule", r"\end{tabular}}", r"\end{table}"]))
    return "\n\n".join(tables)


def figure_of(curves: Path) -> str:
    picture = rf"\includegraphics[width=\linewidth,height=0.8\textheight,keepaspectratio]{{\detokenize{{{curves}}}}}"
    caption = r"\caption{Learning curves, as means over the seeds. A band is one standard error.}"
    return "\n".join([r"\begin{figure}", r"\centering", picture, caption, r"\end{figure}"])


def document_of(blocks: list[str]) -> str:
    start = "\n".join([r"\documentclass{article}", r"\usepackage{booktabs,graphicx}"])
    return "\n\n".join([start, r"\begin{document}", *blocks, r"\end{document}"])


def _with_symbols(text: str) -> str:
    for plain, symbol in SYMBOLS.items():
        text = text.replace(plain, symbol)
    return re.sub(r"^-(?=\d)", "$-$", text)
