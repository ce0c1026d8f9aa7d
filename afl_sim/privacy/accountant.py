"""A simulation's private rule, and what it has spent."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from afl_sim.aggregators import Aggregator, Arrival, Population, Update
from afl_sim.aggregators.transforms import split_transforms, transformed
from afl_sim.base import errors
from afl_sim.base.logs import EMPTY, Log
from afl_sim.base.records import Record, Tree, as_arrays, host
from afl_sim.privacy import bounds
from afl_sim.privacy.mechanism import PrivateState, private
from afl_sim.privacy.settings import Privacy
from afl_sim.privacy.spending import Spent
from afl_sim.privacy.sums import find_sum, weight_of
from afl_sim.timing import Event, Schedule
from afl_sim.timing.schedule import events_until
from afl_sim.timing.workload import Workload

_MAX_ARRIVALS = 5_000_000  # that are played to find the noise for a budget
_WEIGHTS_AT_ONCE = 1024
_MARGIN = 1e-6  # of a noise that is found, as another kernel may round weights otherwise
_DIGITS = 5  # to which that noise is rounded up


@dataclasses.dataclass(frozen=True, eq=False)
class Account(Record):
    """The part of a state's ledger."""

    terms: tuple[object, ...]  # all that has to stay the same for the account to hold
    spent: Spent  # up to the last round
    open_round: Log = EMPTY  # each arrival's client and weight, in turn

    def saved(self) -> dict[str, Any]:
        arrays = {"spent": self.spent.table(), "candidates": self.spent.candidates}
        return {"rounds": self.spent.rounds, "open_round": self.open_round.to_array(), **arrays}

    def restored(self, saved: dict[str, Any]) -> "Account":
        spent = self.spent
        if saved["rounds"]:
            spent = spent.restored(saved["rounds"], saved["spent"], saved["candidates"])
        return Account(self.terms, spent, EMPTY.plus(saved.get("open_round", ())))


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
        for layer in reversed(transforms):
            self.rule = transformed(self.rule, *layer)

    @property
    def may_amplify(self) -> bool:
        return self._sampled_weight is not None

    @property
    def terms(self) -> tuple[object, ...]:
        privacy = self.privacy
        noise = privacy.noise_multiplier, privacy.noise
        return *noise, privacy.clip, privacy.seed is None, self._sampled_weight

    def open_account(self) -> Account:
        return Account(self.terms, Spent.nothing(self.privacy.noise))

    def spending(self, account: Account, events: Sequence[Event]) -> Account:
        """After those arrivals. It refuses a round that would pass the budget."""
        budget = self.privacy.epsilon
        for later in self._accounts(account, events):
            if budget and later.spent is not account.spent and self.epsilon(later) > budget:
                raise errors.InputError(
                    f"Round {later.spent.rounds:,} would bring epsilon to "
                    f"{self.epsilon(later):.6g}, past the budget of {budget:g}. Stop earlier, or "
                    "raise privacy.epsilon."
                )
            account = later
        return account

    def epsilon(self, account: Account) -> float:
        return min(self._bounds(account.spent, self._noise))

    def columns(self, account: Account) -> dict[str, Any]:
        direct, amplified = self._bounds(account.spent, self._noise)
        which = {"epsilon_is_amplified": amplified < direct} if self.may_amplify else {}
        return {"epsilon": min(direct, amplified), **which}

    def of_clients(self, account: Account) -> np.ndarray:
        norms, noise = account.spent.of_all(self._population.num_clients), self._noise
        return np.minimum(self._direct(norms, noise), self._amplified(account.spent, noise))

    def forecast(self, rounds: int | None, time: float | None) -> Account:
        """That of a run to those limits, found without training."""
        account, events = self.open_account(), events_until(self._schedule, 0, rounds, time)
        for _ in range(_MAX_ARRIVALS // _WEIGHTS_AT_ONCE + 1):
            if not (some := list(itertools.islice(events, _WEIGHTS_AT_ONCE))):
                return account
            *_, account = self._accounts(account, some)
        raise errors.InputError(
            f"Epsilon can be planned for {_MAX_ARRIVALS:,} arrivals, and this has more. "
            "Stop it earlier, or give privacy.noise_multiplier."
        )

    def has_first_weights(self, state: PrivateState) -> bool:
        """Whether all that a weight reads of the rule's state is as the accounting takes it."""
        found = jax.tree.leaves(state.inner)
        places = [int(name) for name in self._sum.weight_reads if name.isdecimal()]
        if not places or isinstance(found[0], jax.core.Tracer):
            return True
        with jax.ensure_compile_time_eval():
            first = jax.tree.leaves(self._example(np.zeros(5, np.int32), 0.0)[0])
        return all(np.array_equal(found[place], first[place]) for place in places)

    @property
    def _noise(self) -> float:
        return self.privacy.noise_multiplier or 0.0

    def _accounts(self, account: Account, events: Sequence[Event]) -> Iterator[Account]:
        """After each round, and after the last arrival."""
        spent, earlier, numbers = account.spent, account.open_round, list[float]()
        for event, weight in zip(events, self._weights(events), strict=True):
            numbers += event.client, weight
            if event.committed:
                clients, weights = np.append(earlier.to_array(), numbers).reshape(-1, 2).T
                spent, earlier, numbers = spent.plus_round(clients.astype(int), weights), EMPTY, []
                yield Account(account.terms, spent)
        yield Account(account.terms, spent, earlier.plus(numbers))

    def _has_stop(self) -> bool:
        return self.privacy.rounds is not None or self.privacy.time is not None

    def _keep_within(self, budget: float) -> None:
        spent = self.forecast(self.privacy.rounds, self.privacy.time).spent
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

    def _weights(self, events: Sequence[Event]) -> list[float]:
        sizes, steps, found = self._workload.sizes.item, self._workload.steps.item, []
        for first in range(0, len(events), _WEIGHTS_AT_ONCE):
            some = events[first : first + _WEIGHTS_AT_ONCE]
            ids, times = np.zeros((_WEIGHTS_AT_ONCE, 5), np.int32), np.zeros(_WEIGHTS_AT_ONCE)
            ids[: len(some)] = [
                (e.client, e.staleness, sizes(e.client), e.round - 1, e.steps or steps(e.client))
                for e in some
            ]
            times[: len(some)] = [event.time for event in some]
            with jax.default_device(host()), jax.core.eval_context():  # a plan may be traced
                found += np.asarray(self._weigh(ids, times, len(some)))[: len(some)].tolist()
        return found

    @functools.cached_property
    def _weigh(self) -> Any:
        def weigh(ids: jax.Array, times: jax.Array, count: jax.Array) -> jax.Array:
            def one(place: jax.Array, weights: jax.Array) -> jax.Array:
                example = self._example(ids[place], times[place])
                return weights.at[place].set(weight_of(self._inner, self._sum, *example))

            return jax.lax.fori_loop(0, count, one, jnp.zeros_like(times))

        return jax.jit(weigh)

    def _example(self, ids: Any, time: Any) -> tuple[Tree, Update, Arrival]:
        """An arrival at the rule's first state, of which a weight reads only what never changes."""
        (params, stats), zero = jax.tree.map(jnp.asarray, self._model), jnp.zeros(())
        state = as_arrays(self._inner.init(params, self._population))
        shared = as_arrays(self._inner.share(state)) if self._inner.share else None
        update = Update(params, params, shared, stats, zero, ids[4], zero, index=0)
        update = update.replace(settings=dict.fromkeys(self._schedule.number_names, zero))
        return state, update, Arrival(ids[0], ids[1], ids[2], ids[3], jax.random.key(0), time)
