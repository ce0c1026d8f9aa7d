"""No table or picture of a sweep flatters a method, or hides how its runs went."""

import csv
import functools
import importlib
import math
import shutil

import numpy as np
import pandas as pd
import pytest
from helpers import (
    ROOT,
    command,
    contents,
    refused,
    rows,
    small_config,
    small_flags,
    succeeds,
    write_arrivals,
)

import afl_sim as afl
from afl_sim import sweep

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("figures")]


@pytest.fixture
def make(tmp_path):
    return functools.partial(small_config, tmp_path)


def table(folder):
    frame = pd.read_csv(folder / "comparison.csv", index_col="name")
    return frame.assign(notes=frame["notes"].astype("string").fillna(""))


def assert_says_everywhere(note, folder, figure):
    for suffix in ("csv", "md", "tex"):
        assert note in (folder / f"comparison.{suffix}").read_text().replace("\\_", "_")
    assert any(note in " ".join(text.get_text().split()) for text in figure.legends[0].get_texts())


def drawn(figure):
    return [line for line in figure.axes[0].lines if len(line.get_xdata())]


FRAGILE = """
import afl_sim as afl

def get_config(method="steady"):
    config = afl.Config()
    if method == "fragile":
        config.client.learning_rate = lambda version: 1e38 if config.seed else -5.0
    return config
"""


def test_a_method_that_diverges_on_three_of_four_seeds_has_no_figure(tmp_path, figures):
    (tmp_path / "study.py").write_text(FRAGILE)
    folder, grid = tmp_path / "s", ("--vary=extra.method=steady,fragile", "--vary=seed=0,1,2,3")
    flags = f"--config={tmp_path}/study.py", *small_flags(tmp_path), *grid, f"--workdir={folder}"
    assert command(*flags, module=sweep).returncode == 1
    steady, fragile = table(folder).to_dict("records")
    assert np.isnan([fragile["test_accuracy"], fragile["time_to_target"]]).all()
    assert (fragile["runs"], fragile["finished"], steady["notes"]) == (4, 1, "")
    assert "| fragile | 4 | 1 | - | - | 3 of 4 diverged |" in (folder / "comparison.md").read_text()
    assert_says_everywhere("3 of 4 diverged", folder, figures[-1])
    assert {line.get_color() for line in drawn(figures[-1])} == {"C0"}
    # The survivor climbs its loss, and would pull the target down.
    runs = [rows(folder / f"extra.method=steady,seed={seed}") for seed in range(4)]
    final = min(run[-1]["test_accuracy"] for run in runs)
    survivor = max(row["test_accuracy"] for row in rows(folder / "extra.method=fragile,seed=0"))
    assert final - 0.01 - 1e-9 <= steady["target"] < final and steady["target"] > survivor


def test_every_other_run_without_a_result_is_named(make, tmp_path, figures):
    def reporting(value):
        return lambda state: {"own": value if state.version == 8 else 1.0}

    configs = {
        "sound": make(report=reporting(2.0)),
        "nan": make(report=reporting(math.nan)),
        "lacking": make(),
        "late": make(report=reporting(2.0), timeout=1e-3),
        "refused": make(report=reporting(2.0), algorithm__name="fedasync"),
    }
    afl.run_sweep(configs, tmp_path / "s", metric="own")
    found = table(tmp_path / "s")
    assert found["own"].dropna().to_dict() == {"sound": 2}
    faults = "ended with no finite own", "had no own", "timed out", "failed"
    assert found["notes"].tolist() == ["", *(f"1 of 1 {fault}" for fault in faults)]
    assert_says_everywhere("1 of 1 timed out", tmp_path / "s", figures[-1])
    assert len(drawn(figures[-1])) == 1


def test_a_candidate_with_a_lost_seed_loses_to_one_that_learns_nothing(make, tmp_path):
    configs = [make(client__learning_rate=rate, seed=s) for rate in (0.05, 0.0) for s in (0, 1)]
    (tmp_path / "s/mine,client.learning_rate=0.05,seed=1").mkdir(parents=True)
    (tmp_path / "s/mine,client.learning_rate=0.05,seed=1/config.json").write_text("{")
    (tmp_path / "s/.sweep").touch()
    cells = afl.run_sweep({"mine": configs}, tmp_path / "s")
    assert cells["status"][1] == "failed" and cells["validation_accuracy"].idxmax() == 0
    assert table(tmp_path / "s")["tuned"].item() == "client.learning_rate=0.0"


