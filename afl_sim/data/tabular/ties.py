"""Which rows of a table must stay together, and which are the latest.

A column that the user has named comes before one that is guessed, and one that is no feature counts
like any other.
"""

import itertools
from typing import Any

import numpy as np
import pandas as pd

from afl_sim.base import cells, errors
from afl_sim.data import splits
from afl_sim.data.dataset import Notes
from afl_sim.data.options import Options, column_names
from afl_sim.data.splits import Ties
from afl_sim.data.tabular import encoding, leaks


def find(
    table: pd.DataFrame,
    features: list[str],
    labels: list[str],
    identifiers: list[str],
    given: np.ndarray | None,
    options: Options,
    notes: Notes,
) -> Ties:
    """`given` are the table's own test rows."""
    clients = np.zeros(len(table), int)
    if options.client_column in table:
        clients = pd.factorize(cells.names(table[options.client_column]))[0]
    judged = {*features, *column_names(options.ignore_columns, table)}
    plain = [k for k in table if k in judged and not cells.holds_arrays(table[k])]
    time, times = _times(table, plain, clients, options)
    named = _group_columns(table, plain, identifiers, clients, options)
    shown, groupings = " and ".join(map(repr, named)), []
    if named and options.window and not options.group_column:
        notes.add(f"Each value of {shown} is a series of its own.")
    elif named and options.time_column and not options.group_column:
        advice = "see data.group_column"
        notes.add(f"The split is by time, so a {shown} may be on both sides: {advice}.")
    elif named:
        groupings = [leaks.groups_of(table[name]) for name in named]
        notes.add(f"Rows that share their {shown} stay on one side.")
    if options.group_column is None and given is None and times is None:
        for name in sorted(set(identifiers) & set(features)):
            if leaks.PERSON.fullmatch(name) and _repeats(table[name], clients):
                raise errors.InputError(
                    f"{name!r} is a feature, so a model could learn each one's label by heart. Set "
                    "data.group_column to it to test on new ones, or to False for known ones."
                )
    ties = Ties(clients, leaks.joined(groupings), times, time_column=time, group_columns=named)
    ties = ties._replace(
        subject_columns=_subject_columns(table, named, identifiers, clients, options)
    )
    if groupings and given is not None and options.group_column:
        problem = "is on both sides of the given split. Drop the split, or data.group_column"
        cells.refuse(table[named[0]], given & np.isin(groupings[0], groupings[0][~given]), problem)
    is_open = bool(options.group_column) == bool(options.time_column) and not options.window
    if groupings and time and given is None and is_open and splits.spans_the_times(ties, options):
        raise errors.InputError(
            f"The rows of one {shown} span the times in {time!r}, so no split keeps both apart. "
            "Set data.group_column=False to test on later rows, or data.time_column=False to test "
            "on new groups."
        )
    may_repeat = options.group_column is None and set(features) <= set(plain) and not options.window
    if may_repeat and (copies := leaks.copies(table[features], table[labels])) is not None:
        notes.add(f"{len(copies) - copies.max() - 1:,} copies stay on their originals' side.")
        ties = ties._replace(groups=leaks.joined([*groupings, copies]), has_copies=True)
    return ties


def _group_columns(
    table: pd.DataFrame, plain: list[str], identifiers: list[str], clients: Any, options: Options
) -> list[str]:
    if options.group_column is not None:
        return [options.group_column] if options.group_column else []
    named = filter(leaks.is_named_as_id, plain) if options.window else ()
    names = set(identifiers) - set(column_names(options.keep_columns, table)) | set(named)
    columns = [name for name in sorted(names) if _repeats(table[name], clients)]
    if options.window:
        return columns
    # Patients and their doctors together would tie all rows.
    columns = list(filter(leaks.PERSON.fullmatch, columns)) or columns
    return sorted(columns, key=lambda name: table[name].nunique())[-1:]


def _subject_columns(
    table: pd.DataFrame, named: list[str], identifiers: list[str], clients: Any, options: Options
) -> list[str]:
    """A person's rows are that person's, also where the split may part them."""
    if any(map(leaks.names_a_person, named)):
        return named
    persons = [k for k in identifiers if leaks.names_a_person(k) and _repeats(table[k], clients)]
    finest = sorted(persons, key=lambda name: (table[name].nunique(), name))[-1:]
    return finest + named * bool(options.group_column) if finest else named


def _times(
    table: pd.DataFrame, plain: list[str], clients: np.ndarray, options: Options
) -> tuple[str | None, np.ndarray | None]:
    time = options.time_column or None
    if options.time_column is None:
        time = leaks.find_time(table[plain], clients, is_needed=bool(options.window))
    if time:
        times = pd.Series(encoding.times_of(table[time])).groupby(clients).ffill().to_numpy()
        if options.time_column:
            cells.refuse(table[time], np.isnan(times), "is no time, and data.time_column needs one")
        return time, np.nan_to_num(times, nan=-1e18, posinf=1e18)
    is_ordered = options.window or (options.text_column and _slides(table[options.text_column]))
    return None, np.arange(len(table), dtype=float) if is_ordered else None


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


def shared_choice(ties: Ties, options: Options) -> str | None:
    """What of the split depends on the rows of more than one client."""
    if ties.time_column and not options.time_column:
        return f"the choice of {ties.time_column!r} as data.time_column"
    if ties.groups is None:
        return None
    if not options.group_column or ties.has_copies:
        return "the choice of rows that stay together, without data.group_column,"
    spans = len(np.unique(ties.groups + 1j * ties.clients)) > ties.groups.max() + 1
    return "the side of a group that several clients hold" if spans else None
