"""From a table's columns to numeric features, with a note of every choice that was made."""

import re

import numpy as np

from afl_sim.base import cells, errors
from afl_sim.base.tables import Table
from afl_sim.data.dataset import Notes

MAX_CATEGORIES = 100
_IGNORE = "data.ignore_columns"
_LIKE_AN_ID = re.compile(r"(^|[\W_])((patient|subject|user|record|row|case)?id|index|key)$")

Features = dict[str, np.ndarray]  # by name, with NaN where a value is missing


def convert(table: Table, column: str, notes: Notes) -> Features:
    """One feature for numbers or truth values, and one for each value of a category."""
    values = table.parse(column)
    if table.columns[column].dtype == object:
        unread = np.isnan(values) & ~is_missing_number(table, column)
        if unread.any() and not np.isfinite(values).any():
            return _one_hot(table, column, notes)
        problem = "is not a number, unlike others in its column. Correct it or, for a category, "
        table.refuse(unread, column, problem + "write every value as a word")
        if example := next((cell for cell in table.columns[column] if "," in cell), None):
            number = values[np.flatnonzero(table.columns[column] == example)[0]]
            notes.add(f"In the column {column!r}, {example!r} was read as the number {number:g}.")
    table.refuse(np.abs(values) > np.finfo(np.float32).max, column, "is an infinite or huge value")
    least, largest = np.fmin.reduce(values), np.fmax.reduce(values)
    if largest > 2**24 and largest - least < largest / 2**14:
        notes.warn(
            f"The values of {column!r} differ too little for 32-bit floats to tell them apart. If "
            "they are dates or times, subtract the earliest."
        )
    if _is_identifier(column, values):
        notes.warn(
            f"The column {column!r} looks like an identifier, but is used as a feature. To leave "
            f"it out, name it in {_IGNORE}."
        )
    return {column: values}


def is_missing_number(table: Table, column: str) -> np.ndarray:
    return cells.is_among(table.columns[column], cells.MISSING_NUMBER)


def fill(table: Table, column: str, features: Features, training: np.ndarray) -> Features:
    """Puts the training rows' mean in place of missing values."""
    gaps = np.isnan(next(iter(features.values())))
    if not (known := training & ~gaps).any():
        raise errors.InputError(
            f"{table.path}: the column {column!r} has no value in any training row. Name it in "
            f"{_IGNORE}."
        )
    return {name: np.where(gaps, x[known].mean(dtype=float), x) for name, x in features.items()}


def order(name: str) -> tuple[str, int, str]:
    """Features go in the order of their names (x2 before x10), whatever order the file has."""
    return name.rstrip("0123456789"), len(name), name


def _one_hot(table: Table, column: str, notes: Notes) -> Features:
    distinct, codes = cells.factorize(table.columns[column])
    spelled = np.array([cell.lower() for cell in distinct], object)
    names = sorted(set(spelled) - set(cells.MISSING))
    if len(names) > min(MAX_CATEGORIES, max(10, len(codes) // 2)):
        raise errors.InputError(
            f"{table.path}: the column {column!r} holds {len(names):,} different texts, such as "
            f"{distinct[0]!r:.40}, in {len(codes):,} rows. That is too many for a category: make "
            f"numbers of them, or name the column in {_IGNORE}."
        )
    gaps = np.where(cells.is_among(spelled, cells.MISSING), np.nan, 0).astype(np.float32)
    features = {f"{column}_{name}": ((spelled == name) + gaps)[codes] for name in names}
    notes.add(f"The column {column!r} became the one-hot features {', '.join(features)}.")
    return features


def _is_identifier(column: str, values: np.ndarray) -> bool:
    if (values[:100] % 1 != 0).any() or len(values) < 3:
        return False
    distinct = len(np.unique(values))
    if _LIKE_AN_ID.search(column):
        return distinct > 2
    return distinct == len(values) >= 20 and not (values % 1).any()