def test_a_candidate_that_ends_at_nan_loses_too(make, tmp_path):
    good = make(report=lambda state: {"own": math.nan})
    poor = make(report=lambda state: {"own": 1.0}, client__learning_rate=lambda version: -5.0)
    cells = afl.run_sweep({"mine": [good, poor]}, tmp_path / "s", metric="own")
    assert cells["validation_accuracy"].idxmax() == 0 and table(tmp_path / "s")["own"].item() == 1


def test_skipped_updates_are_marked_and_decide_neither_target_nor_tuning(make, tmp_path, figures):
    def skipping(rate):
        def schedule(version):
            return rate / (version != 1)

        return make(skip_nonfinite=True, client__learning_rate=schedule)

    afl.run_sweep({"sound": make(), "skips": skipping(-5.0)}, tmp_path / "s")
    assert_says_everywhere("1 of 1 skipped updates", tmp_path / "s", figures[-1])
    found = table(tmp_path / "s")
    assert found["reached"].tolist() == [1, 0]
    idle = make(skip_nonfinite=True, client__learning_rate=0.0)
    cells = afl.run_sweep({"mine": [skipping(0.05), idle]}, tmp_path / "t")
    assert cells["validation_accuracy"].idxmax() == 0
    assert table(tmp_path / "t")["tuned"].item() == "client.learning_rate=0.0"


def test_a_cell_that_ends_early_is_marked_with_its_round(make, tmp_path, figures):
    trace = str(write_arrivals(tmp_path / "trace.csv", [0, 1, 2, 3, 4] * 3))
    configs = {
        "whole": make(),
        "jobs": make(schedule__max_jobs=2),  # 6 clients give 12 arrivals, and a round takes 5
        "trace": make(schedule__arrivals=trace),
        "accuracy": make(stop__accuracy=0.01),
    }
    cells = afl.run_sweep(configs, tmp_path / "s", against="round")
    assert cells["round"].tolist() == [8, 2, 3, 1]
    assert table(tmp_path / "s")["notes"].tolist() == [
        "",
        "ended early at round 2, by its schedule",
        "ended early at round 3, by its schedule",
        "ended early at round 1, by stop.accuracy",
    ]
    assert_says_everywhere("ended early at round 2", tmp_path / "s", figures[-1])


def test_fewer_rounds_in_the_same_time_or_trace_are_no_early_end(make, tmp_path):
    def timed(size, time):
        config = make(schedule__buffer_size=size, stop__time=time, stop__rounds=None)
        config.schedule.latency, config.schedule.rate_sigma = "constant", 0  # 6 arrivals a unit
        return config

    configs = {"often": timed(2, 4.5), "seldom": timed(6, 4.5)}
    assert afl.run_sweep(configs, tmp_path / "s")["round"].tolist() == [12, 4]
    assert "notes" not in (tmp_path / "s/comparison.md").read_text()
    trace = str(write_arrivals(tmp_path / "trace.csv", list(range(6)) * 2))
    configs = [
        make(schedule__arrivals=trace, schedule__buffer_size=size, stop__rounds=None)
        for size in (2, 6)
    ]
    assert afl.run_sweep(configs, tmp_path / "t")["round"].tolist() == [6, 2]
    assert table(tmp_path / "t")["notes"].tolist() == ["", ""]


def test_tuned_rows_hold_the_same_share_out_and_configs_stay(make, tmp_path):
    tuned = [make(client__learning_rate=rate) for rate in (0.0, 0.05)]
    configs = {"tuned": tuned, "other": make(data__validation_fraction=0.3)}
    with pytest.raises(afl.InputError, match=r"Set data\.validation_fraction=0\.3 for all"):
        afl.run_sweep(configs, tmp_path / "s")
    configs["other"].data.validation_fraction = 0.2
    cells = afl.run_sweep(configs, tmp_path / "s", metric="staleness_mean")  # of no direction
    runs = [afl.load_run(tmp_path / "s" / folder) for folder in cells["folder"]]
    assert [run.config.data.validation_fraction for run in runs] == [0.2] * 3
    assert [config.data.validation_fraction for config in tuned] == [0, 0]
    assert set(table(tmp_path / "s")["tuned_on"]) == {"validation_accuracy"}


def test_the_caption_says_that_epsilon_does_not_cover_tuning(make, tmp_path):
    private = {"privacy__noise_multiplier": 1.0, "data__standardize": False}
    configs = [make(algorithm__name="fedavg", privacy__clip=clip, **private) for clip in (0.1, 1.0)]
    afl.run_sweep({"mine": configs}, tmp_path / "s")
    assert "epsilon does not cover that choice" in (tmp_path / "s/comparison.tex").read_text()


