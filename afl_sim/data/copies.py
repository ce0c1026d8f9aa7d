"""Examples that are equal, within one set or across two."""

import hashlib
from collections.abc import Container, Sequence
from typing import Any

import numpy as np

_ROWS_AT_ONCE = 1024


def fingerprints(x: Any) -> list[int]:
    """A number for each example, which is the same for equal ones. `x` may be mapped."""
    found = []
    for first in range(0, len(x), _ROWS_AT_ONCE):
        rows = np.asarray(x[np.arange(first, min(first + _ROWS_AT_ONCE, len(x)))], np.float32)
        found += [int.from_bytes(hashlib.sha1(row.tobytes()).digest()[:7]) for row in rows]
    return found


def are_mostly_among(ours: Sequence[int], theirs: Container[int]) -> bool:
    """Beyond chance: rows of a few categories would also repeat among themselves."""
    distinct = set(ours)
    return 2 * sum(row in theirs for row in distinct) > len(ours)


def groups(x: Any) -> np.ndarray | None:
    """A number for each distinct example, if any are equal."""
    codes = np.unique(fingerprints(x), return_inverse=True)[1]
    return codes if codes.max() + 1 < len(codes) else None
