"""A resume compares users' code by what it computes."""

import json
import re
import sys

import numpy as np
import pytest
from helpers import (
    assert_same_run,
    blobs,
    contents,
    finish,
    refused,
    rows,
    small_flags,
    start,
    succeeds,
    summary,
    write_config,
)

pytestmark = pytest.mark.slow

STUDY = """
import argparse, collections, os, pathlib
import jax, jax.numpy as jnp, numpy as np, optax
from flax import nnx
import afl_sim as afl

ARGS = argparse.Namespace(gain=0.5)
GROUPS = [[1, 2], [3]]
TABLE = np.array([1.0, 0.25])
QUEUE = collections.deque([0.75])

class Rule:
    def __init__(self):
        self._objective = 0.625

    def __call__(self, deltas, arrivals):
        "The mean."
        import neighbour
        scale = ARGS.gain * self._objective * neighbour.GAIN * len(GROUPS[0]) * QUEUE[0]
        weights = jnp.asarray(TABLE)[jnp.minimum(arrivals.staleness, 1)]
        weights = jax.lax.cond(weights.sum() > 0, lambda w: w / 5, lambda w: w, weights)
        return jax.tree.map(lambda d: scale * jnp.tensordot(weights, d, 1), deltas)

@jax.custom_vjp
def squash(x):
    return jnp.tanh(x)

squash.defvjp(lambda x: (jnp.tanh(x), None), lambda _, g: (0.875 * g,))

class Net(nnx.Module):
    def __init__(self, shape, classes, rngs):
        start = nnx.initializers.normal(0.125)
        self.head = nnx.Linear(4, classes, kernel_init=start, rngs=rngs)

    def __call__(self, x):
        return squash(self.head(x))

def latency(rng, client, mean):
    return mean * rng.gamma(2.5)

def get_config():
    config = afl.Config()
    config.algorithm.aggregator = afl.aggregators.buffered(Rule())
    config.model.module, config.schedule.latency = Net, latency
    config.model.metrics = {"sure": lambda out, y: out.max(-1) > 0.375}
    config.client.optimizer = lambda rate: optax.sgd(rate, momentum=0.0625)
    config.client.learning_rate = lambda version: 0.05 * 0.96875**version
    return config
"""
RULE, MODEL = "algorithm.aggregator", "model.module"


class Study:
    """A config file with a module beside it, and its run of three rounds."""

    def __init__(self, folder):
        self.folder, self.run = folder, folder / "run"
        self.write()
        self.flags = f"--config={folder / 'study.py'}", *small_flags(folder)
        succeeds(*self.flags, f"--workdir={self.run}", "--config.stop.rounds=3")
        self.resume = f"--workdir={self.run}", "--config.stop.rounds=8"

    def write(self, old="", new=""):
        files = {"study.py": STUDY, "neighbour.py": "GAIN = 1.5\n"}
        assert any(old in text for text in files.values())
        for name, text in files.items():
            (self.folder / name).write_text(text.replace(old, new))
        sys.modules.pop("neighbour", None)  # as in a new process

    def pretend(self, **versions):
        stored = json.loads((self.run / "config.json").read_text())
        stored["versions"] |= versions
        (self.run / "config.json").write_text(json.dumps(stored))


@pytest.fixture(autouse=True)
def isolated_imports(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)


@pytest.fixture(scope="module")
def shared_study(tmp_path_factory):
    return Study(tmp_path_factory.mktemp("study"))


@pytest.fixture
def study(tmp_path):
    return Study(tmp_path)