def test_a_folder_that_was_tuned_on_the_test_set_is_refused_and_kept(tmp_path):
    flags = *small_flags(tmp_path), f"--workdir={tmp_path}/s"
    succeeds(*flags, "--vary=client.learning_rate=0,0.05", module=sweep)  # the same run folders
    before = contents(tmp_path / "s")
    message = refused(*flags, "--tune=client.learning_rate=0,0.05", module=sweep)
    assert "data.validation_fraction=0" in message and "new --workdir" in message
    assert contents(tmp_path / "s") == before


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--vary=client.steps=1,20", "schedule.latency_per_step"),
        ("--tune=client.steps=1,20", "differ in client.steps"),
        ("--vary=client.epochs=None,1", "differ in client.epochs"),
        ("--config.client.epochs=1 --tune=client.batch_size=2,8", "differ in client.batch_size"),
        ("--vary=client.steps=1,2 --config.schedule.arrivals=a.csv", "fixes the times"),
        ("--tune=data.validation_fraction=0,0.2", "must be above 0"),
        ("--tune=data.test_fraction=0.1,0.5", "differ in data.test_fraction"),
        ("--tune=model.loss=mse,mae", "differ in model.loss"),
        ("--tune=schedule.rate_sigma=0,1", "candidates for plain differ in schedule.rate_sigma"),
    ],
)
def test_an_ambiguous_comparison_is_refused_before_any_work(flags, message, tmp_path):
    flags = *small_flags(tmp_path), *flags.split(), f"--workdir={tmp_path}/s"
    assert message in refused(*flags, module=sweep)
    assert not (tmp_path / "s").exists()


@pytest.mark.parametrize(
    ("flags", "ratio"),
    [
        ("--vary=client.steps=1,3 --config.schedule.latency_per_step=true", 3),
        ("--vary=client.steps=1,3 --config.schedule.latency_per_step=false", 1),
        ("--vary=client.steps=1,3 --against=round", 1),
        ("--vary=client.steps=1,3 --config.schedule.devices={}/devices.csv", 3),
        ("--vary=client.batch_size=2,4", 1),
    ],
)
def test_local_work_is_compared_where_its_time_is_clear(flags, ratio, tmp_path):
    (tmp_path / "devices.csv").write_text(
        "client,computation\n" + "".join(f"{i},100\n" for i in range(6))
    )
    flags = *small_flags(tmp_path), *flags.format(tmp_path).split(), "--metric=round"
    flags += "--config.stop.rounds=None", "--config.stop.time=36.1"
    flags += "--config.schedule.latency=constant", "--config.schedule.buffer_size=6"
    succeeds(*flags, "--config.schedule.mode=sync", f"--workdir={tmp_path}/s", module=sweep)
    first, second = table(tmp_path / "s")["round"]
    assert second == first // ratio > 0


def test_a_policy_that_chooses_steps_needs_no_such_setting(make, tmp_path):
    make = functools.partial(make, stop__rounds=None, stop__time=3.0)
    configs = [make(), make(schedule__policy="fedcompass", schedule__max_steps=6)]
    assert set(afl.run_sweep(configs, tmp_path / "s")["status"]) == {"finished"}


def test_seeds_whose_rounds_fall_at_different_times_give_whole_curves():
    def run(times):
        return [
            {"time": t, "test_accuracy": a} for t, a in zip(times, (0.1, 0.7, 0.9), strict=True)
        ]

    axis = afl.plots.comparison({"sync": [run([1, 2, 3]), run([2, 6, 10])]}).axes[0]
    faint, solid = drawn(axis.figure)
    assert faint.get_xdata().tolist() == [1, 2, 3, 6, 10] and solid.get_xdata()[0] == 2
    slow, fast = np.array([0.1, 0.25, 0.7, 0.9]), np.array([0.7, 0.9, 0.9, 0.9])
    assert faint.get_ydata() == pytest.approx([0.1, *(slow + fast) / 2])


def test_the_axis_shows_a_steep_start_and_a_group_is_not_drawn_in_part():
    steep = [{"time": t, "test_accuracy": 0.9 if t else 0.1} for t in range(50)]
    figure = afl.plots.comparison({"a": [steep], "b": [steep, [{"time": 1, "test_loss": 2}]]})
    assert figure.axes[0].get_ylim()[0] <= 0.1 and len(drawn(figure)) == 1
    assert figure.legends[0].get_texts()[1].get_text() == "b\n1 of 2 had no test accuracy"


