import hashlib
import itertools
import math

import numpy as np
import pytest
from helpers import Quadratics, assert_same_bits, generated, rows, small_config, steps, summary
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import afl_sim as afl
from afl_sim import timing
from afl_sim.experiment.checkpointing import packing
from afl_sim.timing import Clocks, asynchronous, availability, latency, synchronous


def first(schedule, count):
    return list(itertools.islice(schedule, count))


def trace(schedule, count):
    return [(e.time, e.client, e.start_version) for e in first(schedule, count)]


def steady(*means, **options):
    return Clocks(len(means), mean_latencies=means, latency=latency.constant(), **options)


def harmonic(count):
    return sum(1 / k for k in range(1, count + 1))


@pytest.mark.parametrize(("clients", "size"), [(7, 3), (3, 5), (10, 1)])
def test_staleness_plus_age_is_clients_times_rounds(clients, size):
    held, delivered, rounds = [0] * clients, 0, 0
    for event in first(generated("async", clients, size), 200):
        held[event.client] = rounds
        delivered, rounds = delivered + event.staleness, rounds + event.committed
        assert delivered + sum(rounds - version for version in held) == clients * rounds


@pytest.mark.parametrize(
    ("options", "mean"), [({}, 20 / 4), ({"reply": "after"}, 19 / 4), ({"concurrency": 8}, 8 / 4)]
)
def test_mean_staleness(options, mean):
    result = asynchronous(Clocks(20), 4, **options).statistics(5000)
    assert result.staleness.mean() == pytest.approx(mean, rel=0.01)


def test_a_clients_share_and_staleness_follow_its_rate():
    shares = np.array([1, 2, 4, 8]) / 15
    result = generated("async", 4, 2, mean_latencies=1 / shares).statistics(30_000)
    np.testing.assert_allclose(result.share, shares, rtol=0.05)
    means = [result.staleness[result.client == client].mean() for client in range(4)]
    np.testing.assert_allclose(means, 1 / (2 * shares), rtol=0.05)


def test_versions_held_at_equal_rates():
    result = generated("async", 100, 10, rate_sigma=0).statistics(4000)
    # After a round, the server's new version is one more than those that clients hold.
    assert result.live_versions[9::10][200:].mean() - 1 == pytest.approx(
        10 * harmonic(10), rel=0.03
    )


@pytest.mark.parametrize("extra", [0, 3])
def test_a_sync_round_lasts_as_long_as_its_slowest_counted_job(extra):
    clocks = Clocks(12, mean_latencies=[0.5] * 12)
    result = synchronous(clocks, 5, over_selection=extra).statistics(4000)
    expected = 0.5 * (harmonic(5 + extra) - harmonic(extra))
    assert result.time[-1] / 4000 == pytest.approx(expected, rel=0.03)
    assert result.discarded == extra * 3999
    assert all(len(set(sample)) == 5 for sample in result.client.reshape(-1, 5))
    np.testing.assert_allclose(result.share, 1 / 12, rtol=0.08)
    assert (result.staleness.max(), result.peak_versions) == (0, 1)


def test_weighted_sampling_is_without_replacement():
    result = synchronous(Clocks(4), 2, weights=[1, 2, 7, 0]).statistics(10_000)
    p = np.array([0.1, 0.2, 0.7, 0])
    included = [p[i] + sum(p[j] * p[i] / (1 - p[j]) for j in range(4) if j != i) for i in range(4)]
    np.testing.assert_allclose(2 * result.share, included, atol=0.015)


def test_rates_are_lognormal():
    assert (
        stats.kstest(-np.log(Clocks(5000, rate_sigma=0.7).means()), stats.norm(0, 0.7).cdf)[1]
        > 0.01
    )


@pytest.mark.parametrize(
    ("model", "law"),
    [
        (latency.exponential(), stats.expon(scale=3)),
        (latency.uniform(0.5), stats.uniform(1.5, 3)),
        (latency.half_normal(), stats.halfnorm(scale=3 * math.sqrt(math.pi / 2))),
        (latency.lognormal(0.8), stats.lognorm(0.8, scale=3 * math.exp(-0.32))),
        (latency.pareto(3), stats.pareto(3, scale=2)),
        (lambda rng, client, mean: rng.gamma(2, mean / 2), stats.gamma(2, scale=1.5)),
    ],
)
def test_latencies_follow_their_law(model, law):
    times = generated("async", 1, 1, mean_latencies=[3], latency=model).statistics(5000).time
    assert law.mean() == pytest.approx(3)
    assert stats.kstest(np.diff(times, prepend=0), law.cdf).pvalue > 0.01


