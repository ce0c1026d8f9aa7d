"""A lazily extended sequence of arrivals."""

import array
import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from afl_sim.base import errors
from afl_sim.timing.cursors import Cursors
from afl_sim.timing.events import IDLE, Event, Happening, fold


@dataclasses.dataclass(frozen=True, eq=False)
class Statistics:
    """A stretch of a schedule.

    Attributes:
        time, client, staleness, live_versions: one value for each arrival.
        share: each client's fraction of the arrivals.
        discarded: the number of jobs that dropped out or were turned away.
        peak_versions: the most versions that the ASM holds at once.
    """

    time: np.ndarray
    client: np.ndarray
    staleness: np.ndarray
    live_versions: np.ndarray
    share: np.ndarray
    discarded: int
    peak_versions: int


class Schedule:
    """All arrivals of a run, in order. Made by `asynchronous`, `synchronous` and `replay`.

    Iterating gives its `Event`s from the first, usually without end.

    Attributes:
        num_clients: N.
        buffer_size: B, in either mode.
        names: what CSV files call the clients, or None for their indices.
        ending: why the arrivals stop, if they ever do.
    """

    def __init__(
        self,
        play: Callable[[], Iterator[Happening]],
        num_clients: int,
        buffer_size: int,
        names: Sequence[str] | None,
        ending: str,
    ) -> None:
        self.num_clients, self.buffer_size = num_clients, buffer_size
        self.names, self.ending = names, ending
        self._play = play
        self._initial = np.full(num_clients, IDLE, np.int32)  # filled by any playing
        self._cursors = Cursors(self.__iter__, num_clients)

    def __iter__(self) -> Iterator[Event]:
        return fold(self._play(), self.buffer_size, self._initial)

    def event(self, index: int) -> Event | None:
        """The arrival with that index, counted from 0, or None if the schedule ends before it."""
        return self._cursors.event(index)

    def initial_lookup(self) -> np.ndarray:
        """The ASM's lookup before the first arrival: 0 for clients with a job, otherwise -1."""
        if not self._cursors.have_played:
            self.event(0)
        return self._initial.copy()

    def statistics(self, rounds: int, *, time: float | None = None) -> Statistics:
        """Describes the first `rounds` rounds, or fewer if `time` passes first. Trains nothing."""
        errors.ROUNDS.check(rounds=rounds)
        events = itertools.islice(self, rounds * self.buffer_size)
        first = list(itertools.islice(events, 1))
        lookup = self._initial.tolist()
        # The server holds its own version, and IDLE never leaves.
        holders = {0: lookup.count(0) + 1, IDLE: lookup.count(IDLE) + 1}
        times, counts = array.array("d"), array.array("i")
        discarded, limit, server = 0, math.inf if time is None else time, len(lookup)
        lookup.append(0)
        for event in itertools.chain(first, events):
            if event.time > limit:
                break
            changes = event.before
            if event.committed:
                changes = [*changes, (server, lookup[server] + 1), *event.after]
            for holder, new in changes:
                old, lookup[holder] = lookup[holder], new
                holders[new] = holders.get(new, 0) + 1
                holders[old] -= 1
                if not holders[old]:
                    del holders[old]
            discarded += event.discarded
            times.append(event.time)
            counts.extend((event.client, event.staleness, len(holders) - 1))
        clients, staleness, live = np.asarray(counts).reshape(-1, 3).T
        share = np.bincount(clients, minlength=self.num_clients) / max(len(clients), 1)
        peak = int(live.max(initial=1))
        return Statistics(np.asarray(times), clients, staleness, live, share, discarded, peak)


def stretch(
    schedule: Schedule, first: int, rounds: int | None, time: float | None
) -> Iterator[Event]:
    """The arrivals from index `first` on, until that many more rounds are over or `time` passes."""
    indices, rounds_left = itertools.count(first), math.inf if rounds is None else rounds
    while rounds_left and (event := schedule.event(next(indices))):
        if time is not None and event.time > time:
            return
        rounds_left -= event.committed
        yield event
