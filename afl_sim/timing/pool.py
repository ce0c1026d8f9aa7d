"""The idle clients, from which a server draws."""

import heapq
import math
from collections.abc import Callable

import numpy as np

from afl_sim.timing.availability import NextOnline


class Pool:
    """In a race of exponential tickets, each next winner is drawn in proportion to its weight.

    A client that is started without a draw keeps its ticket, and is passed over if that wins.

    Attributes:
        tickets: each client's latest.
        offline: when each client that a draw found offline comes back, as a heap.
    """

    def __init__(
        self, weights: np.ndarray, rng: np.random.Generator, next_online: NextOnline
    ) -> None:
        self._weights, self._rng, self._next_online = weights.tolist(), rng, next_online
        clients, tickets = np.flatnonzero(weights), np.zeros(len(weights))
        tickets[clients] = rng.standard_exponential(len(clients)) / weights[clients]
        self.tickets: list[float] = tickets.tolist()
        self.offline: list[tuple[float, int]] = []
        self._race = list(zip(tickets[clients].tolist(), clients.tolist(), strict=True))
        heapq.heapify(self._race)
        self._is_in, self._last_winner = (weights > 0).tolist(), 0.0

    def put_back(self, client: int) -> None:
        if not self._is_in[client] and self._weights[client] > 0:
            ticket = self._last_winner + self._rng.standard_exponential() / self._weights[client]
            self._is_in[client], self.tickets[client] = True, ticket
            heapq.heappush(self._race, (ticket, client))

    def wake(self, time: float) -> bool:
        """Puts back those who are online again, and says whether there were any."""
        count = len(self.offline)
        while self.offline and self.offline[0][0] <= time:
            _, client = heapq.heappop(self.offline)
            self._is_in[client] = False
            self.put_back(client)
        return len(self.offline) < count

    def draw(self, count: int, time: float, is_free: Callable[[int], bool]) -> list[int]:
        self.wake(time)
        drawn: list[int] = []
        while self._race and len(drawn) < count:
            self._last_winner, client = heapq.heappop(self._race)
            online = self._next_online(client, time) if is_free(client) else math.inf
            if online <= time:
                drawn.append(client)
            elif online < math.inf:
                heapq.heappush(self.offline, (online, client))
                continue
            self._is_in[client] = False
        return drawn
