"""Medians, tuning on any column, and the tables of a paper."""

import numpy as np
import pandas as pd
import pytest
from helpers import assert_same_run, command, small_flags

import afl_sim as afl
from afl_sim import sweep
from afl_sim.experiment.sweeping import workers


def test_the_picture_shows_medians_and_quartiles_and_needs_no_colour():
    runs = [[{"time": time, "loss": value} for time in (0, 1)] for value in (1, 2, 3, 4, 100)]
    groups = dict.fromkeys("abcdefghij", runs)
    (axis,) = afl.plots.comparison(
        groups, "time", "loss", center="median", band="quartiles", yscale="log"
    ).axes
    assert axis.lines[0].get_ydata().tolist() == [3, 3]
    assert set(axis.collections[0].get_paths()[0].vertices[:, 1]) == {2, 4}
    assert axis.get_yscale() == "log"
    assert len({(line.get_linestyle(), line.get_marker()) for line in axis.lines}) == 10


@pytest.mark.slow
def test_a_sweep_tunes_on_the_column_and_in_the_direction_that_it_is_given(tmp_path):
    def compared(*flags):
        ended = command(
            *("--config=configs/quadratic.py", "--config.stop.time=50", f"--workdir={tmp_path}"),
            *("--vary=algorithm.name=asgd,malenia", "--vary=seed=0,1,2", "--center=median"),
            *("--tune=client.learning_rate=0.0001,0.01", "--metric=grad_norm_sq", *flags),
            module=sweep,
        )
        assert not ended.returncode, ended.stderr
        return pd.read_csv(tmp_path / "comparison.csv")

    assert set(compared("--nominimize").tuned) == {"client.learning_rate=0.0001"}
    table = compared("--target=1e9")
    assert set(table.tuned) == {"client.learning_rate=0.01"}
    assert table.time_to_target.tolist() == [0, 0]
    runs = list(map(afl.load_run, tmp_path.glob("*asgd*=0.01,*")))
    assert not runs[0].config.data.validation_fraction
    for column in ("grad_norm_sq", "full_loss"):
        values = sorted(run.metrics[column].iloc[-1] for run in runs)
        expected = values[1], np.mean(values[:2]), np.mean(values[1:])
        found = table.loc[0, [column, f"{column}_q1", f"{column}_q3"]]
        np.testing.assert_allclose(found.astype(float), expected)
    latex = (tmp_path / "comparison.tex").read_text()
    (bold,) = (line for line in latex.splitlines() if r"\textbf" in line)
    assert table.name[table.grad_norm_sq.idxmin()].endswith(bold.split()[0])
    assert r"\label{tab:" in latex


@pytest.mark.slow
def test_two_settings_make_a_grid(tmp_path):
    flags = "--vary=algorithm.name=asgd,fedbuff", "--vary=data.alpha=0.1,10"
    ended = command(
        *flags, "--config.stop.rounds=2", "--against=round", f"--workdir={tmp_path}", module=sweep
    )
    assert not ended.returncode, ended.stderr
    grid = pd.read_csv(tmp_path / "grid.csv", index_col="algorithm.name")
    (folder,) = tmp_path.glob("*asgd*=10,*")
    assert grid.index.tolist() == ["asgd", "fedbuff"]
    assert grid.loc["asgd", "alpha=10"] == pytest.approx(
        afl.load_run(folder).metrics.test_accuracy.iloc[-1]
    )


@pytest.mark.slow
def test_cells_that_another_process_ran_equal_their_lone_runs(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(workers, "size", lambda cells: 2)
    flags = [*small_flags(tmp_path), "--config.eval_every=4"]
    with caplog.at_level("INFO"):
        ended = command(*flags, "--vary=seed=0,1", f"--workdir={tmp_path}/sweep", module=sweep)
    assert not ended.returncode and "1 of the cells run in other processes" in caplog.text
    assert "Cell 1 of 1: seed=0" in caplog.text and ": seed=1" not in caplog.text
    command(*flags, "--config.seed=1", f"--workdir={tmp_path}/alone")
    assert_same_run(tmp_path / "alone", tmp_path / "sweep/seed=1")
