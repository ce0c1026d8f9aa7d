"""Schedules from policies: the two modes, and users' own."""

import collections
import inspect
import itertools
import math
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Annotated, Any

import numpy as np
from numpy.typing import ArrayLike

from afl_sim.base import errors
from afl_sim.base.declarations import KEEPS_ROUNDS, ROUND_SIZE, Idle, Unused, checked, trait
from afl_sim.timing import policies
from afl_sim.timing.clocks import Clocks, always_busy, draw_weights, has_transfers
from afl_sim.timing.events import ARRIVE, COMMIT, DISCARD, START, Action
from afl_sim.timing.schedule import Play, Schedule, Script, Traits
from afl_sim.timing.server import Policy, Server, play
from afl_sim.timing.workload import Workload

REPLY = errors.one_of(["before", "after"])
OF_MODES = Unused("with schedule.policy"), Unused("with schedule.delays")
REPLAYED, AMONG_PEERS = Idle("on replayed arrivals"), Idle("with topology.graph")
OF_SYNC = *OF_MODES, Unused("in async mode"), REPLAYED
_OF_ASYNC = *OF_MODES, Unused("in sync mode")
_LIMIT = *OF_MODES, Unused("with schedule.arrivals")
Deadline = Annotated[float | None, errors.POSITIVE, _LIMIT, ROUND_SIZE]
Limit = Annotated[int | None, errors.EVERY, _LIMIT]


def custom(clocks: Clocks, policy: Policy, buffer_size: int) -> Schedule:
    """Who trains, and when the server commits, is up to `policy`.

    Args:
        clocks: the population.
        policy: a generator function that drives an `afl.timing.Server`. It is run from its start
            whenever the schedule is played, so it must keep its state in local variables.
        buffer_size: the most updates that a round can hold.

    Examples:
        Async mode, where each round has five updates:

        >>> def policy(server):
        ...     for client in range(server.num_clients):
        ...         server.start(client)
        ...     while True:
        ...         job = yield server.wait()
        ...         server.take(job)
        ...         server.start(job.client)
        ...         if server.buffered == 5:
        ...             server.commit()
        >>> schedule = custom(Clocks(20), policy, buffer_size=5)
    """
    errors.FUNCTION.check(policy=policy)
    try:
        inspect.signature(policy).bind(None)
    except TypeError:
        raise errors.ArgumentError("policy", "must take one argument, the server.") from None
    errors.BUFFER.check(buffer_size=buffer_size)
    ending = "the policy has ended, or the clients that it waits for are offline for good"
    function, may_ask = getattr(policy, "func", policy), trait(policy, "may_ask", True)
    names = (name for name in policies.__all__ if getattr(policies, name) is function)
    traits = Traits(rounds_vary=True, is_custom=True, may_ask=may_ask, may_set_steps=may_ask)
    traits = traits._replace(settings=(("policy", next(names, function)),))
    return _schedule(Script(policy, options=("policy",)), clocks, buffer_size, ending, traits)


@checked
def asynchronous(
    clocks: Clocks,
    buffer_size: int,
    *,
    concurrency: Annotated[int | None, errors.CLIENTS, _OF_ASYNC, REPLAYED] = None,
    reply: Annotated[str, REPLY, _OF_ASYNC, KEEPS_ROUNDS, AMONG_PEERS] = "before",
    max_staleness: Annotated[int | None, errors.ROUNDS, _OF_ASYNC, REPLAYED] = None,
    deadline: Deadline = None,
    max_jobs: Limit = None,
    min_separation: Limit = None,
) -> Schedule:
    """Clients work at their own pace, and every `buffer_size` arrivals make a round.

    Args:
        clocks: the population.
        buffer_size: B. It may exceed the number of clients.
        concurrency: in async mode, the most clients that train at once. A free place goes to an
            idle, online client drawn uniformly, as in FedBuff. By default everyone trains.
        reply: in async mode, whether the job that follows a buffer's last arrival starts `before`
            or `after` the global update.
        max_staleness: in async mode, staler updates are discarded on arrival.
        deadline: a round also [closes this long after it opened](protocol.md#deadlines).
        max_jobs: the most arrivals of one client.
        min_separation: the least difference between the rounds of two arrivals of one client.
    """
    errors.BUFFER.check(buffer_size=buffer_size)
    (errors.whole(1, clocks.num_clients) | errors.NONE).check(concurrency=concurrency)
    stalest = math.inf if max_staleness is None else max_staleness

    def policy(server: Server) -> Generator[Any, Any, None]:
        closes, late = server.time + (deadline or math.inf), False
        places = min(concurrency or server.num_clients, server.num_clients)
        limit = _limiting(server, max_jobs, min_separation or 0)
        while True:
            full = server.buffered == server.buffer_size
            if not full or reply == "before":
                for client in server.draw(places - len(server.running)):
                    server.start(client)
            if full or late:
                server.commit()
                yield server.reply()
                closes, late = server.time + (deadline or math.inf), False
                continue
            running, until = len(server.running), closes if server.buffered else math.inf
            if not running and not server.offline and until == math.inf:
                return
            job = yield server.wait(until, online=running < places)
            late = job is None and server.time >= until
            if deadline and server.time > closes:  # rounds without an arrival have passed
                closes += math.ceil((server.time - closes) / deadline) * deadline
            if job and server.version - job.start_version > stalest:
                server.cancel(job)
            elif job and server.take(job):
                limit(job.client)

    def play_busy(workload: Workload | None) -> Iterator[Action]:
        jobs = zip(always_busy(clocks, workload), itertools.repeat(True))
        return restarting(jobs, clocks.num_clients, buffer_size, reply, max_staleness)

    limits = _given(deadline=deadline, max_jobs=max_jobs, min_separation=min_separation)
    limits += _given(concurrency=concurrency)
    busy = not (limits or clocks.availability or clocks.dropout)
    script = Script(policy, options=limits + _given(max_staleness=max_staleness))
    ending = _ending("every client is offline for good", max_jobs, min_separation)
    settings = ("mode", "async"), ("max_staleness", max_staleness)
    traits = Traits(rounds_vary=bool(deadline), is_finite=bool(max_jobs), settings=settings)
    return _schedule(script, clocks, buffer_size, ending, traits, play_busy if busy else None)


