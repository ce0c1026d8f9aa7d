"""The asynchronous SGD family, whose workers send single gradients.

A job's update is delta = -gamma g. A rule that its paper applies at every arrival sums its steps if
B is above 1.
"""

from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from afl_sim import aggregators
from afl_sim.aggregators import Aggregator, Arrival, Population, Update
from afl_sim.algorithms.protocol import Algorithm, ServerRate, with_defaults
from afl_sim.base import errors
from afl_sim.base.declarations import checked
from afl_sim.base.records import Tree
from afl_sim.clients.client import Client

ONE_STEP = {"client.steps": 1}
AT_EVERY_ARRIVAL = ONE_STEP | {"schedule.buffer_size": 1, "schedule.reply": "after"}


@with_defaults(AT_EVERY_ARRIVAL)
@checked
def asgd(client: Client, *, server_learning_rate: ServerRate = 1.0) -> Algorithm:
    """x += eta * delta at every arrival, whatever its staleness (Agarwal and Duchi 2011)."""
    return Algorithm(client, _sum(server_learning_rate))


@with_defaults(AT_EVERY_ARRIVAL | {"schedule.reply": "before"})
@checked
def delay_adaptive(client: Client, *, server_learning_rate: ServerRate = 1.0) -> Algorithm:
    """x += eta * delta * N / max(N, t) (Mishchenko et al. 2022, arXiv 2206.07638).

    This is the step of the paper's experiments, in whose code a worker gets x before its gradient
    is applied. The paper's algorithm replies after, and its theorems cap the step otherwise.
    """

    def weight(count: jax.Array, arrival: Arrival) -> jax.Array:
        return count / jnp.maximum(count, arrival.staleness)

    rule = _weighted(server_learning_rate, lambda population: population.num_clients, weight)
    return Algorithm(client, rule)


@with_defaults(AT_EVERY_ARRIVAL)
@checked
def rescaled(client: Client, *, server_learning_rate: ServerRate = 1.0) -> Algorithm:
    """x += eta * delta * tau_i tau_H / (N tau_max), so all count alike (arXiv 2605.13434).

    tau_i is client i's mean latency, and tau_H the harmonic mean of those. The server is told
    them, and does not estimate them. Absences and dropout are not allowed for.
    """

    def weights(population: Population) -> jax.Array:
        if population.mean_latencies is None:
            raise errors.InputError(
                "rescaled needs the clients' mean latencies, which replayed arrivals and drawn "
                "delays do not have."
            )
        tau = jnp.asarray(population.mean_latencies, float)
        return tau / (tau.max() * (1 / tau).sum())

    rule = _weighted(server_learning_rate, weights, lambda shares, arrival: shares[arrival.client])
    return Algorithm(client, rule)


@with_defaults(AT_EVERY_ARRIVAL)
@checked
def dc_asgd(
    client: Client,
    *,
    server_learning_rate: ServerRate = 1.0,
    compensation: Annotated[float, errors.NON_NEGATIVE] = 0.04,
) -> Algorithm:
    """`asgd` on g + lambda g g (x - start), elementwise (Zheng et al. 2017, arXiv 1609.08326).

    This is the paper's variant with a constant lambda. g is -delta / gamma.

    Args:
        compensation: lambda.
    """

    # The round's step is `total - curvature * (x - anchor)`, since `add` does not see x.
    def init(params: Tree, population: Population) -> Tree:
        return tuple(optax.tree.zeros_like(params) for _ in range(3))

    def add(state: Tree, memory: Tree, update: Update, arrival: Arrival) -> tuple[Tree, Tree]:
        total, curvature, anchor = state
        factor = compensation / jnp.where(update.learning_rate > 0, update.learning_rate, 1)
        total = optax.tree.add(_step(total, curvature, anchor, update.start), update.delta)
        squares = jax.tree.map(jnp.square, update.delta)
        return (total, optax.tree.add_scale(curvature, factor, squares), update.start), memory

    def commit(state: Tree, params: Tree, key: jax.Array) -> tuple[Tree, Tree]:
        total, curvature, anchor = state
        step = _step(total, curvature, anchor, params)
        params = optax.tree.add_scale(params, server_learning_rate, step)
        return params, optax.tree.zeros_like(state)

    def _step(total: Tree, curvature: Tree, anchor: Tree, x: Tree) -> Tree:
        return jax.tree.map(lambda s, c, a, x: s - c * (x - a), total, curvature, anchor, x)

    return Algorithm(client, Aggregator(init, add, commit))


@with_defaults(ONE_STEP | {"schedule.max_staleness": 0, "schedule.reply": "after"})
@checked
def rennala(client: Client, *, server_learning_rate: ServerRate = 1.0) -> Algorithm:
    """x += eta * the mean of B deltas of the current version (Tyurin and Richtarik 2023).

    A stale update is discarded when it arrives, and no job is cancelled. The worker that fills the
    buffer gets the new model; in the paper's listing it gets the old one, as with `reply=before`.
    """
    return Algorithm(client, aggregators.mean(optax.sgd(server_learning_rate), divisor="buffer"))


