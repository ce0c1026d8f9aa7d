"""The step: train, add, commit. It reads no value, so every driver can call it, JAX included."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from afl_sim.aggregators.protocol import Aggregator, Arrival, Population, RoundSize, Update
from afl_sim.base import records
from afl_sim.base.records import Record, Tree, all_leaves, as_arrays, conform, stays_finite
from afl_sim.base.seeding import Stream
from afl_sim.base.tracing import differentiable_if_sound, traced
from afl_sim.clients.job import Job, Result, Training
from afl_sim.core.asm import Snapshot
from afl_sim.core.state import Buffer, ClientState, Tally
from afl_sim.timing import Event


class Shapes(NamedTuple):
    """The arrays that a state is made of, or only their shapes."""

    snapshot: Snapshot
    buffer: Buffer
    client: ClientState


class StepInfo(NamedTuple):
    """What a driver reads after some steps."""

    losses: Any  # of the arrivals; NaN for an update that is not finite
    is_finite: Any  # the new version, if there is one


class ArrivalIds(NamedTuple):
    """They travel as one array of uint32, since each argument of a kernel costs time."""

    seed: Any
    client: Any
    earlier_jobs: Any
    version: Any
    staleness: Any
    size: Any
    time_bits: Any  # of a float32, and of another for what that leaves out
    time_rest_bits: Any


@dataclasses.dataclass(frozen=True, eq=False)
class Step(Record):
    training: Training
    rule: Aggregator
    population: Population
    seed: int
    skip_nonfinite: bool

    def arrive(
        self,
        buffer: Buffer,
        client: ClientState,
        start: Snapshot,
        ids: tuple[Any, Any, Any],
        train: Callable[[Job], Result],
    ) -> tuple[Buffer, ClientState, jax.Array]:
        """One arrival. The host calls the two blocks apart, so that it can train ahead."""
        job_ids, arrival_ids, index = ids
        # The client block.
        job = self.job(start, client, job_ids)
        result, _ = self._attempt(lambda: ((own := train(job)), jnp.isfinite(own.loss)))
        # The server block.
        return self.add(buffer, client, as_update(job, result, index), arrival_ids)

    def job(self, start: Snapshot, client: ClientState, ids: Any) -> Job:
        memory = client.memory if self.training.client.reads_memory else None
        return Job(*start, memory, client.kept, None, ids)

    def add(
        self, buffer: Buffer, client: ClientState, update: Update, ids: Any
    ) -> tuple[Buffer, ClientState, jax.Array]:
        """Also gives the update's loss, which is NaN if the update is not finite."""
        if not self.skip_nonfinite:  # then one check of the rule's state, at the commit, is enough
            return *self._take(buffer, client, update, ids), update.loss
        tally = buffer.tally._replace(skipped_updates=buffer.tally.skipped_updates + 1)
        skipped = buffer._replace(tally=tally), client, jnp.full_like(update.loss, jnp.nan)

        def take() -> tuple[Any, jax.Array]:
            later, own = self._take(buffer, client, update, ids)
            fits = stays_finite((buffer.aggregator, client.memory), (later.aggregator, own.memory))
            return (later, own, update.loss), fits

        def try_it() -> tuple[Buffer, ClientState, jax.Array]:
            taken, fits = self._attempt(take)
            return optax.tree.where(fits, taken, skipped)

        return jax.lax.cond(jnp.isfinite(update.loss), try_it, lambda: skipped)

    def _attempt(self, function: Callable[[], tuple[Any, jax.Array]]) -> tuple[Any, jax.Array]:
        return differentiable_if_sound(function) if self.skip_nonfinite else function()

    def _take(
        self, buffer: Buffer, client: ClientState, update: Update, ids: Any
    ) -> tuple[Buffer, ClientState]:
        state, memory, arrival = buffer.aggregator, client.memory, _arrival(ids)
        seen = update.replace(
            kept=None, server_gradient=self.training.server_gradient(update.stats)
        )
        with traced("algorithm.aggregator's add"):
            result = self.rule.add(state, memory, seen, arrival)
        state, memory = conform("The aggregator's add", result, state=state, memory=memory)
        tally = _tallied(buffer.tally, update, arrival.size)
        return Buffer(state, tally), ClientState(memory, update.kept)

    def commit(
        self, buffer: Buffer, old: Snapshot, ids: Any, size: RoundSize | None
    ) -> tuple[Buffer, Snapshot, jax.Array]:
        """The next version, and whether it is finite. `ids` are the seed and the old version."""
        (state, tally), key = buffer, records.key(ids[0], Stream.COMMIT, ids[1])

        def by_rule() -> tuple[tuple[Tree, Tree], jax.Array]:
            with traced("algorithm.aggregator's commit"):
                result = self.rule.commit(_with_size(state, size), old.params, key)
            result = _with_size(result, size and RoundSize())
            new, after = conform("The aggregator's commit", result, params=old.params, state=state)
            # A rule may keep infinities in its state, as the start of a minimum, say.
            is_finite = all_leaves(jnp.isfinite, new) & all_leaves(lambda x: ~jnp.isnan(x), after)
            return (new, after), is_finite

        (params, after), is_finite = self._attempt(by_rule)
        model = params, optax.tree.where(tally.accepted > 0, tally.stats, old.stats)
        if self.skip_nonfinite:
            model = optax.tree.where(is_finite, model, (old.params, old.stats))
            after = jax.tree.map(
                lambda was, now: jnp.where(is_finite | stays_finite(was, now), now, was),
                state,
                after,
            )
            tally = tally._replace(skipped_rounds=tally.skipped_rounds + ~is_finite)
        return Buffer(after, _cleared(tally)), Snapshot(*model, self._share(after)), is_finite

    def init(self, params: Tree, stats: Tree) -> Shapes:
        with traced("algorithm.aggregator's init"):
            aggregator = as_arrays(self.rule.init(params, self.population))
            memory = as_arrays(self.rule.init_memory(params)) if self.rule.init_memory else None
        zero, zeros = np.int32(0), optax.tree.zeros_like(stats)
        tally = as_arrays(Tally(zeros, 0.0, zero, 0.0, np.nan, zero, zero))
        return Shapes(
            Snapshot(params, stats, self._share(aggregator)),
            Buffer(aggregator, tally),
            ClientState(memory, self.training.initial_kept(params, stats)),
        )

    def is_sized(self, aggregator: Tree) -> bool:
        """Whether that state of the rule has to be told each round's size."""
        may_be_short = self.population.rounds_vary or self.skip_nonfinite
        return may_be_short and any(map(_is_size, jax.tree.leaves(aggregator, _is_size)))

    def sizes(self, aggregator: Tree, of_rounds: Sequence[int]) -> tuple[int, ...]:
        """All that the rule may have to be told, if rounds have those numbers of arrivals."""
        if not self.is_sized(aggregator):
            return ()
        return tuple(range(max(of_rounds, default=0) + 1) if self.skip_nonfinite else of_rounds)

    def _share(self, aggregator: Tree) -> Tree:
        with traced("algorithm.aggregator's share"):
            return as_arrays(self.rule.share(aggregator)) if self.rule.share else None


