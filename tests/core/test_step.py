import dataclasses
import gc
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from helpers import (
    Quadratics,
    assert_same_bits,
    generated,
    small_config,
    steps,
    write_arrivals,
)

import afl_sim as afl
from afl_sim.experiment.checkpointing import packing

CLIENT = afl.Client(steps=2, batch_size=2, learning_rate=0.1, weight_decay=0.01)


def plain(clients=4, size=3, **options):
    schedule = generated("async", clients, size)
    return Quadratics.random(clients).simulation(schedule, afl.algorithms.plain(CLIENT), **options)


def test_the_worked_example(tmp_path):
    schedule = afl.timing.replay(write_arrivals(tmp_path / "a.csv", [2, 1, 0, 0]), 3, 2)
    sim = Quadratics.random(3).simulation(schedule, afl.algorithms.plain(CLIENT))
    state, events = sim.init(), []
    for _ in range(4):
        state, event = sim.step(state)
        events.append(event)
    assert [event.start_version for event in events] == [0, 0, 0, 1]
    assert [event.staleness for event in events] == [0, 0, 1, 0]
    assert [event.committed for event in events] == [False, True, False, True]
    assert state.asm.lookup.tolist() == [1, 0, 0]
    assert list(state.asm.history) == [0, 1, 2]
    with pytest.raises(IndexError, match="file has ended"):
        sim.step(state)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("mode", ["async", "sync"])
@pytest.mark.parametrize("name", ["plain", "area", "mifa"])
def test_the_asm_agrees_with_clients_that_keep_copies(name, mode, seed):
    rng = np.random.default_rng(seed)
    clients = int(rng.integers(1, 9))
    size = int(rng.integers(1, clients + 1 if mode == "sync" else 2 * clients + 2))
    problem, schedule = Quadratics.random(clients, seed), generated(mode, clients, size, seed=seed)
    sim = problem.simulation(schedule, getattr(afl.algorithms, name)(CLIENT))
    state, events = sim.init(), []
    versions = [state.params]
    for _ in range(12 * size):
        state, event = sim.step(state)
        events.append(event)
        versions += [state.params] * event.committed
        assert set(state.asm.history) == set(state.asm.lookup) - {-1} | {state.version}
        assert all(params is versions[v] for v, params in state.asm.history.items())
    arrivals = [event.client for event in events]
    expected, staleness = reference.simulate(problem, name, mode, size, arrivals, 2, 0.1, 0.01)
    np.testing.assert_allclose(versions[1:], expected, rtol=1e-4, atol=1e-5)
    assert [event.staleness for event in events] == staleness


def test_a_kept_state_branches_and_run_counts_from_it():
    sim = plain()
    kept = steps(sim, sim.init(), 7)
    before = np.array(kept.params), kept.asm.lookup.tolist()
    later, rows = sim.run(kept, rounds=3)
    assert (later.version, later.arrivals) == (5, 15)
    assert [row["round"] for row in rows] == [3, 4, 5]
    assert_same_bits(later.params, steps(sim, kept, 8).params)
    assert_same_bits((kept.params, kept.asm.lookup.tolist()), before)
    with pytest.raises(dataclasses.FrozenInstanceError):
        kept.time = 0


@pytest.mark.slow
@pytest.mark.parametrize("size", [1, 7, 35])
@pytest.mark.parametrize("name", ["fedadam", "mifa", "scaffold"])
def test_leaving_out_states_changes_none_of_the_others(name, size):
    algorithm = getattr(afl.algorithms, name)(CLIENT)
    sim = Quadratics.random(9).simulation(
        generated("async", 9, size), algorithm, execution=afl.Execution(compiled=False)
    )
    states, end = [sim.init()], 4 * size + size // 2
    for _ in range(end):
        states.append(sim.step(states[-1])[0])
    every, some = (
        [state for state, _ in sim.stream(states[2], time=states[-1].time, every_arrival=flag)]
        for flag in (True, False)
    )
    assert [state.arrivals for state in every] == list(range(3, end + 1))
    assert {3 * size, 4 * size, end} <= {state.arrivals for state in some}
    assert len(some) < len(every) or size == 1
    for state in every + some:
        (arrays, record), expected = (
            packing.pack(s, None) for s in (state, states[state.arrivals])
        )
        assert_same_bits(arrays, expected[0])
        assert record == expected[1]


