"""A table's rows had the same budget, are read at the same moments, and depend on no other row."""

import functools
import json

import numpy as np
import pandas as pd
import pytest
from helpers import assert_same_run, refused, rows, small_config, small_flags, succeeds

import afl_sim as afl
from afl_sim import sweep

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("figures")]

TIMED = "--config.stop.time=4", "--config.schedule.latency_per_step"


@pytest.fixture
def make(tmp_path):
    return functools.partial(small_config, tmp_path)


@pytest.fixture
def flags(tmp_path):
    """Without any stop or local work, which the defaults and the names decide."""
    kept = [flag for flag in small_flags(tmp_path) if "stop." not in flag and "steps" not in flag]
    return [*kept, f"--workdir={tmp_path}/s"]


def table(folder):
    return pd.read_csv(folder / "comparison.csv")


def steady(make, size, **settings):
    """All six clients arrive at each whole time."""
    config = make(schedule__buffer_size=size, stop__rounds=None, **settings)
    config.schedule.latency, config.schedule.rate_sigma = "constant", 0
    return config


@pytest.mark.parametrize(
    ("grid", "cause"),
    [
        ("--vary=algorithm.name=fedbuff,asgd", "schedule.buffer_size"),
        ("--vary=schedule.mode=async,sync", "schedule.mode"),
        ("--tune=schedule.buffer_size=2,5", "schedule.buffer_size"),
        ("--vary=schedule.concurrency=None,2", "schedule.concurrency"),
        ("--vary=client.steps=1,5 --config.schedule.latency_per_step", "client.steps"),
        ("--vary=algorithm.name=fedbuff,qafel --config.schedule.upload=9", "the bytes"),
        ("--vary=schedule.buffer_size=2,5 --against=arrivals", "schedule.buffer_size"),
    ],
)
def test_unequal_rounds_are_not_compared_by_their_number(grid, cause, flags, tmp_path):
    message = refused(*flags, *grid.split(), module=sweep)
    assert f"differ in {cause}" in message and "set stop.time" in message
    assert not (tmp_path / "s").exists()


def test_a_number_of_rounds_that_would_cut_one_row_short_is_refused(make, flags, tmp_path):
    flags = *flags, "--vary=algorithm.name=fedbuff,asgd", *TIMED
    assert "set stop.rounds=None" in refused(*flags, "--config.stop.rounds=5", module=sweep)
    assert "set eval_interval" in refused(*flags, "--config.eval_every=10", module=sweep)
    assert "set eval_interval" in refused(*flags, "--config.stop.patience=2", module=sweep)
    assert "set stop.time" in refused(*flags[:-2], "--config.stop.patience=2", module=sweep)
    assert "differ in eval_interval" in refused(*flags, "--vary=eval_interval=1,2", module=sweep)
    succeeds(*flags, "--config.stop.rounds=100000", module=sweep)
    with pytest.raises(afl.InputError, match=r"differ in stop\.rounds"):
        afl.run_sweep({"mine": make(), "theirs": make(stop__rounds=2)}, tmp_path / "t")
    afl.run_sweep([make(), make(stop__rounds=2)], tmp_path / "t")  # which the labels say
    assert r"\textbf" not in (tmp_path / "t/comparison.tex").read_text()


def test_a_stop_replaces_the_default_rounds_and_no_others(tmp_path):
    def last_round(name, *settings):
        flags = [flag for flag in small_flags(tmp_path) if "stop." not in flag]
        flags += ["--config.schedule.latency=constant", "--config.schedule.rate_sigma=0"]
        flags += ["--config.schedule.buffer_size=6", f"--workdir={tmp_path / name}"]
        succeeds(*flags, *(f"--config.{setting}" for setting in settings))
        return rows(tmp_path / name)[-1]["round"]

    assert last_round("default") == 100
    assert last_round("time", "stop.time=120.5") == 120
    assert last_round("both", "stop.time=120.5", "stop.rounds=100") == 100
    assert last_round("patience", "stop.patience=110", "client.learning_rate=0") == 111
    for name, expected in (("default", 130), ("time", 130), ("both", 100)):
        succeeds(f"--workdir={tmp_path / name}", "--config.stop.time=130.5")
        assert rows(tmp_path / name)[-1]["round"] == expected


