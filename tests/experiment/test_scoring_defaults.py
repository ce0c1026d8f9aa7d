"""A run is scored by the models in use, chooses nothing by the test set, and has its settings."""

import copy
import subprocess
import sys

import cloudpickle
import numpy as np
import pandas as pd
import pytest
from helpers import assert_close, assert_same_run, small_config, succeeds

import afl_sim as afl
from afl_sim import sweep

pytestmark = pytest.mark.slow


@pytest.fixture
def opposed(tmp_path):
    """Two sites whose labels contradict each other, so that no shared model can fit both."""
    x, site = np.random.default_rng(0).normal(size=200), np.arange(200) % 2
    table = pd.DataFrame(
        {"x": x, "client": np.array(["east", "west"])[site], "label": site ^ (x > 0)}
    )
    table.to_csv(tmp_path / "sites.csv", index=False)
    settings = {"schedule__mode": "sync", "schedule__sample_size": 2, "client__batch_size": 32}
    return small_config(
        tmp_path, data__path=str(tmp_path / "sites.csv"), model__name="mlp", **settings
    )


@pytest.mark.parametrize("name", ["fedper", "ditto"])
def test_a_method_is_scored_by_the_models_that_its_clients_use(name, opposed, tmp_path):
    opposed.schedule.latency_per_step = False  # or a sweep asks, as ditto's steps cost more
    personal = copy.deepcopy(opposed)
    personal.algorithm.name, opposed.algorithm.name = name, "fedavg"
    cells = afl.run_sweep({"fedavg": opposed, name: personal}, tmp_path / "sweep")
    run, data = afl.load_run(tmp_path / "sweep" / cells.folder[1]), afl.build(personal).data
    right = 0
    for client, site in enumerate(["east", "west"]):
        of_site = data.test_clients == client
        found = run.predictor(client=site).classify(data.test["x"][of_site]).astype(int)
        right += (found == data.test["y"][of_site]).sum()
    table = pd.read_csv(tmp_path / "sweep/comparison.csv")
    assert table.test_accuracy[1] == pytest.approx(right / 40)
    assert table.test_accuracy[1] > 0.85 and table.test_accuracy[0] < 0.7


def test_the_shared_model_is_scored_on_request_and_half_a_model_predicts_nothing(opposed):
    def rows(name):
        opposed.algorithm.name = name
        sim = afl.build(opposed)
        return sim.run(sim.init(), 3)[1]

    opposed.test_shared_model = True
    assert_close(rows("ditto"), rows("fedavg"))
    opposed.algorithm.name = "fedper"
    with pytest.raises(afl.InputError, match="Name a client"):
        (sim := afl.build(opposed)).predictor(sim.init())


@pytest.mark.parametrize("loss", [None, "mse"])
def test_no_model_is_chosen_by_the_test_set(loss, tmp_path):
    run = afl.run_experiment(small_config(tmp_path, model__loss=loss), tmp_path / "run")
    assert run.best_params is None and run.best_stats is None
    assert not [key for key in run.summary if key.startswith("best")]
    with pytest.raises(afl.InputError, match=r"data\.validation_fraction"):
        run.export(tmp_path / "best.safetensors", best=True)


@pytest.mark.parametrize("name", ["buffer_size", "sample_size"])
def test_one_name_of_b_holds_in_both_modes(name, tmp_path, caplog):
    for timing in ({"mode": "sync"}, {"mode": "async"}, {"policy": "ringmaster"}):
        settings = {f"schedule__{key}": value for key, value in (timing | {name: 3}).items()}
        assert afl.build(small_config(tmp_path, **settings)).schedule.buffer_size == 3
    assert not caplog.text
    both = small_config(tmp_path, schedule__buffer_size=2, schedule__sample_size=4)
    for both.schedule.mode, size in (("async", 2), ("sync", 4)):
        assert afl.build(both).schedule.buffer_size == size


PARTS = """
import jax
SCALE, OPTIONS = 1.0, {}

@jax.jit
def scaled(delta):
    return jax.tree.map(lambda d: SCALE * OPTIONS["scale"] * d, delta)
"""
STUDY = """
import afl_sim as afl
import scaling_parts

def transform(delta, arrival):
    import scaling_parts
    return scaling_parts.scaled(delta)

def get_config(scale=1.0):
    scaling_parts.SCALE = scaling_parts.OPTIONS["scale"] = scale
    config = afl.Config(plots=False)
    config.algorithm.transform, config.stop.rounds = transform, 2
    return config
"""


@pytest.fixture
def study(tmp_path):
    (tmp_path / "scaling_parts.py").write_text(PARTS)
    (tmp_path / "study.py").write_text(STUDY)
    return tmp_path / "study.py"


def first_step(config):
    sim = afl.build(config)
    return sim.run(sim.init(), 1)[0].params["bias"]


def test_each_cell_has_the_globals_of_its_own_get_config(study, tmp_path):
    flags = f"--config={study}", f"--workdir={tmp_path}/sweep", "--vary=extra.scale=0.1,2"
    succeeds(*flags, module=sweep)
    for scale in ("0.1", "2"):
        succeeds(flags[0], f"--workdir={tmp_path}/{scale}", f"--config.extra.scale={scale}")
        assert_same_run(tmp_path / scale, tmp_path / f"sweep/extra.scale={scale},seed=0")
    configs = [afl.load_config(study, **extra) for extra in ({}, {"scale": 0.5}, {"scale": 2})]
    whole, half, double = map(first_step, configs)
    assert_close((half, double), (whole / 4, whole * 4))


def test_a_cell_has_them_in_another_process_too(study):
    config = afl.load_config(study, scale=2)
    code = """
import pickle, sys
pickle.loads(sys.stdin.buffer.read())
import scaling_parts
assert scaling_parts.SCALE == 2
"""
    subprocess.run([sys.executable, "-c", code], input=cloudpickle.dumps(config), check=True)


def test_a_huge_loss_is_printed_briefly(tmp_path):
    config = small_config(tmp_path, stop__rounds=2)
    config.model.task = afl.Task(lambda key: 0.0, lambda w, batch, key: 4.3e36 + 0 * w * batch["y"])
    log = (afl.run_experiment(config, tmp_path / "run").path / "log.txt").read_text()
    assert "test_loss 4.3e+36," in log and max(map(len, log.replace("/", " ").split())) < 36
