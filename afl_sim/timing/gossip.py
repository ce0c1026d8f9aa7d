"""The schedules of peers without a server. A node that only watches them ends each round.

An action is a star's, followed by its link and its receiver. An arrival's detail has the time at
which its job ended, and the number that its event carries.
"""

import collections
import functools
import heapq
from collections.abc import Generator, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from afl_sim.base.seeding import Stream
from afl_sim.timing.clocks import Clocks, rates
from afl_sim.timing.events import ARRIVE, COMMIT, IDLE, LOSE, OF_CLIENTS, START, Event
from afl_sim.timing.schedule import Schedule, clocks_of, of_network, workload_of
from afl_sim.timing.server import Server, play
from afl_sim.timing.workload import Workload

# A neighbour's model, whose weight is 1 / number, goes into the watcher's inbox. That is then mixed
# into the model of the peer for which it was filled. A peer whose job is lost starts again.
HEAR, MIX, RESTART, WATCH = "hear", "mix", "restart", "watch"
ROUNDS, PAIRS, PUSH = "rounds", "pairs", "push"  # the ways to gossip


class Peers(NamedTuple):
    neighbours: list[list[int]]  # to which each one sends, in the order of its turns
    exchange: str
    size: int = 0  # of a message, in bytes


def among_peers(star: Schedule, peers: Peers) -> Schedule:
    clocks, workload = clocks_of(star), workload_of(star)
    assert clocks
    playing = functools.partial(_in_pairs if peers.exchange == PAIRS else _in_rounds, peers, clocks)
    heard = sum(map(len, peers.neighbours)) if peers.exchange == ROUNDS else star.num_clients
    sizes = star.num_clients, 3 * star.num_clients + heard
    schedule = of_network(star, lambda: playing(workload), _fold, *sizes)
    schedule.number_names = ("number",)
    return schedule


def _in_rounds(peers: Peers, clocks: Clocks, workload: Workload | None) -> Iterator[Any]:
    """Those who are online train. When all have, each hears from those whose job was not lost."""
    count = clocks.num_clients
    up, down = (peers.size / rates(clocks, way) for way in ("upload", "download"))
    server = Server(clocks, count, _without_transfers(workload))

    def policy(server: Server) -> Generator[Any, Any, None]:
        while (online := server.draw(count)) or server.offline:
            jobs = list(map(server.start, online))
            if not jobs:
                yield server.wait(online=True)
            while server.running:
                server.take((yield server.wait()))
            ends = {job.client: job.end_time for job in jobs if not job.lost}
            messages[:] = _messages(peers, server.version, ends)
            if messages and workload and workload.transfer_times is not None:
                senders, receivers, _ = np.array(messages).T
                done = np.array([ends.get(peer, 0) for peer in range(count)])
                sent = done + up * np.bincount(senders, minlength=count)
                # A peer takes its neighbours' models in one after another, once all have sent.
                np.maximum.at(done, receivers, sent[senders])
                yield server.wait((done + down * np.bincount(receivers, minlength=count)).max())
            server.commit()
            yield server.reply()

    messages, present = list[tuple[int, int, int]](), list[int]()
    for kind, time, peer, detail in play(policy, server):
        if kind != COMMIT:
            yield kind, time, peer, (detail, 0), OF_CLIENTS, peer
            present += [peer] * (kind == ARRIVE)
            continue
        inboxes, have_sent = collections.defaultdict(list), {sender for sender, *_ in messages}
        for sender, receiver, divisor in messages:
            inboxes[receiver].append((ARRIVE, time, sender, (receiver, divisor), HEAR, 0))
        for peer in sorted(present):
            yield from inboxes[peer]
            yield ARRIVE, time, 0, (None, 1 + (peer in have_sent)), MIX, peer
        yield from _watched(time, count)
        present = []


def _messages(peers: Peers, round: int, present: Any) -> Iterator[tuple[int, int, int]]:
    """Senders, receivers, and 1 / their weights."""
    for sender in sorted(present):
        theirs = peers.neighbours[sender]
        if peers.exchange == PUSH:
            theirs = [theirs[round % len(theirs)]]
        for receiver in filter(present.__contains__, theirs):
            most = max(len(theirs), len(peers.neighbours[receiver]))
            yield sender, receiver, 2 if peers.exchange == PUSH else 1 + most


def _in_pairs(peers: Peers, clocks: Clocks, workload: Workload | None) -> Iterator[Any]:
    """A peer whose job has ended swaps models with a neighbour that is online, or with nobody."""
    count, rng = clocks.num_clients, Stream.NEIGHBOURS.rng(clocks.seed)
    up, down = ((peers.size / rates(clocks, way)).tolist() for way in ("upload", "download"))
    partners = dict[int, int]()

    def policy(server: Server) -> Generator[Any, Any, None]:
        swaps: list[tuple[float, int, Any]] = []  # a heap
        for peer in range(count):
            server.start(peer)
        while True:
            job = yield server.wait(swaps[0][0] if swaps else None)
            if job and job.lost:
                server.start(job.client)
            elif job:
                peer, others = job.client, peers.neighbours[job.client]
                others = list(filter(server.is_online, others)) if clocks.availability else others
                other = partners[peer] = others[int(rng.random() * len(others))] if others else peer
                both_ways = max(up[peer] + down[other], up[other] + down[peer])
                heapq.heappush(swaps, (server.time + both_ways * (other != peer), peer, job))
            while swaps and swaps[0][0] <= server.time:
                server.take(job := heapq.heappop(swaps)[2])
                if server.buffered == count:
                    server.commit()
                server.start(job.client)

    for kind, time, peer, detail in play(
        policy, Server(clocks, count, _without_transfers(workload))
    ):
        if kind == COMMIT:
            yield from _watched(time, count)
            continue
        yield kind, time, peer, (detail, 0), OF_CLIENTS, partners[peer] if kind == ARRIVE else peer
        if kind == LOSE:
            yield ARRIVE, time, 0, (None, 0), RESTART, peer


def _without_transfers(workload: Workload | None) -> Workload | None:
    return workload and workload._replace(transfer_times=np.zeros(len(workload.sizes)))


def _watched(time: float, count: int) -> Iterator[Any]:
    yield from ((ARRIVE, time, peer, (None, 0), WATCH, 0) for peer in range(count))
    yield COMMIT, time, 0, None, WATCH, 0


def _fold(actions: Iterable[Any], num_clients: int) -> Iterator[Event]:
    """The peers keep their models themselves, so the only version is the watcher's newest."""
    starts, jobs = [0] * num_clients, [0] * num_clients
    version = started = discarded = 0
    event = Event(0.0, IDLE, 0, 0, 0, False, 0, [], [], lookup=np.full(num_clients, IDLE, np.int32))
    for kind, time, sender, detail, link, receiver in actions:
        if kind == START:
            starts[sender], started = version, started + 1
        elif kind == COMMIT:
            ends = {"commit_time": time, "jobs_started": started, "dropped": (version,)}
            event, version = event._replace(committed=True, made=version + 1, **ends), version + 1
        elif kind != ARRIVE:
            jobs[sender], discarded = jobs[sender] + 1, discarded + 1
        else:
            yield event
            job, start, lost = version, version, 0
            if link == OF_CLIENTS:
                job, start, lost, discarded = jobs[sender], starts[sender], discarded, 0
                jobs[sender] += 1
            event = tuple.__new__(Event, (
                time, sender, job, start, version - start, False, lost, [], [], lost, None, None, 0,
                None, version + 1, 1, (), link, receiver, version, None, detail[1:], None,
            ))  # fmt: skip
    yield event
