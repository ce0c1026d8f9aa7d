"""From what happens in a protocol to the events that a simulation steps through."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

IDLE = -1  # in place of a version: the client has no job

START, ARRIVE, DISCARD, COMMIT, LOSE = range(5)
Happening = tuple[int, float, int]  # kind, time, client
Assignment = tuple[int, int]  # client, version


class _Fields(NamedTuple):
    time: float
    client: int
    job: int
    start_version: int
    staleness: int
    committed: bool
    discarded: int
    before: list[Assignment]
    after: list[Assignment]


class Event(_Fields):
    """One arrival, and what follows from it until the next.

    Attributes:
        time: when the update reaches the server.
        client: who sent it.
        job: how many jobs that client had before this one, discarded ones included.
        start_version: the version that the job started from.
        staleness: the server's version minus `start_version`.
        committed: whether this arrival fills the buffer.
        discarded: how many jobs were discarded or lost since the arrival before.
        before: changes to the ASM's lookup that precede the global update, if there is one.
        after: those that follow it.
        lost: how many of `discarded` dropped out.
    """

    lost = 0  # outside the tuple, which programs may unpack


class Totals(NamedTuple):
    """Over all arrivals so far."""

    staleness_sum: int = 0
    staleness_max: int = 0
    discarded: int = 0
    lost: int = 0

    def plus(self, events: Iterable[Event]) -> "Totals":
        total, most, discarded, lost = self
        for event in events:
            total, most = total + event.staleness, max(most, event.staleness)
            discarded, lost = discarded + event.discarded, lost + event.lost
        return Totals(total, most, discarded, lost)


def fold(happenings: Iterable[Happening], buffer_size: int, initial: np.ndarray) -> Iterator[Event]:
    """Groups happenings by arrival. An event is complete when the next arrival is seen.

    By the first event, `initial` is filled with the lookup that precedes it.
    """
    held, jobs = [IDLE] * len(initial), [0] * len(initial)
    version = arrivals = discarded = lost = 0
    event: Event | None = None
    changes: list[Assignment] = []
    for kind, time, client in happenings:
        if kind == START:
            held[client] = version
            if changes and changes[-1] == (client, IDLE):
                changes.pop()
            if event is not None:
                changes.append((client, version))
            continue
        if kind == COMMIT:
            assert event is not None
            version, changes = version + 1, event.after
            continue
        if kind == ARRIVE:
            if event is None:
                initial[:] = held
            else:
                yield event
            arrivals, start, changes = arrivals + 1, held[client], []
            full = arrivals % buffer_size == 0
            event = Event(
                time, client, jobs[client], start, version - start, full, discarded, changes, []
            )
            if lost:
                event.lost = lost
        discarded, lost = (0, 0) if kind == ARRIVE else (discarded + 1, lost + (kind == LOSE))
        jobs[client] += 1
        held[client] = IDLE
        changes.append((client, IDLE))
    if event is not None:
        yield event
