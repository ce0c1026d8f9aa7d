"""Closed-form results on quadratics: f_i = A_i (x - c_i)^2 / 2, whose mean is least at -0.5."""

import collections

import jax.numpy as jnp
import numpy as np
import pytest
from helpers import Quadratics, generated

import afl_sim as afl

pytestmark = pytest.mark.slow

A, C = np.array([[1.0], [2], [3], [4]]), np.array([[4.0], [1], [-1], [-2]])
SERIAL = {"eval_every": 10**9, "execution": afl.Execution(parallel_clients=1)}


def schedule():
    return generated("async", 4, 2, mean_latencies=[1, 1 / 2, 1 / 4, 1 / 8])


def client(steps):
    return afl.Client(steps=steps, batch_size=1, learning_rate=0.05)


def test_without_memory_the_long_run_mean_leans_to_fast_clients():
    """Four independent coordinates: 1 and 5 local steps, without and with staleness weights."""
    plain = afl.algorithms.plain(client(5))
    local_steps, discounted = jnp.array([1, 5, 1, 5]), jnp.array([False, False, True, True])

    def discount(delta, arrival):
        return delta * jnp.where(discounted, afl.aggregators.staleness.polynomial()(arrival), 1)

    algorithm = afl.Algorithm(
        plain.client.replace(rule=lambda g, params, local: g * (local.step < local_steps)),
        afl.aggregators.transformed(plain.aggregator, discount),
    )
    problem = Quadratics(np.tile(A, 4), np.tile(C, 4), np.ones(4, int))
    sim = problem.simulation(schedule(), algorithm, **SERIAL)
    states = sim.stream(sim.init(), 30_000, every_arrival=False)
    models = [np.array(state.params) for state, _ in states if state.arrivals % 2 == 0]
    expected = [-68 / 49, -1.30170, -1.51148, -1.44409]
    np.testing.assert_allclose(np.mean(models, axis=0, dtype=float), expected, rtol=0, atol=0.01)


@pytest.mark.parametrize(("steps", "limit"), [(1, -0.5), (5, -0.314614)])
@pytest.mark.parametrize("name", ["area", "mifa"])
def test_memory_removes_the_bias_but_not_the_drift(name, steps, limit):
    algorithm = getattr(afl.algorithms, name)(client(steps))
    sim = Quadratics(A, C, np.ones(4, int)).simulation(schedule(), algorithm, **SERIAL)
    ((state, _),) = collections.deque(sim.stream(sim.init(), 2000, every_arrival=False), maxlen=1)
    assert state.params[0] == pytest.approx(limit, abs=2e-5)
