"""Deadlines, limits on clients, bytes, bandwidths and devices."""

import itertools

import numpy as np
import pandas as pd
import pytest
from helpers import refused, small_config, small_flags, succeeds

import afl_sim as afl
from afl_sim import sweep
from afl_sim.aggregators.transforms import chain, clip, gaussian_noise, quantize, top_k
from afl_sim.experiment import diagrams
from afl_sim.simulation.inspection import Facts
from afl_sim.timing import devices

CONSTANT = afl.timing.latency.constant()


def clocks(*means, **options):
    return afl.timing.Clocks(len(means), mean_latencies=means, latency=CONSTANT, **options)


def rounds(schedule, count):
    """Each round's time and clients."""
    found, clients = [], []
    for event in schedule:
        clients.append(event.client)
        if event.committed:
            found, clients = [*found, (event.commit_time, clients)], []
        if len(found) == count:
            break
    return found


def test_a_sync_deadline_cancels_late_jobs_and_takes_one_that_is_just_in_time():
    schedule = afl.timing.synchronous(clocks(1, 2.5, 7), 3, deadline=2.5)
    assert rounds(schedule, 2) == [(2.5, [0, 1]), (5, [0, 1])]
    assert schedule.statistics(3).discarded == 2


def test_a_sync_round_with_a_deadline_closes_when_nothing_runs():
    windows = afl.timing.availability.windows([[(3, 99)], [(3, 99)], [(50, 99)]])
    schedule = afl.timing.synchronous(clocks(1, 2, 1, availability=windows), 3, deadline=2.5)
    assert rounds(schedule, 2) == [(5, [0, 1]), (7, [0, 1])]


def test_an_async_deadline_lets_jobs_go_on_and_passes_over_empty_rounds():
    schedule = afl.timing.asynchronous(clocks(5, 5.5, 11.25), 3, deadline=2)
    assert rounds(schedule, 4) == [(6, [0, 1]), (10, [0]), (12, [1, 2]), (16, [0])]
    assert rounds(afl.timing.asynchronous(clocks(1, 3.5), 2, deadline=1.75), 3) == [
        (1.75, [0]),
        (3, [0, 0]),
        (4, [1, 0]),
    ]


@pytest.mark.parametrize("make", [afl.timing.asynchronous, afl.timing.synchronous])
def test_a_distant_deadline_changes_nothing(make):
    population = afl.timing.Clocks(20, dropout=0.2)
    first, second = (itertools.islice(make(population, 4, deadline=d), 300) for d in (None, 1e9))
    assert list(first) == list(second)


def test_a_deadline_that_no_job_meets_is_named():
    with pytest.raises(afl.InputError, match="deadline too short"):
        afl.timing.synchronous(clocks(2, 3), 2, deadline=1).event(0)


@pytest.mark.parametrize("make", [afl.timing.asynchronous, afl.timing.synchronous])
def test_limits_hold_and_the_schedule_ends_with_their_names(make):
    schedule = make(afl.timing.Clocks(30, dropout=0.1), 4, max_jobs=6, min_separation=3)
    events = list(schedule)
    assert 150 < len(events) <= 180 and "max_jobs=6 and min_separation=3" in schedule.ending
    rounds = [[e.start_version + e.staleness for e in events if e.client == i] for i in range(30)]
    assert max(map(len, rounds)) == 6 and min(np.diff(r).min(initial=9) for r in rounds) == 3


