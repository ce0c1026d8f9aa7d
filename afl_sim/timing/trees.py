"""The schedule of edge servers under a cloud.

An action is a star's, followed by its link and its receiver.
"""

import array
import collections
import functools
import heapq
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from afl_sim.timing import edges
from afl_sim.timing.events import (
    ARRIVE,
    ASK,
    COMMIT,
    CUT,
    GO_ON,
    IDLE,
    LOSE,
    OF_CLIENTS,
    SET,
    START,
    Assignment,
    Event,
    Holders,
)
from afl_sim.timing.schedule import Schedule, clocks_of, of_network, workload_of

EDGES = "edges"  # their group of nodes
# The links of an edge's report, of the cloud's reply, and of a commit that follows no arrival.
UP, DOWN, CLOSE = "up", "down", "close"
_CLOUD = -1  # among the edges


class Tree(NamedTuple):
    members: list[np.ndarray]  # each edge's clients
    buffer_sizes: list[int]
    edge_rounds: int
    is_sync: bool  # the cloud
    waits: bool  # an edge, from its report until the reply
    delays: Any = None  # of each edge's messages to the cloud, and back


def under_a_cloud(star: Schedule, tree: Tree) -> Schedule:
    blank = (-1.0,) * len(star.number_names)
    fold = functools.partial(_fold, blank=blank, keeps_last=star.traits.is_custom)
    size, count = max(tree.buffer_sizes), len(tree.members) if tree.is_sync else 1
    length = count * (2 + tree.edge_rounds * min(star.round_length, size))
    return of_network(star, lambda: _Playing(star, tree).actions(), fold, size, length)


class _Playing:
    """The edges share nothing between two replies, so each plays ahead up to its next action."""

    def __init__(self, star: Schedule, tree: Tree) -> None:
        clocks, workload, script = clocks_of(star), workload_of(star), star.traits.script
        assert clocks
        assert script
        parts = zip(edges.each(clocks, workload, tree.members), tree.buffer_sizes, strict=True)
        every = tree.edge_rounds * tree.waits
        self._servers = [edges.Edge(ours, size, work, every) for (ours, work), size in parts]
        pairs = zip(self._servers, tree.members, strict=True)
        self._streams = [edges.actions(script, server, clients) for server, clients in pairs]
        self._tree, self._order = tree, itertools.count()
        self._upcoming: list[tuple[float, int, int, str, Any]] = []  # a heap
        self._rounds: list[int | None] = [None] * len(tree.members)  # since its last reply
        self._reported: list[int] = []  # in the cloud's open round
        self._entries = [array.array("q") for _ in tree.members] if star.traits.may_ask else None
        self._entry_size = 1 + (workload.messages.size if workload and workload.messages else 0)
        self._recorded, self._ended = 0, list[int]()

    def actions(self) -> Iterator[Any]:
        yield from self._replies(0.0, range(len(self._servers)))
        has_begun = [False] * len(self._servers)
        while self._upcoming and not self._is_stuck():
            time, edge, _, link, action = heapq.heappop(self._upcoming)
            if link == OF_CLIENTS:
                yield from self._of_edge(time, edge, action)
                continue
            self._recorded += 1
            if link == UP:
                yield ARRIVE, time, edge, None, UP, 0
                self._reported.append(edge)
                if not self._tree.is_sync or len(self._reported) == len(self._servers):
                    yield COMMIT, time, 0, None, UP, 0
                    yield from self._replies(time, sorted(self._reported))
                    self._reported = []
                continue
            yield ARRIVE, time, 0, None, DOWN, edge
            yield COMMIT, time, 0, None, DOWN, edge
            self._rounds[edge] = 0
            if self._tree.waits or not has_begun[edge]:
                has_begun[edge] = True
                self._servers[edge].resume(time)
                yield from self._of_edge(time, edge, next(self._streams[edge], None))

    def _is_stuck(self) -> bool:
        """Whether the cloud waits for a report that will never come."""
        return self._tree.is_sync and any(self._rounds[edge] is not None for edge in self._ended)

    def _of_edge(self, now: float, edge: int, action: Any) -> Iterator[Any]:
        """All that it does at this time, so that a commit stays with its arrival."""
        follows_arrival = False
        while action and action[1] <= now:
            kind, _, client, detail = action
            if kind == ARRIVE and self._entries:
                self._entries[edge].append(self._recorded)
                self._recorded += self._entry_size
            elif kind == ASK:
                self._translate(detail, edge)
            elif kind == COMMIT and not follows_arrival:
                self._recorded += 1
                yield ARRIVE, now, 0, None, CLOSE, edge
            follows_arrival = kind == ARRIVE or (follows_arrival and kind not in (ASK, COMMIT))
            yield kind, now, client, detail, OF_CLIENTS, edge
            if kind == COMMIT and (rounds := self._rounds[edge]) is not None:
                self._rounds[edge] = rounds + 1
                if rounds + 1 == self._tree.edge_rounds:
                    self._rounds[edge] = None
                    yield self._sent(now, UP, edge)
                    if self._tree.waits:
                        return
            action = next(self._streams[edge], None)
        if action:
            heapq.heappush(self._upcoming, (action[1], edge, next(self._order), OF_CLIENTS, action))
        else:
            self._ended.append(edge)

    def _translate(self, question: Any, edge: int) -> None:
        """From the edge's own numbers of clients and arrivals."""
        if question.probes:
            question.subjects = self._tree.members[edge][question.subjects].tolist()
            question.node = EDGES, edge
        elif self._entries:
            places = (divmod(subject, self._entry_size) for subject in question.subjects)
            question.subjects = [self._entries[edge][arrival] + rest for arrival, rest in places]

    def _replies(self, time: float, receivers: Iterable[int]) -> list[Any]:
        return [self._sent(time, DOWN, edge) for edge in receivers]

    def _sent(self, time: float, link: str, edge: int) -> Any:
        arrives = time + self._tree.delays.item(edge)
        heapq.heappush(self._upcoming, (arrives, edge, next(self._order), link, None))
        return (
            (START, time, edge, None, UP, 0) if link == UP else (START, time, 0, None, DOWN, edge)
        )


