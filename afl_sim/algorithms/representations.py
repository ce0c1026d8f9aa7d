"""Clients whose loss also pulls their features towards those of others."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from afl_sim.aggregators import Aggregator, Arrival, Population, Update
from afl_sim.algorithms.averaging import fedavg
from afl_sim.algorithms.labels import classes_of, labels_of
from afl_sim.algorithms.personal import local as alone
from afl_sim.algorithms.protocol import Algorithm, Pull, ServerRate, Temperature, message_of
from afl_sim.base.declarations import checked
from afl_sim.base.records import Tree
from afl_sim.base.traffic import in_turn
from afl_sim.clients.client import Client, LocalStep
from afl_sim.models.passes import Pass


@checked
def moon(
    client: Client,
    *,
    server_learning_rate: ServerRate = 1.0,
    mu: Pull = 1.0,
    tau: Temperature = 0.5,
) -> Algorithm:
    """`fedavg`, and the loss gains mu softplus((cos(h, h_previous) - cos(h, h_start)) / tau).

    h is an example's features, and "previous" the client's last local model, or at first version 0
    (Li et al. 2021). The authors' projection head is the model's business: see `model.features`.

    Args:
        mu: the weight of that term. At 0 this is `fedavg`.
        tau: its temperature.
    """

    def loss(params: Tree, previous: Tree, local: LocalStep) -> jax.Array:
        def cosine(other: Tree) -> jax.Array:
            features = local.batch.learnt_features, local.forward(other).features
            return optax.cosine_similarity(*features, epsilon=1e-8)

        contrast = jax.nn.softplus((cosine(previous) - cosine(local.start)) / tau)
        return local.batch.loss + mu * local.batch.per_example(contrast)

    client = client.wrap(
        "moon",
        init_state=lambda params: params,
        loss=loss,
        finish=lambda params, previous, local: (local.delta, params),
        traffic=in_turn(),
        cost=5 / 3,
    )
    return fedavg(client, server_learning_rate=server_learning_rate)


class Prototypes(NamedTuple):
    features: jax.Array  # a row for each class
    counts: jax.Array  # of the clients that have it


@checked
def fedproto(client: Client, *, mu: Pull = 1.0) -> Algorithm:
    """Clients keep their own models, and send only each class's mean features (Tan et al. 2022).

    The server's P_y is their mean in the last round that had the class, and the loss gains
    mu mean((h - P_y)^2). We take a client's means after its job, and score it by its outputs. The
    authors take them during the job, and also score by the nearest prototype.

    Args:
        mu: the weight of that term, which the paper calls lambda. At 0 each client learns alone.
    """

    def loss(params: Tree, state: Tree, local: LocalStep) -> jax.Array:
        y, h = labels_of(local.batch), local.batch.learnt_features
        distance = ((h.reshape(len(h), -1) - local.shared.features[y]) ** 2).mean(axis=1)
        return local.batch.loss + mu * (local.shared.counts[y] > 0) * distance

    def send(params: Tree, state: Tree, local: LocalStep) -> Prototypes:
        def by_class(seen: Pass) -> tuple[jax.Array, jax.Array]:
            rows = jax.nn.one_hot(labels_of(seen), classes_of(seen))
            return rows[:, :, None] * seen.features.reshape(len(rows), 1, -1), rows

        sums, shares = local.mean(by_class, params)
        return Prototypes(sums / jnp.where(shares > 0, shares, 1)[:, None], 1.0 * (shares > 0))

    rule = _mean_prototypes(message_of(client, "fedproto"))
    return Algorithm(alone(client).client.wrap("fedproto", loss=loss, send=send), rule)


def _mean_prototypes(ours: Tree) -> Aggregator:
    def init(params: Tree, population: Population) -> tuple[Prototypes, Prototypes]:
        return ours(population.message), ours(population.message)

    def add(state: Tree, memory: Tree, update: Update, arrival: Arrival) -> Tree:
        return (optax.tree.add(state[0], ours(update.message)), state[1]), memory

    def commit(state: Tree, params: Tree, key: jax.Array) -> Tree:
        (sums, counts), old = state
        means = jnp.where(counts[:, None] > 0, sums / counts.clip(1)[:, None], old.features)
        new = Prototypes(means, jnp.where(counts > 0, counts, old.counts))
        return params, (optax.tree.zeros_like(new), new)

    return Aggregator(init, add, commit, share=lambda state: state[1])
