"""Runs of released versions open and resume. tests/stored/README.md says how they were made."""

import importlib
import json
import pathlib
import shutil

import numpy as np
import pandas as pd
import pytest
from helpers import ROOT, assert_close, contents, refused, rows, succeeds

import afl_sim as afl
from afl_sim import sweep
from afl_sim.experiment.checkpointing import checkpoints

pytestmark = pytest.mark.slow

BUNDLED = ["scaffold", "mifa", "fedadam", "median"]
CUSTOM = "buffered aggregator client_rule nnx_model linen_model task scaffold npz"


@pytest.fixture
def enter(tmp_path, monkeypatch):
    """Goes into a copy of a stored folder, and gives the module with the users' own parts."""

    def go(name):
        monkeypatch.chdir(shutil.copytree(ROOT / "tests/stored" / name, tmp_path / "stored"))
        monkeypatch.syspath_prepend(ROOT / "tests/stored/format_1_own")
        return importlib.import_module("own")

    return go


def assert_as_uninterrupted(name):
    expected = [json.loads(line) for line in pathlib.Path(f"{name}.jsonl").read_text().splitlines()]
    found = rows(pathlib.Path(name))
    assert_close([{k: v for k, v in row.items() if "skipped" not in k} for row in found], expected)


@pytest.mark.parametrize("name", BUNDLED)
def test_bundled_rules_resume_from_the_folder_alone(name, enter):
    enter("format_1")
    old = afl.load_run(name)
    assert (old.config.algorithm.name, list(old.metrics["round"])) == (name, [1, 2, 3])
    assert old.params["weights"].shape == old.best_params["weights"].shape == (3, 2)
    succeeds(f"--workdir={name}", "--config.stop.time=None")
    assert_as_uninterrupted(name)


@pytest.mark.parametrize("name", CUSTOM.split())
def test_users_own_parts_resume(name, enter):
    parts = enter("format_1_own")
    old = afl.load_run(name)
    assert list(old.metrics["round"]) == [1, 2, 3] and old.params
    config = parts.make(name)
    config.stop.rounds = 5
    afl.run_experiment(config, name)
    afl.run_experiment(parts.make(name), name)  # and again, now from the newest format
    assert_as_uninterrupted(name)
    log = pathlib.Path(name, "log.txt").read_text()
    assert "Resuming at round 3, arrival 11" in log and "Resuming at round 5" in log


@pytest.mark.parametrize("name", ["ditto", "feedback"])
def test_runs_of_format_2_resume(name, enter, monkeypatch):
    enter("format_2")
    monkeypatch.syspath_prepend(ROOT / "tests/stored/format_2")
    assert list(afl.load_run(name).metrics["round"]) == [1, 2, 3]
    afl.run_experiment(importlib.import_module("later").make(name), name)
    assert "Resuming at round 3, arrival 11" in pathlib.Path(name, "log.txt").read_text()
    assert_as_uninterrupted(name)


GO_ON = "independent blt amplified power_of_choice frozen lora fedper own_rule sync_of_five"
GO_ON += " id_column regression"
FAULTY = {
    "private_table": "data.standardize would make epsilon false",
    "oort": "chose otherwise than the authors' code",
    "fedcompass": "chose otherwise than the authors' code",
    "qafel": "server_bits",
    "left_in_eval": "round 1 now gives other losses",
}


@pytest.fixture
def earlier(enter, monkeypatch):
    enter("format_2_defaults")
    monkeypatch.syspath_prepend(ROOT / "tests/stored/format_2_defaults")
    return importlib.import_module("earlier")


@pytest.mark.parametrize("name", GO_ON.split())
def test_a_run_keeps_the_defaults_that_it_began_with(name, earlier):
    old = afl.load_run(name)
    assert list(old.metrics["round"]) == [1, 2, 3] and old.params and old.best_params
    config = earlier.make(name)
    config.stop.rounds = 5
    afl.run_experiment(config, name)
    if not config.model.module and not config.algorithm.aggregator:
        succeeds(f"--workdir={name}", "--config.stop.rounds=6")
    afl.run_experiment(earlier.make(name), name)
    assert_as_uninterrupted(name)


