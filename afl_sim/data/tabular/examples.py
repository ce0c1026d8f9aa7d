"""A dataset from a table."""

import dataclasses
import pathlib
from typing import Any

import numpy as np
import pandas as pd

from afl_sim.base import cells, errors, tables
from afl_sim.data import splits, text
from afl_sim.data.cache import cached
from afl_sim.data.dataset import Dataset, Notes, Subjects, from_arrays, naming, with_test_clients
from afl_sim.data.options import Options, column_names
from afl_sim.data.tabular import encoding, labels, leaks, lots, reading, ties


def from_table(source: Any, options: Options) -> Dataset:
    table, names = _read(source, options, has_roles=True)
    notes, client = Notes(list(table.attrs.get("notes", ()))), options.client_column
    if published := labels.published_names(pathlib.Path(table.index[0][0]), names):
        table[names[0]] = table[names[0]].where(table[names[0]] >= 0)  # -1 stands for no label
    table, given = reading.with_test_rows(table, options, min(names, default=None), notes)
    reference = None if options.reference is None else _read(options.reference, options, False)[0]
    features, identifiers = _choose_features(table, reference, names, options, notes)
    is_next = bool(names) and _is_next_character(table, names[0], options)
    if names and not is_next and (options.missing or published):
        checked = features if options.missing == "drop" else []
        whole = reading.complete_rows(table, names, checked, client, notes)
        table, given = table[whole], given if given is None else given[whole]
    y = classes = None
    if names and not is_next:
        y, classes = labels.convert(table[names], options.numeric_labels, published)
    found = ties.find(table, features, names, identifiers, given, options, notes)
    found = found._replace(classes=y if classes else None)
    contents = [*features, *names]
    drawn = lots.draw(table, contents, found, options.seed) if options.split_by_lot else None
    with naming(table.index[0][0]):
        test = splits.test_examples(given, found, "rows", options, notes, drawn)
    if drawn is not None and given is None:
        drawn = (drawn - options.test_fraction) / (1 - options.test_fraction)
    shared = ties.shared_choice if drawn is None else lambda *_: None
    owners = cells.names(table[client]) if client in table else None
    if owners is not None:
        reading.require_clients(table, ~test, options)
        if not options.text_column:  # a play's speakers may differ in case
            labels.one_spelling(table[client][~test], owners[~test])
    if y is None:
        texts = _texts(table, names, options)
        public = None if reference is None else cells.text(reference[options.text_column])
        prompts = cells.text(table[options.prompt_column]) if options.prompt_column else None
        with naming(table.index[0][0]):
            dataset, rows = text.as_dataset(*texts, test, owners, options, notes, public, prompts)
    else:
        known = table[~test] if reference is None else reference
        stored = _fit(known, features, names, found, options, notes)
        stored["decimal"] = table.attrs.get("decimal")
        x, rows = _encode(stored, table, options, notes)
        y, test, owners = y[rows], test[rows], None if owners is None else owners[rows]
        dataset = _of_arrays(x, y, test, owners, options, notes)
        dataset = dataclasses.replace(
            dataset,
            class_names=classes or dataset.class_names,
            feature_names=encoding.feature_names(stored["columns"]) or None,
            encoding=stored,
            reference=None if reference is None else _public(stored, reference, classes, options),
            fitted=None if options.reference else _fitted(stored, identifiers, options),
        )
        rows = rows[~test]
    subjects = None
    if columns := found.subject_columns:
        as_named = dataclasses.replace(options, group_column=columns[0])
        fitted = dataset.fitted and (
            _fitted(stored, identifiers, as_named) if y is not None else dataset.fitted
        )
        codes: Any = leaks.joined([leaks.groups_of(table[name]) for name in columns])
        name = " and ".join(map(repr, columns))
        unnamed = int(lots.lacks_id(table[columns[0]])[rows].sum())
        subjects = Subjects(name, codes[rows], fitted or shared(found, as_named), unnamed)
    elif y is None and (rows[1:] == rows[:-1]).any():
        subjects = Subjects("text", rows, dataset.fitted or shared(found, options))
    return dataclasses.replace(
        dataset,
        subjects=subjects,
        notes=notes.lines,
        groups=None if found.groups is None else found.groups[rows],
        times=None if found.times is None else found.times[rows],
        fitted=dataset.fitted or shared(found, options),
        lots=None if drawn is None else drawn[rows],
        is_split_drawn=given is None,
    )


def _read(source: Any, options: Options, has_roles: bool) -> tuple[pd.DataFrame, list[str]]:
    """The table, and its columns of labels. Under their default names, some roles may be absent."""
    roles = {options.client_column, options.split_column, options.group_column, options.time_column}
    required = sorted(filter(None, roles - {"client", "split"})) if has_roles else []
    required += filter(None, [options.text_column, options.prompt_column])
    names = column_names(options.label_column)
    joined = [str(options.label_column).strip().lower()] * (len(names) > 1)  # a name with a comma
    table = reading.read(source, options, required, names + joined)
    names = column_names(options.label_column, table)
    if options.prompt_column:
        return table, []
    if options.text_column and names == ["label"] and "label" not in table:
        return table, ["y"] if "y" in table and _is_next_character(table, "y", options) else []
    tables.require(table.index[0][0], list(table), names)
    return table, names