@pytest.mark.parametrize(
    ("old", "new", "setting"),
    [
        ("gain=0.5", "gain=0.9", RULE),
        ("GAIN = 1.5", "GAIN = 1.9", RULE),
        ("_objective = 0.625", "_objective = 0.9", RULE),
        ("[[1, 2], [3]]", "[[1], [2, 3]]", RULE),
        ("[1.0, 0.25]", "[0.25, 1.0]", RULE),
        ("deque([0.75])", "deque([0.9])", RULE),
        ("w / 5", "5 / w", RULE),
        ("buffered(Rule())", "buffered(Rule(), 0.5)", RULE),
        ("0.875 * g", "g", MODEL),
        ("normal(0.125)", "normal(0.25)", MODEL),
        ("> 0.375", "> 0.5", "model.metrics"),
        ("momentum=0.0625", "momentum=0.5", "client.optimizer"),
        ("0.96875", "0.5", "client.learning_rate"),
        ("gamma(2.5)", "gamma(2.6)", "schedule.latency"),
    ],
)
def test_an_edit_that_changes_results_is_refused_by_name(old, new, setting, shared_study):
    before = contents(shared_study.run)
    shared_study.write(old, new)
    suspects = re.search("source of (.*) has changed", refused(*shared_study.resume))[1].split(
        " or "
    )
    assert setting in suspects and (RULE in suspects) == (setting == RULE)
    assert contents(shared_study.run) == before


def test_edits_that_change_nothing_resume_to_the_same_bytes(study):
    succeeds(*study.flags, f"--workdir={study.folder}/whole")
    edits = [
        ('"The mean."', '"A weighted mean."'),
        ("jnp.tensordot(weights, d, 1)", "(lambda w: jnp.tensordot(w, d, 1))(weights)"),
        (
            "jnp.tensordot(weights, d, 1)",
            "jax.jit(lambda w: jnp.tensordot(w, d, 1))(weights)",
        ),
        ("        import neighbour", "        import neighbour; unused = arrivals.size + 1"),
        ("return mean * rng.gamma(2.5)", "draw = rng.gamma(2.5); return draw * mean"),
    ]
    for rounds, edit in enumerate(edits, 4):
        study.write(*edit)
        succeeds(f"--workdir={study.run}", f"--config.stop.rounds={rounds}")
    assert_same_run(study.folder / "whole", study.run)
    assert summary(study.run)["warnings"] == []


def test_a_deliberate_change_is_allowed_once_and_recorded(study):
    before = rows(study.run)
    study.write("gain=0.5", "gain=0.9")
    succeeds(*study.resume, "--config.checkpoint.allow_changed_code")
    assert rows(study.run)[:3] == before and len(rows(study.run)) == 8
    succeeds(f"--workdir={study.run}", "--config.stop.rounds=9")
    stored = json.loads((study.run / "config.json").read_text())
    assert stored["code_changes"] == [{"arrivals": 15, "settings": [RULE]}]
    assert "changed after arrival 15" in summary(study.run)["warnings"][0]
    study.write("gain=0.5", "gain=0.7")
    assert "allow_changed_code" in refused(f"--workdir={study.run}", "--config.stop.rounds=10")


def test_the_past_of_a_schedule_cannot_be_changed_even_on_purpose(study):
    study.write("gamma(2.5)", "gamma(2.6)")
    message = refused(*study.resume, "--config.checkpoint.allow_changed_code")
    assert "no longer gives its arrivals" in message and "schedule.latency" in message


@pytest.mark.parametrize("edit", [("gain=0.5", "gain=0.9"), ("w / 5", "w / 6")])
def test_under_another_jax_a_replay_decides(edit, study, caplog):
    study.pretend(jax="0.1.0")
    study.write(*edit)
    assert "round 1 now gives other losses" in refused(*study.resume)
    study.write()
    stored = json.loads((study.run / "config.json").read_text())
    stored["computations"]["server"] = "as another JAX traced it"
    (study.run / "config.json").write_text(json.dumps(stored))
    succeeds(*study.resume)
    assert f"a change to {RULE} may go unseen" in caplog.text
    assert "a replay to round 3" in caplog.text


