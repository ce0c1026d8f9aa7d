"""What each client has spent on its examples: the count of its noisy gradients."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from immutables import Map

from afl_sim.base import errors
from afl_sim.base.records import Record
from afl_sim.core import CLIENTS
from afl_sim.privacy import distributions
from afl_sim.privacy.settings import Privacy
from afl_sim.timing import Event, Schedule
from afl_sim.timing.schedule import events_until

_MAX_ARRIVALS = 5_000_000  # that are played to find the noise for a budget
_MAX_KINDS = 2000  # of clients whose noise is found, at about half a second each


@dataclasses.dataclass(frozen=True, eq=False)
class Gradients(Record):
    """The part of a state's ledger."""

    terms: tuple[object, ...]  # all that has to stay the same for the account to hold
    shares: np.ndarray  # of each client's examples in a sample, which have to as well
    counts: Map[int, int] = Map()  # noqa: RUF009

    def array(self) -> np.ndarray:
        counts = np.zeros(len(self.shares), np.int64)
        counts[list(self.counts.keys())] = list(self.counts.values())
        return counts

    def saved(self) -> dict[str, np.ndarray]:
        return {"noisy_gradients": self.array()}

    def restored(self, saved: dict[str, Any]) -> "Gradients":
        counts = enumerate(saved["noisy_gradients"].tolist())
        return self.replace(counts=Map((client, count) for client, count in counts if count))


class ClientAccounts:
    """Accounts each client over its own jobs that arrive.

    Args:
        shares: of each client's examples in a sample.
        steps: each one's in a job, unless a policy chooses.
        gradients: how many a job takes in each step, and beside its steps.
        sampling: what else decides the samples.

    Attributes:
        privacy: with each client's noise multiplier, if those had to be found.
        noise: the same as an array.
    """

    may_amplify = False

    def __init__(
        self,
        privacy: Privacy,
        schedule: Schedule,
        shares: np.ndarray,
        steps: np.ndarray,
        gradients: tuple[int, int],
        sampling: object,
    ) -> None:
        self.privacy, self._schedule, self._shares = privacy, schedule, shares
        self._steps, self._gradients = steps, gradients
        self.noise, self._budgets = map(self._for_each, ("noise_multiplier", "epsilon"))
        self._planned = np.zeros(len(shares), np.int64)  # counts that are known to be within budget
        has_stop = privacy.rounds is not None or privacy.time is not None
        if self.noise is None and not (has_stop or schedule.traits.is_finite):
            raise errors.InputError("privacy.epsilon needs the rounds or the time that it is for.")
        if self._budgets is not None and (has_stop or self.noise is None):
            self._keep_within(self.forecast(privacy.rounds, privacy.time).array())
        self.terms = privacy.clip, self.noise.tobytes(), privacy.seed is None, sampling

    def open_account(self) -> Gradients:
        return Gradients(self.terms, self._shares)

    def spending(self, account: Gradients, events: Sequence[Event]) -> Gradients:
        """After those arrivals. It refuses one that would pass its client's budget."""
        later = self._plus(account, events)
        for event in events if self._budgets is not None else ():
            client = event.client
            if event.link == CLIENTS and later.counts[client] > self._planned[client]:
                self._require_budget(client, later.counts[client])
        return later

    def columns(self, account: Gradients) -> dict[str, Any]:
        """Nobody is the worst while another has as large a share and count, and no more noise."""
        counts, found = account.array(), 0.0
        left = np.lexsort((self.noise, -counts, -self._shares))
        while len(left):
            client = left[0]
            found = max(found, self._epsilon(client, counts[client]))
            left = left[(counts[left] > counts[client]) | (self.noise[left] < self.noise[client])]
        return {"epsilon": found}

    def of_clients(self, account: Gradients) -> np.ndarray:
        return np.array(list(itertools.starmap(self._epsilon, enumerate(account.array()))))

    def forecast(self, rounds: int | None, time: float | None) -> Gradients:
        """That of a run to those limits, found without training."""
        events = events_until(self._schedule, 0, rounds, time)
        account = self._plus(Gradients((), self._shares), itertools.islice(events, _MAX_ARRIVALS))
        if next(events, None):
            raise errors.InputError(
                f"Epsilon can be planned for {_MAX_ARRIVALS:,} arrivals, and this has more. "
                "Stop it earlier, or give privacy.noise_multiplier."
            )
        return account

    def _plus(self, account: Gradients, events: Any) -> Gradients:
        counts = account.counts
        for event in (event for event in events if event.link == CLIENTS):
            more = self._of_job(event.steps or self._steps.item(event.client))
            counts = counts.set(event.client, counts.get(event.client, 0) + more)
        return account.replace(counts=counts)

    def _of_job(self, steps: Any) -> Any:
        return steps * self._gradients[0] + self._gradients[1]

    def _epsilon(self, client: int, count: Any) -> float:
        share, noise = self._shares.item(client), self.noise.item(client)
        return distributions.epsilon(share, noise, int(count), self.privacy.delta)

    def _keep_within(self, counts: np.ndarray) -> None:
        if self.noise is not None:
            for client, count in enumerate(counts):
                self._require_budget(client, count)
        else:
            # One that never arrives gets the noise for a single job.
            counts = np.where(counts, counts, self._of_job(self._steps))
            kinds = list(
                zip(*(x.tolist() for x in (self._shares, counts, self._budgets)), strict=True)
            )
            if len(set(kinds)) > _MAX_KINDS:
                raise errors.InputError(
                    f"privacy.epsilon finds the noise for up to {_MAX_KINDS:,} clients that differ "
                    "in their size or steps. Give privacy.noise_multiplier."
                )
            found = [distributions.least_noise(*kind, self.privacy.delta) for kind in kinds]
            self.privacy, self.noise = self.privacy.replace(noise_multiplier=found), np.array(found)
        self._planned = counts

    def _require_budget(self, client: int, count: Any) -> None:
        if (epsilon := self._epsilon(client, count)) > self._budgets[client]:
            name = self._schedule.names[client] if self._schedule.names else client
            raise errors.InputError(
                f"With its noise multiplier of {self.noise[client]:g}, client {name} would reach "
                f"an epsilon of {epsilon:.6g}, past its budget of {self._budgets[client]:g}. "
                "Stop earlier, or raise privacy.epsilon."
            )

    def _for_each(self, name: str) -> Any:
        if (given := getattr(self.privacy, name)) is None:
            return None
        if np.ndim(given) and len(given) != (count := len(self._shares)):
            problem = f"must have a number for each of the {count:,} clients, not {len(given):,}."
            raise errors.ArgumentError(f"privacy.{name}", problem)
        return np.full(len(self._shares), given, float)
