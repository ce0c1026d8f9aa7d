"""The aggregator's functions, jitted and guarded against values that are not finite."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from immutables import Map

from afl_sim import asm, loops, records
from afl_sim.aggregators.protocol import Aggregator, Arrival, Population, Update, conform
from afl_sim.asm import Snapshot
from afl_sim.records import Tree, all_leaves, as_arrays
from afl_sim.seeding import Stream
from afl_sim.state import State, Tally, current
from afl_sim.timing import Event


def initial(
    rule: Aggregator, population: Population, params: Tree, stats: Tree
) -> tuple[Snapshot, Tree, Tree]:
    """Version 0, the rule's state, and the clients' first memory."""
    state = as_arrays(rule.init(params, population))
    memory = as_arrays(rule.init_memory(params)) if rule.init_memory else None
    return Snapshot(params, stats, _share(rule, state)), state, memory


class Server:
    """Turns states into new states, and has none of its own. `receipts.settle` completes them.

    Args:
        sizes: each client's number of examples.
        home: the device that holds the state.
        width: the most updates that `add` takes, without waiting for any. With None it takes
            one, and waits to see that it is finite. So it does with `skip_nonfinite`.
    """

    def __init__(
        self,
        rule: Aggregator,
        population: Population,
        sizes: np.ndarray,
        seed: int,
        skip_nonfinite: bool,
        home: Any,
        width: int | None,
    ) -> None:
        self._rule, self._population, self._sizes = rule, population, sizes
        self._seed, self._skip, self._home = seed, skip_nonfinite, home
        self.width = None if skip_nonfinite else width
        self._add_kernel, self._commit_kernel = jax.jit(self._add), jax.jit(self._commit)
        self._add_all_kernel = jax.jit(self._add_all)

    def init(self, params: Tree, stats: Tree, lookup: np.ndarray) -> State:
        with jax.default_device(self._home):
            parts = initial(self._rule, self._population, params, stats)
            zeros = optax.tree.zeros_like(stats)
        snapshot, state, memory, zeros = jax.device_put((*parts, zeros), self._home)
        return State(
            0, 0.0, asm.create(0, {0: snapshot}, lookup), state, Map(), memory, Tally(zeros)
        )

    def check(self, shapes: tuple[Snapshot, Tree, Tree]) -> None:
        """Traces `add` and `commit`, given the shapes of `initial`, so that their faults show."""
        (params, stats, shared), state, memory = shapes
        number = jnp.zeros(())
        update = Update(params, params, shared, stats, number, jnp.int32(1), number, index=0)
        ids = np.zeros(6, np.uint32)
        self._add_kernel.eval_shape(state, memory, stats, update, ids, 1.0)
        self._commit_kernel.eval_shape(state, params, stats, ids[:2])

    def add(self, state: State, updates: list[Update], events: list[Event]) -> tuple[State, Any]:
        """Buffers the updates, and gives their losses. A client with memory may appear once."""
        version, total, ids, shares = state.version, state._tally.size_sum, [], []
        for event in events:
            total += (size := self._sizes.item(event.client))
            ids.append((self._seed, event.client, event.job, version, event.staleness, size))
            shares.append(size / total)
        memories, stats = [state.memory(event.client) for event in events], state._tally.stats
        if self.width:
            spare = self.width - len(events)
            aggregator, memories, stats, losses = self._add_all_kernel(
                state.aggregator,
                loops.pad(memories, self.width),
                stats,
                loops.pad(updates, self.width),
                np.array(ids + [(0,) * 6] * spare, np.uint32),
                np.array(shares + [0.0] * spare),
            )
        else:
            losses = [float(updates[0].loss)]
            if not math.isfinite(losses[0]):
                return state, losses
            aggregator, memories[0], stats, sound = self._add_kernel(
                state.aggregator, *memories, stats, *updates, np.array(ids[0], np.uint32), *shares
            )
            if self._skip and not sound:
                return state, [math.nan]
        kept = state.memories
        if state.initial_memory is not None:
            kept = kept.update(zip((event.client for event in events), memories, strict=False))
        tally = Tally(stats, total)
        return state.replace(aggregator=aggregator, memories=kept, _tally=tally), losses

    def commit(self, state: State) -> tuple[State, Snapshot, jax.Array]:
        """The next version, and whether it is finite. A skipped round keeps the model."""
        tally, old = state._tally, current(state)
        ids = np.array([self._seed, state.version], np.uint32)
        params, shared, aggregator, zeros, sound = self._commit_kernel(
            state.aggregator, old.params, tally.stats, ids
        )
        snapshot = Snapshot(params, tally.stats if tally.size_sum else old.stats, shared)
        if self._skip and not sound:
            snapshot = old._replace(shared=shared)
        return state.replace(aggregator=aggregator, _tally=Tally(zeros)), snapshot, sound

    def _add_all(
        self, state: Tree, memories: Tree, stats: Tree, updates: Tree, ids: Any, shares: Any
    ) -> Tree:
        def add(carry: Tree, item: Tree) -> Tree:
            state, memory, stats, _ = self._add_kernel(carry[0], item[0], carry[1], *item[1:])
            return (state, stats), memory

        memories, updates = loops.stack(memories), loops.stack(updates)
        # Padding has the size 0. Neither it nor an update that is not finite enters the buffer.
        count = jnp.cumprod((ids[:, -1] > 0) & jnp.isfinite(updates.loss)).sum()
        (state, stats), memories = loops.scan_first(
            count, add, (state, stats), (memories, updates, ids, shares), self._home.platform
        )
        return state, memories, stats, updates.loss

    def _add(
        self, state: Tree, memory: Tree, stats: Tree, update: Update, ids: Any, share: Any
    ) -> Tree:
        _, client, job, version, staleness, size = ids.astype(jnp.int32)
        key = records.key(ids[0], Stream.ARRIVAL, client, job)
        arrival = Arrival(client, staleness, size, version, key)
        result = self._rule.add(state, memory, update, arrival)
        added = conform("The aggregator's add", result, state=state, memory=memory)

        def average(mean: jax.Array, new: jax.Array) -> jax.Array:
            # A running mean stays within what clients report: a variance cannot turn negative.
            new, floating = jnp.asarray(new, mean.dtype), jnp.issubdtype(mean.dtype, jnp.inexact)
            return mean + (new - mean) * jnp.asarray(share, mean.dtype) if floating else new

        # Waiting for this check slows every arrival, so otherwise it is left to the commit.
        sound = None
        if self._skip:
            flags = jax.tree.map(_stays_finite, (state, memory), added)
            sound = jnp.array(jax.tree.leaves(flags), bool).all()
        return *added, jax.tree.map(average, stats, update.stats), sound

    def _commit(self, state: Tree, params: Tree, stats: Tree, ids: Any) -> Tree:
        result = self._rule.commit(state, params, records.key(ids[0], Stream.COMMIT, ids[1]))
        params, after = conform("The aggregator's commit", result, params=params, state=state)
        # A rule may keep infinities in its state, as the start of a minimum, say.
        sound = all_leaves(jnp.isfinite, params) & all_leaves(lambda x: ~jnp.isnan(x), after)
        if self._skip:
            after = jax.tree.map(
                lambda old, new: jnp.where(sound | _stays_finite(old, new), new, old), state, after
            )
        return params, _share(self._rule, after), after, optax.tree.zeros_like(stats), sound


def _share(rule: Aggregator, state: Tree) -> Tree:
    return as_arrays(rule.share(state)) if rule.share else None


def _stays_finite(old: jax.Array, new: jax.Array) -> jax.Array:
    return all_leaves(lambda new: jnp.isfinite(new) | (new == old), new)
