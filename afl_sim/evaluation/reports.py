"""The columns of a user's `report`."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from afl_sim.base import errors
from afl_sim.core import Row
from afl_sim.features import rounds, skipping

Report = Callable[[Any], Mapping[str, Any]]
_OF_SUMMARY = "status reason checkpoint wall_seconds warnings version_0"


def reported(report: Report, state: Any, taken: Collection[str]) -> Row:
    """`taken` are the names of the row's other columns."""
    found, used = report(state), {*taken, *rounds.COLUMNS, *_OF_SUMMARY.split(), *skipping.COUNTS}
    if not isinstance(found, Mapping):
        raise errors.InputError(f"report must give a dict of numbers, not {found!r:.60}.")
    return {name: _number(name, value, used) for name, value in found.items()}


def _number(name: Any, value: Any, used: Collection[str]) -> Any:
    if not isinstance(name, str) or not name or name in used:
        raise errors.InputError(f"report gives the name {name!r}, which is taken or is no text.")
    array = np.asarray(value)
    if array.shape or not (array.dtype.kind in "biuf" or "float" in array.dtype.name):
        what = f"an array of the shape {array.shape}" if array.shape else f"{value!r:.60}"
        raise errors.InputError(f"report must give one number for {name!r}, not {what}.")
    return int(array) if array.dtype.kind in "biu" else float(array)
