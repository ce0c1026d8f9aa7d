"""Async mode that gives up or cuts short the jobs which have become too stale."""

import collections
import math
from collections.abc import Generator
from typing import Annotated, Any

from afl_sim.base import errors
from afl_sim.base.declarations import checked, with_traits
from afl_sim.timing.server import Server


@with_traits(may_ask=False)
@checked
def ringmaster(
    server: Server, *, restart_staleness: Annotated[int | None, errors.EVERY] = None
) -> Generator[Any, Any, None]:
    """Async, but a running job is restarted once its staleness reaches R (arXiv 2501.16168).

    R is `restart_staleness`, by default N / B rounded up, which is async mode's mean staleness.
    The client that fills the buffer gets the new version. The paper has B = 1 and one step.
    """
    limit = restart_staleness or math.ceil(server.num_clients / server.buffer_size)
    oldest_first = collections.deque(map(server.start, range(server.num_clients)))
    while True:
        job = yield server.wait()
        server.take(job)
        if server.buffered == server.buffer_size:
            server.commit()
        oldest_first.append(server.start(job.client))
        while oldest_first[0].end_time or server.version - oldest_first[0].start_version >= limit:
            if not (stale := oldest_first.popleft()).end_time:
                server.cancel(stale)
                oldest_first.append(server.start(stale.client))


@with_traits(takes_more=True)
def port(
    server: Server, round_size: int, *, staleness_bound: int = 10
) -> Generator[Any, Any, None]:
    """Async, but a round also takes the steps so far of each job at the bound (Su and Li 2022).

    A round ends with `round_size` arrivals, and so may hold N more. No update is staler than
    `staleness_bound`. In a config, both are settings of `algorithm`. The clients whose jobs end a
    round get the new version.
    """
    oldest_first = collections.deque(map(server.start, range(server.num_clients)))
    while True:
        server.take(job := (yield server.wait()))
        idle, due = [job.client], server.version - staleness_bound
        if server.buffered >= round_size:
            while oldest_first and oldest_first[0].start_version <= due:
                if (stale := oldest_first.popleft()).end_time is None:
                    server.interrupt(stale)
                    server.take(stale)
                    idle.append(stale.client)
            server.commit()
        oldest_first.extend(map(server.start, idle))