# The model has 4 * 3 + 3 values.
@pytest.mark.parametrize(
    ("settings", "up", "down"),
    [
        ({}, 60, 60),
        ({"transform": top_k(0.2)}, 3 * 8, 60),
        ({"transform": quantize(4)}, 8 + 8, 60),
        ({"transform": chain(top_k(0.4), clip(1), quantize(4))}, 6 * 4.5 + 8, 60),
        ({"transform": chain(top_k(0.4), gaussian_noise(1))}, 60, 60),
        ({"transform": top_k(0.2), "error_feedback": True}, 24, 60),
        ({"transform": lambda delta, arrival: delta, "upload_bytes": 7}, 7, 60),
        ({"name": "qafel", "client_bits": 8}, 15 + 8, 60),
        ({"name": "scaffold"}, 60, 120),
    ],
)
def test_bytes_are_counted_and_take_time(settings, up, down, tmp_path, caplog):
    config = small_config(tmp_path, **{f"algorithm__{k}": v for k, v in settings.items()})
    section = config.schedule
    section.mode, section.over_selection = "sync", 1
    section.latency, section.rate_sigma = "constant", 0
    section.upload, section.download = 10, [20] * 6
    sim = afl.build(config)
    assert Facts(sim).job_bytes == (up, down) and not caplog.records
    assert sim.schedule.event(0).time == pytest.approx(1 + up / 10 + down / 20)
    if len(settings) == 0:
        _, rows = sim.run(sim.init(), 2)
        assert [(r["bytes_up"], r["bytes_down"]) for r in rows] == [(300, 360), (600, 720)]


def test_layers_that_stay_are_not_counted(tmp_path):
    config = small_config(tmp_path, model__name="mlp", algorithm__name="fedper", count_bytes=True)
    assert Facts(afl.build(config)).job_bytes == (4 * (5 * 200 + 201 * 200),) * 2


def test_a_sweep_compares_by_bytes(tmp_path):
    flags = [*small_flags(tmp_path), f"--workdir={tmp_path}/s", "--against=bytes", "--target=0.01"]
    assert "count_bytes" in refused(*flags, module=sweep) and not (tmp_path / "s").exists()
    succeeds(*flags, "--config.count_bytes", module=sweep)
    # By the first round, five updates have come, and six jobs and five more have been started.
    assert pd.read_csv(tmp_path / "s/comparison.csv").bytes_to_target[0] == 60 * 16


def test_devices_set_the_time_of_a_job(tmp_path):
    lines = [f"{100 * (i + 1)};{10 * (i + 1)}" for i in range(6)]
    (path := tmp_path / "d.csv").write_text(
        "\n".join(["Phones", "Computation;Communication", *lines])
    )
    config = small_config(tmp_path, schedule__devices=path, schedule__latency="constant")
    firsts = {
        e.client: e.time for e in itertools.islice(afl.build(config).schedule, 50) if not e.job
    }
    assert firsts == pytest.approx({i: 3 * 4 * 3 * (i + 1) / 10 + 12 / (i + 1) for i in range(6)})


def test_clients_draw_spare_devices_with_the_seed_unless_they_have_names(tmp_path):
    ids = [f"p{i}" for i in range(40)]
    table = pd.DataFrame({"device": ids, "computation": range(1, 41), "upload": 1})
    table.to_csv(speeds := tmp_path / "speeds.csv", index=False)
    table = pd.DataFrame({"device": ids, "start": range(1, 41), "end": 99})[::-1]
    table.to_csv(windows := tmp_path / "windows.csv", index=False)

    def drawn(names, seed):
        online = devices.read_windows(windows, names, seed)(None, len(names))
        found = devices.read_devices(speeds, names, seed).example_time * 1000 / 3
        assert found == pytest.approx([online(client, 0) for client in range(len(names))])
        return found.round().tolist()

    assert drawn("0123", 0) == drawn("0123", 0) != drawn("0123", 1)
    assert len(set(drawn([str(i) for i in range(39)], 0))) == 39
    assert drawn(["p7", "p2"], 0) == [8, 3]
    with pytest.raises(afl.InputError, match="40 devices for 41 clients"):
        drawn([str(i) for i in range(41)], 0)


