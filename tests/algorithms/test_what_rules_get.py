"""A rule gets the updates that were taken, the numbers that it was given, and its own schedule."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import Quadratics, assert_close, generated, steps, through_checkpoint

import afl_sim as afl
from afl_sim.aggregators import Aggregator, buffered, mean, transformed

NAN = np.nan
PROBLEM, CLIENT = Quadratics.random(8), afl.Client(steps=1, batch_size=1, learning_rate=0.1)


def pushed(pushes, rule, size=None, **options):
    """In each sync round, client i sends pushes[i] times the learning rate."""
    slopes, count = -jnp.array([*pushes, -1.0]), len(pushes)  # the test loss is x itself
    task = afl.Task(lambda key: jnp.zeros(1), lambda x, batch, key: slopes[batch["i"]] * x[0])
    data = afl.Data({"i": np.arange(count)}, {"i": np.array([count])}, np.arange(count))
    algorithm = afl.Algorithm(CLIENT.replace(learning_rate=1.0), rule)
    schedule = generated("sync", count, size or count)
    return afl.Simulation(task, data, schedule, algorithm, skip_nonfinite=True, **options)


def by_every_route(pushes, rule):
    sim, compiled = (
        pushed(pushes, rule, execution=afl.Execution(compiled=k)) for k in (None, True)
    )
    ends = [steps(sim, sim.init(), len(pushes)), sim.scan(sim.plan(1))[0]]
    ends += [each.run(each.init(), 1)[0] for each in (sim, compiled)]
    return [end.params.item() for end in ends]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("pushes", "rule", "expected"),
    [
        ([NAN, NAN, 1, 2, 3, 4, 5], afl.aggregators.median(), 3),
        ([NAN, np.inf, 1, 2, 3, 4, 50], afl.aggregators.trimmed_mean(trim=0.2), 3),
        ([NAN] * 4 + [6, 7, 8, 30], afl.aggregators.krum(), 7),
        ([NAN, 2, 4], buffered(lambda d, arrivals: d.min(axis=0) / arrivals.size.min()), 2),
        ([NAN, NAN], buffered(lambda d, arrivals: 1 + d.sum(axis=0)), 0),
    ],
)
@pytest.mark.long_cases("pushes1-rule1-3", "pushes2-rule2-7")
def test_a_skipped_update_reaches_no_rule(pushes, rule, expected):
    assert by_every_route(pushes, rule) == pytest.approx([expected] * 4)


def spoiling(delta, arrival):
    return delta / (arrival.client != 0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("pushes", "rule", "slope"),
    [
        ([NAN, 1, 2, 6], mean(divisor="weights"), 3),
        ([np.inf, 1, 2, 6], afl.aggregators.median(), 2),
        ([9, 1, 2, 6], transformed(mean(divisor="weights"), spoiling), 3),
    ],
)
def test_the_gradient_is_that_of_the_updates_that_were_taken(pushes, rule, slope):
    sim = pushed(pushes, rule)
    plan = sim.plan(2)

    def final(rate):
        algorithm = sim.algorithm.replace(client=CLIENT.replace(learning_rate=rate))
        metrics = sim.scan(plan, algorithm=algorithm)[1]
        return metrics["test_loss"][-1], metrics["skipped_updates"]

    slopes, skipped = jax.jit(jax.vmap(jax.grad(final, has_aux=True)))(jnp.array([0.5, 2]))
    assert slopes.tolist() == pytest.approx([2 * slope] * 2)
    rows = sim.run(sim.init(), 2)[1]
    assert skipped[0].tolist() == [row["skipped_updates"] for row in rows] == [1, 2]


@pytest.mark.slow
def test_a_skipped_round_leaves_the_gradient_of_the_others():
    sim = pushed([NAN, 3], mean(divisor="weights"), size=1)
    taken = int(sim.schedule.statistics(8).client.sum())

    def final(rate):
        rule = mean(optax.sgd(rate), divisor="weights")
        metrics = sim.scan(sim.plan(8), algorithm=sim.algorithm.replace(aggregator=rule))[1]
        return metrics["test_loss"][-1], metrics["skipped_rounds"][-1]

    slope, skipped = jax.grad(final, has_aux=True)(1.0)
    assert 0 < taken < 8 and (slope, skipped) == (3 * taken, 8 - taken)


def injected(rate):
    return mean(optax.inject_hyperparams(optax.sgd)(rate), divisor="buffer")


def by_hand(rate):
    return Aggregator(
        lambda params, population: (jnp.zeros_like(params), jnp.asarray(rate / 4, float)),
        lambda state, memory, update, arrival: ((state[0] + update.delta, state[1]), memory),
        lambda state, params, key: (params + state[1] * state[0], (0 * state[0], state[1])),
    )


def in_a_closure(rate):
    return mean(optax.sgd(rate), divisor="buffer")


def with_rule(rule):
    return PROBLEM.simulation(generated("async", 8, 4), afl.Algorithm(CLIENT, rule))


@pytest.mark.slow
@pytest.mark.parametrize("make", [injected, by_hand])
def test_a_run_goes_on_at_the_new_rate_also_where_the_state_holds_it(make, tmp_path):
    def going_on(make):
        first, second = with_rule(make(1.0)), with_rule(make(0.25))
        state = first.run(first.init(), 2)[0]
        plan = first.plan(3, after=state)

        def loss(rate):
            algorithm = afl.Algorithm(CLIENT, make(rate))
            return first.scan(plan, state, algorithm=algorithm)[1]["test_loss"][-1]

        (folder := tmp_path / make.__name__).mkdir()
        restored = through_checkpoint(second, state, folder)
        ends = [second.run(start, 3)[0] for start in (state, restored)]
        ends += [steps(second, state, 12), second.scan(plan, state)[0], first.run(ends[0], 1)[0]]
        return [end.params for end in ends], jax.vmap(jax.value_and_grad(loss))(jnp.array([0.1, 1]))

    assert_close(going_on(make), going_on(in_a_closure))


def test_a_rate_that_was_edited_in_the_state_stays():
    sim = with_rule(by_hand(1.0))
    state = sim.run(sim.init(), 1)[0]
    halted = state.replace(aggregator=(state.aggregator[0], jnp.zeros(())))
    assert_close(with_rule(by_hand(2.0)).run(halted, 2)[0].params, state.params)


OF_A_POLICY = ["ringmaster", "malenia", "ringleader", "basgd", "async_diloco"]


@pytest.mark.parametrize("name", [*OF_A_POLICY, "rennala", "diloco", "asgd", "zeno"])
def test_a_method_is_not_scanned_on_a_schedule_that_makes_it_another(name):
    sim = with_rule(in_a_closure(1.0))
    with pytest.raises(afl.InputError, match=r"algorithm needs schedule\.\w+="):
        sim.scan(sim.plan(2), algorithm=getattr(afl.algorithms, name)(CLIENT))


@pytest.mark.parametrize("name", [*OF_A_POLICY, "rennala"])
def test_nor_does_it_run_in_a_mode_that_lacks_its_policy_or_bound(name):
    with pytest.raises(afl.InputError, match=r"needs schedule\.(policy|max_staleness)="):
        PROBLEM.simulation(generated("async", 8, 1), getattr(afl.algorithms, name)(CLIENT))


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{}, {"max_staleness": 2}])
def test_on_its_own_schedule_or_a_chosen_one_it_is_scanned(settings):
    config = afl.Config()
    config.algorithm.name, config.schedule.max_staleness = "rennala", settings.get("max_staleness")
    sim = afl.build(config)
    state, metrics = sim.scan(sim.plan(9), algorithm=afl.algorithms.rennala(sim.algorithm.client))
    assert metrics["staleness_max"].max() == settings.get("max_staleness", 0)
    assert_close(state.params, sim.run(sim.init(), 9)[0].params)
    config.algorithm.name, config.client.steps, config.schedule.max_staleness = "fedbuff", 1, None
    with pytest.raises(afl.InputError, match=r"needs schedule\.max_staleness=0"):
        sim.scan(afl.build(config).plan(9))
