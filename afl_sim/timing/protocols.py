"""The two modes: who is given a job, and which updates the server takes."""

import itertools
from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import ArrayLike

from afl_sim.base import errors
from afl_sim.timing.clocks import Clocks, World, always_busy, per_client
from afl_sim.timing.events import ARRIVE, COMMIT, DISCARD, LOSE, START, Happening
from afl_sim.timing.schedule import Schedule

REPLY = errors.one_of(["before", "after"])


def asynchronous(
    clocks: Clocks,
    buffer_size: int,
    *,
    concurrency: int | None = None,
    reply: str = "before",
    max_staleness: int | None = None,
) -> Schedule:
    """Clients work at their own pace, and every `buffer_size` arrivals make a round.

    Args:
        clocks: the population.
        buffer_size: B. It may exceed the number of clients.
        concurrency: the most clients that train at once. A free place goes to an idle, online
            client drawn uniformly, as in FedBuff. By default everyone trains.
        reply: whether the job that follows a buffer's last arrival starts `before` or `after`
            the global update.
        max_staleness: staler updates are discarded on arrival.
    """
    errors.BUFFER.check(buffer_size=buffer_size)
    (errors.whole(1, clocks.num_clients) | errors.NONE).check(concurrency=concurrency)
    (errors.ROUNDS | errors.NONE).check(max_staleness=max_staleness)
    REPLY.check(reply=reply)
    places = concurrency or clocks.num_clients

    def play() -> Iterator[Happening]:
        world, held = World(clocks), [0] * clocks.num_clients
        version = buffered = 0
        while True:
            if buffered < buffer_size or reply == "before":
                for client in world.start_jobs(places):
                    held[client] = version
                    yield START, world.time, client
            if buffered == buffer_size:
                version, buffered = version + 1, 0
                yield COMMIT, world.time, 0
            elif not world.alive():
                return
            elif ended := world.advance(places):
                client, taken = ended
                stale = max_staleness is not None and version - held[client] > max_staleness
                buffered += taken and not stale
                world.release(client)
                yield LOSE if not taken else DISCARD if stale else ARRIVE, world.time, client

    def play_busy() -> Iterator[Happening]:
        jobs = zip(always_busy(clocks), itertools.repeat(True))
        return restarting(jobs, clocks.num_clients, buffer_size, reply)

    busy = concurrency is max_staleness is clocks.availability is None and not clocks.dropout
    ending = "every client is offline for good"
    return Schedule(
        play_busy if busy else play, clocks.num_clients, buffer_size, clocks.names, ending
    )


def restarting(
    jobs: Iterable[tuple[tuple[float, int], bool]], num_clients: int, buffer_size: int, reply: str
) -> Iterator[Happening]:
    """Async mode if every client starts again at once. A job is ((time, client), taken)."""
    yield from ((START, 0.0, client) for client in range(num_clients))
    arrivals = 0
    for (time, client), taken in jobs:
        arrivals += taken
        full = taken and arrivals % buffer_size == 0
        yield ARRIVE if taken else DISCARD, time, client
        if full and reply == "after":
            yield COMMIT, time, 0
        yield START, time, client
        if full and reply == "before":
            yield COMMIT, time, 0


def synchronous(
    clocks: Clocks,
    sample_size: int,
    *,
    weights: ArrayLike | None = None,
    over_selection: int = 0,
) -> Schedule:
    """Each round draws online clients without replacement, and waits for `sample_size` of them.

    A job that drops out is replaced by a new draw, so that every round has B arrivals.

    Args:
        clocks: the population.
        sample_size: B.
        weights: each draw is in proportion to these. By default it is uniform.
        over_selection: this many more clients are drawn, and the slowest are discarded.
    """
    candidates = clocks.num_clients
    if weights is not None:
        weights = per_client("weights", weights, clocks.num_clients)
        positive = weights[weights > 0]
        candidates = len(positive)
        if weights.min() < 0 or not candidates or positive.max() / 1e9 > positive.min():
            problem = "must be 0 or positive, not all 0, and within a factor of 1e9 of each other."
            raise errors.ArgumentError("weights", problem)
        weights = weights / positive.max()
    errors.BUFFER.check(sample_size=sample_size)
    if sample_size > candidates:
        problem = f"must be at most the {candidates:,} clients to draw from, not {sample_size:,}."
        raise errors.ArgumentError("sample_size", problem)
    errors.whole(0, candidates - sample_size).check(over_selection=over_selection)

    def play() -> Iterator[Happening]:
        world = World(clocks, None if weights is None else np.asarray(weights))
        while True:
            done: list[int] = []
            while len(done) < sample_size:
                places = sample_size + over_selection - len(done)
                for client in world.start_jobs(places):
                    yield START, world.time, client
                if not world.alive():
                    return
                if ended := world.advance(places):
                    client, taken = ended
                    (done.append if taken else world.release)(client)
                    yield ARRIVE if taken else LOSE, world.time, client
            while world.running:
                done.append(world.running.pop()[1])
                yield DISCARD, world.time, done[-1]
            for client in done:
                world.release(client)
            yield COMMIT, world.time, 0

    ending = "too many clients are offline for good to fill a round"
    return Schedule(play, clocks.num_clients, sample_size, clocks.names, ending)
