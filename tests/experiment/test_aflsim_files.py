"""The files and commands of the PyTorch AFL-Sim. Keys and defaults are those of its 1.0.0."""

import itertools

import pytest
import yaml
from helpers import refused, rows, small_config, succeeds, summary

import afl_sim as afl
from afl_sim.experiment.running.stopping import Deadline
from afl_sim.experiment.settings.config import settings

# Each key with its default, another value, our setting, and what that is then.
KEYS = {
    "data.dataset": ("mnist", "cifar100", "data.name", "cifar100"),
    "data.dirichlet_alpha": (0.1, 3, "data.alpha", 3),
    "data.split_seed": (42, 0, "data.seed", 0),
    "simulation.num_clients": (10, 25, "num_clients", 25),
    "simulation.timeout_seconds": (300.0, 7.5, "timeout", 7.5),
    "simulation.client_rate_std": (1.0, 0, "schedule.rate_sigma", 0),
    "simulation.rate_seed": (42, 1, "schedule.seed", 1),
    "simulation.torch_seed": (42, 2, "seed", 2),
    "simulation.device": ("auto", "mps", None, None),
    "model.model_name": ("cnn", "resnet18", "model.name", "resnet18"),
    "mem_strategy.type": ("disabled", "models", "algorithm.name", "area"),
    "comm_strategy.type": ("async", "async", "schedule.mode", "async"),
    "comm_strategy.buffer_size": (3, 40, "schedule.buffer_size", 40),
    "optimization.learning_rate": (0.1, 0.5, "client.learning_rate", 0.5 / 25),
    "optimization.weight_decay": (0.0, 0.01, "client.weight_decay", 0.01),
    "optimization.num_local_steps": (100, 6, "client.steps", 6),
    "optimization.batch_size": (32, 8, "client.batch_size", 8),
    "evaluation.batch_size": (32, 64, "eval_batch_size", 64),
    "evaluation.num_workers": (0, 4, None, None),
    "checkpoints.interval_seconds": (400.0, 30, "checkpoint.interval_seconds", 30),
    "checkpoints.keep_best": (False, True, "checkpoint.keep_best", True),
    "visualization.visualize_data_split": (False, True, "plots", True),
    "visualization.visualize_client_arrivals": (False, False, None, None),
}


def load(tmp_path, values):
    sections = {}
    for key, value in values.items():
        section, name = key.split(".")
        sections.setdefault(section, {})[name] = value
    (path := tmp_path / "theirs.yaml").write_text(yaml.safe_dump(sections))
    return afl.load_config(path)


def test_an_empty_file_has_its_defaults_and_only_a_timeout(tmp_path, caplog):
    (path := tmp_path / "empty.yml").write_text("# nothing\ndata:\n")
    config = afl.load_config(path)
    assert settings(config) == settings(load(tmp_path, {k: v[0] for k, v in KEYS.items()}))
    assert (config.stop.rounds, config.stop.time, config.timeout) == (None, None, 300)
    assert (config.algorithm.name, config.client.learning_rate) == ("plain", 0.01)
    assert "dropout 0.25, where it has 8 and 0.5" in caplog.text
    assert "only the timeout of 300 s" in caplog.text and "best model" not in caplog.text
    assert load(tmp_path, {"comm_strategy.type": "sync"}).schedule.sample_size == 3


def test_every_key_reaches_its_setting(tmp_path, caplog):
    found = settings(load(tmp_path, {key: entry[1] for key, entry in KEYS.items()}))
    expected = {setting: value for *_, setting, value in KEYS.values() if setting}
    assert {setting: found[setting] for setting in expected} == expected
    assert "2 groups, where its 1.0.0 has channels / 16" in caplog.text
    assert "no best model is kept unless data.validation_fraction" in caplog.text


def test_a_file_of_the_older_schema_keeps_its_keys(tmp_path, caplog):
    older = {"simulation.duration_sim_units": 50, "optimization.num_workers": 2}
    older |= {"model.stress_test": True, "model.model_name": "mobilenet_v2"}
    config = load(tmp_path, older)
    assert (config.stop.time, config.model.normalize) == (50, False)
    assert "only the timeout" not in caplog.text


def test_every_client_has_a_batch(tmp_path):
    config = load(tmp_path, {"model.model_name": "logreg", "simulation.num_clients": 15})
    config.data.name = "digits"
    assert afl.build(config).data.sizes.min() >= 32
    config.data.min_examples = 1
    assert afl.build(config).data.sizes.min() < 32


@pytest.mark.slow
def test_a_run_lasts_until_its_timeout_and_leaves_its_results(tmp_path, monkeypatch):
    """The timeout comes at the 60th look at the clock. A round of 20 takes 10 units of time."""
    looks = itertools.count(1)
    monkeypatch.setattr(Deadline, "near", lambda self, *sizes: next(looks) % 60 == 0)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "theirs.yaml").write_text(
        "model: {model_name: logreg}\nsimulation: {num_clients: 2, client_rate_std: 0}\n"
        "comm_strategy: {type: async, buffer_size: 20}\noptimization: {num_local_steps: 1}"
    )
    succeeds("run", "theirs.yaml", "--config.data.name=digits")
    (folder,) = (tmp_path / "outputs").iterdir()
    first, last = summary(folder), rows(folder)[-1]
    assert first["status"] == "timeout" and last["time"] > 100
    assert (first["round"], first["test_accuracy"]) == (last["round"], last["test_accuracy"])
    succeeds("resume", folder)
    assert summary(folder)["round"] > first["round"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("simulation: {num_client: 3}", "no key simulation.num_client. Did you mean"),
        ("simulation: {num_clients: 2.5}", "simulation.num_clients must be a whole number"),
        ("optimisation: {}", "Did you mean 'optimization'"),
        ("comm_strategy: {type: sync, buffer_size: 2}", "does not go with the type sync"),
        ("data: [", "cannot be read as YAML"),
        ("- data", "must hold sections"),
    ],
)
def test_a_wrong_yaml_file_gets_one_line(content, message, tmp_path):
    (path := tmp_path / "theirs.yaml").write_text(content)
    assert message in refused(f"--config={path}", "--dry_run")


def test_the_commands_of_afl_sim_run_and_resume(tmp_path):
    (path := tmp_path / "theirs.yaml").write_text(
        "model: {model_name: logreg, stress_test: true}\nmem_strategy: {type: gradients}\n"
        "simulation: {duration_sim_units: 1, num_clients: 4}\n"
        "optimization: {num_local_steps: 2, weight_decay: 1e-3}"
    )
    command = "run", path, "--output-dir", tmp_path / "out", "--config.data.name=digits"
    assert "mifa, 2 steps" in succeeds(*command, "--dry-run") and not (tmp_path / "out").exists()
    succeeds(*command, "--lr", "0.2", "--tag", "my try")
    (folder,) = tmp_path.glob("out/*-my try")
    client = afl.load_run(folder).config.client
    assert (client.learning_rate, client.weight_decay) == (0.05, 0.001)
    succeeds("resume", folder, "--sim-duration", "4", "--timeout=1000")
    assert 2 < summary(folder)["time"] <= 4
    assert "holds no run" in refused("resume", tmp_path / "out/none")


@pytest.mark.slow
def test_a_run_that_only_its_timeout_ends_has_a_last_row(tmp_path):
    config = small_config(tmp_path, stop__rounds=None, timeout=8, eval_every=10**9)
    config.schedule.buffer_size = 1
    run = afl.run_experiment(config, tmp_path / "run")
    assert run.summary["status"] == "timeout"
    assert list(run.metrics["round"]) == [run.summary["checkpoint"]]
