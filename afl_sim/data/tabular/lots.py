"""A number for each row, which decides its side of a split and which no other row can change.

A shuffle would let one patient move many others across, and so past the bound of DP-SGD's clip.
"""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from afl_sim.base import cells
from afl_sim.data.splits import Ties


def draw(table: pd.DataFrame, contents: Sequence[str], ties: Ties, seed: int) -> np.ndarray | None:
    """From 0 to 1, by a hash of the row's group, or else of those columns if they are plain."""
    plain = [name for name in contents if not cells.holds_arrays(table[name])]
    if len(plain) < len(contents) and not ties.group_columns:
        return None
    lots = _hashed(table, plain, seed)
    for name in ties.group_columns[:1]:
        lots = np.where(lacks_id(table[name]), lots, _hashed(table, [name], seed))
    return lots


def lacks_id(column: pd.Series) -> np.ndarray:
    return _spelt(column).isin(cells.MISSING).to_numpy()


def _hashed(table: pd.DataFrame, columns: Sequence[str], seed: int) -> np.ndarray:
    texts = pd.DataFrame({name: _spelt(table[name]) for name in sorted(columns)})
    words = pd.util.hash_pandas_object(texts, index=False, hash_key=f"{seed:016x}")
    return (words.to_numpy() >> np.uint64(11)) / 2.0**53


def _spelt(column: pd.Series) -> pd.Series:
    """The same whichever type the other rows have given the column."""
    return pd.Series(cells.names(column)).str.lower()
