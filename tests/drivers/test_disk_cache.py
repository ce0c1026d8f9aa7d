"""What is kept on disk spares a second start its waiting, and never changes a result."""

import os
import pickle
import runpy
import subprocess
import sys
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import assert_same_bits, assert_same_run, small_config
from jax.experimental.compilation_cache import compilation_cache
from jax.flatten_util import ravel_pytree

import afl_sim as afl
from afl_sim.base import cache, compiling

FLAX = """
import jax.numpy as jnp
import optax
from flax import nnx

class Net(nnx.Module):
    def __init__(self, shape, outputs, rngs):
        self.layer = nnx.Linear(shape[0], outputs, rngs=rngs)

    def __call__(self, x):
        return self.layer(jnp.tanh(x))

def scaled(factor):
    return lambda gradient, params, local: optax.tree.scale(factor, gradient)

def change(config):
    config.model.module, config.client.rule = Net, scaled(0.5)
"""
TORCH = """
import torch

GAIN, LARGE = 2.0, 99

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.shift = torch.nn.Linear(4, 3), torch.tensor([1.0, 2, 3, 4])

    def forward(self, x):
        x = x.flip(1) if x.shape[0] > LARGE else x
        return self.layer(GAIN * torch.tanh(x + self.shift))

def change(config):
    config.model.module, config.client.batch_size = Net, 8
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """An empty cache, without JAX's own in front of it."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")
    jax.config.update("jax_enable_compilation_cache", False)
    compilation_cache.reset_cache()
    yield tmp_path / "cache/afl_sim/code"
    jax.config.update("jax_enable_compilation_cache", True)
    compilation_cache.reset_cache()


def trained(tmp_path, source):
    """The parameters after two rounds, and how many entries that has written."""
    (tmp_path / "user.py").write_text(source)
    config = small_config(tmp_path, execution__compiled=True)
    runpy.run_path(tmp_path / "user.py")["change"](config)
    with mock.patch.object(cache, "write", wraps=cache.write) as write:
        sim = afl.build(config)
        return ravel_pytree(sim.run(sim.init(), 2)[0].params)[0], write.call_count


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "edits"),
    [
        (FLAX, {"jnp.tanh": "jnp.sin", "scaled(0.5)": "scaled(0.7)", "(factor, g": "(-factor, g"}),
        (TORCH, {"torch.tanh": "torch.sin", "2.0, 99": "3.0, 99", "3, 4])": "3, 5])", "99": "6"}),
    ],
    ids=["flax", "torch"],
)
def test_each_edit_gives_what_it_gives_without_a_cache(source, edits, folder, tmp_path):
    if source is TORCH:
        pytest.importorskip("torch")
    (first, written), (again, rewritten) = (trained(tmp_path, source) for _ in range(2))
    assert written and not rewritten
    assert_same_bits(first, again)
    for old, new in edits.items():
        edited, _ = trained(tmp_path, source.replace(old, new))
        with mock.patch.dict(os.environ, {cache.LIMIT: "0"}):
            assert_same_bits(edited, trained(tmp_path, source.replace(old, new))[0])
        assert not np.allclose(edited, first, 1e-3, 1e-5)


@pytest.mark.slow
def test_an_edited_backward_is_checked_again(folder, tmp_path):
    """Its forward is the same, and so is its graph."""
    torch = pytest.importorskip("torch")

    def build(factor):
        class Same(torch.autograd.Function):
            forward = staticmethod(lambda context, x: x + 0)
            backward = staticmethod(lambda context, gradient: factor * gradient)

        class Net(torch.nn.Linear):
            def forward(self, x):
                return Same.apply(super().forward(x))

        torch.manual_seed(0)
        return afl.build(small_config(tmp_path, model__module=Net(4, 3)))

    build(1)
    with mock.patch.object(torch.export, "export", side_effect=AssertionError):
        build(1)
        with pytest.raises(afl.InputError, match="gradient for 'bias' would differ"):
            build(2)


def test_calls_that_are_exported_otherwise_have_other_keys():
    torch = pytest.importorskip("torch")
    from afl_sim.pytorch.rehearsals import rehearse

    def key(change):
        class Net(torch.nn.Linear):
            def forward(self, x):
                return change(super().forward(x))

        return rehearse(Net(2, 2), {"x": torch.zeros(4, 2)}).key

    changes = [
        lambda z: z * 1.0,
        lambda z: z * (1.001 if torch.compiler.is_exporting() else 1.0),
        torch.no_grad()(lambda z: z * 1.0),
        torch.inference_mode()(lambda z: z * 1.0),
        lambda z: z.detach(),
        lambda z: z.data,
    ]
    assert len(set(map(key, changes * 2))) == len(changes)


def doubled(x, gain=2):
    return np.asarray(compiling.KeptJit(lambda x: gain * jnp.sin(x))(x))


class Planted:
    def __reduce__(self):
        return pytest.fail, ("An entry was unpickled.",)


@pytest.mark.parametrize("harm", ["cut", "flipped", "swapped", "pickled", "sealed", "folder"])
def test_a_damaged_or_foreign_entry_is_rebuilt(harm, folder):
    x = np.float32([1, 2])
    doubled(x, gain=3)
    (other,) = folder.iterdir()
    doubled(x)
    (entry,) = set(folder.iterdir()) - {other}
    whole, planted = entry.read_bytes(), pickle.dumps(Planted())
    flipped = whole[:-99] + bytes([whole[-99] ^ 1]) + whole[-98:]
    contents = {"cut": whole[:999], "flipped": flipped, "swapped": other.read_bytes()}
    entry.write_bytes(contents.get(harm, planted))
    if harm == "sealed":
        cache.write(entry.name, planted)
    if harm == "folder":
        entry.unlink(), entry.mkdir()
    np.testing.assert_allclose(doubled(x), 2 * np.sin(x), 1e-6)
    assert harm == "folder" or len(cache.read(entry.name)) > 999


