"""Where steps take the time, a job lasts the sum of a draw for each."""

import numpy as np
import pytest
import scipy.integrate
import scipy.stats
from helpers import small_config

import afl_sim as afl


def slowest_of_20(law):
    return scipy.integrate.quad(lambda time: 1 - law.cdf(time) ** 20, 0, 400)[0]


@pytest.mark.slow
@pytest.mark.parametrize("source", ["latency_per_step", "devices"])
@pytest.mark.parametrize(
    ("one_draw", "law"), [(False, scipy.stats.gamma(10)), (True, scipy.stats.expon(scale=10))]
)
def test_a_sync_round_waits_for_the_slowest_sum(source, one_draw, law, tmp_path):
    config = small_config(tmp_path, num_clients=20, client__steps=10, schedule__mode="sync")
    config.schedule.buffer_size, config.schedule.one_draw_per_job = 20, one_draw
    if source == "devices":  # a step of batch 4 takes one second
        (file := tmp_path / "devices.csv").write_text("computation\n" + f"{1000 / 12}\n" * 20)
        config.schedule.devices = str(file)
    else:
        config.schedule.latency_per_step, config.schedule.rate_sigma = True, 0
    times = afl.build(config).schedule.statistics(1000).commit_time
    assert times[-1] / 1000 == pytest.approx(slowest_of_20(law), rel=0.03)


def users_latency(rng, client, mean):
    return 2 * mean * rng.random()


@pytest.mark.parametrize(
    ("latency", "variance"),
    [
        (afl.timing.latency.constant(), 0),
        (afl.timing.latency.uniform(), 1 / 3),
        (afl.timing.latency.half_normal(), np.pi / 2 - 1),
        (afl.timing.latency.lognormal(0.5), np.expm1(0.25)),
        (afl.timing.latency.pareto(10), 1 / 80),
        (users_latency, 1 / 3),
    ],
)
def test_means_and_variances_add_up_also_where_a_policy_chooses_the_steps(
    latency, variance, tmp_path
):
    def policy(server):
        while True:
            server.start(0, steps=12)
            server.take((yield server.wait()))
            server.commit()

    config = small_config(tmp_path, schedule__latency=latency, schedule__policy=policy)
    config.schedule.latency_per_step, config.schedule.rate_sigma = True, 0
    durations = np.diff(afl.build(config).schedule.statistics(5000).time)
    assert durations.mean() == pytest.approx(12, rel=0.01)
    assert durations.var() == pytest.approx(12 * variance, rel=0.1)
