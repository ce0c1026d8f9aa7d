"""An edge server's own schedule: a star's script, played on some of the clients."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from afl_sim.base.seeding import Stream
from afl_sim.timing.availability import NextOnline
from afl_sim.timing.clocks import Clocks
from afl_sim.timing.events import ASK, COMMIT, Action
from afl_sim.timing.latency import for_clients
from afl_sim.timing.schedule import Script
from afl_sim.timing.server import Server, play
from afl_sim.timing.workload import Workload

_FAR_APART = 0x9E3779B9  # the seeds of two edges. The first has the star's


class Edge(Server):
    """From every so many commits until it `resumes`, no new job begins and none is taken."""

    def __init__(self, clocks: Clocks, size: int, workload: Workload | None, every: int) -> None:
        super().__init__(clocks, size, workload)
        self._every = every  # or 0, if it never waits
        self._started_by_report: int | None = None

    def commit(self) -> None:
        had_updates = self._buffered
        super().commit()
        reports = had_updates and self._every and not self._version % self._every
        if reports and self._started_by_report is None:
            self._started_by_report = self._started

    def resume(self, time: float) -> None:
        self._time, first = max(self._time, time), self._started_by_report
        self._started_by_report = None
        for number, job, _ in self._untimed:
            if (first is None or number > first) and job.start_time < time:
                job.start_time = self._next_online(job.client, time)

    def _time_new_jobs(self) -> None:
        if self._started_by_report is None:
            super()._time_new_jobs()


def each(clocks: Clocks, workload: Workload | None, members: list[np.ndarray]) -> Iterator[Any]:
    """Each edge's clocks and workload. Speeds and absences stay those of the whole population."""
    means, bind = dataclasses.replace(clocks, steps=None).means(), clocks.availability
    online = bind and bind(Stream.AVAILABILITY.rng(clocks.seed), clocks.num_clients)
    for edge, clients in enumerate(members):
        given = {name: getattr(clocks, name) for name in ("steps", "upload", "download")}
        ours = Clocks(
            len(clients),
            mean_latencies=means[clients],
            latency=for_clients(clocks.latency, clients),
            availability=online and functools.partial(_bound, online, clients.tolist()),
            dropout=clocks.dropout,
            seed=(clocks.seed + edge * _FAR_APART) % 2**32,
            one_draw=clocks.one_draw,
            **{k: np.asarray(x)[clients] if np.ndim(x) else x for k, x in given.items()},
        )
        parts: Any = [x[clients] if isinstance(x, np.ndarray) else x for x in workload or ()]
        yield ours, workload and Workload(*parts)


def _bound(online: NextOnline, clients: list[int], *_: Any) -> NextOnline:
    return lambda client, time: online(clients[client], time)


def actions(script: Script, server: Edge, clients: np.ndarray) -> Iterator[Action]:
    """With the clients' indices among all."""
    if script.weights is not None:
        server.set_weights(script.weights[clients])
    index = clients.tolist()
    return script.edit(
        (kind, time, client if kind in (ASK, COMMIT) else index[client], detail)
        for kind, time, client, detail in play(script.policy, server)
    )
