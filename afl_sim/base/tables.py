"""Users' CSV files, read so that every fault is reported with its row and column."""

import dataclasses
import io
import os
import pathlib
from collections.abc import Sequence
from typing import NoReturn

import numpy as np

from afl_sim.base import errors

Path = os.PathLike[str] | str

MAX_BYTES = 200_000_000


@dataclasses.dataclass(frozen=True)
class Table:
    """Columns of text cells by lower-case name, and each row's number in the file."""

    path: Path
    columns: dict[str, np.ndarray]
    rows: np.ndarray

    def fail(self, index: int, column: str, problem: str) -> NoReturn:
        where = f"{self.path}, row {self.rows[index]}, column {column!r}"
        raise errors.InputError(f"{where}: {self.columns[column][index]!r:.60} {problem}.")

    def refuse(self, wrong: np.ndarray, column: str, problem: str) -> None:
        if wrong.any():
            self.fail(int(wrong.argmax()), column, problem)

    def text(self, column: str) -> np.ndarray:
        cells = self.columns[column]
        self.refuse(cells == "", column, "is empty, and every row needs a value")
        return cells

    def numbers(self, column: str, *, infinite: bool = False) -> np.ndarray:
        cells = self.text(column)
        values = to_numbers(cells)
        wrong = np.isnan(values) if infinite else ~np.isfinite(values)
        if wrong.any() and "," in cells[wrong.argmax()]:
            self.refuse(wrong, column, "has a comma: use a decimal point and no thousands mark")
        self.refuse(wrong, column, "is not a finite number")
        return values

    def choice(self, column: str, names: Sequence[str]) -> np.ndarray:
        """Each cell's index in `names`, whatever its letter case."""
        known = {name: index for index, name in enumerate(names)}
        indices = np.array([known.get(cell.lower(), -1) for cell in self.text(column)])
        self.refuse(indices < 0, column, f"must be one of {', '.join(names)}")
        return indices

    def clients(self, names: Sequence[str]) -> np.ndarray:
        """The `client` column as indices into `names`."""
        known = {name: index for index, name in enumerate(names)}
        # A table that has been through floats spells client 3 as 3.0.
        cells = (cell if cell in known else cell.removesuffix(".0") for cell in self.text("client"))
        indices = np.array([known.get(cell, -1) for cell in cells])
        problem = f"is not one of the {len(names):,} clients, {names[0]!r} to {names[-1]!r}"
        self.refuse(indices < 0, "client", problem)
        return indices


def read(path: Path, required: Sequence[str]) -> Table:
    """Reads a table whose first row names its columns, among them all of `required`."""
    import pandas as pd

    with errors.reading(path, "a UTF-8 CSV (with decimal points, and no title above its header)"):
        if os.path.getsize(path) > MAX_BYTES:
            raise errors.InputError(f"{path}: a CSV may have at most {MAX_BYTES:,} bytes.")
        text = pathlib.Path(path).read_text(encoding="utf-8-sig")
        # pandas takes the separator from the first line, so that must not be blank.
        blank = text[: len(text) - len(text.lstrip())].count("\n")
        frame = pd.read_csv(
            io.StringIO(text),
            sep=None,
            engine="python",
            header=None,
            dtype=str,
            keep_default_na=False,
            skiprows=blank,
            skip_blank_lines=False,
        )
        cells = np.vectorize(str.strip, otypes=[object])(frame.fillna("").to_numpy(object))
    filled = cells != ""
    rows = np.flatnonzero(filled.any(axis=1))
    if len(rows) < 2:
        raise errors.InputError(f"{path}: needs a header and at least one row below it.")
    cells = cells[np.ix_(rows, filled.any(axis=0))]
    rows += blank + 1
    header = [cell.lower() for cell in cells[0]]
    for name in required:
        if name not in header:
            raise errors.InputError(
                f"{path}: no column {name!r} in row {rows[0]}, which must be the header and "
                f"has {', '.join(header)!r:.120}."
            )
    columns = dict(zip(header, cells[1:].T, strict=True))
    if len(columns) < len(header):
        twice = next(name for name in header if header.count(name) > 1)
        raise errors.InputError(f"{path}: more than one column is named {twice!r}.")
    return Table(path, columns, rows[1:])


def to_numbers(cells: np.ndarray) -> np.ndarray:
    """Cells as floats, rounded correctly so that exported times replay exactly; NaN for text."""
    return np.fromiter(map(_to_number, cells), float, len(cells))


def _to_number(cell: str) -> float:
    try:
        return float(cell)
    except ValueError:
        return np.nan
