"""Rounds that wait for a gradient from every client or group, while the fast ones go on."""

import collections
import math
from collections.abc import Generator
from typing import Any

from afl_sim.base.declarations import with_traits
from afl_sim.timing.jobs import PolicyError
from afl_sim.timing.server import Server

_waiting = with_traits(may_ask=False, waits_for_all=True)


@_waiting
def malenia(server: Server) -> Generator[Any, Any, None]:
    """All work at one version until each has delivered, and then all restart (arXiv 2305.12387).

    Running jobs are lost at the restart. The schedule ends if a client leaves for good.
    """
    while all(_start(server, client) for client in range(server.num_clients)):
        missing = set(range(server.num_clients))
        while missing:
            job = yield server.wait()
            if server.take(job):
                missing.discard(job.client)
            if missing and not _start(server, job.client):
                return
        server.cancel()
        server.commit()


@_waiting
def ringleader(server: Server) -> Generator[Any, Any, None]:
    """As `malenia`, but nobody idles and no work is lost (arXiv 2509.22860).

    Once every client has delivered, each client's next arrival makes a version, which that client
    alone gets. All other jobs go on from the model that they hold, and those of clients already
    served count for the next cycle. The schedule ends if a client leaves for good.
    """
    everyone = range(server.num_clients)
    missing, missing_next, unserved = set(everyone), set(everyone), set(everyone)
    is_complete = all(_start(server, client) for client in everyone)
    while is_complete:
        job = yield server.wait()
        version = job.start_version
        if server.take(job):
            (missing if job.client in unserved else missing_next).discard(job.client)
            if job.client in unserved and not missing:
                server.commit()
                unserved.remove(job.client)
                version = server.version
        if not unserved:
            missing, missing_next, unserved = missing_next, set(everyone), set(everyone)
        is_complete = _start(server, job.client, version)


@_waiting
def basgd(server: Server, groups: int = 5) -> Generator[Any, Any, None]:
    """Async, but a round ends when each of the `groups` has delivered (Yang and Li 2021).

    Client i is in group i mod `groups`. The schedule ends if a whole group leaves for good.
    """
    if groups > server.num_clients:
        raise PolicyError(
            f"basgd has {groups:,} groups, but only {server.num_clients:,} clients at its server."
        )
    left = collections.Counter(client % groups for client in range(server.num_clients))
    missing, idle = set(left), list(range(server.num_clients))
    while True:
        for client in idle:
            left[client % groups] -= server.start(client).start_time == math.inf
            if not left[client % groups]:
                return
        job = yield server.wait()
        if server.take(job):
            missing.discard(job.client % groups)
        if not missing:
            server.commit()
            missing = set(left)
        idle = [job.client]


def _start(server: Server, client: int, version: int | None = None) -> bool:
    """Whether the job will ever begin."""
    begins = server.start(client, version=version).start_time < math.inf
    if not (begins or server.version):
        raise PolicyError(
            f"Client {client} is offline for good from time {server.time:g}, but malenia and "
            "ringleader need every client in every round."
        )
    return begins
