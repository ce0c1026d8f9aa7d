"""Trains upcoming jobs early. Who arrives when, and from which version, is known in advance."""

import collections
import itertools
from collections.abc import Iterator

import jax

from afl_sim import core
from afl_sim.core import CLIENTS, Job, Result, Route, State
from afl_sim.drivers.engine import Engine
from afl_sim.drivers.host.executor import Executor, Pending
from afl_sim.drivers.host.regrouping import Placed
from afl_sim.timing import Event

_AT_ONCE = 16  # further events are looked at, since each look costs time


def routes(engine: Engine, placed: list[Placed]) -> list[Route]:
    """Into a sparse state."""
    places, events = zip(*placed, strict=True)
    ids = core.pack_ids(engine.spec, events, 0)
    ids[:, core.Ids._fields.index("place")] = places
    pairs = zip(events, ids, strict=True)
    return [Route(e.link, e.client, e.receiver, e.source, e.made, row) for e, row in pairs]


class Lookahead:
    """A private cache for one pass over the `events`, which it counts in their order here."""

    def __init__(self, engine: Engine, executor: Executor, events: Iterator[Placed]) -> None:
        self._engine, self._executor, self._unseen = engine, executor, events
        self._links, self._next = engine.spec.links, 0
        self._capacity = max(receiver.capacity for receiver in engine.receivers.values())
        self._upcoming: collections.deque[tuple[Event, Route]] = collections.deque()
        self._latest: dict[tuple[str, int], int] = {}  # the last upcoming event of each node
        self._is_chained = bool(self._links[CLIENTS].worker.reads)
        self._has_states = bool(jax.tree.leaves(engine.spec.shapes[CLIENTS]))
        # By place. A client's job waits for its start version, and maybe for an earlier arrival.
        self._waiting: dict[int, tuple[Route, int]] = {}
        self._ready: dict[int, Job] = {}
        self._launched: dict[int, tuple[Job, Pending]] = {}

    def next_arrivals(self, state: State, limit: int) -> list[tuple[Event, Job, Result]]:
        """Up to `limit` that can be served at once. There are none at the end of the pass."""
        self._see(max(self._executor.look_ahead, min(limit, self._capacity)))
        if not (taken := self._take(limit)):
            return []
        places, link = range(self._next, self._next + len(taken)), taken[0][0].link
        self._next = places.stop
        if link != CLIENTS:
            jobs = [core.fetch(self._engine.spec, self._engine.consts, state, x) for _, x in taken]
            results = self._engine.trainers[link].train(jobs)
            return list(zip((event for event, _ in taken), jobs, results, strict=True))
        self._launch(state, places)
        self._see(self._executor.look_ahead)  # for the next call, while these jobs train
        launched = zip(taken, map(self._launched.pop, places), strict=True)
        return [(event, job, wait()) for (event, _), (job, wait) in launched]

    def _see(self, count: int) -> None:
        if (missing := count - len(self._upcoming)) <= 0:
            return
        placed = list(itertools.islice(self._unseen, max(missing, min(_AT_ONCE, count // 2))))
        first = self._next + len(self._upcoming)
        for place, route in enumerate(routes(self._engine, placed) if placed else (), first):
            self._upcoming.append((placed[place - first][1], route))
            if route.link == CLIENTS:
                self._waiting[place] = route, self._latest.get((CLIENTS, route.sender), -1)
            if self._is_chained:
                self._latest.update(dict.fromkeys(self._nodes(route), place))

    def _take(self, limit: int) -> list[tuple[Event, Route]]:
        """They have one receiver, and stop at a commit and before a sender with a state repeats."""
        taken: list[tuple[Event, Route]] = []
        while self._upcoming and len(taken) < limit:
            event, route = self._upcoming[0]
            if not taken:
                first, limit = event, min(limit, self._engine.receivers[event.link].capacity)
            elif event.link != first.link or event.receiver != first.receiver:
                break
            has_states = self._has_states or event.link != CLIENTS
            if has_states and any(event.client == other.client for other, _ in taken):
                break
            for node in self._nodes(route) if self._is_chained else ():
                if self._latest[node] == self._next + len(taken):
                    del self._latest[node]
            taken.append(self._upcoming.popleft())
            if event.made is not None:
                break
        return taken

    def _nodes(self, route: Route) -> set[tuple[str, int]]:
        link = self._links[route.link]
        return {(link.senders, route.sender), (link.receivers, route.receiver)}

    def _launch(self, state: State, places: range) -> None:
        spec, consts, versions = self._engine.spec, self._engine.consts, state.versions.entries
        for place, (route, previous) in list(self._waiting.items()):
            if previous < places.start and route.source in versions:
                self._ready[place] = core.fetch(spec, consts, state, route)
                del self._waiting[place]
        needed = [place for place in places if place in self._ready]
        for place, wait in self._executor.launch(self._ready, needed).items():
            self._launched[place] = self._ready.pop(place), wait
