"""The asynchronous SGD family and DiLoCo, each chosen by its name alone."""

import collections
import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import reference_workers
from helpers import Quadratics, assert_close, command, rows, small_config, small_flags

import afl_sim as afl
from afl_sim import timing
from afl_sim.timing import policies

pytestmark = pytest.mark.slow

TEN = [1, 1, 2, 2, 4, 4, 8, 8, 16, 16]
METHODS = {
    **dict.fromkeys(["asgd", "delay_adaptive", "rescaled", "ringmaster", "rennala"], {}),  # noqa: RUF024
    **dict.fromkeys(["malenia", "ringleader", "diloco", "async_diloco"], {}),  # noqa: RUF024
    "dc_asgd": {"compensation": 2.0},
}


def on_quadratics(tmp_path, name, a, c, means, first=0.0):
    width = a.shape[1]
    x, y = np.float32(np.hstack([a, c])), np.zeros(len(a), int)
    np.savez(
        tmp_path / "q.npz", x_train=x, y_train=y, x_test=x, y_test=y, client_train=np.arange(len(a))
    )
    config = afl.Config(num_clients=len(a))
    config.data.path, config.data.standardize = tmp_path / "q.npz", False
    config.model.task = afl.Task(
        lambda key: jnp.full(width, first),
        lambda z, batch, key: (batch["x"][:, :width] * (z - batch["x"][:, width:]) ** 2).sum(1) / 2,
    )
    config.algorithm.name, config.client.learning_rate = name, 0.01
    config.schedule.mean_latencies, config.schedule.latency = means, "constant"
    return config


def from_table(factors):
    playings = collections.defaultdict(collections.Counter)

    def latency(rng, client, mean):
        playings[rng][client] += 1
        return mean * factors[client, playings[rng][client] - 1]

    return latency


@pytest.mark.parametrize("name", METHODS)
def test_a_name_alone_agrees_with_a_float64_reference_on_random_latencies(name, tmp_path):
    rng, (a, c, _) = np.random.default_rng(1), Quadratics.random(5)
    means = rng.uniform(0.5, 4, 5)
    spread = 0.03 if name == "async_diloco" else 0.9  # so that some arrivals share a window
    factors = rng.uniform(1 - spread, 1 + spread, (5, 1000))
    config = on_quadratics(tmp_path, name, a, c, means)
    config.schedule.latency = from_table(factors)
    config.report = lambda state: {"x": state.params[0]}
    for setting, value in METHODS[name].items():
        setattr(config.algorithm, setting, value)
    workers = reference_workers.Workers(a, c, means[:, None] * factors)
    reference = getattr(reference_workers, name)(workers, 0.01, means, **METHODS[name])
    times, models = map(np.array, zip(*itertools.islice(reference, 24), strict=True))
    sim = afl.build(config)
    state, found = sim.run(sim.init(), 24)
    np.testing.assert_allclose([row["time"] for row in found], times, 1e-12)
    np.testing.assert_allclose([row["x"] for row in found], models[:, 0], 1e-4, 1e-5)
    np.testing.assert_allclose(state.params, models[-1], 1e-4, 1e-5)


@pytest.mark.parametrize(
    ("name", "versions"), [("rescaled", 116_250), ("malenia", 1875), ("ringleader", 12_492)]
)
def test_the_versions_by_time_30000_are_those_of_a_replication(name, versions, tmp_path):
    config = on_quadratics(tmp_path, name, np.ones((10, 1)), np.ones((10, 1)), TEN)
    found = afl.build(config).schedule.statistics(10**6, time=30_000)
    assert len(found.commit_time) == versions
    assert name != "ringleader" or found.staleness.max() <= 2 * 10 - 2


@pytest.mark.parametrize(
    ("name", "expected"),
    [("rescaled", [2.392, 0.981, 0.217, -0.670]), ("asgd", [1.744, 0.817, 0.553, 0.448])],
)
def test_two_workers_follow_the_path_of_a_replication(name, expected, tmp_path):
    config = on_quadratics(tmp_path, name, np.c_[[2, 4]], np.c_[[4, -3]], [1, 2], first=5.0)
    config.eval_interval, config.report = 30, lambda state: {"x": state.params[0]}
    sim = afl.build(config)
    path = {row["time"]: row["x"] for row in sim.run(sim.init(), time=300)[1]}
    np.testing.assert_allclose([path[time] for time in (30, 60, 90, 300)], expected, atol=6e-4)


