"""Which rows of a table are held out for testing, and which must stay together."""

import itertools
from typing import NamedTuple

import numpy as np
import pandas as pd

from afl_sim.base import cells, errors
from afl_sim.data import holdouts
from afl_sim.data.dataset import Notes
from afl_sim.data.options import Options, column_names
from afl_sim.data.tabular import encoding, leaks


class Ties(NamedTuple):
    """For each row, and then the columns that they come from."""

    clients: np.ndarray
    groups: np.ndarray | None
    times: np.ndarray | None
    time_column: str | None
    group_columns: list[str]


def find_ties(
    table: pd.DataFrame,
    features: list[str],
    labels: list[str],
    identifiers: list[str],
    options: Options,
    notes: Notes,
) -> Ties:
    clients = np.zeros(len(table), int)
    if options.client_column in table:
        clients = pd.factorize(cells.names(table[options.client_column]))[0]
    columns, groupings = [options.group_column] if options.group_column else [], []
    if options.group_column is None:
        named = filter(leaks.is_named_as_id, features) if options.window else ()
        names = set(identifiers) - set(column_names(options.keep_columns, table)) | set(named)
        columns = [name for name in sorted(names) if _repeats(table[name], clients)]
        if not options.window:  # patients and their doctors together would tie all rows
            columns = list(filter(leaks.PERSON.fullmatch, columns)) or columns
            columns = sorted(columns, key=lambda name: table[name].nunique())[-1:]
    shown = " and ".join(map(repr, columns))
    if columns and options.window and not options.group_column:
        notes.add(f"Each value of {shown} is a series of its own.")
    elif columns:
        groupings = [leaks.groups_of(table[name]) for name in columns]
        notes.add(f"Rows that share their {shown} stay on one side.")
    plain = [name for name in features if not cells.holds_arrays(table[name])]
    may_repeat = options.group_column is None and plain == features and not options.window
    if may_repeat and (copies := leaks.copies(table[features], table[labels])) is not None:
        notes.add(f"{len(copies) - copies.max() - 1:,} copies stay on their originals' side.")
        groupings.append(copies)
    time, times = options.time_column or None, None
    if options.time_column is None:
        time = leaks.find_time(table[plain], clients, is_needed=bool(options.window))
    if time:
        times = pd.Series(encoding.times_of(table[time])).groupby(clients).ffill().to_numpy()
        if options.time_column:
            cells.refuse(table[time], np.isnan(times), "is no time, and data.time_column needs one")
        times = np.nan_to_num(times, nan=-1e18, posinf=1e18)
    elif options.window or (options.text_column and _slides(table[options.text_column])):
        times = np.arange(len(table), dtype=float)
    return Ties(clients, leaks.joined(groupings), times, time, columns)


def _repeats(column: pd.Series, clients: np.ndarray) -> bool:
    """An identifier that only says who the client is does not count, nor each file's numbering."""
    pairs = len(pd.unique((groups := leaks.groups_of(column)) * len(clients) + clients))
    is_numbering = pairs == len(groups) and groups.max() < 1.2 * np.bincount(clients).max()
    return groups.max() + 1 < len(groups) and pairs > clients.max() + 1 and not is_numbering


def _slides(column: pd.Series) -> bool:
    """Whether most texts are the one before, moved on by a character."""
    texts = column.iloc[:200].fillna("").astype(str).to_numpy()
    moved = [len(a) > 2 and a[1:] == b[:-1] for a, b in itertools.pairwise(texts)]
    return 2 * sum(moved) > len(moved)


def test_rows(
    table: pd.DataFrame,
    given: np.ndarray | None,
    ties: Ties,
    y: np.ndarray | None,
    options: Options,
    notes: Notes,
) -> np.ndarray:
    """`y` has each row's class, if the labels are classes."""
    test = given
    if test is None:
        test = holdouts.split(ties.clients, options.test_fraction, options.seed, *ties[1:3])
        if ties.groups is not None and not 0 < test.mean() < 0.5 + options.test_fraction / 2:
            problem = "gives groups that are too large to split. Name a column, or set it to False"
            raise errors.ArgumentError("group_column", f"{problem}.")
        if options.keep_classes and y is not None and ties.times is None:
            drawing = options.test_fraction, options.seed
            test = holdouts.with_two_classes(test, y, ties.clients, ties.groups, *drawing)
        how = "as the latest" if ties.groups is None else "as the groups with the latest rows"
        how = "at random" if ties.times is None else how
        by = f" by {ties.time_column!r}" if ties.time_column else ""
        notes.add(f"{test.sum():,} of {len(test):,} rows were held out for testing, {how}{by}.")
    elif name := options.group_column:
        groups = leaks.groups_of(table[name])
        problem = "is on both sides of the given split. Drop the split, or data.group_column"
        cells.refuse(table[name], test & np.isin(groups, groups[~test]), problem)
    elif (
        ties.groups is not None and (shared := np.isin(ties.groups[test], ties.groups[~test])).any()
    ):
        notes.add(f"The table's own split stands, though it parts {shared.sum():,} such rows.")
    if test.all() or not test.any():
        raise errors.InputError(
            f"{table.index[0][0]}: needs at least one train row and one test row."
        )
    return test


def shared_choice(ties: Ties, options: Options) -> str | None:
    """What of the split depends on the rows of more than one client."""
    if ties.time_column and not options.time_column:
        return f"the choice of {ties.time_column!r} as data.time_column"
    if ties.groups is None:
        return None
    if not options.group_column:
        return "the choice of rows that stay together, without data.group_column,"
    spans = len(np.unique(ties.groups + 1j * ties.clients)) > ties.groups.max() + 1
    return "the side of a group that several clients hold" if spans else None
