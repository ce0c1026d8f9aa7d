"""The noise, its accounting, and what is refused."""

import itertools

import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.linalg
import scipy.optimize
import scipy.stats
from flax import nnx
from helpers import (
    assert_close,
    assert_same_run,
    refused,
    rows,
    small_config,
    small_flags,
    succeeds,
)
from jax.flatten_util import ravel_pytree

import afl_sim as afl
from afl_sim.aggregators import Aggregator, buffered, mean, staleness, transformed, transforms
from afl_sim.privacy.spending import Spent

THETA = np.array([1, 0.99444531, 0.89859235, 0.49120014])
W = np.array([0.00703148, 0.10613807, 0.18981591, 0.19665947])
SUM, SHARED = mean(divisor=1), afl.Execution(cache=afl.KernelCache())


def matrix(noise, rounds):
    column = [1, *((W * THETA**r).sum() * (noise == "blt") for r in range(rounds - 1))]
    return np.tril(scipy.linalg.toeplitz(column))


def epsilon_of(mu, delta=1e-5):
    def excess(epsilon):
        normal = scipy.stats.norm
        second = np.exp(epsilon + normal.logcdf(-mu / 2 - epsilon / mu))
        return normal.cdf(mu / 2 - epsilon / mu) - second - delta

    return scipy.optimize.brentq(excess, 0, 1e9) if mu else 0


def simulation(schedule, rule=SUM, pushes=0.0, size=3, client=None, **privacy):
    """Client i's update is pushes[i] in the first coordinate, and 0 in the others."""
    examples = {"push": np.float32(pushes) * np.ones(schedule.num_clients, np.float32)}
    task = afl.Task(lambda key: jnp.zeros(size), lambda x, batch, key: -batch["push"] * x[0])
    data = afl.Data(examples, examples, np.arange(schedule.num_clients))
    algorithm = afl.Algorithm(client or afl.Client(steps=1, batch_size=1, learning_rate=1), rule)
    privacy = afl.Privacy(**{"clip": 1.0, "seed": 0} | privacy)
    return afl.Simulation(task, data, schedule, algorithm, privacy=privacy, execution=SHARED)


def asynchronous(clients=12, size=3, **options):
    return afl.timing.asynchronous(afl.timing.Clocks(clients), size, **options)


def steps_of(sim, rounds):
    """Each round's change of the model, and the last row."""
    found = [pair for pair in sim.stream(sim.init(), rounds, every_arrival=False) if pair[1]]
    models = [np.array(state.params, float) for state, _ in found]
    return np.diff(models, axis=0, prepend=0), found[-1][1]


@pytest.mark.parametrize(
    ("noise", "counts", "expected"),
    [(1, [1], 4.377178), (2, [2, 1, 1], 5.544831), (2, [4], 9.997256)],
)
def test_the_oracles(noise, counts, expected):
    def policy(server):
        for count in counts:
            for _ in range(count):
                server.start(0)
                server.take((yield server.wait()))
            server.commit()

    sim = simulation(afl.timing.custom(afl.timing.Clocks(2), policy, 4), noise_multiplier=noise)
    state, found = sim.run(sim.init(), 5)
    assert found[-1]["epsilon"] == pytest.approx(expected, abs=1e-6)
    assert sim.client_epsilons(state).tolist() == [found[-1]["epsilon"], 0]


def test_the_oracle_of_sampling():
    schedule = afl.timing.synchronous(afl.timing.Clocks(1000), 50)
    sim = simulation(schedule, noise_multiplier=2, amplify=True)
    _, found = sim.run(sim.init(), 100)
    assert (
        found[-1]["epsilon"] == pytest.approx(6.466585, abs=1e-6)
        and found[-1]["epsilon_is_amplified"]
    )
    counts = np.bincount(schedule.statistics(100).client)
    assert epsilon_of(np.sqrt(counts.max()) / 2) > 8


@pytest.mark.parametrize(
    ("clocks", "options", "other"),
    [
        ({}, {"over_selection": 1}, {}),
        ({}, {"deadline": 1e9}, {}),
        ({}, {"weights": np.arange(1, 41)}, {}),
        ({}, {"min_separation": 2}, {}),
        ({"availability": afl.timing.availability.on_off()}, {}, {}),
        ({}, {}, {"noise": "blt"}),
        ({}, {}, {"rule": mean(divisor=1, weight=lambda arrival: 1 + arrival.client)}),
        ({}, {}, {"client": afl.error_feedback(afl.Client(), transforms.top_k(0.5))}),
    ],
)
def test_nothing_else_is_amplified(clocks, options, other):
    schedule = afl.timing.synchronous(afl.timing.Clocks(40, **clocks), 2, **options)
    sim = simulation(schedule, noise_multiplier=2, amplify=True, **other)
    assert "epsilon_is_amplified" not in sim.evaluate(sim.init())


