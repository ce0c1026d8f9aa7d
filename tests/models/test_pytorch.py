"""PyTorch modules, against plain PyTorch."""

import copy
import subprocess
import sys

import jax
import numpy as np
import pytest
from helpers import assert_close, assert_same_run, generated, small_config, small_flags, succeeds

import afl_sim as afl

torch = pytest.importorskip("torch", reason="needs the extra `torch`")
pytestmark = pytest.mark.slow

from torch import nn  # noqa: E402
from torch_modules import DRAWS, EQUAL, REFUSED, TOKENS, Around  # noqa: E402


def simulation(module, shape, client, count=5):
    rng = np.random.default_rng(0)
    x = (
        rng.integers(7, size=(count, *shape))
        if shape == TOKENS
        else rng.normal(size=(count, *shape))
    )
    examples = {"x": x.astype("int32" if shape == TOKENS else "float32"), "y": np.arange(count) % 3}
    task = afl.flax_task(module, shape, input_dtype=examples["x"].dtype)
    data = afl.Data(examples, examples, np.zeros(count, int))
    return afl.Simulation(task, data, generated("sync", 1, 1), afl.algorithms.fedavg(client))


def train(module, x, y, batches):
    optimizer = torch.optim.SGD(module.parameters(), 0.1)
    x = torch.tensor(np.moveaxis(x, -1, 1).copy() if x.ndim > 3 else x)
    for rows in batches:
        optimizer.zero_grad()
        nn.functional.cross_entropy(module(x[rows]), torch.tensor(y[rows])).backward()
        optimizer.step()
    return nn.functional.cross_entropy(module.eval()(x), torch.tensor(y)).item()


def assert_trained_alike(sim, module, batches):
    state, rows = sim.run(sim.init(), 1)
    loss = train(module, sim.data.train["x"], sim.data.train["y"], batches)
    found, expected = state.params | state.stats, module.state_dict()
    assert set(state.params) == {k for k, p in module.named_parameters() if p.requires_grad}
    assert_close(found, {name: expected[name].numpy() for name in found}, 1e-4)
    assert rows[0]["test_loss"] == pytest.approx(loss, 1e-4)


@pytest.mark.parametrize("name", EQUAL)
@pytest.mark.long_cases(
    "gru",
    "rnn",
    "decoder",
    "vision",
    "cell",
    "unet",
    "volumes",
    "experts",
    "mobile",
    "cdist",
    "median",
    "bucketize",
    "solve",
    "rfft",
    "unpool",
    "grid_sample",
    "histc",
    "fine-tuned",
)
def test_local_steps_equal_a_plain_loops(name):
    torch.manual_seed(0)
    make, shape = EQUAL[name]
    module = make()
    if any(map(nn.parameter.is_lazy, module.parameters())):
        module(torch.zeros(2, *(shape[-1:] + shape[:-1] if len(shape) > 2 else shape)))
    sim = simulation(module, shape, afl.Client(steps=3, batch_size=None, learning_rate=0.1))
    assert_trained_alike(sim, module, [np.arange(5)] * 3)


def test_batch_norm_leaves_the_filler_of_a_short_batch_out():
    module = EQUAL["normed"][0]()
    sim = simulation(module, (4,), afl.Client(epochs=1, batch_size=8, learning_rate=0.1))
    assert_trained_alike(sim, module, [np.arange(5)])


@pytest.mark.parametrize("words", REFUSED)
def test_what_would_differ_is_refused_in_one_line(words):
    with pytest.raises(afl.InputError, match=words) as caught:
        simulation(Around(REFUSED[words]), (4,), afl.Client())
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize("layer", [nn.Dropout(0.25), nn.Dropout2d(0.25)])
def test_dropout_draws_anew_at_its_rate_and_only_in_training(layer):
    module = nn.Sequential(nn.PReLU(), layer, nn.Flatten())
    task = afl.flax_task(module, (1, 1, 4000), loss=lambda outputs, y: outputs)
    batch = {"x": np.ones((2, 1, 1, 4000), np.float32), "y": np.zeros(2)}
    model = task.init(None)
    first, second = (task.loss(*model, batch, jax.random.key(k))[0] for k in (0, 1))
    assert_close(np.unique(first), np.array([0, 4 / 3]))
    assert np.mean(first == 0) == pytest.approx(0.25, abs=0.02)
    assert np.mean((first == 0) & (second == 0)) == pytest.approx(1 / 16, abs=0.01)
    assert (task.metrics(*model, batch)["loss"] == 1).all()


