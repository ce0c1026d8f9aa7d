"""One table puts every rule through the same checks."""

import collections
import itertools

import jax
import numpy as np
import pytest
import reference
from helpers import (
    Quadratics,
    assert_close,
    assert_same_bits,
    generated,
    refused,
    small_config,
    small_flags,
    steps,
    succeeds,
)
from rules import CLIENT, RULES, buffer_size
from test_attacks import ASYNC_DEFENCES, DEFENCES
from test_parallel_sgd import METHODS

import afl_sim as afl

every_rule = pytest.mark.parametrize("name", RULES)
both_modes = pytest.mark.parametrize("mode", ["async", "sync"])


def test_the_table_is_complete():
    with_state = {"ditto", "fedbn", "feddyn", "fednova", "fedper", "qafel"}  # test_client_state.py
    baselines = {"local", "centralized"}  # test_predictions.py
    elsewhere = {*METHODS, *DEFENCES, *ASYNC_DEFENCES}
    elsewhere |= {"moon", "fedlc", "fedntd", "fedproto", "per_fedavg"}  # test_float64_loops.py
    elsewhere |= {"pfedme", "qfedavg", "ifca", "heterofl", "port"}
    elsewhere |= {"fedat", "halos", "dsgd", "adpsgd", "sgp"}  # tests/topologies
    assert set(RULES) | with_state | baselines | elsewhere == set(afl.algorithms.__all__)


@every_rule
@both_modes
def test_follows_its_equation_and_is_traced_once(name, mode):
    traces = collections.Counter()

    def counted(label, function):
        return lambda *args: traces.update([label]) or function(*args)

    client = CLIENT.replace(rule=counted("train", lambda gradient, params, local: gradient))
    algorithm = getattr(afl.algorithms, name)(client, **RULES[name])
    rule, problem, size = algorithm.aggregator, Quadratics.random(8), buffer_size(name)
    rule = rule.replace(add=counted("add", rule.add), commit=counted("commit", rule.commit))
    sim = problem.simulation(generated(mode, 8, size), algorithm.replace(aggregator=rule))
    models = [state.params for state, row in sim.stream(sim.init(), 48 // size) if row]
    arrivals = [event.client for event in itertools.islice(sim.schedule, 48)]
    expected, _ = reference.simulate(problem, name, mode, size, arrivals, 3, 0.1, **RULES[name])
    np.testing.assert_allclose(models, expected, rtol=1e-4, atol=1e-5)
    steps(sim, sim.init(), size)
    assert traces == {"train": 1, "add": 1, "commit": 1}


# One of each kind of state. test_contract.py resumes every rule.
@pytest.mark.parametrize("name", ["fadas", "fedasync", "area", "ca2fl", "scaffold", "krum"])
def test_passes_the_authors_check(name):
    rule = getattr(afl.algorithms, name)(CLIENT).aggregator
    assert afl.testing.check_aggregator(rule, buffer_size=buffer_size(name)) is None


DISCARDING = afl.timing.asynchronous(afl.timing.Clocks(6, dropout=0.2), 4, max_staleness=2)


@pytest.mark.slow
@pytest.mark.parametrize("schedule", [generated("async", 6, 4), DISCARDING])
def test_area_is_the_mean_of_its_memories_and_mifa_steps_by_theirs(schedule):
    for name in ("area", "mifa"):
        algorithm = getattr(afl.algorithms, name)(CLIENT.replace(learning_rate=0.02))
        sim = Quadratics.random(6).simulation(schedule, algorithm)
        previous = 0
        for state, row in sim.stream(sim.init(), 300):
            if row:
                mean = np.mean([state.memory(client) for client in range(6)], axis=0)
                assert_close(state.params - (previous if name == "mifa" else 0), mean)
                previous = state.params


def final(name, size, client=CLIENT, rounds=5, **hyper):
    algorithm = getattr(afl.algorithms, name)(client, **hyper)
    sim = Quadratics.random(5).simulation(generated("sync", 5, size), algorithm)
    return sim.run(sim.init(), rounds)[0].params


def test_the_three_rules_coincide_when_everyone_takes_part():
    assert_close(final("area", 5), final("plain", 5))
    assert_close(final("mifa", 5), final("plain", 5))


def test_scaffold_can_warm_up_from_a_rate_of_zero():
    warming = CLIENT.replace(learning_rate=lambda version: 0.1 * (version > 0))
    assert_close(final("scaffold", 5, warming, rounds=4), final("scaffold", 5, rounds=3))


def test_fedprox_without_its_term_is_fedavg():
    assert_close(final("fedprox", 3, mu=0.0), final("fedavg", 3), 1e-7)


def test_fedavg_with_one_full_batch_step_is_gradient_descent():
    (a, c, sizes), x = Quadratics.random(5), np.zeros(3)
    for _ in range(5):
        x -= 0.1 * sizes @ (a * (x - c)) / sizes.sum()
    assert_close(final("fedavg", 5, CLIENT.replace(epochs=1, batch_size=8)), x)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ("algorithm.name=fedavg algorithm.mu=0.1", "algorithm.mu is not used by fedavg"),
        ("algorithm.name=fedasync", "must be 1, not 5"),
        ("algorithm.name=krum algorithm.byzantine=2", "Krum needs a buffer of 2f + 3 = 7"),
        ("algorithm.name=krum schedule.buffer_size=4", "Krum needs a buffer"),
        ("algorithm.name=trimmed_mean algorithm.trim=0.1", "removes nothing"),
        ("algorithm.name=area algorithm.server_learning_rate=2", "must be 1 for area"),
        ("algorithm.name=scaffold client.momentum=0.9", "plain SGD only"),
        ("algorithm.name=fedbuff algorithm.staleness_threshold=3", "threshold is not used"),
    ],
)
def test_unused_or_impossible_settings_are_refused(settings, reason, tmp_path):
    flags = [f"--config.{setting}" for setting in settings.split()]
    assert reason in refused(*small_flags(tmp_path), *flags, f"--workdir={tmp_path}/run")
    assert not (tmp_path / "run").exists()