def test_epsilon_is_right_from_tiny_to_huge():
    for mu, delta in itertools.product([1e-3, 0.1, 1, 30, 1e4], [1e-12, 1e-5]):
        assert afl.privacy.gaussian_epsilon(mu, delta) == pytest.approx(epsilon_of(mu, delta), 1e-7)
    assert afl.privacy.gaussian_epsilon([0, 1e-7, np.inf], 1e-5).tolist() == [0, 0, np.inf]


@pytest.mark.parametrize("noise", ["independent", "blt"])
@pytest.mark.parametrize("seed", range(4))
def test_the_worst_client_is_found_in_every_round(noise, seed):
    rng, count, rounds = np.random.default_rng(seed), 60, 400
    weights, spent, worst = np.zeros((rounds, count)), Spent.nothing(noise), []
    for of_round in weights:
        clients, values = rng.integers(count, size=2), rng.pareto(2, 2) if seed % 2 else np.ones(2)
        np.add.at(of_round, clients, values)
        worst.append((spent := spent.plus_round(clients, values)).worst())
    norms = np.sqrt(((matrix(noise, rounds) @ weights) ** 2).cumsum(axis=0))
    np.testing.assert_allclose(worst, norms.max(axis=1), rtol=1e-10)
    np.testing.assert_allclose(spent.of_all(count), norms[-1], rtol=1e-10)
    assert len(spent.candidates) < 20


@pytest.mark.parametrize("noise", ["independent", "blt"])
def test_the_noise_has_its_deviation_and_correlation(noise):
    options = {"size": 100_000, "clip": 0.5, "noise_multiplier": 3, "noise": noise}
    changes, _ = steps_of(simulation(asynchronous(), mean(divisor="buffer"), **options), 12)
    inverse = np.linalg.inv(matrix(noise, 12))
    np.testing.assert_allclose(np.cov(changes * 3 / 1.5), inverse @ inverse.T, atol=0.02)
    assert scipy.stats.kstest(changes[0] * 3 / 1.5, "norm").pvalue > 0.01


def audited_epsilon(noise, multiplier):
    """An attacker sees the versions, and tests for one client, whose update is 7 times the clip.

    The coordinates that the client leaves alone are samples of the test's score without it.
    """
    schedule, rule = asynchronous(), mean(divisor="buffer", weight=staleness.polynomial())
    planted = np.arange(12) == schedule.statistics(25).share.argmax()
    options = {"size": 50_000, "noise_multiplier": multiplier, "noise": noise}
    (without, _), (present, row) = (
        steps_of(simulation(schedule, rule, push * planted, **options), 25) for push in (0, 7)
    )
    without, present = matrix(noise, 25) @ without, matrix(noise, 25) @ present
    signal = (present - without)[:, 0]
    scores, shift = signal @ without[:, 1:], signal @ signal
    error = ((scores > shift / 2).mean() + (scores + shift <= shift / 2).mean()) / 2
    return epsilon_of(-2 * scipy.stats.norm.ppf(error)), row["epsilon"]


@pytest.mark.slow
@pytest.mark.parametrize("noise", ["independent", "blt"])
def test_an_audit_meets_the_bound_and_breaks_it_at_half_the_noise(noise):
    measured, reported = audited_epsilon(noise, 8)
    assert measured == pytest.approx(reported, rel=0.04)
    assert audited_epsilon(noise, 4)[0] > 1.9 * reported


def test_clipping_comes_after_transforms_and_before_the_weight():
    rule = mean(divisor=1, weight=lambda arrival: 5)
    rule = transformed(rule, lambda delta, arrival: 10 * delta)
    schedule = afl.timing.synchronous(afl.timing.Clocks(4), 4)
    sim = simulation(schedule, rule, [0.05, 0.15, 0.3, 9], clip=2, noise_multiplier=0)
    changes, row = steps_of(sim, 2)
    assert_close(changes[:, 0], np.array([5 * (0.5 + 1.5 + 2 + 2)] * 2))
    assert (row["clipped_share"], row["epsilon"]) == (0.5, np.inf)


def streaming(add_to, flat=False):
    """A user's rule, whose state is a total, a constant and a count."""

    def init(params, population):
        total = ravel_pytree(params)[0] if flat else params
        return optax.tree.zeros_like(total), 1 / population.buffer_size, 0.0

    def add(state, memory, update, arrival):
        return (add_to(state, update, arrival), state[1], state[2] + 1), memory

    def commit(state, params, key):
        return params + jnp.sign(state[0]), (0 * state[0], state[1], 0.0)

    return Aggregator(init, add, commit)


