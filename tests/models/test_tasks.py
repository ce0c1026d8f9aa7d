import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from helpers import (
    Normed,
    assert_close,
    assert_same_bits,
    assert_same_run,
    generated,
    rows,
    small_config,
    steps,
)

import afl_sim as afl

pytestmark = pytest.mark.slow


class LinenNormed(linen.Module):
    @linen.compact
    def __call__(self, x, train):
        x = linen.BatchNorm(use_running_average=not train, momentum=0.0)(x)
        return linen.Dense(3)(linen.Dropout(0.5, deterministic=not train)(x))


both_apis = pytest.mark.parametrize(
    "model", [lambda rngs: Normed((1,), 3, rngs), LinenNormed()], ids=["nnx", "linen"]
)


def normed(model, x, clients, schedule, name, **hyper):
    examples = {"x": np.float32(x)[:, None], "y": np.arange(len(x)) % 2}
    algorithm = getattr(afl.algorithms, name)(afl.Client(epochs=1, batch_size=2), **hyper)
    data = afl.Data(examples, examples, clients)
    return afl.Simulation(afl.flax_task(model, (1,)), data, schedule, algorithm)


@both_apis
@pytest.mark.parametrize(("clients", "mean"), [([0, 0, 1, 1], 5), ([0, 0, 1, 1, 1, 1], 20 / 3)])
def test_batchnorm_statistics_are_averaged_by_size(model, clients, mean):
    sim = normed(model, 10 * np.array(clients), clients, generated("sync", 2, 2), "plain")
    assert jax.tree.leaves(steps(sim, sim.init(), 2).stats)[0] == pytest.approx(mean)


@pytest.mark.parametrize("mode", ["sync", "async"])
@pytest.mark.parametrize("name", ["fedavgm", "mifa"])
def test_statistics_bypass_server_momentum_and_memory(mode, name):
    model, x = lambda rngs: Normed((1,), 3, rngs), [-0.1, 0.1] * 4
    schedule = generated(mode, 4, 2)
    sim = normed(model, x, np.arange(8) // 2, schedule, name, server_learning_rate=1.0)
    variances = [s.stats["norm"]["var"][0] for s, row in sim.stream(sim.init(), 10) if row]
    np.testing.assert_allclose(variances, 0.01, 1e-4)


@both_apis
def test_dropout_acts_in_training_only(model):
    sim = normed(model, [-1, 1], [0, 0], generated("async", 1, 9), "plain")
    losses = {float(sim.client_step(steps(sim, sim.init(), n))[0].loss) for n in range(8)}
    assert len(losses) > 1
    params, stats = sim.task.init(jax.random.key(0))
    batch = {"x": jnp.ones((16, 1)), "y": jnp.zeros(16, int)}
    assert len(set(sim.task.metrics(params, stats, batch)["loss"].tolist())) == 1


@pytest.mark.parametrize("module", [Normed, LinenNormed(), Normed((4,), 3, nnx.Rngs(1))])
def test_own_models_resume_exactly_and_run_in_parallel(module, tmp_path):
    config = small_config(tmp_path, model__module=module, execution__parallel_clients=1)
    config.data.validation_fraction = 0.2
    whole = afl.run_experiment(config, tmp_path / "whole")
    config.execution.parallel_clients = 3
    config.stop.time = afl.build(config).schedule.event(16).time
    afl.run_experiment(config, tmp_path / "cut")
    config.stop.time = None
    assert_same_bits(afl.run_experiment(config, tmp_path / "cut").stats, whole.stats)
    assert_same_run(tmp_path / "whole", tmp_path / "cut")
    sim = afl.build(config)
    best = steps(sim, sim.init(), 5 * whole.summary["best_round"])
    assert_same_bits(whole.best_stats, best.stats)


def test_a_given_module_is_version_0_and_is_left_alone(tmp_path):
    module = Normed((4,), 3, nnx.Rngs(1))
    kernel = np.array(module.head.kernel[...])
    sim = afl.build(small_config(tmp_path, model__module=module))
    sim.run(sim.init(), 2)
    assert_same_bits([sim.init().params["head"]["kernel"], module.head.kernel[...]], [kernel] * 2)
    assert not module.norm.mean[...].any()
    assert not module.dropout.deterministic


@pytest.mark.parametrize("batch_size", [1, 3, 4, 10, 500])
def test_every_test_example_counts_once(batch_size):
    examples = {"x": np.ones((10, 2), np.float32), "y": np.array([1] * 4 + [3] * 4 + [0] * 2)}
    sim = afl.Simulation(
        afl.flax_task(lambda rngs: afl.models.LogisticRegression((2,), 10, rngs)),
        afl.Data(examples, examples, np.zeros(10, int)),
        generated("sync", 1, 1),
        afl.algorithms.plain(afl.Client()),
        eval_batch_size=batch_size,
        eval_per_class=True,
    )
    metrics = sim.evaluate(sim.init())
    assert metrics["test_accuracy"] == 0.2
    assert metrics["test_loss"] == pytest.approx(2.302585)
    np.testing.assert_array_equal(metrics["test_accuracy_per_class"], [1, 0, np.nan, 0])


def test_regression_from_a_csv_keeps_whole_numbers_as_numbers(tmp_path):
    lines = [f"{x},{10 * x + 20}" for x in list(range(-2, 3)) * 12]
    (tmp_path / "line.csv").write_text("\n".join(["x,label", *lines]))
    config = small_config(tmp_path, data__partition="iid", data__standardize=False, stop__rounds=80)
    config.data.path = str(tmp_path / "line.csv")
    config.model.loss = lambda outputs, y: optax.l2_loss(outputs[:, 0], y.astype(float))
    config.model.metrics = {"error": lambda outputs, y: abs(outputs[:, 0] - y)}
    with pytest.raises(afl.InputError, match="may be classes or amounts"):
        afl.build(config)
    config.model.outputs = 1
    run = afl.run_experiment(config, tmp_path / "run")
    assert_close(run.params, {"weights": np.array([[10]]), "bias": np.array([20])}, 1e-2)
    assert rows(tmp_path / "run")[-1]["test_error"] < 0.05


def test_next_token_prediction(tmp_path):
    tokens = (np.arange(60)[:, None] + np.arange(5)) % 7
    x, y = tokens[:, :-1], tokens[:, 1:]
    np.savez(tmp_path / "text.npz", x_train=x, y_train=y, x_test=x, y_test=y)
    config = small_config(tmp_path, data__partition="iid", data__standardize=False)
    config.data.path, config.client.learning_rate = str(tmp_path / "text.npz"), 3.0
    config.model.module = lambda input_shape, outputs, rngs: nnx.Embed(7, 7, rngs=rngs)
    assert afl.run_experiment(config, tmp_path / "run").summary["test_accuracy"] == 1


def test_a_loss_that_is_already_averaged_is_refused(tmp_path):
    task = afl.Task(lambda key: jnp.zeros(4), lambda w, batch, key: (batch["x"] @ w).mean())
    with pytest.raises(afl.InputError, match="Leave out the mean"):
        afl.build(small_config(tmp_path, model__task=task))


def test_a_label_without_an_output_is_not_a_loss_of_zero(tmp_path):
    module = nnx.Linear(4, 2, rngs=nnx.Rngs(0))
    with pytest.raises(afl.InputError, match="at least the 3 classes"):
        afl.build(small_config(tmp_path, model__module=module))
    sim = afl.build(small_config(tmp_path, model__task=afl.flax_task(module)))
    with pytest.raises(afl.DivergenceError):
        sim.run(sim.init(), 5)
