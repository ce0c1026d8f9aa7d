"""A dataset from a CSV: a row for each example."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from afl_sim.base import cells, errors, headers, tables
from afl_sim.base.seeding import Stream
from afl_sim.base.tables import Table
from afl_sim.data import features
from afl_sim.data.dataset import (
    Dataset,
    Notes,
    check_size,
    encode,
    from_arrays,
    naming,
    with_test_clients,
)

Names = str | Sequence[str]  # of columns; in one string, separated by commas

_SAVED_INDEX = re.compile(r"(unnamed: \d+(\.\d+)?)?")
_GAP = "is a missing value. Set data.missing to mean or drop, or fill it in"


@dataclasses.dataclass(frozen=True)
class Options:
    """The arguments of `read`, and the type of the features."""

    label_column: Names
    client_column: str
    split_column: str
    test_fraction: float
    numeric_labels: bool
    seed: int
    ignore_columns: Names | None
    missing: str | None
    version: int
    floats: Any


def read_csv(path: tables.Path, options: Options) -> Dataset:
    client, split = (name.strip().lower() for name in (options.client_column, options.split_column))
    labels, notes = _names(path, options.label_column), Notes()
    required = sorted({*labels} | ({client, split} - {"client", "split"}))
    # pandas may round a number's last bit otherwise than the first reader did.
    text = {*labels, client, split} if options.version > 1 else None
    table = tables.read(path, required, text=text, floats=options.floats)
    if cell := table.header.doubtful:
        notes.warn(f"The point in {cell!r} was taken for a decimal point, not a mark of thousands.")
    table = _without_ignored(table, options, notes)
    sources = [name for name in table.columns if name not in (*labels, client, split)]
    if not sources:
        raise errors.InputError(f"{path}: has no feature columns.")
    if options.missing:
        table = _without_gaps(table, labels, sources * (options.missing == "drop"), client, notes)
    y, class_names = _labels(table, labels, options.numeric_labels, notes)
    test, clients = _split(table, client, split, options)
    if clients is not None:
        _warn_of_marks(table.take(~test, [client]), client, "the name of a client", notes)
    columns: list[tuple[str, np.ndarray]] = []
    for column in sources:
        own = features.convert(table, column, notes)
        if (gaps := np.isnan(next(iter(own.values())))).any():
            if not options.missing:
                table.refuse(gaps, column, _GAP)
            own = features.fill(table, column, own, ~test)
            notes.add(f"{gaps.sum():,} missing values of {column!r} became the training mean.")
        columns += own.items()
    columns.sort(key=lambda item: features.order(item[0]))
    check_size(path, 8 * len(y) * len(columns))
    x_train, x_test = (_matrix(columns, rows, options.floats) for rows in (~test, test))
    with naming(path):
        dataset = from_arrays(x_train, y[~test], x_test, y[test], clients, floats=options.floats)
    if clients is not None:
        dataset = with_test_clients(dataset, _owners(table, client, options)[test], notes)
    return dataclasses.replace(
        dataset,
        class_names=class_names or dataset.class_names,
        feature_names=[name for name, _ in columns],
        notes=notes.lines,
    )


def _names(path: tables.Path, given: Names | None) -> list[str]:
    if isinstance(given, str) and "," in given:
        try:
            headers.find(path, [given.strip().lower()])  # one name may have a comma in it
        except errors.InputError:
            given = given.split(",")
    return [name.strip().lower() for name in ([given] if isinstance(given, str) else given or [])]


def _without_ignored(table: Table, options: Options, notes: Notes) -> Table:
    ignored = _names(table.path, options.ignore_columns)
    for name in ignored:
        if name not in table.columns or name in _names(table.path, options.label_column):
            hint = errors.suggestion(name, set(table.columns) - {name})
            problem = f"names {name!r}, but {table.path} has no such feature.{hint}"
            raise errors.ArgumentError("ignore_columns", problem)
        notes.add(f"The column {name!r} was left out.")
    for name in filter(_SAVED_INDEX.fullmatch, table.columns) if options.version > 1 else ():
        ignored.append(name)
        which = f"The column {name!r}" if name else "The first column, which has no name,"
        notes.add(f"{which} was left out as a saved index.")
    kept = {name: column for name, column in table.columns.items() if name not in ignored}
    return dataclasses.replace(table, columns=kept)


def _without_gaps(
    table: Table, labels: list[str], sources: list[str], client: str, notes: Notes
) -> Table:
    """Leaves out the rows that lack a label, or a value in one of `sources`."""
    gaps = np.zeros(len(table.rows), bool)
    for column in labels:
        marks = cells.MISSING_NUMBER if _is_numeric(table, column) else cells.MISSING
        gaps |= cells.is_among(table.columns[column], marks)
        if gaps.all():
            raise errors.InputError(f"{table.path}: no row has a label in the column {column!r}.")
    for column in sources:
        gaps |= np.isnan(next(iter(features.convert(table, column, Notes(quiet=True)).values())))
    if gaps.all():
        raise errors.InputError(
            f"{table.path}: every row has a missing value. Use data.missing=mean, or name the "
            "emptiest columns in data.ignore_columns."
        )
    if gaps.any():
        what = "missing values" if sources else "a missing label"
        notes.add(f"{gaps.sum():,} of {len(gaps):,} rows were left out for {what}.")
    if client in table.columns:
        owners = table.columns[client]
        if lost := sorted(set(owners) - set(owners[~gaps]) - {""}):
            notes.warn(f"No row is left of the clients {', '.join(lost):.200}.")
    return table.take(~gaps)


def _labels(
    table: Table, columns: list[str], numeric: bool, notes: Notes
) -> tuple[np.ndarray, list[str] | None]:
    for column in columns:
        table.refuse(table.columns[column] == "", column, _GAP)
    if len(columns) > 1:
        return np.stack([_label_numbers(table, column) for column in columns], axis=1), None
    (column,) = columns
    if _is_numeric(table, column):
        values = _label_numbers(table, column)
        return (values, None) if numeric or (values % 1).any() else encode(values)
    advice = "a class. If it marks a missing label, set data.missing to leave such rows out"
    _warn_of_marks(table, column, advice, notes)
    return encode(_spellings(table, column))


def _is_numeric(table: Table, column: str) -> bool:
    """A few words among numbers are slips, not classes."""
    truths = cells.is_among(table.columns[column], ("true", "false"))
    numbers = np.isfinite(table.parse(column)) & ~truths
    return bool(2 * numbers.sum() > (~features.is_missing_number(table, column)).sum())


def _warn_of_marks(table: Table, column: str, meaning: str, notes: Notes) -> None:
    if (gaps := cells.is_among(table.columns[column], filter(None, cells.MISSING))).any():
        notes.warn(f"{table.place(int(gaps.argmax()), column)} is taken for {meaning}.")


def _label_numbers(table: Table, column: str) -> np.ndarray:
    table.refuse(features.is_missing_number(table, column), column, _GAP)
    return table.numbers(column)


def _spellings(table: Table, column: str) -> np.ndarray:
    texts = table.text(column)
    spellings: dict[str, str] = {}
    for cell in cells.factorize(texts)[0]:
        if (first := spellings.setdefault(cell.lower(), cell)) != cell:
            problem = f"differs from {first!r} only in letter case: use one"
            table.refuse(texts == cell, column, problem)
    return texts


def _split(
    table: Table, client: str, split: str, options: Options
) -> tuple[np.ndarray, np.ndarray | None]:
    """Which rows are for testing, and the other rows' clients."""
    count, clients = len(table.rows), None
    if split in table.columns:
        test = table.choice(split, ["train", "test"]) == 1
    else:
        held_out = max(1, round(options.test_fraction * count))
        test = Stream.SPLIT.rng(options.seed).permutation(count) < held_out
    if test.all() or not test.any():
        raise errors.InputError(f"{table.path}: needs at least one train row and one test row.")
    if client in table.columns:
        owners = {client: _owners(table, client, options)}
        table = dataclasses.replace(table, columns=table.columns | owners)
        if split not in table.columns:
            # Holding out all of a client's rows would silently shrink the population.
            codes = cells.factorize(table.text(client))[1]
            first = np.unique(codes, return_index=True)[1]
            test[first[np.bincount(codes, ~test) == 0]] = False
        clients = _spellings(table.take(~test, [client]), client)
    return test, clients


def _owners(table: Table, client: str, options: Options) -> np.ndarray:
    distinct, codes = cells.factorize(table.columns[client])
    names = [tables.whole(name) if options.version > 1 else name for name in distinct]
    return np.array(names, object)[codes]


def _matrix(columns: list[tuple[str, np.ndarray]], rows: np.ndarray, floats: Any) -> np.ndarray:
    indices = np.flatnonzero(rows)
    x = np.empty((len(indices), len(columns)), floats)
    for first in range(0, len(x), 4096):  # a block that stays in the cache
        block = indices[first : first + 4096]
        x[first : first + 4096] = np.array([values[block] for _, values in columns]).T
    return x
