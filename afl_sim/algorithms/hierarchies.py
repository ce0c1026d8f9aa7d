"""Methods for edge servers under a cloud. Each has the rules of both, and its topology."""

from typing import Annotated

import jax
import jax.numpy as jnp
import optax

from afl_sim.aggregators import Aggregator, Arrival, Population, Update
from afl_sim.algorithms.drift import fedprox
from afl_sim.algorithms.low_communication import delayed_nesterov
from afl_sim.algorithms.protocol import Algorithm, Decay, Positive, Pull, ServerRate, with_defaults
from afl_sim.base import errors
from afl_sim.base.declarations import checked
from afl_sim.base.records import Tree
from afl_sim.clients.client import Client

Delay = Annotated[int, errors.COUNT]
_TIERS = {"topology.edges": 5, "topology.by_speed": True, "topology.cloud_mode": "async"}
_REGIONS = {"topology.edges": 4, "topology.cloud_mode": "async", "topology.edge_rounds": 32}
_AT_ONCE = {"schedule.mode": "async", "schedule.buffer_size": 1, "schedule.reply": "after"}


@with_defaults(_TIERS | {"schedule.mode": "sync"})
@checked
def fedat(client: Client, *, mu: Pull = 0.4) -> Algorithm:
    """Sync edges of like speed. The cloud has a mean of their latest models (Chai et al. 2021).

    The k-th fastest edge weighs as much as the k-th slowest has reported, so that fast ones do not
    drown the slow. An edge's latest model is version 0 until it reports. The paper also compresses
    its messages. A config has five edges.

    Args:
        mu: of `fedprox`, which the edges run.
    """

    def init(params: Tree, population: Population) -> Tree:
        count = population.num_clients
        return jnp.zeros(count), jax.tree.map(lambda x: jnp.stack([x] * count), params)

    def add(state: Tree, memory: Tree, update: Update, arrival: Arrival) -> tuple[Tree, Tree]:
        (reports, latest), edge = state, arrival.client
        model = optax.tree.add(update.start, update.delta)
        latest = jax.tree.map(lambda rows, x: rows.at[edge].set(x), latest, model)
        return (reports.at[edge].add(1), latest), memory

    def commit(state: Tree, params: Tree, key: jax.Array) -> tuple[Tree, Tree]:
        weights = state[0][::-1] / state[0].sum()
        return jax.tree.map(lambda rows: jnp.tensordot(weights, rows, 1), state[1]), state

    return fedprox(client, mu=mu).replace(cloud=Aggregator(init, add, commit))


@with_defaults(_REGIONS | _AT_ONCE | {"topology.edge_keeps": 0.75})
@checked
def halos(
    client: Client,
    *,
    server_learning_rate: ServerRate = 3.2,
    momentum: Decay = 0.9,
    delay: Delay = 16,
    cloud_learning_rate: Positive = 0.3,
    cloud_momentum: Decay = 0.5,
    cloud_delay: Delay = 2,
) -> Algorithm:
    """`async_diloco`'s rule at async edges and at an async cloud (Kim et al. 2025).

    After 32 updates an edge reports and goes on. The reply makes its model 0.75 of its own and 0.25
    of the cloud's. The authors' clients take 8 steps of `diloco_adamw`, and slow ones fewer. A
    config has four edges.

    Args:
        momentum: beta, at an edge.
        delay: the updates between two steps with momentum, in place of N.
        cloud_learning_rate: the cloud's eta.
        cloud_momentum: its beta.
        cloud_delay: its delay, in reports.
    """
    at_edges = delayed_nesterov(server_learning_rate, momentum, delay)
    cloud = delayed_nesterov(cloud_learning_rate, cloud_momentum, cloud_delay)
    return Algorithm(client.replace(keep_optimizer_state=True), at_edges, cloud=cloud)
