"""A whole run as a JAX function."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
import reference
from helpers import (
    Quadratics,
    assert_close,
    assert_same_bits,
    generated,
    small_config,
    state_contents,
    steps,
)
from rules import CLIENT, RULES, buffer_size

import afl_sim as afl
from afl_sim.aggregators import transforms
from afl_sim.simulation.inspection import execution

PROBLEM = Quadratics.random(8)
PRIVATE = {"privacy__clip": 0.1, "privacy__noise_multiplier": 0.5, "data__standardize": False}


@pytest.mark.parametrize("name", RULES)
@pytest.mark.parametrize("mode", ["async", "sync"])
@pytest.mark.slow
def test_every_rule_follows_its_equation(name, mode):
    size, algorithm = buffer_size(name), getattr(afl.algorithms, name)(CLIENT, **RULES[name])
    sim = PROBLEM.simulation(generated(mode, 8, size), algorithm)
    state, metrics = sim.scan(sim.plan(48 // size))
    arrivals = [event.client for event in itertools.islice(sim.schedule, 48)]
    models, _ = reference.simulate(PROBLEM, name, mode, size, arrivals, 3, 0.1, **RULES[name])
    np.testing.assert_allclose(state.params, models[-1], rtol=1e-4, atol=1e-5)
    losses = (PROBLEM.a * (models[:, None] - PROBLEM.c) ** 2).sum(axis=2) / 2
    np.testing.assert_allclose(
        metrics["test_loss"], losses @ PROBLEM.sizes / PROBLEM.sizes.sum(), 1e-4
    )


@pytest.mark.parametrize("clients", [6, 100])
@pytest.mark.slow
def test_bits_do_not_depend_on_cuts_or_evaluations(clients, tmp_path, optimized, monkeypatch):
    monkeypatch.setattr("afl_sim.drivers.tuning.ARRIVALS_IN_A_SCAN", 40)
    config = small_config(tmp_path, algorithm__name="ca2fl", num_clients=clients, eval_every=1000)
    rarely = afl.build(config)
    config.eval_every = 3
    often = afl.build(config)
    assert execution(often) == "one compiled loop on cpu"
    end, rows = rarely.run(rarely.init(), 30)
    cut, _ = often.run(often.init(), time=often.schedule.event(66).time)
    again, more = often.run(cut, 30 - cut.version)
    assert_same_bits((state_contents(again), more[-1]), (state_contents(end), rows[-1]))


def test_the_state_is_a_pytree_that_passes_through_jit(tmp_path):
    sim = afl.build(small_config(tmp_path, algorithm__name="area"))
    cut, _ = jax.jit(sim.scan)(sim.plan(time=sim.schedule.event(11).time))
    assert isinstance(cut, afl.State) and (cut.arrivals, cut.version) == (12, 2)
    end, _ = jax.jit(sim.scan)(sim.plan(2, after=cut), jax.device_put(cut))
    expected, rows = sim.run(sim.init(), 5)
    found, (row,) = sim.run(end, 1)
    assert_close((state_contents(found), row), (state_contents(expected), rows[-1]))


def test_jit_keeps_the_states_of_two_seeds_apart(tmp_path):
    same = jax.jit(lambda state: state)
    for seed in range(2):
        sim = afl.build(
            small_config(tmp_path, seed=seed, schedule__mode="sync", schedule__sample_size=2)
        )
        assert_same_bits(state_contents(same(sim.init())), state_contents(sim.init()))


def test_another_rule_goes_on_from_its_own_state():
    sim = PROBLEM.simulation(generated("async", 8, 3), afl.algorithms.fedavg(CLIENT))
    adam = afl.algorithms.fedadam(CLIENT)
    cut, _ = sim.scan(sim.plan(2), algorithm=adam)
    end, _ = sim.scan(sim.plan(3, after=cut), cut, algorithm=adam)
    assert_close(end.params, sim.scan(sim.plan(5), algorithm=adam)[0].params)


def test_a_private_scan_has_the_noise_and_the_account_of_its_run(tmp_path):
    sim = afl.build(config := small_config(tmp_path, **PRIVATE, privacy__seed=1))
    assert_close(jax.jit(sim.scan)(sim.plan(3))[0].params, sim.run(sim.init(), 3)[0].params)
    config.privacy.noise_multiplier = 0.0
    bare = afl.build(config)
    with pytest.raises(afl.InputError, match="other noise"):
        sim.scan(sim.plan(1, after=sim.run(sim.init(), 3)[0]), bare.run(bare.init(), 3)[0])


def test_a_map_over_settings_equals_each_run():
    def algorithm(rate, decay):
        return afl.algorithms.fedbuff(CLIENT.replace(learning_rate=rate), staleness_decay=decay)

    schedule, rates = generated("async", 8, 2), jnp.array([0.01, 0.1, 1e9])
    sim = PROBLEM.simulation(schedule, algorithm(0.1, 0.5))
    states, metrics = jax.vmap(lambda rate: sim.scan(sim.plan(9), algorithm=algorithm(rate, 0.7)))(
        rates
    )
    for place, rate in enumerate(rates[:2]):
        alone = PROBLEM.simulation(schedule, algorithm(rate, 0.7))
        state, rows = alone.run(alone.init(), 9)
        assert_close(states.params[place], state.params)
        assert_close(metrics["test_loss"][place], np.array([row["test_loss"] for row in rows]))
    assert np.isnan(metrics["test_loss"][2, -1])


def test_a_divergence_shows_although_the_rule_hides_it(tmp_path):
    config = small_config(tmp_path, algorithm__name="median", schedule__mode="sync")
    config.client.rule = lambda g, p, local: optax.tree.scale(
        jnp.where((local.version == 2) & (local.client == 2), jnp.inf, 1), g
    )
    config.schedule.sample_size = 6
    sim = afl.build(config)
    assert np.isnan(sim.scan(sim.plan(4))[1]["test_accuracy"]).tolist() == [
        False,
        False,
        True,
        True,
    ]
    rows = []
    with pytest.raises(afl.DivergenceError, match="client 2 in round 3"):
        sim.run(sim.init(), 4, callback=rows.append)
    assert len(rows) == 2


@pytest.mark.parametrize(
    "settings",
    [
        {"model__name": "mlp"},
        {"data__validation_fraction": 0.3, "client__epochs": 1},
        {"algorithm__name": "ditto", "schedule__deadline": 0.5},
    ],
)
@pytest.mark.slow
@pytest.mark.long_cases("settings1", "settings2")
def test_a_map_over_seeds_equals_each_run(settings, tmp_path):
    sims = [afl.build(small_config(tmp_path, seed=seed, **settings)) for seed in range(3)]
    states, metrics = jax.vmap(sims[0].scan)(afl.stack_plans([sim.plan(4) for sim in sims]))
    for seed, sim in enumerate(sims):
        state, rows = sim.run(sim.init(), 4)
        assert_close(jax.tree.map(lambda x, seed=seed: x[seed], states.params), state.params, 1e-4)
        expected = pd.DataFrame(rows)
        assert_close(
            pd.DataFrame({k: metrics[k][seed] for k in expected}).to_numpy(),
            expected.to_numpy(),
            1e-4,
        )


def with_settings(name, **settings):
    return lambda x: getattr(afl.algorithms, name)(
        CLIENT, **{k: v * x for k, v in settings.items()}
    )


def own_rule(x):
    def weight(arrival):
        return jnp.exp(-x * arrival.staleness)

    rule = afl.aggregators.mean(divisor=3 * x, weight=weight)
    changes = (
        transforms.clip(0.2 * x),
        transforms.gaussian_noise(0.01 * x),
        transforms.flip_sign([1], x),
    )
    return afl.Algorithm(CLIENT, afl.aggregators.transformed(rule, *changes))


DIFFERENTIATED = {
    "client": lambda x: afl.algorithms.scaffold(
        CLIENT.replace(learning_rate=x / 10, weight_decay=x / 5)
    ),
    "fedbuff": with_settings("fedbuff", server_learning_rate=0.7, staleness_decay=0.5),
    "fedavgm": with_settings("fedavgm", momentum=0.5),
    "fedadam": with_settings("fedadam", b1=0.8, b2=0.9, eps=0.01, server_learning_rate=0.1),
    "fadas": with_settings("fadas", b1=0.8, server_learning_rate=0.1),
    "fedprox": with_settings("fedprox", mu=0.5),
    "feddyn": with_settings("feddyn", alpha=0.1),
    "ditto": with_settings("ditto", mu=0.5),
    "fednova": with_settings("fednova", server_learning_rate=0.5),
    "median": with_settings("median", server_learning_rate=0.5),
    "own": own_rule,
}


@pytest.mark.parametrize("name", DIFFERENTIATED)
@pytest.mark.slow
@pytest.mark.long_cases("fedavgm", "fadas", "fedprox", "ditto")
def test_gradients_equal_finite_differences(name):
    with jax.enable_x64():
        sim = PROBLEM.simulation(generated("async", 8, 3), afl.algorithms.fedavg(CLIENT))
        plan = sim.plan(8)

        @jax.jit
        def loss(x):
            state = sim.init(jnp.full(3, x[1]))
            return sim.scan(plan, state, algorithm=DIFFERENTIATED[name](x[0]))[1]["test_loss"][-1]

        x = jnp.array([1.0, 0.3])
        expected = [(loss(x + step) - loss(x - step)) / 2e-6 for step in 1e-6 * np.eye(2)]
        assert np.abs(expected).min() > 1e-4
        np.testing.assert_allclose(jax.grad(loss)(x), expected, rtol=1e-6)


@pytest.mark.slow
def test_a_gradient_keeps_no_copy_of_the_history_or_of_local_steps():
    config = afl.Config(num_clients=100, eval_every=1000)
    sim = afl.build(config)
    plan = sim.plan(400)

    def loss(rate):
        algorithm = afl.algorithms.ca2fl(afl.Client(learning_rate=rate))
        return sim.scan(plan, algorithm=algorithm)[1]["test_loss"][-1]

    needed = jax.jit(jax.grad(loss)).lower(0.05).compile().memory_analysis().temp_size_in_bytes
    assert needed < 2000 * 10 * 650 * 4  # which would be one model for each local step


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"schedule__policy": "power_of_choice"}, r"schedule\.policy asks for losses"),
        ({"schedule__policy": "oort"}, r"schedule\.policy asks for losses"),
        ({"model__metrics": "auc"}, r"model\.metrics=auc is computed on the host"),
        ({"report": lambda state: {}}, "report is computed on the host"),
    ],
)
def test_what_cannot_be_planned_is_refused(settings, message, tmp_path):
    with pytest.raises(afl.InputError, match=message):
        afl.build(small_config(tmp_path, **settings)).plan(20)


@pytest.mark.slow
def test_a_scan_refuses_what_does_not_fit_its_plan(tmp_path, monkeypatch):
    sim = afl.build(small_config(tmp_path))
    plan, other = sim.plan(2), afl.build(small_config(tmp_path, model__name="mlp"))
    slower = afl.build(small_config(tmp_path, client__learning_rate=0.01))
    cut, adam = sim.scan(plan)[0], afl.algorithms.fedadam(sim.algorithm.client)
    for call, message in (
        (lambda: sim.scan(plan, steps(sim, sim.init(), 1)), "the one that the plan follows"),
        (
            lambda: sim.scan(plan, algorithm=afl.algorithms.fedavg(afl.Client())),
            "the plan's steps, 3",
        ),
        (lambda: sim.scan(sim.plan(1, after=cut), cut, algorithm=adam), "another aggregator"),
        (lambda: afl.stack_plans([plan, slower.plan(2)]), "differ in their algorithm"),
        (lambda: other.scan(plan), "differ in their task"),
        (lambda: afl.stack_plans([plan, sim.plan(3)]), "the same rounds"),
        (lambda: sim.scan(afl.stack_plans([plan, plan])), r"needs jax\.vmap"),
    ):
        with pytest.raises(afl.InputError, match=message):
            call()
    monkeypatch.setattr("afl_sim.simulation.scanning.host_memory_limit", lambda: 100)
    with pytest.raises(afl.InputError, match="densely"):
        sim.scan(plan)


def test_a_plan_with_bandwidths_takes_another_algorithm_of_the_same_bytes(tmp_path):
    def build(name, rate):
        settings = {"algorithm__name": name, "client__learning_rate": rate}
        return afl.build(small_config(tmp_path, schedule__upload=500.0, **settings))

    sim, other = build("fedavg", 0.01), build("fedbuff", 0.2)
    found = sim.scan(plan := sim.plan(3), algorithm=other.algorithm)[1]
    expected = other.run(other.init(), 3)[1][-1]
    for column in ("test_loss", "time", "bytes_up", "bytes_down"):
        assert found[column][-1] == pytest.approx(expected[column], rel=1e-4)
    for method in (afl.algorithms.scaffold, afl.algorithms.qafel):  # more down, and less up
        with pytest.raises(afl.InputError, match="other bytes"):
            sim.scan(plan, algorithm=method(sim.algorithm.client))


def test_a_setting_that_is_an_array_is_still_checked():
    assert afl.Client(learning_rate=jnp.float32(0.1)).learning_rate
    with pytest.raises(afl.InputError, match="learning_rate must be"):
        afl.Client(learning_rate=jnp.float32(-1))
