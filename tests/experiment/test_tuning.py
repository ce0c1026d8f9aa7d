"""A config's own arguments, grids for some rules, and what a comparison shows."""

import json

import numpy as np
import pandas as pd
import pytest
from helpers import assert_same_run, generated, refused, rows, small_config, small_flags, succeeds
from matplotlib.figure import Figure

import afl_sim as afl
from afl_sim import sweep
from afl_sim.experiment.sweeping import grids

pytestmark = pytest.mark.slow

STUDY = """
import optax, afl_sim as afl

def get_config(gain=1.0, kind="same", loud=False, layers=(1, 2), clip=float("inf")):
    config = afl.Config()
    config.algorithm.transform = lambda delta, arrival: optax.tree.scale(gain, delta)
    config.report = lambda state: {"gain": gain, "loud": loud, "letters": len(kind)}
    return config
"""


@pytest.fixture
def study(tmp_path):
    (tmp_path / "study.py").write_text(STUDY)
    return [f"--config={tmp_path}/study.py", *small_flags(tmp_path)]


def test_keyword_arguments_are_settings_that_a_resume_gets_back(study, tmp_path):
    extras = "--config.extra.gain=2", "--config.extra.kind=007", "--config.extra.loud=true"
    succeeds(*study, *extras, f"--workdir={tmp_path}/whole")
    succeeds(*study, *extras, f"--workdir={tmp_path}/cut", "--config.stop.rounds=3")
    for flags in (study, ["--config.extra.gain=3"]):
        assert "extra.gain was 2.0 and is now" in refused(*flags, f"--workdir={tmp_path}/cut")
    succeeds(f"--workdir={tmp_path}/cut", "--config.stop.rounds=8", extras[0])
    assert_same_run(tmp_path / "whole", tmp_path / "cut")
    assert rows(tmp_path / "cut")[-1].items() >= {"gain": 2, "loud": 1, "letters": 3}.items()
    stored = json.loads((tmp_path / "cut/config.json").read_text())["extra"]
    assert (
        stored
        == afl.load_run(tmp_path / "cut").config.extra
        == {"gain": 2, "kind": "007", "loud": True, "clip": "inf"}
    )


def test_a_bad_argument_is_refused(study, tmp_path):
    assert "takes gain, kind, loud" in refused(*study, "--config.extra.gian=2", "--dry_run")
    assert "extra.gain must be a number" in refused(*study, "--config.extra.gain=x", "--dry_run")
    assert "no setting extra.gain" in refused("--config.extra.gain=2", "--dry_run")
    config = afl.load_config(tmp_path / "study.py", gain=3)
    with pytest.raises(afl.InputError, match=r"load_config\(file, gain=4\)"):
        config.extra.gain = 4  # which the function would never see
    assert config.report(None)["gain"] == config.extra.gain == 3


def test_grids_apply_to_the_rules_that_they_are_for():
    tune = [
        "client.learning_rate=0.1,0.2",
        "algorithm.mu=1,2",
        "fedadam:algorithm.server_learning_rate=3,4",
        "fedadam,plain:client.learning_rate=0.5",
    ]
    cells = grids.make_cells(None, [], ["algorithm.name=fedadam,fedprox,plain", "seed=0,1"], tune)
    found = [
        (
            c.shown,
            c.config.client.learning_rate,
            c.config.algorithm.mu or c.config.algorithm.server_learning_rate,
        )
        for c in cells[::2]
    ]
    prox = [("fedprox", rate, mu) for rate in (0.1, 0.2) for mu in (1, 2)]
    assert found == [("fedadam", 0.5, 3), ("fedadam", 0.5, 4), *prox, ("plain", 0.5, None)]
    assert [cell.config.seed for cell in cells] == [0, 1] * 7


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--tune=algorithm.mu=1,2", "applies to no cell"),
        ("--tune=plian:client.steps=1,2", "Did you mean 'plain'?"),
        ("--metric=test_acuracy", "Did you mean 'test_accuracy'?"),
        ("--metric=client_accuracy_mean", "metric must be one of"),
        ("--band=std", "band must be one of"),
        ("--target=90", "at most 1"),
        ("--last=0", "last must be"),
    ],
)
def test_a_bad_flag_is_refused_before_any_cell(flag, message, tmp_path):
    flags = *small_flags(tmp_path), "--vary=algorithm.name=plain", f"--workdir={tmp_path}/s"
    assert message in refused(*flags, flag, module=sweep)
    assert not (tmp_path / "s").exists()


