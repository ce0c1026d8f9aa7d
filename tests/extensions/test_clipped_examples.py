"""A gradient that is clipped for each example, as DP-SGD needs it."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from least_squares import by_every_route, config_with, fedavg, trained

import afl_sim as afl

BOUND = 5.0


def clipping_each_example(spec):
    worker = spec.links["clients"].worker

    def gradient(loss, params, batch, key):
        def of_one(example, key):
            alone = jax.tree.map(lambda x: x[None], example)
            _, found = worker.gradient(loss, params, alone, key)
            return optax.tree.scale(BOUND / jnp.maximum(optax.tree.norm(found), BOUND), found)

        count = len(batch["x"])
        shares = batch.get("is_real", jnp.ones(count))  # a short batch is filled up
        each = jax.vmap(of_one)(batch, jax.random.split(key, count))
        mean = jax.tree.map(lambda rows: jnp.average(rows, 0, shares), each)
        return loss(params, batch, key), mean

    return spec.with_link(worker=worker.replace(gradient=gradient))


def test_each_step_takes_the_mean_of_the_clipped_gradients(tmp_path):
    def clipped(gradients):
        return gradients / np.maximum(1, np.linalg.norm(gradients, axis=1, keepdims=True) / BOUND)

    sim = afl.build(config := config_with(clipping_each_example, tmp_path))
    expected = fedavg(sim, lambda w, client: trained(w, client, clipped))
    assert np.abs(expected - fedavg(sim, trained)).max() > 0.1

    states, run = by_every_route(config, tmp_path)
    for found in (*states, run):
        np.testing.assert_allclose(found.params, expected, 1e-5)
