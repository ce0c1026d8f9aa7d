"""Trains upcoming jobs early. Who arrives when, and from which version, is known in advance."""

from collections.abc import Callable

from afl_sim.clients import Job, Result
from afl_sim.execution.executors import Executor, Pending
from afl_sim.state import State
from afl_sim.timing import Event


class Lookahead:
    """A private cache for one pass over consecutive states.

    Args:
        executor: trains the jobs.
        event_at: the arrival with an index, or None past the end of the pass.
        make_job: an arrival's job, from any state that has its start version.
        reads_memory: whether a job must wait for its client's previous arrival.
        most: the number of arrivals that can be served at once.
    """

    def __init__(
        self,
        executor: Executor,
        event_at: Callable[[int], Event | None],
        make_job: Callable[[State, Event], Job],
        reads_memory: bool,
        most: int,
    ) -> None:
        self._executor, self._event_at = executor, event_at
        self._make_job, self._reads_memory = make_job, reads_memory
        self._most, self._seen = most, 0
        self._events: dict[int, Event] = {}
        self._latest: dict[int, int] = {}  # each client's last arrival among the events
        self._waiting: dict[int, tuple[Event, int]] = {}
        self._ready: dict[int, Job] = {}
        self._launched: dict[int, Pending] = {}

    def events(self, state: State) -> list[Event]:
        """The state's next arrivals that can be served at once. Empty at the end of the pass."""
        self._extend(state.arrivals)
        remembers = self._reads_memory or state.initial_memory is not None
        events: list[Event] = []
        for index in range(state.arrivals, min(state.arrivals + self._most, self._seen)):
            event = self._events[index]
            if remembers and any(event.client == other.client for other in events):
                break
            events.append(self._events.pop(index))
            if self._latest[event.client] == index:
                del self._latest[event.client]
            if event.committed:
                break
        return events

    def results(self, state: State, events: list[Event]) -> list[Result]:
        """Those of `events(state)`. Other jobs that the state allows may be started too."""
        version, indices = state.version, range(state.arrivals, state.arrivals + len(events))
        for index, (event, previous) in list(self._waiting.items()):
            if event.start_version <= version and previous < state.arrivals:
                self._ready[index] = self._make_job(state, event)
                del self._waiting[index]
        needed = [index for index in indices if index in self._ready]
        for index, pending in self._executor.launch(self._ready, needed).items():
            self._launched[index] = pending
            del self._ready[index]
        return [self._launched.pop(index)() for index in indices]

    def _extend(self, index: int) -> None:
        self._seen, end = max(self._seen, index), index + max(self._executor.depth, self._most)
        while self._seen < end and (event := self._event_at(self._seen)):
            previous = self._latest.get(event.client, -1) if self._reads_memory else -1
            self._events[self._seen], self._waiting[self._seen] = event, (event, previous)
            self._latest[event.client] = self._seen
            self._seen += 1
