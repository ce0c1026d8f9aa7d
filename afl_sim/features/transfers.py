"""The bytes that jobs send and receive, and the time that this takes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from afl_sim.base import errors
from afl_sim.core import Counter, Ledger, Row, Spec
from afl_sim.features import rounds
from afl_sim.timing.clocks import rates
from afl_sim.timing.events import IDLE, Event, UnansweredError
from afl_sim.timing.schedule import Schedule, clocks_of


def counting(spec: Spec, up: Any, down: Any) -> Spec:
    """`up` and `down` are one job's, or arrays with each client's."""
    if np.ndim(up):
        return _by_client(spec, up, down)

    def columns(ledger: Ledger) -> Row:
        last = rounds.of(ledger).last
        return {"bytes_up": up * last.arrivals, "bytes_down": down * last.jobs_started}

    return spec.plus(columns=[columns])


def _by_client(spec: Spec, up: np.ndarray, down: np.ndarray) -> Spec:
    """It counts the bytes so far, and those up to the last commit."""

    def started(changes: Sequence[tuple[int, int]]) -> int:
        return sum(down.item(client) for client, version in changes if version != IDLE)

    def add(counts: tuple[int, ...], events: Sequence[Event]) -> tuple[int, ...]:
        sent, received, *of_rounds = counts
        for event in events:
            sent, received = sent + up.item(event.client), received + started(event.before)
            of_rounds = [sent, received] if event.committed else of_rounds
            received += started(event.after)
        return sent, received, *of_rounds

    def columns(ledger: Ledger) -> Row:
        return dict(zip(("bytes_up", "bytes_down"), ledger.counts["bytes"][2:], strict=True))

    try:
        first = int(down[spec.schedule.initial_lookup() != IDLE].sum())
    except UnansweredError:
        raise errors.InputError(
            "With algorithm.widths, bytes cannot be counted for a policy that begins by asking."
        ) from None
    return spec.plus(counters={"bytes": Counter((0, first, 0, 0), add)}, columns=[columns])


def times(schedule: Schedule, up: Any, down: Any) -> np.ndarray | None:
    """Each client's for one job, if the schedule has bandwidths."""
    if not (schedule.traits.has_transfers and (clocks := clocks_of(schedule))):
        return None
    return up / rates(clocks, "upload") + down / rates(clocks, "download")
