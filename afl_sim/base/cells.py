"""What the text in a table's cell means: a number, however it is spelled, or a missing value."""

import re
import unicodedata
from collections.abc import Iterable

import numpy as np

MISSING = ("", "na", "n/a", "nan", "null", "?", "#n/a", "<na>")
MISSING_NUMBER = (*MISSING, "none", "-", ".")  # which may be real values in a column of words

_GROUPED = {
    ".": re.compile(r"[-+]?[1-9]\d{0,2}([,'\u2019 ]\d{3})+(\.\d*)?"),
    ",": re.compile(r"[-+]?[1-9]\d{0,2}([.'\u2019 ]\d{3})+(,\d*)?"),
}
_TRUTH = {"true": 1.0, "false": 0.0}


def to_numbers(cells: Iterable[str], decimal: str) -> np.ndarray:
    """Floats, rounded correctly so that exported times replay exactly. Words become NaN."""
    return np.array([_to_number(cell, decimal) for cell in cells], float)


def _to_number(cell: str, decimal: str) -> float:
    cell = unicodedata.normalize("NFKC", cell).replace("\u2212", "-")
    other = "," if decimal == "." else "."
    if _GROUPED[decimal].fullmatch(cell):
        cell = re.sub(rf"[^-+\d{decimal}]", "", cell)
    try:
        return np.nan if other in cell or "_" in cell else float(cell.replace(",", "."))
    except ValueError:
        return _TRUTH.get(cell.lower(), np.nan)


def decimal_marks(cells: Iterable[str]) -> set[str]:
    """The decimal marks that some cell needs. `1,5` needs a comma, but `1,500` needs none."""
    marked = [cell for cell in cells if "," in cell or "." in cell]
    point, comma = (np.isfinite(to_numbers(marked, mark)) for mark in ".,")
    return {mark for mark, only in ((".", point & ~comma), (",", comma & ~point)) if only.any()}


def is_among(cells: np.ndarray, words: Iterable[str]) -> np.ndarray:
    """Whatever their letter case."""
    distinct, codes = factorize(cells)
    known = set(words)
    return np.array([cell.lower() in known for cell in distinct], bool)[codes]


def factorize(cells: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct cells, and each cell's place among them. That spares work on repeats."""
    import pandas as pd

    codes, distinct = pd.factorize(cells)
    return np.asarray(distinct, object), codes


def may_be_thousands(cell: str) -> bool:
    """As `1.200` may be, where nothing shows which the decimal mark is."""
    return "." in cell and bool(_GROUPED[","].fullmatch(cell))
