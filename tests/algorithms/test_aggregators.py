import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import Quadratics, assert_same_bits, generated, write_arrivals

import afl_sim as afl
from afl_sim import aggregators
from afl_sim.aggregators import Aggregator, Arrival, staleness, transforms


def feed(rule, size, deltas, clients=4, schedule=None, **options):
    """The state after arrivals whose deltas are replaced by the given numbers."""
    algorithm = afl.Algorithm(afl.Client(steps=1), rule)
    schedule = schedule or generated("async", clients, size)
    sim = Quadratics.random(clients).simulation(schedule, algorithm, **options)
    state = sim.init()
    for delta in deltas:
        update, _ = sim.client_step(state)
        state = sim.server_step(state, update.replace(delta=np.full(3, delta, np.float32)))
    return state


def arrival(client=0, staleness=0):
    return Arrival(*map(jnp.asarray, (client, staleness, 1, 0)), jax.random.key(0))


@pytest.mark.parametrize(("divisor", "step"), [("clients", 1.5), ("buffer", 2), (12, 0.5)])
def test_the_step_does_not_depend_on_the_versions_in_the_buffer(divisor, step, tmp_path):
    # The second buffer holds updates from versions 0, 0 and 1.
    trace = afl.timing.replay(write_arrivals(tmp_path / "a.csv", [0, 1, 2, 3, 0, 3]), 4, 3)
    rule = aggregators.mean(divisor=divisor)
    assert feed(rule, 3, [1, 1, 4], schedule=trace).params[0] == step
    assert feed(rule, 3, [0, 0, 0, 1, 1, 4], schedule=trace).params[0] == step


def test_momentum_is_not_a_damped_average():
    rule = afl.algorithms.fedavgm(afl.Client(), server_learning_rate=1.0).aggregator
    assert [feed(rule, 1, [1] * n).params[0] for n in (1, 2)] == pytest.approx([1, 2.9])


def test_weights_that_are_all_zero_are_named_or_counted():
    rule = aggregators.mean(optax.adam(0.1), divisor="weights", weight=lambda arrival: 0)
    with pytest.raises(afl.DivergenceError, match=r"round 1.*weights sum to 0"):
        feed(rule, 2, [1, 1])
    state = feed(rule, 2, [1] * 4, skip_nonfinite=True)
    assert (state.skipped_rounds, state.params.tolist()) == (2, [0, 0, 0])


@pytest.mark.parametrize("name", ["area", "mifa", "fedavg", "median"])
def test_a_nan_update_is_named_or_counted(name):
    rule = getattr(afl.algorithms, name)(afl.Client()).aggregator
    client = generated("async", 4, 3).event(4).client
    with pytest.raises(afl.DivergenceError, match=f"client {client} in round 2"):
        feed(rule, 3, [1, 1, 1, 1, np.nan])
    state = feed(rule, 3, [1, 1, 1, 1, np.nan, 1], skip_nonfinite=True)
    assert (state.skipped_updates, state.skipped_rounds, state.version) == (1, 0, 2)
    assert np.isfinite([state.params, *state.memories.values()]).all()


def test_a_nan_made_inside_add_is_skipped_too():
    rule = aggregators.transformed(aggregators.model_average(), lambda d, arrival: jnp.sqrt(d))
    state = feed(rule, 2, [1, -1, 1, 1], skip_nonfinite=True)
    assert state.skipped_updates == 1
    assert np.isfinite([state.params, *state.memories.values()]).all()


def test_the_model_moves_again_after_a_skip():
    inverse = aggregators.buffered(lambda deltas, arrivals: 1 / deltas.sum(0))
    state = feed(inverse, 2, [0, 0, 1, 1], skip_nonfinite=True)
    assert (state.skipped_rounds, state.params[0]) == (1, 0.5)
    infinite = aggregators.transformed(aggregators.mean(divisor=1), lambda d, arrival: 1 / d)
    state = feed(infinite, 2, [0, 1, 1, 1], skip_nonfinite=True)
    assert (state.skipped_updates, state.skipped_rounds, state.params[0]) == (1, 0, 3)


def test_buffered_sees_each_arrival_in_order():
    def report(deltas, arrivals):
        return deltas[:, 0] + 10 * arrivals.client + 100 * arrivals.staleness + 1000 * arrivals.size

    rule, sizes = aggregators.buffered(report), Quadratics.random(4).sizes
    events = itertools.islice(generated("async", 4, 3), 6)
    values = [
        n + 10 * e.client + 100 * e.staleness + 1000 * sizes[e.client] for n, e in enumerate(events)
    ]
    assert feed(rule, 3, range(6)).params.tolist() == np.reshape(values, (2, 3)).sum(0).tolist()


