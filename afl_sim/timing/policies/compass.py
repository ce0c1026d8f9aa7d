"""FedCompass, which gives clients as many steps as make them arrive in groups."""

import dataclasses
import math
from collections.abc import Generator
from typing import Annotated, Any

from afl_sim.base import errors
from afl_sim.base.declarations import checked, with_traits
from afl_sim.timing.jobs import Job
from afl_sim.timing.server import Server

Steps = Annotated[int | None, errors.COUNT]
_NEWEST_WEIGHT, _PATIENCE = 0.9, 1.5  # in the estimate of a speed; times the expected duration


@dataclasses.dataclass(eq=False)
class _Group:
    expected: float
    latest: float
    fastest: float = math.inf  # the least time for a step among its clients
    awaited: int = 0
    arrived: list[Job] = dataclasses.field(default_factory=list)  # held until it commits


@with_traits(may_take_all=True)  # in one group
@checked
def fedcompass(
    server: Server, *, min_steps: Steps = None, max_steps: Steps = None
) -> Generator[Any, Any, None]:
    """Groups arrive together, by taking from Qmin to Qmax steps (Li et al., arXiv 2309.14675).

    A group commits its own updates when it is complete, or at 1.5 times its expected duration. A
    client's first update is committed at once. A late one waits in the buffer for the next commit,
    where the authors' waits for the next group's. Qmax is `max_steps`, by default the most steps
    that a client is set to, and Qmin is `min_steps`, by default a fifth of it. A full buffer is
    committed at once. A config gives it a buffer of N, unless B is 1.

    APPFL drops a late update if the same client delivers again first, and we keep it. The paper's
    server is `mean(optax.sgd(0.9), divisor="clients", weight=staleness.polynomial())`.
    """
    most = max_steps or int(server.steps.max())
    if (min_steps or 1) > most:
        raise errors.ArgumentError("min_steps", f"must be at most max_steps, which is {most:,}.")
    compass = _Compass(server, min_steps or max(1, round(most / 5)), most)
    for client in range(server.num_clients):
        server.start(client, most)
    while True:
        due = min(compass.groups, key=lambda group: group.latest, default=None)
        if job := (yield server.wait(until=due.latest if due else None)):
            compass.receive(job)
        elif due:
            compass.close(due)


class _Compass:
    def __init__(self, server: Server, least: int, most: int) -> None:
        self._server, self._least, self._most = server, least, most
        self.groups: list[_Group] = []  # those that have not committed
        self._group_of: dict[int, _Group] = {}
        self._step_time: dict[int, float] = {}

    def receive(self, job: Job) -> None:
        server, client = self._server, job.client
        newest = max(server.time - job.start_time, 1e-12) / (job.steps or 1)
        earlier = self._step_time.get(client, newest)
        self._step_time[client] = (1 - _NEWEST_WEIGHT) * earlier + _NEWEST_WEIGHT * newest
        group = self._group_of.get(client)
        if group is None:
            self._commit([job])
            self._assign(client)
        elif group not in self.groups:  # it is late
            self._take(job)
            self._assign(client)
        else:
            group.arrived.append(job)
            if len(group.arrived) == group.awaited:
                self.close(group)

    def close(self, group: _Group) -> None:
        self.groups.remove(group)
        self._commit(group.arrived)
        for job in sorted(group.arrived, key=lambda job: self._step_time[job.client]):
            self._assign(job.client)

    def _take(self, job: Job) -> None:
        self._server.take(job)
        if self._server.buffered == self._server.buffer_size:
            self._server.commit()

    def _commit(self, jobs: list[Job]) -> None:
        """With the late updates, which go on waiting if none of the jobs has delivered."""
        for job in jobs:
            self._take(job)
        if any(not job.lost for job in jobs):
            self._server.commit()

    def _assign(self, client: int) -> None:
        """Joins the group that allows it the most steps, or else founds one."""
        now, step_time = self._server.time, self._step_time[client]

        def steps_until(time: float) -> int:
            return math.floor((time - now) / step_time + 1e-9)

        steps, group = 0, None
        for other in self.groups:
            if max(steps, self._least) <= (allowed := steps_until(other.expected)) <= self._most:
                steps, group = allowed, other
        if group is None:
            # It ends when the fastest client of another group could next arrive, and so join.
            aims = (steps_until(g.latest + g.fastest * self._most) for g in self.groups)
            steps = max(self._least, max((n for n in aims if n <= self._most), default=self._most))
            group = _Group(now + steps * step_time, now + steps * step_time * _PATIENCE)
            self.groups.append(group)
        group.awaited, group.fastest = group.awaited + 1, min(group.fastest, step_time)
        self._group_of[client] = group
        self._server.start(client, steps)
