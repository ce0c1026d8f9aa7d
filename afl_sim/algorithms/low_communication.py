"""Many local steps of an inner optimizer, and Nesterov momentum on the server."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from afl_sim import aggregators
from afl_sim.aggregators import Aggregator, Arrival, Population, Update
from afl_sim.algorithms.protocol import Algorithm, Decay, ServerRate, with_defaults
from afl_sim.base.declarations import checked
from afl_sim.base.records import Tree
from afl_sim.clients.client import Client

INNER_OPTIMIZER = functools.partial(optax.adamw, b1=0.9, b2=0.95, weight_decay=0.1)
_INNER = {"client.optimizer": "diloco_adamw", "client.steps": 50}


@with_defaults(_INNER | {"schedule.mode": "sync", "schedule.buffer_size": "all"})
@checked
def diloco(
    client: Client, *, server_learning_rate: ServerRate = 0.7, momentum: Decay = 0.9
) -> Algorithm:
    """m = beta m + D; x -= eta (D + beta m), with D = mean(x - z) (Douillard et al. 2023).

    The clients keep their optimizer's state between jobs. A config makes that optimizer AdamW with
    betas 0.9 and 0.95 and a decay of 0.1, and takes 50 steps, where the paper mostly has 500.

    Args:
        momentum: beta.
    """
    outer = optax.sgd(server_learning_rate, momentum, nesterov=True)
    rule = aggregators.mean(outer, divisor="buffer")
    return Algorithm(client.replace(keep_optimizer_state=True), rule)


class _DelayedNesterov(NamedTuple):
    step: Tree  # of the open round
    total: Tree
    momentum: Tree
    arrivals: jax.Array  # in `total`
    num_clients: jax.Array


@with_defaults(_INNER | {"schedule.policy": "async_diloco", "schedule.buffer_size": 1})
@checked
def async_diloco(
    client: Client, *, server_learning_rate: ServerRate = 0.7, momentum: Decay = 0.9
) -> Algorithm:
    """x += eta * delta / N at every arrival, with momentum at every N-th (Liu et al. 2024).

    Then m = beta m + S / N and x += eta beta m, where S sums the last N deltas. This is the paper's
    delayed Nesterov with c = 0. The clients are those of `diloco`, and the policy `async_diloco`
    has the paper's dynamic steps and grace period. Each client keeps its own data, where the paper
    deals shards out to the workers.

    Args:
        momentum: beta.
    """
    rule = delayed_nesterov(server_learning_rate, momentum)
    return Algorithm(client.replace(keep_optimizer_state=True), rule)


def delayed_nesterov(rate: float, momentum: float, delay: int | None = None) -> Aggregator:
    """The `delay` is by default N."""

    def init(params: Tree, population: Population) -> _DelayedNesterov:
        step, total, moment = (optax.tree.zeros_like(params) for _ in range(3))
        clients = jnp.int32(delay or population.num_clients)
        return _DelayedNesterov(step, total, moment, jnp.int32(0), clients)

    def add(state: Tree, memory: Tree, update: Update, arrival: Arrival) -> tuple[Tree, Tree]:
        share = optax.tree.scale(1 / state.num_clients, update.delta)
        total, count = optax.tree.add(state.total, share), (state.arrivals + 1) % state.num_clients
        is_due = count == 0
        renewed = optax.tree.add_scale(total, momentum, state.momentum)
        step = optax.tree.add_scale(optax.tree.add(state.step, share), is_due * momentum, renewed)
        moment = optax.tree.where(is_due, renewed, state.momentum)
        total = optax.tree.scale(~is_due, total)
        return _DelayedNesterov(step, total, moment, count, state.num_clients), memory

    def commit(state: Tree, params: Tree, key: jax.Array) -> tuple[Tree, Tree]:
        params = optax.tree.add_scale(params, rate, state.step)
        return params, state._replace(step=optax.tree.zeros_like(params))

    return Aggregator(init, add, commit)
