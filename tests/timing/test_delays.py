"""Staleness that is given directly, and jobs that start from an old version."""

import itertools

import numpy as np
import pytest
from helpers import Quadratics, assert_same_bits

import afl_sim as afl
from afl_sim import timing


@pytest.mark.parametrize("size", [1, 3])
def test_drawn_delays_are_uniform_and_fit_the_fewest_clients(size):
    found = timing.delayed(5 * size, size, 4).statistics(6000 // size)
    np.testing.assert_allclose(np.bincount(found.staleness) / 6000, [0.2] * 5, atol=0.02)
    np.testing.assert_allclose(found.share, 1 / (5 * size), atol=0.025)
    assert found.commit_time.tolist() == list(range(1, 6000 // size + 1))


def test_a_function_gives_its_own_distribution_and_is_checked():
    found = timing.delayed(60, 1, lambda rng: rng.poisson(7)).statistics(4000).staleness[50:]
    np.testing.assert_allclose([found.mean(), found.var()], 7, rtol=0.07)
    for delays, words in ((lambda rng: 1.5, "whole number"), (lambda rng: 9, "needs 10 clients")):
        with pytest.raises(afl.InputError, match=words):
            timing.delayed(5, 1, delays).event(0)


def test_a_traces_staleness_column_is_followed_or_refused(tmp_path):
    def staleness(text):
        (tmp_path / "trace.csv").write_text(text)
        return [event.staleness for event in timing.replay(tmp_path / "trace.csv", 3, 1)]

    assert staleness("Time;Client;Staleness\n1;0;0\n2;1;0\n3;2;1\n4;0;0\n") == [0, 0, 1, 0]
    assert staleness("time,client\n1,0\n2,1\n3,2\n4,0\n") == [0, 1, 2, 3]
    for text, words in (
        ("time,client,staleness\n1,0,1\n", "before version 0"),
        ("time,client,staleness\n1,0,0.5\n", "whole number"),
        ("time,client,staleness,start_version\n1,0,0,0\n2,1,0,0\n", "does not fit"),
    ):
        with pytest.raises(afl.InputError, match=words):
            staleness(text)


def test_jobs_from_held_versions_survive_an_export_with_dropout(tmp_path):
    schedule = timing.custom(timing.Clocks(4, dropout=0.2), timing.policies.ringleader, 1000)
    timing.export(schedule, tmp_path / "trace.csv", 30)
    algorithm = afl.algorithms.ringleader(afl.Client(steps=1))
    sims = [
        Quadratics.random(4).simulation(arrivals, algorithm)
        for arrivals in (schedule, timing.replay(tmp_path / "trace.csv", 4, 1000))
    ]
    assert_same_bits(*(sim.run(sim.init(), 30)[0].params for sim in sims))


def test_a_client_goes_on_only_from_a_version_that_it_still_holds():
    def keeping(server, takes_between):
        for client in range(2):
            server.start(client)
        while True:
            server.take(job := (yield server.wait()))
            server.commit()
            if takes_between:
                server.take((yield server.wait()))
            server.start(job.client, version=0)

    schedule = timing.custom(timing.Clocks(2), lambda server: keeping(server, False), 1)
    assert [event.staleness for event in itertools.islice(schedule, 5)] == [0, 1, 2, 3, 4]
    assert schedule.statistics(50).peak_versions == 2
    with pytest.raises(afl.InputError, match="which it does not hold"):
        timing.custom(timing.Clocks(2), lambda server: keeping(server, True), 1).event(3)
