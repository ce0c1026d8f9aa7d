"""A population's speeds and absences, and the passing of simulated time."""

import dataclasses
import heapq
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from numpy.typing import ArrayLike

from afl_sim.base import errors
from afl_sim.base.seeding import Stream
from afl_sim.timing.availability import Availability
from afl_sim.timing.latency import Latency, exponential

RATE_SIGMA = errors.number(0, 10)
DROPOUT = errors.number(0, 0.99)


@dataclasses.dataclass(frozen=True, eq=False)
class Clocks:
    """How fast and how reliable the clients are.

    Attributes:
        num_clients: N.
        rate_sigma: each client's rate is drawn once from LogNormal(0, rate_sigma^2).
        mean_latencies: one for each client, in place of the drawn 1 / rate.
        slowness: a score for each client. The mean latencies are dealt out in its order.
        work: a factor on each client's mean latency, such as its number of local steps.
        latency: the distribution of a job's duration; see `afl.timing.latency`.
        availability: see `afl.timing.availability`. A job starts only while its client is online.
            One that ends offline is delivered when the client returns.
        dropout: the probability that a job's update is lost.
        names: what CSV files call the clients. By default, their indices.
        seed: of all the above.
    """

    num_clients: int
    _: dataclasses.KW_ONLY
    rate_sigma: float = 1.0
    mean_latencies: ArrayLike | None = None
    slowness: ArrayLike | None = None
    work: ArrayLike | None = None
    latency: Latency = dataclasses.field(default_factory=exponential)
    availability: Availability | None = None
    dropout: float = 0.0
    names: Sequence[str] | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        errors.CLIENTS.check(num_clients=self.num_clients)
        RATE_SIGMA.check(rate_sigma=self.rate_sigma)
        DROPOUT.check(dropout=self.dropout)
        if not (self.means() > 0).all():
            raise errors.ArgumentError("mean_latencies", "must all be above 0.")

    def means(self) -> np.ndarray:
        """Each client's mean latency."""
        n, rng = self.num_clients, Stream.RATES.rng(self.seed)
        if self.mean_latencies is None:
            means = 1 / rng.lognormal(0, self.rate_sigma, n)
        else:
            means = per_client("mean_latencies", self.mean_latencies, n)
        if self.slowness is not None:
            order = np.lexsort((rng.random(n), per_client("slowness", self.slowness, n)))
            means[order] = np.sort(means)
        return means if self.work is None else means * per_client("work", self.work, n)


def per_client(name: str, values: ArrayLike, num_clients: int) -> np.ndarray:
    array = np.asarray(values)
    numeric = array.dtype.kind in "iuf" and np.isfinite(array).all()
    if array.shape != (num_clients,) or not numeric:
        problem = f"must hold one finite number for each of the {num_clients:,} clients."
        raise errors.ArgumentError(name, problem)
    return array.astype(float)


class World:
    """One playing of the clocks: who is idle, offline or training at the present time."""

    def __init__(self, clocks: Clocks, weights: np.ndarray | None = None) -> None:
        n, seed = clocks.num_clients, clocks.seed
        self.time = 0.0
        self.running: list[tuple[float, int]] = []
        self._idle: list[tuple[float, int]] = []
        self._offline: list[tuple[float, int]] = []
        self._dropout, self._job_end = clocks.dropout, _job_ends(clocks)
        self._weights = [1.0] * n if weights is None else weights.tolist()
        self._last_ticket = 0.0
        self._sampling_rng = Stream.SAMPLING.rng(seed)
        self._dropout_rng = Stream.DROPOUT.rng(seed)
        availability = clocks.availability or (lambda rng, n: lambda client, time: time)
        self._next_online = availability(Stream.AVAILABILITY.rng(seed), n)
        for client in range(n):
            if self._weights[client] > 0:
                self.release(client)

    def release(self, client: int) -> None:
        """Lets the client be drawn again."""
        # In a race of exponential tickets, each next winner is drawn in proportion to its weight.
        wait = self._sampling_rng.standard_exponential() / self._weights[client]
        heapq.heappush(self._idle, (self._last_ticket + wait, client))

    def start_jobs(self, places: int) -> Iterator[int]:
        """Starts idle, online clients until `places` jobs are running, and yields them."""
        while self._offline and self._offline[0][0] <= self.time:
            self.release(heapq.heappop(self._offline)[1])
        while self._idle and len(self.running) < places:
            self._last_ticket, client = heapq.heappop(self._idle)
            online = self._next_online(client, self.time)
            if online <= self.time:
                heapq.heappush(self.running, (self._job_end(self.time, client), client))
                yield client
            elif online < math.inf:
                heapq.heappush(self._offline, (online, client))

    def alive(self) -> bool:
        return bool(self.running or self._offline)

    def advance(self, places: int) -> tuple[int, bool] | None:
        """Moves time on. If a job ends there, gives its client and whether it was delivered."""
        wakes = self._offline[0][0] if self._offline and len(self.running) < places else math.inf
        if not self.running or wakes < self.running[0][0]:
            self.time = wakes
            return None
        self.time, client = heapq.heappop(self.running)
        online = self._next_online(client, self.time)
        if self.time < online < math.inf:
            heapq.heappush(self.running, (online, client))
            return None
        dropout = self._dropout
        lost = online == math.inf or (dropout > 0 and self._dropout_rng.random() < dropout)
        return client, not lost


def always_busy(clocks: Clocks) -> Iterator[tuple[float, int]]:
    """The times and clients at which `World` ends jobs if nobody ever idles, found faster."""
    n, job_end = clocks.num_clients, _job_ends(clocks)
    ends, rank = np.empty(n), min(n - 1, max(256, n // 64))
    order = Stream.SAMPLING.rng(clocks.seed).standard_exponential(n).argsort(kind="stable")
    ends[order] = [job_end(0.0, client) for client in order.tolist()]
    while True:
        # Only the soonest are kept in a heap: a large one would miss the cache at every level.
        horizon = float(np.partition(ends, rank)[rank])
        soonest = np.flatnonzero(ends <= horizon)
        heap = sorted(zip(ends[soonest].tolist(), soonest.tolist(), strict=True))
        while heap:
            yield (ended := heapq.heappop(heap))
            if (end := job_end(*ended)) <= horizon:
                heapq.heappush(heap, (end, ended[1]))
            else:
                ends[ended[1]] = end


def _job_ends(clocks: Clocks) -> Callable[[float, int], float]:
    latency, mean, rng = clocks.latency, clocks.means().item, Stream.LATENCY.rng(clocks.seed)

    def job_end(time: float, client: int) -> float:
        duration = float(latency(rng, client, mean(client)))
        if not (duration > 0 and time + duration < math.inf):
            problem = f"must be finite and above 0, but is {duration} for client {client}."
            raise errors.ArgumentError("latency", problem)
        return time + duration

    return job_end
