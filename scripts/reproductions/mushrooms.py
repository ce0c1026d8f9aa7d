"""Ortega and Jafarkhani's QAFeL: FedBuff on logistic regression, with and without quantisation."""

import math
import pathlib
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.datasets import load_svmlight_file

import afl_sim as afl
from reproductions import Figure

FILES, ROUNDS, SEEDS = "mushrooms*", 10_000, 2
SOURCE = "Get it from csie.ntu.edu.tw/~cjlin/libsvmtools/datasets/binary/mushrooms."
OPTIMUM, BITS = 0.0144841742, 3


def prepare(data: pathlib.Path, file: pathlib.Path) -> None:
    """All of a client's rows are one example, so each step is a full batch. Padding has y = 0."""
    features, labels = load_svmlight_file(str(next(data.glob(FILES))))
    x, y = np.zeros((100, 82, 113), np.float32), np.zeros((100, 82), np.float32)
    for client, rows in enumerate(np.array_split(np.arange(len(labels)), 100)):
        x[client, : len(rows)] = np.c_[np.ones(len(rows)), features[rows].toarray()]
        y[client, : len(rows)] = 2 * labels[rows] - 3
    np.savez(file, x_train=x, y_train=y, x_test=x, y_test=y, client=np.arange(100))


def count_rows(batch: dict) -> jax.Array:
    return jnp.abs(batch["y"]).sum(axis=1)


def loss(w: jax.Array, batch: dict, key: jax.Array) -> jax.Array:
    losses = jnp.abs(batch["y"]) * jax.nn.softplus(-batch["y"] * (batch["x"] @ w))
    return losses.sum(axis=1) / count_rows(batch) + w @ w / (2 * 8124)


def received(local: afl.LocalStep) -> jax.Array:
    """The server's model, quantised directly."""
    key = jax.random.fold_in(jax.random.key(local.client), local.version)
    arrival = afl.aggregators.Arrival(local.client, 0, local.size, local.version, key)
    return afl.aggregators.transforms.quantize(BITS)(local.start, arrival)


def config_for(file: pathlib.Path, kind: str, steps: int) -> afl.Config:
    config = afl.Config(eval_every=100, plots=False)
    config.data.path, config.data.standardize = file, False
    config.model.task = afl.Task(lambda key: jnp.zeros(113), loss, weights=count_rows)
    config.client.steps, config.client.batch_size, config.client.learning_rate = steps, 1, 2.0
    schedule, algorithm = config.schedule, config.algorithm
    schedule.buffer_size, schedule.rate_sigma, schedule.latency = 10, 0.0, "half_normal"
    algorithm.server_learning_rate = 0.1
    if kind == "qafel":
        algorithm.name, algorithm.server_bits, algorithm.client_bits = "qafel", BITS, 16
    else:
        algorithm.name, algorithm.staleness_weight = "fedbuff", "constant"
    if kind == "direct":
        config.client.begin = lambda params, state, local: received(local)
        config.client.finish = lambda params, state, local: (params - received(local), state)
    return config


def run(data: pathlib.Path, folder: pathlib.Path, rounds: int, seeds: int) -> Iterator[Figure]:
    prepare(data, file := folder / "mushrooms.npz")

    def gap(kind: str, steps: int, seed: int, length: int) -> float:
        config = config_for(file, kind, steps)
        config.seed, config.stop.rounds = seed, length
        rows = afl.run_experiment(config, folder / f"{kind}-{steps}-{seed}").metrics
        return rows.test_loss[-5:].mean() - OPTIMUM

    found = [gap("exact", 16, seed, rounds) for seed in range(seeds)]
    yield Figure("The loss above the optimum", found, "0.0019", (0.0017, 0.0021))
    # The curves part early, so a fifth of the rounds shows whether they do.
    exact, hidden, direct = (
        np.array([gap(kind, 10, seed, max(1, rounds // 5)) for seed in range(seeds)])
        for kind in ("exact", "qafel", "direct")
    )
    yield Figure(
        "The same with `qafel`, over unquantised", list(hidden / exact), "About 1", (0.8, 1.25)
    )
    yield Figure("The same quantised directly", list(direct / exact), "Far above 1", (2, math.inf))