def test_diloco_gives_the_weights_of_maxtexts_example():
    examples = {"x": np.float32([[0, 1], [1, 0]] * 2), "y": np.float32([1, 2, 3, 2])}
    task = afl.Task(
        lambda key: {"w": jnp.array([2.0, 1.0]), "b": jnp.ones(())},
        lambda params, batch, key: (batch["x"] @ params["w"] + params["b"] - batch["y"]) ** 2,
    )
    client = afl.Client(steps=3, batch_size=None, learning_rate=0.1)
    sim = afl.Simulation(
        task,
        afl.Data(examples, examples, [0, 0, 1, 1]),
        timing.synchronous(timing.Clocks(2), 2),
        afl.algorithms.diloco(client, server_learning_rate=1.0),
    )
    params = sim.run(sim.init(), 1)[0].params
    assert_close(params, {"w": np.array([1.5345, 1.0494]), "b": 0.5839}, 1e-4)


def test_delayed_nesterov_on_fixed_gradients_is_nesterov_on_their_mean():
    gradients = np.float32([[1, -2], [3, 0.5], [-1, 4]])
    task = afl.Task(lambda key: jnp.zeros(2), lambda x, batch, key: batch["g"] @ x)
    clocks = timing.Clocks(3, mean_latencies=[1, 1, 1], latency=timing.latency.constant())
    whole = afl.algorithms.async_diloco(afl.Client(steps=1, learning_rate=1.0))
    sim = afl.Simulation(
        task,
        afl.Data({"g": gradients}, {"g": gradients}, [0, 1, 2]),
        timing.asynchronous(clocks, 1),
        afl.Algorithm(whole.client, whole.aggregator),  # without its policy
    )
    outer, x = optax.sgd(0.7, 0.9, nesterov=True), np.zeros(2, np.float32)
    moments, state = outer.init(x), sim.init()
    for _ in range(3):
        step, moments = outer.update(gradients.mean(axis=0), moments)
        x, (state, _) = x + step, sim.run(state, 3)
        assert_close(state.params, x)


def test_the_grace_period_gives_the_times_of_a_replication(tmp_path):
    ones = np.ones((4, 1))
    config = on_quadratics(tmp_path, "async_diloco", ones, ones, [0.58, 0.75, 1.51, 3.33])
    config.client.steps, config.schedule.latency_per_step = 20, True
    config.schedule.grace, config.schedule.dynamic_steps = 0.5, False
    times = afl.build(config).schedule.statistics(200).time[39::40]
    np.testing.assert_allclose(times, [209.0, 406.4, 603.8, 801.4, 999.0], atol=0.05)


def test_rescaled_takes_each_seeds_own_latencies_in_a_stack_of_plans(tmp_path):
    sims = [
        afl.build(small_config(tmp_path, algorithm__name="rescaled", seed=seed, data__seed=0))
        for seed in (0, 1)
    ]
    _, metrics = jax.vmap(sims[0].scan)(afl.stack_plans([sim.plan(12) for sim in sims]))
    alone = [sim.run(sim.init(), 12)[1][-1]["test_loss"] for sim in sims]
    assert_close(metrics["test_loss"][:, -1], np.array(alone))


def test_what_is_given_wins_over_what_a_name_brings_and_is_said(caplog):
    flags = "--config.algorithm.name=asgd", "--dry_run"
    alone = command("--config=configs/async.py", *flags)
    assert "1 steps of batch 32" in alone.stdout and "async, 1 arrivals" in alone.stdout
    given = command(*flags, "--config.client.steps=10", "--config.schedule.mode=sync")
    assert "10 steps" in given.stdout
    assert "client.steps is 10 here, where asgd alone has 1" in caplog.text
    everyone = command("--config=configs/async.py", "--config.algorithm.name=diloco", "--dry_run")
    assert "sync, 20 arrivals" in everyone.stdout