def test_a_row_does_not_change_when_another_joins(flags, tmp_path):
    pair, three = (f"--vary=algorithm.name=fedbuff,fedavg{more}" for more in ("", ",asgd"))
    assert "set schedule.latency_per_step" in refused(*flags, three, TIMED[0], module=sweep)
    flags = *flags[:-1], "--config.stop.time=20", TIMED[1], "--target=0.5", "--last=3"
    succeeds(*flags, pair, f"--workdir={tmp_path}/two", module=sweep)
    output = succeeds(*flags, three, f"--workdir={tmp_path}/three", module=sweep)
    both = table(tmp_path / "two"), table(tmp_path / "three")[:2]
    pd.testing.assert_frame_equal(*both)
    assert "ended early" not in output and "at time 20" in output


def test_tuning_one_row_does_not_take_examples_from_another_unasked(make, flags, tmp_path):
    grid = "--vary=algorithm.name=plain,fedavg", "--tune=plain:client.learning_rate=0,0.05"
    flags = *small_flags(tmp_path), *grid, f"--workdir={tmp_path}/s"
    assert "Set data.validation_fraction=0.2 for all" in refused(*flags, module=sweep)
    output = succeeds(*flags, "--tune=fedavg:client.learning_rate=0,0.05", module=sweep)
    assert "tuned on validation accuracy, for which 20% of the training examples" in output
    alone = make(algorithm__name="fedavg", data__validation_fraction=0.2)
    cell = tmp_path / "s/algorithm.name=fedavg,client.learning_rate=0.05,seed=0"
    assert_same_run(cell, afl.run_experiment(alone, tmp_path / "a").path)


def test_a_seed_without_a_round_is_scored_at_version_0(make, tmp_path):
    def waiting(latency, **settings):
        config = make(stop__rounds=None, stop__time=5.0, schedule__mode="sync", **settings)
        config.model.name = "mlp"
        config.schedule.mean_latencies, config.schedule.latency = [latency] * 6, "constant"
        return config

    def at_version_0(config):
        sim = afl.build(config)
        return sim.evaluate(sim.init())["test_loss"]

    configs = [waiting(9, client__learning_rate=r, seed=s) for r in (0.1, 1) for s in (0, 1)]
    afl.run_sweep({"slow": configs}, tmp_path / "s", metric="test_loss")
    (row,) = table(tmp_path / "s").to_dict("records")
    for config in configs:
        config.data.validation_fraction = 0.2
    assert row["test_loss"] == pytest.approx(np.mean(list(map(at_version_0, configs[:2]))))
    assert np.isnan(row["tuned"]) and row["notes"] == "2 of 2 made no round, and kept version 0"
    # Its only round ends within the last 2% of the time, so two of three moments precede it.
    afl.run_sweep([late := waiting(4.95)], tmp_path / "t", metric="test_loss", last=3)
    (trained,) = (row["test_loss"] for row in rows(tmp_path / "t/seed=0"))
    expected = (2 * at_version_0(late) + trained) / 3
    assert table(tmp_path / "t")["test_loss"].item() == pytest.approx(expected)


def test_uploads_are_counted_and_called_free_unless_they_take_time(make, tmp_path):
    configs = {"often": steady(make, 1, stop__time=4.5), "capped": steady(make, 1, stop__time=4.5)}
    configs["capped"].schedule.concurrency = 2
    configs["alone"] = steady(make, 1, stop__time=4.5, algorithm__name="local")
    afl.run_sweep(configs, tmp_path / "s")
    assert table(tmp_path / "s")["uploads"].tolist() == [24, 8, 0]
    for suffix in ("md", "tex"):
        text = (tmp_path / f"s/comparison.{suffix}").read_text().lower()
        assert " uploads " in text.partition("often")[0] and "sending takes no time" in text
    for config in configs.values():
        config.schedule.upload = 1e9
    cells = afl.run_sweep(configs, tmp_path / "t")
    assert "sending takes no time" not in (tmp_path / "t/comparison.md").read_text()
    *sent, alone = table(tmp_path / "t")["megabytes"]
    assert np.isnan(alone)
    for folder, shown in zip(cells["folder"][:2], sent, strict=True):
        last = afl.load_run(tmp_path / "t" / folder).metrics.iloc[-1]
        assert shown == pytest.approx((last.bytes_up + last.bytes_down) / 1e6, rel=0.005)


def scripted(config, accuracy):
    """Its column `own_accuracy` is that function of the round."""
    config.report = lambda state: {"own_accuracy": accuracy(state.version)}
    return config


def test_the_default_target_is_below_every_final_value(make, tmp_path):
    def peaking(version):
        return {0: 0.0, 3: 0.95}.get(version, min(0.2 * version, 0.9))

    configs = {"a": scripted(make(), peaking), "b": scripted(make(), lambda v: min(v / 4, 0.97))}
    afl.run_sweep(configs, tmp_path / "s", metric="own_accuracy", against="round")
    found = table(tmp_path / "s")
    assert (found["target"].tolist(), found["round_to_target"].tolist()) == ([0.89] * 2, [3, 4])


