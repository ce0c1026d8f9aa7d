"""A comparison as CSV, Markdown and LaTeX. Users' names stay text in each."""

import math
import re
from collections.abc import Callable, Iterable
from typing import Any

_LATEX = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    **{character: f"{{{character}}}" for character in "[]*`"},
    **{character: f"\\{character}" for character in "&%$#_{}"},
}


def csv(rows: list[dict[str, Any]]) -> str:
    """Numbers keep all their digits here, for programs to read."""
    import pandas as pd

    safe = [{_in_spreadsheet(k): _in_spreadsheet(v) for k, v in row.items()} for row in rows]
    frame = pd.DataFrame(safe, dtype=object)  # so that counts stay whole beside a blank
    return str(frame.to_csv(index=False, lineterminator="\n"))


def markdown(rows: list[dict[str, Any]], notes: list[str]) -> str:
    header, *body = _cells(rows, _in_markdown, " ± ")
    lines = [f"| {' | '.join(line)} |" for line in (header, ["---"] * len(header), *body)]
    return "\n".join(lines) + "\n" + "".join(f"\n{_in_markdown(note)}\n" for note in notes)


def latex(
    rows: list[dict[str, Any]], caption: str, label: str, best: Iterable[tuple[int, str]] = ()
) -> str:
    """`best` has the row and the column of each cell that is set in bold."""
    header, *body = _cells(rows, _in_latex, r" $\pm$ ")
    for row, name in best:
        column = list(rows[0]).index(name)
        body[row][column] = rf"\textbf{{{body[row][column]}}}"
    caption += " The best is in bold." * bool(best)
    header = [name[:1].upper() + name[1:] for name in header]
    alignment = "".join("l" if isinstance(value, str) else "r" for value in rows[0].values())
    lines = [
        r"% Needs \usepackage{booktabs}.",
        r"\begin{table}",
        r"\centering",
        rf"\caption{{{_in_latex(caption)}}}",
        rf"\label{{{label}}}",
        rf"\begin{{tabular}}{{{alignment}}}",
        r"\toprule",
        " & ".join(header) + r" \\",
        r"\midrule",
        *(" & ".join(line) + r" \\" for line in body),
        r"\bottomrule",
        r"\end{tabular}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"


def _cells(
    rows: list[dict[str, Any]], text: Callable[[str], str], plus_minus: str
) -> list[list[str]]:
    """A header and the rows. A pair is a mean and its deviation, and a triple has quartiles."""

    def cell(row: dict[str, Any], column: str) -> str:
        if isinstance(value := row[column], str):
            return text(value)
        if isinstance(value, int):
            return f"{value:,}"
        mean, *spread = value if isinstance(value, tuple) else (value, math.nan)
        if math.isnan(mean):
            return "-"
        style = _style(mean, [r[column][0] for r in rows]) if isinstance(value, tuple) else "g"
        if math.isnan(spread[0]):
            return f"{mean:{style}}"
        if len(spread) == 1:
            return f"{mean:{style}}{plus_minus}{spread[0]:{style}}"
        return f"{mean:{style}} ({spread[0]:{style}} to {spread[1]:{style}})"

    header = [text(column.replace("_", " ")) for column in rows[0]]
    return [header, *([cell(row, column) for column in rows[0]] for row in rows)]


def _style(mean: float, column: list[float]) -> str:
    """The decimals that give a column's largest value four digits, and this one at least three."""
    if not _is_ordinary(mean):
        return ".3e" if abs(mean) < 1e15 else ".1e"  # bytes need their digits, a blow-up does not
    largest = max(abs(other) for other in column if _is_ordinary(other)) or 1
    for_column = 3 - math.floor(math.log10(largest))
    return f".{max(0, for_column, 2 - math.floor(math.log10(abs(mean) or largest)))}f"


def _is_ordinary(value: float) -> bool:
    return value == 0 or 1e-4 < abs(value) < 1e7


def _in_spreadsheet(value: Any) -> Any:
    """Keeps a spreadsheet from running a name as a formula."""
    return f"'{value}" if isinstance(value, str) and re.match(r"\s*[=+\-@]", value) else value


def _in_markdown(text: str) -> str:
    return re.sub(r"[\\`*|<>\[\]&$~]|(?<!\w)_|_(?!\w)", r"\\\g<0>", " ".join(text.split()))


def _in_latex(text: str) -> str:
    return "".join(_LATEX.get(c, c) for c in " ".join(text.split())).replace("--", "-{}-")
