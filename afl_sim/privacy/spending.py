"""Each client's |C u|^2, where u holds the sum of its updates' weights in each round.

With correlated noise, that grows for every client in every round. So a client has a record as of
its last arrival, from which later values follow in closed form. The worst client is sought only
among those who might still overtake the present one.
"""

from typing import NamedTuple

import numpy as np
from immutables import Map

from afl_sim.privacy.settings import CORRELATIONS

# A record is a row: the client, the rounds so far, |C u|^2, and the state of C's recurrence.
_CLIENT, _ROUNDS, _SQUARE, _STATE = 0, 1, 2, slice(3, None)


class Spent(NamedTuple):
    noise: str
    rounds: int
    records: Map[int, tuple[float, ...]]
    candidates: np.ndarray  # the records of all who may yet be the worst

    @classmethod
    def nothing(cls, noise: str) -> "Spent":
        return cls(noise, 0, Map(), np.zeros((0, 3 + len(CORRELATIONS[noise][0]))))

    def plus_round(self, clients: np.ndarray, weights: np.ndarray) -> "Spent":
        decays, scales = CORRELATIONS[self.noise]
        distinct, places = np.unique(clients, return_inverse=True)
        totals, blank = np.bincount(places, np.abs(weights)), (0.0,) * (2 + len(decays))
        rows = self._now(np.array([self.records.get(c) or (c, *blank) for c in distinct.tolist()]))
        rows[:, _SQUARE] += (totals + (rows[:, _STATE] * scales).sum(axis=1)) ** 2
        rows[:, _STATE] = rows[:, _STATE] * decays + totals[:, None]
        rows[:, _ROUNDS] += 1
        renewed = zip(distinct.tolist(), map(tuple, rows.tolist()), strict=True)
        records = self.records.update(renewed)
        others = self.candidates[~np.isin(self.candidates[:, _CLIENT], distinct)]
        later = Spent(self.noise, self.rounds + 1, records, np.concatenate([others, rows]))
        return later._replace(candidates=later.candidates[later._may_lead()])

    def worst(self) -> float:
        """The largest |C u|."""
        return float(np.sqrt(self._now(self.candidates)[:, _SQUARE].max(initial=0)))

    def of_all(self, num_clients: int) -> np.ndarray:
        records, norms = self._now(self.table()), np.zeros(num_clients)
        norms[records[:, _CLIENT].astype(int)] = np.sqrt(records[:, _SQUARE])
        return norms

    def table(self) -> np.ndarray:
        return np.array(sorted(self.records.values())).reshape(-1, self.candidates.shape[1])

    def restored(self, rounds: int, table: np.ndarray, candidates: np.ndarray) -> "Spent":
        records = Map({int(row[_CLIENT]): tuple(row) for row in table.tolist()})
        return Spent(self.noise, rounds, records, candidates)

    def _now(self, records: np.ndarray) -> np.ndarray:
        """A copy that has been through the rounds without an arrival."""
        records, (decays, _) = records.astype(float), CORRELATIONS[self.noise]
        passed, ratios = self.rounds - records[:, _ROUNDS, None], np.outer(decays, decays).ravel()
        geometric = (1 - ratios**passed) / np.where(ratios < 1, 1 - ratios, 1)
        series = np.where(ratios < 1, geometric, passed)
        records[:, _SQUARE] += (self._terms(records) * series).sum(axis=1)
        records[:, _STATE] *= decays**passed
        records[:, _ROUNDS] = self.rounds
        return records

    def _terms(self, records: np.ndarray) -> np.ndarray:
        """Of the next round's (C u)^2 without an arrival. Each decays at a ratio of its own."""
        parts = records[:, _STATE] * CORRELATIONS[self.noise][1]
        return (parts[:, :, None] * parts[:, None, :]).reshape(len(parts), parts.shape[1] ** 2)

    def _may_lead(self) -> np.ndarray:
        """Which candidates may pass the worst before they arrive again. Its arrivals only add."""
        records, (decays, _) = self._now(self.candidates), CORRELATIONS[self.noise]
        squares, terms = records[:, _SQUARE], self._terms(records)
        ratios = np.outer(decays, decays).ravel()
        leader = squares.argmax()
        gains = np.maximum(terms - terms[leader], 0) / np.maximum(1 - ratios, 2.0**-31)
        return (squares + gains.sum(axis=1) > squares[leader]) | (np.arange(len(records)) == leader)