def test_the_key_covers_the_shapes_the_versions_and_the_processor(folder):
    for x in (np.zeros(2, "f"), np.ones(2, "f"), np.zeros(3, "f")):
        doubled(x)
    assert len(list(folder.iterdir())) == 2
    keys = set()
    for target in ("importlib.metadata.version", "afl_sim.base.cache._processor", "os.getlogin"):
        cache._setting.cache_clear()
        with mock.patch(target, return_value="another"):
            keys.add(cache.key())
    assert len(keys) == 3 and cache.key() in keys


def test_the_entries_that_were_unused_for_longest_go(folder, monkeypatch):
    monkeypatch.setenv(cache.LIMIT, "0.0000035")  # three of them
    for age, key in enumerate("abc"):
        cache.write(key, bytes(1000))
        os.utime(folder / key, (age, age))
    cache.read("a"), cache.write("d", bytes(1000)), cache.write("large", bytes(4000))
    assert sorted(path.name for path in folder.iterdir()) == ["a", "c", "d"]
    monkeypatch.setenv(cache.LIMIT, "2 GB")
    with pytest.raises(afl.InputError, match="AFL_SIM_CACHE_GB must be a number"):
        doubled(np.float32(1))


def test_jaxs_own_cache_takes_the_kernels_if_it_is_on(folder):
    doubled(x := np.float32([1, 2, 3]))
    jax.config.update("jax_enable_compilation_cache", True)
    compilation_cache.reset_cache()
    with mock.patch.object(cache, "read", side_effect=AssertionError):
        for _ in range(2):  # of which the second loads what the first has stored
            np.testing.assert_allclose(doubled(x), 2 * np.sin(x), 1e-6)


def test_a_run_needs_no_cache(folder, tmp_path):
    (tmp_path / "cache").write_text("a file, where the folder would be")
    assert doubled(np.float32(0)) == 0


@pytest.mark.parametrize("way", ["as arguments", "without rewrites", "behind a derivative"])
def test_rows_that_a_function_closes_over_are_not_kept(way, folder, tmp_path):
    rows, ids = np.random.default_rng(1).normal(size=(3, 4)).astype("f"), np.int32([70707, 90909])

    def loss(w, batch, key):
        inner = jax.custom_jvp(lambda x: jax.jit(lambda x: x @ rows.T)(x))
        inner.defjvp(lambda xs, ts: (inner(*xs), ts[0] @ rows.T))
        inner = inner if way == "behind a derivative" else inner.fun
        return inner(batch["x"] * w).sum(axis=1) + (batch["y"][:, None] % ids).sum(axis=1)

    task = afl.Task(lambda key: jax.jit(lambda: jnp.sin(rows[0]))(), loss)
    config = small_config(tmp_path, model__task=task, execution__rewrite=way != "without rewrites")
    settings = dict(jax.config.values)
    afl.run_experiment(config, tmp_path / "run")
    assert jax.config.values == settings
    kept = b"".join(path.read_bytes() for path in folder.glob("*"))
    assert (b"_some_arrivals" in kept) == (way == "as arguments")
    assert not any(secret.tobytes() in kept for secret in (*rows, ids))


def test_a_model_begins_with_the_bits_of_a_plain_call(folder):
    def init(key):
        return nnx.to_pure_dict(nnx.state(afl.models.MLP((5,), 3, nnx.Rngs(key)), nnx.Param))

    assert_same_bits(compiling.eagerly(init, jax.random.key(3)), init(jax.random.key(3)))


def test_a_tasks_own_init_is_called_once_and_with_values(tmp_path):
    keys = []

    def init(key):
        keys.append(np.asarray(jax.random.key_data(key)))
        return jnp.zeros(4)

    task = afl.Task(init, lambda w, batch, key: batch["x"] @ w)
    afl.build(small_config(tmp_path, model__task=task, data__standardize=True))
    assert len(keys) == 1


RUN = """
import sys
import afl_sim as afl

path, rounds, workdir = sys.argv[1:]
config = afl.Config(num_clients=6, plots=False)
config.data.path, config.stop.rounds, config.model.name = path, int(rounds), "mlp"
afl.run_experiment(config, workdir)
"""


@pytest.mark.slow
def test_processes_share_it_and_resume_to_the_bit_warm_and_cold(folder, tmp_path):
    def together(*runs):
        command = [sys.executable, "-c", RUN, small_config(tmp_path).data.path]
        started = [
            subprocess.Popen([*command, rounds, tmp_path / name], env=os.environ | variables)
            for name, rounds, variables in runs
        ]
        assert [process.wait() for process in started] == [0] * len(runs)

    def entries():
        return {path.name: path.stat().st_ino for path in folder.iterdir()}

    together(("warm", "3", {}), ("cold", "3", {}))
    before = entries()
    together(("whole", "6", {}), ("cold", "6", {"XDG_CACHE_HOME": str(tmp_path / "empty")}))
    assert entries() == before and len(before) > 5
    together(("warm", "6", {}))
    for name in ("warm", "cold"):
        assert_same_run(tmp_path / name, tmp_path / "whole")