@pytest.mark.parametrize(
    "spelling",
    [
        "%Y-%m-%d %H:%M:%S",
        "%Y-%m-%dT%H:%M:%SZ",
        "%d.%m.%Y %H:%M",
        "%m/%d/%Y %H:%M",
        "%d/%m/%Y %H:%M:%S",
        "%Y/%m/%d %H:%M",
        "%d %b %Y %H:%M",
        "%m/%d/%Y %I:%M %p",
        "%-m/%-d/%Y %-I:%M:%S %p",
    ],
)
@pytest.mark.parametrize("order", [1, -1])
def test_date_times_are_seconds_since_the_first(spelling, order, tmp_path):
    texts = pd.to_datetime(["2020-01-31 08:15", "2020-02-01 20:15", "2020-02-02 08:15"]).strftime(
        spelling
    )
    lines = [f"0,{texts[0]},{texts[1]}", f"1,{texts[2]},inf"][::order]
    (path := tmp_path / "w.csv").write_text("\n".join(["client,start,end", *lines]))
    online = devices.read_windows(path, "01")(None, 2)
    assert [online(0, 0), online(0, 129_599), online(0, 129_600)] == [0, 129_599, np.inf]
    assert online(1, 0) == 172_800


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("0,01/02/2020 08:00,03/02/2020 08:00", "day or its month first"),
        ("0,2020-01-31 08:00,noon", "row 2, column 'end': 'noon' is no number, or date-time"),
        ("0,2020-01-31 08:00,3600", "'3600' is no number, or date-time"),
        ("0,20-01-31 08:15,20-02-01 08:15", "year of four digits"),
        ("0,2020-01-31 08:00 GMT+1,inf", "with any zone as"),
        ("0,31/01/2020 08:00,02/13/2020 08:00", "month first, and another date its day"),
        ("0,2020-01-31 08:00,2020-01-30 08:00", "before the window's start"),
    ],
)
def test_doubtful_date_times_are_refused(lines, message, tmp_path):
    (path := tmp_path / "w.csv").write_text(f"client,start,end\n{lines}\n")
    with pytest.raises(afl.InputError, match=message):
        devices.read_windows(path, "0")


def test_date_times_may_have_zones_and_no_end(tmp_path):
    lines = [
        "0,0,inf",
        "1,2020-01-31 08:00+01:00,9999-12-31 23:59:59",
        "2,2020-01-31 08:00+02:00,inf",
    ]
    (path := tmp_path / "w.csv").write_text("\n".join(["client,start,end", *lines]))
    online = devices.read_windows(path, "012")(None, 3)
    assert [online(client, 0) for client in range(3)] == [0, 3600, 0] and online(1, 1e12) == 1e12


def test_the_timeline_shows_each_job_and_commit():
    windows = afl.timing.availability.windows([[(0, 99)], [(0, 99)], [(0, 1)]])
    schedule = afl.timing.synchronous(clocks(1, 9, 2, availability=windows), 3, deadline=3)
    (axis,) = afl.plots.timeline(schedule, 1).axes
    bars = {c.get_label(): np.array(c.get_segments()).tolist() for c in axis.collections}
    assert bars["taken"] == [[[0, 0], [1, 0]]] and bars["lost"] == [[[0, 2], [2, 2]]]
    assert bars["discarded"] == [[[0, 1], [3, 1]]] and [bar[0][0] for bar in bars["commit"]] == [3]


def test_a_spreadsheets_total_is_left_out_and_its_days_are_refused(tmp_path):
    (path := tmp_path / "t.csv").write_text("device,computation,upload\na,1,1\nb,2,1\nTotal,3,2")
    assert devices.read_devices(path, "01", 0).example_time.tolist() == [0.003, 0.006]
    path.write_text("client,start,end\n0,43861.34,43862")
    with pytest.raises(afl.InputError, match="count of days"):
        devices.read_windows(path, "0")


@pytest.mark.parametrize("name", ["bandwidth", "Uplink (Mbps)", "upload_speed"])
def test_a_bandwidth_under_another_name_is_not_ignored(name, tmp_path):
    (path := tmp_path / "t.csv").write_text(f"device,computation,{name}\na,1,10\nb,2,20")
    with pytest.raises(afl.InputError, match=r"would be ignored.* bytes per second"):
        devices.read_devices(path, "01", 0)


def test_a_round_too_large_for_a_timeline_leaves_the_other_pictures(tmp_path, monkeypatch):
    monkeypatch.setattr(diagrams, "_MAX_JOBS_DRAWN", 3)
    run = afl.run_experiment(small_config(tmp_path, plots=True, stop__rounds=1), tmp_path / "run")
    drawn = {path.stem for path in (run.path / "plots").iterdir()}
    assert drawn == {"arrivals", "label_split", "learning_curves", "shares", "staleness"}
