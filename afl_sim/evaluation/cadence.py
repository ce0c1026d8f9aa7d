"""The one place that decides when a row is due."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from afl_sim.base import errors
from afl_sim.core import Ledger, Row
from afl_sim.timing import Event, Schedule

_MAX_MOMENTS = 1_000_000  # that are asked for at once


class Cadence(NamedTuple):
    """Every so many rounds, or on a grid of time for the state that `run(time=...)` leaves."""

    every: int
    interval: float | None

    def due(self, now: float, events: Sequence[Event], end: float = 0) -> list[tuple[int, Row]]:
        """For each row, how many of the `events` precede it, and its time if that is on the grid.

        The events follow the time `now`, and the grid goes on to `end` if that is after them.
        """
        if not self.interval:
            every, numbered = self.every, enumerate(events, 1)
            return [(place, {}) for place, e in numbered if e.committed and not e.round % every]
        times = [event.commit_time or event.time for event in events]
        grid = moments(self.interval, now, max([end, *times[-1:]]))
        places = np.searchsorted(times, grid, side="right").tolist()
        return [(place, {"time": moment}) for place, moment in zip(places, grid, strict=True)]

    def due_at_end(self, schedule: Schedule, ledger: Ledger, time: float) -> list[Row]:
        """Those from the last state of a run up to its `time`, or as far as the schedule goes."""
        if not self.interval:
            return []
        end = time if schedule.given(ledger.answers).event(ledger.arrivals) else ledger.now
        return [row for _, row in self.due(ledger.now, [], just_after(end))]


def moments(interval: float, start: float, end: float) -> list[float]:
    """The multiples from `start` on and before `end`, as decimals: 3 times 0.1 is 0.3."""
    first, last = math.floor(start / interval), math.ceil(end / interval)
    if last - first > _MAX_MOMENTS:
        problem = f"gives over {_MAX_MOMENTS:,} rows between the times {start:g} and {end:g}."
        raise errors.ArgumentError("eval_interval", problem)
    multiples = (float(f"{count * interval:.15g}") for count in range(first, last + 1))
    return [moment for moment in multiples if start <= moment < end]


def just_after(time: float) -> float:
    return math.nextafter(time, math.inf)