def as_update(job: Job, result: Result, index: int) -> Update:
    """What the server gets of a job, which is the arrival with that index."""
    return Update(start=job.start, shared=job.shared, index=index, **result._asdict())


def arrival_ids(step: Step, events: Sequence[Event]) -> np.ndarray:
    """A row of `ArrivalIds` for each."""
    size = step.training.data.sizes.item
    numbers = [
        (step.seed, e.client, e.job, e.start_version + e.staleness, e.staleness, size(e.client))
        for e in events
    ]
    times = np.minimum([event.time for event in events], 3e38)
    bits = np.array([times, times - times.astype(np.float32)], np.float32).view(np.uint32)
    return np.concatenate([np.array(numbers, np.uint32), bits.T], axis=1)


def _arrival(packed: jax.Array) -> Arrival:
    ids = ArrivalIds(*packed.astype(jnp.int32))
    key = records.key(packed[0], Stream.ARRIVAL, ids.client, ids.earlier_jobs)
    time = jax.lax.bitcast_convert_type(packed[-2:], jnp.float32).astype(float).sum()
    return Arrival(ids.client, ids.staleness, ids.size, ids.version, key, time)


def _tallied(tally: Tally, update: Update, size: jax.Array) -> Tally:
    size_sum = tally.size_sum + size

    def average(mean: jax.Array, new: jax.Array) -> jax.Array:
        # A running mean stays within what clients report: a variance cannot turn negative.
        new = jnp.asarray(new, mean.dtype)
        if not jnp.issubdtype(mean.dtype, jnp.inexact):
            return new
        moved = mean + (new - mean) * jnp.asarray(size / size_sum, mean.dtype)
        return jnp.where(new == mean, mean, moved)  # a constant may be infinite

    return tally._replace(
        stats=jax.tree.map(average, tally.stats, update.stats),
        size_sum=size_sum,
        accepted=tally.accepted + 1,
        loss_sum=tally.loss_sum + update.loss,
    )


def _cleared(tally: Tally) -> Tally:
    return optax.tree.zeros_like(tally)._replace(
        train_loss=tally.loss_sum / tally.accepted,
        skipped_updates=tally.skipped_updates,
        skipped_rounds=tally.skipped_rounds,
    )


def _is_size(node: Any) -> bool:
    return isinstance(node, RoundSize)


def _with_size(tree: Tree, size: RoundSize | None) -> Tree:
    if size is None:
        return tree
    return jax.tree.map(lambda x: size if _is_size(x) else x, tree, is_leaf=_is_size)
