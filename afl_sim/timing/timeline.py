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
    OF_CLIENTS,
    SET,
    START,
    UnansweredError,
)
from afl_sim.timing.gossip import HEAR, WATCH
from afl_sim.timing.schedule import Schedule, actions
from afl_sim.timing.trees import DOWN, EDGES, UP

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
    link: str = OF_CLIENTS  # with another, it is a message of a network, or an edge's commit
    receiver: int = 0


def spans(schedule: Schedule, rounds: int, on_settings: Any = None) -> Iterator[Span]:
    """Those of the first rounds in the order of their outcomes, and last the jobs still running."""
    errors.ROUNDS.check(rounds=rounds)
    if not schedule.traits.is_star:
        raise errors.ArgumentError("schedule", "must be a star's, to be listed job by job.")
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


def of_any(schedule: Schedule, rounds: int) -> Iterator[Span]:
    """Also for edges or peers, but without versions and steps. A swap is two messages `HEAR`."""
    if schedule.traits.is_star or not schedule.traits.script:
        yield from spans(schedule, rounds)
        return
    errors.ROUNDS.check(rounds=rounds)
    began, ended, now = dict[Any, tuple[float, int]](), dict[int, float](), 0.0
    playing: Any = actions(schedule) if rounds else ()
    for kind, now, sender, detail, link, receiver in playing:
        key = link, receiver if link == DOWN else sender
        if kind in (START, GO_ON):
            began[key] = now, receiver
        elif kind == COMMIT and link != DOWN:
            whose = EDGES if link == OF_CLIENTS else link
            yield Span(COMMITTED, now, 0, 0, now, now, None, whose, receiver)
            if not (rounds := rounds - (link in (UP, WATCH))):
                break
        elif link == HEAR:
            yield Span(ARRIVED, now, sender, 0, ended[sender], now, None, HEAR, detail[0])
        elif kind in _OUTCOMES and key in began:
            is_peer = isinstance(detail, tuple)
            end = ended[sender] = (detail[0] if is_peer else detail) or now
            yield Span(
                _OUTCOMES[kind], now, sender, 0, began.pop(key)[0], end, None, link, receiver
            )
            for pair in ((sender, receiver), (receiver, sender)) * (is_peer and sender != receiver):
                yield Span(ARRIVED, now, pair[0], 0, end, now, None, HEAR, pair[1])
    for (link, sender), (start, receiver) in began.items():
        yield Span(RUNNING, now, sender, 0, start, now, None, link, receiver)
