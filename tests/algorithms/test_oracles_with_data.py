"""Numbers that were worked out by hand, for the methods whose clients see their data."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import assert_close, blobs, generated, steps
from jax.ad_checkpoint import checkpoint_name

import afl_sim as afl
from afl_sim import algorithms

slow = pytest.mark.slow
CLIENT = afl.Client(steps=3, batch_size=4, learning_rate=0.2)


def one_step(rate):
    return afl.Client(steps=1, batch_size=None, learning_rate=rate)


def together(clients):
    return generated("sync", clients, clients, mean_latencies=np.arange(clients) + 1.0)


def in_turn(clients):
    def policy(server):
        while True:
            server.start(server.version % clients)
            server.take((yield server.wait()))
            server.commit()

    return afl.timing.custom(afl.timing.Clocks(clients), policy, 1)


def quadratics(pairs, algorithm, sizes=1, schedule=None):
    """A client (a, c) has the loss a (x - c)^2 / 2. The metric `x` is the model it is scored by."""
    owners = np.repeat(np.arange(len(pairs)), sizes)
    examples = dict(zip("ac", np.float32(pairs)[owners].T, strict=True))
    task = afl.Task(
        lambda key: jnp.zeros(()),
        lambda x, batch, key: batch["a"] * (x - batch["c"]) ** 2 / 2,
        lambda x, batch: {"x": jnp.full_like(batch["c"], x)},
    )
    data = afl.Data(examples, examples, owners, test_clients=owners)
    return afl.Simulation(task, data, schedule or together(len(pairs)), algorithm)


def after(sim, rounds, params=None):
    return sim.run(sim.init(params), rounds)[0]


class Dense(nnx.Module):
    def __init__(self, rngs, width=1.0, whole=4, norm=None):
        units = math.ceil(width * whole)
        self.first = nnx.Linear(4, units, rngs=rngs)
        self.norm = norm and norm(units, rngs=rngs)
        self.head = nnx.Linear(units, 3, rngs=rngs)

    def __call__(self, x):
        return self.rest(self.first(x))

    def rest(self, h):
        return self.head(jnp.tanh(self.norm(h) if self.norm else h).reshape(len(h), -1))


class Convolutional(Dense):
    def __init__(self, rngs, width=1.0, whole=4, norm=None):
        units = math.ceil(width * whole)
        self.first = nnx.Conv(2, units, (2, 2), padding="VALID", rngs=rngs)
        self.norm = norm and norm(units, rngs=rngs)
        self.head = nnx.Linear(2 * 3 * units, 3, rngs=rngs)


def on_blobs(algorithm, schedule=None, model=Dense, sizes=(3, 9, 5, 7), shape=(4,), **options):
    arrays, owners = blobs(sum(sizes), shape), np.repeat(np.arange(len(sizes)), sizes)
    examples = {"x": arrays["x_train"], "y": arrays["y_train"]}
    data = afl.Data(examples, examples, owners, test_clients=owners)
    schedule = schedule or generated("async", len(sizes), 2, rate_sigma=0.3)
    return afl.Simulation(afl.flax_task(model), data, schedule, algorithm, **options)


def distance(first, second):
    return max(jax.tree.leaves(jax.tree.map(lambda a, b: abs(a - b).max(), first, second)))


@functools.cache
def of_fedavg():
    sim = on_blobs(algorithms.fedavg(CLIENT))
    return sim.init().params, after(sim, 5).params


@slow
@pytest.mark.parametrize(
    ("name", "setting", "idle", "active"),
    [
        ("moon", "mu", 0.0, 1.0),
        ("fedlc", "tau", 0.0, 1.0),
        ("fedntd", "beta", 0.0, 1.0),
        ("heterofl", "widths", (1.0, 1.0), (1.0, 0.5)),
    ],
)
def test_without_its_term_a_method_is_fedavg(name, setting, idle, active):
    first, expected = of_fedavg()
    without, with_it = (
        after(on_blobs(getattr(algorithms, name)(CLIENT, **{setting: value})), 5, first).params
        for value in (idle, active)
    )
    assert_close(without, expected, 1e-6)
    assert distance(with_it, expected) > 1e-3


def gauged(algorithm, w, loss, y, owners, **hooks):
    """A step of 1 also lowers `gauge[y]` by each example's share of the loss that it minimises."""

    def gauging(params, state, local):
        value = local.batch.loss
        return value + jax.lax.stop_gradient(value) * params["gauge"][local.batch.y]

    task = afl.Task(
        lambda key: {"w": jnp.array(w), "gauge": jnp.zeros(len(w))},
        lambda params, batch, key: loss(batch["x"] * params["w"], batch["y"]),
    )
    examples = {"x": np.ones((len(y), 1), np.float32), "y": np.array(y)}
    client = algorithm.client.wrap("gauge", loss=gauging, **hooks)
    data = afl.Data(examples, examples, owners)
    schedule = in_turn(data.num_clients)
    return afl.Simulation(task, data, schedule, afl.Algorithm(client, algorithm.aggregator))