@pytest.mark.parametrize(
    ("rule", "weight"),
    [
        (streaming(lambda s, u, a: s[0] + u.delta / (1 + a.staleness)), lambda t: 1 / (1 + t)),
        (streaming(lambda s, u, a: s[0] - s[1] * ravel_pytree(u.delta)[0], True), lambda t: 1 / 3),
        (
            streaming(lambda s, u, a: jnp.where(a.staleness < 3, s[0] + u.delta, s[0])),
            lambda t: t < 3,
        ),
        (afl.algorithms.fadas(afl.Client()).aggregator, lambda t: 1),
    ],
)
def test_the_weights_of_a_users_own_rule_are_found_and_planned_for(rule, weight):
    schedule = asynchronous(deadline=0.1)
    sim = simulation(schedule, rule, 0.5, epsilon=6, rounds=20, noise="blt")
    state, found = sim.run(sim.init(), 20)
    weights = np.zeros((20, 12))
    for event in itertools.islice(schedule, state.arrivals):
        weights[event.start_version + event.staleness, event.client] += weight(event.staleness)
    mus = np.linalg.norm(matrix("blt", 20) @ weights, axis=0) / sim.privacy.noise_multiplier
    assert sim.client_epsilons(state) == pytest.approx(list(map(epsilon_of, mus)), rel=1e-5)
    assert 5.998 < found[-1]["epsilon"] <= 6
    with pytest.raises(afl.InputError, match=r"Round 21 would bring epsilon to .* past the budget"):
        sim.run(state, 5)


@pytest.mark.parametrize(
    ("rule", "reason"),
    [
        (streaming(lambda s, u, a: s[0] + jnp.sign(u.delta)), "not plainly a sum"),
        (streaming(lambda s, u, a: jnp.maximum(s[0], u.delta)), "not plainly a sum"),
        (streaming(lambda s, u, a: 2 * s[0] + u.delta), "not plainly a sum"),
        (streaming(lambda s, u, a: s[0] + s[0] + u.delta), "not plainly a sum"),
        (streaming(lambda s, u, a: s[0] + u.delta * jnp.arange(3.0)), "not plainly a sum"),
        (streaming(lambda s, u, a: s[0] + u.delta + u.delta[::-1]), "not plainly a sum"),
        (streaming(lambda s, u, a: s[0] + u.delta * u.loss), "depends on the clients' updates"),
        (streaming(lambda s, u, a: s[0] + u.delta / optax.tree.norm(u.delta)), "depends on the cl"),
        (streaming(lambda s, u, a: s[0] + u.delta * s[2]), "part of its state that changes"),
        (streaming(lambda s, u, a: s[0] + u.delta * u.start[0]), "depends on update.start"),
        (buffered(lambda deltas, arrivals: deltas.max(axis=0)), "not plainly a sum"),
        (
            Aggregator(
                lambda params, _: (params, 0.0),
                lambda s, memory, u, a: ((s[0] + u.delta, s[1] + u.loss), memory),
                lambda s, params, key: (params + s[0] / s[1], s),
            ),
            "a weight or a divisor depends",
        ),
    ],
)
def test_other_rules_are_refused_with_the_reason(rule, reason):
    with pytest.raises(afl.InputError, match=f"would make epsilon false: .*{reason}"):
        simulation(asynchronous(), rule, noise_multiplier=1)


def private_config(tmp_path, **settings):
    return small_config(tmp_path, data__standardize=False, **settings)


def normalised(shape, outputs, rngs):
    return nnx.Sequential(nnx.BatchNorm(4, rngs=rngs), nnx.Linear(4, 3, rngs=rngs))


REFUSED = {"feddyn": "more than one sum", "port": "a weight or a divisor depends"}
REFUSED |= dict.fromkeys(["fedproto", "qfedavg", "ifca"], "a message would carry")
REFUSED |= dict.fromkeys(["area", "mifa", "ca2fl", "fedvarp", "scaffold"], "memory of each client")
REFUSED |= dict.fromkeys(["median", "trimmed_mean", "krum"], "not plainly a sum")
REFUSED |= dict.fromkeys(
    ["multi_krum", "geometric_median", "centered_clipping"], "not plainly a sum"
)
REFUSED |= dict.fromkeys(["malenia", "ringleader"], "memory of each client")
REFUSED |= dict.fromkeys(["dc_asgd", "async_diloco", "latest_median", "basgd"], "")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        *(({"algorithm__name": n}, rf"algorithm\.name={n} .*{why}") for n, why in REFUSED.items()),
        ({"model__module": normalised}, "BatchNorm's"),
        ({"schedule__policy": "oort"}, r"schedule\.policy .* server\.probe"),
        ({"schedule__policy": "power_of_choice"}, r"server\.probe"),
        ({"schedule__latency_by_label": True}, "latency_by_label would make epsilon false"),
        ({"algorithm__name": "zeno"}, "server_examples would"),
        ({"attack__name": "mimic"}, "reveal honest clients"),
        ({"skip_nonfinite": True}, "skip_nonfinite would"),
        ({"privacy__epsilon": 3}, r"noise_multiplier is not used with privacy\.epsilon"),
        ({"privacy__noise_multiplier": None}, "needs a noise_multiplier or an epsilon"),
        ({"privacy__clip": None}, r"needs privacy\.clip"),
    ],
)
def test_a_config_that_would_make_the_figure_false_is_refused(settings, message, tmp_path):
    private = {"privacy__clip": 1, "privacy__noise_multiplier": 1}
    with pytest.raises(afl.InputError, match=message):
        afl.build(private_config(tmp_path, **private | settings))