@pytest.mark.parametrize("batched", [False, True])
def test_divergence_is_found_where_it_happens_however_far_the_work_is_ahead(batched, tmp_path):
    problem, added = Quadratics.random(6), []
    problem.a[5] = 1e30
    arrivals = [0, 1, 2, 3, 4] * 2 + [5] + [0, 1, 2, 3, 4] * 20
    schedule = afl.timing.replay(write_arrivals(tmp_path / "a.csv", arrivals), 6, 4)
    rule = afl.aggregators.mean(divisor="buffer")

    def add(state, memory, update, arrival):
        jax.debug.callback(added.append, update.delta)
        return rule.add(state, memory, update, arrival)

    algorithm = afl.Algorithm(CLIENT, rule.replace(add=add))
    execution = afl.Execution(parallel_clients=2, batched=batched)
    sim, rows = problem.simulation(schedule, algorithm, execution=execution), []
    with pytest.raises(afl.DivergenceError, match="client 5 in round 3"):
        sim.run(sim.init(), 25, callback=rows.append)
    assert [row["round"] for row in rows] == [1, 2]
    jax.effects_barrier()
    assert len(added) >= 10 and np.isfinite(added).all()


@pytest.mark.parametrize("name", ["plain", "scaffold"])
def test_a_run_on_one_thread_goes_on_from_the_middle_of_a_round(name, tmp_path):
    """A round's end, or a client with memory that comes again, cuts a group of arrivals short."""
    execution = {"execution__parallel_clients": 1, "execution__compiled": False}
    sim = afl.build(
        small_config(tmp_path, algorithm__name=name, schedule__buffer_size=5, **execution)
    )
    *_, (last, _) = sim.stream(steps(sim, sim.init(), 3), 6, every_arrival=False)
    assert_same_bits(last.params, steps(sim, sim.init(), 30).params)


@pytest.mark.slow
def test_a_step_can_be_debugged_without_jit():
    rule, seen = afl.aggregators.mean(divisor="clients"), []

    def add(state, memory, update, arrival):
        seen.append(int(arrival.client))
        return rule.add(state, memory, update, arrival)

    sim = plain()
    algorithm = sim.algorithm.replace(aggregator=rule.replace(add=add))
    debugged = afl.Simulation(sim.task, sim.data, sim.schedule, algorithm)
    with jax.disable_jit():
        found = steps(debugged, debugged.init(), 4)
    assert seen == [event.client for event in itertools.islice(sim.schedule, 4)]
    np.testing.assert_allclose(found.params, steps(sim, sim.init(), 4).params, rtol=1e-5)


def test_64_bit_mode_takes_numpy_integers():
    client = CLIENT.replace(steps=np.int64(2))
    with jax.enable_x64():
        sim = Quadratics.random(4).simulation(
            generated("async", 4, 3), afl.algorithms.plain(client)
        )
        found = np.array(steps(sim, sim.init(), 6).params)
    assert found.dtype == np.float64
    np.testing.assert_allclose(found, steps(sim := plain(), sim.init(), 6).params, rtol=1e-5)


