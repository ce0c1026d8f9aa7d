"""Rows at the multiples of `eval_interval`, each for the state that `run(time=...)` would leave."""

import math
from collections.abc import Sequence

import numpy as np

from afl_sim.base import errors
from afl_sim.core.state import State
from afl_sim.timing import Event, Schedule

_MAX_MOMENTS = 1_000_000  # that are asked for at once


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


def end_of_run(schedule: Schedule, arrivals: int, now: float, limit: float) -> float:
    """Rows reach the time `limit`, or only `now` if the schedule ends after that many arrivals."""
    return just_after(limit if schedule.event(arrivals) else now)


def time_of(state: State) -> float:
    """A deadline can make a round later than its last arrival."""
    return max(state.time, (state.counts.last_round or {}).get("time", 0.0))


def cuts(
    interval: float, start: float, events: Sequence[Event], end: float = 0
) -> dict[float, int]:
    """For each moment before the last event or `end`, the number of events that have happened."""
    times = [event.commit_time or event.time for event in events]
    grid = moments(interval, start, max(end, times[-1]))
    return dict(zip(grid, np.searchsorted(times, grid, side="right").tolist(), strict=True))
