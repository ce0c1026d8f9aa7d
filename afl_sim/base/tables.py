"""Users' CSV files, read so that every fault is reported with its row and column."""

import dataclasses
import os
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NoReturn, Self

import numpy as np

from afl_sim.base import cells, errors, headers

Path = os.PathLike[str] | str

MAX_BYTES = 2_000_000_000
_CELLS_AT_ONCE = 1_500_000
_MISSING_NUMBERS = [case(mark) for mark in cells.MISSING for case in (str.lower, str.upper)]


@dataclasses.dataclass(frozen=True)
class Table:
    """Columns by lower-case name, and each row's number in the file.

    A column holds text or, where `read` was free to convert it, floats with NaN for the missing.
    A first column without a name is called "".
    """

    path: Path
    header: headers.Header
    columns: dict[str, np.ndarray]
    rows: np.ndarray

    def take(self, kept: np.ndarray, columns: Collection[str] | None = None) -> Self:
        """Only those rows."""
        subset = {name: self.columns[name][kept] for name in columns or self.columns}
        return dataclasses.replace(self, columns=subset, rows=self.rows[kept])

    def place(self, index: int, column: str) -> str:
        """A cell's file, row and column, and its text."""
        cell = self.columns[column][index]
        if not isinstance(cell, str):
            position = self.header.names.index(column)
            texts = _read_text(self.path, self.header, [position])[position]
            cell = texts[self.rows[index] - self.header.row - 1]
        return f"{self.path}, row {self.rows[index]}, column {column!r}: {cell!r:.60}"

    def fail(self, index: int, column: str, problem: str) -> NoReturn:
        raise errors.InputError(f"{self.place(index, column)} {problem}.")

    def refuse(self, wrong: np.ndarray, column: str, problem: str) -> None:
        if wrong.any():
            self.fail(int(wrong.argmax()), column, problem)

    def text(self, column: str) -> np.ndarray:
        texts = self.columns[column]
        self.refuse(texts == "", column, "is empty, and every row needs a value")
        return texts

    def parse(self, column: str) -> np.ndarray:
        """The column as floats, with NaN for each cell that is no number."""
        if self.columns[column].dtype != object:
            return self.columns[column]
        distinct, codes = cells.factorize(self.columns[column])
        decimal = "."
        if self.header.decimal == "," or any("," in cell for cell in distinct):
            marks = cells.decimal_marks(distinct) or {self.header.decimal or ""}
            with_comma = np.array(["," in cell for cell in distinct])
            doubtful = with_comma & np.isfinite(cells.to_numbers(distinct, ","))
            if len(marks) > 1:
                self.refuse(doubtful[codes], column, "has a comma, but others a decimal point")
            elif marks == {""}:
                problem = "has a comma that may mark decimals or thousands: use a point, or no mark"
                self.refuse(doubtful[codes], column, problem)
            decimal = "," if marks == {","} else "."
        return cells.to_numbers(distinct, decimal)[codes]

    def numbers(self, column: str, *, infinite: bool = False) -> np.ndarray:
        self.text(column)
        values = self.parse(column)
        wrong = np.isnan(values) if infinite else ~np.isfinite(values)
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
        known = {whole(name): index for name, index in known.items()} | known
        indices = np.array([known.get(c, known.get(whole(c), -1)) for c in self.text("client")])
        problem = f"is not one of the {len(names):,} clients, {names[0]!r} to {names[-1]!r}"
        self.refuse(indices < 0, "client", problem)
        return indices


def whole(name: str) -> str:
    """A table that has been through floats spells the name 3 as 3.0."""
    digits, _, zeros = name.replace(",", ".").partition(".")
    return digits if digits.lstrip("-").isdecimal() and zeros in ("0", "00") else name


def repeats(values: np.ndarray) -> np.ndarray:
    """Whether each value has come before."""
    repeated = np.ones(len(values), bool)
    repeated[np.unique(values, return_index=True)[1]] = False
    return repeated


def require_all(path: Path, clients: np.ndarray, names: Sequence[str], hint: str = "") -> None:
    missing = np.setdiff1d(np.arange(len(names)), clients)
    if len(missing):
        raise errors.InputError(f"{path}: no row for client {names[missing[0]]!r}.{hint}")


