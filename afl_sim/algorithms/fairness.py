"""A rule that gives more say to the clients on which the model does badly."""

from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp
import optax

from afl_sim.aggregators import Aggregator, Arrival, Population, Update
from afl_sim.algorithms.protocol import Algorithm, message_of
from afl_sim.base import errors
from afl_sim.base.declarations import checked
from afl_sim.base.records import Tree
from afl_sim.clients.client import Client, LocalStep


class FairState(NamedTuple):
    total: Tree
    divisor: jax.Array


@checked
def qfedavg(client: Client, *, q: Annotated[float, errors.NON_NEGATIVE] = 1.0) -> Algorithm:
    """x += sum(F^q delta) / sum(q F^(q - 1) |delta|^2 / rate + F^q) (Li et al. 2020).

    F is the start version's loss on all of the client's examples, and rate the job's.

    Args:
        q: at 0 this is the plain mean, and a larger one favours the clients with a high loss.
    """
    ours = message_of(client, "qfedavg")

    def send(params: Tree, state: Tree, local: LocalStep) -> jax.Array:
        return local.mean(lambda seen: seen.loss, local.start)

    def init(params: Tree, population: Population) -> FairState:
        return FairState(optax.tree.zeros_like(params), jnp.zeros(()))

    def add(state: FairState, memory: Tree, update: Update, arrival: Arrival) -> Tree:
        loss = ours(update.message) + 1e-10
        curvature = q * optax.tree.norm(update.delta, squared=True) / (loss * update.learning_rate)
        total = optax.tree.add_scale(state.total, loss**q, update.delta)
        return FairState(total, state.divisor + loss**q * (1 + curvature)), memory

    def commit(state: FairState, params: Tree, key: jax.Array) -> tuple[Tree, FairState]:
        step = 1 / jnp.where(state.divisor > 0, state.divisor, 1)
        return optax.tree.add_scale(params, step, state.total), optax.tree.zeros_like(state)

    return Algorithm(client.wrap("qfedavg", send=send), Aggregator(init, add, commit))