@pytest.mark.parametrize("size", [1, 2, 7, 33])
def test_the_median_is_right_for_both_ways_of_sorting(size):
    deltas = np.random.default_rng(size).normal(size=size)
    assert feed(aggregators.median(), size, deltas).params[0] == pytest.approx(np.median(deltas))


def test_staleness_weights():
    late = arrival(staleness=[0, 3, 4, 8])
    np.testing.assert_allclose(staleness.constant()(late), 1)
    np.testing.assert_allclose(staleness.polynomial(2)(late), [1, 1 / 16, 1 / 25, 1 / 81], 1e-6)
    np.testing.assert_allclose(staleness.hinge(2, 3)(late), [1, 1, 1 / 3, 1 / 11], 1e-6)


@pytest.mark.parametrize(
    ("transform", "expected"),
    [
        (transforms.clip(6.5), [1.5, -2, 6]),
        (transforms.clip(20), [3, -4, 12]),
        (transforms.top_k(0.5), [0, -4, 12]),
        (transforms.flip_sign([0, 2], scale=2), [-6, 8, -24]),
        (transforms.flip_sign([1]), [3, -4, 12]),
    ],
)
def test_transforms_act_on_all_leaves_together(transform, expected):
    result = transform({"a": jnp.array([3.0, -4]), "b": jnp.array([12.0])}, arrival())
    np.testing.assert_allclose(np.concatenate([result["a"], result["b"]]), expected, 1e-6)


def test_noise_and_quantisation_are_unbiased():
    noise = transforms.gaussian_noise(2.0)(jnp.zeros(40_000), arrival())
    assert (noise.mean(), noise.std()) == pytest.approx((0, 2), abs=0.04)
    rounded = transforms.quantize(2)(jnp.array([0, 3] + [1.25] * 40_000), arrival())
    assert set(rounded[2:].tolist()) == {1, 2}
    assert rounded[2:].mean() == pytest.approx(1.25, abs=0.01)


def test_each_transform_and_job_has_its_own_noise():
    noise, total = transforms.gaussian_noise(1.0), aggregators.mean(divisor=1)
    cancelling = aggregators.transformed(total, noise, lambda d, arrival: -d, noise)
    once, twice = (feed(cancelling, 1, [0] * n).params for n in (1, 2))
    assert np.abs(once).min() > 0
    assert not np.allclose(twice, 2 * once)
    assert_same_bits(once, feed(cancelling, 1, [0]).params)


def variant(**functions):
    sound = Aggregator(
        lambda params, population: {"count": 0, "empty": jnp.zeros(0), "key": jax.random.key(1)},
        lambda state, memory, update, arrival: (state | {"count": state["count"] + 1}, memory),
        lambda state, params, key: (params, state | {"count": 0}),
    )
    return sound.replace(**functions)


def test_a_sound_rule_with_unusual_state_passes():
    assert afl.testing.check_aggregator(variant()) is None


@pytest.mark.parametrize(
    ("functions", "words"),
    [
        ({"add": lambda s, m, u, a: (s if a.staleness > 1 else s, m)}, "cannot be jitted"),  # noqa: RUF034
        ({"add": lambda s, m, u, a: (s | {"count": s["count"] + 0.5}, m)}, "int32 .* to float32"),
        ({"add": lambda s, m, u, a: (s | {"empty": jnp.zeros(2)}, m)}, r"\(0,\) to float32 \(2,\)"),
        ({"add": lambda s, m, u, a: (s, u.delta)}, "needs init_memory"),
        ({"add": lambda s, m, u, a: s}, r"must return \(state, memory\)"),
        ({"commit": lambda s, p, k: (s, p)}, "changes the structure of params"),
        ({"init": lambda p, population: {"name": "mine"}}, "checkpointed.* is a str"),
        ({"commit": lambda s, p, k: (optax.tree.scale(np.nan, p), s)}, "NaN"),
        ({"commit": lambda s, p, k: (optax.tree.scale(np.random.rand(), p), s)}, "after a resume"),
    ],
)
def test_an_unsound_rule_is_explained(functions, words):
    with pytest.raises(AssertionError, match=words):
        afl.testing.check_aggregator(variant(**functions))
