"""What is trained is what the user wrote, under default settings."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from flax import linen, nnx
from helpers import assert_close, assert_same_bits, blobs, generated, small_config, steps

import afl_sim as afl
from afl_sim.aggregators import buffered, mean

RNG = np.random.default_rng(0)
X, Y = np.float32(RNG.normal(1, 2, (20, 4))), np.arange(20) % 3


def one_client(model, rate=0.1, optimizer=optax.sgd, **options):
    """A job is one pass over 20 examples in a batch of 32."""
    client = afl.Client(epochs=1, batch_size=32, learning_rate=rate, optimizer=optimizer)
    task = model if isinstance(model, afl.Task) else afl.flax_task(model, (4,), **options)
    data = afl.Data({"x": X, "y": Y}, {"x": X, "y": Y}, np.zeros(20, int))
    return afl.Simulation(task, data, generated("sync", 1, 1), afl.algorithms.fedavg(client))


def on_arrays(tmp_path, x, y, module=None, **settings):
    cut = len(x) // 5
    np.savez(tmp_path / "own.npz", x_train=x[cut:], y_train=y[cut:], x_test=x[:cut], y_test=y[:cut])
    given = {"data__path": str(tmp_path / "own.npz"), "model__module": module}
    return small_config(tmp_path, **given | {"algorithm__name": "fedavg"} | settings)


def seen(sim):
    """The training inputs as the model gets them."""
    return np.asarray(sim.data.preprocess(sim.data.train)["x"])


def cross_entropy(logits):
    return optax.softmax_cross_entropy_with_integer_labels(logits, Y).mean()


def by_size(deltas, arrivals):
    return jnp.tensordot(arrivals.size / arrivals.size.sum(), deltas, axes=1)


@pytest.mark.parametrize(
    "rule", [buffered(by_size), mean(divisor="weights", weight=lambda arrival: arrival.size)]
)
def test_clients_are_plain_sgd_under_a_rule_of_ones_own(rule, tmp_path):
    owners = np.repeat([0, 1], [90, 10])
    arrays = {"x_train": owners * 1.0, "y_train": owners + 0.0, "client": owners}
    np.savez(tmp_path / "two.npz", x_test=np.zeros(1), y_test=np.zeros(1), **arrays)
    config = small_config(tmp_path, data__path=str(tmp_path / "two.npz"), schedule__mode="sync")
    config.model.task = afl.Task(lambda key: jnp.zeros(()), lambda w, b, key: (w - b["y"]) ** 2)
    config.algorithm.aggregator, config.schedule.sample_size, config.client.steps = rule, 2, 1
    sim = afl.build(config)
    assert sim.run(sim.init(), 100)[0].params == pytest.approx(0.1, abs=1e-4)
    config.algorithm.name = "plain"
    assert afl.build(config).algorithm.client.scale_by_size


@pytest.mark.parametrize(
    "last",
    [
        nnx.sigmoid,
        nnx.softmax,
        lambda z: jnp.clip(nnx.softmax(z), 1e-7, 1),
        lambda z: 1 / (1 + jnp.exp(-z)),
        lambda z: (nnx.softmax(z) + nnx.softmax(2 * z)) / 2 + 1e-7,
    ],
)
def test_probabilities_are_not_taken_for_logits(last, tmp_path):
    def model(rngs):
        return nnx.Sequential(nnx.Linear(4, 3, rngs=rngs), last)

    with pytest.raises(afl.InputError, match="takes logits"):
        afl.build(small_config(tmp_path, model__module=model(nnx.Rngs(0))))
    with pytest.raises(afl.InputError, match="takes logits"):
        one_client(model)
    one_client(model, loss=lambda p, y: -jnp.log(p[jnp.arange(len(y)), y]))


@pytest.mark.parametrize("last", [nnx.relu, nnx.silu, nnx.log_softmax])
def test_other_last_steps_train(last):
    sim = one_client(nnx.Sequential(nnx.Linear(4, 3, rngs=nnx.Rngs(0)), last))
    assert sim.run(sim.init(), 5)[1][-1]["test_loss"] < sim.evaluate(sim.init())["test_loss"]


class LinenAdapted(linen.Module):
    @linen.compact
    def __call__(self, x):
        low = linen.Dense(1, use_bias=False, name="lora_A")(x)
        return linen.Dense(3)(x) + linen.Dense(3, use_bias=False, name="lora_B")(low)


@pytest.mark.parametrize(
    "model", [lambda rngs: nnx.LoRALinear(4, 3, lora_rank=1, rngs=rngs), LinenAdapted()]
)
def test_a_model_with_adapters_trains_only_those(model):
    def count(**options):
        return sum(x.size for x in jax.tree.leaves(one_client(model, **options).init().params))

    assert (count(), count(trainable="*")) == (4 + 3, 4 + 3 + 4 * 3 + 3)


def normed(rngs, dropout=False):
    layers = [nnx.BatchNorm(4, momentum=0.5, rngs=rngs), nnx.Linear(4, 3, rngs=rngs)]
    return nnx.Sequential(*layers, *([nnx.Dropout(0.1, rngs=rngs)] if dropout else []))


def in_eval(model):
    model.eval()
    return model


class LinenNormed(linen.Module):
    @linen.compact
    def __call__(self, x, train):
        return linen.Dense(3)(linen.BatchNorm(not train, momentum=0.5)(x))


@pytest.mark.parametrize(
    "model",
    [
        in_eval(normed(nnx.Rngs(0))),
        lambda rngs: in_eval(normed(rngs, dropout=True)),
        normed,
        LinenNormed(),
    ],
    ids=["left in eval", "loaded in eval", "nnx", "linen"],
)
def test_batchnorm_learns_the_statistics_of_the_real_examples(model):
    sim = one_client(model)
    means, variances = jax.tree.leaves(steps(sim, sim.init(), 1).stats)
    assert_close((means, variances), (X.mean(axis=0) / 2, (1 + X.var(axis=0)) / 2))


def test_a_short_batch_takes_the_step_of_plain_flax():
    model = normed(nnx.Rngs(0))
    sim = one_client(model)
    gradient = nnx.to_pure_dict(nnx.grad(lambda m: cross_entropy(m(X)))(model))
    expected = optax.tree.add_scale(sim.init().params, -0.1, gradient)
    assert_close(steps(sim, sim.init(), 1).params, expected)


class Within(nnx.Module):
    def __init__(self, function):
        self.function, self.norm = function, nnx.BatchNorm(2, rngs=nnx.Rngs(0))
        self.table = nnx.Param(jax.random.normal(jax.random.key(0), (64, 2)))
        self.head = nnx.Linear(4, 3, rngs=nnx.Rngs(0))

    def __call__(self, x):
        return self.head(self.function(self, x.reshape(-1, 2, 2)).reshape(x.shape))


@pytest.mark.slow
@pytest.mark.parametrize(
    "function",
    [
        lambda net, x: net.norm(x.swapaxes(0, 1)).swapaxes(0, 1),
        lambda net, x: net.norm(x.reshape(-1, 2)),
        lambda net, x: x * net.norm(net.table[...])[:2],
    ],
    ids=["time first", "flattened", "a table"],
)
def test_batchnorm_finds_the_examples_of_a_short_batch(function):
    sim = one_client(model := Within(function))
    gradient = nnx.to_pure_dict(nnx.grad(lambda m: cross_entropy(m(X)))(model))
    expected = optax.tree.add_scale(sim.init().params, -0.1, gradient)
    assert_close(steps(sim, sim.init(), 1).params, expected)


def test_other_mixing_of_a_short_batch_is_refused():
    centred = nnx.Sequential(lambda x: x - x.mean(axis=0), nnx.Linear(4, 3, rngs=nnx.Rngs(0)))
    with pytest.raises(afl.InputError, match=r"Use client\.steps"):
        one_client(centred)


class LinenPenalised(linen.Module):
    reduce: bool = True

    @linen.compact
    def __call__(self, x):
        weights = self.param("weights", linen.initializers.ones, (4, 3))
        self.sow("losses", "l2", (weights**2).sum() if self.reduce else weights**2)
        return x @ weights


class AuxLoss(nnx.Variable):
    pass


class Penalised(nnx.Module):
    def __init__(self):
        self.weights = nnx.Param(jnp.ones((4, 3)))

    def __call__(self, x):
        self.sow(AuxLoss, "l2", (self.weights[...] ** 2).sum())
        return x @ self.weights[...]


@pytest.mark.parametrize("model", [LinenPenalised(), Penalised()], ids=["linen", "nnx"])
def test_a_sown_loss_is_trained_on_but_not_tested(model):
    sim, start = one_client(model), jnp.ones((4, 3))
    gradient = jax.grad(lambda w: cross_entropy(X @ w) + (w**2).sum())(start)
    assert_close(steps(sim, sim.init(), 1).params["weights"], start - 0.1 * gradient)
    assert sim.evaluate(sim.init())["test_loss"] == pytest.approx(np.log(3))


def test_a_sown_loss_that_is_no_number_is_refused():
    with pytest.raises(afl.InputError, match=r"sows a loss of the shape \(4, 3\)"):
        one_client(LinenPenalised(reduce=False))


class Capped(nnx.Linear):
    def __call__(self, x):
        self.kernel[...] = jnp.clip(self.kernel[...], -5, 5)  # which the first weights are within
        return super().__call__(x)


class Rematerialised(nnx.Module):
    def __init__(self, inner):
        self.inner = inner

    def __call__(self, x):
        return nnx.remat(lambda inner, x: inner(x))(self.inner, x)


@pytest.mark.slow
def test_a_write_to_a_parameter_is_refused():
    rngs = nnx.Rngs(0)
    for model in (Capped(4, 3, rngs=rngs), Rematerialised(Capped(4, 3, rngs=rngs))):
        with pytest.raises(afl.InputError, match=r"writes to its parameter '.*kernel'"):
            one_client(model)
    linear = nnx.Linear(4, 3, rngs=rngs)
    for model in (nnx.SpectralNorm(linear, rngs=rngs), Rematerialised(linear)):
        sim = one_client(model)
        assert sim.run(sim.init(), 9)[1][-1]["test_loss"] < sim.evaluate(sim.init())["test_loss"]


@pytest.mark.parametrize(
    "count",
    [
        jax.vmap(lambda row: jnp.bincount(row, length=9)),
        jax.vmap(lambda row: jnp.bincount(row.astype(int), length=9)),
        jax.vmap(lambda row: jnp.zeros(9).at[jnp.int32(row)].max(1.0)),
    ],
)
def test_whole_numbers_that_are_taken_as_integers_are_not_scaled(count, tmp_path):
    x = RNG.integers(9, size=(100, 5))
    model = nnx.Sequential(count, nnx.Linear(9, 2, rngs=nnx.Rngs(0)))
    sim = afl.build(on_arrays(tmp_path, x, x[:, 0] % 2, model))
    np.testing.assert_array_equal(seen(sim), x[20:])


@pytest.mark.parametrize(
    "encode",
    [
        lambda x: jnp.eye(4)[x[:, 2].astype(int)],
        lambda x: jax.nn.one_hot(x[:, np.array([2])], 4)[:, 0],
    ],
)
def test_the_columns_beside_an_embedded_one_are_standardised(encode, tmp_path):
    columns = {"age": RNG.integers(20, 80, 100), "income": RNG.normal(5e4, 1e4, 100)}
    table = pd.DataFrame(columns | {"region": np.arange(100) % 4, "label": np.arange(100) % 2})
    table.to_csv(tmp_path / "own.csv", index=False)
    model = nnx.Sequential(
        lambda x: jnp.concatenate([x[:, :2], encode(x)], 1), nnx.Linear(6, 2, rngs=nnx.Rngs(0))
    )
    config = small_config(tmp_path, data__path=str(tmp_path / "own.csv"), model__module=model)
    x = seen(afl.build(config))
    assert_close((x[:, :2].mean(axis=0), x[:, :2].std(axis=0)), (np.zeros(2), np.ones(2)))
    assert set(x[:, 2]) == {0, 1, 2, 3}


@pytest.mark.slow
def test_channels_first_are_moved_for_a_bundled_model_and_asked_about_for_ones_own(tmp_path):
    x, y = np.float32(RNG.normal(size=(30, 3, 12, 12))), np.arange(30) % 2
    sim = afl.build(on_arrays(tmp_path, x, y, model__name="cnn"))
    np.testing.assert_array_equal(sim.data.train["x"], x[6:].transpose(0, 2, 3, 1))
    with pytest.raises(afl.InputError, match=r"data\.channel_axis=1 .* or -1"):
        afl.build(on_arrays(tmp_path, x, y, afl.models.McMahanCNN))
    sim = afl.build(on_arrays(tmp_path, x, y, afl.models.MLP, data__channel_axis=-1))
    assert sim.data.train["x"].shape == (24, 3, 12, 12)


def test_channels_of_unlike_sizes_are_standardised_apart_or_asked_about(tmp_path):
    x, y = np.float32(RNG.normal(size=(50, 16, 2)) * [1, 1000]), np.arange(50) % 2
    assert_close(seen(afl.build(on_arrays(tmp_path, x, y))).std(axis=(0, 1)), np.ones(2))
    with pytest.raises(afl.InputError, match=r"data\.channel_axis=1"):
        afl.build(on_arrays(tmp_path, x.swapaxes(1, 2), y))


@pytest.mark.parametrize(
    ("shape", "flip"), [((50, 10, 3), 1), ((50, 10), 1), ((50, 6, 6), -1), ((50, 8, 5, 1), 1)]
)
def test_padding_stays_zero(shape, flip, tmp_path):
    real = (np.arange(shape[1]) < RNG.integers(2, shape[1], (50, 1)))[:, ::flip]
    x = np.float32(RNG.normal(5, 2, shape))
    x[~real] = 0
    found = seen(afl.build(on_arrays(tmp_path, x, np.arange(50) % 2, afl.models.MLP)))
    assert not found[~real[10:]].any()
    assert_close((found[real[10:]].mean(), found[real[10:]].std()), (0, 1))


@pytest.mark.parametrize(
    ("change", "kind"),
    [
        (lambda table: table.replace({"ill": "sick", "well": "healthy"}), "classes"),
        (lambda table: table.rename(columns={"age": "weight"}), "features"),
    ],
)
def test_an_initial_model_of_other_data_is_refused(change, kind, tmp_path):
    table = pd.DataFrame({"age": X[:, 0], "dose": X[:, 1], "label": ["ill", "well"] * 10})
    table.to_csv(tmp_path / "first.csv", index=False)
    change(table).to_csv(tmp_path / "second.csv", index=False)
    config = small_config(tmp_path, data__path=str(tmp_path / "first.csv"), stop__rounds=1)
    run = afl.run_experiment(config, tmp_path / "run")
    config.data.path, config.model.initial = str(tmp_path / "second.csv"), str(run.path)
    with pytest.raises(afl.InputError, match=rf"other {kind}.*model\.transfer"):
        afl.build(config)
    config.model.transfer = True
    assert_same_bits(afl.build(config).init().params, run.params)


@pytest.mark.parametrize(
    "settings",
    [
        {"algorithm__transform": lambda delta, arrival: jax.tree.map(jnp.sign, delta)},
        {"client__finish": lambda params, state, local: (jax.tree.map(jnp.sign, params), state)},
    ],
)
def test_bytes_of_ones_own_compressor_must_be_stated(settings, tmp_path):
    config = small_config(tmp_path, count_bytes=True, **settings)
    with pytest.raises(afl.InputError, match=r"algorithm\.upload_bytes"):
        afl.build(config)
    for config.algorithm.upload_bytes, size in ((2, 2), ("dense", 4 * 15)):
        sim = afl.build(config)
        assert sim.run(sim.init(), 1)[1][0]["bytes_up"] == 5 * size


def test_an_optimizer_gets_the_loss():
    flat = afl.Task(lambda key: jnp.zeros(()), lambda w, batch, key: 0 * batch["y"] + 1 + 1e-6 * w)

    def on_plateau(rate):
        return optax.chain(optax.sgd(rate), optax.contrib.reduce_on_plateau(0.5, patience=1))

    sim = one_client(flat, 1.0, on_plateau)
    client = sim.algorithm.client.replace(epochs=3)
    sim = afl.Simulation(flat, sim.data, sim.schedule, afl.algorithms.fedavg(client))
    assert steps(sim, sim.init(), 1).params == pytest.approx(-1e-6 * (1 + 0.5 + 0.25))
    square = afl.Task(lambda key: jnp.ones(()), lambda w, batch, key: 0 * batch["y"] + w**2)
    sim = one_client(square, 1.0, optax.polyak_sgd)  # its step is loss / gradient^2
    assert steps(sim, sim.init(), 1).params == pytest.approx(0.5)


@pytest.mark.parametrize("method", ["step", "evaluate"])
def test_a_failed_jit_leaves_the_simulation_whole(method, tmp_path):
    sim, fresh = (afl.build(small_config(tmp_path)) for _ in range(2))
    state = sim.init()
    with pytest.raises(afl.InputError, match=r"jax\.jit"):
        jax.jit(lambda: getattr(sim, method)(state))()
    assert sim.run(state, 2)[1] == fresh.run(fresh.init(), 2)[1]


@pytest.mark.parametrize("shape", [(50,), (50, 3)])
def test_the_limit_on_classes_holds(shape, tmp_path):
    y = np.arange(np.prod(shape)).reshape(shape) * (147_000 // (np.prod(shape) - 1))

    def tagger(input_shape, outputs, rngs):
        return nnx.Linear(4, outputs, rngs=rngs)

    x = blobs(20, (*shape[1:], 4))
    x = np.concatenate([x["x_train"], x["x_test"]])
    with pytest.raises(afl.InputError, match="the limit is 100,000 classes"):
        afl.build(on_arrays(tmp_path, x, y, tagger if shape[1:] else None, data__partition="iid"))


def test_a_table_whose_last_columns_are_often_zero_has_no_padding(tmp_path):
    x = np.float32(RNG.normal([5e4, 40, 900, 300], [1e4, 10, 90, 30], (50, 4)))
    x[:, 2:] *= RNG.random((50, 2)) < 0.2
    found = seen(afl.build(on_arrays(tmp_path, x, np.arange(50) % 2, afl.models.MLP)))
    assert_close(found.std(axis=0), np.ones(4), 1e-3)


def test_ids_and_amounts_in_one_array_of_integers_are_asked_about(tmp_path):
    class Mixed(nnx.Module):
        def __init__(self, shape, outputs, rngs):
            self.embed, self.head = nnx.Embed(9, 2, rngs=rngs), nnx.Linear(1, 2, rngs=rngs)

        def __call__(self, x):
            return self.embed(x[:, 0]) + self.head(x[:, 1:])

    x = np.int32(RNG.integers([9, 90_000], size=(50, 2)))
    with pytest.raises(afl.InputError, match="some inputs as ids and others as amounts"):
        afl.build(on_arrays(tmp_path, x, np.arange(50) % 2, Mixed))


def test_a_loss_that_is_sown_among_other_values_is_refused():
    class Stray(linen.Module):
        @linen.compact
        def __call__(self, x):
            self.sow("intermediates", "aux_loss", x.sum())
            return linen.Dense(3)(x)

    class Other(nnx.Linear):
        def __call__(self, x):
            self.sow(nnx.Intermediate, "penalty", x.sum())
            return super().__call__(x)

    for model in (Stray(), Other(4, 3, rngs=nnx.Rngs(0))):
        with pytest.raises(afl.InputError, match="would be dropped"):
            one_client(model)


class Recurring(nnx.Module):
    def __init__(self, shape, outputs, rngs, reverse):
        self.embed, self.head = nnx.Embed(outputs, 4, rngs=rngs), nnx.Linear(4, outputs, rngs=rngs)
        self.head.kernel[...] *= 0
        self.reverse = reverse

    def __call__(self, ids):
        return self.head(jax.lax.cumsum(self.embed(ids), 1, self.reverse))


@pytest.mark.slow
def test_a_model_of_next_tokens_that_reads_ahead_is_refused(tmp_path):
    (path := tmp_path / "t.csv").write_text("text\n" + "\n".join(f"line {i}" for i in range(40)))
    config = small_config(tmp_path, data__path=path, data__text_column="text")
    config.model.module = functools.partial(Recurring, reverse=False)
    afl.build(config)
    config.model.module = functools.partial(Recurring, reverse=True)
    with pytest.raises(afl.InputError, match="sees the tokens that it is to predict"):
        afl.build(config)
