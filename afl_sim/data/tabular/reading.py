"""A table's files as one DataFrame, with the rows and columns that count."""

import contextlib
import dataclasses
import pathlib
import re
import warnings
from typing import Any

import numpy as np
import pandas as pd

from afl_sim.base import cells, errors, tables
from afl_sim.data import folders, splits
from afl_sim.data.dataset import Notes
from afl_sim.data.options import Options, column_names
from afl_sim.data.tabular import encoding, labels

_SAVED_INDEX = re.compile(r"unnamed: \d+(\.\d+| \(\d+\))?")


def read(source: Any, options: Options, required: list[str], labels: list[str]) -> pd.DataFrame:
    """`source` is a file, a folder or a DataFrame. A folder may give the split and the clients."""
    files: folders.Files = {}
    if not isinstance(source, pd.DataFrame):
        source = pathlib.Path(source).expanduser()
        files = folders.survey(source)[1] if source.is_dir() else {}
    roles = options.client_column, options.split_column, options.text_column, options.prompt_column
    names, is_text = column_names(options.column_names), bool(options.text_column)
    wanted, as_text = {*required, *labels}, {*filter(None, [*roles, *labels])}
    request = tables.Request(wanted, as_text, is_text, names, options.encoding, options.sheet)
    table = tables.read(list(files) or source, required, request)
    file = table.index.get_level_values(0)
    if any(files.values()):
        _add(table, options.split_column, file.map({str(k): split for k, split in files.items()}))
    owners = {str(path): name for path, name in folders.clients_in_names(files).items()}
    are_named = len(set(owners.values())) > 1 and all(owners.values())
    if are_named and options.client_column not in table:
        _add(table, options.client_column, file.map(owners))
        notes, table.attrs["has_named_files"] = table.attrs.get("notes", []), True
        table.attrs["notes"] = [*notes, "Each file holds the client that it is named for."]
    return table


def _add(table: pd.DataFrame, name: str, values: Any) -> None:
    with warnings.catch_warnings(action="ignore", category=pd.errors.PerformanceWarning):
        table[name] = values


def read_new(source: Any, options: Options, required: list[str], labels: list[str]) -> pd.DataFrame:
    """Rows to predict. In a file without a header, they may lack their labels' columns."""
    with contextlib.suppress(errors.InputError):
        if options.sheet is not None:  # which the new workbook need not have
            return read(source, dataclasses.replace(options, sheet=None), required, [])
    with contextlib.suppress(errors.InputError):
        if options.column_names:
            names = [name for name in column_names(options.column_names) if name not in labels]
            return read(source, dataclasses.replace(options, column_names=names), required, [])
    return read(source, options, required, [])


def with_test_rows(
    table: pd.DataFrame, options: Options, label: str | None, notes: Notes
) -> tuple[pd.DataFrame, np.ndarray | None]:
    """Which rows the table itself gives for testing. Without any, those for validation serve."""
    if options.split_column not in table:
        return table, None
    places = cells.choice(table[options.split_column], list(splits.WORDS))
    split = np.array(list(splits.WORDS.values()))[places]
    if label and (is_test := split == splits.TEST).any():  # as benchmarks hide them
        names = cells.names(table[label])
        marks = cells.MISSING if "-1" in names[split == splits.TRAIN] else (*cells.MISSING, "-1")
        if cells.is_among(names[is_test], marks).all():
            notes.add(f"The {is_test.sum():,} test rows have no labels, and were left out.")
            table, split = table[~is_test], split[~is_test]
    used, test = splits.as_given(split, "rows", notes)
    return table if used.all() else table[used], test


def require_clients(table: pd.DataFrame, rows: np.ndarray, options: Options) -> None:
    """In those rows. NA may be a site's name, which a file's name or `keep_columns` then says."""
    name, kept = options.client_column, column_names(options.keep_columns, table)
    texts = cells.text(table[name])
    cells.refuse(table[name], (texts == "") & rows, "is empty")
    if not (table.attrs.get("has_named_files") or name in kept or "*" in kept):
        advice = f"Fill it in or, if it is a name, add {name} to data.keep_columns"
        gaps = cells.is_among(texts, cells.MISSING)
        cells.refuse(table[name], gaps & rows, f"is a missing value. {advice}")


def feature_columns(
    table: pd.DataFrame, roles: list[str], options: Options, notes: Notes
) -> list[str]:
    for setting in ("ignore_columns", "keep_columns"):
        for name in column_names(getattr(options, setting), table):
            if name != "*" and (name not in table or name in column_names(options.label_column)):
                hint = errors.suggestion(name, set(table) - {name})
                problem = f"names {name!r}, but {table.index[0][0]} has no such feature.{hint}"
                raise errors.ArgumentError(setting, problem)
    ignored, columns = column_names(options.ignore_columns, table), []
    for name in (name for name in table if name not in roles):
        if name in ignored:
            notes.add(f"The column {name!r} was left out.")
        elif _SAVED_INDEX.fullmatch(name):
            notes.add(f"The column {name!r} was left out as a saved index.")
        else:
            columns.append(name)
    if len(arrays := [name for name in columns if cells.holds_arrays(table[name])]) > 1:
        raise errors.InputError(
            f"{table.index[0][0]}: has images or lists in {' and '.join(arrays)}. One such "
            "column can be the input: name any other in data.ignore_columns."
        )
    return columns


def complete_rows(
    table: pd.DataFrame, names: list[str], features: list[str], client: str, notes: Notes
) -> np.ndarray:
    """Those that have the labels with those `names`, and all `features`."""
    gaps = [*(labels.gaps(table[k]) for k in names), *(encoding.gaps(table[k]) for k in features)]
    if not (whole := ~np.any(gaps, axis=0)).any():
        raise errors.InputError(
            f"{table.index[0][0]}: every row has a missing value or label. Use data.missing=mean, "
            "or name the emptiest columns in data.ignore_columns."
        )
    if not whole.all():
        what = "missing values" if features else "a missing label"
        notes.add(f"{(~whole).sum():,} of {len(whole):,} rows were left out for {what}.")
        owners = cells.names(table[client]) if client in table else np.full(len(whole), "")
        if lost := sorted(set(owners) - set(owners[whole]) - {""}):
            notes.warn(f"No row is left of the clients {', '.join(lost):.200}.")
    return whole
