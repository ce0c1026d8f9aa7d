"""`eval_interval` and `eval_train`."""

import jax
import numpy as np
import pytest
from helpers import Quadratics, assert_close, generated, small_config, write_arrivals

import afl_sim as afl


@pytest.mark.slow
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("settings", [{}, {"schedule__deadline": 0.25}])
def test_each_row_is_of_the_model_of_its_moment(compiled, settings, tmp_path):
    config = small_config(
        tmp_path, eval_interval=0.3, eval_totals=True, eval_train=True, **settings
    )
    config.execution.compiled = compiled
    sim = afl.build(config)
    _, found = sim.run(sim.init(), time=3.3)
    assert [row["time"] for row in found] == [round(0.3 * count, 1) for count in range(12)]
    commits = sim.schedule.statistics(100).commit_time
    assert [row["round"] for row in found] == [(commits <= row["time"]).sum() for row in found]
    for row in found[::4]:
        expected = sim.evaluate(sim.run(sim.init(), time=row["time"])[0])
        assert_close({name: row[name] for name in expected}, expected)
    for limit in ({"time": 3.3}, {"rounds": 4}) if compiled else ():
        found, metrics = sim.run(sim.init(), **limit)[1], sim.scan(sim.plan(**limit))[1]
        assert_close(metrics, {name: np.array([row[name] for row in found]) for name in found[0]})


def test_a_scan_has_the_row_at_a_last_arrival_that_leaves_its_round_open(tmp_path):
    schedule = afl.timing.replay(write_arrivals(tmp_path / "a.csv", [0, 1, 0]), 2, 2)
    algorithm = afl.algorithms.fedavg(afl.Client(steps=1))
    sim = Quadratics.random(2).simulation(schedule, algorithm, eval_interval=1)
    times = [row["time"] for row in sim.run(sim.init(), time=10)[1]]
    assert sim.scan(sim.plan(time=10))[1]["time"].tolist() == times == [0, 1, 2, 3]


@pytest.mark.slow
def test_a_run_that_is_extended_has_each_moment_once(tmp_path):
    def run(folder, *limits):
        config = small_config(tmp_path, eval_interval=0.01, stop__rounds=None)
        for config.stop.time in limits:
            afl.run_experiment(config, tmp_path / folder)
        return (tmp_path / folder / "metrics.jsonl").read_text()

    whole = run("whole", 1.5)
    assert whole.count("\n") == 151
    assert run("cut", 0, 0.01, 0.735, 0.74, 0.75, 1.5) == whole


def test_a_grid_that_is_too_fine_is_refused(tmp_path):
    sim = afl.build(small_config(tmp_path, eval_interval=1e-12))
    with pytest.raises(afl.InputError, match="eval_interval gives over"):
        sim.run(sim.init(), 1)


def test_the_full_loss_and_gradient_are_the_closed_forms():
    problem = Quadratics.random(5)
    algorithm = afl.algorithms.fedavg(afl.Client(steps=2))
    sim = problem.simulation(
        generated("async", 5, 2), algorithm, eval_train=True, eval_batch_size=4
    )
    state, found = sim.run(sim.init(), 3)
    shares, offsets = problem.sizes / problem.sizes.sum(), np.float64(state.params) - problem.c
    expected = {
        "full_loss": shares @ (problem.a * offsets**2).sum(axis=1) / 2,
        "grad_norm_sq": ((shares @ (problem.a * offsets)) ** 2).sum(),
    }
    metrics = jax.jit(sim.scan)(sim.plan(3))[1]
    assert_close({name: found[-1][name] for name in expected}, expected)
    assert_close({name: metrics[name][-1] for name in expected}, expected)


@pytest.mark.slow
def test_rows_before_a_round_neither_use_up_patience_nor_pass_for_training(tmp_path):
    config = small_config(tmp_path, eval_interval=0.05, schedule__mode="sync", stop__patience=2)
    assert afl.run_experiment(config, tmp_path / "run").summary["round"] >= 2
    config.stop.time = 0.1
    afl.run_sweep([config], tmp_path / "sweep")
    assert "1 of 1 made no round" in (tmp_path / "sweep/comparison.md").read_text()