@with_defaults(ONE_STEP | {"schedule.buffer_size": 1, "schedule.policy": "ringmaster"})
@checked
def ringmaster(client: Client, *, server_learning_rate: ServerRate = 1.0) -> Algorithm:
    """`asgd`, but a job is restarted once its staleness reaches R (Maranjyan et al. 2025).

    R is `schedule.restart_staleness`, a setting of the policy `ringmaster`.
    """
    return Algorithm(client, _sum(server_learning_rate))


@with_defaults(ONE_STEP | {"schedule.policy": "malenia"})
@checked
def malenia(client: Client, *, server_learning_rate: ServerRate = 1.0) -> Algorithm:
    """x += eta * mean_i(G_i / b_i), where G_i sums i's b_i deltas (Tyurin and Richtarik 2023).

    It needs the policy `malenia`, which ends a round when every client has delivered once. That is
    the paper's rule at its smallest batch.
    """
    return Algorithm(client, _table("malenia", server_learning_rate, lambda population: 1))


@with_defaults(ONE_STEP | {"schedule.policy": "ringleader"})
@checked
def ringleader(client: Client, *, server_learning_rate: ServerRate = 1.0) -> Algorithm:
    """The step of `malenia`, N times from one growing table (Maranjyan and Richtarik 2025).

    It needs the policy `ringleader`. Updates from the models of the present cycle of N steps go to
    a second table, which then replaces the first. No delay exceeds 2 N - 2.
    """
    rule = _table("ringleader", server_learning_rate, lambda population: population.num_clients)
    return Algorithm(client, rule)


def _sum(rate: float) -> Aggregator:
    return aggregators.mean(optax.sgd(rate), divisor=1)


def _weighted(
    rate: float, known: Callable[[Population], Any], weight: Callable[[Any, Arrival], jax.Array]
) -> Aggregator:
    """A sum whose weights depend on something `known` of the population."""

    def init(params: Tree, population: Population) -> Tree:
        return optax.tree.zeros_like(params), jnp.asarray(known(population), float)

    def add(state: Tree, memory: Tree, update: Update, arrival: Arrival) -> tuple[Tree, Tree]:
        total, facts = state
        return (optax.tree.add_scale(total, weight(facts, arrival), update.delta), facts), memory

    def commit(state: Tree, params: Tree, key: jax.Array) -> tuple[Tree, Tree]:
        total, facts = state
        return optax.tree.add_scale(params, rate, total), (optax.tree.zeros_like(total), facts)

    return Aggregator(init, add, commit)


class _Tables(NamedTuple):
    """Of each table, the server needs only the sum of the clients' mean deltas."""

    present: Tree
    following: Tree
    version: jax.Array
    cycle: jax.Array  # the steps that one table makes
    num_clients: jax.Array


class _Entry(NamedTuple):
    mean: Tree
    updates: jax.Array
    table: jax.Array


def _table(name: str, rate: float, cycle: Callable[[Population], int]) -> Aggregator:
    def init(params: Tree, population: Population) -> _Tables:
        if not population.rounds_vary:
            raise errors.InputError(f"The algorithm {name} needs the policy of the same name.")
        counts = map(jnp.int32, (0, cycle(population), population.num_clients))
        return _Tables(optax.tree.zeros_like(params), optax.tree.zeros_like(params), *counts)

    def init_memory(params: Tree) -> _Entry:
        return _Entry(optax.tree.zeros_like(params), jnp.int32(0), jnp.int32(0))

    def add(state: _Tables, old: _Entry, update: Update, arrival: Arrival) -> tuple[Tree, Tree]:
        table = -((arrival.staleness - arrival.version) // state.cycle)  # rounded up
        is_same, is_early = table == old.table, table > arrival.version // state.cycle
        mean, count = optax.tree.scale(is_same, old.mean), is_same * old.updates + 1
        change = optax.tree.scale(1 / count, optax.tree.sub(update.delta, mean))
        return state._replace(
            present=optax.tree.add_scale(state.present, ~is_early, change),
            following=optax.tree.add_scale(state.following, is_early, change),
            version=jnp.int32(arrival.version),
        ), _Entry(optax.tree.add(mean, change), count, jnp.int32(table))

    def commit(state: _Tables, params: Tree, key: jax.Array) -> tuple[Tree, _Tables]:
        params = optax.tree.add_scale(params, rate / state.num_clients, state.present)
        is_over = (state.version + 1) % state.cycle == 0
        return params, state._replace(
            present=optax.tree.where(is_over, state.following, state.present),
            following=optax.tree.scale(~is_over, state.following),
        )

    return Aggregator(init, add, commit, init_memory)