def cross_entropy(logits, y):
    return -jax.nn.log_softmax(checkpoint_name(logits, "outputs"))[jnp.arange(len(y)), y]


def test_moon_adds_the_softplus_of_the_difference_of_cosines():
    """The first client takes the model from (0, 1) to (1, 0), where the second has no loss."""

    def loss(h, y):
        return ((checkpoint_name(h, "features") - jnp.array([1, 0])) ** 2).sum(axis=1) / 2

    sim = gauged(algorithms.moon(one_step(1.0)), [0.0, 1.0], loss, [0, 0], [0, 1])
    update, _ = sim.client_step(steps(sim, sim.init(), 1))
    assert_close(update.start["w"], np.array([1, 0]), 1e-6)
    assert update.loss == pytest.approx(0, abs=1e-6)
    assert -update.delta["gauge"][0] == pytest.approx(0.126928, abs=1e-6)


def test_fedlc_lowers_the_logit_of_a_rare_class_most():
    sim = gauged(
        algorithms.fedlc(one_step(1.0)), [0.0, 0.0], cross_entropy, [0] + [1] * 16, [0] * 17
    )
    update, _ = sim.client_step(sim.init())
    losses = -update.delta["gauge"] * 17 / np.array([1, 16])
    np.testing.assert_allclose(losses, [0.974077, 0.474077], rtol=0, atol=1e-6)
    assert update.loss == pytest.approx(math.log(2))


@pytest.mark.parametrize("true_logit", [0.0, 2.0])
def test_fedntd_adds_the_divergence_over_the_other_classes(true_logit):
    def from_zero(params, state, local):
        return jax.tree.map(jnp.zeros_like, params)

    start = [math.log(3), true_logit, 0.0]
    sim = gauged(algorithms.fedntd(one_step(1.0)), start, cross_entropy, [1], [0], begin=from_zero)
    update, _ = sim.client_step(sim.init())
    assert update.loss == pytest.approx(math.log(3))
    assert -update.delta["gauge"][1] - update.loss == pytest.approx(0.130812, abs=1e-6)


@slow
def test_without_its_term_fedproto_is_local():
    def scores(algorithm):
        sim = on_blobs(algorithm, together(4))
        return sim.evaluate_clients(after(sim, 4))["loss"]

    client = CLIENT.replace(batch_size=None)
    alone = scores(algorithms.local(client))
    assert_close(scores(algorithms.fedproto(client, mu=0.0)), alone, 1e-6)
    assert distance(scores(algorithms.fedproto(client)), alone) > 1e-3


@slow
def test_only_prototypes_count_as_the_bytes_of_fedproto():
    """For each of 3 classes, 4 features and a count. The model has 35 parameters."""
    sim = on_blobs(algorithms.fedproto(CLIENT), together(4), count_bytes=True)
    end, rows = sim.run(sim.init(), 2)
    assert rows[-1]["bytes_up"] == rows[-1]["bytes_down"] == 8 * 3 * (4 + 1) * 4
    assert distance(end.params, sim.init().params) == 0


@slow
@pytest.mark.parametrize(
    ("make", "limit", "scored"),
    [
        (algorithms.fedavg, 2, [2, 2]),
        (functools.partial(algorithms.per_fedavg, alpha=0.25), 12 / 7, [9 / 7, 33 / 14]),
        (
            functools.partial(algorithms.pfedme, mu=2.0, inner_steps=15, inner_rate=0.25),
            1.8,
            [1.2, 2.4],
        ),
    ],
    ids=["fedavg", "per_fedavg", "pfedme"],
)
def test_adapting_moves_the_limit_and_clients_are_scored_as_adapted(make, limit, scored):
    sim = quadratics([(1, 0), (2, 3)], make(one_step(0.5)))
    end = after(sim, 40)
    assert end.params == pytest.approx(limit, abs=2e-6)
    np.testing.assert_allclose(sim.evaluate_clients(end)["x"], scored, rtol=0, atol=2e-6)


@pytest.mark.parametrize(("q", "expected"), [(0.0, 1.5), (1.0, 0.9)])
def test_qfedavg_weighs_by_the_loss_and_not_by_the_size(q, expected):
    sim = quadratics([(1, 2), (1, 4)], algorithms.qfedavg(one_step(0.5), q=q), sizes=[1, 3])
    assert steps(sim, sim.init(), 2).params == pytest.approx(expected)


@slow
def test_ifca_with_one_model_is_fedavg():
    first, expected = of_fedavg()
    stack = jax.tree.map(lambda leaf: leaf[None], first)
    end = after(on_blobs(algorithms.ifca(CLIENT, models=1)), 5, stack)
    assert_close(jax.tree.map(lambda leaf: leaf[0], end.params), expected, 1e-6)