def test_more_rows_do_not_reach_a_target_sooner(make, tmp_path):
    def spiking(version):  # for one of the six rounds that end at time 2
        return 0.9 if version == 9 or version > 18 else 0.1

    configs = {
        "dense": scripted(steady(make, 1, stop__time=6.0), spiking),
        "sparse": scripted(steady(make, 6, stop__time=6.0), lambda v: spiking(6 * v)),
    }
    afl.run_sweep(configs, tmp_path / "s", metric="own_accuracy")
    dense, sparse = table(tmp_path / "s")["time_to_target"]
    assert 4 <= dense == sparse < 4 / 0.98


@pytest.mark.parametrize(
    ("settings", "rounds"),
    [
        ([{"eval_every": 1}, {"eval_every": 4}], [16, 20, 24]),
        ([{"eval_every": 2}, {"eval_every": 3}], [12, 18, 24]),
    ],
)
def test_last_is_the_same_stretch_for_every_row(settings, rounds, make, tmp_path):
    configs = {str(i): steady(make, 6, **given) for i, given in enumerate(settings)}
    for config in configs.values():
        config.stop.rounds = 24
    afl.run_sweep(configs, tmp_path / "s", metric="round", last=3)
    assert set(table(tmp_path / "s")["round"]) == {np.mean(rounds)}


def test_a_run_that_the_test_set_stopped_has_a_time_and_no_score(make, tmp_path):
    afl.run_sweep([make(stop__accuracy=0.5)], tmp_path / "s")
    (row,) = table(tmp_path / "s").to_dict("records")
    assert np.isnan(row["test_accuracy"]) and row["target"] == 0.5
    assert row["time_to_target"] == pytest.approx(rows(tmp_path / "s/seed=0")[-1]["time"])
    tuned = [make(stop__accuracy=0.5, client__learning_rate=rate) for rate in (0.1, 1)]
    with pytest.raises(afl.InputError, match=r"stop\.accuracy would end each candidate"):
        afl.run_sweep({"mine": tuned}, tmp_path / "t")


@pytest.mark.parametrize(
    "grid",
    [
        "--vary=data.alpha=0.1,1 --config.data.partition=iid",
        "--vary=client.steps=1,3 --config.client.epochs=1",
        "--tune=data.shards_per_client=1,2",
        "--vary=data.name=digits,mnist",
    ],
)
def test_a_varied_setting_without_effect_is_refused(grid, flags):
    assert "which has no effect" in refused(*flags, *grid.split(), module=sweep)


def test_rows_that_nothing_told_apart_say_so(make, tmp_path):
    afl.run_sweep([make(algorithm__name=name) for name in ("ca2fl", "fedvarp")], tmp_path / "s")
    assert table(tmp_path / "s")["notes"][1] == "the same runs as ca2fl"
    deaf = {"deaf": lambda client: afl.algorithms.fedavg(client.replace(learning_rate=0.1))}
    configs = [make(algorithm__methods=deaf, client__learning_rate=rate) for rate in (0.01, 1)]
    afl.run_sweep({"mine": configs}, tmp_path / "t")
    assert table(tmp_path / "t")["tuned"].isna().all()


@pytest.mark.parametrize(
    ("settings", "switch"),
    [
        ({"attack__fraction": 0.5}, {"attack__name": None}),
        ({"data__shards_per_client": 3}, {"data__partition": "iid"}),
        ({"algorithm__upload_bytes": 10}, {"count_bytes": False}),
        ({"schedule__mode": "sync", "algorithm__name": "ringmaster"}, {"schedule__policy": "oort"}),
    ],
)
def test_a_setting_is_ignored_only_where_the_user_has_switched_it_off(
    settings, switch, make, caplog
):
    with pytest.raises(afl.InputError, match="has no effect"):
        afl.build(make(**settings))
    afl.build(make(**settings, **switch))
    assert "has no effect" in caplog.text


def test_a_stored_run_goes_on_although_it_has_such_a_setting(make, tmp_path):
    afl.run_experiment(
        make(attack__fraction=0.5, attack__name=None, stop__rounds=2), tmp_path / "a"
    )
    afl.run_experiment(make(attack__fraction=0.5), tmp_path / "a")
    assert json.loads((tmp_path / "a/summary.json").read_text())["round"] == 8
