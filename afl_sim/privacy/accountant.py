"""A simulation's private rule, and what it has spent."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from afl_sim.aggregators import Aggregator, Arrival, Population, Update
from afl_sim.aggregators.transforms import split_transforms, transformed
from afl_sim.base import errors
from afl_sim.base.records import Tree, as_arrays, host
from afl_sim.privacy import bounds
from afl_sim.privacy.mechanism import PrivateState, private
from afl_sim.privacy.settings import Privacy
from afl_sim.privacy.spending import Spent
from afl_sim.privacy.sums import find_sum, weight_of
from afl_sim.timing import Event, Schedule
from afl_sim.timing.schedule import stretch
from afl_sim.timing.workload import Workload

_MAX_ARRIVALS = 5_000_000  # that are played to find the noise for a budget
_WEIGHTS_AT_ONCE = 4096
_MARGIN = 1e-6  # of a noise that is found, as another kernel may round weights otherwise
_DIGITS = 5  # to which that noise is rounded up


class Account(NamedTuple):
    """The part of a state."""

    noise_multiplier: float
    terms: tuple[object, ...]  # all that has to stay the same for the account to hold
    spent: Spent
    clipped_share: float = math.nan  # in the last round


class Accountant:
    """Makes a rule private, or refuses it.

    Args:
        has_client_state: whether an update can depend on its client's earlier rounds.

    Attributes:
        privacy: with the noise multiplier, if that had to be found.
        rule: with clipping and noise. Transforms come before the clipping.
    """

    def __init__(
        self,
        privacy: Privacy,
        rule: Aggregator,
        *,
        model: tuple[Tree, Tree],
        population: Population,
        schedule: Schedule,
        workload: Workload,
        has_client_state: bool,
    ) -> None:
        self.privacy, self._population = privacy, population
        self._schedule, self._workload = schedule, workload
        self._inner, transforms = split_transforms(rule)
        self._model = model
        example = jax.eval_shape(self._example, np.zeros(5, np.int32), 0.0)
        self._sum = find_sum(self._inner, *example)
        self._sampled_weight = None
        if privacy.amplify and not has_client_state:
            self._sampled_weight = self._find_sampled_weight()
        if privacy.noise_multiplier is None and not (self._has_stop() or schedule.traits.is_finite):
            raise errors.InputError("privacy.epsilon needs the rounds or the time that it is for.")
        if privacy.epsilon is not None and (privacy.noise_multiplier is None or self._has_stop()):
            self._keep_within(privacy.epsilon)
        self.rule = private(self._inner, self._sum, self.privacy)
        for own in reversed(transforms):
            self.rule = transformed(self.rule, *own)

    @property
    def may_amplify(self) -> bool:
        return self._sampled_weight is not None

    @property
    def terms(self) -> tuple[object, ...]:
        own = self.privacy
        return own.noise_multiplier, own.noise, own.clip, own.seed is None, self._sampled_weight

    def open_account(self) -> Account:
        return Account(
            self.privacy.noise_multiplier or 0.0, self.terms, Spent.nothing(self.privacy.noise)
        )

    def after_round(self, account: Account, state: PrivateState) -> Account:
        count, clipped, clients, weights = jax.device_get(state.round)
        account = self._spending(account, clients[:count], weights[:count])
        return account._replace(clipped_share=int(clipped) / int(count))

    def accounts(self, account: Account, events: Iterator[Event]) -> Iterator[Account]:
        """The account after each round of those arrivals, found without training."""
        for clients, weights in self._rounds(events):
            yield (account := self._spending(account, clients, weights))

    def _spending(self, account: Account, clients: np.ndarray, weights: np.ndarray) -> Account:
        spent = account.spent.plus_round(clients, weights)
        budget = self.privacy.epsilon
        if budget and (epsilon := min(self._bounds(spent, account.noise_multiplier))) > budget:
            raise errors.InputError(
                f"Round {spent.rounds:,} would bring epsilon to {epsilon:.6g}, past the budget of "
                f"{budget:g}. Stop earlier, or raise privacy.epsilon."
            )
        return account._replace(spent=spent)

    def columns(self, account: Account) -> dict[str, Any]:
        direct, amplified = self._bounds(account.spent, account.noise_multiplier)
        which = {"epsilon_is_amplified": amplified < direct} if self.may_amplify else {}
        return {"epsilon": min(direct, amplified), **which, "clipped_share": account.clipped_share}

    def of_clients(self, account: Account) -> np.ndarray:
        norms, noise = account.spent.of_all(self._population.num_clients), account.noise_multiplier
        return np.minimum(self._direct(norms, noise), self._amplified(account.spent, noise))

    def forecast(self, rounds: int | None, time: float | None) -> Spent:
        """What a run to those limits spends, found without training."""
        spent, events = Spent.nothing(self.privacy.noise), stretch(self._schedule, 0, rounds, time)
        for clients, weights in self._rounds(events):
            spent = spent.plus_round(clients, weights)
        return spent

    def _rounds(self, events: Iterator[Event]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Each round's clients and their weights."""
        clients, weights, count = [], [], 0
        while some := list(itertools.islice(events, _WEIGHTS_AT_ONCE)):
            if (count := count + len(some)) > _MAX_ARRIVALS:
                raise errors.InputError(
                    f"Epsilon can be planned for {_MAX_ARRIVALS:,} arrivals, and this has more. "
                    "Stop it earlier, or give privacy.noise_multiplier."
                )
            for event, weight in zip(some, self._weights(some), strict=True):
                clients.append(event.client)
                weights.append(weight)
                if event.committed:
                    yield np.array(clients), np.array(weights)
                    clients, weights = [], []

    def _has_stop(self) -> bool:
        return self.privacy.rounds is not None or self.privacy.time is not None

    def _keep_within(self, budget: float) -> None:
        spent = self.forecast(self.privacy.rounds, self.privacy.time)
        noise = self.privacy.noise_multiplier
        if noise is None:
            if not spent.worst():
                raise errors.InputError("privacy.epsilon finds no noise for a run without a round.")
            direct = functools.partial(self._direct, spent.worst())
            noise = bounds.least_noise(direct, budget, 1e6 * spent.worst())
            noise = bounds.least_noise(functools.partial(self._amplified, spent), budget, noise)
            places = _DIGITS - 1 - math.floor(math.log10(noise))
            noise = round(math.ceil(noise * (1 + _MARGIN) * 10.0**places) / 10.0**places, places)
            self.privacy = self.privacy.replace(noise_multiplier=noise)
        elif (epsilon := min(self._bounds(spent, noise))) > budget:
            raise errors.InputError(
                f"With its noise multiplier of {noise:g}, this run would reach an epsilon of "
                f"{epsilon:.6g}, past privacy.epsilon={budget:g}. Stop earlier, or raise that."
            )

    def _bounds(self, spent: Spent, noise: float) -> tuple[float, float]:
        return float(self._direct(spent.worst(), noise)), self._amplified(spent, noise)

    def _direct(self, norms: Any, noise: float) -> Any:
        mu = norms / noise if noise else np.where(norms > 0, math.inf, 0)
        return bounds.gaussian_epsilon(mu, self.privacy.delta)

    def _amplified(self, spent: Spent, noise: float) -> float:
        if not self._sampled_weight:
            return math.inf
        sizes = self._population.num_clients, self._population.buffer_size
        relative = noise / self._sampled_weight
        return bounds.sampled_epsilon(*sizes, spent.rounds, relative, self.privacy.delta)

    def _find_sampled_weight(self) -> float | None:
        """The weight of every update, if sampling amplifies. Nothing may give the draws away."""
        if not self._schedule.traits.is_uniform_sample or self.privacy.noise != "independent":
            return None
        same_for_all = {"arrival.staleness", "arrival.version"}
        same_for_all |= {f"update.{name}" for name in ("start", "shared", "stats", "index")}
        same_for_all |= set() if np.ptp(self._workload.sizes) else {"arrival.size"}
        same_for_all |= set() if np.ptp(self._workload.steps) else {"update.steps"}
        fields = {name for name in self._sum.state_reads if "." in name} - {"update.delta"}
        if fields - same_for_all or "arrival.version" in self._sum.weight_reads:
            return None
        return self._weights([Event(0.0, 0, 0, 0, 0, False, 0, [], [])])[0] or None

    def _weights(self, events: list[Event]) -> list[float]:
        ids, times = np.zeros((_WEIGHTS_AT_ONCE, 5), np.int32), np.zeros(_WEIGHTS_AT_ONCE)
        sizes, steps = self._workload.sizes.item, self._workload.steps.item
        ids[: len(events)] = [
            (e.client, e.staleness, sizes(e.client), e.round - 1, e.steps or steps(e.client))
            for e in events
        ]
        times[: len(events)] = [event.time for event in events]
        with jax.default_device(host()):
            return np.asarray(self._weigh(ids, times))[: len(events)].tolist()

    @functools.cached_property
    def _weigh(self) -> Any:
        def one(row: Any) -> jax.Array:
            return weight_of(self._inner, self._sum, *self._example(*row))

        return jax.jit(lambda ids, times: jax.lax.map(one, (ids, times)))

    def _example(self, ids: Any, time: Any) -> tuple[Tree, Update, Arrival]:
        """An arrival at the rule's first state, of which a weight reads only what never changes."""
        (params, stats), zero = jax.tree.map(jnp.asarray, self._model), jnp.zeros(())
        state = as_arrays(self._inner.init(params, self._population))
        shared = as_arrays(self._inner.share(state)) if self._inner.share else None
        update = Update(params, params, shared, stats, zero, ids[4], zero, index=0)
        return state, update, Arrival(ids[0], ids[1], ids[2], ids[3], jax.random.key(0), time)