def restarting(
    jobs: Iterable[tuple[tuple[float, int], bool]],
    num_clients: int,
    buffer_size: int,
    reply: str,
    max_staleness: int | None = None,
) -> Iterator[Action]:
    """Async mode if every client starts again at once. A job is ((time, client), taken)."""
    yield from ((START, 0.0, client, None) for client in range(num_clients))
    arrivals, starts = 0, dict[int, int]()
    for (time, client), taken in jobs:
        if taken and max_staleness is not None:
            taken = arrivals // buffer_size - starts.get(client, 0) <= max_staleness
        arrivals += taken
        full = taken and arrivals % buffer_size == 0
        yield ARRIVE if taken else DISCARD, time, client, None
        if full and reply == "after":
            yield COMMIT, time, 0, None
        yield START, time, client, None
        if full and reply == "before":
            yield COMMIT, time, 0, None
        if max_staleness is not None:
            starts[client] = (arrivals - (full and reply == "before")) // buffer_size


@checked
def synchronous(
    clocks: Clocks,
    sample_size: int,
    *,
    weights: ArrayLike | None = None,
    over_selection: Annotated[int, errors.whole(0, 10**7), OF_SYNC] = 0,
    deadline: Deadline = None,
    max_jobs: Limit = None,
    min_separation: Limit = None,
) -> Schedule:
    """Each round draws online clients without replacement, and waits for `sample_size` of them.

    A job that drops out is replaced by a new draw, so that without a deadline every round has B
    arrivals.

    Args:
        clocks: the population.
        sample_size: B.
        weights: each draw is in proportion to these. By default it is uniform.
        over_selection: in sync mode, draws this many more clients, and discards the slowest.
        deadline: a round also closes this long after its first job started, or when nothing runs.
            Running jobs are discarded.
        max_jobs: as in `asynchronous`.
        min_separation: as in `asynchronous`.
    """
    candidates = clocks.num_clients
    if weights is not None:
        candidates = int(np.count_nonzero(draw_weights(weights, clocks.num_clients)))
        weights = np.array(weights)
    errors.BUFFER.check(sample_size=sample_size)
    if sample_size > candidates:
        problem = f"must be at most the {candidates:,} clients to draw from, not {sample_size:,}."
        raise errors.ArgumentError("sample_size", problem)
    errors.whole(0, candidates - sample_size).check(over_selection=over_selection)

    def policy(server: Server) -> Generator[Any, Any, None]:
        limit, size = _limiting(server, max_jobs, min_separation or 1), server.buffer_size
        while True:
            closes = math.inf
            while server.buffered < size:
                places = size + over_selection - server.buffered
                for client in server.draw(places - len(server.running)):
                    server.start(client)
                if not (running := len(server.running)):
                    if deadline and server.buffered:
                        break
                    if not server.offline:
                        return
                elif deadline:
                    closes = min(closes, server.time + deadline)
                job = yield server.wait(closes, online=running < places)
                if job is None and server.time >= closes:
                    break
                if job and server.take(job):
                    limit(job.client)
            server.cancel()
            server.commit()
            yield server.reply()

    offline = "too many clients are offline for good to fill a round"
    ending = _ending(offline, max_jobs, min_separation)
    options = _given(deadline=deadline, max_jobs=max_jobs, min_separation=min_separation)
    options += _given(weights=weights, over_selection=over_selection or None)
    traits = Traits(
        rounds_vary=bool(deadline),
        is_finite=bool(max_jobs),
        is_sync=True,
        settings=(("mode", "sync"), ("max_staleness", 0)),
        is_uniform_sample=not (options or clocks.availability or clocks.dropout),
    )
    return _schedule(Script(policy, weights, options), clocks, sample_size, ending, traits)


def _limiting(server: Server, max_jobs: int | None, separation: int) -> Callable[[int], None]:
    """What to call with each client that has arrived."""
    arrivals: collections.Counter[int] = collections.Counter()

    def limit(client: int) -> None:
        arrivals[client] += 1
        if arrivals[client] == max_jobs:
            server.rest(client, math.inf)
        elif separation:
            server.rest(client, separation)

    return limit


def _ending(otherwise: str, max_jobs: int | None, min_separation: int | None) -> str:
    given = {"max_jobs": max_jobs, "min_separation": min_separation}
    limits = " and ".join(f"{name}={value}" for name, value in given.items() if value)
    limited = f"too few clients may still train to fill a round, with {limits}"
    return limited if limits else otherwise


def _given(**options: Any) -> tuple[str, ...]:
    return tuple(name for name, value in options.items() if value is not None)


def _schedule(
    script: Script, clocks: Clocks, size: int, ending: str, traits: Traits, fast: Play | None = None
) -> Schedule:
    def playing(workload: Workload | None) -> Iterator[Action]:
        server = Server(clocks, size, workload)
        if script.weights is not None:
            server.set_weights(script.weights)
        return play(script.policy, server)

    traits = traits._replace(has_transfers=has_transfers(clocks), script=script)
    return Schedule(fast or playing, clocks.num_clients, size, clocks.names, ending, traits, clocks)