def test_each_model_of_ifca_moves_with_those_who_chose_it_and_scores_them():
    pairs = [(1, 0), (1, 2), (1, 10), (1, 12)]
    sim = quadratics(pairs, algorithms.ifca(one_step(0.5), models=3))
    end = after(sim, 1, jnp.array([3.0, 100.0, 9.0]))
    np.testing.assert_allclose(end.params, [2, 100, 10], rtol=1e-6)
    np.testing.assert_allclose(sim.evaluate_clients(end)["x"], [2, 2, 10, 10], rtol=1e-6)


@pytest.mark.parametrize("rolling", [False, pytest.param(True, marks=slow)])
def test_each_weight_of_heterofl_moves_by_the_mean_of_those_who_hold_it(rolling):
    def ones_or_threes(gradient, params, local):
        return jax.tree.map(lambda leaf: jnp.full_like(leaf, -1 - 2 * local.client), gradient)

    client = one_step(1.0).replace(rule=ones_or_threes)
    algorithm = algorithms.heterofl(client, widths=(1.0, 0.5), rolling=rolling)
    sim = on_blobs(algorithm, together(2), sizes=(3, 3))
    state = sim.init()
    for version in range(6):
        before, state = state, steps(sim, state, 2)
        moved = jax.tree.map(np.subtract, state.params, before.params)
        units = np.roll([2, 2, 1, 1], rolling * version)
        expected = [units, np.tile(units, (4, 1)), np.full(3, 2), np.tile(units, (3, 1)).T]
        assert_close(jax.tree.leaves(moved), expected)


def in_two_groups(units, rngs):
    return nnx.GroupNorm(units, num_groups=2, rngs=rngs)


@slow
@pytest.mark.parametrize(
    ("network", "norm", "rolling"),
    [
        pytest.param(Dense, nnx.LayerNorm, False, id="layer_norm"),
        pytest.param(Convolutional, None, False, id="flatten"),
        pytest.param(Convolutional, in_two_groups, False, id="group_norm"),
        pytest.param(Convolutional, in_two_groups, True, id="rolling"),
    ],
)
@pytest.mark.long_cases("layer_norm", "rolling")
def test_a_narrow_client_takes_the_step_of_a_really_narrower_network(network, norm, rolling):
    """It has 4 of 6 units. In version 4 a rolling window wraps around."""

    def model(rngs, width=1.0):
        return network(rngs, width, 6, norm)

    def part(path, leaf):
        name = jax.tree_util.keystr(path)
        if "head" not in name:
            return leaf[..., units]
        return leaf.reshape(-1, 6, 3)[:, units].reshape(-1, 3) if "kernel" in name else leaf

    def loss(params):
        graph, state = nnx.split(model(nnx.Rngs(0), 0.6))
        narrow = nnx.merge(graph, jax.tree.unflatten(jax.tree.structure(state), params))
        outputs = narrow.rest(narrow.first(arrays["x_train"]) / 0.6)
        return cross_entropy(outputs, arrays["y_train"]).mean()

    shape, units = (4,) if network is Dense else (3, 4, 2), (np.arange(4) + 4 * rolling) % 6
    algorithm = algorithms.heterofl(one_step(0.25), widths=(1, 0.6), rolling=rolling)
    clocks = afl.timing.Clocks(2, mean_latencies=[1, 2])
    only_the_slow = afl.timing.synchronous(clocks, 1, weights=[0, 1])
    sim = on_blobs(algorithm, only_the_slow, model, [1, 9], shape)
    arrays = {name: array[1:] for name, array in blobs(10, shape).items()}
    update, _ = sim.client_step(steps(sim, sim.init(), 4))
    start, delta = jax.tree.map_with_path(part, jax.device_get((update.start, update.delta)))
    value, gradient = jax.jit(jax.value_and_grad(loss))(jax.tree.leaves(start))
    assert update.loss == pytest.approx(float(value), abs=1e-6)
    assert_close(jax.tree.leaves(delta), [-0.25 * leaf for leaf in gradient], 1e-6)
    assert distance(start, jax.tree.map(np.add, start, delta)) > 1e-2
    assert_close(*(jax.tree.map(np.count_nonzero, tree) for tree in (update.delta, delta)), 0)


def test_port_gives_a_stale_and_contrary_update_three_elevenths():
    """In the eleventh round the slow client is interrupted, after one of its two steps."""
    clocks = afl.timing.Clocks(2, mean_latencies=[1, 15], latency=afl.timing.latency.constant())
    schedule = afl.timing.custom(
        clocks, functools.partial(afl.timing.policies.port, round_size=1), 3
    )
    client = afl.Client(steps=2, batch_size=None, learning_rate=0.05)
    sim = quadratics([(1, 4), (1, -6)], algorithms.port(client), schedule=schedule)
    before = steps(sim, sim.init(), 10)
    between, fresh = sim.step(before)
    end, stale = sim.step(between)
    assert (fresh.staleness, stale.staleness, stale.steps, end.version) == (0, 10, 1, 11)
    deltas = np.array([(4 - before.params) * (1 - 0.95**2), -6 * 0.05])
    assert end.params - before.params == pytest.approx(deltas @ [8 / 11, 3 / 11], abs=1e-6)