@pytest.mark.parametrize("name", ["ringleader", "diloco", "async_diloco"])
@pytest.mark.long_cases("diloco")
def test_a_folder_resumes_with_what_its_name_brought(name, tmp_path):
    flags = [flag for flag in small_flags(tmp_path) if "steps" not in flag and "rounds" not in flag]
    flags.append(f"--config.algorithm.name={name}")
    command(*flags, "--config.stop.rounds=9", f"--workdir={tmp_path / 'whole'}")
    command(*flags, "--config.stop.rounds=4", f"--workdir={tmp_path / 'cut'}")
    assert not command("--config.stop.rounds=9", f"--workdir={tmp_path / 'cut'}").returncode
    assert rows(tmp_path / "cut") == rows(tmp_path / "whole")


def leaving_at(moment):
    return lambda rng, count: (
        lambda client, time: math.inf if client == 1 and time >= moment else time
    )


@pytest.mark.parametrize("policy", [policies.malenia, policies.ringleader])
def test_a_client_that_never_returns_ends_the_rounds_that_need_it(policy):
    def versions(moment):
        clocks = timing.Clocks(3, mean_latencies=[1, 2, 3], availability=leaving_at(moment))
        return timing.custom(clocks, policy, 10**6).statistics(10**6).commit_time

    with pytest.raises(afl.InputError, match="Client 1 is offline for good"):
        versions(0)
    assert 0 < versions(50).max() < 70


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"algorithm__name": "malenia", "schedule__concurrency": 3}, "a policy of its own"),
        ({"algorithm__name": "ringleader", "schedule__delays": 0}, "needs the policy"),
        ({"algorithm__name": "ringleader", "schedule__policy": "ringmaster"}, "needs the policy"),
        ({"algorithm__name": "rescaled", "schedule__delays": 1}, "mean latencies"),
        ({"algorithm__name": "asgd", "schedule__delays": 6}, "needs 7 clients"),
        ({"schedule__delays": 0, "schedule__dropout": 0.1}, "not used with schedule.delays"),
    ],
)
def test_a_combination_that_cannot_be_right_is_refused(settings, words, tmp_path):
    with pytest.raises(afl.InputError, match=words):
        afl.build(small_config(tmp_path, **settings))


def test_a_kept_optimizer_goes_on_as_one_long_job_would():
    def trained(optimizer, **client):
        client = afl.Client(optimizer=optimizer, **client)
        schedule = timing.synchronous(timing.Clocks(1), 1)
        sim = Quadratics.random(1).simulation(schedule, afl.algorithms.fedavg(client))
        return sim.run(sim.init(), 12 // client.steps)[0].params

    def warming(rate):
        return optax.adam(optax.linear_schedule(0, rate, 12))

    whole = trained(warming, steps=12)
    assert_close(trained(warming, steps=3, keep_optimizer_state=True), whole)
    assert not np.allclose(trained(warming, steps=3), whole, atol=0.01)
    decaying = {"steps": 3, "learning_rate": lambda v: 0.1 / (1 + v), "keep_optimizer_state": True}
    assert_close(
        trained(optax.inject_hyperparams(optax.adam), **decaying), trained(optax.adam, **decaying)
    )


@pytest.mark.parametrize("name", ["fedavg", "centralized"])
def test_without_a_batch_size_a_step_is_on_the_exact_gradient(name):
    points, owners = np.float32([1, 2, 6, -3, 10]), [0, 0, 0, 1, 1]
    task = afl.Task(lambda key: jnp.zeros(()), lambda x, batch, key: (x - batch["c"]) ** 2 / 2)
    client = afl.Client(steps=1, batch_size=None, learning_rate=0.5)
    sim = afl.Simulation(
        task,
        afl.Data({"c": points}, {"c": points}, owners),
        timing.synchronous(timing.Clocks(2), 2),
        getattr(afl.algorithms, name)(client),
    )
    steps = 3 * (2 if name == "centralized" else 1)
    assert_close(sim.run(sim.init(), 3)[0].params, points.mean() * (1 - 0.5**steps))