def _fold(
    actions: Iterable[Any], num_clients: int, blank: Any, keeps_last: bool
) -> Iterator[Event]:
    """With `keeps_last`, a job's version outlasts it until its edge's next arrival, for `GO_ON`."""
    holders, lookup = Holders(), np.full(num_clients, IDLE, np.int32)
    newest, rounds = {_CLOUD: 0}, collections.Counter[int]()
    heard, jobs = dict[int, int](), collections.Counter[Any]()  # the cloud's round, by edge
    held: dict[Any, list[Any]] = {}  # by link and node: source, start version, steps, numbers
    ended, spare = dict[int, Any](), collections.defaultdict[int, list[int]](list)
    head: tuple[float, int, int, int, int] = (0.0, IDLE, 0, 0, 0)
    rest: dict[str, Any] = {"discarded": 0, "round": 1, "lookup": lookup}
    before, after = list[Assignment](), list[Assignment]()
    changes, dropped, committed = before, tuple[int, ...](), False
    made = started = discarded = lost = 0

    def event(question: Any = None) -> Event:
        nonlocal dropped
        dropped += holders.purge() if holders.released else ()
        return Event(
            *head, committed, before=before, after=after, question=question, dropped=dropped,
            live_versions=len(holders), **rest,
        )  # fmt: skip

    for kind, time, sender, detail, link, receiver in actions:
        is_job = link == OF_CLIENTS
        key, node = (link, receiver if link == DOWN else sender), _CLOUD if link == UP else receiver
        if kind in (START, GO_ON):
            if kind == GO_ON:
                job = [*ended[sender][:2], detail[1], blank]
            elif link == UP:
                job = [newest[sender], heard[sender], None, blank]
            else:
                job = [newest[receiver if is_job else _CLOUD], rounds[receiver], detail, blank]
            if link == DOWN:
                heard[receiver] = rounds[_CLOUD]
            held[key], started = job, started + is_job
            holders[job[0]] += 1
            if is_job:
                changes.append((sender, job[0]))
        elif kind == COMMIT:
            if node in newest:
                holders.release(newest[node])
            newest[node] = rest["made"] = made = made + 1
            holders[made], rounds[node] = 1, rounds[node] + (link != DOWN)
            if committed := link == UP:
                rest["commit_time"], rest["jobs_started"], changes = time, started, after
        elif kind == ASK:
            yield event(detail)._replace(before=list(before), after=list(after))
        elif kind == SET:
            held[key][3] = tuple(detail.values())
        elif kind == CUT:
            held[key][2] = detail
        else:
            if link == CLOSE:
                held[key] = [newest[node], rounds[node], None, blank]
                holders[newest[node]] += 1
            source, start, steps, numbers = job = held.pop(key)
            if kind == ARRIVE:
                yield event()
                head = time, sender, jobs[key], start, rounds[node] - start
                rest = {"link": link, "receiver": receiver, "source": source, "steps": steps}
                rest |= {"numbers": numbers, "round": rounds[_CLOUD] + 1, "discarded": 0}
                if is_job:
                    rest["discarded"], rest["lost"], discarded, lost = discarded, lost, 0, 0
                before, after, dropped, committed = [], [], (), False
                changes = before
                for version in spare.pop(node, ()) if is_job else ():
                    holders.release(version)
            else:
                discarded, lost = discarded + 1, lost + (kind == LOSE)
            jobs[key] += 1
            if is_job:
                changes.append((sender, IDLE))
            if is_job and keeps_last:
                ended[sender] = job
                spare[node].append(source)
            else:
                holders.release(source)
    yield event()
