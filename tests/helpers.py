"""Small simulations and commands for the tests."""

import contextlib
import io
import json
import pathlib
import socket
import subprocess
import sys
import time
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import afl_sim as afl
from afl_sim import main
from afl_sim.experiment import cli
from afl_sim.experiment.checkpointing import checkpoints, packing

ROOT = pathlib.Path(__file__).parents[1]
FASHION_MNIST = pathlib.Path("/usr/share/datasets/fashion-mnist")
needs_fashion_mnist = pytest.mark.skipif(
    not FASHION_MNIST.exists(), reason="needs Debian's package dataset-fashion-mnist"
)


class Quadratics(NamedTuple):
    """Client i holds sizes[i] copies of f_i(x) = sum(a_i (x - c_i)^2) / 2: no sampling noise."""

    a: np.ndarray
    c: np.ndarray
    sizes: np.ndarray

    @classmethod
    def random(cls, clients, seed=0):
        rng = np.random.default_rng(seed)
        shape = (clients, 3)
        return cls(rng.uniform(0.5, 2, shape), rng.normal(size=shape), rng.integers(1, 6, clients))

    def simulation(self, schedule, algorithm, **options):
        owners = np.repeat(np.arange(len(self.sizes)), self.sizes)
        examples = {"a": np.float32(self.a[owners]), "c": np.float32(self.c[owners])}
        task = afl.Task(
            lambda key: jnp.zeros(self.a.shape[1]),
            lambda x, batch, key: (batch["a"] * (x - batch["c"]) ** 2).sum(axis=1) / 2,
        )
        data = afl.Data(examples, examples, owners)
        return afl.Simulation(task, data, schedule, algorithm, **options)


def generated(mode, clients, size, **clocks):
    make = afl.timing.asynchronous if mode == "async" else afl.timing.synchronous
    return make(afl.timing.Clocks(clients, **clocks), size)


def write_arrivals(path, clients):
    rows = "".join(f"{time + 1},{client}\n" for time, client in enumerate(clients))
    path.write_text(f"time,client\n{rows}")
    return path


def blobs(examples=120, shape=(4,), classes=3):
    """Arrays for an .npz, whose classes can be told apart."""
    rng = np.random.default_rng(0)
    y = np.arange(examples + 30) % classes
    x = np.float32(2 * rng.normal(size=(classes, *shape))[y] + rng.normal(size=(len(y), *shape)))
    return {"x_train": x[30:], "y_train": y[30:], "x_test": x[:30], "y_test": y[:30]}


def small_config(tmp_path, **settings):
    """Six clients on blobs. A setting's dots are written as two underscores."""
    if not (path := tmp_path / "blobs.npz").exists():
        np.savez(path, **blobs())
    config = afl.Config(num_clients=6, plots=False)
    config.data.path, config.stop.rounds = str(path), 8
    config.client.steps, config.client.batch_size = 3, 4
    for name, value in settings.items():
        *section, field = name.split("__")
        setattr(getattr(config, *section) if section else config, field, value)
    return config


def small_flags(tmp_path):
    return [
        f"--config.data.path={small_config(tmp_path).data.path}",
        "--config.num_clients=6",
        "--config.plots=false",
        "--config.stop.rounds=8",
        "--config.client.steps=3",
        "--config.client.batch_size=4",
    ]


def steps(sim, state, count):
    for _ in range(count):
        state, _ = sim.step(state)
    return state


def through_checkpoint(sim, state, folder):
    checkpoints.save(folder, checkpoints.Checkpoint(*packing.pack(state, None), b""))
    arrays, record, _ = checkpoints.load(checkpoints.latest(folder))
    return packing.unpack(arrays, record, sim.init())[0]


def assert_same_bits(first, second):
    assert jax.tree.leaves(first)
    jax.tree.map(np.testing.assert_array_equal, first, second)


def assert_close(first, second, tolerance=1e-5):
    assert jax.tree.leaves(first)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, tolerance, tolerance), first, second)


def assert_same_run(first, second):
    assert (first / "metrics.jsonl").read_bytes() == (second / "metrics.jsonl").read_bytes()
    one, other = afl.load_run(first), afl.load_run(second)
    assert_same_bits((one.params, one.best_params), (other.params, other.best_params))


def rows(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def summary(folder):
    return json.loads((folder / "summary.json").read_text())


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


class Ended(NamedTuple):
    returncode: int
    stdout: str
    stderr: str


def command(*arguments, module=main):
    """The command line in this process, which saves its start-up."""
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        code = cli.exit_code(lambda: module._command(list(map(str, arguments)), time.monotonic()))
    return Ended(code, out.getvalue(), err.getvalue())


def succeeds(*arguments, module=main):
    ended = command(*arguments, module=module)
    assert ended.returncode == 0, ended.stderr
    return ended.stdout


def refused(*arguments, module=main):
    ended = command(*arguments, module=module)
    assert ended.returncode == 2
    assert len(ended.stderr.splitlines()) <= 2
    return ended.stderr


def start(*arguments, module="afl_sim.main", **options):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, "-m", module, *map(str, arguments)], **pipes | options)


def finish(process):
    try:
        out, err = process.communicate(timeout=300)
    finally:
        process.kill()
    return Ended(process.returncode, out, err)


def wait_for(condition, process):
    deadline = time.monotonic() + 200
    while not condition():
        if process.poll() is not None or time.monotonic() > deadline:
            process.kill()
            pytest.fail(str(process.communicate()))
        time.sleep(0.02)


def has_rows(folder, count):
    file = folder / "metrics.jsonl"
    return lambda: file.exists() and file.read_bytes().count(b"\n") >= count


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


class Normed(nnx.Module):
    def __init__(self, input_shape, num_classes, rngs, momentum=0.0):
        self.norm = nnx.BatchNorm(input_shape[0], momentum=momentum, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)
        self.head = nnx.Linear(input_shape[0], num_classes, rngs=rngs)

    def __call__(self, x):
        return self.head(self.dropout(self.norm(x)))


def write_config(path, *lines):
    body = "".join(f"    {line}\n" for line in ["config = afl.Config()", *lines, "return config"])
    path.write_text(f"import jax\nimport afl_sim as afl\n\ndef get_config():\n{body}")
    return f"--config={path}"


def state_contents(state):
    clients = range(len(state.asm.lookup))
    own = [(state.memory(client), state.client_state(client)) for client in clients]
    for store in (store for store in state.nodes.values() if "model" in store.default):
        own += [store.get(index)["model"] for index in clients]  # of edges or peers
    return dict(state.versions.entries), own, state.asm.lookup, state.skipped_updates, state.time
