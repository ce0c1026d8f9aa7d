"""Trains upcoming jobs early. Who arrives when, and from which version, is known in advance."""

import collections
import itertools
from collections.abc import Iterator

from afl_sim.aggregators import Update
from afl_sim.clients.job import Job
from afl_sim.core.state import State, has_client_states
from afl_sim.core.step import Step, as_update
from afl_sim.drivers.host.executor import Executor, Pending
from afl_sim.drivers.host.stepping import fetch
from afl_sim.timing import Event


class Lookahead:
    """A private cache for one pass over consecutive states.

    Args:
        executor: trains the jobs.
        step: makes them.
        events: the arrivals of the pass.
        first: the index of the first of those.
    """

    def __init__(self, executor: Executor, step: Step, events: Iterator[Event], first: int) -> None:
        self._executor, self._step, self._unseen = executor, step, enumerate(events, first)
        self._upcoming: collections.deque[Event] = collections.deque()
        self._latest: dict[int, int] = {}  # each client's last arrival among the upcoming
        # By arrival index. A job waits for its start version, and maybe for an earlier arrival.
        self._waiting: dict[int, tuple[Event, int]] = {}
        self._ready: dict[int, Job] = {}
        self._launched: dict[int, tuple[Job, Pending]] = {}

    def next_arrivals(self, state: State, limit: int) -> tuple[list[Update], list[Event]]:
        """Up to `limit` that can be served at once. There are none at the end of the pass."""
        self._see(max(self._executor.look_ahead, limit))
        events = self._take_events(state, limit)
        indices = range(state.arrivals, state.arrivals + len(events))
        self._launch(state, indices)
        self._see(self._executor.look_ahead)  # for the next call, while these jobs train
        launched = ((index, *self._launched.pop(index)) for index in indices)
        return [as_update(job, wait(), index) for index, job, wait in launched], events

    def _see(self, count: int) -> None:
        for index, event in itertools.islice(self._unseen, max(0, count - len(self._upcoming))):
            previous = self._latest.get(event.client, -1) if self._step.training.is_chained else -1
            self._upcoming.append(event)
            self._waiting[index], self._latest[event.client] = (event, previous), index

    def _take_events(self, state: State, limit: int) -> list[Event]:
        """They stop at the end of a round, and before a client with memory comes again."""
        remembers = has_client_states(state)
        events: list[Event] = []
        while self._upcoming and len(events) < limit:
            event = self._upcoming[0]
            if remembers and any(event.client == other.client for other in events):
                break
            if self._latest[event.client] == state.arrivals + len(events):
                del self._latest[event.client]
            events.append(self._upcoming.popleft())
            if event.committed:
                break
        return events

    def _launch(self, state: State, indices: range) -> None:
        version = state.version
        for index, (event, previous) in list(self._waiting.items()):
            if event.start_version <= version and previous < state.arrivals:
                self._ready[index] = fetch(self._step, state, event)
                del self._waiting[index]
        needed = [index for index in indices if index in self._ready]
        for index, wait in self._executor.launch(self._ready, needed).items():
            self._launched[index] = self._ready.pop(index), wait