def test_tuning_chooses_on_validation_data_and_says_so(study, tmp_path, caplog):
    arrays = dict(np.load(tmp_path / "blobs.npz"))
    np.savez(tmp_path / "blobs.npz", **arrays | {"y_test": (arrays["y_test"] + 1) % 3})
    flags = *study, "--tune=extra.gain=0.1,0.3,1", "--metric=test_loss", "--last=3"
    for fraction, share in ((0.3, "30%"), (0, "20%")):
        folder = tmp_path / str(fraction)
        more = f"--config.data.validation_fraction={fraction}", f"--workdir={folder}"
        output = succeeds(*flags, *more, module=sweep)
        (row,) = pd.read_csv(folder / "comparison.csv").to_dict("records")
        # The test labels are wrong, so the test set would choose the gain that learns least.
        assert (row["tuned"], row["tuned_on"]) == ("extra.gain=1", "validation_loss")
        losses = [line["test_loss"] for line in rows(folder / "extra.gain=1,seed=0")]
        assert row["test_loss"] == pytest.approx(np.mean(losses[-3:]))
        assert f"tuned on validation loss, for which {share} of the training examples" in output
        assert "extra.gain for plain + algorithm.transform, 1, is the largest" in caplog.text


def test_a_best_value_inside_its_grid_gets_no_warning(tmp_path, caplog):
    configs = [small_config(tmp_path, client__learning_rate=rate) for rate in (0.0, 0.05, 1e38)]
    afl.run_sweep({"mine": configs}, tmp_path / "s")
    assert "=0.05" in (tmp_path / "s/comparison.md").read_text() and "beyond" not in caplog.text


def test_the_table_is_latex_and_the_pdf_has_no_type_3_font(tmp_path):
    name = r"[a] 50% & b_1 {$x^2$} \ ~#"
    afl.run_sweep({name: small_config(tmp_path)}, tmp_path / "s", metric="staleness_max")
    escaped = (
        r"{[}a{]} 50\% \& b\_1 \{\$x\textasciicircum{}2\$\} \textbackslash{} \textasciitilde{}\#"
    )
    last = rows(next((tmp_path / "s").glob("*/config.json")).parent)[-1]["staleness_max"]
    table = (tmp_path / "s/comparison.tex").read_text()
    assert (
        f"Name & Staleness max \\\\\n\\midrule\n{escaped} & {last}.000 \\\\\n\\bottomrule" in table
    )
    pdf = (tmp_path / "s/comparison.pdf").read_bytes()
    assert b"/Type3" not in pdf and b"/FontFile2" in pdf


@pytest.mark.parametrize(
    ("band", "edges"), [("range", [0, 5]), ("deviation", [2 - 7**0.5, 2 + 7**0.5])]
)
def test_bands(band, edges):
    runs = [[{"round": r, "own": value} for r in (1, 2)] for value in (0, 1, 5)]
    axis = afl.plots.comparison({"a": runs}, "round", "own", band=band).axes[0]
    heights = axis.collections[0].get_paths()[0].vertices[:, 1]
    assert [heights.min(), heights.max()] == pytest.approx(edges)


@pytest.mark.parametrize("clients", [5, 100])
def test_every_plot_draws_into_a_given_axis(clients):
    examples, metrics = {"y": np.arange(200) % 3}, [{"time": 1, "test_loss": 2, "own": 3}]
    data = afl.Data(examples, examples, np.arange(200) % clients)
    statistics = generated("async", clients, 2).statistics(9)
    task = afl.Task(lambda key: 0.0, lambda w, batch, key: w * batch["y"])
    parts = task, data, generated("async", clients, 1), afl.algorithms.fedavg(afl.Client())
    arguments = {
        "arrivals": [statistics],
        "comparison": [{"a": [metrics]}, "time", "own"],
        "label_split": [data],
        "learning_curves": [metrics, "time", "own"],
        "shares": [statistics, data],
        "staleness": [statistics],
        "epsilons": [np.ones(clients), statistics],
        "timeline": [generated("async", clients, 2), 9],
        "topology": [afl.Simulation(*parts, topology=afl.Topology(edges=2))],
    }
    for name in afl.plots.__all__:
        other, axis = (figure := Figure()).subplots(2)
        assert getattr(afl.plots, name)(*arguments[name], ax=axis) is figure
        assert axis.has_data() and not other.has_data() and not figure.legends


def test_a_value_is_read_as_its_defaults_type_and_needs_no_default(tmp_path):
    code = "import afl_sim\ndef get_config(gain, kind='none', clip=1.0): return afl_sim.Config()"
    (tmp_path / "own.py").write_text(code)
    flags = [("extra.kind", "none"), ("extra.clip", "inf")]
    cells = grids.make_cells(tmp_path / "own.py", flags, [], ["extra.gain=1,2"])
    assert cells[1].config.extra == {"gain": 2, "kind": "none", "clip": float("inf")}


def test_a_target_for_a_loss_and_more_rows_than_there_are(tmp_path):
    afl.run_sweep([small_config(tmp_path, model__loss="mse")], tmp_path / "s", target=50, last=20)
    (row,) = pd.read_csv(tmp_path / "s/comparison.csv").to_dict("records")
    assert row["time_to_target"] == pytest.approx(rows(tmp_path / "s/seed=0")[0]["time"])
    assert "a run has only 8" in (tmp_path / "s/comparison.tex").read_text()