def _choose_features(
    table: pd.DataFrame, reference: Any, names: list[str], options: Options, notes: Notes
) -> tuple[list[str], list[str]]:
    """The columns that give features, and those that are identifiers."""
    roles = [*names, options.client_column, options.split_column]
    roles += filter(None, [options.prompt_column])
    columns = reading.feature_columns(table, roles, options, notes)
    arrays = [name for name in columns if cells.holds_arrays(table[name])]
    inputs = [options.text_column] if options.text_column else arrays
    judged = table if reference is None else reference
    # A column that is left out still tells which rows belong together.
    ignored = [k for k in column_names(options.ignore_columns, table) if k not in roles]
    candidates = [k for k in [*(columns if columns[1:] else ()), *ignored] if k in table]
    plain = [k for k in candidates if k not in inputs and not cells.holds_arrays(table[k])]
    identifiers = [name for name in plain if name in judged and leaks.is_identifier(judged[name])]
    if inputs:
        if others := [name for name in columns if name not in inputs]:
            notes.add(f"The input is {inputs[0]!r}, so {', '.join(others):.200} are not used.")
        return inputs, identifiers
    kept = column_names(options.keep_columns, table)
    for name in dict.fromkeys([*identifiers, options.group_column]):
        if name in columns and name not in kept and "*" not in kept:
            columns.remove(name)
            notes.add(f"The column {name!r} was left out as an identifier: see data.keep_columns.")
    for name in columns:
        if files := table.attrs["partial"].get(name):
            raise errors.InputError(f"Only one of {files} has the column {name!r}.")
    if absent := [name for name in columns if name not in judged]:
        advice = "Add it there or, if it is no feature, name it in data.ignore_columns"
        raise errors.ArgumentError("reference", f"has no column {absent[0]!r}. {advice}.")
    if not columns and not options.window:
        raise errors.InputError(f"{table.index[0][0]}: has no feature columns.")
    return columns, identifiers


def _fit(
    rows: pd.DataFrame,
    features: list[str],
    names: list[str],
    found: splits.Ties,
    options: Options,
    notes: Notes,
) -> dict[str, Any]:
    """All that `encoding.encode` needs."""
    kept = column_names(options.keep_columns, rows)
    if options.text_column or any(cells.holds_arrays(rows[name]) for name in features):
        if options.window:
            raise errors.ArgumentError("window", "needs columns of features, not texts or images.")
        columns = [encoding.fit_whole(rows[features[0]], options)]
    else:
        columns = [
            encoding.fit(rows[name], name in kept or "*" in kept, options.floats, notes)
            for name in features + names * bool(options.window)
        ]
    if options.window:  # it carries its level in its labels, and every test day would be new
        for spec in (spec for spec in columns if spec["name"] == found.time_column):
            spec |= {"features": spec["features"][1:], "means": spec["means"][1:]}
            notes.add(f"A window leaves out the trend of {spec['name']!r}, and keeps any cycles.")
        columns = [spec for spec in columns if spec["features"]]
    series = [options.client_column, *found.group_columns]
    order = {"window": options.window, "series": series, "time": found.time_column}
    return {"columns": columns, "labels": names, **order}


def _encode(stored: dict[str, Any], table: pd.DataFrame, options: Options, notes: Notes) -> Any:
    def work() -> dict[str, np.ndarray]:
        x, rows = encoding.encode(stored, table, options, bool(options.missing), notes)
        return {"x": x, "rows": rows}

    first, files = stored["columns"][0], list(map(pathlib.Path, table.index.levels[0]))
    if first["kind"] != "array":
        return tuple(work().values())
    found = cached(files, (first, str(options.floats), table.index.codes[1].tobytes()), work)
    first["shape"] = list(found["x"].shape[1:])
    return found["x"], found["rows"]


def _of_arrays(x: Any, y: Any, test: Any, owners: Any, options: Options, notes: Notes) -> Dataset:
    if test.all() or not test.any():
        raise errors.ArgumentError("window", "is too long to leave rows for training and testing.")
    clients = None if owners is None else owners[~test]
    arrays = np.ascontiguousarray(x[~test]), y[~test], np.ascontiguousarray(x[test]), y[test]
    dataset = from_arrays(*arrays, clients, floats=options.floats)
    return dataset if owners is None else with_test_clients(dataset, owners[test], notes)


def _fitted(stored: dict[str, Any], identifiers: list[str], options: Options) -> str | None:
    for spec in stored["columns"]:
        if "values" in spec or "origin" in spec:
            return f"the {'categories' if 'values' in spec else 'origin'} of {spec['name']!r}"
        if options.missing == "mean" and "means" in spec:
            return f"the mean of {spec['name']!r}"
        if "length" in spec and not options.sequence_length:
            return "the default of data.sequence_length"
    left_out = set(identifiers) - {options.group_column, *(k["name"] for k in stored["columns"])}
    left_out -= set(column_names(options.ignore_columns, left_out))
    return f"the choice to leave {min(left_out)!r} out" if left_out and spec["features"] else None


def _public(stored: dict[str, Any], table: pd.DataFrame, classes: Any, options: Options) -> Any:
    """The reference's examples. A label of another class is -1."""
    table = table[~np.any([labels.gaps(table[name]) for name in stored["labels"]], axis=0)]
    x = encoding.transform(stored["columns"], table, options, True, Notes())
    y, names = labels.convert(table[stored["labels"]], not classes, None)
    if classes and names:
        y = np.array([classes.index(name) if name in classes else -1 for name in names])[y]
    return {"x": np.ascontiguousarray(x[:, None] if options.window else x), "y": y}


def _is_next_character(table: pd.DataFrame, label: str, options: Options) -> bool:
    pair = (table[k].fillna(" ").astype(str).to_numpy(object) for k in (options.text_column, label))
    return bool(options.text_column) and text.are_next_characters(*pair)


def _texts(table: pd.DataFrame, names: list[str], options: Options) -> tuple[np.ndarray, Any]:
    """The texts and, if a column has them, their next characters. Then spaces count."""
    column = options.text_column
    if not names:
        return cells.text(table[column]), None
    return table[column].fillna(" ").to_numpy(object), table[names[0]].fillna(" ").to_numpy(object)
