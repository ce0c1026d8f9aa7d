import io
import os
import signal
import struct

import jax
import numpy as np
import pandas as pd
import pytest
from helpers import (
    assert_same_run,
    command,
    contents,
    finish,
    generated,
    refused,
    rows,
    small_config,
    small_flags,
    start,
    succeeds,
    wait_for,
)
from tensorboardX.proto import event_pb2

import afl_sim as afl
from afl_sim import sweep

pytestmark = pytest.mark.slow

GRID = "--vary=algorithm.name=plain,area", "--vary=seed=0,1"


def test_a_killed_sweep_completes_with_cells_equal_to_single_runs(tmp_path):
    folder = tmp_path / "sweep"
    arguments = *small_flags(tmp_path), *GRID, f"--workdir={folder}", "--target=0.6"
    process = start(*arguments, module="afl_sim.sweep")
    wait_for((folder / "algorithm.name=plain,seed=1").exists, process)
    process.send_signal(signal.SIGKILL)
    finish(process)
    done = contents(folder / "algorithm.name=plain,seed=0")
    assert "4 finished" in succeeds(*arguments, module=sweep)
    assert contents(folder / "algorithm.name=plain,seed=0") == done
    alone = "--config.algorithm.name=area", "--config.seed=1", f"--workdir={tmp_path}/alone"
    succeeds(*small_flags(tmp_path), *alone)
    assert_same_run(folder / "algorithm.name=area,seed=1", tmp_path / "alone")
    area = pd.read_csv(folder / "comparison.csv").iloc[1]
    runs = [rows(folder / f"algorithm.name=area,seed={seed}") for seed in (0, 1)]
    finals = [run[-1]["test_accuracy"] for run in runs]
    times = [next(row["time"] for row in run if row["test_accuracy"] >= 0.6) for run in runs]
    expected = [np.mean(finals), np.std(finals, ddof=1), np.mean(times)]
    assert list(area[["test_accuracy", "test_accuracy_std", "time_to_target"]]) == pytest.approx(
        expected
    )
    assert (folder / "comparison.png").read_bytes().startswith(b"\x89PNG")
    assert (folder / "comparison.pdf").read_bytes().startswith(b"%PDF")


def test_bad_cells_do_not_stop_the_rest_and_tuning_passes_them_over(tmp_path):
    grid = "--vary=algorithm.name=fedasync,plain", "--tune=client.learning_rate=1e38,0,0.05"
    ended = command(*small_flags(tmp_path), *grid, f"--workdir={tmp_path}/s", module=sweep)
    assert ended.returncode == 1
    statuses = pd.read_csv(tmp_path / "s/cells.csv")["status"].tolist()
    assert statuses == ["failed"] * 3 + ["diverged", "finished", "finished"]
    table = pd.read_csv(tmp_path / "s/comparison.csv")
    assert (table["finished"].tolist(), table["tuned"][1]) == ([0, 1], "client.learning_rate=0.05")


def test_names_stay_plain_text(tmp_path):
    names = ["=1+1", "../up", "_a|b $\\frac$ <i>"]
    cells = afl.run_sweep(dict.fromkeys(names, small_config(tmp_path)), folder := tmp_path / "s")
    assert {(folder / name).resolve().parent for name in cells["folder"]} == {folder.resolve()}
    assert pd.read_csv(folder / "comparison.csv")["name"].tolist() == ["'=1+1", *names[1:]]
    assert r"| \_a\|b \$\\frac\$ \<i\> |" in (folder / "comparison.md").read_text()
    figure = afl.plots.comparison({name: [rows(folder / cells["folder"][0])] for name in names})
    assert [text.get_text() for text in figure.legends[0].get_texts()] == names


def test_a_list_of_configs_is_grouped_by_what_differs(tmp_path):
    configs = [small_config(tmp_path, seed=s, client__steps=n) for n in (1, 2) for s in (0, 1)]
    afl.run_sweep(configs, tmp_path / "s", against="arrivals")
    table = pd.read_csv(tmp_path / "s/comparison.csv")
    assert table[["name", "runs"]].values.tolist() == [["client.steps=1", 2], ["client.steps=2", 2]]
    assert table["arrivals_to_target"].notna().all()


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--vary=algorithm.name=plain,aera", "Did you mean 'area'?"),
        ("--vary=seed", "takes NAME=VALUE"),
        ("--vary=seed=1,1", "more than once"),
        ("--against=seconds", "against must be one of"),
    ],
)
def test_a_bad_sweep_is_refused_before_any_cell(flag, message, tmp_path):
    assert message in refused(flag, f"--workdir={tmp_path}/s", module=sweep)
    assert not (tmp_path / "s").exists()


