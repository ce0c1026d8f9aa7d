"""The columns of a row that come from the state, and not from examples."""

import dataclasses
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from afl_sim.base import errors
from afl_sim.core.state import Row, State
from afl_sim.privacy.accountant import Accountant

Report = Callable[[State], Mapping[str, Any]]

ROUND_COLUMNS = "round arrivals time train_loss staleness_mean staleness_max live_versions".split()  # noqa: SIM905
_OF_SUMMARY = "status reason checkpoint wall_seconds warnings skipped_updates skipped_rounds"


@dataclasses.dataclass(frozen=True)
class Reporter:
    totals: bool
    report: Report | None
    job_bytes: tuple[int, int] | None = None  # up and down, if they are counted
    accountant: Accountant | None = None

    def __post_init__(self) -> None:
        errors.BOOLEAN.check(eval_totals=self.totals)
        (errors.FUNCTION | errors.NONE).check(report=self.report)

    def columns(self, state: State, taken: Collection[str]) -> Row:
        """`taken` are the names of the evaluation's columns."""
        row = _totals(state) if self.totals else {}
        if self.job_bytes:
            arrivals = state.arrivals - state.ledger.buffered  # a row describes the last round
            row["bytes_up"] = self.job_bytes[0] * arrivals
            row["bytes_down"] = self.job_bytes[1] * state.ledger.totals.jobs_started
        if self.accountant and state.ledger.account:
            row |= self.accountant.columns(state.ledger.account)
        if not self.report:
            return row
        own, used = self.report(state), {*taken, *row, *ROUND_COLUMNS, *_OF_SUMMARY.split()}
        if not isinstance(own, Mapping):
            raise errors.InputError(f"report must give a dict of numbers, not {own!r:.60}.")
        return row | {name: _number(name, value, used) for name, value in own.items()}


def _totals(state: State) -> Row:
    totals = state.ledger.totals
    return {
        "all_staleness_mean": totals.staleness_sum / max(state.arrivals, 1),
        "all_staleness_max": totals.staleness_max,
        "jobs_discarded": totals.discarded - totals.lost,
        "jobs_lost": totals.lost,
    }


def _number(name: Any, value: Any, used: Collection[str]) -> Any:
    if not isinstance(name, str) or not name or name in used:
        raise errors.InputError(f"report gives the name {name!r}, which is taken or is no text.")
    array = np.asarray(value)
    if array.shape or not (array.dtype.kind in "biuf" or "float" in array.dtype.name):
        what = f"an array of the shape {array.shape}" if array.shape else f"{value!r:.60}"
        raise errors.InputError(f"report must give one number for {name!r}, not {what}.")
    return int(array) if array.dtype.kind in "biu" else float(array)
