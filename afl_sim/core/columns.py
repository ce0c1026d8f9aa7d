"""The columns of a row that come from the state, and not from examples."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from afl_sim.base import errors
from afl_sim.core.counts import Row
from afl_sim.core.state import State, Tally

Columns = Callable[[State], Row]
Report = Callable[[State], Mapping[str, Any]]

ROUND_COLUMNS = "round arrivals time train_loss staleness_mean staleness_max live_versions".split()  # noqa: SIM905
_OF_SUMMARY = (
    "status reason checkpoint wall_seconds warnings skipped_updates skipped_rounds version_0"
)


def totals(state: State) -> Row:
    own = state.counts.totals
    return {
        "all_staleness_mean": own.staleness_sum / max(state.arrivals, 1),
        "all_staleness_max": own.staleness_max,
        "jobs_discarded": own.discarded - own.lost,
        "jobs_lost": own.lost,
    }


def skips(tally: Tally) -> Row:
    return {"skipped_updates": tally.skipped_updates, "skipped_rounds": tally.skipped_rounds}


def transfers(job_bytes: tuple[int, int], state: State) -> Row:
    arrivals = state.arrivals - state.counts.open_round.arrivals  # a row describes the last round
    up, down = job_bytes
    return {"bytes_up": up * arrivals, "bytes_down": down * state.counts.totals.jobs_started}


def reported(report: Report, state: State, taken: Collection[str]) -> Row:
    """`taken` are the names of the row's other columns."""
    own, used = report(state), {*taken, *ROUND_COLUMNS, *_OF_SUMMARY.split()}
    if not isinstance(own, Mapping):
        raise errors.InputError(f"report must give a dict of numbers, not {own!r:.60}.")
    return {name: _number(name, value, used) for name, value in own.items()}


def _number(name: Any, value: Any, used: Collection[str]) -> Any:
    if not isinstance(name, str) or not name or name in used:
        raise errors.InputError(f"report gives the name {name!r}, which is taken or is no text.")
    array = np.asarray(value)
    if array.shape or not (array.dtype.kind in "biuf" or "float" in array.dtype.name):
        what = f"an array of the shape {array.shape}" if array.shape else f"{value!r:.60}"
        raise errors.InputError(f"report must give one number for {name!r}, not {what}.")
    return int(array) if array.dtype.kind in "biu" else float(array)
