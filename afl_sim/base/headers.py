"""Where a CSV's table starts, and how its cells are separated."""

import contextlib
import csv
import dataclasses
import itertools
import os
from collections.abc import Sequence

from afl_sim.base import cells, errors

Path = os.PathLike[str] | str

_SEPARATORS = ",;\t|: "
_HEADER_ROWS, _SAMPLE_ROWS, _SAMPLE_CELLS = 100, 200, 1500


@dataclasses.dataclass(frozen=True)
class Header:
    """The row of a table that names its columns.

    Attributes:
        row: its number in the file, from 1.
        names: in lower case, and empty for a column that has none.
        decimal: the decimal mark, if the first rows show which it is.
        doubtful: one of their cells whose point may mark thousands.
    """

    separator: str
    row: int
    names: list[str]
    decimal: str | None
    doubtful: str | None


def find(path: Path, required: Sequence[str]) -> Header:
    """The header is the first row with all the `required` names, so a title may stand above it."""
    with errors.reading(path, "a UTF-8 CSV"), open(path, encoding="utf-8-sig", newline="") as file:
        lines = list(itertools.islice(file, _HEADER_ROWS + _SAMPLE_ROWS))
        best: tuple[tuple[int, int], int, list[str]] = (0, 0), 0, []
        for index, line in enumerate(lines[:_HEADER_ROWS]):
            for separator in sorted(_SEPARATORS, key=lambda s: (s in ": ", -line.count(s))):
                rows = _split(lines[index:], separator, 1) if separator in line else [[]]
                names = [name.lower() for name in rows[0]]
                found = len(set(required).intersection(names))
                if found == len(required) and (
                    separator not in ": " or _fits(lines, index, separator)
                ):
                    rows = _split(lines[index:], separator, _SAMPLE_ROWS)
                    return _describe(separator, index + 1, names, rows[1:])
                if separator not in ": " and (found, len(names)) > best[0]:
                    best = (found, len(names)), index, names
    for index, line in enumerate(lines[:_HEADER_ROWS]):
        if [line.strip().strip('"').lower()] == list(required):  # a table of one column
            return _describe(",", index + 1, list(required), [])
    if not any(map(str.strip, lines)):
        raise errors.InputError(f"{path}: is empty.")
    _, index, names = best
    absent = next(name for name in required if name not in names)
    raise errors.InputError(
        f"{path}: no column {absent!r} in the header. Row {index + 1} has "
        f"{', '.join(names) or 'no separator'!r:.120}.{errors.suggestion(absent, names)}"
    )


def _split(lines: list[str], separator: str, count: int) -> list[list[str]]:
    rows, reader = [], csv.reader(lines, delimiter=separator, skipinitialspace=True)
    with contextlib.suppress(csv.Error):  # a long text ends the sample, and pandas will read it
        for row in itertools.islice(reader, count):
            rows.append([cell.strip() for cell in row])
    return rows or [[]]


def _fits(lines: list[str], index: int, separator: str) -> bool:
    """A title has spaces too, but not as many as each of the rows below it."""
    header, *below = (len(row) for row in _split(lines[index:], separator, 5) if row)
    return set(below) <= {header} or set(below) == {header + 1}  # the latter with R's row names


def _describe(separator: str, row: int, names: list[str], rows: list[list[str]]) -> Header:
    rows = [row for row in rows if any(row)]
    if rows and all(len(row) == len(names) + 1 for row in rows) and _has_row_names(rows):
        names = ["", *names]  # R's write.table gives that column no place in the header
    # Rows may end in separators. One more column shows any row that is longer still.
    width = max(map(len, [names, *rows])) + 1
    sample = list(itertools.islice(itertools.chain.from_iterable(rows), _SAMPLE_CELLS))
    # Between commas, a quoted `1,2` may be a list, and so says nothing about other columns.
    marks = cells.decimal_marks(sample) - {separator}
    open_question = separator == ";" and not marks
    doubtful = next(filter(cells.may_be_thousands, sample), None) if open_question else None
    decimal = marks.pop() if len(marks) == 1 else None
    return Header(separator, row, names + [""] * (width - len(names)), decimal, doubtful)


def _has_row_names(rows: list[list[str]]) -> bool:
    first = [row[0] for row in rows]
    distinct = len(set(first)) == len(first) > 1
    counted = all(map(str.isdecimal, first)) and first == sorted(first, key=int)
    return distinct and any(row[-1] for row in rows) and (counted or not first[0][-1:].isdigit())
