"""What a random split of a table's rows would leak: identifiers, copies, and the future."""

import re

import numpy as np
import pandas as pd

from afl_sim.base import cells, errors
from afl_sim.data.tabular import encoding

PERSON = re.compile(
    r"(patient|pat|subject|subj|participant|user|customer|person|student|member|employee|nhs)"
    r"[\W_]*(id|no|nr|nbr|num\w*|code|key)?"
)
_ID = re.compile(r"id$|(^|[\W_])(mrn|key)$|^(record|case|account)[\W_]*(no|nr|nbr|num\w*)$")
_WORD = re.compile(r"(ac|flu|liqu|lip|o|a|val|sol|cov|r|hum|rap|carot|am|\b[bkm])id$")
_NUMBER = re.compile(r"(^|[\W_])(no|nr|nbr|num|number)\.?$|^(row.?)?(index|idx)$")
_TIME = re.compile(r"time|date|year|month|week|day|hour|step|^t$|^ts$")
_FEW = 20  # values, which may well be distinct by chance


def names_a_person(name: str) -> bool:
    return bool(PERSON.fullmatch(name) or re.search(r"(^|[\W_])mrn$", name))


def is_named_as_id(name: str) -> bool:
    is_word = _WORD.search(name) and not re.search(r"(er|or)id$", name)  # such as `fluid`
    return bool(PERSON.fullmatch(name) or (_ID.search(name) and not is_word))


def is_identifier(column: pd.Series) -> bool:
    name, is_number = str(column.name), column.dtype.kind in "iuf"
    if column.dtype.kind in "bM" or (is_number and (column.iloc[:100] % 1 > 0).any()):
        return False
    values = column.dropna()
    distinct, count = pd.unique(values), len(values)
    if person := PERSON.fullmatch(name):
        return len(distinct) > (2 if person[2] else _FEW / 2)
    if is_named_as_id(name):
        return len(distinct) > 2 and len(distinct) >= min(_FEW, count / 5)
    if _NUMBER.search(name) and len(distinct) >= max(3, 0.9 * count):
        return True
    if len(distinct) < _FEW:
        return False
    if is_number:  # a count of the rows, of which a long one may have lost some
        is_dense = len(distinct) == count and np.ptp(distinct) < count * (1.5 if count > 99 else 1)
        return bool(is_dense and not _TIME.search(name))
    sample = [cells.tidy(str(cell)) for cell in distinct[:100]]
    codes = all(re.fullmatch(r"\S*\d\S*", cell) for cell in sample)
    codes &= not all(re.fullmatch(r"\W*[\d.,]+\D*", cell) for cell in sample)  # amounts
    many = len(distinct) > min(encoding.MAX_CATEGORIES, count // 2)
    many |= len({re.sub(r"\d", "0", cell) for cell in sample}) == 1  # as P-0017
    return codes and many and encoding.kind_of(column) == "category"


def copies(features: pd.DataFrame, labels: pd.DataFrame) -> np.ndarray | None:
    """A number for each distinct row, if some rows repeat more than chance explains."""
    if not pd.util.hash_pandas_object(features.iloc[:, :4], index=False).duplicated().any():
        return None
    table = pd.concat([features, labels], axis=1)
    codes = pd.factorize(pd.util.hash_pandas_object(table, index=False))[0]
    counts, (name, *others) = np.bincount(codes), features
    if not others and table[name].dtype.kind in "Of":  # no other column shows what chance is
        ids, distinct = pd.factorize(table[name], use_na_sentinel=False)
        are_many = table[name].dtype.kind == "O" or 1.5 * len(counts) < len(table)
        return ids if are_many and len(distinct) > max(_FEW, 0.9 * len(counts)) else None
    shares = (table[name].value_counts(normalize=True, dropna=False) for name in table)
    expected = len(table) ** 2 * np.prod([(share**2).sum() for share in shares])
    return codes if (counts * (counts - 1.0)).sum() > 20 * expected else None


def joined(groupings: list[np.ndarray]) -> np.ndarray | None:
    """Rows that share a group in any of the groupings get one number."""
    if len(groupings) < 2:
        return groupings[0] if groupings else None
    from scipy.sparse import coo_array, csgraph

    rows = np.arange(len(groupings[0]))
    firsts = np.concatenate([np.unique(ids, return_index=True)[1][ids] for ids in groupings])
    links = np.ones(len(firsts)), (np.tile(rows, len(groupings)), firsts)
    return csgraph.connected_components(coo_array(links, (len(rows),) * 2), directed=False)[1]


def groups_of(column: pd.Series) -> np.ndarray:
    """A number for each value. A row without one is a group of its own."""
    if column.dtype.kind not in "iuf":
        column = pd.Series(cells.names(column)).str.lower()
        column = column.mask(column.isin(cells.MISSING))
    codes = pd.factorize(column)[0]
    return pd.factorize(np.where(codes < 0, -1 - np.arange(len(codes)), codes))[0]


def find_time(table: pd.DataFrame, clients: np.ndarray, is_needed: bool) -> str | None:
    """A column of dates or Unix times, in which nearly all of each client's rows rise or fall."""
    found = []
    for name, column in table.items():
        least = 2e4 if "date" in name else 1e8  # of a spreadsheet's days, or of Unix times
        is_count = _TIME.search(name) and column.dtype.kind in "iuf" and column.min() > least
        if is_count or encoding.kind_of(column) == "date":
            times = pd.Series(encoding.times_of(column))
            if times.nunique() < 5 or times.isna().mean() > 0.2:
                continue
            steps = times.groupby(clients).ffill().groupby(clients).diff()
            rises, falls = ((sign * steps > 0).groupby(clients).sum() for sign in (1, -1))
            if 20 * np.minimum(rises, falls).sum() < (rises + falls).sum():
                return name
            found.append(name)
    if is_needed and found[1:]:
        raise errors.ArgumentError("time_column", f"must choose among {', '.join(found)}.")
    return found[0] if is_needed and found else None