@pytest.mark.parametrize("name", DRAWS)
def test_draws_pass_the_check_and_have_their_laws_moments(name):
    function, mean, variance = DRAWS[name]
    module = Around(function)
    module.first = module.head = nn.Identity()
    task = afl.flax_task(module, (4000,), loss=lambda outputs, y: outputs)
    batch = {"x": -np.ones((4, 4000), np.float32), "y": np.zeros(4)}
    model, data = task.init(None), afl.Data(batch, batch, np.zeros(4, int))
    task.check(*model, batch, data, False)
    first, second = (task.loss(*model, batch, jax.random.key(k))[0] for k in (0, 1))
    assert (first.mean(), first.var()) == pytest.approx((mean, variance), rel=0.1)
    assert (first != second).mean() > 0.3


class Normed(nn.Module):
    def __init__(self, function, width=4):
        super().__init__()
        self.function, self.norm, self.head = function, nn.BatchNorm1d(width), nn.Linear(4, 3)
        self.table = nn.Parameter(torch.randn(8, 4))

    def forward(self, x):
        return self.head(self.function(self, x).tanh().mean(1))


SHORT = afl.Client(epochs=1, batch_size=8, learning_rate=0.1)


@pytest.mark.parametrize(
    "function",
    [
        lambda net, x: net.norm(x.permute(1, 2, 0)).permute(2, 0, 1),
        lambda net, x: net.norm(x.flatten(0, 1)).view(x.shape),
        lambda net, x: x * net.norm(net.table)[:2],
    ],
    ids=["time first", "flattened", "a table"],
)
def test_batch_norm_finds_the_examples_of_a_short_batch(function):
    module = Normed(function)
    assert_trained_alike(simulation(module, (2, 4), SHORT), module, [np.arange(5)])


@pytest.mark.parametrize(
    "function",
    [
        lambda net, x: net.norm(x.transpose(0, 1).flatten(0, 1)).view(2, -1, 4).transpose(0, 1),
        lambda net, x: x - x.mean(0),
    ],
)
def test_a_module_that_would_see_the_filler_is_refused_only_where_there_is_any(function):
    with pytest.raises(afl.InputError, match="short last batch"):
        simulation(module := Normed(function), (2, 4), SHORT)
    sim = simulation(module, (2, 4), SHORT.replace(batch_size=5))
    assert_trained_alike(sim, module, [np.arange(5)])