@pytest.mark.slow
def test_all_other_algorithms_are_taken(tmp_path):
    for name in set(afl.algorithms.__all__) - {
        *REFUSED,
        "heterofl",
        "zeno",
        "local",
        "centralized",
        *("fedat", "halos", "dsgd", "adpsgd", "sgp"),  # whose topologies are refused
    }:
        config = private_config(tmp_path, privacy__clip=1, privacy__noise_multiplier=1)
        config.algorithm.name, config.schedule.buffer_size = name, 1
        config.model.module = normalised if name in ("fedbn", "fedper") else None
        config.model.name = "mlp" if name == "moon" else "logreg"
        config.client.keeps_stats = name == "fedper"
        assert afl.build(config).privacy


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"algorithm__name": "fedadam", "privacy__noise": "blt", "schedule__deadline": 0.4},
        {"algorithm__name": "fedbuff", "algorithm__transform": transforms.top_k(0.5)}
        | {"algorithm__error_feedback": True, "schedule__policy": "fedcompass"},
    ],
)
def test_a_private_run_resumes_to_the_same_bytes(settings, tmp_path):
    config = private_config(tmp_path, privacy__clip=0.1, privacy__noise_multiplier=2, **settings)
    config.stop.rounds, config.privacy.seed = 12, 5
    afl.run_experiment(config, tmp_path / "whole")
    config.stop.time = rows(tmp_path / "whole")[8]["time"] - 1e-9
    afl.run_experiment(config, tmp_path / "cut")
    config.stop.time = None
    afl.run_experiment(config, tmp_path / "cut")
    assert_same_run(tmp_path / "whole", tmp_path / "cut")


@pytest.mark.slow
def test_a_budget_sets_the_noise_and_an_extension_must_raise_it(tmp_path):
    flags = [*small_flags(tmp_path), "--noconfig.data.standardize", "--config.privacy.seed=1"]
    flags += ["--config.privacy.clip=0.1", "--config.privacy.epsilon=4"]
    plan, folder = succeeds(*flags, "--dry_run"), f"--workdir={tmp_path}/run"
    noise = plan.partition("with the multiplier ")[2].partition(",")[0]
    succeeds(*flags, folder)
    before = rows(tmp_path / "run")
    assert (
        3.999 < before[-1]["epsilon"] <= 4 and f"{before[-1]['epsilon']:.6g} for the worst" in plan
    )
    message = refused(folder, "--config.stop.rounds=20")
    assert f"multiplier of {noise}" in message and "past privacy.epsilon=4" in message
    succeeds(folder, "--config.stop.rounds=20", "--config.privacy.epsilon=50", "--config.plots")
    flags[-1] = f"--config.privacy.noise_multiplier={noise}"
    succeeds(*flags, "--config.stop.rounds=20", f"--workdir={tmp_path}/same")
    assert_same_run(tmp_path / "run", tmp_path / "same")
    assert (tmp_path / "run/plots/epsilons.png").exists()


def test_a_run_ends_when_nobody_may_train_and_a_budget_needs_no_other_stop(tmp_path):
    config = private_config(tmp_path, privacy__clip=1, privacy__epsilon=2, schedule__max_jobs=3)
    config.stop.rounds = None
    summary = afl.run_experiment(config, tmp_path / "run").summary
    assert "max_jobs=3" in summary["reason"] and summary["round"] == 3
    assert 1.999 < summary["epsilon"] <= 2


@pytest.mark.parametrize(
    "other",
    [
        {"noise_multiplier": 2},
        {"clip": 0.1},
        {"seed": None},
        {"rule": mean(divisor=1, weight=lambda arrival: 10)},
    ],
)
def test_a_state_cannot_go_on_where_its_account_would_be_false(other):
    schedule = afl.timing.synchronous(afl.timing.Clocks(12), 3)
    terms = {"noise_multiplier": 1, "amplify": True}
    first, second = (simulation(schedule, **terms | change) for change in ({}, other))
    with pytest.raises(afl.InputError, match="other noise, clipping or sampling"):
        second.step(first.init())


def test_a_budget_without_an_end_is_refused():
    with pytest.raises(afl.InputError, match="needs the rounds or the time"):
        simulation(asynchronous(), epsilon=1)
