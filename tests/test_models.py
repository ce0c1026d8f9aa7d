import runpy

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import ROOT, assert_close, assert_same_bits, blobs, small_config, steps

import afl_sim as afl
from afl_sim.models import fourier, layers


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


def value_and_gradient(function, x):
    def both(x):
        value, pull = jax.vjp(function, x)
        return value, pull(np.float32(np.random.default_rng(1).normal(size=value.shape)))

    return jax.jit(both)(x)


@pytest.mark.parametrize("shape", [(2, 4, 6, 3), (1, 7, 5, 2)])
def test_pooling_is_flaxs_also_at_ties(shape):
    x = jnp.float32(np.random.default_rng(0).integers(3, size=shape))
    expected = value_and_gradient(lambda x: nnx.max_pool(x, (2, 2), (2, 2)), x)
    assert_same_bits(value_and_gradient(afl.models.max_pool, x), expected)


@pytest.mark.parametrize(("stride", "pool"), [(1, True), (2, False)])
def test_the_normed_convolution_is_flaxs(stride, pool):
    def ours(values):
        layer = layers.NormedConv(3, 6, 3, nnx.Rngs(0), stride, pool)
        x, layer.kernel[...], layer.scale[...], layer.bias[...] = values
        return layer(x)

    def stock(values):
        conv = nnx.Conv(3, 6, (3, 3), stride, padding=1, use_bias=False, rngs=nnx.Rngs(0))
        norm = nnx.GroupNorm(6, num_groups=2, epsilon=1e-5, rngs=nnx.Rngs(0))
        x, conv.kernel[...], norm.scale[...], norm.bias[...] = values
        return nnx.max_pool(norm(conv(x)), (2, 2), (2, 2)) if pool else norm(conv(x))

    rng = np.random.default_rng(0)
    values = [np.float32(rng.normal(size=shape)) for shape in [(2, 6, 5, 3), (3, 3, 3, 6), 6, 6]]
    assert values[2].min() < 0 < values[2].max()
    assert_close(value_and_gradient(ours, values), value_and_gradient(stock, values), 1e-4)


@pytest.mark.parametrize(("sides", "taps"), [((14, 14), (5, 5)), ((9, 16), (3, 7))])
def test_the_fourier_convolution_is_flaxs_and_keeps_zeros(sides, taps, monkeypatch):
    def stock(values):
        conv = nnx.Conv(3, 4, taps, use_bias=False, rngs=nnx.Rngs(0))
        x, conv.kernel[...] = values
        return conv(x)

    monkeypatch.setattr(fourier, "_directly", lambda x, kernel: jnp.zeros((8, *sides, 4)))
    rng = np.random.default_rng(0)
    values = [np.float32(rng.normal(size=shape)) / 8 for shape in [(8, *sides, 3), (*taps, 3, 4)]]
    values[0][:, :6] = 0
    found = value_and_gradient(lambda values: fourier.convolve(*values), values)
    expected = value_and_gradient(stock, values)
    assert_close(found, expected)
    assert_same_bits(found[0] == 0, expected[0] == 0)


def test_mcmahans_cnn_has_the_gradient_of_stock_layers_on_a_black_background():
    def stock(params, x):
        for name in ("first", "second"):
            layout = ("NHWC", "HWIO", "NHWC")
            x = jax.lax.conv_general_dilated(
                x, params[name]["kernel"], (1, 1), "SAME", None, None, layout
            )
            x = nnx.max_pool(nnx.relu(x + params[f"{name}_bias"]), (2, 2), (2, 2))
        x = nnx.relu(x.reshape(len(x), -1) @ params["dense"]["kernel"] + params["dense"]["bias"])
        return x @ params["head"]["kernel"] + params["head"]["bias"]

    graph, state = nnx.split(afl.models.McMahanCNN((28, 28, 1), 10, nnx.Rngs(0)))
    params, x = nnx.to_pure_dict(state), np.zeros((8, 28, 28, 1), np.float32)
    x[:, 16:, 16:] = np.random.default_rng(0).random((8, 12, 12, 1))
    found = value_and_gradient(lambda params: nnx.merge(graph, params)(x), params)
    assert_close(found, value_and_gradient(lambda params: stock(params, x), params))


def test_the_niid_bench_layer_is_a_convolution_with_pooling():
    fast = runpy.run_path(str(ROOT / "configs/niid_bench.py"))["convolve_and_pool"]
    conv = nnx.Conv(6, 16, (5, 5), padding="VALID", bias_init=jax.random.normal, rngs=nnx.Rngs(0))
    x = jax.random.normal(jax.random.key(0), (2, 12, 12, 6))
    expected = value_and_gradient(lambda x: nnx.max_pool(conv(x), (2, 2), (2, 2)), x)
    assert_close(value_and_gradient(lambda x: fast(conv, x), x), expected)


@pytest.mark.parametrize("name", ["mlp", "cnn", "mcmahan_cnn", "resnet18"])
def test_learns_and_gives_the_same_bits_on_threads(name, tmp_path):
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