@pytest.mark.parametrize(("own", "edited"), [("float32", "float16"), ("bfloat16", "float32")])
def test_edited_statistics_are_averaged_in_at_least_32_bits(own, edited):
    examples = {"c": np.ones(3, np.float32)}
    task = afl.Task(
        lambda key: (jnp.zeros(()), jnp.zeros((), own)),
        lambda x, stats, batch, key: ((x - batch["c"]) ** 2, stats),
        has_stats=True,
    )
    data = afl.Data(examples, examples, np.arange(3))
    sim = afl.Simulation(task, data, generated("sync", 3, 3), afl.algorithms.plain(CLIENT))
    state = sim.init()
    for value in (0, 0, 1):
        update, _ = sim.client_step(state)
        state = sim.server_step(state, update.replace(stats=jnp.array(value, edited)))
    assert (state.stats.dtype, state.stats) == ("float32", jnp.float32(1 / 3))


def test_an_update_can_be_edited_but_not_given_to_another_step():
    sim = plain(size=1)
    state = sim.init()
    update, _ = sim.client_step(state)
    later = sim.server_step(state, update.replace(delta=np.float32([4, 8, 12])))
    assert later.params.tolist() == [1, 2, 3]
    with pytest.raises(afl.InputError, match="is arrival 0, but the state awaits 1"):
        sim.server_step(later, update)
    with pytest.raises(afl.DivergenceError):
        sim.server_step(state, update.replace(delta=np.float32([0, np.inf, 0])))


def test_init_takes_parameters_of_the_right_shape():
    sim = plain()
    assert sim.init(np.float32([1, 2, 3])).asm.history[0].tolist() == [1, 2, 3]
    with pytest.raises(afl.InputError, match="changes params"):
        sim.init(np.zeros(4, np.float32))


def test_rows_describe_their_round_and_the_last_is_always_there():
    sim = plain(eval_every=4)
    events = list(itertools.islice(sim.schedule, 32))
    seen = []
    state, rows = sim.run(sim.init(), time=events[-1].time, callback=seen.append)
    assert state.arrivals == 32
    assert seen == rows
    assert [row["round"] for row in rows] == [4, 8, 10]
    at_round, losses = steps(sim, sim.init(), 27), []
    for _ in range(3):
        losses.append(float(sim.client_step(at_round)[0].loss))
        at_round, _ = sim.step(at_round)
    staleness = [event.staleness for event in events[27:30]]
    assert rows[-1] == {
        "round": 10,
        "arrivals": 30,
        "time": events[29].time,
        "test_loss": sim.evaluate(at_round)["test_loss"],
        "train_loss": pytest.approx(np.mean(losses)),
        "staleness_mean": pytest.approx(np.mean(staleness)),
        "staleness_max": max(staleness),
        "live_versions": len(at_round.asm.history),
    }


def test_a_run_stops_at_the_first_round_that_reaches_the_accuracy(tmp_path):
    sim = afl.build(small_config(tmp_path, client__learning_rate=0.005))
    _, rows = sim.run(sim.init(), rounds=20)
    target = max(row["test_accuracy"] for row in rows)
    first = next(row["round"] for row in rows if row["test_accuracy"] == target)
    state, some = sim.run(sim.init(), rounds=40, accuracy=target)
    assert (state.arrivals, some) == (5 * first, rows[:first])


@pytest.mark.slow
def test_memory_stays_flat_with_one_very_slow_client(quick_collections):
    schedule = generated("async", 20, 1, mean_latencies=[1000] + [1] * 19)
    algorithm = afl.algorithms.area(CLIENT)
    sim = Quadratics.random(20).simulation(schedule, algorithm, eval_every=100)
    compiled, arrays = [], []

    def listen(name, seconds, **details):
        compiled.append(name)

    for state, _ in sim.stream(sim.init(), 5000):
        assert len(state.asm.history) <= 21
        if state.arrivals == 500:
            jax.monitoring.register_event_duration_secs_listener(listen)
        if state.arrivals in (1000, 4900):
            gc.collect()
            arrays.append(len(jax.live_arrays()))
    jax.monitoring.unregister_event_duration_listener(listen)
    assert not compiled
    assert arrays[1] < arrays[0] + 400  # the look-ahead's share varies; a leak would add 3,900