@pytest.mark.parametrize("duration", [0, -1, math.nan, math.inf])
def test_a_latency_that_would_stop_time_is_refused(duration):
    with pytest.raises(afl.InputError, match="latency must be finite and above 0"):
        generated("async", 2, 1, latency=lambda *_: duration).event(0)


def test_ties_go_by_client_id_and_the_reply_can_follow_the_update():
    before = [(1, 0, 0), (1, 1, 0), (1, 2, 0), (2, 0, 0), (2, 1, 0), (2, 2, 1)]
    assert trace(asynchronous(steady(1, 1, 1), 2), 6) == before
    after = [*before[:4], (2, 1, 1), (2, 2, 1)]
    assert trace(asynchronous(steady(1, 1, 1), 2, reply="after"), 6) == after
    assert [e.client for e in first(synchronous(steady(1, 1, 1), 3), 6)] == [0, 1, 2, 0, 1, 2]


def test_a_stale_update_is_discarded_and_its_client_starts_again():
    schedule = asynchronous(steady(1, 2.5), 1, reply="after", max_staleness=1)
    events = first(schedule, 6)
    assert [(e.time, e.client, e.discarded) for e in events] == [
        (1, 0, 0),
        (2, 0, 0),
        (3, 0, 1),  # client 1 came at 2.5, two versions late
        (4, 0, 0),
        (5, 0, 0),
        (6, 0, 1),
    ]


@pytest.mark.parametrize("mode", ["async", "sync"])
def test_dropout_loses_its_share_of_jobs(mode):
    result = generated(mode, 5, 5, dropout=0.25).statistics(3000)
    assert result.discarded / (result.discarded + 15_000) == pytest.approx(0.25, abs=0.01)


@pytest.mark.parametrize("reply", ["before", "after"])
@pytest.mark.parametrize("clocks", [Clocks(3), Clocks(2000), steady(*[1, 2] * 200)])
def test_a_cap_that_holds_nobody_back_changes_nothing(clocks, reply):
    capped = asynchronous(clocks, 7, reply=reply, concurrency=clocks.num_clients)
    assert first(asynchronous(clocks, 7, reply=reply), 5000) == first(capped, 5000)


def test_a_cap_keeps_that_many_clients_busy():
    result = asynchronous(steady(*[2] * 10), 1, concurrency=3).statistics(3000)
    assert result.time[-1] == 2000
    np.testing.assert_allclose(result.share, 0.1, atol=0.02)


def test_windows_delay_starts_and_deliveries():
    spans = [[(0, 3), (10, 13), (11, 12)], [(5, 7.5)], []]
    schedule = asynchronous(steady(2, 2, 2, availability=availability.windows(spans)), 1)
    # Client 0's second job ends at 4, offline. Client 1's second is never delivered.
    assert trace(schedule, 9) == [(2, 0, 0), (7, 1, 1), (10, 0, 0), (12, 0, 2)]


def test_a_sync_round_waits_for_enough_clients_to_be_online():
    clocks = steady(1, 1, availability=availability.windows([[(0, 99)], [(5, 7.5)]]))
    assert trace(synchronous(clocks, 2), 9) == [
        (1, 0, 0),
        (6, 1, 0),
        (7, 0, 1),
        (7, 1, 1),
        (8, 0, 2),
    ]


@pytest.mark.slow
@pytest.mark.parametrize("model", [availability.on_off, availability.day_night])
def test_clients_are_online_for_their_fraction(model):
    clocks = steady(*[0.02] * 10, availability=model(period=2, online_fraction=0.3))
    result = asynchronous(clocks, 1).statistics(10**6, time=300)
    assert len(result.time) * 0.02 / (10 * 300) == pytest.approx(0.3, abs=0.025)
    gaps = np.concatenate([np.diff(result.time[result.client == c]) for c in range(10)])
    assert gaps[gaps > 0.021].mean() == pytest.approx(1.4, rel=0.08)