def test_hyperparameters_reach_the_rule_from_the_command_line(tmp_path):
    flags = [f"--config.algorithm.{k}={v}" for k, v in RULES["fadas"].items()]
    succeeds(
        *small_flags(tmp_path), "--config.algorithm.name=fadas", *flags, "--workdir", tmp_path / "r"
    )
    sim = afl.build(small_config(tmp_path))
    algorithm = afl.algorithms.fadas(afl.Client(steps=3, batch_size=4), **RULES["fadas"])
    direct = afl.Simulation(sim.task, sim.data, sim.schedule, algorithm)
    assert_same_bits(afl.load_run(tmp_path / "r").params, direct.run(direct.init(), 8)[0].params)


def test_a_custom_aggregator_keeps_the_named_client(tmp_path):
    summed = afl.aggregators.buffered(lambda ds, _: jax.tree.map(lambda d: d.sum(0) / 6, ds))
    configs = (
        small_config(tmp_path, algorithm__name="plain", algorithm__aggregator=a)
        for a in (None, summed)
    )
    sims = list(map(afl.build, configs))
    assert_close(*(sim.run(sim.init(), 4)[0].params for sim in sims))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["fedavg", "median", "trimmed_mean", "krum"])
def test_only_robust_rules_learn_when_a_fifth_of_the_clients_attack(name):
    config = afl.Config(eval_every=1000)
    config.data.partition, config.schedule.mode, config.schedule.sample_size = "iid", "sync", 15
    config.algorithm.name = name
    config.algorithm.transform = afl.aggregators.transforms.flip_sign(range(4), scale=10)
    sim = afl.build(config)
    accuracy = sim.run(sim.init(), 40)[1][-1]["test_accuracy"]
    assert accuracy < 0.3 if name == "fedavg" else accuracy > 0.85


def test_fadas_with_its_authors_bias_correction():
    rule = afl.algorithms.fadas(CLIENT, b1=0.5, b2=0.75, eps=1e-8, bias_correction=True).aggregator
    state, x = rule.init(np.float32(0), afl.aggregators.Population(1, 1, 1)), np.float32(0)
    for delta in (4, 1):
        x, state = rule.commit(state._replace(total=np.float32(delta)), x, None)
    # m is 2 and then 1.5. v is 4 and then 3.25, so its peak stays 4.
    assert x == pytest.approx(0.001 * (1 + 1.5 / 0.75 / np.sqrt(4 / (1 - 0.75**2))))