@pytest.mark.parametrize("name", FAULTY)
def test_a_run_with_a_fault_opens_and_goes_on_from_its_model(name, earlier):
    old, before, config = afl.load_run(name), contents(pathlib.Path(name)), earlier.make(name)
    assert list(old.metrics["round"]) == [1, 2, 3] and old.config.stop.rounds == 8
    old.export("model.safetensors")
    with pytest.raises(afl.InputError, match=FAULTY[name]) as error:
        afl.run_experiment(config, name)
    assert (f"model.initial={name} " in str(error.value)) == (name != "private_table")
    assert contents(pathlib.Path(name)) == before
    config.model.initial, config.privacy = name, afl.Config().privacy
    config.algorithm.server_bits = None
    assert_close(afl.build(config).init().params, old.params)


OF_FORMAT_3 = (
    "compiled ringleader ringmaster async_diloco attack zeno eval_interval kept_optimizer local "
    "seeded groups one_class torch per_step devices own_rule skipped_mean secret secret_own_rule"
)


@pytest.fixture
def third(enter, monkeypatch):
    enter("format_3")
    monkeypatch.syspath_prepend(ROOT / "tests/stored/format_3")
    return importlib.import_module("third")


@pytest.mark.parametrize("name", OF_FORMAT_3.split())
def test_runs_of_format_3_open_and_go_on(name, third):
    if name == "torch":
        pytest.importorskip("torch")
    old, config = afl.load_run(name), third.make(name)
    assert old.summary["round"] == old.metrics["round"].max() == 3 and old.params
    assert old.by_client(config)["examples"].sum() > 0
    config.stop.rounds = 5
    afl.run_experiment(config, name)
    if not (config.model.module or config.algorithm.aggregator or config.algorithm.transform):
        succeeds(f"--workdir={name}", "--config.stop.rounds=6")
    afl.run_experiment(third.make(name), name)
    assert "Resuming at round 3" in pathlib.Path(name, "log.txt").read_text()
    if not name.startswith("secret"):
        return assert_as_uninterrupted(name)
    # Its noise is now tied to each sum, so it is as secret as before, and no longer the same.
    found, expected = afl.load_run(name).metrics, pd.read_json(f"{name}.jsonl", lines=True)
    assert_close(found[:3].to_numpy(), expected[:3].to_numpy())
    assert_close(*(frame[["time", "epsilon"]].to_numpy() for frame in (found, expected)))
    assert found["train_loss"][3] == pytest.approx(expected["train_loss"][3], rel=1e-5)


@pytest.mark.parametrize(
    ("name", "fault"),
    [("skipped_median", "for one of zeros"), ("after_open", "open has learnt 1,437 of these")],
)
def test_a_run_of_format_3_with_a_fault_opens_and_is_not_resumed(name, fault, third):
    old, before, config = afl.load_run(name), contents(pathlib.Path(name)), third.make(name)
    assert list(old.metrics["round"]) == [1, 2, 3] and old.by_client(config)["examples"].sum()
    old.export("model.safetensors")
    with pytest.raises(afl.InputError, match=fault):
        afl.run_experiment(config, name)
    assert contents(pathlib.Path(name)) == before


@pytest.fixture
def before(enter, monkeypatch):
    enter("format_3_defaults")
    monkeypatch.syspath_prepend(ROOT / "tests/stored/format_3_defaults")
    return importlib.import_module("before")


KEPT = (
    "delay_adaptive oort ignored_id stores unnamed_site new_class hidden_sheet copies drawn_module"
)


@pytest.mark.parametrize("name", KEPT.split())
def test_runs_of_format_3_keep_their_split_weights_and_schedule(name, before):
    if name == "drawn_module":
        pytest.importorskip("torch")
    afl.run_experiment(before.make(name), name)
    assert "Resuming at round 3" in pathlib.Path(name, "log.txt").read_text()
    assert_as_uninterrupted(name)


def test_a_run_of_format_3_predicts_with_the_head_that_it_kept(before):
    pytest.importorskip("transformers")
    stored, old = np.load("kept_head.npz"), afl.load_run("kept_head")
    assert_close(old.predictor()(stored["x"]), stored["outputs"])
    assert old.earlier_defaults["data.image_size"] == 8


def test_a_run_that_the_default_rounds_ended_keeps_them(third):
    config = third.with_default_rounds()
    assert afl.run_experiment(config, "default_rounds").summary["round"] == 100
    config.stop.rounds = 125
    assert afl.run_experiment(config, "default_rounds").summary["round"] == 125


