"""A schedule job by job, for files and pictures."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from afl_sim.base import errors
from afl_sim.timing.events import (
    ARRIVE,
    COMMIT,
    CUT,
    DISCARD,
    GO_ON,
    LOSE,
    SET,
    START,
    UnansweredError,
)
from afl_sim.timing.schedule import Schedule, actions

ARRIVED, DISCARDED, RUNNING, LOST, COMMITTED = "arrived discarded running lost committed".split()  # noqa: SIM905
_OUTCOMES = {ARRIVE: ARRIVED, DISCARD: DISCARDED, LOSE: LOST}


class Span(NamedTuple):
    """A job or, with the outcome `COMMITTED`, a commit."""

    outcome: str
    time: float  # at which the server took it or gave it up
    client: int
    start_version: int
    start_time: float
    end_time: float
    steps: int | None  # if a policy chose them


def spans(schedule: Schedule, rounds: int, on_settings: Any = None) -> Iterator[Span]:
    """Those of the first rounds in the order of their outcomes, and last the jobs still running."""
    errors.ROUNDS.check(rounds=rounds)
    if not schedule.traits.is_star:
        raise errors.ArgumentError("schedule", "must be a star's, to be shown job by job.")
    held: dict[int, tuple[int, float, int | None]] = {}
    version, now, last = 0, 0.0, 0
    try:
        for kind, moment, client, detail in actions(schedule):
            if kind == ARRIVE and version == rounds:
                break
            now = moment
            if kind == START:
                held[client] = version, now, detail
            elif kind == GO_ON:
                held[client] = detail[0], now, detail[1]
            elif kind == CUT:
                held[client] = *held[client][:2], detail
            elif kind == SET:
                if on_settings and list(detail.values()) != [-1]:
                    on_settings()
            elif kind == COMMIT:
                yield Span(COMMITTED, now, last, version, now, now, None)
                version += 1
            else:
                (start, began, steps), last = held.pop(client), client
                yield Span(_OUTCOMES[kind], now, client, start, began, detail or now, steps)
    except UnansweredError:
        if version < rounds:
            raise
    for client, (start, began, steps) in sorted(held.items()):
        yield Span(RUNNING, now, client, start, began, now, steps)
