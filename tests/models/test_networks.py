import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same_bits, blobs, small_config, steps

import afl_sim as afl

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("model", "shape", "count"),
    [
        (afl.models.LogisticRegression, (28, 28, 1), 7_850),
        (afl.models.MLP, (28, 28, 1), 199_210),  # McMahan et al. 2017
        (afl.models.McMahanCNN, (28, 28, 1), 1_663_370),  # the same
        (afl.models.CNN, (28, 28), 9 * (32 + 32 * 64 + 64 * 64) + 320 + 577 * 64 + 650),
        (afl.models.ResNet18, (32, 32, 3), 11_173_962),
    ],
)
def test_parameter_counts_and_outputs(model, shape, count):
    task = afl.flax_task(lambda rngs: model(shape, 10, rngs))
    key = jax.random.key(0)
    params, stats = jax.eval_shape(task.init, key)
    assert sum(leaf.size for leaf in jax.tree.leaves(params)) == count
    batch = {"x": jnp.zeros((2, *shape)), "y": jnp.zeros(2, int)}
    assert jax.eval_shape(task.loss, params, stats, batch, key)[0].shape == (2,)


@pytest.mark.parametrize("name", ["mlp", "cnn", "mcmahan_cnn", "resnet18"])
@pytest.mark.long_cases("resnet18", "mcmahan_cnn")
def test_learns_and_gives_the_same_bits_on_threads(name, tmp_path, optimized):
    np.savez(tmp_path / "blobs.npz", **blobs(shape=(8, 8, 3)))
    config = small_config(tmp_path, model__name=name, num_clients=2, data__partition="iid")
    config.schedule.mode, config.schedule.sample_size = "sync", 2
    config.client.learning_rate, config.client.batch_size = 0.002, 8
    config.execution.parallel_clients, config.data.augment = 2, name == "cnn"
    sim = afl.build(config)
    start = sim.init()
    state, _ = sim.run(start, 2)
    assert sim.evaluate(state)["test_loss"] < sim.evaluate(start)["test_loss"]
    assert_same_bits(state.params, steps(sim, start, 4).params)


def test_a_cnn_on_a_table_is_refused(tmp_path):
    with pytest.raises(afl.InputError, match="needs images"):
        afl.build(small_config(tmp_path, model__name="cnn"))


def test_crop_and_flip_moves_a_pixel_to_each_allowed_place():
    images = np.zeros((3000, 20, 20, 1), np.uint8)
    images[:, 10, 4] = 9
    moved = afl.data.crop_flip({"x": images}, jax.random.key(0))["x"]
    _, row, column, _ = np.nonzero(np.asarray(moved) == 9)
    assert len(row) == 3000
    assert set(row) == set(range(6, 15))
    assert set(column) == set(range(9)) | set(range(11, 20))
    assert (column > 9).mean() == pytest.approx(0.5, abs=0.04)