def test_latency_can_follow_work_and_labels(tmp_path):
    config = small_config(tmp_path, schedule__latency="constant", schedule__rate_sigma=0)
    config.client.epochs, config.schedule.latency_per_step = 2, True

    def durations(sim):
        result = sim.schedule.statistics(200)
        return np.array([result.time[result.client == client][0] for client in range(6)])

    sim = afl.build(config)
    np.testing.assert_array_equal(durations(sim), 2 * np.ceil(sim.data.sizes / 4))
    config = small_config(tmp_path, schedule__latency="constant", schedule__latency_by_label=True)
    sim = afl.build(config)
    labels = np.array([sim.data.train["y"][sim.data.examples(c)].mean() for c in range(6)])
    assert (np.diff(labels[np.argsort(durations(sim))]) >= 0).all()


def test_sampling_by_size(tmp_path):
    config = small_config(tmp_path, schedule__mode="sync", schedule__sample_size=1)
    config.schedule.sampling = "size"
    sim = afl.build(config)
    np.testing.assert_allclose(sim.schedule.statistics(9000).share, sim.data.sizes / 120, atol=0.02)


def test_runs_without_arrivals_end_cleanly(tmp_path):
    late = small_config(tmp_path, schedule__mean_latencies=[100] * 6, stop__time=50, plots=True)
    late.schedule.latency = "constant"
    absent = small_config(tmp_path, schedule__availability=availability.windows([[]] * 6))
    for name, config, reason in (("a", late, "stop.time"), ("b", absent, "offline for good")):
        assert afl.run_experiment(config, tmp_path / name).summary["status"] == "finished"
        assert reason in summary(tmp_path / name)["reason"]
        (row,) = rows(tmp_path / name)
        assert (row["round"], row["test_loss"]) == (0, pytest.approx(np.log(3)))


def test_an_event_is_the_same_however_it_is_reached():
    calls = itertools.count()

    def interrupted_once(rng, client, mean):
        if next(calls) == 50:
            raise KeyboardInterrupt
        return rng.exponential(mean)

    expected = first(generated("async", 5, 2), 6001)
    schedule = generated("async", 5, 2, latency=interrupted_once)
    with pytest.raises(KeyboardInterrupt):
        schedule.event(100)
    for index in (100, 6000, 5999, 3, 4200):
        assert schedule.event(index) == expected[index]


@st.composite
def schedules(draw):
    """Makers of a schedule for 6 clients, with any mix of options."""
    spans = [[(c, c + 3), (9, 12 + 9 * c)] for c in range(6)]
    models = [None, availability.on_off(3, 0.4), availability.day_night(5, 0.1)]
    clocks = Clocks(
        6,
        seed=draw(st.integers(0, 99)),
        rate_sigma=draw(st.sampled_from([0, 1, 2])),
        latency=getattr(latency, draw(st.sampled_from(latency.__all__)))(),
        availability=draw(st.sampled_from([*models, availability.windows(spans)])),
        dropout=draw(st.sampled_from([0, 0.3, 0.9])),
    )
    if draw(st.booleans()):
        size, weights = draw(st.integers(1, 5)), draw(st.sampled_from([None, [1, 5, 0, 2, 2, 9]]))
        options = {"weights": weights, "over_selection": draw(st.integers(0, 5 - size))}
        return "sync", lambda: synchronous(clocks, size, **options)
    size = draw(st.integers(1, 8))
    options = {
        "concurrency": draw(st.none() | st.integers(1, 6)),
        "reply": draw(st.sampled_from(["before", "after"])),
        "max_staleness": draw(st.none() | st.integers(0, 3)),
    }
    return "async", lambda: asynchronous(clocks, size, **options)


