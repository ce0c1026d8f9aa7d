"""Adds the rows of `eval_interval` to a driver's states."""

from collections.abc import Iterable

from afl_sim.core import time_grid
from afl_sim.core.counts import Row
from afl_sim.core.state import State, make_row
from afl_sim.drivers.engine import Engine
from afl_sim.drivers.host.pipeline import Steps


def with_rows(
    engine: Engine,
    state: State,
    steps: Iterable[tuple[State, Row | None]],
    rounds: int | None,
    time: float | None,
) -> Steps:
    """`steps` follow `state` up to those limits, and include the last state before each moment."""
    if not (interval := engine.parts.evaluator.settings.interval):
        yield from steps
        return

    def rows(state: State, end: float) -> Steps:
        moments = time_grid.moments(interval, time_grid.time_of(state), end)
        row = make_row(state, engine.evaluate(state)) if moments else {}
        yield from ((state, row | {"time": moment}) for moment in moments)

    first = state.version
    for later, _ in steps:
        yield from rows(state, time_grid.time_of(later))
        yield (state := later), None
    if time is not None and state.version - first != rounds:
        schedule, now = engine.parts.schedule.given(state.answers), time_grid.time_of(state)
        yield from rows(state, time_grid.end_of_run(schedule, state.arrivals, now, time))
