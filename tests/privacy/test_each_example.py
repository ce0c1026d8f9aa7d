"""DP-SGD in every client: its gradients and its noise, against formulas and an audit."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import assert_close, generated, steps
from scipy import stats

import afl_sim as afl
from afl_sim import algorithms

LINEAR = lambda w, batch, key: batch["g"] @ w  # noqa: E731


def simulation(gradients, client, noise=0.0, clip=1.0, groups=None, seed=None, loss=LINEAR, **more):
    """One client, whose examples have those gradients everywhere."""
    examples = {"g": np.float32(gradients)}
    task = afl.Task(lambda key: jnp.zeros(examples["g"].shape[1]), loss)
    data = afl.Data(examples, examples, np.zeros(len(gradients), int), groups=groups)
    privacy = afl.Privacy(unit="example", clip=clip, noise_multiplier=noise, seed=seed)
    parts = task, data, generated("sync", 1, 1), algorithms.fedavg(client)
    return afl.Simulation(*parts, privacy=privacy, **more)


def delta(sim, state=None):
    return np.asarray(sim.client_step(state or sim.init())[0].delta)


ONE_STEP = afl.Client(steps=1, batch_size=4, learning_rate=1)


def test_each_gradient_is_clipped_and_the_sum_divided_by_the_expected_batch():
    sim = simulation([[3, 4], [0.3, 0.4], [0, 0], [0, 0]], ONE_STEP)
    assert_close(-delta(sim), np.array([0.225, 0.3]))


def test_a_gradient_that_is_not_finite_counts_as_none():
    def loss(w, batch, key):
        return jnp.sqrt(batch["g"][:, 0]) * w[1]

    assert_close(-delta(simulation([[-1, 0], [0.25, 0]], ONE_STEP, loss=loss)), np.array([0, 0.25]))


def test_the_noise_has_the_deviation_of_its_formula_and_is_new_in_each_job():
    client = afl.Client(steps=9, batch_size=5, learning_rate=0.3)
    sim = simulation(np.zeros((20, 20_000)), client, noise=1.5, clip=2.0)
    first, second = delta(sim, state := sim.init()), delta(sim, steps(sim, state, 1))
    assert first.std() == pytest.approx(0.3 * 1.5 * 2.0 * 3 / 5, rel=0.025)
    assert stats.normaltest(first).pvalue > 1e-6
    for other in (second, delta(sim)):  # the next job's, and another key's
        assert abs(np.corrcoef(first, other)[0, 1]) < 0.04
    np.testing.assert_array_equal(delta(sim, state), first)


def test_batches_are_poisson_samples_that_the_public_seed_does_not_give():
    """Example i has the i-th unit vector as its gradient, so a step shows its batch."""
    client = ONE_STEP.replace(batch_size=40, learning_rate=40)
    sim = simulation(np.eye(100), client, execution=afl.Execution(compiled=False))
    drawn = np.array([-delta(sim) for _ in range(400)]).round(4)
    assert set(drawn.ravel()) == {0, 1}
    assert stats.binomtest(int(drawn.sum()), drawn.size, 0.4).pvalue > 1e-6
    assert drawn.sum(axis=1).var() == pytest.approx(100 * 0.4 * 0.6, rel=0.35)
    assert 0.27 < drawn.mean(axis=0).min() < drawn.mean(axis=0).max() < 0.53


@pytest.mark.slow
@pytest.mark.parametrize("rows", [3, 40])
def test_a_group_is_sampled_and_clipped_as_one(rows):
    many = np.c_[np.linspace(0, 6, rows), np.full(rows, 4)]  # whose mean is (3, 4)
    gradients, groups = [[0.6, 0.8], *many, [0, 0]], ["b", *"a" * rows, "b"]
    sim = simulation(gradients, ONE_STEP, groups=groups)
    assert_close(-delta(sim), np.array([0.45, 0.6]))
    sim = simulation(gradients, afl.Client(epochs=3, batch_size=1), 2.0, groups=groups)
    state, (row,) = sim.run(sim.init(), 1)
    assert sim.client_step(state)[0].steps == 6
    assert row["epsilon"] == pytest.approx(reference(0.5, 2.0, 6), rel=1e-3)


def reference(share, noise, count):
    import dp_accounting as dp

    event = dp.PoissonSampledDpEvent(share, dp.GaussianDpEvent(noise))
    accountant = dp.pld.PLDAccountant(value_discretization_interval=1e-3)
    return accountant.compose(event, count).get_epsilon(1e-5)


@pytest.mark.slow
def test_batched_execution_gives_the_same_noisy_steps():
    gradients, client = (
        np.random.default_rng(0).normal(size=(90, 3)),
        ONE_STEP.replace(batch_size=50),
    )
    ways = afl.Execution(compiled=False), afl.Execution(batched=True, devices=jax.devices()[:1])
    sims = [simulation(gradients, client, 1.0, seed=3, execution=way) for way in ways]
    assert_close(*(sim.run(sim.init(), 3)[0].params for sim in sims))


def test_a_hooks_loss_is_clipped_with_the_tasks():
    client = ONE_STEP.replace(loss=lambda w, state, local: local.batch.loss + 4 * w[1])
    assert_close(-delta(simulation([[3, 0], [0.3, -3.6]], client)), np.array([0.45, 0.6]))


def test_two_branches_of_a_state_share_no_noise():
    def sim(gradient):
        return simulation(np.full((4, 5000), gradient), ONE_STEP, noise=1.0)

    state = sim(0.0).init()
    assert abs(np.corrcoef(delta(sim(0.0), state), delta(sim(1e-3), state))[0, 1]) < 0.08


def looping(gradient, params, local):
    def turn(moved, _):
        return moved + 1, local.gradient(moved)

    return jnp.subtract(*jax.lax.scan(turn, params + 1, length=2)[1])


def mapping(gradient, params, local):
    return jnp.subtract(*jax.vmap(local.gradient, (None, 0))(params, jax.random.split(local.key)))


@pytest.mark.slow
@pytest.mark.parametrize("rule", [looping, mapping])
def test_each_call_of_a_hook_has_noise_of_its_own_and_is_paid_for(rule):
    def finish(params, state, local):
        return local.delta + 0 * local.gradient(params), state

    client = ONE_STEP.replace(steps=5, rule=rule, finish=finish)
    sim = simulation(np.zeros((4, 5000)), client, noise=4.0, seed=0)
    state, (row,) = sim.run(sim.init(), 1)
    assert state.params.std() == pytest.approx(np.sqrt(2 * 5), rel=0.05)
    assert row["epsilon"] == pytest.approx(4.37718, abs=1e-5)  # of 5 * (1 + 2) + 1 = 16


def audited(canary, runs=3000, batch_size=2):
    """The last parameter of each run, and the reported epsilon."""
    client = afl.Client(steps=2, batch_size=batch_size, learning_rate=1)
    sim = simulation([[0.0]] * 3 + [[-canary]], client, noise=1.2)
    first = sim.init()
    leaves, structure = jax.tree.flatten(first)
    (place,) = (i for i, x in enumerate(leaves) if x is first.nodes["clients"].default["secret"])

    def run(secret):
        state = jax.tree.unflatten(structure, [*leaves[:place], secret, *leaves[place + 1 :]])
        last, metrics = sim.scan(plan, state)
        return last.params[0], metrics["epsilon"][-1]

    plan, secrets = sim.plan(2), jax.random.bits(jax.random.key(int(canary)), (runs, 4), jnp.uint32)
    found, epsilons = jax.vmap(run)(secrets)
    return np.asarray(found), float(epsilons[0])


def epsilon_shown(without, with_canary):
    """By the best threshold, with exact bounds on both error rates that hold for all at once."""
    thresholds, count = np.linspace(-2, 8, 41)[:, None], len(without)
    false, true = ((runs > thresholds).sum(axis=1) for runs in (without, with_canary))
    high = np.nan_to_num(stats.beta.isf(1e-5, false + 1, count - false), nan=1)
    low = np.nan_to_num(stats.beta.ppf(1e-5, true, count - true + 1))
    with np.errstate(invalid="ignore"):
        return np.nanmax(np.log([(low - 1e-5) / high, (1 - high - 1e-5) / (1 - low)]))


@pytest.mark.slow
def test_an_audit_stays_below_epsilon_unless_the_clipping_is_broken(monkeypatch):
    (without, epsilon), (with_canary, _) = audited(0.0), audited(1e4)
    assert 0.5 < epsilon_shown(without, with_canary) < epsilon

    def unclipped(gradients, bound):
        return jax.tree.map(lambda rows: rows.sum(axis=0), gradients), 0

    monkeypatch.setattr(optax, "per_example_global_norm_clip", unclipped)
    assert epsilon_shown(without, audited(1e4)[0]) > epsilon