@pytest.mark.parametrize("name", ["=1+1", "@SUM(A1)"])
def test_a_column_of_ones_own_is_text_in_every_csv(name, make, tmp_path):
    configs = {name: make(report=lambda state: {name: -1.0}), "lacking": make()}
    afl.run_sweep(configs, tmp_path / "s", metric=name)
    for file in ("comparison.csv", "cells.csv"):
        header, *body = csv.reader((tmp_path / "s" / file).read_text().splitlines())
        assert body[0][header.index(f"'{name}")] == "-1.0"
        assert not [text for row in (header, *body) for text in row if text.startswith(name[0])]


def test_a_huge_loss_is_short_and_leaves_the_others_their_digits(make, tmp_path, figures):
    def ending_at(value):
        return make(report=lambda state: {"own_loss": value})

    for folder, large, texts in (
        (tmp_path / "s", 4.3217e36, ["4.3e+36", "0.3512"]),
        (tmp_path / "t", 54321.0, ["54321", "0.351"]),
    ):
        afl.run_sweep({"a": ending_at(large), "b": ending_at(0.35123)}, folder, metric="own_loss")
        for name, text in zip("ab", texts, strict=True):
            assert f"| {name} | {text} |" in (folder / "comparison.md").read_text()
            shown = rf"\textbf{{{text}}}" if name == "b" else text
            assert f"{name} & {shown} \\\\" in (folder / "comparison.tex").read_text()
        assert table(folder)["own_loss"].tolist() == pytest.approx([large, 0.35123])
        assert figures[-1].axes[0].get_yscale() == "log"


def test_rows_with_other_test_sets_or_losses_are_marked(make, tmp_path, figures):
    (tmp_path / "t.csv").write_text("x,label\n" + "".join(f"{i / 7},{i % 2}\n" for i in range(60)))
    configs = [make(data__path=str(tmp_path / "t.csv"), data__test_fraction=f) for f in (0.1, 0.5)]
    afl.run_sweep(configs, tmp_path / "s")
    assert_says_everywhere("scored with data.test_fraction=0.5", tmp_path / "s", figures[-1])
    afl.run_sweep([make(model__loss=loss) for loss in ("mse", "mae")], tmp_path / "t")
    notes = table(tmp_path / "t")["notes"].tolist()
    assert notes == ["scored with model.loss=mse", "scored with model.loss=mae"]
    afl.run_sweep([make(model__loss=loss) for loss in (None, "cross_entropy")], tmp_path / "u")
    afl.run_sweep([make(), make(data__partition="iid")], tmp_path / "v", metric="test_loss")
    assert table(tmp_path / "u")["notes"].tolist() == ["", "the same runs as loss=None"]
    assert set(table(tmp_path / "v")["notes"]) == {""}
    assert r"\textbf" not in (tmp_path / "s/comparison.tex").read_text()


def test_runs_of_an_earlier_release_are_marked(tmp_path, figures, monkeypatch):
    stored = ROOT / "tests/stored/format_2_defaults"
    monkeypatch.chdir(stored)
    monkeypatch.syspath_prepend(stored)
    shutil.copytree("fedper", tmp_path / "s/fedper,seed=0")
    (tmp_path / "s/.sweep").touch()
    afl.run_sweep({"fedper": importlib.import_module("earlier").make("fedper")}, tmp_path / "s")
    note = "scores the server's model; keeps the earlier defaults test_shared_model=True"
    assert_says_everywhere(note, tmp_path / "s", figures[-1])


def test_the_partition_cannot_be_tuned(tmp_path):
    configs = [small_config(tmp_path, data__alpha=alpha) for alpha in (0.1, 100)]
    with pytest.raises(afl.InputError, match=r"differ in data\.alpha"):
        afl.run_sweep({"plain": configs}, tmp_path / "sweep")


def test_a_long_name_leaves_the_curves_their_room():
    rows = [{"time": time, "test_accuracy": 0.5} for time in (0, 1)]
    figure = afl.plots.comparison({"learning rate=0.0313636, " * 8: [rows]})
    figure.draw_without_rendering()
    curves, legend = figure.axes[0].get_window_extent(), figure.legends[0].get_window_extent()
    assert curves.width > figure.bbox.width / 4 and curves.x1 < legend.x0
