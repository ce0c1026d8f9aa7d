"""The bytes that jobs send and receive, and the time that this takes."""

import numpy as np

from afl_sim.core import Ledger, Row, Spec
from afl_sim.features import rounds
from afl_sim.timing.clocks import rates
from afl_sim.timing.schedule import Schedule, clocks_of


def counting(spec: Spec, up: int, down: int) -> Spec:
    """`up` and `down` are one job's."""

    def columns(ledger: Ledger) -> Row:
        last = rounds.of(ledger).last
        return {"bytes_up": up * last.arrivals, "bytes_down": down * last.jobs_started}

    return spec.plus(columns=[columns])


def times(schedule: Schedule, up: int, down: int) -> np.ndarray | None:
    """Each client's for one job, if the schedule has bandwidths."""
    if not (schedule.traits.has_transfers and (clocks := clocks_of(schedule))):
        return None
    return up / rates(clocks, "upload") + down / rates(clocks, "download")
