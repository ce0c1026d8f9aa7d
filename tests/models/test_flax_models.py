"""Models in the styles of Flax's guides take the step of a plain Flax loop, and score as it does.

A job here is one step on all examples, so their order does not matter. Nor do random keys: the
dropout layers drop all but one value in a billion.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from helpers import assert_close, assert_same_bits, generated, steps

import afl_sim as afl
from afl_sim.drivers import traces

pytestmark = pytest.mark.slow

ALL, RATE = 1 - 1e-9, 0.1
_rng = np.random.default_rng(0)
LABELS = np.arange(6) % 3
TABLE = {"x": np.float32(_rng.normal(1, 2, (6, 4))), "y": LABELS}
IMAGES = {"x": np.float32(_rng.normal(size=(6, 8, 8, 2))), "y": LABELS}
TOKENS = {"x": _rng.integers(7, size=(6, 5)), "y": _rng.integers(3, size=(6, 5))}


class Perceptron(nnx.Module):
    def __init__(self, rngs):
        self.linear1, self.bn = nnx.Linear(4, 5, rngs=rngs), nnx.BatchNorm(5, rngs=rngs)
        self.dropout, self.linear2 = nnx.Dropout(ALL, rngs=rngs), nnx.Linear(5, 3, rngs=rngs)

    def __call__(self, x):
        x = nnx.gelu(self.bn(self.linear1(x)))
        return self.linear2(x + self.dropout(x))


class Convolutional(nnx.Module):
    def __init__(self, rngs):
        self.conv = nnx.Conv(2, 4, kernel_size=(3, 3), rngs=rngs)
        self.norm, self.dropout = nnx.BatchNorm(4, rngs=rngs), nnx.Dropout(ALL)
        self.pool = functools.partial(nnx.avg_pool, window_shape=(2, 2), strides=(2, 2))
        self.linear = nnx.Linear(64, 3, rngs=rngs)

    def __call__(self, x, rngs=None):
        x = self.conv(x)
        x = self.pool(nnx.relu(self.norm(x + self.dropout(x, rngs=rngs))))
        return self.linear(x.reshape(x.shape[0], -1))


class Count(nnx.Variable):
    pass


class Tagger(nnx.Module):
    """With a constant, an infinite mask, a counter and a sown value."""

    def __init__(self, rngs):
        self.embed, self.count = nnx.Embed(7, 4, rngs=rngs), Count(jnp.array(0))
        self.positions = jnp.sin(jnp.arange(20.0)).reshape(5, 4)
        self.mask = np.triu(np.full((5, 5), -np.inf, np.float32), 1)
        self.head = nnx.Linear(4, 3, rngs=rngs)

    def __call__(self, tokens):
        self.count[...] += 1
        x = self.embed(tokens) + self.positions
        attention = nnx.softmax(x @ x.swapaxes(1, 2) + self.mask)
        self.sow(nnx.Intermediate, "attention", attention)
        return self.head(attention @ x)


class Recurrent(nnx.Module):
    def __init__(self, rngs):
        self.embed, self.head = nnx.Embed(7, 4, rngs=rngs), nnx.Linear(6, 3, rngs=rngs)
        self.rnn = nnx.RNN(nnx.OptimizedLSTMCell(4, 6, rngs=rngs), rngs=rngs)

    def __call__(self, tokens):
        return self.head(self.rnn(self.embed(tokens)))


class Scanned(nnx.Module):
    def __init__(self, rngs):
        @nnx.split_rngs(splits=2)
        @nnx.vmap(in_axes=(0,), out_axes=0)
        def create(rngs):
            return nnx.Linear(4, 4, rngs=rngs)

        self.layers, self.head = create(rngs), nnx.Linear(4, 3, rngs=rngs)

    def __call__(self, x):
        @nnx.scan(in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        def forward(x, layer):
            return jnp.tanh(layer(x))

        return self.head(forward(x, self.layers))


class Transferred(nnx.Module):
    """A frozen backbone, and a flag as an argument."""

    def __init__(self, rngs):
        self.backbone = nnx.Linear(4, 5, rngs=rngs)
        self.norm = nnx.BatchNorm(5, use_running_average=True, rngs=rngs)
        self.dropout, self.head = nnx.Dropout(ALL, rngs=rngs), nnx.Linear(5, 3, rngs=rngs)

    def __call__(self, x, *, train):
        x = jax.lax.stop_gradient(self.norm(self.backbone(x)))
        return self.head(x + self.dropout(x, deterministic=not train))


class Residual(linen.Module):
    @linen.compact
    def __call__(self, x, train: bool):
        norm = functools.partial(linen.BatchNorm, use_running_average=not train, momentum=0.9)
        x = linen.relu(x + norm()(linen.Conv(2, (3, 3), use_bias=False)(x)))
        x = linen.max_pool(x, (3, 3), strides=(2, 2), padding="SAME")
        return linen.Dense(3)(x.mean(axis=(1, 2)))


class Flagged(linen.Module):
    deterministic: bool = True

    @linen.compact
    def __call__(self, x):
        x = linen.Dense(5)(x)
        return linen.Dense(3)(x + linen.Dropout(ALL)(x, deterministic=self.deterministic))


@dataclasses.dataclass(frozen=True)
class TransformerConfig:
    width: int = 4
    deterministic: bool = False


class Transformer(linen.Module):
    config: TransformerConfig

    @linen.compact
    def __call__(self, tokens):
        x = linen.Embed(7, self.config.width)(tokens.astype("int32"))
        x = x + linen.MultiHeadDotProductAttention(2)(
            linen.LayerNorm()(x), mask=linen.make_causal_mask(tokens)
        )
        x = x + linen.Dropout(ALL)(x, deterministic=self.config.deterministic)
        return linen.Dense(3)(x)


class Asking(linen.Module):
    @linen.compact
    def __call__(self, x):
        x = linen.Dense(5)(x)
        x = x + linen.Dropout(ALL)(x, deterministic=not self.has_rng("dropout"))
        return linen.Dense(3)(x)


class Spectral(linen.Module):
    """With a stream and a collection of its own."""

    def setup(self):
        self.dense, self.dropout = linen.Dense(3), linen.Dropout(ALL, rng_collection="noise")
        self.peak = self.variable("tracker", "peak", jnp.ones, ())

    def __call__(self, x, training):
        if training and not self.is_initializing():
            self.peak.value = 0.5 * self.peak.value + 0.5 * jnp.abs(x).max()
        x = x / self.peak.value
        return self.dense(x + self.dropout(x, deterministic=not training))


def cross_entropy(logits, y):
    return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()


def simulation(model, examples, algorithm=None, **options):
    task = afl.flax_task(model, examples["x"].shape[1:], input_dtype=examples["x"].dtype, **options)
    algorithm = algorithm or afl.algorithms.plain(
        afl.Client(epochs=1, batch_size=6, learning_rate=RATE)
    )
    data = afl.Data(examples, examples, np.zeros(6, int))
    return afl.Simulation(task, data, generated("sync", 1, 1), algorithm)


def assert_scores(sim, state, logits, y):
    expected = {
        "test_loss": cross_entropy(logits, y),
        "test_accuracy": (logits.argmax(-1) == y).mean(),
    }
    assert_close(sim.evaluate(state), expected)


@pytest.mark.parametrize(
    ("kind", "examples", "in_training", "in_evaluation"),
    [
        (Perceptron, TABLE, dict, {}),
        (Convolutional, IMAGES, lambda: {"rngs": nnx.Rngs(5)}, {}),
        (Tagger, TOKENS, dict, {}),
        (Recurrent, TOKENS, dict, {}),
        (Scanned, TABLE, dict, {}),
        (Transferred, TABLE, lambda: {"train": True}, {"train": False}),
    ],
)
def test_nnx(kind, examples, in_training, in_evaluation):
    model, x, y = kind(nnx.Rngs(0)), examples["x"], examples["y"]
    sim = simulation(model, examples)
    state, optimizer = (
        steps(sim, sim.init(), 1),
        nnx.Optimizer(model, optax.sgd(RATE), wrt=nnx.Param),
    )

    @nnx.jit
    def train_step(model, optimizer):
        optimizer.update(model, nnx.grad(lambda m: cross_entropy(call(m, in_training()), y))(model))

    def call(model, options):
        return nnx.capture(model, nnx.Intermediate)(x, **options)[0]

    train_step(model, optimizer)
    assert_close(state.params, nnx.to_pure_dict(nnx.state(model, nnx.Param)))
    for path, kept in nnx.to_flat_state(nnx.state(model, nnx.Any(nnx.BatchStat, Count))):
        assert_close(functools.reduce(dict.get, path, state.stats), kept[...])
    model.eval()
    assert_scores(sim, state, nnx.jit(lambda m: call(m, in_evaluation))(model), y)


@pytest.mark.parametrize(
    ("given", "examples", "in_mode"),
    [
        (Residual(), IMAGES, lambda train: (Residual(), {"train": train})),
        (
            linen.remat(Residual, static_argnums=(2,))(),
            IMAGES,
            lambda t: (Residual(), {"train": t}),
        ),
        (Flagged(), TABLE, lambda train: (Flagged(not train), {})),
        (
            Transformer(TransformerConfig()),
            TOKENS,
            lambda train: (Transformer(TransformerConfig(deterministic=not train)), {}),
        ),
        (Asking(), TABLE, lambda train: (Asking(), {})),
        (Spectral(), TABLE, lambda train: (Spectral(), {"training": train})),
    ],
    ids=lambda value: type(value).__name__,
)
def test_linen(given, examples, in_mode):
    sim, x, y = simulation(given, examples), examples["x"], examples["y"]
    start, state = sim.init(), steps(sim, sim.init(), 1)
    rngs = {"dropout": jax.random.key(1), "noise": jax.random.key(2)}

    def loss(params):
        model, flags = in_mode(True)
        variables = {"params": params, **start.stats}
        logits, stats = model.apply(variables, x, **flags, rngs=rngs, mutable=list(start.stats))
        return cross_entropy(logits, y), stats

    gradient, stats = jax.jit(jax.grad(loss, has_aux=True))(start.params)
    params, (model, flags) = optax.tree.add_scale(start.params, -RATE, gradient), in_mode(False)
    assert_close((state.params, state.stats), (params, stats))
    assert_scores(
        sim, state, jax.jit(lambda v: model.apply(v, x, **flags))({"params": params, **stats}), y
    )


class FrozenLinen(linen.Module):
    @linen.compact
    def __call__(self, x, train):
        return linen.Dense(3)(linen.BatchNorm(use_running_average=True)(x))


@pytest.mark.parametrize("model", [Transferred, FrozenLinen()], ids=["nnx", "linen"])
def test_a_frozen_batchnorm_keeps_its_statistics(model):
    sim = simulation(model, TABLE)
    assert_same_bits(steps(sim, sim.init(), 3).stats, sim.init().stats)


class TwoStreams(linen.Module):
    @linen.compact
    def __call__(self, x):
        first, second = (jax.random.normal(self.make_rng(name)) for name in ("mask", "noise"))
        return linen.Dense(1)(x) * 0 + first - second


def test_named_streams_are_independent_and_new_in_each_job():
    sim = simulation(TwoStreams(), TABLE, loss=lambda outputs, y: outputs[:, 0])
    losses = [float(sim.client_step(steps(sim, sim.init(), n))[0].loss) for n in range(3)]
    assert len({0.0, *losses}) == 4


@pytest.mark.parametrize(
    ("dtype", "x64"), [("bfloat16", False), ("float32", True), ("float64", True)]
)
@pytest.mark.long_cases("float32-True")
def test_every_rule_computes_in_any_precision(dtype, x64):
    def model(rngs):
        return nnx.Linear(4, 3, param_dtype=jnp.dtype(dtype), rngs=rngs)

    def deeper(rngs):
        first = nnx.Linear(4, 4, param_dtype=jnp.dtype(dtype), rngs=rngs)
        return nnx.Sequential(first, nnx.tanh, model(rngs))

    jax.clear_caches()  # a program chooses its precision before it traces anything
    table = jax.tree.map(np.copy, TABLE)
    names = set(afl.algorithms.__all__) - {"fedper", "fedbn", "heterofl"}  # which need other models
    names -= {"fedat", "halos", "dsgd", "adpsgd", "sgp"}  # or a topology
    with jax.enable_x64(x64):
        for name in sorted(names):
            data = afl.Data(table, table, np.arange(6), server=table)
            schedule = generated("sync", 6, 1 if name == "fedasync" else 5)
            if name in afl.timing.policies.__all__:
                policy = getattr(afl.timing.policies, name)
                policy = functools.partial(policy, round_size=2) if name == "port" else policy
                schedule = afl.timing.custom(afl.timing.Clocks(6), policy, 99)
            algorithm = getattr(afl.algorithms, name)(afl.Client(steps=2, batch_size=2))
            task = afl.flax_task(deeper if name in ("moon", "fedproto") else model)
            sim = afl.Simulation(task, data, schedule, algorithm)
            _, add, commit = traces.of_rules(sim.spec)
            kinds = {leaf.dtype.name for leaf in jax.tree.leaves((add.out_info, commit.out_info))}
            assert "bfloat16" not in kinds
            params = jax.tree.leaves(commit.out_info["model"]["params"])
            assert min(leaf.dtype.itemsize for leaf in params) >= 4
            if name in ("fedadam", "scaffold", "median"):
                state, _ = sim.run(start := sim.init(), 8)
                assert sim.evaluate(state)["test_loss"] < sim.evaluate(start)["test_loss"]
                assert (state.params["bias"].dtype == np.float64) == (dtype == "float64")


def test_steps_too_small_for_bfloat16_still_add_up():
    task = afl.Task(lambda key: jnp.ones((), jnp.bfloat16), lambda w, batch, key: w * batch["x"])
    examples = {"x": np.ones(2, np.float32)}
    algorithm = afl.algorithms.plain(afl.Client(steps=10, learning_rate=1e-4))
    data = afl.Data(examples, examples, [0, 0])
    sim = afl.Simulation(task, data, generated("sync", 1, 1), algorithm)
    assert sim.run(sim.init(), 20)[0].params == pytest.approx(1 - 200e-4, abs=1e-4)


class Gated(nnx.Module):
    def __init__(self, inner):
        self.inner, self.training = inner, False

    def __call__(self, x):
        return self.inner(x) + self.training


def test_inner_mode_fields_follow_the_model_or_are_warned_of(caplog):
    def losses(model):
        sim = simulation(model, TABLE, loss=lambda outputs, y: outputs[:, 0])
        return sim.client_step(sim.init())[0].loss, sim.evaluate(sim.init())["test_loss"]

    zero = nnx.Linear(4, 1, kernel_init=nnx.initializers.zeros, rngs=nnx.Rngs(0))
    assert losses(Gated(Gated(zero))) == (2, 0) and not caplog.text
    assert losses(nnx.Sequential(Gated(zero))) == (0, 0)
    assert "layers.0.training stays False" in caplog.text
