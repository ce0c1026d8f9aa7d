import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import Quadratics, assert_close, generated, small_config, steps, write_arrivals

import afl_sim as afl

SIZES = [1, 3, 33, 300]


def first_deltas(client, loss, dimension=1):
    """Each client's first update. An example's y is its index, and the parameters start at 0."""
    examples = {"y": np.arange(sum(SIZES))}
    data = afl.Data(examples, examples, np.repeat(range(4), SIZES))
    task = afl.Task(lambda key: jnp.zeros(dimension), loss)
    sim = afl.Simulation(task, data, generated("sync", 4, 4), afl.algorithms.fedavg(client))
    state, updates = sim.init(), {}
    for _ in SIZES:
        update, event = sim.client_step(state)
        state, updates[event.client] = sim.server_step(state, update), update
    return [updates[client] for client in range(4)]


def test_clients_smaller_than_a_batch_draw_their_own_examples_evenly():
    client = afl.Client(steps=200, learning_rate=1.0)
    updates = first_deltas(client, lambda x, batch, key: -x[batch["y"]], sum(SIZES))
    owners = np.repeat(range(4), SIZES)
    for index, update in enumerate(updates):
        draws = 32 * np.asarray(update.delta)
        assert not draws[owners != index].any()
        expected = 200 * 32 / SIZES[index]
        assert np.abs(draws[owners == index] - expected).max() < 5 * expected**0.5


def test_epochs_use_each_example_once_and_padding_adds_nothing():
    traces = []

    def loss(x, batch, key):
        traces.append(len(batch["y"]))
        return -x[batch["y"]]

    updates = first_deltas(afl.Client(epochs=1, learning_rate=1.0), loss, sum(SIZES))
    assert [int(update.steps) for update in updates] == [1, 1, 2, 10]
    # An example's weight is 1 over the true size of its batch.
    assert_close(updates[1].delta[1:4], np.full(3, 1 / 3))
    assert_close(np.sort(updates[2].delta[4:37]), np.array([1 / 32] * 32 + [1]))
    assert_close(np.sort(updates[3].delta[37:]), np.array([1 / 32] * 288 + [1 / 12] * 12))
    assert traces.count(32) == 2  # one checks for mixed examples, and one serves every job


def test_each_epoch_is_shuffled_anew():
    client = afl.Client(epochs=20, learning_rate=1.0)
    update = first_deltas(client, lambda x, batch, key: -x[batch["y"]], sum(SIZES))[2]
    assert int(update.steps) == 40
    assert 1 < update.delta.max() < 10  # the lone example of a last batch is not always the same


@pytest.mark.parametrize(
    ("optimizer", "delta"),
    [
        (optax.sgd, -0.3),
        (lambda rate: optax.sgd(rate, momentum=0.5), -0.1 * (1 + 1.5 + 1.75)),
        (lambda rate: optax.chain(optax.clip(0.5), optax.adam(rate)), -0.3),
    ],
)
def test_any_optax_optimizer_trains_a_job(optimizer, delta):
    client = afl.Client(steps=3, learning_rate=0.1, optimizer=optimizer)
    updates = first_deltas(client, lambda x, batch, key: x[0] + 0 * batch["y"])
    assert updates[0].delta[0] == pytest.approx(delta, rel=1e-4)


def test_an_optimizer_with_its_own_rate_is_refused():
    with pytest.raises(afl.InputError, match="function of the learning rate"):
        afl.Client(optimizer=optax.adam(0.1))


def test_the_rate_follows_the_start_version_and_the_clients_size(tmp_path):
    sim = afl.build(small_config(tmp_path, client__learning_rate_decay=0.5))
    state = sim.init()
    for _ in range(25):
        update, event = sim.client_step(state)
        scale = 6 * sim.data.sizes[event.client] / 120
        assert update.learning_rate == pytest.approx(0.05 * scale * 0.5**event.start_version, 1e-5)
        state = sim.server_step(state, update)
    assert event.start_version > 0


def test_a_rule_can_take_the_gradient_elsewhere():
    client = afl.Client(steps=1, learning_rate=0.1, rule=lambda g, x, local: local.gradient(x + 1))
    problem = Quadratics.random(1)
    sim = problem.simulation(generated("sync", 1, 1), afl.algorithms.fedavg(client))
    assert_close(steps(sim, sim.init(), 1).params, -0.1 * problem.a[0] * (1 - problem.c[0]))


def test_a_jobs_randomness_depends_on_seed_client_and_count_alone(tmp_path):
    examples = {"y": np.float32(np.random.default_rng(0).normal(size=40))}
    data = afl.Data(examples, examples, np.arange(40) % 2)
    task = afl.Task(
        lambda key: jnp.zeros(2),
        lambda x, batch, key: x[0] * batch["y"] + x[1] * jax.random.normal(key),
    )

    def deltas(order, seed=0):
        schedule = afl.timing.replay(write_arrivals(tmp_path / "a.csv", order), 2, 9)
        sim = afl.Simulation(task, data, schedule, afl.algorithms.plain(afl.Client()), seed=seed)
        updates = [sim.client_step(steps(sim, sim.init(), n)) for n in range(4)]
        return {(event.client, event.job): update.delta.tolist() for update, event in updates}

    first = deltas([0, 0, 1, 1])
    assert first == deltas([1, 0, 1, 0])
    assert len(np.unique([*first.values(), *deltas([0, 0, 1, 1], seed=1).values()])) == 16