class OnIds(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.embed = function, nn.Embedding(10, 3)

    def forward(self, ids):
        return self.function(self, ids).sum(1)


@pytest.mark.parametrize(
    ("function", "odd", "words"),
    [
        (
            lambda net, ids: net.embed(ids),
            499,
            "has 10 rows, but the data makes it look up row 499",
        ),
        (lambda net, ids: net.embed(ids), -1, "look up row -1"),
        (lambda net, ids: net.embed(ids.cumsum(1)), 9, "look up row 10"),
        (lambda net, ids: net.embed.weight[ids], 10, "out of bounds"),
        (
            lambda net, ids: nn.functional.one_hot(ids, 10).float() @ net.embed.weight,
            10,
            "fails on",
        ),
        (lambda net, ids: net.embed(ids * 1000003 % 7), 3000, "more than 32 bits"),
    ],
)
def test_one_id_that_pytorch_would_treat_otherwise_is_refused(function, odd, words):
    def built(last):
        train = {"x": np.ones((600, 2), np.int32), "y": np.arange(600) % 3}
        test = {"x": train["x"].copy(), "y": train["y"]}
        test["x"][-2, 1] = last
        task = afl.flax_task(OnIds(function), (2,), input_dtype="int32")
        data = afl.Data(train, test, np.zeros(600, int))
        return afl.Simulation(task, data, generated("sync", 1, 1), afl.algorithms.fedavg(SHORT))

    built(8)
    with pytest.raises(afl.InputError, match=words):
        built(odd)


def test_the_check_sees_the_datas_extremes_at_full_precision(monkeypatch):
    class Clipped(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(x)
            return x.clone()

        @staticmethod
        def backward(context, gradient):
            return gradient * (context.saved_tensors[0].abs() < 20)

    examples = {"x": np.ones((99, 4), np.float32), "y": np.arange(99) % 3}
    examples["x"][41] = 1000
    task, data = afl.flax_task(Around(Clipped.apply), (4,)), afl.Data(examples, examples, [0] * 99)
    seen, jit = [], jax.jit
    monkeypatch.setattr(
        jax, "jit", lambda f: seen.append(jax.config.jax_default_matmul_precision) or jit(f)
    )
    with pytest.raises(afl.InputError, match="would differ from PyTorch's"):
        task.check(*task.init(None), examples, data, False)
    assert set(seen) == {"highest"}


CONFIG = """
import afl_sim as afl
from torch import nn

def get_config():
    config = afl.Config()
    layers = nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.1), nn.Linear(8, 3)
    config.model.module, config.data.standardize = nn.Sequential(*layers), False
    return config
"""


def test_a_config_file_resumes_and_gives_its_module_back(tmp_path):
    (file := tmp_path / "net.py").write_text(CONFIG)
    flags = f"--config={file}", *small_flags(tmp_path)
    succeeds(*flags, f"--workdir={tmp_path}/whole")
    succeeds(*flags, "--config.stop.rounds=3", f"--workdir={tmp_path}/cut")
    succeeds("--config.stop.rounds=8", f"--workdir={tmp_path}/cut")
    assert_same_run(tmp_path / "whole", tmp_path / "cut")
    run, arrays = afl.load_run(tmp_path / "cut"), np.load(tmp_path / "blobs.npz")
    module = run.torch_module()
    loss = train(copy.deepcopy(module), arrays["x_test"], arrays["y_test"], [])
    assert loss == pytest.approx(run.metrics.test_loss.iloc[-1], 1e-4)
    safetensors = pytest.importorskip("safetensors.torch")
    safetensors.save_file(module.state_dict(), tmp_path / "own.safetensors")
    config = afl.load_config(file)
    config.data.path, config.model.initial = run.config.data.path, tmp_path / "own.safetensors"
    sim = afl.build(config)
    assert sim.evaluate(sim.init())["test_loss"] == pytest.approx(loss, 1e-4)


def test_personal_layers_the_scan_and_privacy_take_a_module(tmp_path):
    config = small_config(tmp_path, model__module=EQUAL["normed"][0](), algorithm__name="fedbn")
    sim = afl.build(config)
    state, _ = sim.run(sim.init(), 3)
    assert_close(sim.scan(sim.plan(3))[0].params, state.params, 1e-4)
    assert (state.params["1.weight"] == 1).all() and (
        state.params["3.bias"] != sim.init().params["3.bias"]
    ).all()
    config.algorithm.name, config.data.standardize = "fedavg", False
    config.privacy.clip, config.privacy.noise_multiplier = 1, 1
    with pytest.raises(afl.InputError, match="BatchNorm's"):
        afl.build(config)
    config.model.module = nn.Linear(4, 3)
    sim = afl.build(config)
    assert sim.run(sim.init(), 2)[1][-1]["epsilon"] > 0


def test_nothing_imports_torch_unasked_and_its_absence_gets_one_line():
    program = """
import sys, afl_sim as afl, afl_sim.main, afl_sim.sweep
afl.build(afl.Config())
assert "torch" not in sys.modules
sys.modules["torch"] = None
import afl_sim.pytorch
"""
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert ended.stderr.strip().endswith("need: pip install '.[torch]'")
