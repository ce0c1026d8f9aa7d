"""A mean of the round's updates, and optimizers that take it as a gradient."""

import jax.numpy as jnp
import optax

from afl_sim import aggregators
from afl_sim.aggregators import optimizers
from afl_sim.algorithms.protocol import Algorithm, Decay, Positive, ServerRate
from afl_sim.base.declarations import checked
from afl_sim.clients.client import Client


@checked
def plain(client: Client, *, server_learning_rate: ServerRate = 1.0) -> Algorithm:
    """x += eta * sum(delta) / N: AFL-Sim's rule without memory. The divisor is N, not B."""
    rule = aggregators.mean(optax.sgd(server_learning_rate), divisor="clients")
    return Algorithm(client.replace(scale_by_size=True), rule)


@checked
def fedavg(client: Client, *, server_learning_rate: ServerRate = 1.0) -> Algorithm:
    """x += eta * D, where D = sum(n_i delta) / sum(n_i) over the buffer (McMahan et al. 2017)."""
    return _size_weighted(client, optax.sgd(server_learning_rate))


@checked
def fedavgm(
    client: Client, *, server_learning_rate: ServerRate = 0.1, momentum: Decay = 0.9
) -> Algorithm:
    """v = momentum * v + D; x += eta * v (Hsu et al. 2019, arXiv 1909.06335).

    The paper has eta = 1. Our default makes the long-run step FedAvg's.

    Args:
        momentum: the share of v that a round keeps, from 0 to below 1.
    """
    return _size_weighted(client, optax.sgd(server_learning_rate, momentum))


@checked
def fedadam(
    client: Client,
    *,
    server_learning_rate: ServerRate = 0.01,
    b1: Decay = 0.9,
    b2: Decay = 0.99,
    eps: Positive = 1e-3,
) -> Algorithm:
    """m = b1 m + (1 - b1) D; v = b2 v + (1 - b2) D^2; x += eta m / (sqrt(v) + eps).

    Reddi et al. 2021. As there, and unlike optax, v starts at eps^2 and no bias is corrected.

    Args:
        b1: the decay of m.
        b2: the decay of v.
        eps: the least divisor of a step. A larger one makes the rule less adaptive.
    """
    server = optimizers.adaptive(server_learning_rate, b1, eps, optimizers.adam_moment(b2))
    return _size_weighted(client, server)


@checked
def fedyogi(
    client: Client,
    *,
    server_learning_rate: ServerRate = 0.01,
    b1: Decay = 0.9,
    b2: Decay = 0.99,
    eps: Positive = 1e-3,
) -> Algorithm:
    """`fedadam` with v -= (1 - b2) D^2 sign(v - D^2) (Reddi et al. 2021).

    `b1`, `b2` and `eps` are those of `fedadam`.
    """
    server = optimizers.adaptive(server_learning_rate, b1, eps, optimizers.yogi_moment(b2))
    return _size_weighted(client, server)


@checked
def fedadagrad(
    client: Client,
    *,
    server_learning_rate: ServerRate = 0.03,
    b1: Decay = 0.9,
    eps: Positive = 1e-3,
) -> Algorithm:
    """`fedadam` with v += D^2 (Reddi et al. 2021).

    `b1` and `eps` are those of `fedadam`. The authors' code has `b1=0`.
    """
    return _size_weighted(client, optimizers.adaptive(server_learning_rate, b1, eps, jnp.add))


def _size_weighted(client: Client, server: optax.GradientTransformation) -> Algorithm:
    rule = aggregators.mean(server, divisor="weights", weight=lambda arrival: arrival.size)
    return Algorithm(client, rule)
