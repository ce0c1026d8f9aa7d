"""Small promises at the edges of a step, each of which a one-line slip would break unseen."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import generated, small_config, steps, through_checkpoint, write_arrivals

import afl_sim as afl
from afl_sim.aggregators import Aggregator

STILL = afl.Client(steps=3, batch_size=1, learning_rate=0)


def constant_losses(losses, algorithm, schedule=None, **options):
    """Client i's loss is losses[i] plus the model."""
    examples = {"v": np.float32(losses)}
    task = afl.Task(lambda key: 0.0, lambda w, batch, key: w + batch["v"])
    data = afl.Data(examples, examples, np.arange(len(losses)))
    schedule = schedule or generated("sync", len(losses), len(losses))
    return afl.Simulation(task, data, schedule, algorithm, **options)


def test_the_training_loss_is_the_mean_over_steps_and_over_accepted_jobs(tmp_path):
    client = STILL.replace(rule=lambda g, w, local: jnp.where(local.client == 0, jnp.nan, g))
    sim = constant_losses([100, 1, 5], afl.algorithms.fedavg(client), skip_nonfinite=True)
    state, (row,) = sim.run(sim.init(), 1)
    assert row["train_loss"] == 3
    assert through_checkpoint(sim, state, tmp_path).skipped_updates == 1


def test_a_skipped_round_keeps_the_model(tmp_path):
    def commit(count, params, key):
        return jnp.where(count == 1, jnp.nan, params + 1), count + 1

    rule = Aggregator(lambda params, population: 0, lambda s, m, u, a: (s, m), commit)
    sim = constant_losses([1], afl.Algorithm(STILL, rule), skip_nonfinite=True)
    state = through_checkpoint(sim, steps(sim, sim.init(), 3), tmp_path)
    assert (state.params, state.skipped_rounds) == (2, 1)


def test_each_step_arrival_and_round_has_a_key_of_its_own():
    def noted(rows, key):
        return jnp.roll(rows, 1).at[0].set(jax.random.uniform(key))

    rule = Aggregator(
        lambda params, population: jnp.zeros(6),
        lambda rows, memory, update, arrival: (noted(rows, arrival.key), memory),
        lambda rows, params, key: (params, noted(rows, key)),
    )
    client = STILL.replace(
        init_state=lambda params: jnp.zeros(9), update_state=lambda w, rows, at: noted(rows, at.key)
    )
    sim = constant_losses([1], afl.Algorithm(client, rule))
    state = steps(sim, sim.init(), 3)
    assert len({0, *state.aggregator.tolist(), *state.client_state(0).tolist()}) == 16


def test_an_arrival_at_the_time_limit_is_taken(tmp_path):
    schedule = afl.timing.replay(write_arrivals(tmp_path / "a.csv", [0, 1, 0, 1]), 2, 1)
    sim = constant_losses([1, 2], afl.algorithms.fedavg(STILL), schedule)
    assert sim.run(sim.init(), time=3)[0].arrivals == 3


def test_an_update_at_the_staleness_limit_is_taken():
    schedule = afl.timing.asynchronous(afl.timing.Clocks(9), 1, max_staleness=2)
    assert max(event.staleness for event in itertools.islice(schedule, 200)) == 2


@pytest.mark.parametrize("other", ["1,0 2.5,1 3,0", "1,0 2,1 3,1"])
def test_a_state_must_have_the_schedules_times_and_versions(other, tmp_path):
    def simulation(name, lines, reply):
        (tmp_path / name).write_text("time,client\n" + lines.replace(" ", "\n"))
        schedule = afl.timing.replay(tmp_path / name, 2, 1, reply=reply)
        return constant_losses([1, 2], afl.algorithms.fedavg(STILL), schedule)

    first = simulation("a.csv", "1,0 2,1 3,0", "before")
    second = simulation("b.csv", other, "before" if "2.5" in other else "after")
    with pytest.raises(afl.InputError, match="not this schedule's"):
        second.step(steps(first, first.init(), 2))


def test_skipping_cannot_be_turned_off_in_a_resume(tmp_path):
    afl.run_experiment(small_config(tmp_path, skip_nonfinite=True), tmp_path / "run")
    with pytest.raises(afl.InputError, match="skip_nonfinite was True"):
        afl.run_experiment(small_config(tmp_path), tmp_path / "run")
