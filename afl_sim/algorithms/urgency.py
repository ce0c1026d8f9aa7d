"""A rule that trusts fresh updates, and those that agree with its last step."""

from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp
import optax

from afl_sim.aggregators import Aggregator, Arrival, Population, Update
from afl_sim.algorithms.protocol import Algorithm, with_defaults
from afl_sim.base import errors
from afl_sim.base.declarations import ROUND_SIZE, checked
from afl_sim.base.records import Tree
from afl_sim.clients.client import Client


class PortState(NamedTuple):
    total: Tree
    weight: jax.Array
    last_step: Tree


@with_defaults({"schedule.policy": "port"})
@checked
def port(
    client: Client,
    *,
    staleness_bound: Annotated[int, errors.EVERY, ROUND_SIZE] = 10,
    round_size: Annotated[int | None, errors.BUFFER, ROUND_SIZE] = None,
) -> Algorithm:
    """x += the mean delta, weighted by n_i (3 W / (t + W) + (1 + cos) / 2) (Su and Li 2022).

    cos compares the delta with the server's last step, and is 1 before the first. The authors' code
    also takes 1 for a staleness up to 1. The policy interrupts a job before it grows staler than W.

    Args:
        staleness_bound: W.
        round_size: the arrivals that end a round. By default `schedule.buffer_size`.
    """

    def init(params: Tree, population: Population) -> PortState:
        return optax.tree.zeros_like(PortState(params, jnp.zeros(()), params))

    def add(state: PortState, memory: Tree, update: Update, arrival: Arrival) -> Tree:
        squares = [optax.tree.norm(x, squared=True) for x in (update.delta, state.last_step)]
        is_known, product = (
            squares[0] * squares[1] > 0,
            optax.tree.vdot(update.delta, state.last_step),
        )
        cosine = product / jnp.sqrt(jnp.where(is_known, squares[0] * squares[1], 1))
        fresh = 3 * staleness_bound / (arrival.staleness + staleness_bound)
        weight = arrival.size * (fresh + jnp.where(is_known, (1 + cosine) / 2, 1))
        total = optax.tree.add_scale(state.total, weight, update.delta)
        return PortState(total, state.weight + weight, state.last_step), memory

    def commit(state: PortState, params: Tree, key: jax.Array) -> tuple[Tree, PortState]:
        step = optax.tree.scale(1 / jnp.where(state.weight > 0, state.weight, 1), state.total)
        return optax.tree.add(params, step), optax.tree.zeros_like(state)._replace(last_step=step)

    return Algorithm(client, Aggregator(init, add, commit))