def test_a_run_draws_its_pictures_and_logs_each_round_once(tmp_path):
    config, seen = small_config(tmp_path, tensorboard=True, eval_every=2, stop__rounds=5), []
    afl.run_experiment(config, tmp_path / "run")
    config.stop.rounds, config.plots = 8, True
    afl.run_experiment(config, tmp_path / "run", callback=seen.append)
    assert seen == rows(tmp_path / "run")[2:]
    assert len(list((tmp_path / "run/plots").glob("*.png"))) == 6
    logged = []
    for file in (tmp_path / "run/tensorboard").iterdir():
        records = io.BytesIO(file.read_bytes())
        while header := records.read(12):
            event = event_pb2.Event.FromString(
                records.read(struct.unpack("<Q", header[:8])[0] + 4)[:-4]
            )
            logged += [event.step for value in event.summary.value if value.tag == "test_loss"]
    assert logged == [2, 4, 6, 8]


@pytest.mark.parametrize("clients", [10, 10_000])
def test_pictures_show_all_of_the_data_at_any_size(clients):
    examples = {"y": np.arange(30_000) % 10}
    data = afl.Data(examples, examples, afl.data.dirichlet(examples["y"], clients, 0.3))
    statistics = generated("async", clients, 10).statistics(300)
    split, shares = afl.plots.label_split(data).axes[0], afl.plots.shares(statistics, data).axes[0]
    timeline = afl.plots.arrivals(statistics).axes[0]
    if clients == 10:
        assert sum(bar.get_height() for bar in split.patches) == 30_000
        assert sum(bar.get_height() for bar in shares.patches) == pytest.approx(2)
        assert len(timeline.lines[0].get_xdata()) == 3000
    else:
        np.testing.assert_allclose(split.images[0].get_array().sum(axis=0), 1)
        assert [line.get_ydata()[-1] for line in shares.lines] == pytest.approx([1, 1])
        assert timeline.collections[0].get_array().sum() == 3000
    assert sum(bar.get_height() for bar in afl.plots.staleness(statistics).axes[0].patches) == 3000


def test_a_sweep_that_is_refused_changes_nothing(tmp_path):
    arguments = *small_flags(tmp_path), "--vary=seed=0,1", f"--workdir={tmp_path}/s"
    succeeds(*arguments, module=sweep)
    before = contents(tmp_path / "s")
    assert "client.steps was 3" in refused(*arguments, "--config.client.steps=4", module=sweep)
    more = *small_flags(tmp_path), "--vary=seed=2,1", "--config.client.steps=4"
    assert "client.steps was 3" in refused(*more, f"--workdir={tmp_path}/s", module=sweep)
    assert contents(tmp_path / "s") == before


def test_a_cell_is_found_again_after_a_harmless_edit_to_its_rule(tmp_path):
    def configs(mean):
        rules = (afl.aggregators.buffered(lambda d, a: jax.tree.map(mean, d), r) for r in (0.5, 1))
        return [small_config(tmp_path, algorithm__aggregator=rule) for rule in rules]

    first = afl.run_sweep(configs(lambda d: d.mean(0)), tmp_path / "s")
    second = afl.run_sweep(configs(lambda delta: delta.mean(axis=0)), tmp_path / "s")
    assert second["folder"].tolist() == first["folder"].tolist()
    assert first["folder"].tolist() == ["code=1,seed=0", "code=2,seed=0"]
    with pytest.raises(afl.InputError, match="holds another experiment"):
        afl.run_sweep(configs(lambda d: d.max(0)), tmp_path / "s")


def test_a_sweeps_processes_leave_each_other_the_gpus_memory(tmp_path, monkeypatch):
    monkeypatch.delenv("XLA_PYTHON_CLIENT_PREALLOCATE", raising=False)
    succeeds(*small_flags(tmp_path), f"--workdir={tmp_path}/sweep", "--vary=seed=0", module=sweep)
    assert os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] == "false"


def test_a_logarithmic_axis_shows_no_value_before_a_runs_first_row():
    def run(first):
        return {"time": [0, first, 2 * first], "test_accuracy": [0.1, 0.8, 0.9]}

    axis = afl.plots.comparison({"fast": [run(1)], "slow": [run(100), run(150)]}).axes[0]
    assert axis.get_xscale() == "log"
    assert [line.get_xdata()[0] for line in axis.lines[:3]] == [1, 100, 150]
    assert axis.lines[1].get_ydata()[0] == 0.8


def test_a_runs_pictures_have_its_auc_and_its_names():
    row = {"time": 1, "test_accuracy": 0.9, "test_loss": 0.3, "test_auc": 0.5}
    assert afl.plots.learning_curves([row]).axes[-1].get_ylabel() == "test auc"
    examples = {"y": np.arange(4) % 2}
    data = afl.Data(examples, examples, [0, 0, 1, 1], class_names=["$no^$", "_yes"])
    figure = afl.plots.label_split(data, ["$east^$", "west"])
    figure.savefig(io.BytesIO())
    texts = figure.axes[0].get_xticklabels() + figure.axes[0].get_legend().get_texts()
    assert [text.get_text() for text in texts] == ["$east^$", "west", "$no^$", "_yes"]
