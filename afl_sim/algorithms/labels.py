"""Clients whose loss makes up for the classes that they lack."""

import jax
import jax.numpy as jnp
import optax

from afl_sim.algorithms.averaging import fedavg
from afl_sim.algorithms.protocol import Algorithm, Pull, ServerRate, Temperature
from afl_sim.base import errors
from afl_sim.base.declarations import checked
from afl_sim.base.records import Tree
from afl_sim.clients.client import Client, LocalStep
from afl_sim.models.passes import Pass


@checked
def fedlc(client: Client, *, server_learning_rate: ServerRate = 1.0, tau: Pull = 1.0) -> Algorithm:
    """`fedavg` on the logits minus tau n^(-1/4), with n the client's count of each class.

    The method is that of Zhang et al. 2022. A class that the client lacks counts as 1e-8.

    Args:
        tau: the strength of that correction. At 0 this is `fedavg`.
    """

    def loss(params: Tree, state: Tree, local: LocalStep) -> jax.Array:
        logits, classes = local.batch.outputs, classes_of(local.batch)
        shares = local.mean(lambda seen: jax.nn.one_hot(labels_of(seen), classes), params)
        margins = tau * (local.size * shares).clip(1e-8) ** -0.25
        if logits.size == len(logits):  # one logit, that of class 1 over class 0
            return local.batch.loss_of(logits - (margins[1] - margins[0]))
        # Normalised, since a loss such as PyTorch's NLLLoss takes them as they are.
        return local.batch.loss_of(jax.nn.log_softmax(logits - margins))

    return fedavg(client.wrap("fedlc", loss=loss), server_learning_rate=server_learning_rate)


@checked
def fedntd(
    client: Client,
    *,
    server_learning_rate: ServerRate = 1.0,
    beta: Pull = 1.0,
    tau: Temperature = 1.0,
) -> Algorithm:
    """`fedavg`, and the loss gains beta tau^2 KL(p_start, p) (Lee et al. 2022).

    Both are softmaxes over all classes but the true one.

    Args:
        beta: the weight of that term. At 0 this is `fedavg`.
        tau: the temperature of the softmaxes.
    """

    def loss(params: Tree, state: Tree, local: LocalStep) -> jax.Array:
        seen = local.batch
        if seen.y.dtype.kind not in "iu" or seen.outputs.shape[:-1] != seen.y.shape:
            raise errors.InputError("fedntd needs whole labels, and an output for each class.")
        if seen.outputs.shape[-1] < 3:
            raise errors.InputError("fedntd needs three classes: with two it would be fedavg.")
        others = jnp.arange(seen.outputs.shape[-1] - 1)
        others = others + (others >= seen.y[..., None])

        def logs(logits: jax.Array) -> jax.Array:
            return jax.nn.log_softmax(jnp.take_along_axis(logits, others, -1) / tau)

        before = logs(local.forward(local.start).outputs)
        divergence = optax.losses.kl_divergence_with_log_targets(logs(seen.outputs), before)
        return seen.loss + beta * tau**2 * seen.per_example(divergence)

    client = client.wrap("fedntd", loss=loss, cost=4 / 3)
    return fedavg(client, server_learning_rate=server_learning_rate)


def labels_of(seen: Pass) -> jax.Array:
    if seen.y.size != len(seen.y) or seen.y.dtype.kind not in "iub":
        raise errors.InputError("This algorithm needs one class for each example, as its label.")
    return seen.y.ravel().astype(int)


def classes_of(seen: Pass) -> int:
    return max(2, seen.outputs.size // len(seen.outputs))