@settings(max_examples=200)
@given(schedules())
def test_any_schedule_extends_and_starts_jobs_from_live_versions(drawn):
    _, make = drawn
    schedule = make()
    events = first(schedule, 80)
    assert first(make(), 30) == events[:30]
    lookup, live, version, time = schedule.initial_lookup(), {0}, 0, 0
    for index, event in enumerate(events):
        assert event.start_version == lookup[event.client] == version - event.staleness
        assert event.time >= time
        assert event.committed == ((index + 1) % schedule.buffer_size == 0)
        for changes, commits in ((event.before, event.committed), (event.after, False)):
            for client, start in changes:
                assert start in (-1, version)
                lookup[client] = start
            version += commits
        assert event.start_version in live
        live, time = set(lookup) - {-1} | {version}, event.time


@settings(max_examples=15)
@given(schedules(), st.integers(0, 30))
def test_any_schedule_resumes_and_replays_exactly(tmp_path_factory, drawn, cut):
    (mode, make), problem = drawn, Quadratics.random(6)
    algorithm = afl.algorithms.scaffold(afl.Client(steps=2, batch_size=2))
    on_host = afl.Execution(compiled=False)  # for the bits of `step`
    sim = problem.simulation(make(), algorithm, execution=on_host)
    whole, expected = sim.run(sim.init(), 10)
    live = sim.schedule.statistics(10).live_versions[
        sim.schedule.buffer_size - 1 :: sim.schedule.buffer_size
    ]
    assert [row["live_versions"] for row in expected] == live.tolist()
    state = steps(sim, sim.init(), min(cut, whole.arrivals))
    state, _ = packing.unpack(*packing.pack(state, None), sim.init())
    resumed, later = sim.run(state, 10 - state.version)
    assert later == expected[state.version :]
    assert_same_bits(resumed.params, whole.params)
    if whole.arrivals:
        timing.export(make(), path := tmp_path_factory.mktemp("trace") / "jobs.csv", 10)
        replay = timing.replay(path, 6, sim.schedule.buffer_size, mode=mode)
        again = problem.simulation(replay, algorithm, execution=on_host)
        assert again.run(again.init(), 99)[1] == expected


@pytest.mark.slow
@settings(max_examples=150)
@given(schedules())
def test_any_schedule_exports_to_the_same_arrivals(tmp_path_factory, drawn):
    mode, make = drawn
    schedule, path = make(), tmp_path_factory.mktemp("trace") / "jobs.csv"
    if expected := first(schedule, 12 * schedule.buffer_size):
        timing.export(schedule, path, 12)
        replay = timing.replay(path, 6, schedule.buffer_size, mode=mode)
        assert [event[:7] for event in replay] == [event[:7] for event in expected]
        live = [s.statistics(12).live_versions.tolist() for s in (replay, schedule)]
        assert live[0] == live[1]


def test_both_modes_give_the_schedules_of_the_first_release():
    """Whole latencies and windows make many ties. The digest was taken with 0.2.0."""

    def digest(seed):
        rng, timing = np.random.default_rng(seed), afl.timing
        count, ties = int(rng.integers(2, 12)), rng.random() < 0.6
        edges = np.sort(rng.integers(0, 150, (count, 30)), axis=1).reshape(count, 15, 2).tolist()

        def pick(*options):
            return options[rng.integers(len(options))]

        online, windows = timing.availability, timing.availability.windows(edges)
        clocks = timing.Clocks(
            count,
            mean_latencies=rng.integers(1, 5, count) if ties else None,
            latency=timing.latency.constant() if ties else timing.latency.exponential(),
            availability=pick(None, online.on_off(5), online.day_night(6), windows, windows),
            dropout=pick(0, 0.3),
            seed=seed,
        )
        size = int(rng.integers(1, count + 1))
        if rng.random() < 0.5:
            cap, reply = pick(None, int(rng.integers(1, count + 1))), pick("before", "after")
            made = timing.asynchronous(
                clocks, size, concurrency=cap, reply=reply, max_staleness=pick(None, 1)
            )
        else:
            weights, more = (
                pick(None, rng.integers(1, 5, count)),
                int(rng.integers(count - size + 1)),
            )
            made = timing.synchronous(clocks, size, weights=weights, over_selection=more)
        events = itertools.islice(made, 150)
        return [(round(e.time, 6), *e[1:7], list(e.before), list(e.after)) for e in events]

    assert (
        hashlib.sha256(repr(list(map(digest, range(200)))).encode()).hexdigest()[:16]
        == "7f6bb655316bd1d1"
    )