def read(
    path: Path,
    required: Sequence[str],
    *,
    text: Collection[str] | None = None,
    floats: Any = np.float32,
) -> Table:
    """Reads a table with a header that names all of `required`.

    Args:
        text: the columns to keep as text, which by default is all. Any other that holds only
            numbers and missing values is converted to `floats`, in a fraction of the time.
    """
    with errors.reading(path, "a UTF-8 CSV"):
        if os.path.getsize(path) > MAX_BYTES:
            raise errors.InputError(f"{path}: a CSV may have at most {MAX_BYTES:,} bytes.")
        header = headers.find(path, required)
        as_text = {i for i, name in enumerate(header.names) if text is None or name in text}
        found = _read_columns(path, header, as_text, floats)
    filled = np.zeros(len(found[0]) if found else 0, bool)
    for column in found.values():
        filled |= _is_filled(column)
    if not filled.any():
        raise errors.InputError(f"{path}: needs a header and at least one row below it.")
    rows, columns = np.flatnonzero(filled) + header.row + 1, dict[str, np.ndarray]()
    for position, name in enumerate(header.names):
        column = found.pop(position)
        column = column if filled.all() else column[filled]
        if not name and not _is_filled(column).any():
            continue
        if not name and columns and not any(header.names[:position]):
            name = f"unnamed: {position}"  # a further level of a saved index
        elif not name and columns:
            raise errors.InputError(
                f"{path}, row {rows[_is_filled(column).argmax()]}: has a value in column "
                f"{position + 1}, which has no name. Does a cell hold {header.separator!r} "
                "without quotes?"
            )
        if name in columns:
            raise errors.InputError(f"{path}: more than one column is named {name!r}.")
        columns[name] = column
    return Table(path, header, columns, rows)


def _is_filled(column: np.ndarray) -> np.ndarray:
    return column != "" if column.dtype == object else ~np.isnan(column)


def _read_columns(
    path: Path, header: headers.Header, as_text: set[int], floats: Any
) -> dict[int, np.ndarray]:
    others = set(range(len(header.names))) - as_text
    options = {
        "dtype": dict.fromkeys(as_text, object),
        "na_values": dict.fromkeys(others, (*_MISSING_NUMBERS, "NaN")),
        "decimal": header.decimal or ".",
    }
    pieces: dict[int, list[np.ndarray]] = {position: [] for position in as_text | others}
    for chunk in _chunks(path, header, **options):
        for position in list(pieces):
            column = chunk[position].to_numpy()
            if position in as_text:
                pieces[position].append(column)
            elif column.dtype.kind in "biuf":
                with np.errstate(over="ignore"):
                    pieces[position].append(column.astype(floats))
            else:
                del pieces[position]
    wordy = sorted(others - pieces.keys())
    found = {position: _joined(pieces.pop(position)) for position in list(pieces)}
    found |= {position: _stripped(found[position]) for position in as_text}
    return found | (_read_text(path, header, wordy) if wordy else {})


def _read_text(path: Path, header: headers.Header, positions: list[int]) -> dict[int, np.ndarray]:
    pieces: dict[int, list[np.ndarray]] = {position: [] for position in positions}
    for chunk in _chunks(path, header, dtype=dict.fromkeys(positions, object)):
        for position in positions:
            pieces[position].append(chunk[position].to_numpy())
    return {position: _stripped(_joined(own)) for position, own in pieces.items()}


def _chunks(path: Path, header: headers.Header, **options: Any) -> Iterator[Any]:
    import pandas as pd

    with open(path, encoding="utf-8-sig", newline="") as file:
        for _ in range(header.row - 1):  # pandas would look for quotes in a title
            file.readline()
        yield from pd.read_csv(
            file,
            sep=header.separator,
            skiprows=1,
            header=None,
            names=range(len(header.names)),
            skipinitialspace=True,
            skip_blank_lines=False,
            keep_default_na=False,
            low_memory=False,
            chunksize=max(100, _CELLS_AT_ONCE // len(header.names)),
            **options,
        )


def _joined(pieces: list[np.ndarray]) -> np.ndarray:
    return np.concatenate(pieces) if pieces else np.empty(0)


def _stripped(column: np.ndarray) -> np.ndarray:
    distinct, codes = cells.factorize(column)
    return np.array([*(cell.rstrip("\0").strip() for cell in distinct), ""], object)[codes]
