"""Kinds of labels and losses from a config, and users' functions that would go wrong silently."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from helpers import assert_close, assert_same_run, generated, refused, small_config, steps

import afl_sim as afl

X = np.float32(np.random.default_rng(0).normal(size=(120, 3)))
LINE = X @ np.float32([1, -2, 3])


def config_for(tmp_path, x, y, **settings):
    np.savez(tmp_path / "own.npz", x_train=x, y_train=y, x_test=x, y_test=y)
    return small_config(tmp_path, data__path=str(tmp_path / "own.npz"), **settings)


def linear(outputs):
    return nnx.Linear(3, outputs, kernel_init=nnx.initializers.zeros, rngs=nnx.Rngs(0))


def trained(config, rounds=60):
    sim = afl.build(config)
    return sim.run(sim.init(), rounds)


@pytest.mark.parametrize(
    "loss",
    [
        lambda out, y: (out - y) ** 2,
        lambda out, y: ((y - out) ** 2).mean(axis=-1),
        lambda out, y: jax.jit(optax.huber_loss)(out - y),
        lambda out, y: jnp.where(y > 0, out, -out).sum(axis=1),
        lambda out, y: jnp.logaddexp(0, -2 * out * jnp.sign(y)).mean(axis=1),
    ],
)
def test_a_loss_that_pairs_all_examples_is_refused_with_both_shapes(loss, tmp_path):
    config = config_for(tmp_path, X, LINE, model__module=linear(1), model__loss=loss)
    with pytest.raises(afl.InputError, match=r"shape \(4, 1\) against \(4,\)"):
        afl.build(config)


def test_so_is_a_metric_and_a_task(tmp_path):
    config = config_for(tmp_path, X, LINE, model__loss="mse")
    config.model.metrics = {"close": lambda out, y: (abs(out - y) < 1).mean(axis=1)}
    task = afl.Task(
        lambda key: jnp.zeros((3, 1)), lambda w, batch, key: (batch["x"] @ w - batch["y"]) ** 2
    )
    for variant in (config, config_for(tmp_path, X, LINE, model__task=task)):
        with pytest.raises(afl.InputError, match="broadcasts the shape"):
            afl.build(variant)


def test_pairs_that_are_written_out_are_allowed(tmp_path):
    def ranking(out, y):
        gaps = out[:, 0][:, None] - out[:, 0][None, :]
        return jnp.where(y[:, None] > y[None, :], jax.nn.softplus(-gaps), 0).mean(axis=1)

    state, _ = trained(config_for(tmp_path, X, LINE, model__module=linear(1), model__loss=ranking))
    assert np.sign(state.params["kernel"][:, 0]).tolist() == [1, -1, 1]


@pytest.mark.parametrize("y", [LINE, LINE[:, None], np.stack([LINE, -LINE], axis=1)])
def test_regression_by_name(y, tmp_path):
    state, rows = trained(config_for(tmp_path, X, y, model__loss="mse", data__standardize=False))
    assert_close(state.params["weights"][0], np.array([1, -2, 3]), 1e-2)
    assert rows[-1]["test_mae"] < 0.02


@pytest.mark.parametrize("settings", [{"model__module": linear(1)}, {"model__outputs": 1}])
def test_one_output_is_a_binary_classifier(settings, tmp_path):
    sim = afl.build(config_for(tmp_path, X, np.int64(LINE > 1), **settings))
    start = sim.evaluate(sim.init())
    assert start == pytest.approx({"test_loss": math.log(2), "test_accuracy": (LINE <= 1).mean()})
    assert sim.run(sim.init(), 60)[1][-1]["test_accuracy"] > 0.9


def test_several_labels_for_an_example(tmp_path):
    sim = afl.build(config_for(tmp_path, X, np.int64(X > 0)))
    assert sim.evaluate(sim.init())["test_loss"] == pytest.approx(math.log(2))
    assert sim.run(sim.init(), 60)[1][-1]["test_accuracy"] > 0.9


def embedding(input_shape, outputs, rngs):
    return nnx.Embed(200, outputs, embedding_init=nnx.initializers.zeros, rngs=rngs)


class OneHot(linen.Module):
    @linen.compact
    def __call__(self, tokens):
        return linen.Dense(130)(jax.nn.one_hot(tokens, 130))


class Offset(nnx.Module):
    def __init__(self, input_shape, outputs, rngs):
        self.embed, self.first = embedding(input_shape, outputs, rngs), jnp.full(12, 123)

    def __call__(self, tokens):
        return self.embed((tokens.astype(int) - self.first) * (tokens > 0))


@pytest.mark.slow
@pytest.mark.parametrize("module", [embedding, OneHot(), Offset])
def test_bytes_that_are_looked_up_stay_ids(module, tmp_path):
    tokens = np.uint8(123 + (np.arange(60)[:, None] + np.arange(13)) % 7)
    config = config_for(tmp_path, tokens[:, :-1], tokens[:, 1:], model__module=module)
    config.client.learning_rate = 3.0
    state, rows = trained(config, 20)
    assert jax.tree.leaves(state.params)[-1].shape[-1] == 130
    assert rows[-1]["test_accuracy"] == 1


def test_padding_counts_in_no_mean(tmp_path):
    y = np.array([[0, -100, -100, -100], [1, 1, 1, -100]])
    config = config_for(tmp_path, np.zeros((2, 4), int), y, model__module=embedding, num_clients=1)
    config.model.outputs, config.model.ignore_label = 3, -100
    config.client.epochs, config.client.learning_rate, config.schedule.buffer_size = 1, 1.0, 1
    sim = afl.build(config)
    expected = {"test_loss": math.log(3), "test_accuracy": 0.25}
    assert sim.evaluate(sim.init()) == pytest.approx(expected)
    # The gradient is the softmax minus the labels' shares among the four real tokens.
    row = steps(sim, sim.init(), 1).params["embedding"][0]
    assert_close(row, np.array([1 / 4, 3 / 4, 0]) - 1 / 3)


def test_a_batch_of_padding_alone_changes_nothing(tmp_path):
    y = np.array([[9, 9], [0, 1]])
    task = afl.flax_task(lambda rngs: embedding(None, 2, rngs), ignore_label=9)
    examples = {"x": np.zeros((2, 2), int), "y": y}
    data, client = afl.Data(examples, examples, [0, 1]), afl.Client(steps=1)
    sim = afl.Simulation(task, data, generated("sync", 2, 2), afl.algorithms.plain(client))
    assert not steps(sim, sim.init(), 2).params["embedding"].any()


def stepwise(version):
    return 0.1 if version < 2 else 0.01


class Branching(nnx.Module):
    def __init__(self, input_shape, outputs, rngs):
        self.linear = nnx.Linear(4, outputs, rngs=rngs)

    def __call__(self, x):
        return self.linear(x[x[:, 0] > 0])


@pytest.mark.parametrize(
    ("setting", "value"),
    [
        ("client.learning_rate", stepwise),
        ("client.learning_rate", lambda version: {0: 0.1}.get(version, 0.01)),
        ("client.rule", lambda gradient, params, local: gradient if local.client else params),
        ("model.module", Branching),
        ("model.metrics", {"own": lambda out, y: np.argmax(np.asarray(out), axis=1) == y}),
        (
            "algorithm.transform",
            lambda delta, arrival: optax.tree.scale(float(arrival.size), delta),
        ),
    ],
)
def test_what_cannot_be_traced_is_named_with_its_line(setting, value, tmp_path):
    config = small_config(tmp_path, **{setting.replace(".", "__"): value})
    with pytest.raises(afl.InputError, match=rf"^{setting}.*test_losses\.py, line \d+.*jnp\.where"):
        afl.run_experiment(config, tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_the_command_gives_that_in_one_line(tmp_path):
    code = "def get_config():\n  c = afl.Config()\n  c.client.learning_rate = lambda v: max(v, 1)\n"
    (tmp_path / "own.py").write_text(f"import afl_sim as afl\n{code}  return c\n")
    error = refused(f"--config={tmp_path}/own.py", f"--workdir={tmp_path}/run")
    assert "client.learning_rate" in error and "own.py, line 4" in error


@pytest.mark.slow
@pytest.mark.parametrize(
    "optimizer",
    [
        lambda rate: optax.noisy_sgd(rate, key=0),
        lambda rate: optax.chain(optax.add_noise(1.0, 0.5, jax.random.key(3)), optax.sgd(rate)),
    ],
)
def test_a_noisy_optimizer_draws_anew_in_each_job(optimizer, tmp_path):
    task = afl.Task(lambda key: jnp.zeros(()), lambda w, batch, key: 0 * w * batch["y"])
    config = small_config(tmp_path, model__task=task, client__optimizer=optimizer)
    sim = afl.build(config)
    deltas = {float(sim.client_step(steps(sim, sim.init(), n))[0].delta) for n in range(9)}
    assert len(deltas) == 9
    afl.run_experiment(config, tmp_path / "first"), afl.run_experiment(config, tmp_path / "again")
    assert_same_run(tmp_path / "first", tmp_path / "again")
