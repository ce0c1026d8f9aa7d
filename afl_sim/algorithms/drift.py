"""For clients that drift apart, or take unequal steps."""

from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from afl_sim import aggregators
from afl_sim.aggregators import Aggregator, Arrival, Population, Update
from afl_sim.algorithms.averaging import fedavg
from afl_sim.algorithms.protocol import Algorithm, Pull, ServerRate
from afl_sim.base import errors
from afl_sim.base.declarations import OF_CLIENT, checked
from afl_sim.base.records import Tree
from afl_sim.base.traffic import in_turn
from afl_sim.clients.client import Client, LocalStep


class FedDynState(NamedTuple):
    total: Tree  # of the round's models
    arrivals: Any
    drift: Tree  # the sum of all deltas so far, over N
    share: Any  # 1 / N


class FedNovaState(NamedTuple):
    total: Tree  # sum(n_i delta / a_i)
    work: Any  # sum(n_i a_i)
    size: Any  # sum(n_i)


@checked
def fedprox(
    client: Client, *, server_learning_rate: ServerRate = 1.0, mu: Pull = 0.01
) -> Algorithm:
    """`fedavg` with mu * (z - start) added to each local gradient (Li et al. 2020).

    Args:
        mu: how strongly a job is pulled back to its start. At 0 this is `fedavg`.
    """

    def proximal(gradient: Tree, params: Tree, local: LocalStep) -> Tree:
        return optax.tree.add_scale(gradient, mu, optax.tree.sub(params, local.start))

    return fedavg(client.wrap("fedprox", rule=proximal), server_learning_rate=server_learning_rate)


@checked
def scaffold(client: Client, *, server_learning_rate: ServerRate = 1.0) -> Algorithm:
    """Local gradient - c_i + c; c_i += -c - delta / (steps * lr); x += eta * sum(delta) / B.

    Karimireddy et al. 2020, option II; c is the mean of the c_i. Async use is our extension: a
    job uses the c of its start version. It needs plain SGD.
    """
    if client.optimizer is not optax.sgd:
        raise errors.InputError(
            "scaffold reads the mean gradient off a job's delta, which holds for plain SGD only: "
            "leave client.optimizer and client.momentum unset."
        )

    def corrected(gradient: Tree, params: Tree, local: LocalStep) -> Tree:
        if local.shared is None or local.memory is None:
            raise errors.InputError("scaffold's client needs an aggregator with control_variates.")
        return jax.tree.map(lambda g, c_i, c: g - c_i + c, gradient, local.memory, local.shared)

    rule = aggregators.mean(optax.sgd(server_learning_rate), divisor="buffer")
    client = client.wrap("scaffold", rule=corrected).replace(reads_memory=True)
    return Algorithm(client, aggregators.control_variates(rule))


@checked
def feddyn(
    client: Client, *, alpha: Annotated[float, errors.POSITIVE, OF_CLIENT] = 0.01
) -> Algorithm:
    """Local gradient + a_i (z - start + g_i), with a_i = alpha / s_i; then g_i += delta.

    x = the round's mean z + the mean of all N g_i (Acar et al. 2021). We evaluate that x, and clip
    no gradient.

    Args:
        alpha: the strength of the regulariser, for a client of the mean size.
    """

    def regularised(gradient: Tree, params: Tree, local: LocalStep) -> Tree:
        drift = optax.tree.add(optax.tree.sub(params, local.start), local.state)
        return optax.tree.add_scale(gradient, alpha / local.relative_size, drift)

    client = client.wrap(
        "feddyn",
        init_state=optax.tree.zeros_like,
        rule=regularised,
        finish=lambda params, total, local: (local.delta, optax.tree.add(total, local.delta)),
        traffic=in_turn(),
    )
    return Algorithm(client, _dynamic_mean())


@checked
def fednova(client: Client, *, server_learning_rate: ServerRate = 1.0) -> Algorithm:
    """x += eta * sum(p_i a_i) * sum(p_i delta / a_i), with p_i = n_i / sum(n_i) (Wang et al. 2020).

    a_i is the job's number of steps k or, with momentum r, (k - r (1 - r^k) / (1 - r)) / (1 - r).
    """
    return Algorithm(client, _normalised_mean(server_learning_rate, client.optimizer))


def _dynamic_mean() -> Aggregator:
    def init(params: Tree, population: Population) -> FedDynState:
        zeros = optax.tree.zeros_like(params)
        return FedDynState(zeros, 0.0, zeros, 1 / population.num_clients)

    def add(state: FedDynState, memory: Tree, update: Update, arrival: Arrival) -> Tree:
        total = optax.tree.add(state.total, update.start, update.delta)
        drift = optax.tree.add_scale(state.drift, state.share, update.delta)
        return FedDynState(total, state.arrivals + 1, drift, state.share), memory

    def commit(state: FedDynState, params: Tree, key: jax.Array) -> tuple[Tree, FedDynState]:
        params = optax.tree.add_scale(state.drift, 1 / state.arrivals, state.total)
        return params, state._replace(total=optax.tree.zeros_like(params), arrivals=0.0)

    return Aggregator(init, add, commit)


def _normalised_mean(
    learning_rate: float, optimizer: Callable[[Any], optax.GradientTransformation]
) -> Aggregator:
    def init(params: Tree, population: Population) -> FedNovaState:
        return FedNovaState(optax.tree.zeros_like(params), 0.0, 0.0)

    def add(state: FedNovaState, memory: Tree, update: Update, arrival: Arrival) -> Tree:
        size, distance = arrival.size, update.steps
        if optimizer is not optax.sgd:  # which spares an accelerator a loop of unknown length
            distance = _distance(optimizer(1.0), update.steps)
        total = optax.tree.add_scale(state.total, size / distance, update.delta)
        return FedNovaState(total, state.work + size * distance, state.size + size), memory

    def commit(state: FedNovaState, params: Tree, key: jax.Array) -> tuple[Tree, FedNovaState]:
        step = learning_rate * state.work / state.size / state.size
        return optax.tree.add_scale(params, step, state.total), optax.tree.zeros_like(state)

    return Aggregator(init, add, commit)


def _distance(optimizer: optax.GradientTransformation, steps: jax.Array) -> jax.Array:
    """a_i: how far those steps go on a gradient of 1."""
    origin = jnp.zeros(())

    def step(_: Any, carry: Tree) -> Tree:
        change, state = optimizer.update(jnp.ones(()), carry[1], origin)
        return carry[0] - change, state

    return jax.lax.fori_loop(0, steps, step, (origin, optimizer.init(origin)))[0]