def test_a_config_imports_the_modules_beside_it(tmp_path):
    for name, steps in (("first", 2), ("second", 7)):
        (tmp_path / name).mkdir()
        (tmp_path / name / "parts.py").write_text(f"STEPS = {steps}\n")
        flag = write_config(
            tmp_path / name / "own.py", "import parts", "config.client.steps = parts.STEPS"
        )
        assert f"{steps} steps" in succeeds(flag, "--dry_run")
    ended = finish(start("--config=first/own.py", "--dry_run", cwd=tmp_path))
    assert "2 steps" in ended.stdout, ended.stderr


def test_custom_code_resumes_from_its_file_unless_it_has_changed(tmp_path):
    def write(helper="d.mean(0)", factor=0.5, rate=1.0, comment=""):
        return write_config(
            tmp_path / "c.py",
            f"factor = {factor}{comment}",
            f"helper = lambda d: factor * config.client.steps * {helper}",
            f"rule = afl.aggregators.buffered(lambda d, a: jax.tree.map(helper, d), {rate})",
            "config.algorithm.aggregator = rule",
        )

    folder, flags = f"--workdir={tmp_path}/cut", small_flags(tmp_path)
    succeeds(write(), *flags, f"--workdir={tmp_path}/whole")
    assert finish(start(write(), *flags, folder, "--config.stop.rounds=3")).returncode == 0
    for change in ({"helper": "d.max(0)"}, {"factor": 0.6}, {"rate": 2.0}):
        write(**change)
        assert "source of algorithm.aggregator has changed" in refused(folder)
    (tmp_path / "c.py").unlink()
    assert "--config=FILE" in refused(folder)
    write(comment="  # only a comment\n")
    succeeds(folder, "--config.stop.rounds=8")
    assert_same_run(tmp_path / "whole", tmp_path / "cut")


MODELS = {
    "nnx": """
class Net(nnx.Module):
    def __init__(self, shape, classes, rngs):
        self.head = nnx.Linear(4, classes, rngs=rngs)
    def __call__(self, x):
        return self.head(nnx.relu(x))
MODEL = Net
""",
    "linen": """
class Net(linen.Module):
    width: int = 3
    @linen.compact
    def __call__(self, x):
        return linen.Dense(self.width)(linen.relu(x))
MODEL = Net()
""",
}


@pytest.mark.parametrize("api", MODELS)
@pytest.mark.long_cases("linen")
def test_a_changed_model_is_refused(api, tmp_path):
    flag = write_config(file := tmp_path / "c.py", "config.model.module = MODEL")
    file.write_text(f"from flax import linen, nnx\n{MODELS[api]}{file.read_text()}")
    succeeds(flag, *small_flags(tmp_path), f"--workdir={tmp_path}/run")
    assert finish(start(f"--workdir={tmp_path}/run")).returncode == 0
    file.write_text(file.read_text().replace("relu", "gelu"))
    assert "source of model.module has changed" in refused(f"--workdir={tmp_path}/run")


def test_settings_that_a_function_reads_are_part_of_it(tmp_path):
    np.savez(tmp_path / "blobs.npz", **blobs(), client=np.arange(120) % 3)
    flags = small_flags(tmp_path)
    file = write_config(
        tmp_path / "a.py", "config.client.learning_rate = lambda v: 1 / config.stop.rounds"
    )
    succeeds(file, *flags, f"--workdir={tmp_path}/a")
    assert "or a value that it reads" in refused(
        f"--workdir={tmp_path}/a", "--config.stop.rounds=9"
    )
    file = write_config(
        tmp_path / "b.py", "config.client.learning_rate = lambda v: 0.1 / config.num_clients"
    )
    succeeds(file, *flags, f"--workdir={tmp_path}/whole")
    succeeds(file, *flags, f"--workdir={tmp_path}/cut", "--config.stop.rounds=3")
    succeeds(f"--workdir={tmp_path}/cut", "--config.stop.rounds=8")
    assert_same_run(tmp_path / "whole", tmp_path / "cut")
