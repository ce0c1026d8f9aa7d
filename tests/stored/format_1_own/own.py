"""The users' own parts of the stored runs. Their bytecode is in the runs: never edit this file."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import linen, nnx

import afl_sim as afl

INNER = afl.aggregators.mean(optax.adam(0.05), divisor="buffer")


def freshest(deltas, arrivals):
    weights = jax.nn.softmax(jnp.log(arrivals.size) - arrivals.staleness / 4)
    return jax.tree.map(lambda d: jnp.tensordot(weights, d, axes=1), deltas)


class Held(NamedTuple):
    inner: object
    last: afl.aggregators.Arrival
    seen: dict


def init(params, population):
    zero = jnp.int32(0)
    blank = afl.aggregators.Arrival(zero, zero, zero, zero, jax.random.key(0))
    return Held(INNER.init(params, population), blank, {"count": 0, "none": jnp.zeros(0)})


def add(state, memory, update, arrival):
    smooth = jax.tree.map(lambda m, d: 0.5 * m + d / (1 + state.last.size), memory, update.delta)
    inner, _ = INNER.add(state.inner, None, update.replace(delta=smooth), arrival)
    return Held(inner, arrival, state.seen | {"count": state.seen["count"] + 1}), smooth


def commit(state, params, key):
    params, inner = INNER.commit(state.inner, params, key)
    return params, state._replace(inner=inner)


def sharpness_aware(gradient, params, local):
    step = 0.05 / (optax.tree.norm(gradient) + 1e-12)
    return local.gradient(optax.tree.add_scale(params, step, gradient))


class Net(nnx.Module):
    def __init__(self, input_shape, outputs, rngs):
        self.hidden = nnx.Linear(input_shape[0], 5, rngs=rngs)
        self.norm = nnx.BatchNorm(5, momentum=0.9, rngs=rngs)
        self.dropout = nnx.Dropout(0.2, rngs=rngs)
        self.head = nnx.Linear(5, outputs, rngs=rngs)

    def __call__(self, x):
        return self.head(self.dropout(nnx.tanh(self.norm(self.hidden(x)))))


class LinenNet(linen.Module):
    @linen.compact
    def __call__(self, x, train):
        x = linen.BatchNorm(use_running_average=not train)(linen.Dense(5)(x))
        return linen.Dense(3)(linen.Dropout(0.2, deterministic=not train)(linen.tanh(x)))


def base():
    config = afl.Config(plots=False)
    config.data.path, config.stop.rounds, config.schedule.buffer_size = "data.csv", 8, 3
    config.client.steps, config.client.batch_size = 3, 4
    return config


def make(name):
    config = base()
    if name == "buffered":
        config.algorithm.aggregator = afl.aggregators.buffered(freshest, 0.5)
        config.algorithm.transform = afl.aggregators.transforms.clip(0.1)
    if name == "aggregator":
        config.algorithm.aggregator = afl.aggregators.Aggregator(
            init, add, commit, optax.tree.zeros_like, lambda state: state.seen["count"]
        )
    if name == "client_rule":
        config.algorithm.name, config.client.rule = "fedprox", sharpness_aware
        config.client.optimizer = optax.adamw
        config.client.learning_rate = optax.cosine_decay_schedule(0.05, 20)
    if name == "nnx_model":
        config.model.module, config.algorithm.name = Net, "area"
    if name == "linen_model":
        config.model.module, config.algorithm.name = LinenNet(), "fedbuff"
    if name == "task":
        config.model.task = afl.Task(
            lambda key: [jax.random.normal(key, (2,)), 0.0],
            lambda p, batch, key: (batch["x"] @ p[0] + p[1] - batch["y"]) ** 2,
        )
        config.schedule.latency = lambda rng, client, mean: mean * rng.gamma(2, 0.5)
    if name == "scaffold":
        config.algorithm.name, config.client.epochs = "scaffold", 2
        config.schedule.mode, config.schedule.sample_size = "sync", 3
    if name == "csv":
        config.data.path, config.algorithm.name = "visits.csv", "fedavgm"
        config.data.label_column, config.data.client_column = "Outcome", "Site"
    if name == "npz":
        config.data.path, config.data.partition, config.num_clients = "signs.npz", "iid", 4
        config.model.loss = lambda out, y: jax.nn.softplus(-out * y)
    return config


def rules():
    """For a sweep from Python, whose folders are named after these objects."""
    configs = [base(), base()]
    for config, rate in zip(configs, (0.5, 1.0), strict=True):
        config.algorithm.aggregator = afl.aggregators.buffered(freshest, rate)
    return configs