def test_a_sweep_of_format_3_goes_on_in_its_unit_of_time(third):
    succeeds(*third.SWEEP, "--config.stop.time=8", module=sweep)
    found, expected = pd.read_csv("sweep/cells.csv"), pd.read_csv("sweep.csv")
    pd.testing.assert_frame_equal(found[list(expected)], expected)
    for folder in found["folder"]:
        assert "Resuming at round" in pathlib.Path("sweep", folder, "log.txt").read_text()
    more = [flag.replace("0,1", "0,1,2") for flag in third.SWEEP]
    assert "new ones would not" in refused(*more, "--config.stop.time=8", module=sweep)


def test_a_run_that_took_a_gap_for_a_class_opens_and_is_not_resumed(enter):
    parts = enter("format_1_own")
    old, before = afl.load_run("csv"), contents(pathlib.Path("csv"))
    assert list(old.metrics["round"]) == [1, 2, 3] and old.params["bias"].shape == (3,)
    with pytest.raises(afl.InputError, match=r"'N/A' is a missing value.*model\.initial=csv "):
        afl.run_experiment(parts.make("csv"), "csv")
    assert contents(pathlib.Path("csv")).items() >= before.items()


@pytest.mark.parametrize("name", ["id_column", "regression", "fedper"])
def test_an_earlier_run_predicts_and_scores_its_clients(name, earlier):
    old = afl.load_run(name)
    table, client = pd.read_csv(old.config.data.path.rpartition("/")[2]), {"fedper": 0}.get(name)
    config = earlier.make(name)
    assert old.predict(table, config, client=client)["prediction"].notna().sum() == len(table)
    assert old.by_client(config)["examples"].sum() > 0


def test_an_edit_since_format_1_is_refused(enter):
    parts = enter("format_1_own")
    config = parts.make("buffered")
    config.algorithm.aggregator = afl.aggregators.buffered(parts.freshest, 0.9)
    with pytest.raises(afl.InputError, match=r"algorithm\.aggregator"):
        afl.run_experiment(config, "buffered")


@pytest.mark.parametrize("name", ["sweep", "sweep_of_rules"])
def test_sweeps_go_on_in_their_folders(name, enter):
    parts = enter("format_1_own")
    configs = parts.rules() if name == "sweep_of_rules" else [parts.base(), parts.base()]
    if name == "sweep":
        configs[1].algorithm.name = "mifa"
    folders = sorted(file.parent.name for file in pathlib.Path(name).glob("*/config.json"))
    before = [contents(pathlib.Path(name, folder)) for folder in folders]
    expected = pd.read_csv(f"{name}.csv")
    used = sorted(afl.run_sweep(configs, name, target=expected["target"][0])["folder"])
    if name == "sweep_of_rules":  # whose folders were named by digests of bytecode
        assert not set(used) & set(folders)
        assert [contents(pathlib.Path(name, folder)) for folder in folders] == before
    else:
        assert used == folders
        for folder in folders:
            assert "Resuming at round 3" in pathlib.Path(name, folder, "log.txt").read_text()
    found = pd.read_csv(f"{name}/comparison.csv")
    columns = ["runs", "finished", "test_accuracy", "target", "time_to_target"]
    pd.testing.assert_frame_equal(found[columns], expected[columns])


def test_a_checkpoint_that_format_1_wrote_under_brackets_is_recovered(enter):
    enter("format_1")
    step = checkpoints.latest(pathlib.Path("mifa/checkpoints"))
    (step / "arrays/manifest.ocdbt").unlink()  # Orbax left these two out there
    shutil.rmtree(step / "arrays/d")
    digests = json.loads((step / "digests.json").read_text())
    kept = {name: digest for name, digest in digests.items() if (step / name).exists()}
    (step / "digests.json").write_text(json.dumps(kept))
    succeeds("--workdir=mifa", "--config.stop.time=None")
    assert_as_uninterrupted("mifa")


def test_a_newer_format_is_refused(enter):
    enter("format_1")
    file = pathlib.Path("mifa/config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"format_version": 99}))
    assert "Upgrade afl_sim" in refused("--workdir=mifa")


def test_a_forecast_of_format_3_that_ignores_a_column_keeps_its_series(before):
    stored = json.loads((file := pathlib.Path("ignored_id/config.json")).read_bytes())
    assert afl.load_run("ignored_id").earlier_defaults["data.group_column"] is False
    stored["data_notes"].append("Each value of 'store_id' is a series of its own.")
    file.write_text(json.dumps(stored))
    assert "data.group_column" not in afl.load_run("ignored_id").earlier_defaults
